"""Batched envs in a batch, against the same envs stepped directly."""

import asyncio
import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import NormalizeReward
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

import fastenv
import fastenv.aio
import fastenv.sb3
from batched_envs import Walks, cartpoles, chatty, part, pong, pool, rows_of, sync
from compare import assert_same, spoil
from placements import IN_MAIN, IN_WORKERS, in_main_and_workers

pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|EnvPool seeds are fixed)")

MODES = ["NextStep", "SameStep", "Disabled"]
SIZES = [3, 1, 2]


def batch(make, mode="NextStep", sizes=SIZES, own_mode=None, **options):
    env_fns = [partial(make, size, own_mode or mode) for size in sizes]
    return fastenv.VectorEnv(env_fns, autoreset_mode=mode, **(options or IN_MAIN))


def play(envs, steps, mode):
    """Yields what each call returns, with masked resets where autoreset is disabled."""
    actions = batch_space(envs.single_action_space, envs.num_envs)
    actions.seed(0)
    yield envs.reset(seed=5)
    for _ in range(steps):
        yield (result := envs.step(actions.sample()))
        ended = result[2] | result[3]
        if mode == "Disabled" and ended.any():
            yield envs.reset(options={"reset_mask": ended})


def in_order(value):
    """A batch of several blocks has the keys of its infos in the order of the blocks."""
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value)}
    return type(value)(map(in_order, value)) if isinstance(value, (list, tuple)) else value


REAL = [
    (cartpoles, "NextStep"),
    (pool, "NextStep"),
    (pong, "NextStep"),
    (pong, "SameStep"),
    *[(make, mode) for make in (sync, Walks) for mode in MODES],
]


@pytest.mark.parametrize(("make", "mode"), REAL)
def test_one_block_returns_what_it_would_alone(make, mode):
    with batch(make, mode, [2]) as envs:
        for found, own in zip(play(envs, 30, mode), play(make(2, mode), 30, mode), strict=True):
            assert_same(found, own)
            spoil((found[0], found[-1]))
        assert envs.episode_counts.min() > 0


@pytest.mark.parametrize(("make", "mode"), [each for each in REAL if each[0] is not sync][:-1])
def test_each_of_several_blocks_has_its_own_rows(make, mode):
    sizes = [2, 1]
    blocks = list(zip((make(size, mode) for size in sizes), rows_of(sizes), strict=True))
    with batch(make, mode, sizes, **IN_WORKERS) as envs:
        found = envs.reset(seed=5)
        for own, rows in blocks:
            assert_same(part(found, rows), own.reset(seed=5 + rows.start))
        envs.action_space.seed(0)
        for _ in range(30):
            found = envs.step(actions := envs.action_space.sample())
            for own, rows in blocks:
                *expected, infos = own.step(part(actions, rows))
                assert_same(list(part(found[:4], rows)), expected)
                for key, value in infos.items():
                    shown = part(found[4][key], rows)
                    assert_same(
                        {k: shown[k] for k in value} if type(value) is dict else shown, value
                    )
            if "_final_obs" in found[4]:
                assert_same(found[4]["_final_obs"], found[2] | found[3])


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_syncs_join_into_what_one_large_sync_gives(start_method):
    with batch(sync, "SameStep", workers=2, start_method=start_method) as envs:
        expected = play(sync(6, "SameStep"), 30, "SameStep")
        assert_same(in_order(list(play(envs, 30, "SameStep"))), in_order(list(expected)))


@pytest.mark.parametrize(
    ("own_mode", "mode"),
    [
        *[(mode, mode) for mode in ("NextStep", "Disabled")],
        *[("NextStep", "SameStep"), ("NextStep", "Disabled"), ("Disabled", "SameStep")],
    ],
)
def test_a_block_that_takes_masks_serves_other_modes(own_mode, mode):
    with batch(sync, mode, own_mode=own_mode) as envs:
        expected = play(sync(6, mode), 40, mode)
        assert_same(in_order(list(play(envs, 40, mode))), in_order(list(expected)))


@pytest.mark.parametrize("make", [Walks, pool, pong])
def test_same_step_by_mask_equals_masked_resets_by_hand(make):
    own = make(3)
    with batch(make, "SameStep", [3], "NextStep") as envs:
        assert_same(envs.reset(seed=1), own.reset(seed=1))
        envs.action_space.seed(0)
        for _ in range(30):
            found = envs.step(actions := envs.action_space.sample())
            expected = own.step(actions)
            assert_same(found[1:4], expected[1:4])
            ended = expected[2] | expected[3]
            assert_same(part(found[0], ~ended), part(expected[0], ~ended))
            for row in np.flatnonzero(ended):
                assert_same(found[4]["final_obs"][row], part(expected[0], row))
            if ended.any():
                fresh, _ = own.reset(options={"reset_mask": ended})
                assert_same(part(found[0], ended), fresh if make is pool else part(fresh, ended))
        assert envs.episode_counts.min() > 0


def test_envpool_goes_on_after_a_lost_life():
    import envpool  # It is large, and would make every other test's forks slower.

    def make():
        keywords = {"episodic_life": True, "num_threads": 1}
        return envpool.make_gymnasium("Breakout-v5", num_envs=1, **keywords)

    def lives(envs):
        envs.reset()
        steps = (envs.step(np.ones(1, int)) for _ in range(90))
        return [each[4].get("final_info", each[4])["lives"][0] for each in steps if each[2][0]][:3]

    with fastenv.VectorEnv([make], autoreset_mode="SameStep", workers=0) as envs:
        assert lives(envs) == lives(make()) == [4, 3, 2]


def test_a_new_block_shows_the_old_ones_rows_until_each_is_reset():
    env_fns = [partial(Walks, 3, "Disabled", fails_at=2)]
    options = {"autoreset_mode": "Disabled", "on_failure": "restart", "workers": 0}
    with fastenv.VectorEnv(env_fns, **options) as envs:
        last = list(play(envs, 2, "NextStep"))[-1][0]
        for mask in np.eye(3, dtype=bool):
            shown = envs.reset(options={"reset_mask": mask})[0]
            assert_same(part(shown, ~mask), part(last, ~mask))
            last = shown
        assert_same(last["place"], envs.envs[0].place)
        assert envs.step(envs.action_space.sample())[0]["age"].tolist() == [1, 1, 1]


def test_large_observations_stay_the_users():
    with batch(cartpoles, sizes=[3000, 1000], **IN_WORKERS) as envs:
        envs.reset(seed=0)
        kept = [envs.step(np.ones(4000, int))[0] for _ in range(8)]
        shown = envs.reset(options={"reset_mask": np.arange(4000) < 3000})[0]
    own = cartpoles(1000)
    own.reset(seed=3000)
    assert_same([each[3000:] for each in kept], [own.step(np.ones(1000, int))[0] for _ in kept])
    assert_same(shown[3000:], kept[-1][3000:])


class Sums:
    """Episodes, as a user would count them from what a batch returns."""

    def __init__(self, mode):
        self.mode, self.episodes, self.steps = mode, [], 0
        self.returns, self.lengths, self.ended = np.zeros(6), np.zeros(6, int), np.zeros(6, bool)

    def clear(self, rows):
        self.returns[rows], self.lengths[rows], self.ended[rows] = 0, 0, False

    def add(self, result):
        if len(result) == 2:
            return self.clear(self.ended.copy())
        _, rewards, terminated, truncated, _ = result
        acted, done = ~self.ended, terminated | truncated
        self.clear(self.ended & ~done)
        self.returns[acted] += rewards[acted]
        self.lengths[acted] += 1
        self.steps += acted.sum()
        for row in np.flatnonzero(done & acted):
            self.episodes.append((row, self.returns[row], self.lengths[row], truncated[row]))
        self.ended = done
        return self.clear(done.copy()) if self.mode == "SameStep" else None

    def check(self, envs, seen):
        assert [(e.env_id, e.reward, e.length, e.truncated) for e in seen] == self.episodes
        assert_same((envs.episode_returns, envs.episode_lengths), (self.returns, self.lengths))
        assert_same(envs.finished, self.ended)
        assert (envs.total_steps, envs.episode_counts.sum()) == (self.steps, len(seen))


@pytest.mark.parametrize("mode", MODES)
def test_the_ledger_and_hooks_agree_with_sums_kept_by_hand(mode):
    seen, sums = [], Sums(mode)
    with batch(Walks, mode, on_episode_end=seen.append, record_episodes=True, workers=0) as envs:
        for result in play(envs, 40, mode):
            before = len(sums.episodes)
            sums.add(result)
            sums.check(envs, seen)
            for row, reward, length, _ in sums.episodes[before:]:
                assert (result[4]["episode"]["r"][row], result[4]["episode"]["l"][row]) == (
                    reward,
                    length,
                )
    assert len(seen) > 30
    assert [each.info for each in seen] == [{"age": each.length} for each in seen]
    assert [each.game_id for each in seen] == [[0, 0, 0, 1, 2, 2][each.env_id] for each in seen]


@pytest.mark.parametrize("mode", MODES)
def test_kills_end_only_their_blocks_episodes(mode):
    seen, sums = [], Sums(mode)
    options = {"on_failure": "restart", "restart_backoff": 0, "max_restarts": 99, **IN_WORKERS}
    envs = batch(Walks, mode, [4, 2], on_episode_end=seen.append, **options)
    other, last = Walks(2, mode), None
    with envs:
        other.reset(seed=5 + 4)
        actions = batch_space(envs.single_action_space, 6)
        actions.seed(0)
        for call, result in enumerate(play(envs, 40, mode)):
            sums.add(result if call else (None, None))
            sums.check(envs, seen)
            if len(result) == 5:
                own = other.step(part(actions.sample(), slice(4, 6)))
                assert_same(part(result[1:4], slice(4, 6)), own[1:4])
                if "env_failure" in result[4]:
                    assert result[3][:4].all()
                    assert_same(part(result[0], slice(4)), part(last[0], slice(4)))
            elif call:
                mask = last[2] | last[3]
                assert_same(part(result[0], ~mask), part(last[0], ~mask))
                assert not result[0]["age"][mask].any()
                other.reset(options={"reset_mask": mask[4:]})
            last = result
            if call % 5 == 4:
                os.kill(envs.worker_pids[0], signal.SIGKILL)
    failed = [each for each in seen if each.failure]
    assert {each.env_id for each in failed} == {0, 1, 2, 3}
    assert all(each.info == {"env_failure": each.failure} for each in failed)
    assert all(each.info == {"age": each.length} for each in seen if not each.failure)


@in_main_and_workers
def test_a_restarted_block_keeps_its_settings_and_repeats_no_episode(where):
    def run():
        env_fns = [partial(Walks, 2, fails_at=3), partial(Walks, 2)]
        with fastenv.VectorEnv(env_fns, on_failure="restart", **where) as envs:
            envs.set_attr("speed", 0.0)
            places = [result[0]["place"] for result in play(envs, 4, "NextStep")]
            assert envs.get_attr("speed") == (0.0,) * 4
            return places

    places = run()
    assert not np.isin(places[4][:2], places[0]).any()
    assert_same(run(), places)


def test_an_exception_is_raised_and_a_reset_recovers():
    with fastenv.VectorEnv([partial(Walks, 2, fails_at=2)], workers=0) as envs:
        with pytest.raises(RuntimeError, match="diverged"):
            list(play(envs, 3, "NextStep"))
        with pytest.raises(gym.error.ResetNeeded):
            envs.reset(options={"reset_mask": np.array([True, False])})
        assert len(list(play(envs, 3, "NextStep"))) == 4


@pytest.mark.parametrize("mode", MODES)
def test_the_sb3_class_returns_what_dummy_vec_env_does(mode):
    def rollout(envs):
        envs.seed(3)
        results, rng = [envs.reset(), list(envs.reset_infos)], np.random.default_rng(0)
        for _ in range(40):
            results += [envs.step(rng.integers(2, size=6)), list(envs.reset_infos)]
        return in_order(results)

    def as_columns(value):
        """A column has NumPy's floats."""
        if isinstance(value, dict):
            return {key: as_columns(each) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return type(value)(map(as_columns, value))
        return np.float64(value) if type(value) is float else value

    with fastenv.sb3.VecEnv([partial(sync, size, mode) for size in SIZES], workers=0) as envs:
        assert_same(rollout(envs), as_columns(rollout(DummyVecEnv([chatty] * 6))))


@pytest.mark.slow
def test_ppo_learns_the_weights_that_it_would_from_single_envs():
    def weights(envs):
        model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0, device="cpu").learn(384)
        return model.policy.parameters_to_vector()

    with fastenv.sb3.VecEnv([partial(sync, size) for size in SIZES], **IN_WORKERS) as envs:
        assert_same(weights(envs), weights(DummyVecEnv([chatty] * 6)))


def test_sb3_gets_the_last_frames_of_ale_even_with_drawn_seeds():
    own = pong(2, "SameStep")
    with fastenv.sb3.VecEnv([partial(pong, 2, "SameStep")], workers=0) as envs:
        seed = envs.seed()[0]
        assert envs.get_attr("num_envs", 1) == [2]
        assert_same(envs.reset(), own.reset(seed=seed)[0])
        for _ in range(20):
            _, _, dones, infos = envs.step(np.zeros(2, int))
            columns = own.step(np.zeros(2, int))[4]
            for row in np.flatnonzero(dones):
                assert_same(infos[row]["terminal_observation"], columns["final_obs"][row])
        assert envs.episode_counts.min() > 0


@pytest.mark.parametrize(("workers", "sizes"), [(None, [5]), (2, [3, 2])])
def test_make_vec_splits_an_envs_own_class_only_when_asked(workers, sizes):
    with fastenv.make_vec("CartPole-v1", 5, "vector_entry_point", {"workers": workers}) as envs:
        found = envs.reset(seed=1)[0]
        assert len(envs.worker_pids) == (workers or 0)
    for size, rows in zip(sizes, rows_of(sizes), strict=True):
        assert_same(found[rows], cartpoles(size).reset(seed=1 + rows.start)[0])


def test_a_block_need_not_inherit_and_can_be_awaited():
    class Duck:
        metadata = {"autoreset_mode": "NextStep"}  # noqa: RUF012

        def __init__(self):
            own = cartpoles(3)
            self.num_envs, self.reset, self.step = 3, own.reset, own.step
            self.single_observation_space = own.single_observation_space
            self.single_action_space = own.single_action_space

    async def first_step():
        async with fastenv.aio.VectorEnv([Duck], workers=0) as envs:
            await envs.reset(seed=0)
            return await envs.step([0, 1, 0])

    (own := cartpoles(3)).reset(seed=0)
    assert_same(asyncio.run(first_step()), own.step(np.array([0, 1, 0])))


class Changed(gym.vector.VectorWrapper):
    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def step(self, actions):
        return self.change(*self.env.step(actions))


def test_infos_that_are_not_columns_are_joined_too():
    def with_infos(size, infos):
        return lambda: Changed(cartpoles(size), lambda *result: (*result[:4], infos))

    first = {"time": 3, "names": ["a", "b"], "mixed": np.ones(2, np.int8), "odd": np.ones((2, 2))}
    second = {"time": 0.5, "mixed": np.array([0.5]), "odd": np.array(["text"]), 7: {"a": None}}
    with fastenv.VectorEnv([with_infos(2, first), with_infos(1, second)], workers=0) as envs:
        envs.reset()
        infos = envs.step([0, 0, 0])[4]
    assert [list(each) for each in infos.pop("odd")] == [[1, 1], [1, 1], list("text")]
    assert infos.pop(7)["_a"].tolist() == [False, False, True]
    assert {key: column.tolist() for key, column in infos.items()} == {
        "time": [3, 3, 0.5],
        "names": ["a", "b", None],
        "_names": [True, True, False],
        "mixed": [1, 1, 0.5],
        "_7": [False, False, True],
    }


def test_calls_reach_whole_blocks():
    with batch(Walks) as envs:
        places = envs.reset(seed=[4, 5, 6, 0, None, None])[0]["place"]
        assert_same(np.stack(envs.call("action_masks")), places > 0)
        assert envs.get_attr("num_envs") == (3, 3, 3, 1, 2, 2)
        with pytest.raises(ValueError, match="all of a batched env's rows or none"):
            envs.set_attr("speed", 2.0, indices=[0])
        with pytest.raises(ValueError, match="different values"):
            envs.set_attr("speed", [1, 2, 3, 4, 5, 6])
        with pytest.raises(AttributeError, match="not its rows"):
            envs.set_attr("gravity", 1.0)
        with pytest.raises(ValueError, match="takes one seed"):
            envs.reset(seed=[1, 1, 1, 1, 1, 1])
        with pytest.raises(ValueError, match=r"action\['push'\] for the batch has shape"):
            envs.step({"push": np.zeros((5, 2)), "sign": np.zeros(6, int)})
        with pytest.raises(ValueError, match="cannot be in a snapshot"):
            envs.snapshot()


def undeclared():
    env = Walks(2)
    del env.metadata
    pong(1).close()  # It leaves its own mode in the metadata of every VectorEnv.
    return env


def worded():
    env = Walks(2)
    env.single_observation_space = gym.spaces.Text(3)
    return env


class Forgetful(gym.vector.VectorWrapper):
    def reset(self, **keywords):
        self.totals = np.zeros(self.num_envs)
        return super().reset(**keywords)


TWO = partial(cartpoles, 2)


@pytest.mark.parametrize(
    ("env_fns", "options", "message"),
    [
        ([TWO, chatty], {}, "share a batch with single envs"),
        ([TWO], {"max_episode_steps": 5}, "max_episode_steps="),
        ([TWO], {"transform_reward": abs}, "transform_reward="),
        ([TWO], {"reset_schedule": max}, "reset_schedule="),
        ([TWO], {"spare_fns": [TWO], "workers": 1}, "spare_fns="),
        ([TWO], {"autoreset_mode": "Disabled", "skip_finished": True}, "skip_finished="),
        ([TWO], {"autoreset_mode": "SameStep"}, "CartPoleVectorEnv does not handle .*reset_mask"),
        (
            [lambda: NormalizeReward(sync(2))],
            {"autoreset_mode": "SameStep"},
            "NormalizeReward does",
        ),
        ([lambda: Forgetful(sync(2))], {"autoreset_mode": "Disabled"}, "Forgetful does not handle"),
        ([lambda: Changed(pool(2), None)], {"autoreset_mode": "SameStep"}, "around EnvPool"),
        ([partial(Walks, 2, "SameStep")], {}, "from SameStep to NextStep"),
        ([partial(Walks, 2, "Disabled")], {}, "from Disabled to NextStep"),
        ([undeclared], {}, "does not say when it resets"),
        ([worded], {}, "the space Text"),
        ([partial(pool, 2, seed=0), partial(pool, 2, seed=1)], {}, "0 and 1 both .* seed 1"),
        ([partial(pool, 2)], {"on_failure": "restart"}, "seeds are fixed"),
        ([partial(pool, 2, batch_size=1)], {}, "without batch_size="),
        ([partial(pong, 2, batch_size=1)], {}, "without batch_size="),
    ],
)
def test_what_a_block_cannot_do_is_refused_by_name(env_fns, options, message):
    with pytest.raises(ValueError, match=message):
        fastenv.VectorEnv(env_fns, **IN_MAIN | options)


def test_a_pool_refuses_blocks():
    with pytest.raises(ValueError, match="cannot be in a Pool"):
        fastenv.Pool([TWO], workers=0)


def misdeclared():
    env = Walks(2, "SameStep")
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    step = env.step
    env.step = lambda actions: (*step(actions)[:4], {})
    return env


def without_masks():
    env = cartpoles(8)
    env.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
    return env


class StillPending(Walks):
    """Its masked reset leaves the autoreset pending."""

    def reset(self, *, seed=None, options=None):
        ended = self.ended.copy()
        result = super().reset(seed=seed, options=options)
        self.ended |= ended
        return result


class Sparse(Walks):
    """It keeps its last flags in an array that no reset clears, and gives no rewards."""

    def step(self, actions):
        observations, rewards, self.terminated, self.truncated, infos = super().step(actions)
        self.is_alive = np.ones(self.num_envs, bool)
        return observations, 0 * rewards, self.terminated, self.truncated, infos


def test_flags_that_are_only_results_are_not_taken_for_an_autoreset():
    with batch(Sparse, "SameStep", own_mode="NextStep") as envs:
        list(play(envs, 100, "SameStep"))
        assert envs.episode_counts.min() >= 16


def changed(change):
    return lambda: Changed(cartpoles(8), change)


@pytest.mark.parametrize(
    ("make", "mode", "message"),
    [
        (misdeclared, "NextStep", "declares next-step autoreset, but gave a reward"),
        (without_masks, "SameStep", "does not honour .*reset_mask"),
        (partial(StillPending, 3), "SameStep", r"leaves self.ended .*ended\[mask\] = False"),
        (changed(lambda o, *rest: (o[:1], *rest)), "NextStep", r"has shape \(1, 4\)"),
        (changed(lambda o, r, *rest: (o, 1.0, *rest)), "NextStep", "gave rewards .* shape"),
        (changed(lambda *all: all[:4]), "NextStep", "must return 5 values"),
        (changed(lambda *all: (*all[:4], [{}] * 8)), "NextStep", "one dict of infos"),
    ],
)
def test_a_block_that_breaks_the_protocol_is_caught(make, mode, message):
    envs = fastenv.VectorEnv([make], autoreset_mode=mode, workers=0)
    with envs, pytest.raises((ValueError, TypeError), match=message):
        list(play(envs, 100, mode))


def test_sb3_needs_final_observations():
    def make():
        return Changed(sync(2, "SameStep"), lambda *result: (*result[:4], {}))

    with fastenv.sb3.VecEnv([make], workers=0) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="final_obs"):
            [envs.step(np.zeros(2, int)) for _ in range(12)]
