"""The ``fastenv`` command, run as a user runs it."""

import contextlib
import json
import os
import pty
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

from fastenv.engine.placement import usable_cpus

# Unlike `python -m`, the installed script does not have the working directory on its path.
FASTENV = Path(sys.executable).with_name("fastenv")
SB3_ROWS = ["fastenv.sb3.VecEnv", "DummyVecEnv", "SubprocVecEnv"]
SHORT = ["--num-envs", "2", "--rounds", "3", "--seconds", "0.01"]


def skipping(*rows):
    return [f"--skip={row}" for row in rows]


NO_SB3 = [*SHORT, *skipping(*SB3_ROWS)]
ONE_ROW = [*NO_SB3, *skipping("fastenv.VectorEnv", "AsyncVectorEnv", "limit")]


def working_in(folder):
    """Unlike a search for children, this finds orphans too."""
    processes = psutil.process_iter(["cwd"])
    return [
        each for each in processes if each.info["cwd"] == str(folder) and each.pid != os.getpid()
    ]


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("cli_envs.py"), tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    yield tmp_path
    assert wait_for(lambda: not working_in(tmp_path), 5), working_in(tmp_path)


def run(*arguments, command=(FASTENV,)):
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


def bench_json(*arguments, **keywords):
    done = run("bench", *arguments, "--json", **keywords)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    return report, {row["name"]: row for row in report["results"]}


def test_help_has_examples_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fastenv"]
    for arguments, text in [(["--help"], "bench"), (["bench", "--help"], "fastenv bench CartPole")]:
        done = run(*arguments, command=command)
        assert done.returncode == 0
        assert text in done.stdout
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "stable_baselines3"}


@pytest.mark.slow
def test_json_covers_both_faces_every_peer_and_the_limit():
    report, rows = bench_json("CartPole-v1", *SHORT, "--workers", "1")
    peers = ["SyncVectorEnv", "AsyncVectorEnv", "DummyVecEnv", "SubprocVecEnv"]
    assert list(rows) == ["fastenv.VectorEnv", "fastenv.sb3.VecEnv", *peers, "limit"]
    assert report["format_version"] == 1
    assert report["versions"]["gymnasium"] == gym.__version__
    assert report["hardware"]["usable_cpus"] == usable_cpus()
    assert report["settings"]["workers"] == 1
    assert report["settings"]["limit_loops"] == min(usable_cpus(), 2)
    medians = {name: statistics.median(row["rounds"]) for name, row in rows.items()}
    assert report["fastest_peer"] == max(peers, key=medians.get)
    for name, row in rows.items():
        assert len(row["rounds"]) == 3
        assert row["steps_per_second"] == medians[name] > 0
        assert row["ratio_to_fastest_peer"] == medians[name] / medians[report["fastest_peer"]]
        assert row["share_of_limit"] == medians[name] / medians["limit"]


@pytest.mark.slow
def test_without_sb3_its_rows_are_left_out():
    hide = "import sys; sys.modules['stable_baselines3'] = None"
    code = f"{hide}; from fastenv.cli import main; sys.exit(main())"
    report, rows = bench_json("mine:Recorder-v0", *SHORT, command=[sys.executable, "-c", code])
    assert report["not_installed"] == SB3_ROWS
    assert list(rows) == ["fastenv.VectorEnv", "SyncVectorEnv", "AsyncVectorEnv", "limit"]
    assert all(row["steps_per_second"] for row in rows.values())


def test_a_factory_gets_its_keywords_and_cannot_spoil_the_json():
    keywords = ["-k", "size=(2, 3)", "--env-kwarg", "label=[bold]a b"]
    done = run("bench", "mine:Noisy", *keywords, *ONE_ROW, "--json", "--verbose")
    assert json.loads(done.stdout)["settings"]["env_kwargs"] == {
        "size": [2, 3],
        "label": "[bold]a b",
    }
    assert "printed by Python" in done.stderr
    assert "written to the descriptor" in done.stderr


@pytest.mark.slow
def test_fastenvs_advice_reaches_the_user():
    others = skipping(*SB3_ROWS, "SyncVectorEnv", "AsyncVectorEnv", "limit")
    done = run("bench", "mine:Waiting", "-n4", "-w1", "--rounds=1", "--seconds=0.7", *others)
    assert done.returncode == 0, done.stderr
    assert "4 envs, fastenv on 1 worker" in done.stdout
    assert "workers=" in done.stdout.partition("Warning: ")[2]


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([FASTENV, "bench", "CartPole-v1", *ONE_ROW], stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"Round 3/3" in shown
    assert b"100%" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise", "RuntimeError: no daemons [/please]"),
        ("crash", "its process was killed"),
        ("hang", "no answer in 8 s"),
    ],
)
def test_a_peer_that_cannot_run_the_env_is_reported(fault, reason):
    others = skipping("fastenv.VectorEnv", "limit")
    done = run("bench", "mine:Fussy", "-k", f"fault={fault}", *NO_SB3, *others, "--timeout=8")
    assert (done.returncode, done.stderr) == (0, "")
    assert f"AsyncVectorEnv cannot run this env: {reason}" in done.stdout
    (row,) = [line for line in done.stdout.splitlines() if " SyncVectorEnv" in line]
    assert "1.00x" in row


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "ENV"),
        (["CartPole-v1", "--num-envs", "0"], 2, "--num-envs"),
        (["CartPole-v1", "--workers", "many"], 2, "give auto, 0"),
        (["CartPole-v1", "--seconds", "nan"], 2, "above 0"),
        (["CartPole-v1", "-k", "gravity"], 2, "NAME=VALUE"),
        (["CartPole-v1", "--skip", "Sync"], 2, "give one of"),
        (["Cartpole-v1"], 1, "did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "-k", "colour=red"], 1, "unexpected keyword argument 'colour'"),
        (["absent:make"], 1, "there is no module 'absent'; install it"),
        (["mine.py:Recorder"], 1, "as it is imported: mine"),
        (["mine:"], 1, "module:factory"),
        (["mine:Brokn"], 1, "did you mean 'Broken'?"),
        (["mine:returns_nothing"], 1, "returned None; make it return one env"),
        pytest.param(["mine:Broken", *NO_SB3], 1, "the wheels fell off", marks=pytest.mark.slow),
    ],
)
def test_bad_input_gets_one_line(arguments, status, words):
    done = run("bench", *arguments)
    assert (done.returncode, done.stdout) == (status, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("fastenv: error: ")
    assert words in line


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_an_interruption_leaves_no_process(number, folder):
    with subprocess.Popen(
        [FASTENV, "bench", "mine:Stuck", *NO_SB3],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        # A suite that runs in the background hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert wait_for((folder / "stuck").exists, 60)
        assert len(working_in(folder)) > 5
        os.killpg(process.pid, number)
        output, _ = process.communicate(timeout=20)
    assert (process.returncode, output) == (128 + number, b"")
    assert wait_for(lambda: not working_in(folder), 2)
