"""What an env shares with others: its process, and the global random generators."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastenv._common.errors import SnapshotError
from fastenv._common.global_streams import GlobalStreams
from fastenv._snapshot.state.arrays import is_tensor
from fastenv._snapshot.state.layers import Layer, is_vector_wrapper
from fastenv._snapshot.state.outside import Outside, Write
from fastenv._snapshot.state.survey import Survey

_ISOLATE = "Leave workers unset, so that each such env has a process of its own."


@dataclass(frozen=True)
class Surroundings:
    """Where an env runs, and what else is saved or restored with it.

    Attributes:
        envs: Those of its process, by id.
        notes: What the calls for those envs have found, kept until a build or a new restore.
        may_share_objects: Whether other envs or the script may change what its factory gave it.
        factory: What built it.
        streams: Its own state of the global generators, if it has one.
        uses_script_streams: Whether it runs in the main process, on the script's generators.
        script_streams_are_saved: Whether the caller saves and restores those too.
        is_whole: Whether the whole batch is restored, each env from its own state.
    """

    envs: Mapping[int, Any] = field(default_factory=lambda: {0: None})
    notes: dict[Any, Any] = field(default_factory=dict)
    may_share_objects: bool = False
    factory: Callable[[], Any] | None = None
    streams: GlobalStreams | None = None
    uses_script_streams: bool = False
    script_streams_are_saved: bool = False
    is_whole: bool = True


def describe(
    layers: list[Layer],
    outside: Outside,
    met: dict[int, Any],
    surroundings: Surroundings,
    *,
    has_globals: bool,
) -> dict[str, Any]:
    """The record of what the env shares. ``met`` has the objects in its attributes, by id.

    Raises:
        SnapshotError: It shares so much that no restore could be exact.
    """
    draw = None
    if surroundings.uses_script_streams:
        draw = _draw_from_script(layers, met.values(), outside.survey)
    if draw and not surroundings.script_streams_are_saved:
        raise _script_streams_error(layers, draw)
    targets = {id(layer.target): layer.target for layer in layers}
    aliases = outside.aliases(met | targets)
    # In a shared process each env would come back with its own copy, and the table with the last.
    is_shared = len(surroundings.envs) > 1
    holds_itself = any(id(each) in targets for each in aliases)
    if aliases and is_shared and (holds_itself or outside.changes_any(layers[0].target, aliases)):
        raise SnapshotError(
            "Cannot capture the env: it keeps part of its state in a global table, which it "
            f"shares with the other envs of its process. {_ISOLATE}"
        )
    return {
        "envs": sorted(surroundings.envs) if has_globals else [],
        "holds part of a table": bool(aliases),
        "streams": surroundings.streams.get_state() if surroundings.streams else None,
        "draws from the script": bool(draw),
    }


def check_writes(writes: list[Write], saved: dict[str, Any], surroundings: Surroundings) -> None:
    """Refuses to rewind what other envs go on using, or used when the state was saved."""
    then, now = saved["envs"], sorted(surroundings.envs) if writes else []
    for name, is_changed_by_env, _ in writes:
        is_alone = len(now) == 1 and (len(then) == 1 or not is_changed_by_env)
        if is_alone or (surroundings.is_whole and (then == now or not is_changed_by_env)):
            continue
        raise SnapshotError(
            f"The state includes {name}, which the envs of a process share, and which has changed. "
            f"It can be restored only with the whole batch, on the same workers. {_ISOLATE}"
        )


def is_trained(surroundings: Surroundings, value: Any) -> bool:
    """Whether it is a tensor that an optimizer in the script's process updates."""
    if not (surroundings.uses_script_streams and is_tensor(value) and value.requires_grad):
        return False
    if "trained" not in surroundings.notes:  # A tensor does not know its optimizer.
        kind = sys.modules["torch"].optim.Optimizer
        optimizers = (each for each in gc.get_objects() if issubclass(type(each), kind))
        groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
        surroundings.notes["trained"] = {id(each) for group in groups for each in group["params"]}
    return id(value) in surroundings.notes["trained"]


def plan_streams(
    layers: list[Layer], saved: dict[str, Any], surroundings: Surroundings
) -> list[Callable[[], None]]:
    """What restores the env's state of the global generators."""
    if saved["draws from the script"]:
        if not (surroundings.uses_script_streams and surroundings.script_streams_are_saved):
            raise SnapshotError(
                "The env was saved with workers=0, and drew from the script's global generators. "
                "It goes on exactly only with workers=0."
            )
    elif saved["streams"] is not None:
        if surroundings.streams is not None:
            return [functools.partial(surroundings.streams.set_state, saved["streams"])]
        if surroundings.uses_script_streams:
            held = [value for layer in layers for value in layer.attributes.values()]
            if draw := _draw_from_script(layers, held):
                raise SnapshotError(
                    f"The env uses {draw}, and was saved in a worker, where it had global "
                    "generators of its own. Restore it into a batch with workers."
                )
    return []


def _draw_from_script(
    layers: list[Layer], held: Collection[Any], whole: Survey | None = None
) -> str | None:
    """How the env uses a global generator outside any layer that gives it private ones."""
    exposed = []
    for layer in layers:
        if layer.gives_private_streams:
            break
        exposed.append(layer.target)
    if len(exposed) < len(layers) or any(type(value) is GlobalStreams for value in held):
        held = ()  # Such as opponents, which play on private streams.
    elif whole is not None and not any(layer.has_own_functions for layer in layers):
        return whole.draw
    return Survey(exposed, held).draw


def _script_streams_error(layers: list[Layer], draw: str) -> SnapshotError:
    if is_vector_wrapper(layers[0].target):
        return SnapshotError(
            f"Cannot capture the vector wrappers: they use {draw}, whose generator the script "
            "shares, so a restore could not rewind it. Give the wrapper a generator of its own."
        )
    return SnapshotError(
        f"Cannot capture the env: it uses {draw}, whose generator it shares with the script under "
        "workers=0, so a restore could not rewind it. Leave workers unset, or return "
        "fastenv.adapt(env, own_global_rng=True) from the factory."
    )
