"""What is particular to fastenv.VectorEnv, against SyncVectorEnv and AsyncVectorEnv."""

import multiprocessing
import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from compare import assert_same
from fastenv import VectorEnv
from placements import IN_MAIN, IN_WORKERS, in_main_and_slowly_in_workers, in_main_and_workers
from scripted import Tally, Thrifty, fixed, tallies

ACTIONS = np.array([1, 2, 3])


def first_step(factories, **keywords):
    with VectorEnv(factories, **keywords) as envs:
        envs.reset(seed=0)
        return envs.step([0] * len(factories))


@in_main_and_workers
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, "SameStep", "Disabled"])
def test_attributes_equal_the_references(where, mode):
    factories = tallies(render_mode="rgb_array")
    reference = SyncVectorEnv(factories, autoreset_mode=mode)
    with VectorEnv(factories, autoreset_mode=mode, **where) as envs:
        assert isinstance(envs, gym.vector.VectorEnv)
        assert envs.unwrapped is envs
        assert envs.metadata["autoreset_mode"] is AutoresetMode(mode)
        public = {name for name in vars(reference) if not name.startswith("_")} - {"envs"}
        for name in public | {"spec", "closed"}:
            assert getattr(envs, name) == getattr(reference, name), name
        assert_same(envs.render(), reference.render())
        assert repr(envs) == "VectorEnv(num_envs=3)"
    assert envs.closed


def test_leaving_the_block_closes_each_env_once_even_on_an_error():
    batch = VectorEnv(tallies(), **IN_MAIN)
    inner = batch.envs
    with pytest.raises(ZeroDivisionError), batch:
        raise ZeroDivisionError
    batch.close()
    assert [env.closes for env in inner] == [1, 1, 1]


def test_the_peers_keywords_are_accepted_and_results_stay_the_users():
    keywords = {"copy": False, "shared_memory": False, "daemon": False, "context": "fork"}
    with VectorEnv(tallies(), workers=2, worker=None, **keywords) as envs:
        first, _ = envs.reset()
        envs.step(ACTIONS)
    assert first.tolist() == [[0, 1, 0], [1, 1, 0], [2, 1, 0]]


@in_main_and_workers
@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (5, (5, 6, 7)),
        (np.int64(1), (1, 2, 3)),
        (np.array([9, 2, 4]), (9, 2, 4)),
        ((3,) * 3, (3,) * 3),
    ],
)
def test_seeds(where, seed, expected):
    with VectorEnv(tallies(), **where) as envs:
        envs.reset(seed=seed)
        assert_same(envs.np_random_seed, expected)
        assert type(envs.np_random) is tuple
        draws = [generator.random() for generator in envs.np_random]
    assert draws == [np.random.default_rng(each).random() for each in expected]


@in_main_and_workers
def test_next_step_mode_ignores_the_action_after_a_done(where):
    with VectorEnv(tallies(length=1), **where) as envs:
        envs.reset()
        envs.step(ACTIONS)
        observations, rewards, terminated, truncated, infos = envs.step(ACTIONS + 1)
        assert envs.get_attr("actions") == ([1], [2], [3])
    assert observations.tolist() == [[0, 2, 0], [1, 2, 0], [2, 2, 0]]
    assert_same(rewards, np.zeros(3))
    assert not (terminated | truncated).any()
    assert_same(infos, {"began": np.full(3, 2), "_began": np.ones(3, bool)})


@in_main_and_workers
@pytest.mark.parametrize("options", [None, {"reset_mask": np.ones(3, bool)}], ids=["all", "mask"])
def test_a_manual_reset_just_after_a_done_is_the_only_reset(where, options):
    with VectorEnv(tallies(length=1), **where) as envs:
        envs.reset()
        envs.step(ACTIONS)
        envs.reset(options=options)
        assert envs.step(ACTIONS + 1)[0].tolist() == [[0, 2, 1], [1, 2, 1], [2, 2, 1]]
        assert envs.get_attr("actions") == ([1, 2], [2, 3], [3, 4])


@in_main_and_workers
def test_an_env_that_reuses_its_values_still_gives_the_last_steps(where):
    with VectorEnv([Thrifty] * 3, autoreset_mode="SameStep", **where) as envs:
        envs.reset()
        envs.step(ACTIONS)
        observations, *_, infos = envs.step(ACTIONS)
    assert observations.tolist() == [[0, 2, 0]] * 3
    assert infos["final_obs"].dtype == object
    assert [each.tolist() for each in infos["final_obs"]] == [[0, 1, 2]] * 3
    assert infos["final_info"]["time"].tolist() == [2, 2, 2]
    assert infos["time"].tolist() == [0, 0, 0]


@in_main_and_workers
def test_a_masked_reset_keeps_the_others_rows_and_the_users_dict(where):
    mask = np.array([False, True, False])
    options = {"reset_mask": mask, "level": 2}
    with VectorEnv(tallies(), **where) as envs:
        envs.reset()
        envs.step(ACTIONS)[0][:] = -1
        observations, infos = envs.reset(seed=10, options=options)
        assert envs.get_attr("resets")[1][-1] == {"seed": 11, "options": {"level": 2}}
    assert observations.tolist() == [[0, 1, 1], [1, 2, 0], [2, 1, 1]]
    assert infos["_began"].tolist() == [False, True, False]
    assert list(options) == ["reset_mask", "level"]
    assert options["reset_mask"] is mask


@in_main_and_workers
def test_disabled_mode_refuses_to_step_a_finished_env(where):
    factories = [Tally, Tally, partial(Tally, length=1)]
    with VectorEnv(factories, autoreset_mode="Disabled", **where) as envs:
        envs.reset()
        envs.step(ACTIONS)
        with pytest.raises(ResetNeeded, match=r"env 2 .*reset_mask"):
            envs.step(ACTIONS)
        envs.reset(options={"reset_mask": envs.finished})
        assert envs.step(ACTIONS)[0].tolist() == [[0, 1, 2], [0, 1, 2], [0, 2, 1]]


@in_main_and_workers
def test_info_columns_lose_nothing(where):
    infos = [
        {"mixed": 0, "ragged": np.arange(2), "inner": {"mixed": 1}, "shape": {"a": 1}},
        {"mixed": 0.75, "ragged": np.arange(3), "inner": {"mixed": 0.5}, "shape": 4},
        {},
    ]
    columns = first_step([fixed(info=info) for info in infos], **where)[4]
    assert_same(columns["mixed"], np.array([0.0, 0.75, 0.0]))
    assert_same(columns["inner"]["mixed"], np.array([1.0, 0.5, 0.0]))
    assert_same(columns["ragged"], np.array([np.arange(2), np.arange(3), None], object))
    assert_same(columns["shape"], np.array([{"a": 1}, 4, None], object))
    assert_same(columns["_ragged"], np.array([True, True, False]))
    assert_same(first_step([fixed(info={})] * 3, **where)[4], {})


@in_main_and_workers
@pytest.mark.parametrize(
    "infos",
    [
        [{"a": 1, "_a": True}, {"a": 2}, {}],
        [{1: 5}, {"1": 6}, {}],
        [{"final_obs": 1.5}, {"inner": {"final_obs": np.ones(2)}}, {}],
        [{"empty": {}}, {}, {"empty": {}}],
    ],
    ids=["own-mask", "alike-keys", "own-final-obs", "empty-dicts"],
)
def test_info_keys_that_gymnasium_treats_specially(where, infos):
    factories = [fixed(info=info) for info in infos]
    reference = SyncVectorEnv(factories)
    reference.reset()
    assert_same(first_step(factories, **where), reference.step(ACTIONS))


@in_main_and_workers
def test_dict_actions_arrive_in_the_references_key_order(where):
    unsorted = spaces.Dict([("wheel", spaces.Discrete(5)), ("arm", spaces.Discrete(5))])
    factories = [fixed(action_space=unsorted)] * 3

    def received(envs):
        with closing(envs):
            envs.reset()
            envs.step({"wheel": ACTIONS, "arm": ACTIONS + 1})
            return envs.get_attr("actions")

    assert_same(received(VectorEnv(factories, **where)), received(SyncVectorEnv(factories)))


@in_main_and_workers
def test_rewards_are_float64_scalars(where):
    rewards = [2, np.array([0.5]), np.array([[True]]), [0.25]]
    found = first_step([fixed(reward=reward) for reward in rewards], **where)[1]
    assert_same(found, np.array([2.0, 0.5, 1.0, 0.25]))


def test_text_and_one_of_observations_are_never_stale_in_shared_memory():
    one_of = spaces.OneOf([spaces.Discrete(9), spaces.Box(0, 1, (2,))])
    space = spaces.Tuple([spaces.Text(9), one_of])
    values = [(word, (0, len(word))) for word in ("one", "three", "four")]
    factories = [fixed(observation_space=space, observation=value) for value in values]
    observations = first_step(factories, shared_memory=True, **IN_WORKERS)[0]
    assert observations == (("one", "three", "four"), ((0, 3), (0, 5), (0, 4)))


@in_main_and_slowly_in_workers
@pytest.mark.parametrize("mode", ["different", "pair"])
@pytest.mark.parametrize(
    "make_space",
    [
        lambda high: spaces.Box(0, high, (2,)),
        spaces.Discrete,
        lambda high: spaces.Dict(a=spaces.MultiDiscrete([high, 2]), b=spaces.Text(4)),
    ],
    ids=["box", "discrete", "dict"],
)
def test_observation_modes(where, mode, make_space):
    own = [make_space(high) for high in (2, 3, 4)]
    factories = [fixed(observation_space=space, first=space.sample()) for space in own]
    mode = (batch_space(own[2], 3), own[2]) if mode == "pair" else mode
    reference = SyncVectorEnv(factories, observation_mode=mode)
    with VectorEnv(factories, observation_mode=mode, **where) as envs:
        assert envs.observation_space == reference.observation_space
        assert envs.single_observation_space == reference.single_observation_space
        assert_same(envs.reset(), reference.reset())


@in_main_and_workers
def test_get_attr_calls_methods_and_set_attr_reaches_the_inner_env(where):
    factories = [lambda name=name: gym.Wrapper(Tally(name)) for name in range(3)]
    with VectorEnv(factories, **where) as envs:
        envs.set_attr("name", [5, 6, 7])
        envs.set_attr("time", 4)
        assert_same(envs.call("add", 10, second=100), (115, 116, 117))
        assert np.array(envs.get_attr("observe")).tolist() == [[5, 0, 4], [6, 0, 4], [7, 0, 4]]


@in_main_and_workers
@pytest.mark.parametrize(
    ("mode", "returns", "lengths", "counts", "total"),
    [
        ("NextStep", [0.0, 1.5, 6.0], [0, 1, 4], [2, 1, 1], 9),
        ("SameStep", [0.0, 0.0, 0.0], [0, 0, 0], [4, 2, 1], 12),
    ],
)
def test_the_ledger(where, mode, returns, lengths, counts, total):
    factories = [partial(Tally, length=length, truncates=length == 2) for length in (1, 2, 4)]
    with VectorEnv(factories, autoreset_mode=mode, **where) as envs:
        envs.reset()
        at_first = envs.episode_returns
        for _ in range(4):
            envs.step(ACTIONS)
            envs.episode_counts[:] = 99
        assert_same(at_first, np.zeros(3))
        assert_same(envs.episode_returns, np.array(returns))
        assert_same(envs.episode_lengths, np.array(lengths))
        envs.reset(options={"reset_mask": np.array([True, False, True])})
        assert envs.episode_lengths.tolist() == [0, lengths[1], 0]
        envs.reset()
        assert_same(envs.episode_returns, np.zeros(3))
        assert_same(envs.episode_counts, np.array(counts))
        assert_same(envs.total_steps, total)


class Timed(Tally):
    def step(self, action):
        began = time.monotonic()
        *result, _ = super().step(action)
        return *result, {"began": began, "ended": time.monotonic()}


@pytest.mark.parametrize("limit", [1, 2])
def test_max_concurrency_bounds_the_envs_that_run_at_once(limit):
    with VectorEnv([Timed] * 4, workers=4, context="fork", max_concurrency=limit) as envs:
        envs.reset()
        envs.set_attr("delay", 0.03)
        infos = envs.step([0] * 4)[4]
    running = [((infos["began"] <= at) & (at < infos["ended"])).sum() for at in infos["began"]]
    assert 1 <= max(running) <= limit


# Split calls

STARTS = {
    "reset": lambda envs: envs.reset_async(seed=1),
    "step": lambda envs: envs.step_async(ACTIONS),
    "call": lambda envs: envs.call_async("add", 1, second=2),
}


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (AlreadyPendingCallError, NoAsyncCallError) as error:
        return type(error).__name__, error.name


def split_calls_in_every_order(envs):
    waits = [getattr(envs, f"{name}_wait") for name in STARTS]
    blocking = [envs.reset, partial(envs.step, ACTIONS), partial(envs.set_attr, "name", 1)]
    with closing(envs):
        outcomes = [envs.reset(seed=0), *map(outcome, waits)]
        for start in STARTS.values():
            start(envs)
            outcomes += [outcome(other, envs) for other in STARTS.values()]
            outcomes += map(outcome, blocking + waits + waits)
    return outcomes


@in_main_and_workers
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_split_calls_and_their_errors_equal_async_vector_envs(where):
    expected = split_calls_in_every_order(AsyncVectorEnv(tallies(), context="fork"))
    assert_same(split_calls_in_every_order(VectorEnv(tallies(), **where)), expected)


@in_main_and_workers
def test_actions_are_read_when_the_step_starts(where):
    with VectorEnv(tallies(), **where) as envs:
        envs.reset()
        actions = ACTIONS.copy()
        envs.step_async(actions)
        actions[:] = 0
        envs.step_wait()
        assert envs.get_attr("actions") == ([1], [2], [3])


@pytest.mark.parametrize("name", STARTS)
def test_a_wait_that_timed_out_can_be_repeated_for_the_same_data(name):
    with VectorEnv(tallies(), **IN_WORKERS) as envs, VectorEnv(tallies(), **IN_MAIN) as prompt:
        for batch in (envs, prompt):
            batch.reset(seed=0)
        envs.set_attr("delay", [0, 0, 0.3])
        for batch in (envs, prompt):
            STARTS[name](batch)
        wait = getattr(envs, f"{name}_wait")
        for timeout in (0, 0.01):
            with pytest.raises(multiprocessing.TimeoutError):
                wait(timeout=timeout)
        assert_same(wait(timeout=30), getattr(prompt, f"{name}_wait")())
        envs.set_attr("delay", 0)
        assert_same(envs.step(ACTIONS), prompt.step(ACTIONS))


@in_main_and_workers
@pytest.mark.parametrize("name", STARTS)
def test_a_batch_closes_with_a_call_pending(where, name):
    with VectorEnv(tallies(), **where) as envs:
        envs.reset()
        STARTS[name](envs)
    assert envs.closed
    assert envs.worker_pids == []
