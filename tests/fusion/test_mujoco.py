"""Fused MuJoCo envs give the bits, types, warnings and errors that Gymnasium's Python gives."""

import inspect
import itertools
from functools import partial
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.registration import load_env_creator

from mujoco_twins import Twins, make

pytestmark = pytest.mark.old_releases

NAMES = ["Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"]
NAMES += ["InvertedPendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"]
# Pusher-v4 refuses to run on MuJoCo 3 and later.
IDS = [
    f"{name}-v{number}" for name in NAMES for number in (4, 5) if (name, number) != ("Pusher", 4)
]
NUMBER_TYPES = [float, float, np.float64, np.float32, round, lambda value: np.int64(round(value))]
ASSETS = Path(gym.__file__).parent / "envs/mujoco/assets"


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to a file.


def generated_keywords(env_id, generator):
    """A value for each numeric keyword and flag in the env's signature."""

    def pick(choices):
        return choices[generator.integers(len(choices))]

    def near(value):
        return (
            pick(NUMBER_TYPES)(value * generator.uniform(0.5, 2)) if np.isfinite(value) else value
        )

    keywords = {}
    signature = inspect.signature(load_env_creator(gym.spec(env_id).entry_point))
    for name, parameter in signature.parameters.items():
        default = parameter.default
        if isinstance(default, bool):
            keywords[name] = pick([True, False])
        elif name == "frame_skip":
            keywords[name] = pick([1, 2, 3, default])
        elif name == "main_body":
            keywords[name] = pick([1, 2, "torso", "aux_1"])
        elif name == "reset_noise_scale":
            keywords[name] = pick([default, 0, np.float32(0.05), 0.2])
        elif isinstance(default, (int, float)):
            keywords[name] = near(default)
        elif isinstance(default, tuple):
            keywords[name] = pick([tuple, list, np.array])([near(each) for each in default])
    return keywords


@pytest.mark.parametrize("env_id", IDS)
def test_whole_episodes(env_id):
    with Twins(partial(make, env_id, max_episode_steps=45)) as twins:
        twins.run_fused(100)
        assert twins.episodes >= 2
        assert twins.report["reason"] is None
        if not env_id.startswith(("Reacher", "Pusher")):
            assert twins.report["calls"]["reset"] >= 3


@pytest.mark.parametrize("env_id", IDS)
def test_generated_keywords_and_every_action_dtype(env_id):
    for seed in range(4):
        keywords = generated_keywords(env_id, np.random.default_rng([seed, *env_id.encode()]))
        with Twins(partial(make, env_id, max_episode_steps=20, **keywords), seed) as twins:
            for dtype in np.float32, np.float64, np.float16, np.int8, np.int64, bool, ">f4":
                twins.run_fused(4, dtype)


@pytest.mark.parametrize("env_id", IDS)
def test_bad_actions_and_a_diverging_simulation(env_id):
    with Twins(partial(make, env_id)) as twins:
        twins.run_fused(3)
        for value in np.nan, np.inf, 1e30, 1e-30:
            twins.call("step", np.full_like(twins.actions(), value))
            with np.errstate(all="raise"):
                twins.call("step", np.full_like(twins.actions(), value))
            twins.call("reset")
        for env in twins.envs:
            env.data.qvel[:] = 1e9
        twins.run_fused(4)


@pytest.mark.skipif(
    not hasattr(mujoco.mjtDisableBit, "mjDSBL_AUTORESET"), reason="MuJoCo always resets itself"
)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200, 1e-200])
@pytest.mark.parametrize("name", NAMES)
def test_a_state_that_is_left_to_diverge(name, value):
    with Twins(partial(make, f"{name}-v5")) as twins:
        twins.run_fused(3)
        for env in twins.envs:
            flags = mujoco.mjtDisableBit
            env.model.opt.disableflags |= int(flags.mjDSBL_AUTORESET) | int(flags.mjDSBL_CONSTRAINT)
            env.data.qpos[0] = env.data.qvel[1] = value
        twins.call("step", twins.actions())
        twins.call("step", twins.actions())
        assert twins.report["fused"]


def test_a_mujoco_error_is_raised_and_the_env_goes_on():
    with Twins(partial(make, "Hopper-v5")) as twins:
        twins.run_fused(3)
        integrator = twins.envs[0].model.opt.integrator
        for env in twins.envs:
            env.model.opt.integrator = 99
        (error, _), _ = twins.call("step", twins.actions())
        assert error == "FatalError"
        for env in twins.envs:
            env.model.opt.integrator = integrator
        twins.call("reset")
        twins.run_fused(3)


def test_a_custom_model(tmp_path):
    limb = """<body pos="0 0 .3"><joint name="extra" range="-30 30" axis="0 1 0"/>
        <geom type="sphere" size=".05"/></body>"""
    text = (ASSETS / "ant.xml").read_text()
    text = text.replace('<body name="front_left_leg"', f'{limb}<body name="front_left_leg"', 1)
    text = text.replace("</actuator>", '<motor joint="extra" ctrlrange="-2 2"/></actuator>')
    (tmp_path / "five.xml").write_text(text)
    factory = partial(make, "Ant-v5", xml_file=str(tmp_path / "five.xml"), max_episode_steps=20)
    with Twins(factory) as twins:
        assert twins.ours.single_action_space.shape == (9,)
        twins.run_fused(30)


@pytest.mark.parametrize("name", ["Hopper", "Ant", "Humanoid", "Swimmer"])
def test_a_model_of_another_env(name):
    factory = partial(make, f"{name}-v5", xml_file="walker2d_v5.xml", max_episode_steps=20)
    if name == "Humanoid":  # It has no tendons, and so its infos have empty arrays.
        factory = partial(factory, include_qfrc_actuator_in_observation=False)
    with Twins(factory) as twins:
        twins.run_fused(30)


def test_changes_take_effect_at_once():
    with Twins(partial(make, "Hopper-v5", max_episode_steps=10)) as twins:
        for name, value in [
            ("_forward_reward_weight", 3),
            ("_ctrl_cost_weight", np.float32(0.3)),
            ("_healthy_z_range", [1.24, 2]),
            ("_terminate_when_unhealthy", False),
            ("_reset_noise_scale", 0.1),
            ("frame_skip", 2),
            ("init_qpos", twins.envs[0].init_qpos + 0.1),
            ("np_random", np.random.Generator(np.random.MT19937(1))),
        ]:
            twins.set(name, value)
            twins.call("reset")
            twins.run_fused(12)
        for env in twins.envs:
            env._healthy_z_range[0] = 0.1
            env.model.opt.timestep *= 1.5
            env.model.body_mass[1:] *= 2
        twins.run_fused(12)
        for env in twins.envs:
            env.model = mujoco.MjModel.from_xml_path(env.fullpath)
            env.data = mujoco.MjData(env.model)
        twins.run_fused(12)


@pytest.mark.parametrize("name", ["Hopper", "Walker2d", "HumanoidStandup"])
def test_a_start_state_that_is_a_view_of_the_live_state(name):
    with Twins(partial(make, f"{name}-v5", max_episode_steps=3)) as twins:
        for env in twins.envs:
            env.init_qpos, env.init_qvel = env.data.qpos, env.data.qvel
        twins.run_fused(6)
        assert twins.ours.envs[0].last[-1]["z_distance_from_origin"] == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_ctrl_cost_weight", np.array(0.5)),
        ("_terminate_when_unhealthy", 1),
        ("_healthy_z_range", range(2)),
        ("_main_body", np.int32(1)),
        ("frame_skip", np.int64(2)),
    ],
)
def test_an_unusual_setting_runs_as_python_for_as_long_as_it_lasts(name, value):
    with Twins(partial(make, "Ant-v5")) as twins:
        usual = getattr(twins.envs[0], name)
        twins.set(name, value)
        twins.run_in_python(3, "body" if name == "_main_body" else name)
        twins.set(name, usual)
        twins.run_fused(3)


def test_what_python_refuses_raises_its_error():
    class Shortens(gym.ActionWrapper):
        length = None

        def action(self, action):
            return action[: self.length]

    with Twins(lambda: Shortens(make("Ant-v5"))) as twins:
        twins.run_fused(3)
        twins.set("_main_body", "nobody")
        assert twins.call("step", twins.actions())[0][0] == "KeyError"
        twins.set("_main_body", 1)
        twins.call("reset")
        for batch in twins.ours, twins.theirs:
            batch.set_attr("length", 1)
        assert twins.call("step", twins.actions())[0][0] == "ValueError"


def test_a_physics_callback_runs_as_python():
    def push(model, data):
        data.qfrc_applied[0] = 5

    with Twins(partial(make, "HalfCheetah-v5")) as twins:
        mujoco.set_mjcb_control(push)
        try:
            twins.run_in_python(3, "callback")
        finally:
            mujoco.set_mjcb_control(None)
        twins.run_fused(3)


def test_the_profiler_goes_on_working():
    def durations():
        return [env.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration for env in twins.envs]

    with Twins(partial(make, "HalfCheetah-v5")) as twins:
        twins.run_fused(31)
        fused, python = durations()
        assert (fused > 0) == (python > 0)  # Old releases have no clock unless one is set.
        mujoco.set_mjcb_time(itertools.count().__next__)
        try:
            twins.call("reset")
            twins.run_fused(2)
        finally:
            mujoco.set_mjcb_time(None)
        fused, python = durations()
        assert fused == python > 0


def test_an_env_that_renders_to_a_window_runs_as_python():
    frames = []
    with Twins(partial(make, "HalfCheetah-v5")) as twins:
        for env in twins.envs:
            env.render_mode, env.render = "human", partial(frames.append, env)
        twins.run_in_python(3, "window")
        assert frames == twins.envs * 3
