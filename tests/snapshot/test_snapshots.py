"""Snapshots of whole batches. tests/snapshot/test_env_state.py covers the state of single envs."""

import hashlib
import os
import signal
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import fastenv
from rigs import MODES, Clock, clocks, run_script, zeros

batch = partial(fastenv.VectorEnv, workers=2, context="fork")
pendulums = [partial(gym.make, "Pendulum-v1", max_episode_steps=7)] * 3


def play(envs, steps=20):
    """A digest of all that the next steps return."""
    digest = hashlib.sha256()
    envs.action_space.seed(0)
    for _ in range(steps):
        for part in envs.step(envs.action_space.sample())[:4]:
            digest.update(part.tobytes())
        if envs.autoreset_mode.value == "Disabled" and envs.finished.any():
            digest.update(envs.reset(options={"reset_mask": envs.finished})[0].tobytes())
    return digest.hexdigest(), accounts(envs)


def accounts(envs):
    arrays = envs.episode_returns, envs.episode_lengths, envs.episode_counts
    return [array.tolist() for array in arrays], envs.total_steps


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("workers", "other_workers"), [(0, 2), (2, 0), (2, 3)])
def test_a_restored_batch_goes_on_bit_for_bit(mode, workers, other_workers):
    ended = []
    options = {
        "autoreset_mode": mode,
        "max_episode_steps": 5,
        "on_episode_end": lambda e: ended.append((e.env_id, e.number, e.reward, e.variables)),
        "reset_schedule": lambda _, episode: {"options": {"episode": episode}},
    }
    with batch(clocks(4), workers=workers, **options) as envs:
        envs.reset(seed=0)
        play(envs, 2)
        shown = envs.step(zeros(envs))[0]  # Env 0 ends here, and may await its reset.
        if mode == "Disabled":
            shown = envs.reset(options={"reset_mask": envs.finished})[0]
        envs.variables[3]["notes"] = ["kept"]
        snapshot, before = envs.snapshot(), accounts(envs)
        ended.clear()
        expected = play(envs), list(ended)
        with batch(clocks(4), workers=other_workers, **options) as others:
            for restored in (envs, others, others):
                ended.clear()
                assert np.array_equal(restored.restore(snapshot), shown)
                assert accounts(restored) == before
                assert (play(restored), ended) == expected
    assert {"notes": ["kept"]} in [variables for *_, variables in ended]


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Ant-v5", "ale_py:ALE/Breakout-v5"])
def test_a_file_resumes_in_a_new_process_with_another_worker_count(tmp_path, env_id):
    with fastenv.make_vec(env_id, 3, vector_kwargs={"workers": 2}, max_episode_steps=40) as envs:
        envs.reset(seed=0)
        play(envs, 30)
        envs.snapshot().save(tmp_path / "saved")
        expected = play(envs, 60)
    source = f"""
        import os, sys, fastenv
        sys.path.append({str(Path(__file__).parent)!r})
        from test_snapshots import play
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The simulators print banners.
        with fastenv.make_vec({env_id!r}, 3, "async", max_episode_steps=40) as envs:
            envs.restore("saved")
            print(play(envs, 60))
        """
    assert run_script(tmp_path, source) == f"{expected}\n"


@pytest.mark.slow
def test_the_sb3_class():
    from fastenv.sb3 import VecEnv

    def rewards(envs):
        return [envs.step(np.ones((3, 1), np.float32))[1].tolist() for _ in range(20)]

    with VecEnv(pendulums, "fork") as envs, VecEnv(pendulums, workers=0) as others:
        shown = envs.reset()
        snapshot = envs.snapshot()
        assert np.array_equal(others.restore(snapshot), shown)
        assert rewards(others) == rewards(envs)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_env_forks_into_many_and_the_rest_are_left_alone(workers):
    with batch(clocks(4, length=9), workers=workers) as envs:
        envs.reset(seed=0)
        envs.step([0, 1, 0, 0])
        envs.variables[1]["path"] = []
        root = envs.snapshot(1)
        before = envs.step(zeros(envs))[0]
        shown = envs.restore(root, indices=[0, 3])
        assert root.env_ids == [1]
        assert shown[:, 0, ::2].tolist() == [[1, 1], [1, 2], [2, 2], [1, 1]]
        assert np.array_equal(shown[1:3], before[1:3])
        assert envs.variables[0] == envs.variables[3] == {"path": []}
        assert envs.variables[0]["path"] is not envs.variables[3]["path"]
        envs.step([0, 0, 0, 1])
        assert (envs.episode_returns.tolist(), envs.total_steps) == ([3.25, 6.25, 6, 3.5], 12)


def test_text_and_nested_observations_are_restored():
    def nested(shown):
        return {"text": f"t{shown[0, 2]:.0f}", "pair": (np.int64(shown[0, 2]), shown.copy())}

    with batch(clocks(2), transform_obs=nested) as envs:
        envs.reset()
        expected = envs.step([0, 0])[0]
        snapshot = envs.snapshot()
        envs.step([0, 0])
        shown = envs.restore(snapshot)
    assert shown["text"] == ("t1", "t1")
    np.testing.assert_equal(shown, expected)


def test_a_restore_revives_a_batch_whose_env_raised_or_whose_worker_died():
    with batch(clocks(2)) as envs:
        pytest.raises(ResetNeeded, envs.snapshot)
        envs.reset()
        snapshot, part = envs.snapshot(), envs.snapshot(0)
        pytest.raises(ZeroDivisionError, envs.step, [0, 7])
        pytest.raises(ResetNeeded, envs.restore, part)
        envs.restore(snapshot)
        expected = play(envs)
    with batch(clocks(2), on_failure="restart") as envs:
        envs.reset()
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        pytest.raises(fastenv.SnapshotError, envs.snapshot).match("env 1 restarted")
        envs.restore(snapshot)
        assert play(envs) == expected


def test_what_cannot_be_captured_is_refused_by_name():
    class Connected(Clock):
        def __init__(self):
            super().__init__()
            self.connection = open(os.devnull)  # noqa: SIM115

        def close(self):
            self.connection.close()

    with batch([Clock, Connected]) as envs:
        envs.reset()
        pytest.raises(fastenv.SnapshotError, envs.snapshot).match(r"connection[\s\S]*env 1")
        envs.variables[0]["lock"] = threading.Lock()
        pytest.raises(fastenv.SnapshotError, envs.snapshot, 0).match(r"variables\[0\]")
        assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_a_snapshot_that_does_not_fit_changes_nothing(tmp_path):
    def snapshot_of(factories, **options):
        with batch(factories, workers=0, **options) as envs:
            envs.reset(seed=9)
            play(envs, 7)
            return envs.snapshot()

    wrapped = [*pendulums[:2], lambda: gym.wrappers.RecordEpisodeStatistics(pendulums[0]())]
    good = snapshot_of(pendulums, autoreset_mode="SameStep")
    good.save(tmp_path / "good")
    data = (tmp_path / "good").read_bytes()
    version_at = len(b"\x89fastenv-snapshot\r\n")
    files = [
        (b"", "not a fastenv snapshot"),
        (b"PK\x03\x04" + data, "not a fastenv snapshot"),
        (data.replace(b"\r\n", b"\n"), "not a fastenv snapshot"),
        (data[:10], "truncated"),
        (data[:40], "truncated"),
        (data[:-1], "truncated"),
        (data + b"\n", "damaged"),
        (data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "damaged"),
        (data[:version_at] + b"\x63" + data[version_at + 1 :], "format 99.*upgrade"),
    ]
    attempts = [
        (
            snapshot_of(wrapped, autoreset_mode="SameStep"),
            None,
            r"RecordEpisodeStatistics[\s\S]*env 2",
        ),
        (snapshot_of(pendulums[:2]), None, "batch of 2 envs"),
        (snapshot_of(clocks(3)), None, "observations are"),
        (snapshot_of(pendulums), None, "autoreset mode"),
        (good, [0, 1], "holds 3 envs"),
        (good, [0, 1, 1], "different index"),
    ]
    for number, (content, words) in enumerate(files):
        (tmp_path / str(number)).write_bytes(content)
        attempts.append((tmp_path / str(number), None, words))
    runs = []
    for tried in ([], attempts):
        with batch(pendulums, autoreset_mode="SameStep") as envs:
            envs.reset(seed=0)
            for snapshot, indices, words in tried:
                pytest.raises(fastenv.SnapshotError, envs.restore, snapshot, indices).match(words)
            runs.append(play(envs))
    assert runs[0] == runs[1]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    with batch(clocks(2), workers=0) as envs:
        envs.reset()
        envs.snapshot(0).save(tmp_path / "saved")
        monkeypatch.setattr(os, "fsync", full_disk)
        pytest.raises(OSError, envs.snapshot().save, tmp_path / "saved").match("No space")
        pytest.raises(OSError, envs.snapshot().save, tmp_path / "no/saved").match("create")
    assert os.listdir(tmp_path) == ["saved"]
    assert fastenv.Snapshot.load(tmp_path / "saved").env_ids == [0]


def test_a_file_of_format_1_still_resumes():
    """The file was saved ten steps into this very run."""
    with batch(pendulums) as fresh, batch(pendulums) as resumed:
        fresh.reset(seed=0)
        play(fresh, 10)
        resumed.restore(Path(__file__).parents[1] / "data/pendulums-format-1.snapshot")
        assert resumed.total_steps == fresh.total_steps == 27
        for _ in range(20):
            torques = fresh.action_space.sample()
            shown = resumed.step(torques)[0]
            # Another machine's sine may differ in the last bit.
            np.testing.assert_allclose(shown, fresh.step(torques)[0], atol=1e-5)


def test_a_file_that_is_replaced_keeps_its_permissions(tmp_path, monkeypatch):
    path, while_written = tmp_path / "saved", []
    monkeypatch.setattr(os, "fsync", lambda file: while_written.append(os.fstat(file).st_mode))
    with batch(clocks(1), workers=0) as envs:
        envs.reset()
        envs.snapshot().save(path)
        (tmp_path / "ordinary").touch()
        assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
        for mode in (0o600, 0o660):
            path.chmod(mode)
            while_written.clear()
            envs.snapshot().save(path)
            assert path.stat().st_mode & 0o777 == while_written[0] & 0o777 == mode
        pytest.raises(OSError, envs.snapshot().save, tmp_path).match("folder")
