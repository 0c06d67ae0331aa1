"""From factories and options to a fleet that is ready to be reset."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space

from fastenv._core import Autoreset
from fastenv.actions import Actions
from fastenv.engine.fleet import Fleet, LocalFleet, Rules
from fastenv.engine.native import NativeFleet
from fastenv.engine.placement import place_workers
from fastenv.engine.rows import checked_rows
from fastenv.engine.spaces import Strictness, check_spaces
from fastenv.engine.workers import WorkerFleet
from fastenv.layout import Layout
from fastenv.limits import check_batch_bytes, check_env_count
from fastenv.native.catalogue import NativeFactory, refusal
from fastenv.options import Options
from fastenv.shards.recipe import Description, Recipe


@dataclass(frozen=True)
class Manners:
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


def make_fleet(
    env_fns: list[Callable[[], Any]], options: Options, start_method: str | None, manners: Manners
) -> Fleet:
    limit = int(options.get("max_episode_steps") or 0)
    rules = Rules(manners.autoreset, limit, manners.max_busy, manners.streams)
    first = env_fns[0]
    if isinstance(first, NativeFactory) and all(each is first for each in env_fns):
        if manners.observation_space is not None:
            raise ValueError(refusal("the spaces given as observation_mode"))
        if manners.streams:
            raise ValueError(refusal("a Pool"))
        return NativeFleet(first, len(env_fns), rules, options, start_method)
    transforms = options.get("transform_obs"), options.get("transform_reward")
    spare_fns = options.get("spare_fns")
    if spare_fns is not None and len(spare_fns) != len(env_fns):
        raise ValueError(
            f"spare_fns has {len(spare_fns)} factories for {len(env_fns)} envs; give one for each"
        )
    space = options.get("observation_space")
    recipes = [Recipe(each, *transforms, space) for each in (*env_fns, *(spare_fns or ()))]
    places = place_workers(len(env_fns), options)
    if not places:
        return LocalFleet(recipes, rules)
    cluster = options.get("cluster")
    make: Callable[..., Fleet] = WorkerFleet if cluster is None else cluster._make_fleet
    return make(recipes, rules, places, start_method, options.get("env_timeout"))


def build_envs(fleet: Fleet, manners: Manners) -> Built:
    try:
        fleet.start()
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise OSError(
            errno.EMFILE,
            "out of file descriptors, of which each worker needs two; "
            "use fewer workers, or raise the limit with `ulimit -n`",
        ) from error
    descriptions: list[Description] = fleet.call(fleet.first_build_call())
    fleet.rows = checked_rows([description.agents for description in descriptions], fleet.count)
    observation_spaces = [description.observation_space for description in descriptions]
    action_spaces = [description.action_space for description in descriptions]
    space = (
        observation_spaces[0] if manners.observation_space is None else manners.observation_space
    )
    layout = Layout(space)
    check_batch_bytes(layout.row_bytes, fleet.rows.count)
    actions = Actions(action_spaces[0], fleet.rows.count, by_row=manners.takes_action_rows)
    check_spaces(
        "observation_space", observation_spaces, space, manners.observation_strictness, fleet.count
    )
    check_spaces(
        "action_space", action_spaces, action_spaces[0], manners.action_strictness, fleet.count
    )
    del descriptions[fleet.count :]  # Those of spares.
    fleet.attach(
        layout, manners.mapping, actions.array_shape, allows_lossy_casts=manners.allows_lossy_casts
    )
    return Built(descriptions, space, layout, actions)
