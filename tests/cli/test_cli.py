"""The ``fastenv`` command, run as a user runs it."""

import contextlib
import copy
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import gymnasium as gym
import matplotlib
import numpy as np
import psutil
import pytest

from fastenv._backends.placement import usable_cpus
from fastenv.cli import main
from fastenv.cli.bench import plot
from fastenv.cli.bench.report import print_report
from fastenv.cli.bench.split import PARTS

# Unlike `python -m`, the installed script does not have the working directory on its path.
FASTENV = Path(sys.executable).with_name("fastenv")
SB3_ROWS = ["fastenv.sb3.VecEnv", "DummyVecEnv", "SubprocVecEnv"]
WIDE = {"COLUMNS": "200"}
SHORT = ["--num-envs", "2", "--rounds", "3", "--seconds", "0.01"]


def skipping(*rows):
    return [f"--skip={row}" for row in rows]


NO_SB3 = [*SHORT, *skipping(*SB3_ROWS)]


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


@contextlib.contextmanager
def own_folder(path):
    shutil.copy(Path(__file__).parents[1] / "support/cli_envs.py", path / "mine.py")
    yield path
    assert wait_for(lambda: not working_in(path), 5), working_in(path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", WIDE["COLUMNS"])
    with own_folder(tmp_path):
        yield tmp_path


def run(*arguments, command=(FASTENV,), cwd=None):
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, cwd=cwd, env=os.environ | WIDE
    )


def test_help_has_examples_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fastenv"]
    for arguments, text in [(["--help"], "bench"), (["bench", "--help"], "fastenv bench CartPole")]:
        done = run(*arguments, command=command)
        assert done.returncode == 0
        assert text in done.stdout
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "stable_baselines3", "matplotlib"}


@pytest.mark.slow
def test_json_covers_both_classes_every_peer_and_the_limit():
    skipped = ["--skip=split", "--skip=EnvPool"]
    done = run("bench", "CartPole-v1", *SHORT, "--workers", "1", *skipped, "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    rows = {row["name"]: row for row in report["results"]}
    native, batched = rows.pop("fastenv native"), rows.pop("Gymnasium batched")
    ratio = native["steps_per_second"] / batched["steps_per_second"]
    assert (native["ratio_to_fastest_peer"], native["share_of_limit"]) == (ratio, None)
    peers = ["SyncVectorEnv", "AsyncVectorEnv", "DummyVecEnv", "SubprocVecEnv"]
    assert list(rows) == ["fastenv.VectorEnv", "fastenv.sb3.VecEnv", *peers, "limit"]
    assert (report["format_version"], report["split"], report["sweep"]) == (2, [], None)
    assert report["versions"]["gymnasium"] == gym.__version__
    assert report["hardware"]["usable_cpus"] == usable_cpus()
    assert report["settings"]["workers"] == 1
    assert report["settings"]["limit_loops"] == min(usable_cpus(), 2)
    rates = {
        name: np.average(row["rounds"], weights=row["round_seconds"]) for name, row in rows.items()
    }
    assert report["fastest_peer"] == max(peers, key=rates.get)
    for name, row in rows.items():
        assert len(row["rounds"]) == 3
        assert row["steps_per_second"] == rates[name] > 0
        assert row["ratio_to_fastest_peer"] == rates[name] / rates[report["fastest_peer"]]
        assert row["share_of_limit"] == rates[name] / rates["limit"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """One run with every option, of a factory that prints, where SB3 is not installed."""
    hide = "import sys; sys.modules['stable_baselines3'] = None"
    command = [sys.executable, "-c", f"{hide}; from fastenv.cli import main; sys.exit(main())"]
    keywords = ["-k", "size=(2, 3)", "--env-kwarg", "label=[bold]a b"]
    options = ["-n1", "--rounds=2", "--seconds=0.01", "--sweep", "--plot=a.png", "--verbose"]
    options.append("--policy-ms=0.01")
    with own_folder(tmp_path_factory.mktemp("swept")) as folder:
        done = run(
            "bench", "./mine.py:Noisy", *keywords, *options, "--json", command=command, cwd=folder
        )
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(report=json.loads(done.stdout), stderr=done.stderr, folder=folder)


@pytest.mark.slow
def test_without_sb3_its_rows_are_left_out(swept):
    rows = {row["name"]: row for row in swept.report["results"]}
    assert swept.report["not_installed"] == SB3_ROWS
    assert list(rows) == ["fastenv.VectorEnv", "SyncVectorEnv", "AsyncVectorEnv", "limit"]
    assert all(row["steps_per_second"] for row in rows.values())


@pytest.mark.slow
def test_a_factory_gets_its_keywords_and_cannot_spoil_the_json(swept):
    assert swept.report["settings"]["env_kwargs"] == {"size": [2, 3], "label": "[bold]a b"}
    assert "printed by Python" in swept.stderr
    assert "written to the descriptor" in swept.stderr


@pytest.mark.slow
def test_the_split_is_in_the_json(swept):
    (row,) = swept.report["split"]
    assert row["name"] == "fastenv.VectorEnv"
    assert row["advice"]["reason"]
    assert list(row["seconds"]) == list(row["shares"]) == list(PARTS)
    assert swept.report["profile"]["layers"][0]["name"] == "Noisy"
    assert min(row["seconds"]["steps"], row["seconds"]["fastenv"]) > 0
    assert row["seconds"]["policy"] == pytest.approx(1e-5)
    assert sum(row["shares"].values()) == pytest.approx(1)


@pytest.mark.slow
def test_a_sweep_ends_in_code_that_builds_the_recommended_batch(swept, capsys):
    sweep = swept.report["sweep"]
    rates = {
        (row["num_envs"], "auto" if row["is_auto"] else row["workers"]): row["steps_per_second"]
        for row in sweep["results"]
    }
    assert {(1, "auto"), (1, 0), (1, 1), (4, 0), (4, 4)} <= set(rates)
    best = sweep["recommended"]
    assert best["is_given"] or best["vs_given"]["interval"][0] > 1
    assert sweep["for_given_size"]["num_envs"] == 1

    print_report(swept.report)
    shown = capsys.readouterr().out
    assert all(f"{rate:,.0f}" in shown for rate in rates.values())
    assert shown.endswith(best["code"] + "\n")
    script = best["code"] + "\nprint(envs.num_envs, len(envs.worker_pids)); envs.close()"
    done = run(script, command=[sys.executable, "-c"])
    assert f"{best['num_envs']} {best['workers']}" in done.stdout.splitlines(), done.stderr


@pytest.mark.slow
def test_the_plot_shows_the_figures_and_the_users_text_as_it_is(swept, folder):
    assert (swept.folder / "a.png").read_bytes().startswith(b"\x89PNG")
    report = copy.deepcopy(swept.report)
    report["settings"]["env_kwargs"] = {"price": "$a^^b$"}
    report["results"][2] |= {"error": "no", "steps_per_second": None, "spread": None}
    report["results"].append(report["results"][0] | {"name": "fastenv native", "role": "native"})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot.save(report, folder / "a.svg")
    text = " ".join(ElementTree.parse(folder / "a.svg").getroot().itertext())
    speed = f"{report['results'][0]['steps_per_second']:,.0f}"
    for words in ("price='$a^^b$'", speed, "cannot run", "waiting", "4 envs", "recommended"):
        assert words in text
    assert text.index("SyncVectorEnv") < text.index("fastenv native") < text.index("with no Python")


@pytest.fixture(scope="module")
def in_a_terminal(tmp_path_factory):
    """What a run on an id of the user's own prints, and what it draws on stderr."""
    others = skipping(*SB3_ROWS, "SyncVectorEnv", "AsyncVectorEnv", "limit", "split")
    options = ["-n4", "-w0", "--rounds=3", "--seconds=0.01"]
    ours, theirs = pty.openpty()
    drawn = b""
    with (
        own_folder(tmp_path_factory.mktemp("terminal")) as folder,
        subprocess.Popen(
            [FASTENV, "bench", "mine:Waiting-v0", *options, *others],
            stdout=subprocess.PIPE,
            stderr=theirs,
            cwd=folder,
            env=os.environ | WIDE | {"TERM": "xterm"},
        ) as process,
    ):
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                drawn += chunk
        printed = process.stdout.read()
    assert process.returncode == 0, drawn
    return SimpleNamespace(printed=printed.decode(), drawn=drawn)


@pytest.mark.slow
def test_a_warning_in_fastenvs_row_reaches_the_user(in_a_terminal):
    assert "4 envs, fastenv on 0 workers" in in_a_terminal.printed
    assert "the server is slow" in in_a_terminal.printed.partition("Warning: ")[2]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(in_a_terminal):
    assert b"Round 3/3" in in_a_terminal.drawn
    assert b"100%" in in_a_terminal.drawn


FAULTS = {
    "raise": "RuntimeError: no daemons [/please]",
    "crash": "its process was killed",
    "hang": "no answer in 5 s",
}


@pytest.fixture(scope="module")
def faulty_runs(tmp_path_factory):
    """The others run while the one that hangs waits out its timeout."""

    def run_with(fault):
        options = [*NO_SB3, *skipping("fastenv.VectorEnv", "limit")]
        options += ["--timeout=5"] if fault == "hang" else []
        return run("bench", "mine:Fussy", "-k", f"fault={fault}", *options, cwd=folder)

    with own_folder(tmp_path_factory.mktemp("faults")) as folder, ThreadPoolExecutor(2) as pool:
        runs = {fault: pool.submit(run_with, fault) for fault in reversed(FAULTS)}
    return {fault: each.result() for fault, each in runs.items()}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_peer_that_cannot_run_the_env_is_reported(fault, faulty_runs):
    done = faulty_runs[fault]
    assert (done.returncode, done.stderr) == (0, "")
    assert f"AsyncVectorEnv cannot run this env: {FAULTS[fault]}" in done.stdout
    (row,) = [line for line in done.stdout.splitlines() if " SyncVectorEnv" in line]
    assert "1.00x" in row


@pytest.fixture
def complaint(monkeypatch, capfd):
    """Runs the command in this process, which spares an interpreter, and returns its one line."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run_here(arguments, status):
        monkeypatch.setattr(sys, "argv", ["fastenv", "bench", *arguments])
        assert main() == status
        printed, complained = capfd.readouterr()
        (line,) = complained.splitlines()
        assert not printed
        assert line.startswith("fastenv: error: ")
        return line

    return run_here


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "ENV"),
        (["CartPole-v1", "--num-envs", "0"], 2, "--num-envs"),
        (["CartPole-v1", "--workers", "many"], 2, "give auto, 0"),
        (["CartPole-v1", "--seconds", "nan"], 2, "above 0"),
        (["CartPole-v1", "-k", "gravity"], 2, "NAME=VALUE"),
        (["CartPole-v1", "--skip", "Sync"], 2, "give one of"),
        (["absent:make", "--plot", "a.txt"], 2, "ends in one of .png"),
        (["absent:make", "--plot", "absent/a.png"], 2, "there is no folder absent; create it"),
        (["Cartpole-v1"], 1, "did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "-k", "colour=red"], 1, "unexpected keyword argument 'colour'"),
        (["absent:make"], 1, "there is no module 'absent'; install it"),
        (["cartpole"], 1, "did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "--policy-ms", "-1"], 2, "milliseconds"),
        (["./mine.py"], 1, "./mine.py:make"),
        (["./absent.py:make"], 1, "there is no file ./absent.py"),
        (["mine:"], 1, "module:factory"),
        (["mine:Brokn"], 1, "did you mean 'Broken'?"),
        (["mine:returns_nothing"], 1, "returned None; make it return one env"),
        pytest.param(
            ["mine:Broken", *NO_SB3, "--skip=AsyncVectorEnv"],
            1,
            "the wheels fell off",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input_gets_one_line(arguments, status, words, complaint):
    assert words in complaint(arguments, status)


def test_the_script_exits_with_the_status():
    done = run("bench")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_a_plot_that_cannot_be_made_is_refused_first(complaint, folder, monkeypatch):
    (folder / "folder.png").mkdir()
    assert "cannot be written" in complaint(["absent:make", "--plot=folder.png"], 2)
    (folder / "old.png").write_text("kept")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for name in ("old.png", "new.png"):
        assert "pip install matplotlib" in complaint(["absent:make", f"--plot={name}"], 1)
    assert (folder / "old.png").read_text() == "kept"
    assert not (folder / "new.png").exists()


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
