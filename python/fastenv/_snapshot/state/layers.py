"""The objects of an env that are restored in place, and which of their attributes are state."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from fastenv._adapters.adapter import Adapter, config_of
from fastenv._adapters.pettingzoo.game_env import GameEnv
from fastenv._adapters.pettingzoo.protocol import INDEX_HOOK
from fastenv._common.errors import SnapshotError
from fastenv._common.introspection import package_of
from fastenv._snapshot import labels
from fastenv._snapshot.state import simulators
from fastenv._snapshot.state.objects import attributes_of, full_name, inherits

GETTER, SETTER = "get_snapshot_state", "set_snapshot_state"

# Records of how an env was built, which stay the live env's own.
_CONSTRUCTION = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "render_mode"}
    | {"metadata", "_metadata"}
)
_VIEWERS = {
    "pygame": ("Surface", "Clock", "Font", "Window", "Sound"),
    "gymnasium": ("MujocoRenderer", "BaseRender"),
    "gym": ("Viewer", "SimpleImageViewer", "RenderContext"),
    "mujoco": ("Renderer", "Handle", "GLContext", "MjrContext", "MjvScene", "MjvCamera"),
    "matplotlib": ("Artist",),
}
_VIEWER_NAMES = frozenset(name for names in _VIEWERS.values() for name in names)
_GENERATORS = (np.random.Generator, np.random.RandomState)


class Layer:
    """A wrapper, an env, or an object of theirs that cannot be replaced by a copy."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.attributes = attributes_of(target)
        self.is_adapter = isinstance(target, Adapter)
        cls = type(target)
        self.label = labels.label_of(cls) if labels.is_fastenvs(cls) else full_name(cls)
        self.name = self.label if labels.is_fastenvs(cls) else cls.__name__
        self.has_own_functions = _has_own_functions(target)

    @property
    def gives_private_streams(self) -> bool:
        """Whether what it wraps has its own state of the global generators."""
        if self.is_adapter:
            return config_of(self.target).generators is not None
        return self.label.startswith("game from lists")

    def is_live(self, name: str, value: object) -> bool:
        """Whether an attribute belongs to the running process, and so is left as it is."""
        if name in _CONSTRUCTION and hasattr(type(self.target), "unwrapped"):
            return True
        if name in ("results_writer", "t_start"):
            return inherits(self.target, "stable_baselines3", "Monitor", "VecMonitor")
        if name == "class_attributes" or name.endswith(("observation_space", "action_space")):
            return is_vector_wrapper(self.target)  # The learner holds and draws from its spaces.
        if name == "_env_index":  # Its place in the batch, which a fork must not copy.
            return hasattr(type(self.target), INDEX_HOOK)
        if name == "_adapter_config":
            return self.is_adapter
        return _is_viewer(value)

    def state_attributes(self) -> dict[str, Any]:
        if self._is_recorder():
            return {}
        state = {name: v for name, v in self.attributes.items() if not self.is_live(name, v)}
        return self._flip_clock(state)

    def viewer_names(self) -> list[str]:
        return [name for name, value in self.attributes.items() if _is_viewer(value)]

    def attributes_after(self, saved: dict[str, Any], viewer_names: list[str]) -> dict[str, Any]:
        """All that the layer holds once ``saved`` is restored.

        Where the saved layer had a viewer, this one keeps what it has: often None, until it draws.
        """
        now = attributes_of(self.target)
        if self._is_recorder():
            return now
        live = {name: v for name, v in now.items() if name in viewer_names or self.is_live(name, v)}
        return self._flip_clock(saved) | live

    def _is_recorder(self) -> bool:
        """Winding back its counters would make it overwrite its videos."""
        return inherits(self.target, "gymnasium", "RecordVideo") or inherits(
            self.target, "stable_baselines3", "VecVideoRecorder"
        )

    def _flip_clock(self, state: dict[str, Any]) -> dict[str, Any]:
        """Turns a clock reading into an age, and back: readings mean nothing after a reboot."""
        if not inherits(self.target, "gymnasium", "RecordEpisodeStatistics"):
            return state
        name = "episode_start_times" if is_vector_wrapper(self.target) else "episode_start_time"
        return state | {name: time.perf_counter() - state[name]}

    def generator_holders(self) -> dict[str, tuple[Any, str]]:
        """The object and attribute that hold each generator of the layer and of its spaces."""
        holders: dict[str, tuple[Any, str]] = {}
        if is_vector_wrapper(self.target):
            return holders
        if _is_base_env(self.target):
            holders["_np_random"] = (self.target, "_np_random")
        for name, value in self.attributes.items():
            if name in ("np_random", "_np_random") and isinstance(value, _GENERATORS):
                holders[name] = (self.target, name)
            for path, space in _spaces_in(name, value):
                holders[path] = (space, "_np_random")
        return holders

    def start_generators(self) -> None:
        for holder, _ in self.generator_holders().values():
            start_generator(holder)
        self.attributes = attributes_of(self.target)


def start_generator(holder: Any) -> None:
    """Seeds an env or a space as its first draw would, so that every restore agrees on it."""
    is_env = _is_base_env(holder)
    if (is_env or issubclass(type(holder), gymnasium.Space)) and (
        getattr(holder, "_np_random", None) is None
    ):
        # Not ``space.seed()``, which would also reseed the spaces inside it.
        holder._np_random, seed = gymnasium.utils.seeding.np_random()
        if is_env:
            holder._np_random_seed = seed


def layers_of(env: object) -> list[Layer]:
    """Outermost first."""
    layers = [Layer(env)]
    seen = {id(env)}
    for layer in layers:
        is_in_game = any(isinstance(outer.target, GameEnv) for outer in layers)
        for inner in _inner_objects(layer, is_in_game):
            if id(inner) not in seen:
                seen.add(id(inner))
                layers.append(Layer(inner))
    return layers


def _inner_objects(layer: Layer, is_in_game: bool) -> Iterator[object]:
    for name, value in layer.attributes.items():
        role = "env" if is_in_game and name == "aec_env" else name  # PettingZoo's conversions
        if _is_wrapped(layer, role, value) or (
            not layer.has_own_functions and _must_stay_in_place(value)
        ):
            yield value


def _is_wrapped(layer: Layer, name: str, value: object) -> bool:
    if name == "adapted":
        return layer.is_adapter
    if name != "env" or value is None:
        return False
    if any(cls.__name__ == "Wrapper" for cls in type(layer.target).__mro__):
        return True
    is_env = hasattr(type(value), "step") and hasattr(type(value), "reset")
    return is_env and not layer.has_own_functions


def _must_stay_in_place(value: object) -> bool:
    if isinstance(value, Adapter):
        return True
    if isinstance(value, gymnasium.Env):
        return _has_own_functions(value) or any(
            simulators.kind_of(held) or (name == "env" and _must_stay_in_place(held))
            for name, held in attributes_of(value).items()
        )
    return not isinstance(value, type) and hasattr(type(value), GETTER)


def _has_own_functions(target: object) -> bool:
    # A static look-up, since old wrappers forward unknown names to the env inside.
    has_getter, has_setter = (
        inspect.getattr_static(target, name, None) is not None for name in (GETTER, SETTER)
    )
    if has_getter != has_setter:
        present, missing = (GETTER, SETTER) if has_getter else (SETTER, GETTER)
        raise SnapshotError(f"{type(target).__name__} has {present}() but no {missing}(). Add it.")
    return has_getter


def is_vector_wrapper(target: object) -> bool:
    return inherits(target, "gymnasium", "VectorWrapper") or inherits(
        target, "stable_baselines3", "VecEnvWrapper"
    )


def _is_base_env(target: object) -> bool:
    cls = type(target)
    return issubclass(cls, gymnasium.Env) and not issubclass(cls, gymnasium.Wrapper)


def _is_viewer(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(_is_one_viewer, value.values()))
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_one_viewer, value))
    return _is_one_viewer(value)


def _is_one_viewer(value: object) -> bool:
    return any(
        cls.__name__ in _VIEWER_NAMES and cls.__name__ in _VIEWERS.get(package_of(cls), ())
        for cls in type(value).__mro__
    )


def _spaces_in(path: str, value: object) -> Iterator[tuple[str, gymnasium.Space[Any]]]:
    if not isinstance(value, gymnasium.Space):
        return
    yield path, value
    for name, held in attributes_of(value).items():
        if name != "spaces":
            yield from _spaces_in(f"{path}.{name}", held)
        else:
            for key, space in held.items() if isinstance(held, dict) else enumerate(held):
                yield from _spaces_in(f"{path}[{key!r}]", space)


def outline_of(env: Any) -> dict[str, Any]:
    """What tells apart two envs of one class, where a batch could not take one for the other."""
    observations = getattr(env, "observation_space", None)
    actions = getattr(env, "action_space", None)
    return {
        "id": None if is_vector_wrapper(env) else getattr(env.unwrapped.spec, "id", None),
        "observation shape": getattr(observations, "shape", None),
        "observation dtype": str(getattr(observations, "dtype", None)),
        "action shape": getattr(actions, "shape", None),
    }
