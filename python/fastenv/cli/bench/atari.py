"""ALE's vector env and EnvPool, set to do the preprocessing that an Atari env's wrappers do."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from fastenv._common.signatures import wrapper_chain
from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.steppers import GymnasiumStepper, Timed

Settings = dict[str, Any]  # Keywords of ALE's AtariVectorEnv.

_PACKAGES = ("gymnasium", "stable_baselines3")
_UNCHANGING = (
    "AtariWrapper",
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
)


class NoEqualError(Exception):
    """The engines cannot do what this env does."""


def _size(height: int, width: int) -> Settings:
    return {"img_height": int(height), "img_width": int(width)}


def _preprocessing(layer: Any) -> Settings:
    if layer.scale_obs:
        raise NoEqualError("scale_obs=True")
    return _size(*layer.observation_space.shape[:2]) | {
        "frameskip": layer.frame_skip,
        "maxpool": layer.frame_skip > 1,
        "noop_max": layer.noop_max,
        "grayscale": layer.grayscale_obs,
        "episodic_life": layer.terminal_on_life_loss,
    }


_WRAPPERS: dict[str, Callable[[Any], Settings]] = {
    **dict.fromkeys(_UNCHANGING, lambda _: {}),
    "AtariPreprocessing": _preprocessing,
    "FrameStackObservation": lambda layer: {"stack_num": int(layer.stack_size)},
    "GrayscaleObservation": lambda _: {"grayscale": True},
    "ResizeObservation": lambda layer: _size(*layer.observation_space.shape[:2]),
    "ClipRewardEnv": lambda _: {"reward_clipping": True},
    "EpisodicLifeEnv": lambda _: {"episodic_life": True},
    "FireResetEnv": lambda _: {"use_fire_reset": True},
    "MaxAndSkipEnv": lambda layer: {"frameskip": vars(layer)["_skip"], "maxpool": True},
    "NoopResetEnv": lambda layer: {"noop_max": layer.noop_max},
    "StickyActionEnv": lambda layer: {"repeat_action_probability": layer.action_repeat_probability},
    "WarpFrame": lambda layer: _size(layer.height, layer.width) | {"grayscale": True},
}


def is_atari(env: Any) -> bool:
    return type(wrapper_chain(env)[-1]).__module__.startswith("ale_py.")


def settings_of(env: Any) -> Settings:
    """Raises ``NoEqualError`` with the wrapper or the setting that the engines lack."""
    *wrappers, base = wrapper_chain(env)
    settings = _settings_of_base(base)
    for layer in reversed(wrappers):
        kind = type(layer)
        if kind.__name__ not in _WRAPPERS or kind.__module__.partition(".")[0] not in _PACKAGES:
            raise NoEqualError(kind.__name__)
        own = _WRAPPERS[kind.__name__](layer)
        settings |= own | {"frameskip": settings["frameskip"] * own.get("frameskip", 1)}
    return settings


def _settings_of_base(base: Any) -> Settings:
    own = vars(base)  # ale-py has no public attributes for these.
    lacking = {
        "a random frameskip": not isinstance(own["_frameskip"], int),
        "obs_type='ram'": own["_obs_type"] == "ram",
        "mode= or difficulty=": bool(own["_game_mode"] or own["_game_difficulty"]),
        "continuous= or sound_obs=": bool(own.get("continuous") or own.get("sound_obs")),
    }
    for what, is_used in lacking.items():
        if is_used:
            raise NoEqualError(what)
    return _size(*base.observation_space.shape[:2]) | {
        "game": own["_game"],
        "frameskip": own["_frameskip"],
        "grayscale": own["_obs_type"] == "grayscale",
        "repeat_action_probability": base.ale.getFloat("repeat_action_probability"),
        "full_action_space": base.action_space.n > len(base.ale.getMinimalActionSet()),
        "max_num_frames_per_episode": base.ale.getInt("max_num_frames_per_episode") or 2**30,
        "stack_num": 1,
        "maxpool": False,
        "noop_max": 0,
        "episodic_life": False,
        "reward_clipping": False,
        "use_fire_reset": False,
    }


def build_ale(settings: Settings, _: Factory, num_envs: int) -> Timed:
    module = importlib.import_module("ale_py.vector_env")
    return GymnasiumStepper(module.AtariVectorEnv(num_envs=num_envs, **settings))


def envpool_arguments(settings: Settings) -> tuple[str, Settings]:
    """EnvPool's id and keywords. It always takes the max of two frames."""
    same = ["img_height", "img_width", "stack_num", "episodic_life", "use_fire_reset"]
    same += ["repeat_action_probability", "full_action_space"]
    keywords = {name: settings[name] for name in same} | {
        "frame_skip": settings["frameskip"],
        "gray_scale": settings["grayscale"],
        "noop_max": max(settings["noop_max"], 1),
        "reward_clip": settings["reward_clipping"],
        "max_episode_steps": settings["max_num_frames_per_episode"] // settings["frameskip"],
    }
    return "".join(map(str.capitalize, settings["game"].split("_"))) + "-v5", keywords
