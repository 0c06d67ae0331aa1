"""Old and odd envs as Gymnasium envs. See docs/migrating.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from fastenv._adapters import old_spaces
from fastenv._adapters.adapter import Adapter, AdapterConfig, Env
from fastenv._adapters.asyncio import is_async
from fastenv._adapters.pettingzoo.game_env import GameEnv
from fastenv._adapters.pettingzoo.one_row import AECAdapter, OneSeatAdapter
from fastenv._adapters.pettingzoo.protocol import (
    game_name,
    has_several_rows,
    is_game,
    is_turn_based,
)
from fastenv._common.global_streams import GlobalStreams
from fastenv._common.signatures import Takes, has_env_methods, takes

# Their wrappers are certain to expect today's protocol of the env beneath them.
_MODERN_PACKAGES = ("gymnasium.", "stable_baselines3.")


def adapt(
    env: Any,
    *,
    observation_space: Any = None,
    action_space: Any = None,
    reset_kwargs: Mapping[str, Any] | None = None,
    step_kwargs: Mapping[str, Any] | None = None,
    own_global_rng: bool = False,
    reset_returns_info: bool | None = None,
    render_mode: str | None = None,
) -> Env:
    """Returns a Gymnasium env for anything with ``reset`` and ``step``.

    Observations, actions and rewards pass through as they are. The object's attributes and
    methods stay reachable, and the object itself is the result's ``adapted``. A PettingZoo game
    that needs one row becomes the env that a batch would make of it, ready for wrappers.

    A seed takes the first way that the env offers: a ``seed`` parameter of ``reset``, followed
    through wrappers' ``**kwargs``; a ``seed()`` method; a seeded reset of an env inside it; its
    ``np_random``. A ``reset(**kwargs)`` gets the keyword, and one of the other ways too. Signatures
    decide, and no call is retried. Options raise if ``reset`` cannot take them.

    Two values from ``reset`` may be an observation and an info, or one observation. The keys and
    shapes of the observation space decide, and an unclear case raises. Without ``adapt``, a batch
    trusts a ``gymnasium.Env`` that has the standard ``reset`` and returns a pair ending in a dict.

    Args:
        env: Its ``reset`` may return an observation, with or without an info, and its ``step``
            four values or five. Methods that are ``async def`` become ordinary ones.
        observation_space, action_space: Gymnasium's or gym's, in place of a missing or wrong one.
        reset_kwargs, step_kwargs: Keywords for every call of ``reset`` and of ``step``.
        own_global_rng: Gives the env private state for ``random``, ``np.random`` and torch with
            ``workers=0`` too, seeded by ``reset(seed=)``. In a worker every env has that. It does
            not cover the constructor, and another thread that draws during a call shares it.
        reset_returns_info: Whether ``reset`` returns ``(observation, info)``. Needed only where
            the observation space cannot tell.
        render_mode: For an env whose ``render`` takes a ``mode``.
    """
    _check_is_env(env, "fastenv.adapt got")
    if is_game(env):
        given = observation_space, action_space, reset_kwargs, step_kwargs, render_mode
        if own_global_rng or any(each is not None for each in (*given, reset_returns_info)):
            raise TypeError(f"fastenv.adapt takes no keywords for a game such as {game_name(env)}")
        return _as_one_row(env)
    if not isinstance(own_global_rng, bool):
        raise TypeError(f"own_global_rng={own_global_rng!r:.80} is not valid: give True or False")
    if not isinstance(reset_returns_info, bool | None):
        raise TypeError(
            f"reset_returns_info={reset_returns_info!r:.80} is not valid: give True or False"
        )
    config = AdapterConfig(
        reset_kwargs=_keywords("reset_kwargs", reset_kwargs),
        step_kwargs=_keywords("step_kwargs", step_kwargs),
        reset_returns_info=reset_returns_info,
        takes_seed=takes(env, "reset", "seed"),
        takes_options=takes(env, "reset", "options"),
        takes_mode=takes(env, "render", "mode") is not Takes.NO,
        render_mode=render_mode,
        generators=GlobalStreams() if own_global_rng else None,
    )
    config.check(env)
    return Adapter(
        env,
        config,
        _space(env, "observation_space", observation_space),
        _space(env, "action_space", action_space),
    )


def as_gymnasium_env(env: Any) -> Env:
    """What a factory returned, adapted if it needs that. Calls none of its methods."""
    _check_is_env(env, "the factory returned")
    if is_game(env):
        return _as_one_row(env)
    wrapper, is_awaited = env, False
    while isinstance(wrapper, gym.Wrapper):
        expects_modern = type(wrapper).__module__.startswith(_MODERN_PACKAGES)
        is_awaited = is_awaited or is_async(wrapper)  # Such a wrapper wants the coroutines.
        if (expects_modern and not _has_modern_reset(wrapper.env)) or (
            is_async(wrapper.env) and not is_awaited
        ):
            wrapper.env = adapt(wrapper.env)
        wrapper = wrapper.env
    return env if _is_modern(env) else adapt(env)


def innermost(env: Env) -> object:
    """The object at the bottom of all wrappers and adapters."""
    inner: Any = env.unwrapped
    while isinstance(inner, Adapter):
        inner = getattr(inner.adapted, "unwrapped", inner.adapted)
    return inner.env if isinstance(inner, GameEnv) else inner


def _as_one_row(game: Any) -> Env:
    if has_several_rows(game):
        raise TypeError(
            f"{game_name(game)} has several seats, so it is not one env; "
            "fill all but one with fastenv.games.with_opponents"
        )
    return AECAdapter(game) if is_turn_based(game) else OneSeatAdapter(game)


def _is_modern(env: Any) -> bool:
    """Judged without running it. The stepping loop converts what ``reset`` and ``step`` return."""
    return (
        isinstance(env, gym.Env)
        and not is_async(env)
        and _has_modern_reset(env)
        and isinstance(getattr(env, "observation_space", None), gym.Space)
        and isinstance(getattr(env, "action_space", None), gym.Space)
    )


def _has_modern_reset(env: Any) -> bool:
    return all(
        takes(env, "reset", name) in (Takes.YES, Takes.MAYBE) for name in ("seed", "options")
    )


def _check_is_env(env: Any, source: str) -> None:
    if isinstance(env, type):
        raise TypeError(
            f"{source} the class {env.__name__}, which is not an env; "
            f"create one, as in `{env.__name__}()`"
        )
    if not has_env_methods(env):
        raise TypeError(
            f"{source} {env!r:.80}, which is not an env; "
            "return an object with reset() and step(), as in `lambda: gymnasium.make(...)`"
        )
    if isinstance(env, gym.vector.VectorEnv) or hasattr(type(env), "step_wait"):
        raise TypeError(
            f"{source} a {type(env).__name__}, which is not an env but a batch of them; "
            "give one factory for each env"
        )
    if is_game(env) and is_async(env):
        raise TypeError(
            f"{game_name(env)} has `async def` methods, which only an env with one agent may have; "
            "give the game a plain reset(), step() and close()"
        )


def _keywords(name: str, given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{name}={given!r:.80} is not valid: give a dict of keywords")
    return dict(given)


def _space(env: Any, name: str, given: Any) -> gym.Space[Any]:
    space = getattr(env, name, None) if given is None else given
    try:
        return old_spaces.converted(space)
    except TypeError as error:
        if given is not None:
            raise TypeError(f"{name}= is not valid: {error}") from None
    others = [
        f"env.{key}"
        for key, value in getattr(env, "__dict__", {}).items()
        if old_spaces.is_space(value) and not key.endswith(("observation_space", "action_space"))
    ]
    problem = "missing" if space is None else f"{space!r:.80}, not a Gymnasium space"
    raise TypeError(
        f"the {name} of {type(env).__name__} is {problem}; set it in the env, or return "
        f"fastenv.adapt(env, {name}=...) from the factory"
        + (f" (perhaps with {' or '.join(others)})" if others else "")
    )
