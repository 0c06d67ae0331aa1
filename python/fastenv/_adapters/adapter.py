"""The Gymnasium env that stands in front of an odd one."""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding

from fastenv._adapters import conventions, old_spaces
from fastenv._adapters.asyncio import resolved
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.signatures import Takes, layers_of, mismatch, takes

Env = gym.Env[Any, Any]

_OLD_METADATA_KEYS = {"render.modes": "render_modes", "video.frames_per_second": "render_fps"}


@dataclass
class AdapterConfig:
    """An adapter's state, in one attribute so that it hides few of the env's."""

    reset_kwargs: dict[str, Any]
    step_kwargs: dict[str, Any]
    reset_returns_info: bool | None
    takes_seed: Takes
    takes_options: Takes
    takes_mode: bool
    render_mode: str | None
    generators: GlobalStreams | None
    spec: EnvSpec | None = None
    has_warned_of_seed: bool = False

    def reset_keywords(self, seed: int | None, options: Any) -> dict[str, Any]:
        keywords = dict(self.reset_kwargs)
        for name, value, taken in (
            ("seed", seed, self.takes_seed),
            ("options", options, self.takes_options),
        ):
            if value is not None and taken is not Takes.NO:
                keywords[name] = value
            elif taken is Takes.ALWAYS:
                keywords.setdefault(name, None)
        return keywords

    def check(self, env: Any) -> None:
        calls = (("reset", 0, self.reset_keywords(None, None)), ("step", 1, self.step_kwargs))
        for name, count, keywords in calls:
            if problem := mismatch(getattr(env, name), count, keywords):
                raise TypeError(
                    f"{type(env).__name__}.{name}() cannot be called ({problem}); give the "
                    f"keywords that it needs with fastenv.adapt(env, {name}_kwargs={{...}})"
                )
        own_mode = getattr(env, "render_mode", self.render_mode)
        if not self.takes_mode and self.render_mode not in (None, own_mode):
            raise ValueError(
                f"render_mode={self.render_mode!r} cannot reach {type(env).__name__}, whose "
                f"render() takes no mode and whose own render_mode is {own_mode!r}; "
                "give it to the env's constructor instead"
            )

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.generators is None:
            return resolved(function(*args, **kwargs))
        return self.generators.run(lambda: resolved(function(*args, **kwargs)))


class Adapter(Env):
    """What ``adapt`` returns. Attributes that it lacks are read and set on ``adapted``."""

    adapted: Any
    _adapter_config: AdapterConfig

    def __init__(
        self,
        env: Any,
        config: AdapterConfig,
        observation_space: gym.Space[Any],
        action_space: gym.Space[Any],
    ) -> None:
        vars(self).update(
            adapted=env,
            _adapter_config=config,
            observation_space=observation_space,
            action_space=action_space,
            metadata=_metadata(env, config.render_mode),
        )
        if old_spaces.is_space(getattr(env, "reward_space", None)):
            vars(self)["reward_space"] = old_spaces.converted(env.reward_space)

    def step(self, action: Any) -> conventions.StepResult:
        config = self._adapter_config
        return conventions.read_step(config.run(self.adapted.step, action, **config.step_kwargs))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        config = self._adapter_config
        if options and config.takes_options is Takes.NO:
            raise TypeError(
                f"{type(self.adapted).__name__}.reset() takes no options, so {options!r:.80} "
                "cannot reach it; add an options parameter, or give fixed keywords with "
                "fastenv.adapt(env, reset_kwargs={...})"
            )
        if seed is not None:
            seed = operator.index(seed)
            super().reset(seed=seed)
            if config.generators is not None:
                config.generators.seed(seed)
            if config.takes_seed in (Takes.NO, Takes.MAYBE):
                self._seed_without_keyword(seed)
        result = config.run(self.adapted.reset, **config.reset_keywords(seed, options))
        return conventions.read_reset(result, self.observation_space, config.reset_returns_info)

    def _seed_without_keyword(self, seed: int) -> None:
        config = self._adapter_config
        if config.run(_seed, self.adapted, seed) or config.takes_seed is Takes.MAYBE:
            return
        if config.generators is None and not config.has_warned_of_seed:
            warnings.warn(
                f"the seed cannot reach {type(self.adapted).__name__}, which has no reset(seed=), "
                "seed() or np_random; add one if it has generators of its own. A worker seeds "
                "random and np.random for it; elsewhere, use adapt(env, own_global_rng=True)",
                RuntimeWarning,
                stacklevel=3,
            )
            config.has_warned_of_seed = True

    def render(self) -> Any:
        render = getattr(self.adapted, "render", None)
        if render is None:
            raise NotImplementedError(f"{type(self.adapted).__name__} has no render()")
        if self._adapter_config.takes_mode and self.render_mode is not None:
            return self._adapter_config.run(render, mode=self.render_mode)
        return self._adapter_config.run(render)

    def close(self) -> None:
        if close := getattr(self.adapted, "close", None):
            self._adapter_config.run(close)

    @property
    def unwrapped(self) -> Env:
        return self.adapted.unwrapped if isinstance(self.adapted, gym.Env) else self

    @property
    def render_mode(self) -> str | None:
        return self._adapter_config.render_mode or getattr(self.adapted, "render_mode", None)

    @render_mode.setter
    def render_mode(self, mode: str | None) -> None:
        has_own = _set_where_held(self.adapted, "render_mode", mode)
        self._adapter_config.render_mode = None if has_own else mode

    @property
    def spec(self) -> EnvSpec | None:
        spec = self._adapter_config.spec or getattr(self.adapted, "spec", None)
        return spec if isinstance(spec, EnvSpec) else None  # Wrappers cannot read gym's.

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._adapter_config.spec = spec

    @property
    def np_random(self) -> Any:
        own = getattr(self.adapted, "np_random", None)
        return super().np_random if own is None else own

    @np_random.setter
    def np_random(self, generator: Any) -> None:
        _set_where_held(self.adapted, "np_random", generator)
        self._np_random, self._np_random_seed = generator, -1

    # The adapted object's attributes

    def __getattr__(self, name: str) -> Any:
        # Pickle and copy ask for special names, and before there is any state.
        if name.startswith("__") or "adapted" not in vars(self):
            raise AttributeError(name)
        for layer in layers_of(self.adapted):
            try:
                found = getattr(layer, name)
            except AttributeError:
                continue
            if inspect.ismethod(found) and (
                self._adapter_config.generators is not None or inspect.iscoroutinefunction(found)
            ):
                return functools.partial(self._adapter_config.run, found)
            return found
        raise AttributeError(f"{type(self.adapted).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if _holds(self, name) or "adapted" not in vars(self):
            super().__setattr__(name, value)
        elif not _set_where_held(self.adapted, name, value):
            setattr(self.adapted, name, value)

    def __str__(self) -> str:
        return f"<adapted {self.adapted}>"


def _holds(layer: Any, name: str) -> bool:
    """Unlike ``hasattr``, false for what a wrapper only forwards."""
    return name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name)


def _set_where_held(env: Any, name: str, value: Any) -> bool:
    for layer in layers_of(env):
        held = inspect.getattr_static(layer, name, None)
        is_read_only = isinstance(held, property) and held.fset is None
        is_view_of_inner = is_read_only and hasattr(getattr(layer, "env", None), name)
        if _holds(layer, name) and not is_view_of_inner:
            setattr(layer, name, value)
            return True
    return False


def _seed(env: Any, seed: int) -> bool:
    """Seeds an env whose outermost ``reset`` may not. Returns whether there was a way."""
    layers = layers_of(env)
    for layer in layers:
        method = getattr(layer, "seed", None)
        # gym's own seed() only forwards, sets np_random or, in early releases, does nothing.
        if callable(method) and getattr(method, "__module__", None) != "gym.core":
            resolved(method(seed))
            return True
    for layer in layers[1:]:
        if takes(layer, "reset", "seed") in (Takes.YES, Takes.ALWAYS):
            resolved(layer.reset(seed=seed))
            return True
    for layer in reversed(layers):
        if isinstance(layer, gym.Env):
            gym.Env.reset(layer.unwrapped, seed=seed)
            return True
        if (generator := getattr(layer, "np_random", None)) is not None:
            if isinstance(generator, np.random.Generator):
                layer.np_random = type(generator)(seeding.np_random(seed)[0].bit_generator)
            else:
                generator.seed(seed % 2**32)
            return True
    return False


def _metadata(env: Any, render_mode: str | None) -> dict[str, Any]:
    own = getattr(env, "metadata", None)
    metadata = dict(own) if isinstance(own, Mapping) else {}
    for old_key, key in _OLD_METADATA_KEYS.items():
        if old_key in metadata:
            metadata.setdefault(key, metadata[old_key])
    metadata.setdefault("render_modes", [render_mode] if render_mode else [])
    return metadata


def config_of(adapter: Adapter) -> AdapterConfig:
    """A public attribute could hide one of the adapted env's."""
    return adapter._adapter_config  # noqa: SLF001
