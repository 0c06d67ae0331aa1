import gc
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest

import fastenv
import fastenv.sb3
from rigs import MODES, Clock, clocks, eventually, is_running, logged, zeros

FORKED = {"start_method": "fork"}


class Twin(Clock):
    """Its first number is its env's id, plus 100 for a spare."""

    level = 0

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed, options=options)
        return observation, info | {"level": self.level}

    def set_level(self, level):
        self.level = level


def twins(count, spare_mishaps=None, **keywords):
    def make(env_id, mishap=None):
        return partial(Twin, env_id, mishap=mishap, **{"length": 2 + env_id % 100} | keywords)

    spares = [make(100 + each, (spare_mishaps or {}).get(each)) for each in range(count)]
    return {"env_fns": [make(each) for each in range(count)], "spare_fns": spares, **FORKED}


def beginnings(envs, steps, seed=None, between=lambda step: None):
    """Each row's (env, drawn number, reset info) for every episode that it begins."""
    found = [[] for _ in range(envs.num_envs)]

    def note(observations, infos, mask):
        for row in np.flatnonzero(mask & (observations[:, 0, 2] == 0)):
            info = {key: infos[key][row] for key in ("seed", "level")}
            found[row].append((*observations[row, 0, :2], info))

    everyone = np.ones(envs.num_envs, bool)
    note(*envs.reset(seed=seed), everyone)
    for step in range(steps):
        between(step)
        observations, *_, infos = envs.step(zeros(envs))
        note(observations, infos, infos.get("_seed", ~everyone))
        if envs.autoreset_mode.value == "Disabled" and (mask := envs.finished).any():
            note(*envs.reset(options={"reset_mask": mask}), mask)
    return found


def test_twins_alternate_and_runs_repeat_in_any_mode_and_placement():
    runs = []
    for mode, workers in zip(MODES, ["auto", 1, 2], strict=True):
        with fastenv.VectorEnv(**twins(3), autoreset_mode=mode, workers=workers) as envs:
            assert len(set(envs.worker_pids)) == 2 * (3 if workers == "auto" else workers)
            runs += [[own[:4] for own in beginnings(envs, 17, seed=5)] for _ in range(2)]
            other = beginnings(envs, 17, seed=6)
    assert all(run == runs[0] for run in runs)
    seeds = [[info["seed"] for *_, info in own] for own in runs[0]]
    assert [own[0] for own in seeds] == [5, 6, 7]
    assert len({seed for own in seeds for seed in own}) == 12
    assert other[0][1][2]["seed"] not in seeds[1]  # Though both rows began with the seed 6.
    for row, own in enumerate(runs[0]):
        assert [env for env, *_ in own] == [row, 100 + row] * 2
        for _, drawn, info in own:
            assert drawn == Clock().reset(seed=int(info["seed"]))[0][0, 1]


def test_a_twin_resets_while_the_row_plays_and_only_once_an_episode(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "open"
    mishap = (lambda: eventually(gate.exists, 100), "reset", 0)
    with fastenv.VectorEnv(**twins(1, {0: mishap}, log=log, length=4)) as envs:
        envs.reset()
        assert eventually(lambda: len(logged(log, "reset")) == 2)
        for _ in range(4):
            envs.step([0])
        gate.touch()
        assert envs.step([0])[0][0, 0, [0, 2]].tolist() == [100, 0]
        assert eventually(lambda: len(logged(log, "reset")) == 3)
    assert sorted(env for env, _ in logged(log, "reset")) == [0, 0, 100]
    assert sorted(env for env, _ in logged(log, "close")) == [0, 100]


@pytest.mark.parametrize(
    "setter", [lambda envs: envs.set_attr("level", 3), lambda envs: envs.call("set_level", 3)]
)
def test_a_setter_reaches_the_very_next_episode_and_leaves_its_seed_alone(setter):
    with fastenv.VectorEnv(**twins(2)) as envs:
        plain = beginnings(envs, 9, seed=0)
        changed = beginnings(envs, 9, 0, lambda step: step == 1 and setter(envs))
    for before, after in zip(plain, changed, strict=True):
        assert [each[:2] for each in before] == [each[:2] for each in after]
        assert [info["level"] for *_, info in after] == [0] + [3] * (len(after) - 1)


def test_explicit_resets_get_their_own_options_and_a_schedule_is_asked_once_an_episode():
    asked = []

    def schedule(env_id, episode):
        asked.append(episode)
        return {"options": {"stage": episode}}

    with fastenv.VectorEnv(**twins(1, length=1), reset_schedule=schedule) as envs:
        envs.reset()
        stages = [envs.step([0])[-1].get("options") for _ in range(6)][1::2]
        assert [each["stage"][0] for each in stages] == [1, 2, 3]
        assert asked == [0, 1, 2, 3, 4]
        envs.step([0])
        assert envs.reset(options={"stage": -1})[1]["options"]["stage"][0] == -1
        assert len({envs.reset()[0][0, 0, 1] for _ in range(4)}) == 4


def test_the_sb3_class_gives_the_final_observation_and_then_the_twins_first():
    with fastenv.sb3.VecEnv(**twins(1, length=1)) as envs:
        envs.reset()
        envs.set_wrapper_attr("level", 2)
        observations, _, _, infos = envs.step(np.zeros(1, int))
        assert infos[0]["terminal_observation"][0, [0, 2]].tolist() == [0, 1]
        assert observations[0, 0, [0, 2]].tolist() == [100, 0]
        assert envs.reset_infos[0]["level"] == 2


def test_a_hidden_reset_that_raises_is_reported_when_its_turn_comes():
    with fastenv.VectorEnv(**twins(1, {0: ("raise", "reset", 0)}, length=1)) as envs:
        envs.reset()
        envs.step([0])
        with pytest.raises(ZeroDivisionError, match="env 0, in reset"):
            envs.step([0])


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("then_sets", [False, True])
def test_a_twin_that_is_lost_comes_back_with_its_seed_and_its_setters(workers, then_sets):
    def kill_spares(step):
        if step == 0:
            envs.set_attr("level", 1)
            os.kill(pid := envs.worker_pids[-1], signal.SIGKILL)
            assert eventually(lambda: not is_running(pid))
            if then_sets:
                envs.set_attr("level", 1)

    options = {"on_failure": "restart", "workers": workers, "autoreset_mode": "SameStep"}
    with fastenv.VectorEnv(**twins(3), **options) as envs:
        after_loss = beginnings(envs, 12, 0, kill_spares)
        expected = beginnings(envs, 12, 0)
    assert [own[1:] for own in after_loss] == [own[1:] for own in expected]


def test_recycled_twins_play_the_same_episodes():
    with fastenv.VectorEnv(**twins(3), workers=2) as envs:
        expected = beginnings(envs, 45, 0)
    with fastenv.VectorEnv(**twins(3), workers=2, recycle_after_episodes=3) as envs:
        first_pids = set(envs.worker_pids)
        assert beginnings(envs, 45, 0) == expected
        assert first_pids.isdisjoint(envs.worker_pids)


def test_what_spares_cannot_do_is_refused():
    for keywords, words in [
        ({"spare_fns": clocks(1)}, "1 factories for 2 envs"),
        ({"spare_fns": clocks(2), "workers": 0}, "workers=0 has none"),
        ({"spare_fns": Clock}, "a list of factories"),
    ]:
        with pytest.raises(ValueError, match=words):
            fastenv.VectorEnv(clocks(2), **keywords)
    with pytest.raises(ValueError, match="the spare of env 1"):
        fastenv.VectorEnv(clocks(2), spare_fns=[Clock, partial(gym.make, "CartPole-v1")], **FORKED)
    with fastenv.VectorEnv(**twins(1)) as envs:
        envs.reset()
        with pytest.raises(fastenv.SnapshotError, match="spare_fns"):
            envs.snapshot()


def test_a_schedule_may_return_the_same_options_changed_in_place():
    options = {}

    def schedule(env_id, episode):
        options["level"] = 10 * env_id + episode
        return {"options": options}

    with fastenv.VectorEnv(**twins(2, length=1), reset_schedule=schedule) as envs:
        assert envs.reset()[1]["options"]["level"].tolist() == [0, 10]
        envs.step(zeros(envs))
        assert envs.step(zeros(envs))[-1]["options"]["level"].tolist() == [1, 11]


def test_a_closed_batch_holds_no_descriptor_of_its_twins():
    gc.collect()
    before = psutil.Process().num_fds()
    with fastenv.VectorEnv(**twins(2)) as envs:
        envs.reset()
    assert psutil.Process().num_fds() <= before


class Picky(Clock):
    """It cannot begin with the seed 13, nor with the first large seed that any copy is given."""

    def reset(self, *, seed=None, options=None):
        if not os.path.exists(self.cursed) and (seed or 0) > 99:
            self.cursed.write_text(str(seed))
        if seed == 13 or ((seed or 0) > 99 and self.cursed.read_text() == str(seed)):
            raise ZeroDivisionError("no level has this seed")
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("how", ["spares", "recycling", "recycling in a pool"])
def test_a_restart_gives_up_a_derived_seed_that_fails_but_not_a_given_one(how, tmp_path):
    def make():
        env = Picky(length=1)
        env.cursed = tmp_path / "seed"
        return env

    options = {"spare_fns": [make]} if how == "spares" else {"recycle_after_episodes": 1}
    options |= {"on_failure": "restart", "restart_backoff": 0, "max_restarts": 2, **FORKED}
    if "pool" in how:
        with fastenv.Pool([make], workers=1, **options) as pool:
            pool.start(seed=0)
            for _ in range(2):
                pool.send([0], pool.recv().env_ids)
            infos = pool.recv().infos
    else:
        with fastenv.VectorEnv([make], workers=1, **options) as envs:
            envs.reset(seed=0)
            infos = [envs.step([0])[-1] for _ in range(2)][-1]
            with pytest.raises(fastenv.WorkerError, match="no level has this seed"):
                envs.reset(seed=13)
    assert infos["seed"][0] not in (0, int((tmp_path / "seed").read_text()))
