"""Building a backend's envs, and checking that they make one batch."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import Space

from fastenv._backends.base import Backend, Call, Rules
from fastenv._backends.rows import checked_rows
from fastenv._backends.selection import check_blocks
from fastenv._common.limits import check_batch_bytes, check_env_count
from fastenv._common.options import Options
from fastenv._core import Autoreset
from fastenv._spaces.actions import Actions
from fastenv._spaces.checks import Strictness, check_spaces
from fastenv._spaces.layout import Layout
from fastenv._worker.recipe import Description
from fastenv._worker.shared_spaces import SpaceKey


@dataclass(frozen=True)
class ApiConfig:
    """Where the API classes differ."""

    autoreset: Autoreset
    observation_strictness: Strictness
    mapping: type[dict[Any, Any]] = dict
    takes_action_rows: bool = False
    gives_info_dicts: bool = False  # A pool's infos are then a list, with a dict for each row.
    allows_lossy_casts: bool = False
    skips_finished: bool = False
    max_busy: int = 0
    observation_space: Space[Any] | None = None


class Built(NamedTuple):
    descriptions: list[Description]  # Of each env, and then of each spare.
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


def start_and_build(backend: Backend) -> list[Description]:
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
    return backend.build_all()


def build_envs(backend: Backend, config: ApiConfig, rules: Rules, options: Options) -> Built:
    descriptions = _with_spaces(backend, start_and_build(backend))
    check_blocks(descriptions, rules, options, skips_finished=config.skips_finished)
    agents = [description.agents for description in descriptions]
    backend.rows = checked_rows(agents, backend.count, has_blocks=descriptions[0].block is not None)
    observation_spaces = [description.observation_space for description in descriptions]
    action_spaces = [description.action_space for description in descriptions]
    space = observation_spaces[0] if config.observation_space is None else config.observation_space
    layout = Layout(space)
    for each in (layout, Layout(observation_spaces[0])):
        check_batch_bytes(each.row_bytes, backend.rows.count)
    actions = Actions(action_spaces[0], backend.rows.count, by_row=config.takes_action_rows)
    check_spaces(
        "observation_space", observation_spaces, space, config.observation_strictness, backend.count
    )
    check_spaces("action_space", action_spaces, action_spaces[0], "equal", backend.count)
    backend.attach(
        layout, config.mapping, actions.array_shape, allows_lossy_casts=config.allows_lossy_casts
    )
    return Built(descriptions, space, layout, actions)


def _with_spaces(backend: Backend, descriptions: list[Description]) -> list[Description]:
    """Replaces the keys that workers send by one copy of each space, from the first env with it."""
    first_with: dict[SpaceKey, int] = {}
    for number, description in enumerate(descriptions):
        for key in description[:2]:
            if isinstance(key, SpaceKey):
                first_with.setdefault(key, number)
    if not first_with:
        return descriptions
    call = backend.for_every_copy(Call("space_of_key", range(backend.count), (), "construction"))
    call = call.only(list(first_with.values()))._replace(arguments=[(key,) for key in first_with])
    spaces: dict[Any, Space[Any]] = dict(zip(first_with, backend.call(call), strict=True))
    return [Description(spaces[each[0]], spaces[each[1]], *each[2:]) for each in descriptions]
