"""Bad input gets an exception that names the env, the key and the fix, on both APIs."""

import threading
import traceback
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)

from compare import error_text
from fastenv import VectorEnv
from fastenv.sb3 import VecEnv
from placements import IN_MAIN, IN_WORKERS, in_main_and_slowly_in_workers, in_main_and_workers
from scripted import Tally, fixed, tallies

ACTIONS = np.array([1, 2, 3])
PAIR = spaces.Box(-1, 1, (2,))
PARTS = spaces.Dict(arm=PAIR, grip=spaces.Discrete(2))

on_both_apis = pytest.mark.parametrize("api", [VectorEnv, VecEnv], ids=["gymnasium", "sb3"])


def refusal(error_type, words, function, /, *args, **kwargs):
    with pytest.raises(error_type) as caught:
        function(*args, **kwargs)
    for word in words:
        assert word in error_text(caught.value)
    return caught.value


def with_odd_last(odd, **common):
    return [fixed(**common), fixed(**common), fixed(**common | odd)]


# Construction


@on_both_apis
@pytest.mark.parametrize(
    ("factories", "error_type", "words"),
    [
        ([], ValueError, ["empty", "at least one factory"]),
        (None, TypeError, ["env_fns", "list of factories"]),
        (Tally, TypeError, ["env_fns", "list of factories"]),
        ("CartPole-v1", TypeError, ["env_fns", "list of factories"]),
        ([Tally, Tally()], TypeError, ["env 1", "cannot be called", "lambda"]),
    ],
    ids=["empty", "none", "one-factory", "an-id", "an-env"],
)
def test_no_factories(api, factories, error_type, words):
    refusal(error_type, words, api, factories)


def broken_factory():
    raise FileNotFoundError("no level file")


def spaceless():
    env = Tally()
    del env.action_space
    return env


@on_both_apis
@in_main_and_slowly_in_workers
@pytest.mark.parametrize(
    ("factory", "error_type", "words"),
    [
        (broken_factory, FileNotFoundError, ["no level file"]),
        (lambda: None, TypeError, ["None", "not an env", "gymnasium.make"]),
        (lambda: Tally, TypeError, ["not an env", "Tally()"]),
        (lambda: gym.make("Missing-v0"), gym.error.NameNotFound, ["Missing"]),
        (spaceless, TypeError, ["action_space", "set it"]),
    ],
    ids=["raises", "none", "a-class", "unknown-id", "no-space"],
)
def test_a_bad_factory(api, where, factory, error_type, words):
    refusal(error_type, ["env 2", *words], api, [Tally, Tally, factory], **where)


@on_both_apis
def test_envs_built_before_a_factory_raises_are_closed(api):
    built = Tally()
    refusal(FileNotFoundError, ["env 1"], api, [lambda: built, broken_factory], **IN_MAIN)
    assert built.closes == 1


@on_both_apis
def test_factories_that_return_one_object(api):
    env = Tally()
    words = ["env 1", "env 0", "same object", "new env"]
    refusal(ValueError, words, api, [lambda: env] * 2, **IN_MAIN)


@on_both_apis
@in_main_and_slowly_in_workers
@pytest.mark.parametrize("name", ["observation_space", "action_space"])
@pytest.mark.parametrize(
    ("odd", "key"),
    [
        (spaces.Dict(arm=spaces.Box(-1, 1, (3,)), grip=spaces.Discrete(2)), "['arm']"),
        (spaces.Dict(arm=spaces.Box(-1, 1, (2,), float), grip=spaces.Discrete(2)), "['arm']"),
        (spaces.Dict(arm=PAIR, grip=spaces.Discrete(3)), "['grip']"),
        (spaces.Dict(arm=PAIR), ""),
    ],
    ids=["shape", "dtype", "size", "keys"],
)
def test_spaces_that_differ(api, where, name, odd, key):
    factories = with_odd_last({name: odd}, **{name: PARTS})
    error = refusal(ValueError, ["env 2", name + key, "same space"], api, factories, **where)
    assert isinstance(error, RuntimeError)  # What Gymnasium raises.


@in_main_and_workers
def test_bounds_that_differ(where):
    factories = with_odd_last(
        {"observation_space": spaces.Box(-2, 2, (2,))}, observation_space=PAIR
    )
    refusal(RuntimeError, ["env 2", 'observation_mode="different"'], VectorEnv, factories, **where)
    with pytest.warns(UserWarning, match="env 2"), VecEnv(factories, **where) as envs:
        assert envs.observation_space == PAIR
    factories = with_odd_last({"action_space": spaces.Box(-2, 2, (2,))}, action_space=PAIR)
    refusal(ValueError, ["env 2", "action_space", "same space"], VecEnv, factories, **where)


@pytest.mark.parametrize(
    ("keywords", "error_type", "words"),
    [
        ({"worker": print}, ValueError, ["worker=", "pipe protocol", "wrapper"]),
        ({"autoreset_mode": "same_step"}, ValueError, ["autoreset_mode", "SameStep"]),
        ({"observation_mode": "any"}, ValueError, ["observation_mode", "different"]),
        ({"observation_mode": (1, 2)}, TypeError, ["observation_mode", "space"]),
        ({"max_concurrency": 0}, ValueError, ["max_concurrency", "at least 1"]),
        ({"context": "thread"}, ValueError, ["context", "spawn"]),
        ({"workers": -1}, ValueError, ["workers=-1", "auto"]),
        ({"workers": 1.5}, ValueError, ["workers=1.5", "auto"]),
        ({"wokers": 1}, TypeError, ["wokers", "workers"]),
    ],
)
def test_bad_keywords(keywords, error_type, words):
    refusal(error_type, words, VectorEnv, tallies(), **keywords)


# Actions


@on_both_apis
@in_main_and_workers
def test_bad_actions_are_refused_before_any_env_steps(api, where):
    count = ["each of the 3 envs"]
    cases = [(np.zeros((rows, 2)), [f"{rows} entries", *count]) for rows in (0, 2, 4)]
    cases += [([[0, 0]] * 2, count), (None, count), (1, count), (np.array(1), count)]
    cases += [(np.zeros(shape), ["env 0", "(2,)", "reshape"]) for shape in (3, (3, 1), (3, 1, 2))]
    cases += [([[0, 0], [0, 0], odd], ["env 2", "(2,)"]) for odd in ([0], None, [0, [0]])]
    with api([fixed(action_space=PAIR)] * 3, **where) as envs:
        envs.reset()
        for actions, words in cases:
            refusal(ValueError, words, envs.step, actions)
        assert list(envs.get_attr("actions")) == [[], [], []]
        assert envs.step(np.zeros((3, 2)))[0].tolist() == [[0, 1, 1]] * 3


@in_main_and_workers
def test_bad_dict_actions_name_the_key(where):
    factories = [fixed(action_space=PARTS)] * 3
    with VectorEnv(factories, **where) as envs:
        envs.reset()
        good = {"arm": np.zeros((3, 2)), "grip": [0, 1, 0]}
        refusal(ValueError, ["'grip'", "sample()"], envs.step, {"arm": good["arm"]})
        refusal(ValueError, ["['grip']", "2 entries"], envs.step, good | {"grip": [0, 1]})
        refusal(ValueError, ["['arm']", "env 0", "(2,)"], envs.step, good | {"arm": np.eye(3)})
        refusal(ValueError, ["'arm'"], envs.step, np.zeros((3, 2)))
        assert envs.total_steps == 0
    with VecEnv(factories, **where) as envs:
        envs.reset()
        rows = [{"arm": [0, 0], "grip": 0}] * 2
        refusal(ValueError, ["['grip']", "env 2", "missing"], envs.step, [*rows, {"arm": [0, 0]}])
        refusal(ValueError, ["each of the 3 envs"], envs.step, good)
        assert envs.total_steps == 0


# What envs return


@on_both_apis
@in_main_and_slowly_in_workers
@pytest.mark.parametrize(
    ("odd", "error_type", "words"),
    [
        ({"observation": {"arm": np.zeros(3), "grip": 0}}, ValueError, ["['arm']", "(3,)", "(2,)"]),
        ({"observation": {"arm": 0.5, "grip": 0}}, ValueError, ["['arm']", "correct the space"]),
        ({"observation": {"arm": [0, 0], "grip": [0]}}, ValueError, ["['grip']", "(1,)"]),
        ({"observation": {"arm": [0, [0]], "grip": 0}}, ValueError, ["['arm']", "numbers"]),
        ({"observation": {"arm": [None, 0], "grip": 0}}, TypeError, ["['arm']", "numbers"]),
        ({"observation": {"arm": [0, 0]}}, ValueError, ["'grip'", "every part"]),
        ({"observation": None}, ValueError, ["NoneType", "'arm'"]),
        ({"reward": None}, TypeError, ["reward", "return a number"]),
        ({"reward": np.ones(2)}, ValueError, ["reward", "(2,)", "one number"]),
        ({"terminated": np.ones(2, bool)}, ValueError, ["terminated"]),
        ({"info": [1]}, TypeError, ["info", "return a dict"]),
        ({"result": None}, TypeError, ["step()", "terminated, truncated"]),
    ],
    ids=[
        "shape",
        "scalar",
        "discrete",
        "ragged",
        "nones",
        "key",
        "none",
        "reward",
        "rewards",
        "flag",
        "info",
        "result",
    ],
)
def test_a_bad_step_result(api, where, odd, error_type, words):
    with api(with_odd_last(odd, observation_space=PARTS), **where) as envs:
        envs.reset()
        refusal(error_type, ["env 2", *words], envs.step, ACTIONS)
        refusal(ResetNeeded, ["reset()"], envs.step, ACTIONS)


@on_both_apis
@in_main_and_slowly_in_workers
@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (4,)], ids=str)
def test_a_first_observation_of_the_wrong_shape_is_not_broadcast(api, where, shape):
    with api(with_odd_last({"first": np.zeros(shape, np.float32)}), **where) as envs:
        refusal(ValueError, ["env 2", "reset", str(shape), "(3,)", "correct"], envs.reset)


def integer_envs(pixels):
    space = spaces.Dict(pixels=spaces.Box(0, 255, (2,), np.uint8))
    return with_odd_last({"observation": {"pixels": np.array(pixels)}}, observation_space=space)


@on_both_apis
@in_main_and_slowly_in_workers
@pytest.mark.parametrize("pixels", [[300, 2], [-1, 2], [0.5, 256.0], [np.nan, 2]], ids=str)
def test_values_that_an_integer_space_cannot_hold(api, where, pixels):
    with api(integer_envs(pixels), **where) as envs:
        envs.reset()
        refusal(TypeError, ["env 2", "['pixels']", "uint8", "wider"], envs.step, ACTIONS)


@in_main_and_workers
def test_only_the_sb3_class_drops_a_fraction(where):
    pixels = [1.5, 255.9]
    with VectorEnv(integer_envs(pixels), **where) as envs:
        envs.reset()
        refusal(TypeError, ["env 2", "['pixels']", "uint8", "wider"], envs.step, ACTIONS)
    with VecEnv(integer_envs(pixels), **where) as envs:
        envs.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = [envs.step(ACTIONS)[0]["pixels"][2].tolist() for _ in range(2)]
    assert rows == [[1, 255]] * 2
    (warning,) = caught
    assert "['pixels']" in str(warning.message)
    assert "env 2" in str(warning.message)


@on_both_apis
@in_main_and_workers
def test_whole_floats_are_accepted_in_an_integer_space(api, where):
    with api(integer_envs([255.0, 2.0]), **where) as envs:
        envs.reset()
        assert envs.step(ACTIONS)[0]["pixels"][2].tolist() == [255, 2]


@on_both_apis
def test_an_info_that_cannot_leave_its_worker(api):
    with api(with_odd_last({"info": {"lock": threading.Lock()}}), **IN_WORKERS) as envs:
        envs.reset()
        refusal(TypeError, ["env 2", "info['lock']", "workers=0"], envs.step, ACTIONS)


# Exceptions in envs


class SimulatorError(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"joint {joint} is at {angle}")
        self.joint = joint


@on_both_apis
@in_main_and_slowly_in_workers
@pytest.mark.parametrize(
    "make_error",
    [
        partial(ValueError, "bad angle"),
        partial(KeyError, "joint"),
        partial(OSError, 5, "no device"),
        partial(SimulatorError, 3, 1.5),
        StopIteration,
    ],
    ids=lambda make: type(make()).__name__,
)
def test_an_envs_exception_keeps_its_type_and_traceback(api, where, make_error):
    original = make_error()
    with api(with_odd_last({"raises": make_error()}), **where) as envs:
        envs.reset()
        error = refusal(Exception, ["env 2", str(original)], envs.step, ACTIONS)
        assert type(error) is type(original)
        assert vars(original).items() <= vars(error).items()
        here = "".join(traceback.format_tb(error.__traceback__))
        assert "raise self.raises" in (str(error.__cause__) if envs.worker_pids else here)

        refusal(ResetNeeded, ["reset()", type(error).__name__], envs.step, ACTIONS)
        envs.set_attr("raises", None)
        envs.reset()
        assert envs.step(ACTIONS)[0].tolist() == [[0, 2, 1]] * 3


class FailsSecondReset(Tally):
    def reset(self, **keywords):
        result = super().reset(**keywords)
        if self.episode == 2:
            raise LookupError("no more levels")
        return result


@on_both_apis
@in_main_and_workers
def test_an_exception_in_an_autoreset(api, where):
    with api([Tally, Tally, partial(FailsSecondReset, length=1)], **where) as envs:
        envs.reset()
        if api is VectorEnv:
            envs.step(ACTIONS)
        refusal(LookupError, ["env 2", "in reset"], envs.step, ACTIONS)
        refusal(ResetNeeded, ["reset()"], envs.step, ACTIONS)
        envs.reset()
        assert envs.step(ACTIONS)[0][0].tolist() == [0, 2, 1]


# Calls


@on_both_apis
@in_main_and_workers
def test_the_batch_goes_on_after_a_bad_call(api, where):
    with api(tallies(), **where) as envs:
        envs.reset()
        call = envs.call if api is VectorEnv else envs.env_method
        refusal(AttributeError, ["env 0", "missing"], envs.get_attr, "missing")
        refusal(TypeError, ["env 0", "add"], call, "add")
        refusal(IndexError, ["env 3", "0 to 2"], envs.get_attr, "name", [3])
        refusal(IndexError, ["env -4", "0 to 2"], envs.get_attr, "name", -4)
        refusal(TypeError, ["whole numbers"], envs.get_attr, "name", [True, False, True])
        assert envs.step(ACTIONS)[0].tolist() == [[0, 1, 1], [1, 1, 1], [2, 1, 1]]


@in_main_and_workers
def test_bad_gymnasium_calls_change_nothing(where):
    with VectorEnv(tallies(), **where) as envs:
        envs.reset()
        for name in ("reset", "step", "close"):
            refusal(ValueError, [f"{name}() directly"], envs.call, name)
        refusal(ValueError, ["2 values", "3 envs"], envs.set_attr, "name", [7, 8])
        refusal(ValueError, ["2 seeds", "3 envs"], envs.reset, seed=[1, 2])
        for seed in (-1, 1.5, "abc", [0, 1, -1]):
            refusal((TypeError, ValueError), ["seed"], envs.reset, seed=seed)
        for error_type, mask in [
            (TypeError, [True] * 3),
            (TypeError, np.ones(3, int)),
            (ValueError, np.ones(2, bool)),
            (ValueError, np.zeros(3, bool)),
        ]:
            refusal(error_type, ["reset_mask", "3 bools"], envs.reset, options={"reset_mask": mask})
        assert envs.step(ACTIONS)[0].tolist() == [[0, 1, 1], [1, 1, 1], [2, 1, 1]]


def test_too_few_sb3_options():
    with VecEnv(tallies(), **IN_MAIN) as envs:
        envs.set_options([{}, {}])
        refusal(ValueError, ["2 dicts", "3 envs", "one each"], envs.reset)


@on_both_apis
@in_main_and_workers
def test_calls_out_of_order(api, where):
    with api(tallies(), **where) as envs:
        refusal(ResetNeeded, ["reset()"], envs.step, ACTIONS)
        envs.reset()
        refusal(NoAsyncCallError, ["step_async()"], envs.step_wait)
        envs.step_async(ACTIONS)
        refusal(AlreadyPendingCallError, ["step_wait()"], envs.step_async, ACTIONS)
        refusal(AlreadyPendingCallError, ["step_wait()"], envs.get_attr, "name")
        assert envs.step_wait()[0].tolist() == [[0, 1, 1], [1, 1, 1], [2, 1, 1]]
        refusal(NoAsyncCallError, ["step_async()"], envs.step_wait)


@in_main_and_workers
def test_a_masked_reset_cannot_come_first(where):
    with VectorEnv(tallies(), **where) as envs:
        options = {"reset_mask": np.array([True, False, True])}
        refusal(ResetNeeded, ["reset() for all envs"], envs.reset, options=options)


@on_both_apis
@in_main_and_workers
def test_use_after_close(api, where):
    with api(tallies(), **where) as envs:
        envs.reset()
        envs.step(ACTIONS)
    envs.close()
    for use in (
        envs.reset,
        envs.step_wait,
        partial(envs.step, ACTIONS),
        partial(envs.step_async, ACTIONS),
        partial(envs.get_attr, "name"),
        partial(envs.set_attr, "name", 1),
    ):
        refusal(ClosedEnvironmentError, ["closed", "create a new one"], use)
    assert envs.total_steps == 3
