"""Hooks, variables, transforms, time limits and schedules."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import fastenv
import fastenv.sb3
from rigs import MODES, Clock, clocks, zeros

batch = partial(fastenv.VectorEnv, context="fork")
sb3_batch = partial(fastenv.sb3.VecEnv, start_method="fork")
placements = pytest.mark.parametrize("workers", [0, 2])
both_classes = pytest.mark.parametrize("make", [batch, sb3_batch], ids=["gymnasium", "sb3"])

masks = st.lists(st.booleans(), min_size=3, max_size=3).filter(any)
actions = st.lists(st.integers(0, 1), min_size=3, max_size=3)
moves = st.one_of(*[st.tuples(st.just("step"), actions)] * 6, st.tuples(st.just("reset"), masks))


@settings(max_examples=120)
@given(
    mode=st.sampled_from(MODES),
    workers=st.sampled_from([0, 0, 0, 2]),
    limit=st.sampled_from([None, 1, 4]),
    schedule=st.sampled_from([None, lambda *_: None]),
    script=st.lists(moves, min_size=5, max_size=40),
)
def test_the_ledger_and_the_episodes_equal_sums_kept_by_hand(
    mode, workers, limit, schedule, script
):
    ended, expected = [], []
    returns, lengths, counts = np.zeros(3), np.zeros(3, int), np.zeros(3, int)
    finished, steps = np.zeros(3, bool), 0
    with batch(
        clocks(3),
        workers=workers,
        autoreset_mode=mode,
        skip_finished=mode == "Disabled",
        max_episode_steps=limit,
        reset_schedule=schedule,
        on_episode_end=ended.append,
    ) as envs:
        envs.reset(seed=0)
        for move, values in script:
            if move == "reset":
                fresh = np.array(values)
                envs.reset(options={"reset_mask": fresh})
            else:
                _, rewards, terminated, truncated, _ = envs.step(values)
                returns += rewards
                lengths += ~finished
                steps += int((~finished).sum())
                done = terminated | truncated
                assert truncated.tolist() == ((lengths == limit) & ~finished).tolist()
                counts += done
                expected += [
                    (
                        i,
                        returns[i],
                        lengths[i],
                        terminated[i],
                        truncated[i],
                        steps,
                        {"t": lengths[i]},
                    )
                    for i in np.flatnonzero(done)
                ]
                fresh = {"NextStep": finished, "SameStep": done}.get(mode, np.zeros(3, bool))
                finished = finished | done
            returns[fresh], lengths[fresh], finished = 0, 0, finished & ~fresh
            assert envs.episode_returns.tolist() == returns.tolist()
            assert envs.episode_lengths.tolist() == lengths.tolist()
            assert envs.episode_counts.tolist() == counts.tolist()
            assert envs.finished.tolist() == finished.tolist()
            assert envs.total_steps == steps
    assert expected == [
        (e.env_id, e.reward, e.length, e.terminated, e.truncated, e.total_steps, e.info)
        for e in ended
    ]
    assert [episode.number for episode in ended] == list(range(1, len(ended) + 1))
    assert all(episode.seconds > 0 and episode.failure is None for episode in ended)


@placements
@both_classes
def test_hooks_run_in_order_of_env_and_then_of_hook(make, workers):
    heard = []
    hooks = [lambda episode, name=name: heard.append((episode.env_id, name)) for name in "ab"]
    with make(clocks(3, length=1), workers=workers, on_episode_end=hooks) as envs:
        envs.reset()
        envs.step(zeros(envs))
    assert heard == [(env_id, name) for env_id in range(3) for name in "ab"]


@placements
@both_classes
def test_a_hooks_error_is_its_own_and_costs_no_episode(make, workers):
    heard = []

    def faulty(episode):
        raise OSError("disk full")

    with make(clocks(2, length=2), workers=workers, on_episode_end=[faulty, heard.append]) as envs:
        envs.reset()
        envs.step(zeros(envs))
        with pytest.raises(OSError, match=r"disk full[\s\S]*on_episode_end hook .*faulty"):
            envs.step(zeros(envs))
        assert [episode.env_id for episode in heard] == [0, 1]
        pytest.raises(ResetNeeded, envs.step, zeros(envs)).match("disk full")
        envs.reset()
        assert envs.step(zeros(envs))[1].tolist() == [1, 1]


@placements
def test_a_hook_can_call_envs_but_not_step_them(workers):
    def promote(episode):
        envs.set_attr("gain", 10.0, indices=episode.env_id)
        pytest.raises(AlreadyPendingCallError, envs.step, [0, 0]).match("hook")
        pytest.raises(AlreadyPendingCallError, envs.reset).match("hook")

    with batch(
        clocks(2), workers=workers, autoreset_mode="SameStep", on_episode_end=promote
    ) as envs:
        envs.reset()
        steps = [envs.step([0, 0]) for _ in range(4)]
    assert [step[1].tolist() for step in steps] == [[1, 1], [2, 2], [3, 3], [10, 4]]
    assert steps[2][4]["final_info"]["t"].tolist() == [3, 0]


@both_classes
def test_variables_go_into_their_episode_and_start_empty_again(make):
    ended = []
    with make(clocks(2), workers=0, on_episode_end=ended.append) as envs:
        envs.reset()
        for _ in range(3):
            for variables in envs.variables:
                variables["looks"] = variables.get("looks", 0) + 1
            envs.step(zeros(envs))
        assert [episode.variables for episode in ended] == [{"looks": 3}]
        assert envs.variables == [{}, {"looks": 3}]
        envs.reset()
        assert envs.variables == [{}, {}]


def test_variables_start_empty_again_with_no_hook():
    with batch(clocks(2, length=1), workers=0) as envs:
        envs.reset()
        envs.variables[1]["note"] = 1
        envs.step([0, 0])
        assert envs.variables == [{}, {}]


@placements
def test_transforms_reach_resets_and_final_observations_but_not_the_ledger(workers):
    ended = []
    with batch(
        clocks(2),
        workers=workers,
        autoreset_mode="SameStep",
        transform_obs=lambda shown: {"time": np.float32(shown[0, 2:] + 100), "name": "clock"},
        transform_reward=np.sign,
        on_episode_end=ended.append,
    ) as envs:
        assert envs.single_observation_space["time"] == gym.spaces.Box(-np.inf, np.inf, (1,))
        first = envs.reset()[0]
        shown, rewards, _, _, infos = [envs.step([0, 0]) for _ in range(3)][-1]
        assert envs.episode_returns.tolist() == [0, 6]
    assert first["time"].tolist() == [[100], [100]]
    assert shown in envs.observation_space
    assert (shown["time"].tolist(), shown["name"]) == ([[100], [103]], ("clock", "clock"))
    assert infos["final_obs"][0] == {"time": [103], "name": "clock"}
    assert (rewards.tolist(), ended[0].reward) == ([1, 1], 6)


def test_transforms_run_in_the_worker():
    space = gym.spaces.Discrete(2**31)
    with sb3_batch(
        clocks(2),
        workers=2,
        transform_obs=lambda _: os.getpid(),
        transform_reward=lambda _: os.getpid() % 1000,
        observation_space=space,
    ) as envs:
        assert envs.observation_space == space
        assert envs.reset().tolist() == envs.worker_pids
        assert envs.step(zeros(envs))[1].tolist() == [pid % 1000 for pid in envs.worker_pids]


def test_a_transform_that_fails_on_a_sample_asks_for_the_space():
    with pytest.raises(KeyError) as caught:
        batch(clocks(1), workers=0, transform_obs=lambda _: {}["missing"])
    assert "observation_space=" in " ".join(caught.value.__notes__)


@placements
def test_the_time_limit_equals_gymnasiums_wrapper(workers):
    def limited(factory):
        return lambda: gym.wrappers.TimeLimit(factory(), 4)

    theirs = DummyVecEnv([limited(factory) for factory in clocks(3)])
    with sb3_batch(clocks(3), workers=workers, max_episode_steps=4) as ours:
        rollouts = []
        for envs in (ours, theirs):
            envs.seed(0)
            envs.reset()
            steps = [envs.step(zeros(envs)) for _ in range(12)]
            rollouts.append(
                [
                    (
                        shown.tolist(),
                        dones.tolist(),
                        [info["TimeLimit.truncated"] for info in infos],
                    )
                    for shown, _, dones, infos in steps
                ]
            )
    assert rollouts[0] == rollouts[1]
    assert rollouts[0][3][2] == [False, False, True]


def first_draw(seed):
    return Clock().reset(seed=int(seed))[0][0, 1]


@placements
@pytest.mark.parametrize("mode", MODES)
def test_a_schedule_feeds_every_reset(workers, mode):
    def schedule(env_id, episode):
        return {"seed": np.int64(100 * env_id + episode), "options": {"level": episode}}

    draws, levels = [[], []], [[], []]

    def note(shown, infos):
        for env_id in np.flatnonzero(infos.get("_options", [])):
            draws[env_id].append(shown[env_id, 0, 1])
            levels[env_id].append(infos["options"]["level"][env_id])

    with batch(clocks(2), workers=workers, autoreset_mode=mode, reset_schedule=schedule) as envs:
        envs.reset()
        note(*envs.reset())
        for _ in range(15):
            step = envs.step([0, 0])
            note(step[0], step[4])
            if mode == "Disabled" and envs.finished.any():
                note(*envs.reset(options={"reset_mask": envs.finished}))
    for env_id in range(2):
        assert levels[env_id] == list(range(max(4, len(levels[env_id]))))
        assert draws[env_id] == [first_draw(100 * env_id + level) for level in levels[env_id]]


@placements
def test_a_schedule_sees_what_hooks_did_and_yields_only_to_a_seed_that_was_given(workers):
    wins = []
    with sb3_batch(
        clocks(1),
        workers=workers,
        on_episode_end=wins.append,
        reset_schedule=lambda *_: {"seed": 5, "options": {"wins": len(wins)}},
    ) as envs:
        envs.seed(None)
        envs.reset()
        assert envs.reset_infos == [{"seed": 5, "options": {"wins": 0}}]
        infos = [envs.step(zeros(envs)) for _ in range(3)][-1][3]
        assert infos[0]["terminal_observation"][0, 2] == 3
        assert envs.reset_infos == [{"seed": 5, "options": {"wins": 1}}]
        envs.seed(0)
        envs.reset()
        assert envs.reset_infos == [{"seed": 0, "options": {"wins": 1}}]


@pytest.mark.parametrize("answer", [3, {"sead": 3}, {"seed": 0.5}])
def test_a_bad_answer_from_the_schedule_is_named(answer):
    with batch(clocks(2), workers=0, reset_schedule=lambda *_: answer) as envs:
        pytest.raises(TypeError, envs.reset).match("reset_schedule, for env 0, episode 0")


@placements
def test_recorded_episodes_equal_those_of_sb3s_monitor(workers):
    theirs = DummyVecEnv([lambda factory=factory: Monitor(factory()) for factory in clocks(2)])
    with sb3_batch(clocks(2), workers=workers, record_episodes=True) as ours:
        ours.reset()
        theirs.reset()
        for _ in range(13):
            for own, other in zip(
                *[envs.step(np.ones(2, int))[3] for envs in (ours, theirs)], strict=True
            ):
                assert own.keys() == other.keys()
                if "episode" in own:
                    assert own["episode"] | {"t": 0} == other["episode"] | {"t": 0}
                    assert own["episode"]["t"] > 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_recorded_episodes_have_the_form_of_gymnasiums_wrapper(mode):
    wrapped = [lambda f=factory: gym.wrappers.RecordEpisodeStatistics(f()) for factory in clocks(2)]
    theirs = gym.vector.SyncVectorEnv(wrapped, autoreset_mode=mode)
    with batch(clocks(2), workers=2, autoreset_mode=mode, record_episodes=True) as ours:
        ours.reset()
        theirs.reset()
        for _ in range(13):
            own, other = ours.step([1, 1])[4], theirs.step([1, 1])[4]
            other = other.get("final_info", other)
            assert ("episode" in own) == ("episode" in other)
            for place in (own, own.get("final_info", own)) if "episode" in own else ():
                assert place["_episode"].tolist() == other["_episode"].tolist()
                assert place["episode"].keys() == other["episode"].keys()
                for key in ("r", "l", "_r"):
                    np.testing.assert_array_equal(
                        place["episode"][key], other["episode"][key], strict=True
                    )


@placements
def test_one_episode_each(workers):
    with batch(clocks(3), workers=workers, autoreset_mode="Disabled", skip_finished=True) as envs:
        envs.reset()
        steps = []
        while not envs.all_finished:
            steps.append(envs.step([0, 0, 0]))
        assert (envs.episode_returns.tolist(), envs.total_steps) == ([6, 10, 15], 12)
    shown, rewards, terminated, _, infos = steps[-1]
    assert (shown[:, 0, 2].tolist(), rewards.tolist()) == ([3, 4, 5], [0, 0, 5])
    assert terminated.tolist() == infos["_t"].tolist() == [False, False, True]


@pytest.mark.filterwarnings("ignore:.*pkg_resources")
@placements
def test_chosen_envs_only(workers):
    with batch(clocks(4), workers=workers) as envs:
        envs.set_attr("gain", [2.0, 3.0], indices=[3, 0])
        assert envs.get_attr("gain") == (3, 1, 1, 2)
        assert envs.get_attr("gain", -1) == (2,)
        assert envs.call_on(np.array([2, 0, 2]), "poke") == (2, 0, 2)
        assert envs.call_on([], "poke") == ()
        pytest.raises(IndexError, envs.get_attr, "gain", 4).match("no env 4")
        pytest.raises(TypeError, envs.get_attr, "gain", [True] * 4).match("mask")
    painted = [partial(gym.make, "CartPole-v1", render_mode="rgb_array")] * 2
    with batch(painted, workers=workers) as envs, sb3_batch(painted, workers=workers) as others:
        envs.reset(seed=0)
        others.seed(0)
        others.reset()
        assert np.array_equal(envs.render(1), envs.render()[1:])
        assert np.array_equal(others.get_images([1]), envs.render(1))


def test_a_reset_through_env_method_starts_new_accounts():
    with sb3_batch(clocks(2), workers=2) as envs:
        envs.reset()
        envs.step(zeros(envs))
        ((shown, info),) = envs.env_method("reset", indices=1, seed=4)
        assert (shown[0].tolist(), info["seed"]) == ([1, first_draw(4), 0], 4)
        assert envs.restore(envs.snapshot())[:, 0, 2].tolist() == [1, 0]
        envs.step(zeros(envs))
        assert envs.episode_returns.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"wokers": 2}, TypeError, "did you mean 'workers'"),
        ({"workers": -1}, ValueError, "workers=-1"),
        ({"workers": True}, ValueError, "workers=True"),
        ({"on_episode_end": [print, 3]}, ValueError, "function of an Episode"),
        ({"max_episode_steps": 0}, ValueError, "at least 1"),
        ({"env_timeout": float("nan")}, ValueError, "seconds"),
        ({"on_failure": "retry"}, ValueError, "'raise' or 'restart'"),
        ({"observation_space": gym.spaces.Discrete(2)}, ValueError, "fastenv.adapt"),
        ({"skip_finished": True}, ValueError, "Disabled"),
    ],
)
def test_a_bad_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        batch(clocks(1), **options)


@placements
@pytest.mark.parametrize("rows", [1, 2000])
def test_rows_that_are_shown_again_do_not_follow_a_buffer_that_envs_share(workers, rows):
    scratch = {"pixels": np.zeros((rows, 3)), "notes": Notes()}

    def into_scratch(shown):
        scratch["pixels"][:] = shown
        scratch["notes"][:] = [shown[0, 0]]
        return scratch

    space = gym.spaces.Dict(
        pixels=Clock(rows=rows).observation_space,
        notes=gym.spaces.Sequence(gym.spaces.Box(0, 9, ())),
    )
    options = {"workers": min(workers, 1), "transform_obs": into_scratch}
    with batch(clocks(3, rows=rows), observation_space=space, **options) as envs:
        first = envs.reset()[0]
        first["pixels"][:] = -1
        first["notes"][0].clear()
        masked = envs.reset(options={"reset_mask": np.array([False, False, True])})[0]
        for shown in (masked, envs.restore(envs.snapshot())):
            assert shown["pixels"][:, -1, 0].tolist() == [0, 1, 2]
            assert shown["notes"] == ([0], [1], [2])


class Notes(list):
    """A type that the codec has no tag for."""


def test_variables_that_a_schedule_sets_belong_to_the_episode_that_it_starts():
    def schedule(env_id, episode):
        envs.variables[env_id]["level"] = episode

    ended = []
    with batch(clocks(1), workers=0, reset_schedule=schedule, on_episode_end=ended.append) as envs:
        envs.reset()
        for _ in range(7):
            envs.step([0])
    assert [episode.variables for episode in ended] == [{"level": 0}, {"level": 1}]


def test_a_hook_cannot_reset_through_env_method():
    def reset(episode):
        envs.env_method("reset", indices=episode.env_id)

    with sb3_batch(clocks(1, length=1), workers=0, on_episode_end=reset) as envs:
        envs.reset()
        pytest.raises(AlreadyPendingCallError, envs.step, zeros(envs)).match("hook")
