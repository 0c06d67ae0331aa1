"""Generated rollouts equal the references' bit for bit, wherever the envs run.

Results are compared only once the batch is closed, so that a reused buffer shows.
"""

import copy
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import HealthCheck, Phase, example, given, seed, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

import fastenv
import fastenv.sb3
from compare import assert_same, spoil
from generated import ANY_SPACES, FLAT_SPACES, mixed_info_values, rich_script, scripts
from placements import IN_MAIN, MAIN, UNEVEN, every_placement
from scripted import ARRAY_SPACES, ScriptedEnv, fixed

ACTION_FORMS = {
    "plain": lambda array: array,
    "wide": lambda array: array.astype(np.float64) / 3 if array.dtype.kind == "f" else array,
    "int32": lambda array: array.astype(np.int32),
    "strided": lambda array: np.stack([array, array], axis=-1)[..., 1],
    "fortran": lambda array: array.copy(order="F"),
    "lists": lambda array: array.tolist() if array.size else array,
    "rows": list,
    "tuple": tuple,
}

seeds = st.integers(0, 2**31)
options = st.sampled_from([None, {}, {"level": 2, "start": [0.5]}])
arguments = st.lists(st.sampled_from([1, "a", None, [2.5], np.arange(3)]), max_size=2)
steps = st.tuples(st.just("steps"), st.integers(1, 8), st.sampled_from(list(ACTION_FORMS)))


def gymnasium_calls(count):
    def each(values):
        return st.lists(values, min_size=count, max_size=count)

    masks = st.none() | each(st.booleans()).filter(any)
    return st.one_of(
        steps,
        st.tuples(st.just("reset"), st.none() | seeds | each(st.none() | seeds), options, masks),
        st.tuples(st.just("echo"), arguments),
        st.tuples(st.just("set_level"), st.integers(0, 5) | each(st.integers(0, 5))),
    )


def sb3_calls(count):
    index = st.integers(-count, count - 1)
    indices = st.none() | index | st.lists(index, max_size=4)
    return st.one_of(
        steps,
        st.tuples(st.just("reset")),
        st.tuples(st.just("seed"), seeds),
        st.tuples(st.just("set_options"), options),
        st.tuples(st.just("echo"), arguments, indices),
        st.tuples(st.just("set_level"), st.integers(0, 5), indices),
    )


class Player:
    """Makes the calls, and keeps every ``keeps``-th result. It copies and overwrites the rest."""

    def __init__(self, envs, script, keeps):
        self.envs = envs
        self.results = []
        self._keeps = keeps
        self.action_space = copy.deepcopy(script.action_space)
        self.action_space.seed(0)

    def play(self, first_seed, calls):
        with closing(self.envs):
            self.begin(first_seed)
            for name, *values in [("steps", 4, "plain"), *copy.deepcopy(calls)]:
                getattr(self, name)(*values)
            self.steps(4, "plain")
            return {"results": self.results, "logs": self.envs.get_attr("log")}

    def note(self, result):
        if len(self.results) % self._keeps == 0:
            self.results.append(result)
        else:
            self.results.append(copy.deepcopy(result))
            spoil(result)


class GymnasiumPlayer(Player):
    def begin(self, first_seed):
        self.action_space = batch_space(self.action_space, self.envs.num_envs)
        self.action_space.seed(0)
        self.reset(first_seed, None, None)

    def steps(self, count, form):
        for _ in range(count):
            result = self.envs.step(reformed(self.action_space.sample(), self.action_space, form))
            finished = result[2] | result[3]
            self.note(result)
            if self.envs.autoreset_mode is AutoresetMode.DISABLED and finished.any():
                self.reset(None, None, finished)

    def reset(self, seed, options, mask):
        if mask is not None:
            options = {**(options or {}), "reset_mask": np.array(mask)}
        self.note(self.envs.reset(seed=seed, options=options))

    def echo(self, arguments):
        self.results.append(self.envs.call("echo", *arguments, keyword=arguments))

    def set_level(self, levels):
        self.envs.set_attr("level", levels)
        self.note(self.envs.get_attr("level"))


class SB3Player(Player):
    def begin(self, first_seed):
        self.seed(first_seed)
        self.reset()

    def steps(self, count, form):
        for _ in range(count):
            actions = [self.action_space.sample() for _ in range(self.envs.num_envs)]
            if isinstance(self.action_space, ARRAY_SPACES):
                actions = ACTION_FORMS[form](np.array(actions))
            self.envs.step_async(actions)
            result = self.envs.step_wait()
            if isinstance(self.envs, DummyVecEnv):
                # It passes on the type of the env's flag; fastenv always gives a bool.
                for info in result[3]:
                    info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
            self.note(result)
            self.results.append(list(self.envs.reset_infos))

    def reset(self):
        self.note(self.envs.reset())
        self.results.append(list(self.envs.reset_infos))

    def seed(self, seed):
        self.results.append(list(self.envs.seed(seed)))

    def set_options(self, options):
        self.envs.set_options(options)

    def echo(self, arguments, indices):
        echoes = self.envs.env_method("echo", *arguments, indices=indices, keyword=arguments)
        self.results.append(echoes)

    def set_level(self, level, indices):
        self.envs.set_attr("level", level, indices)
        self.note(self.envs.get_attr("level"))


def reformed(actions, space, form):
    if isinstance(space, ARRAY_SPACES):
        return ACTION_FORMS[form](actions)
    if isinstance(actions, dict):
        return {key: reformed(actions[key], space[key], form) for key in reversed(actions)}
    return actions


def check_rollouts(placement, observation_spaces, calls, player, reference, candidate, name):
    counts = st.sampled_from([3, 5, 1, 2])
    plans = counts.flatmap(
        lambda count: st.tuples(st.just(count), st.lists(calls(count), max_size=8))
    )

    # Each case gets examples of its own. Shrinking would start hundreds of processes.
    @seed(f"{name} {placement.name}")
    @settings(
        max_examples=placement.examples,
        phases=[Phase.explicit, Phase.generate] + ([] if placement.is_slow else [Phase.shrink]),
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @example(rich_script(observation_spaces.richest), (5, [("steps", 20, "wide")]), 0, 3, True)
    @given(
        scripts(observation_spaces.strategy),
        plans,
        seeds,
        st.sampled_from([1, 3, 1000]),
        st.booleans(),
    )
    def check(script, plan, first_seed, keeps, reuses):
        count, calls = plan
        # The references mishandle an env that reuses its values, so theirs never does.
        envs = reference([partial(ScriptedEnv, script)] * count)
        expected = player(envs, script, keeps=1).play(first_seed, calls)
        envs = candidate([partial(ScriptedEnv, script, reuses)] * count, **placement.options(count))
        assert_same(player(envs, script, keeps).play(first_seed, calls), expected)

    check()


@every_placement
@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
def test_gymnasium_rollouts_equal_sync_vector_env(placement, mode):
    check_rollouts(
        placement,
        ANY_SPACES,
        gymnasium_calls,
        GymnasiumPlayer,
        partial(SyncVectorEnv, autoreset_mode=mode),
        partial(fastenv.VectorEnv, autoreset_mode=mode),
        mode.value,
    )


@every_placement
def test_sb3_rollouts_equal_dummy_vec_env(placement):
    check_rollouts(
        placement,
        FLAT_SPACES,
        sb3_calls,
        SB3Player,
        DummyVecEnv,
        fastenv.sb3.VecEnv,
        "SB3",
    )


class PoolInLockStep:
    """Gives a Pool the API of a vector env, by waiting for all envs and sorting their rows."""

    def __init__(self, env_fns, **keywords):
        self.pool = fastenv.Pool(env_fns, **keywords)
        self.space = batch_space(self.pool.single_observation_space, self.pool.num_envs)

    def __getattr__(self, name):
        return getattr(self.pool, name)

    def receive(self):
        env_ids, observations, *rest = self.pool.recv(self.num_envs)
        order = np.argsort(env_ids)
        rows = list(iterate(self.space, observations))
        return [rows[at] for at in order], *(reordered(each, order) for each in rest)

    def reset(self, seed, options):
        self.pool.start(seed, options)
        observations, rewards, terminated, truncated, infos = self.receive()
        assert not np.any([rewards, terminated, truncated])
        return observations, infos

    def step(self, actions):
        self.pool.send(actions, range(self.num_envs))
        return self.receive()


class SyncByRow(SyncVectorEnv):
    """Its results, in the form that PoolInLockStep gives."""

    def by_row(self, result):
        rows = list(iterate(self.observation_space, result[0]))
        return rows, *(reordered(each, np.arange(self.num_envs)) for each in result[1:])

    def reset(self, seed, options):
        return self.by_row(super().reset(seed=seed, options=options))

    def step(self, actions):
        return self.by_row(super().step(actions))


def reordered(value, order):
    """An info's keys are sorted too, as they come in the order of the rows."""
    if isinstance(value, dict):
        return {key: reordered(value[key], order) for key in sorted(value, key=repr)}
    return value[order]


@pytest.mark.parametrize(
    "placement", [MAIN._replace(examples=10), UNEVEN._replace(examples=4)], ids=lambda p: p.name
)
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=str)
def test_pool_rollouts_equal_sync_vector_env(placement, mode):
    def unmasked_calls(count):
        return gymnasium_calls(count).map(lambda c: (*c[:3], None) if c[0] == "reset" else c)

    check_rollouts(
        placement,
        ANY_SPACES,
        unmasked_calls,
        GymnasiumPlayer,
        partial(SyncByRow, autoreset_mode=mode),
        partial(PoolInLockStep, autoreset_mode=mode),
        f"Pool {mode.value}",
    )


def info_column(batch_class, values, **keywords):
    with closing(batch_class([fixed(info={"x": value}) for value in values], **keywords)) as envs:
        envs.reset()
        return envs.step([0] * len(values))[4]["x"]


def holds(column, values):
    def plain(value):
        if isinstance(value, (np.ndarray, np.generic)):
            value = value.tolist()
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        return "NaN" if value != value else value

    return plain(column) == plain(values)


@settings(max_examples=250)
@example([np.array(["a", "b"]), [1, "a"]])
@example([np.array([None, 1]), [1, 2]])
@example([0.75, 2**70])
@given(st.lists(mixed_info_values, min_size=2, max_size=3))
def test_a_mixed_info_column_loses_nothing_and_is_gymnasiums_where_that_loses_nothing(values):
    column = info_column(fastenv.VectorEnv, values, **IN_MAIN)
    assert holds(column, values)
    try:
        expected = info_column(SyncVectorEnv, values)
    except (TypeError, ValueError, OverflowError, Warning):
        return
    if holds(expected, values):
        assert_same(column, expected)
