"""``fastenv doctor``."""

import os
import re
import resource
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from fastenv import _core
from fastenv._backends import placement
from fastenv._common.cgroups import memory_quota
from fastenv.cli import doctor, main


def rows(output):
    return dict(re.findall(r"^  (.+?)  +(.*)", output, re.MULTILINE))


@pytest.fixture
def examine(monkeypatch, capsys):
    """Runs the command in this process, with its workers forked."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["fastenv", "doctor"])
    monkeypatch.setitem(doctor._TRIALS["in 2 workers"][1], "start_method", "fork")

    def run(status=0):
        assert main() == status
        printed, complained = capsys.readouterr()
        assert ("the self-test failed" in complained) == (status != 0)
        return rows(printed)

    return run


@pytest.mark.slow
def test_it_reports_the_limits_that_it_runs_under_and_imports_no_extra():
    def confine():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))

    command = [sys.executable, "-X", "importtime", "-m", "fastenv", "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=confine)
    assert done.returncode == 0, done.stdout
    shown = rows(done.stdout)
    assert (shown["numpy"], shown["gymnasium"]) == (np.__version__, gym.__version__)
    assert shown["instruction set"].startswith(_core.instruction_sets()[0])
    cause = "the affinity mask" if os.cpu_count() > 1 else "the machine"
    assert shown["usable CPUs"].startswith(f"1, by {cause} (")
    assert shown["descriptors"] == "200 (ulimit -n can raise it to 300)"
    assert shown["sb3"].startswith("stable-baselines3 2.")
    assert [shown[name] for name in doctor._TRIALS] == ["ok"] * 3
    assert not re.search(r"\| +(torch|ray|grpc|matplotlib)$", done.stderr, re.MULTILINE)


def test_extras_come_from_the_metadata_and_a_missing_one_gets_its_command(
    examine, tmp_path, monkeypatch
):
    (tmp_path / "fastenv_rl-9.dist-info").mkdir()
    (tmp_path / "fastenv_rl-9.dist-info/METADATA").write_text(
        "Name: fastenv-rl\nVersion: 9\n"
        'Requires-Dist: numpy>=1; extra == "here"\n'
        'Requires-Dist: numpy; extra == "half"\n'
        'Requires-Dist: not-here[all]>=2; extra == "half"\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    shown = examine()
    assert (shown["fastenv-rl"], shown["here"]) == ("9", f"numpy {np.__version__}")
    assert shown["half"] == "missing; run: pip install 'not-here[all]>=2'"


@pytest.mark.parametrize(
    ("mask", "quota", "granted", "start", "end"),
    [
        (64, 2.5, "8", "3, by a cgroup's quota (", "64; SLURM_CPUS_PER_TASK gives 8)"),
        (64, None, "8", "8, by SLURM_CPUS_PER_TASK (", "the affinity mask gives 64)"),
        (8, None, "8", "8, by the affinity mask (the machine gives 64;", "gives 8)"),
        (64, None, "4(x2)", "64, by the machine (", "TASK='4(x2)' is no count, so is ignored)"),
    ],
)
def test_the_limit_on_cpus_is_named(examine, monkeypatch, mask, quota, granted, start, end):
    monkeypatch.setattr(doctor, "_TRIALS", {})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(placement, "allowed_cpus", lambda: range(mask))
    monkeypatch.setattr(placement, "cpu_quota", lambda _: quota)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    shown = examine()["usable CPUs"]
    assert shown.startswith(start)
    assert shown.endswith(end)


def test_a_trial_that_raises_fails_alone(examine, monkeypatch):
    monkeypatch.setenv("FASTENV_INSTRUCTION_SET", "mmx")
    shown = examine(status=1)
    assert shown["native kernel"].startswith("FAILED: ValueError: FASTENV_INSTRUCTION_SET='mmx'")
    assert shown["in the main process"] == shown["in 2 workers"] == "ok"


@pytest.mark.old_releases
def test_a_wrong_value_fails(examine, monkeypatch):
    make_vec = fastenv.make_vec

    def skewed(*arguments):
        return gym.wrappers.vector.TransformReward(make_vec(*arguments), lambda paid: paid + 1e-3)

    monkeypatch.setattr(doctor, "make_vec", skewed)
    shown = examine(status=1)
    assert all("values differ" in shown[name] for name in doctor._TRIALS)


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}, 4096),
        ("4:memory:/job\n2:cpu:/", {"memory/job/memory.limit_in_bytes": "8192"}, 8192),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("", {}, None),
    ],
)
def test_the_memory_quota_is_the_tightest_cgroups(tmp_path, groups, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_quota(tmp_path) == quota
