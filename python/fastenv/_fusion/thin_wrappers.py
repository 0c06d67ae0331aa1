"""The wrappers that ``gymnasium.make`` adds. Between steps of a simulator their Python is cold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from fastenv._fusion import compiled
from fastenv._fusion.code import NotFused, recognise
from fastenv._fusion.runs import Refusal, Run


class Kind(NamedTuple):
    flags: tuple[str, ...] = ()  # It only passes a step on while these attributes are True.
    is_time_limit: bool = False


# By the digest of `step`, for Gymnasium 1.1.0 to 1.4.0.
KINDS = {
    "69f2c3e1da48791f": Kind(is_time_limit=True),
    "57539d406552c1fc": Kind(("_has_reset",)),  # OrderEnforcing.
    "d4ea8b73c8bb3599": Kind(("checked_step",)),  # PassiveEnvChecker, to 1.3.0.
    "ea37f80f7caea15a": Kind(("checked_step", "checked_data_reuse")),
}
_CHECKING = "Gymnasium is checking the env's first calls"


def fuse(wrappers: list[Any]) -> Iterator[Run | Refusal]:
    """A run for each stretch of known wrappers."""
    stretch: list[Any] = []
    for layer in wrappers:
        if isinstance(layer, (TimeLimit, OrderEnforcing, PassiveEnvChecker)):
            try:
                recognise(layer, "step", KINDS, compiled.Guard())
            except NotFused as error:
                yield Refusal(layer, str(error))
            else:
                stretch.append(layer)
                continue
        if stretch:
            yield _run_of(stretch)
        stretch = []
    if stretch:
        yield _run_of(stretch)


def _run_of(layers: list[Any]) -> Run:
    guard = compiled.Guard()
    kinds = [(layer, recognise(layer, "step", KINDS, guard)) for layer in layers]
    conditions = [(layer, flag, _CHECKING) for layer, kind in kinds for flag in kind.flags]
    time_limits = [layer for layer, kind in reversed(kinds) if kind.is_time_limit]
    return Run(
        layers, "step", compiled.ThinWrappers(conditions, time_limits, layers[-1].env), guard
    )
