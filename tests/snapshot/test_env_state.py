"""A restored env goes on exactly as the captured one did."""

import copy
import math
import pickle
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest

import fastenv
import state_envs
from fastenv._snapshot.state import capture, prepare
from state_envs import FACTORIES, STEPS, Walk, atari, digest, play, started

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date:DeprecationWarning")

TESTS = Path(__file__).parents[1] / "support"


def restored(env, state):
    prepare(env, state)()
    return env


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def saved():
    """For each factory: an env, a state that it was in, and how it went on from there."""
    envs = {name: started(make) for name, make in FACTORIES.items()}
    return {name: (env, capture(env), play(env, STEPS)) for name, env in envs.items()}


def test_the_families_are_all_covered():
    assert {"CartPole-v1", "Acrobot-v1", "Blackjack-v1", "FrozenLake-v1"} <= set(FACTORIES)
    assert len(state_envs.MUJOCO_IDS) >= 11


@pytest.mark.parametrize("name", FACTORIES)
def test_capture_leaves_the_future_alone_and_restore_repeats_it(saved, name):
    env, state, future = saved[name]
    assert len(future) > STEPS  # It went through a reset.
    assert play(started(FACTORIES[name]), STEPS) == future
    assert play(restored(env, state), STEPS) == future


@pytest.mark.slow
def test_a_new_process_continues_on_envs_that_were_never_reset(saved, tmp_path):
    states, traces = tmp_path / "states", tmp_path / "traces"
    states.write_bytes(pickle.dumps({name: state for name, (_, state, _) in saved.items()}))
    python(TESTS / "state_envs.py", states, traces)
    continued = pickle.loads(traces.read_bytes())
    assert [name for name, (_, _, future) in saved.items() if continued[name] != future] == []


def test_the_bytes_name_nothing_of_fastenv(saved):
    for name, (_, state, _) in saved.items():
        assert b"fastenv." not in zlib.decompress(state[10:]), name


@pytest.mark.slow
@pytest.mark.parametrize(("saving_workers", "loading_workers"), [(0, 1), (1, 0)])
def test_a_scripts_own_classes_keep_their_identity(tmp_path, saving_workers, loading_workers):
    script, file = TESTS / "state_script.py", tmp_path / "state"
    expected = python(script, "save", saving_workers, file)
    assert python(script, "load", loading_workers, file) == expected


@pytest.mark.parametrize("name", ["tangled", "wrapped-pendulum", "randomised-ant", "bomber"])
def test_forks_share_nothing(saved, name):
    _, state, future = saved[name]
    forks = [restored(FACTORIES[name](), state) for _ in range(3)]
    traces = [[], [], []]
    for _ in range(50):
        for fork, trace in zip(forks, traces, strict=True):
            trace += play(fork, 1)
    assert traces == [future[: len(traces[0])]] * 3


def test_prepare_changes_nothing_and_its_function_can_be_called_again(saved):
    _, state, future = saved["tangled"]
    env, twin = (started(state_envs.Tangled, seed=9) for _ in range(2))
    apply = prepare(env, state)
    assert play(env, 20) == play(twin, 20)
    for _ in range(2):
        apply()
        assert play(env, STEPS) == future


def test_an_unseeded_env_that_was_never_reset_has_one_future():
    env = gym.make("CartPole-v1")
    fork = restored(gym.make("CartPole-v1"), capture(env))
    assert digest(fork.reset()) == digest(env.reset())
    assert play(fork, 60) == play(env, 60)


def test_capture_does_not_reseed_the_parts_of_a_space():
    def make():
        return Walk(goals=gym.spaces.Dict(goal=gym.spaces.Discrete(10**6, seed=4)))

    env = make()
    capture(env)
    assert env.goals.sample() == make().goals.sample()


def test_later_attributes_go_and_references_to_layers_stay():
    env = gym.wrappers.TimeLimit(started(Walk), 9)
    inner = env.env
    inner.owners = {"outer": env, "self": inner}
    inner.shared = env.shared = []
    state = capture(env)
    env.late = inner.late = 1
    del inner.position
    restored(env, state)
    assert env.env is inner
    assert inner.owners == {"outer": env, "self": inner}
    assert inner.shared is env.shared
    assert "late" not in vars(env) | vars(inner)
    assert inner.position.shape == (2,)


def test_a_row_of_a_large_array_is_saved_alone():
    data = np.random.default_rng(0).random((1000, 100))
    fork = restored(Walk(), state := capture(Walk(row=data[3])))
    assert len(state) < 5000
    assert np.array_equal(fork.row, data[3])


NOTHING = object()


def test_the_processs_own_objects_are_referred_to_and_not_rewound():
    state = capture(Walk(draw=random.random, normal=np.random.normal, marker=NOTHING))
    random.seed(0)
    np.random.seed(0)
    env = restored(Walk(), state)
    assert env.draw() == random.Random(0).random()
    assert env.normal() == np.random.RandomState(0).normal()
    assert env.marker is NOTHING


def test_a_local_class_is_the_restored_envs_own_and_is_not_rewritten():
    def make():
        class Coin:
            minted = 0

        return Walk(coin=Coin())

    source, target = make(), make()
    own_class = type(target.coin)
    state = capture(source)
    own_class.minted = type(source.coin).minted = 7
    assert type(restored(target, state).coin) is own_class
    assert own_class.minted == type(source.coin).minted == 7


def test_a_function_that_the_env_lacks_comes_from_the_state():
    def countdown(n):
        return n and 1 + countdown(n - 1)

    env = restored(Walk(), capture(Walk(rule=lambda x, k=3: np.sqrt(x) * k, count=countdown)))
    assert (env.rule(4), env.count(5)) == (6, 5)


@pytest.mark.parametrize(
    ("game", "keywords"),
    [
        ("Pong", {}),
        ("Seaquest", {"full_action_space": True}),
        ("Breakout", {"continuous": True}),
    ],
)
def test_sticky_actions_repeat_the_action_from_before_the_capture(game, keywords):
    def make():
        return atari(game, repeat_action_probability=0.7, render_mode="rgb_array", **keywords)

    env, uncaptured, fork = started(make), started(make), make()
    for _ in range(25):
        state = capture(env)
        assert np.array_equal(env.render(), uncaptured.render())
        future = play(uncaptured, 3)
        assert play(env, 3) == future
        assert play(restored(fork, state), 3) == future
        play(fork, 1)


@pytest.mark.parametrize("stickiness", [0.0, 0.25])
def test_a_game_whose_reset_stops_in_the_middle_of_a_frame(stickiness):
    def make():
        return atari("Qbert", frameskip=1, obs_type="ram", repeat_action_probability=stickiness)

    def go_on(env):
        return play(env, 20), digest(env.unwrapped.ale.getScreen())

    env, uncaptured = started(make, steps=0), started(make, steps=0)
    at_reset = capture(env)
    first = go_on(uncaptured)
    assert go_on(env) == first
    later = capture(env)
    second = go_on(env)
    assert go_on(restored(env, at_reset)) == first
    env.reset()
    assert go_on(restored(env, later)) == second


@pytest.mark.slow
def test_sb3s_wrappers_continue_and_the_monitor_keeps_its_own_file(tmp_path):
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor, load_results

    def make(folder):
        env = Monitor(atari("Breakout", frameskip=1), str(tmp_path / folder / "run"))
        return AtariWrapper(env, action_repeat_probability=0.25)

    env = started(lambda: make("first"), steps=90)
    episodes_before = len(env.get_wrapper_attr("episode_returns"))
    fork = restored(make("second"), capture(env))
    assert play(fork, 200) == play(env, 200)
    env.close()
    fork.close()
    first, second = (load_results(str(tmp_path / name))["l"] for name in ("first", "second"))
    assert len(first) > episodes_before > 0
    assert list(second) == list(first)[episodes_before:]


def test_an_episodes_duration_does_not_depend_on_the_old_clock(monkeypatch):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=2))

    state = capture(started(make, steps=1))
    clock = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() - 1e6)
    assert 0 < restored(make(), state).step(0)[4]["episode"]["t"] < 100


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "CliffWalking-v1", "Blackjack-v1"]
)
def test_rendering_is_not_state(env_id):
    def make():
        return gym.make(env_id, render_mode="rgb_array")

    env = started(make)
    before_rendering = capture(env)
    picture = env.render()
    after_rendering = capture(env)
    future = play(env, 30)
    for target, state in (env, before_rendering), (env, after_rendering), (make(), after_rendering):
        assert np.array_equal(restored(target, state).render(), picture)
        assert play(target, 30) == future
    assert restored(gym.make(env_id), after_rendering).render_mode is None
    env.close()


def test_mujoco_is_restored_in_place_for_its_viewer():
    env = started(FACTORIES["Humanoid-v5"]).unwrapped
    renderer, data, expected = env.mujoco_renderer, env.data, copy.copy(env.data)
    state = capture(env)
    play(env, 9)
    restored(env, state)
    assert env.mujoco_renderer is renderer
    assert env.data is data is renderer.data
    for name in "qacc_warmstart", "xipos", "cfrc_ext", "efc_force":
        assert np.array_equal(getattr(data, name), getattr(expected, name))


class SavesItself(Walk):
    """Its functions say nothing of generators, and its setter draws from one."""

    def get_snapshot_state(self):
        return self.position

    def set_snapshot_state(self, state):
        self.reset()
        self.position = state


def test_own_functions_replace_one_layers_capture_but_not_its_generators():
    def make():
        env = gym.wrappers.TimeLimit(SavesItself(handle=(x for x in ())), 7)
        return gym.wrappers.NormalizeObservation(env)

    env = started(make)
    state, generator = capture(env), env.np_random
    future = play(env, 60)
    assert play(restored(env, state), 60) == future
    assert env.np_random is generator
    fork = restored(make(), state)
    assert play(fork, 60) == future
    assert fork.np_random_seed == 1


def test_a_wrapper_and_a_part_can_have_their_own_functions():
    class Counter:
        def __init__(self):
            self.count, self.handle = 0, (x for x in ())

        def get_snapshot_state(self):
            return self.count

        def set_snapshot_state(self, state):
            self.count = state

    class Counting(Counter, gym.Wrapper):
        def __init__(self):
            Counter.__init__(self)
            gym.Wrapper.__init__(self, Walk(part=Counter()))

    env, fork = started(Counting), Counting()
    env.count, env.env.part.count, part = 3, 4, fork.env.part
    restored(fork, capture(env))
    assert (fork.count, part.count, fork.env.part) == (3, 4, part)
    assert play(fork, 20) == play(env, 20)


def test_own_functions_can_return_anything_picklable():
    env, fork = SavesItself(), SavesItself()
    env.position = copy.copy(started(FACTORIES["Hopper-v5"]).unwrapped.data)
    restored(fork, capture(env))
    assert isinstance(fork.position, mujoco.MjData)
    assert np.array_equal(fork.position.qpos, env.position.qpos)


def test_an_adapted_object_is_restored_in_place_and_the_global_generators_are_left_alone(saved):
    _, state, _ = saved["bomber"]
    env = state_envs.bomber()
    wrapper, game, before = env.adapted, env.adapted.env, random.getstate()
    restored(env, state)
    assert env.adapted is wrapper
    assert wrapper.env is game
    assert wrapper.steps == 25
    assert random.getstate() == before


def test_an_adapted_object_needs_no_functions_if_it_is_plain_python():
    def make():
        game = state_envs.Bomber()
        del game.turns
        return fastenv.adapt(state_envs.OldWrapper(game), own_global_rng=True)

    env = started(make)
    assert play(restored(make(), capture(env)), 60) == play(env, 60)


def test_the_libraries_nan_and_infinity_keep_their_identity():
    constants = [np.nan, math.nan, np.inf, math.inf]
    env = gym.make("CartPole-v1")
    env.unwrapped.marks = [*constants, float("nan")]
    *marks, other = restored(gym.make("CartPole-v1"), capture(env)).unwrapped.marks
    assert list(map(id, marks)) == list(map(id, constants))
    assert math.isnan(other)
    assert other not in constants
