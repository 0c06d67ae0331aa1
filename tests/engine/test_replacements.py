"""What an env that takes another's place inherits: after a restart, recycling, or as a spare."""

import ctypes
import os
import random
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

import fastenv
from compare import assert_same
from fastenv._backends.worker_backend import WorkerBackend
from rigs import MODES, Clock, clocks, logged, zeros

RAISE, KILL, _ = Clock.ACTIONS
RESTART = {"on_failure": "restart", "restart_backoff": 0}
batch = partial(fastenv.VectorEnv, workers=1, start_method="fork")
every_replacement = pytest.mark.parametrize("how", ["restart", "recycling", "spare"])


def options_for(how, factory):
    return {
        "restart": RESTART,
        "recycling": {"recycle_after_episodes": 2},
        "spare": {"spare_fns": [factory]},
    }[how]


def play(envs, how, steps=12):
    """Yields each step's results. The env is replaced at least once."""
    for step in range(steps):
        yield envs.step([KILL if how == "restart" and step % 7 == 4 else 0])


class Tunable(Clock):
    def __init__(self):
        super().__init__(length=2)
        self.parameters, self.pokes = {}, 0

    def set_parameter(self, name, value):
        self.parameters[name] = value

    def set_parameters(self, values):
        self.parameters.update(values)

    def set_start(self, start):
        self.parameters["start"] = start + self.origin  # Only a reset makes the origin.

    def poke(self):
        self.pokes += 1

    def reset(self, **keywords):
        self.origin = 100
        return super().reset(**keywords)


@every_replacement
def test_setters_reach_a_replacement_in_order_and_other_calls_do_not(how):
    with batch([Tunable], **options_for(how, Tunable)) as envs:
        envs.reset(seed=0)
        first_pid = envs.call("pid")
        envs.call("set_parameter", "mass", 1)
        envs.call("set_parameter", "drag", value=2)
        envs.call("set_parameters", {"mass": 3, "wind": 4})
        envs.call("set_parameters", {"slope": 5})
        envs.call("set_parameter", "wind", 6)
        envs.call("set_start", 7)
        envs.call("poke")
        next(each for each in play(envs, how) if envs.call("pid") != first_pid)
        expected = {"mass": 3, "drag": 2, "wind": 6, "slope": 5, "start": 107}
        assert envs.get_attr("parameters") + envs.get_attr("pokes") == (expected, 0)


def test_only_the_last_value_of_a_setter_is_replayed(tmp_path):
    class Logging(Clock):
        def set_pose(self, position, velocity):
            self.note("pose")

    with batch([partial(Logging, log=tmp_path / "log")], **RESTART) as envs:
        envs.reset()
        for step in range(20):
            envs.call("set_pose", np.full(2, step), step / 2)
        envs.step([KILL])
    assert len(logged(tmp_path / "log", "pose")) == 21


def test_a_setter_whose_wait_was_interrupted_is_replayed_too():
    class Slow(Clock):
        def set_gain(self, gain, pid):
            self.gain = gain
            if self.first_pid != os.getpid():
                return
            os.kill(pid, signal.SIGINT)
            time.sleep(0.2)

        first_pid = 0

    with batch([Slow], **RESTART) as envs:
        envs.reset()
        envs.set_attr("first_pid", envs.call("pid")[0])
        pytest.raises(KeyboardInterrupt, envs.call, "set_gain", 4.0, os.getpid())
        envs.step([KILL])
        assert envs.get_attr("gain") == (4.0,)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_called", [False, True])
def test_a_restarted_env_is_reset_once_even_if_a_call_needs_that_early(tmp_path, mode, is_called):
    def make():
        return Monitor(Clock(log=tmp_path / "log"), allow_early_resets=False)

    with fastenv.VectorEnv([make], workers=0, autoreset_mode=mode, **RESTART) as envs:
        envs.reset(seed=0)
        observations = envs.step([RAISE])[0]
        if is_called:
            assert envs.get_attr("needs_reset") == (False,)
        if mode != "SameStep":
            observations = (envs.step([0]) if mode == "NextStep" else envs.reset())[0]
        seed = envs.get_attr("np_random_seed")[0]
        assert envs.step([0])[1].tolist() == [1]
    assert len(logged(tmp_path / "log", "reset")) == 2
    assert observations[0, 0, 1] == Clock().reset(seed=seed)[0][0, 1]


def test_an_env_that_raised_alone_in_its_worker_gets_a_new_process():
    with batch(clocks(3), workers=2, **RESTART) as envs:
        envs.reset()
        before = envs.call("pid")
        envs.step([RAISE, 0, RAISE])
        assert [old == new for old, new in zip(before, envs.call("pid"), strict=True)] == [1, 1, 0]


@every_replacement
def test_a_monitor_file_keeps_every_episode(tmp_path, how):
    def make():
        return Monitor(Clock(length=2), str(tmp_path / "0"))

    with batch([make], autoreset_mode="SameStep", **options_for(how, make)) as envs:
        envs.reset(seed=0)
        ends = sum(terminated[0] for _, _, terminated, *_ in play(envs, how, 20))
    assert load_results(str(tmp_path))["r"].tolist() == [3] * ends
    assert ends >= 8


def test_a_log_with_a_new_name_each_time_keeps_its_name(tmp_path):
    def make():
        env = Clock(length=1)
        env.file = (tmp_path / f"{os.getpid()}.log").open("w")
        return env

    with batch([make], recycle_after_episodes=1) as envs:
        envs.reset()
        pids = {envs.call("pid")[0]} | {envs.call("pid")[0] for _ in play(envs, "recycling", 4)}
    assert {path.name for path in tmp_path.iterdir()} == {f"{pid}.log" for pid in pids}


@pytest.mark.parametrize("how", ["recycling", "spare"])
@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
def test_no_video_is_overwritten(tmp_path, how):
    class Visible(Clock):
        render_mode, metadata = "rgb_array", {"render_fps": 4}

        def render(self):
            return np.zeros((16, 16, 3), np.uint8)

    def make():
        return gym.wrappers.RecordVideo(Visible(length=1), str(tmp_path), lambda each: each == 0)

    with batch([make], autoreset_mode="SameStep", **options_for(how, make)) as envs:
        envs.reset()
        pids = {envs.call("pid") for _ in play(envs, how, 3)}
    assert len(list(tmp_path.glob("*.mp4"))) == len(pids) == 2


def test_a_hidden_reset_that_hangs_is_reported_as_a_reset():
    spare = partial(Clock, mishap=("hang", "reset", 0))
    with batch([partial(Clock, length=1)], spare_fns=[spare], env_timeout=0.5) as envs:
        envs.reset()
        envs.step([0])
        assert pytest.raises(fastenv.EnvTimeoutError, envs.step, [0]).value.call == "reset"


class Shaped(Clock):
    def set_shaping(self, shaping):
        self.gain = shaping(self.gain)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("taken_at", [3, 5, 8])
def test_a_restored_batch_goes_on_bit_for_bit_through_restarts_and_recycling(
    tmp_path, mode, taken_at
):
    def run(envs, steps):
        faults = {2: [RAISE, 0, 0], 11: [0, KILL, 0], 14: [0, 0, RAISE]}
        return [envs.step(faults.get(step, zeros(envs)))[:4] for step in steps]

    factories = [partial(Shaped, env_id, length=2 + env_id) for env_id in range(3)]
    make = partial(batch, factories, autoreset_mode=mode, recycle_after_episodes=3, **RESTART)
    with make() as envs:
        envs.reset(seed=0)
        envs.set_attr("gain", [2.0, 3.0, 4.0])
        envs.call("set_shaping", lambda gain: -gain)
        run(envs, range(taken_at))
        envs.snapshot().save(tmp_path / "saved")
        straight = run(envs, range(taken_at, 20))
        envs.set_attr("gain", 25.0)
        envs.restore(tmp_path / "saved")
        assert_same(run(envs, range(taken_at, 20)), straight)
    with make() as envs:
        envs.restore(tmp_path / "saved")
        assert_same(run(envs, range(taken_at, 20)), straight)
        assert envs.get_attr("gain") == (-2, -3, -4)


def test_setters_from_a_batch_without_restarts_reach_one_with_them():
    with batch([Clock]) as envs:
        envs.reset()
        envs.set_attr("gain", 2.0)
        snapshot = envs.snapshot()
    with batch([Clock], **RESTART) as envs:
        envs.restore(snapshot)
        envs.step([KILL])
        assert envs.get_attr("gain") == (2.0,)


@pytest.mark.parametrize("names", [gym.vector.AutoresetMode, [(0, 1), (1, 0)], [int, float]])
def test_setters_are_told_apart_by_any_kind_of_name(names):
    with batch([Tunable], workers=0, **RESTART) as envs:
        envs.reset()
        for name in names:
            envs.call("set_parameter", name, 0.5)
        envs.call("set_parameter", value=0.5, name="mass")
        envs.call("set_parameter", value=0.5, name="drag")
        envs.step([RAISE])
        assert envs.get_attr("parameters") == (dict.fromkeys([*names, "mass", "drag"], 0.5),)


@pytest.mark.parametrize("how", ["w+", "w+b", "x", "header, then append", "at the first reset"])
def test_an_envs_own_log_keeps_every_line_and_its_settings_are_not_copied(tmp_path, how):
    log = tmp_path / "steps.log"

    class Logging(Clock):
        def __init__(self):
            super().__init__(length=2)
            (tmp_path / "settings").write_text(f"{os.getpid()}\n")
            self.file = log.open(how) if len(how) < 4 else None
            if how == "header, then append":
                log.write_text("header\n")

        def reset(self, **keywords):
            if how == "at the first reset":
                self.file = self.file or log.open("w")
            return super().reset(**keywords)

        def step(self, action):
            with log.open("a") as file:
                file.write("step\n")
            return super().step(action)

    with batch([Logging], autoreset_mode="SameStep", recycle_after_episodes=1) as envs:
        envs.reset()
        list(play(envs, "recycling", 5))
    assert sum(path.read_text().count("step") for path in tmp_path.glob("*.log")) == 5
    assert len(list(tmp_path.glob("*settings"))) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_logs_that_a_later_step_or_native_code_opens_are_kept(tmp_path, workers):
    libc = ctypes.CDLL(None)

    class Logging(Clock):
        def __init__(self):
            super().__init__(length=9)
            self.native, self.late = libc.creat(bytes(tmp_path / "native.log"), 0o600), None

        def step(self, action):
            result = super().step(action)
            self.late = self.late or (tmp_path / "late.log").open("wb", 0)
            for descriptor in (self.native, self.late.fileno()):
                os.write(descriptor, b"step\n")
            (tmp_path / "status").write_text("running")
            return result

        def close(self):
            os.close(self.native)
            self.late.close()

    with batch([Logging], workers=workers, autoreset_mode="SameStep", **RESTART) as envs:
        envs.reset()
        for number, action in enumerate([0, 0, RAISE, 0, 0, RAISE, 0, 0]):
            envs.step([action])
            (tmp_path / f"script{number % 5}").write_text("The script's own")
    for name in ("native", "late"):
        assert sum(each.read_text().count("step") for each in tmp_path.glob(f"*{name}.log")) == 6
    assert not [*tmp_path.glob("part*status"), *tmp_path.glob("part*script*")]


def test_recycling_with_another_split_among_workers_is_refused():
    with batch(clocks(4), workers=2, recycle_after_episodes=3) as envs:
        envs.reset()
        snapshot = envs.snapshot()
    with batch(clocks(4), workers=1, recycle_after_episodes=3) as envs:
        pytest.raises(fastenv.SnapshotError, envs.restore, snapshot).match("workers=2")


class Unseeded(Clock):
    def __init__(self):
        super().__init__(length=2)
        self.mass = np.random.rand() + np.random.default_rng().random() + random.Random().random()
        self.action_space = gym.spaces.Discrete(1000)

    def step(self, action):
        observation, _, *others = super().step(action)
        return observation, self.mass + self.action_space.sample(), *others


def test_a_run_that_was_never_seeded_resumes_through_recycling():
    with batch([Unseeded], recycle_after_episodes=1) as envs:
        envs.reset()
        snapshot, straight = envs.snapshot(), [each[:4] for each in play(envs, "recycling", 5)]
    np.random.rand()  # As in a new process, the script's streams are elsewhere.
    with batch([Unseeded], recycle_after_episodes=1) as envs:
        envs.restore(snapshot)
        assert_same([each[:4] for each in play(envs, "recycling", 5)], straight)


def test_ctrl_c_while_an_env_is_recycled_keeps_its_derived_seed(tmp_path):
    main = os.getpid()

    def make():
        if (tmp_path / "interrupt").exists():
            (tmp_path / "interrupt").unlink()
            os.kill(main, signal.SIGINT)
        return Clock(length=2)

    def seed_after_recycling(is_interrupted):
        with batch([make], recycle_after_episodes=1) as envs:
            envs.reset(seed=0)
            list(play(envs, "recycling", 2))
            if is_interrupted:
                (tmp_path / "interrupt").touch()
                pytest.raises(KeyboardInterrupt, envs.step, [0])
            envs.step([0])
            return envs.get_attr("np_random_seed")

    assert seed_after_recycling(True) == seed_after_recycling(False)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ctrl_c_while_a_pool_recycles_an_env_keeps_its_derived_seed(tmp_path, mode):
    main = os.getpid()

    def make():
        if (tmp_path / "interrupt").exists():
            (tmp_path / "interrupt").unlink()
            os.kill(main, signal.SIGINT)
        return Clock(length=3)

    def seed_after_recycling(is_interrupted):
        options = {"workers": 1, "recycle_after_episodes": 1, "autoreset_mode": mode}
        with fastenv.Pool([make], **options) as pool:
            pool.start(seed=0)
            pool.recv()
            if is_interrupted:
                (tmp_path / "interrupt").touch()
            interrupts = 0
            for _ in range(4):
                try:
                    pool.send([0], [0])
                    pool.recv()
                except KeyboardInterrupt:
                    interrupts += 1
                    pool.recv()
            assert interrupts == is_interrupted
            return pool.get_attr("np_random_seed")

    assert seed_after_recycling(True) == seed_after_recycling(False)


def test_a_setter_is_replayed_with_the_value_that_it_was_sent():
    with batch([Tunable], **RESTART) as envs:
        envs.reset()
        values = {"mass": 1}
        envs.call_async("set_parameters", values)
        values["mass"] = 2
        envs.call_wait()
        envs.step([RAISE])
        assert envs.get_attr("parameters") == ({"mass": 1},)


def test_ctrl_c_as_an_env_moves_leaves_no_worker_behind(monkeypatch):
    retire = WorkerBackend.retire_worker

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        retire(*arguments)

    with batch([Clock], **RESTART) as envs:
        envs.reset()
        monkeypatch.setattr(WorkerBackend, "retire_worker", interrupted)
        pytest.raises(KeyboardInterrupt, envs.step, [RAISE])
        envs.reset()
        assert envs.worker_pids == list(envs.call("pid"))
