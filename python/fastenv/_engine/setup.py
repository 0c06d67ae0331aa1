"""From factories and options to a backend that is ready to be reset."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space

from fastenv._backends.base import Backend, Rules
from fastenv._backends.inline import InlineBackend
from fastenv._backends.native.backend import NativeBackend
from fastenv._backends.native.catalogue import NativeFactory, refusal
from fastenv._backends.placement import place_workers
from fastenv._backends.process.backend import ProcessBackend
from fastenv._backends.rows import checked_rows
from fastenv._common.limits import check_batch_bytes, check_env_count
from fastenv._common.options import Options
from fastenv._core import Autoreset
from fastenv._spaces.actions import Actions
from fastenv._spaces.checks import Strictness, check_spaces
from fastenv._spaces.layout import Layout
from fastenv._worker.recipe import Description, Recipe


@dataclass(frozen=True)
class ApiConfig:
    """Where the faces differ."""

    autoreset: Autoreset
    observation_strictness: Strictness
    action_strictness: Strictness
    mapping: type[dict[Any, Any]] = dict
    takes_action_rows: bool = False
    allows_lossy_casts: bool = False
    skips_finished: bool = False
    max_busy: int = 0
    streams: bool = False
    observation_space: Space[Any] | None = None


class Built(NamedTuple):
    descriptions: list[Description]
    observation_space: Space[Any]
    layout: Layout
    actions: Actions


def checked_factories(env_fns: Any) -> list[Callable[[], Any]]:
    example = 'as in [lambda: gymnasium.make("CartPole-v1")] * 8'
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise TypeError(f"env_fns is {env_fns!r:.80}; give a list of factories, {example}")
    factories = list(env_fns)
    if not factories:
        raise ValueError(f"env_fns is empty; give at least one factory, {example}")
    check_env_count(len(factories))
    for env_id, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"the factory of env {env_id} is {factory!r:.80}, which cannot be called; "
                f"give functions that create envs, {example}"
            )
    return factories


def make_backend(
    env_fns: list[Callable[[], Any]], options: Options, start_method: str | None, config: ApiConfig
) -> Backend:
    limit = int(options.get("max_episode_steps") or 0)
    rules = Rules(config.autoreset, limit, config.max_busy, config.streams)
    first = env_fns[0]
    if isinstance(first, NativeFactory) and all(each is first for each in env_fns):
        if config.observation_space is not None:
            raise ValueError(refusal("the spaces given as observation_mode"))
        if config.streams:
            raise ValueError(refusal("a Pool"))
        return NativeBackend(first, len(env_fns), rules, options, start_method)
    transforms = options.get("transform_obs"), options.get("transform_reward")
    spare_fns = options.get("spare_fns")
    if spare_fns is not None and len(spare_fns) != len(env_fns):
        raise ValueError(
            f"spare_fns has {len(spare_fns)} factories for {len(env_fns)} envs; give one for each"
        )
    space, fuse = options.get("observation_space"), options.get("fuse")
    recipes = [Recipe(each, *transforms, space, fuse) for each in (*env_fns, *(spare_fns or ()))]
    places = place_workers(len(env_fns), options)
    if not places:
        return InlineBackend(recipes, rules)
    cluster = options.get("cluster")
    make: Callable[..., Backend] = ProcessBackend if cluster is None else cluster._make_backend
    return make(recipes, rules, places, start_method, options.get("env_timeout"))


def build_envs(backend: Backend, config: ApiConfig) -> Built:
    try:
        backend.start()
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise OSError(
            errno.EMFILE,
            "out of file descriptors, of which each worker needs two; "
            "use fewer workers, or raise the limit with `ulimit -n`",
        ) from error
    descriptions = backend.build_all()
    backend.rows = checked_rows([description.agents for description in descriptions], backend.count)
    observation_spaces = [description.observation_space for description in descriptions]
    action_spaces = [description.action_space for description in descriptions]
    space = observation_spaces[0] if config.observation_space is None else config.observation_space
    layout = Layout(space)
    check_batch_bytes(layout.row_bytes, backend.rows.count)
    actions = Actions(action_spaces[0], backend.rows.count, by_row=config.takes_action_rows)
    check_spaces(
        "observation_space", observation_spaces, space, config.observation_strictness, backend.count
    )
    check_spaces(
        "action_space", action_spaces, action_spaces[0], config.action_strictness, backend.count
    )
    del descriptions[backend.count :]  # Those of spares.
    backend.attach(
        layout, config.mapping, actions.array_shape, allows_lossy_casts=config.allows_lossy_casts
    )
    return Built(descriptions, space, layout, actions)
