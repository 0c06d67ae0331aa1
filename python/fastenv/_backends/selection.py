"""Choosing a backend, and refusing whatever is asked that it cannot do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import Space

from fastenv._backends.base import Backend, Feature, Rules
from fastenv._backends.inline import InlineBackend
from fastenv._backends.native.backend import NativeBackend
from fastenv._backends.native.catalogue import NativeFactory, refusal
from fastenv._backends.placement import WORKERS_VARIABLE, chosen_workers, place_workers
from fastenv._common.limits import max_batch_bytes
from fastenv._common.options import Options
from fastenv._core import Driver, PoolDriver
from fastenv._worker.recipe import Recipe

# Any other option needs PYTHON_ENVS, so that a native kernel cannot silently ignore a new one.
_OPTIONS_FOR_ALL = (
    "on_episode_end",
    "record_episodes",
    "max_episode_steps",
    "reset_schedule",
    "fuse",
)
_VALUES_FOR_ALL = (("workers", 0), ("on_failure", "raise"))
_OPTIONS_FOR_WORKERS = (
    "worker_env",
    "spare_fns",
    "cluster",
    "env_timeout",
    "recycle_after_episodes",
    "recycle_above_bytes",
)

# A feature, and the option and value that need it. With no option, the value says what does.
_Need = tuple[Feature, str | None, Any]


def make_backend(
    env_fns: list[Callable[[], Any]],
    rules: Rules,
    options: Options,
    start_method: str | None,
    given_space: Space[Any] | None = None,
) -> Backend:
    """``given_space`` is the one in ``observation_mode``. No worker is started yet."""
    first, count, cluster = env_fns[0], len(env_fns), options.get("cluster")
    needs = list(_needs(rules, options, start_method, given_space))
    if isinstance(first, NativeFactory) and all(each is first for each in env_fns):
        for name, value in _unsupported(needs, NativeBackend.supports):
            raise ValueError(refusal(f"the option {name}={value!r:.80}" if name else value))
        return NativeBackend(first, count, rules)

    _refuse_conflicts(count, rules, options, start_method)
    recipe = Recipe(
        first,
        options.get("transform_obs"),
        options.get("transform_reward"),
        options.get("observation_space"),
        options.get("fuse"),
        is_hosted=rules.driver_class is Driver,
        max_row_bytes=max_batch_bytes() // count,
    )
    factories = [*env_fns, *(options.get("spare_fns") or ())]
    recipes = [recipe._replace(factory=each) for each in factories]
    if chosen_workers(options) == 0:
        for name, _ in _unsupported(needs, InlineBackend.supports):
            _refuse_without_workers(name, options)
        return InlineBackend(recipes, rules)

    from fastenv._backends.process.backend import ProcessBackend  # It is slow to import.

    supports = ProcessBackend.supports if cluster is None else cluster._supports  # noqa: SLF001
    if start_method == "fork" and Feature.FORK not in supports:
        raise ValueError(
            "cluster= starts the workers on other machines, where the main process cannot be "
            'forked; leave out start_method="fork"'
        )
    make = ProcessBackend if cluster is None else cluster._make_backend  # noqa: SLF001
    places = place_workers(count, options)
    backend: Backend = make(recipes, rules, places, start_method, options.get("env_timeout"))
    return backend


def _needs(
    rules: Rules, options: Options, start_method: str | None, given_space: Space[Any] | None
) -> Iterator[_Need]:
    if given_space is not None:
        yield Feature.PYTHON_ENVS, None, "the spaces given as observation_mode"
    if rules.driver_class is PoolDriver:
        yield Feature.POOL, None, "a Pool"
    for name, value in {**options, "start_method": start_method}.items():
        if not (value is None or name in _OPTIONS_FOR_ALL or (name, value) in _VALUES_FOR_ALL):
            is_for_workers = name in _OPTIONS_FOR_WORKERS
            yield Feature.WORKERS if is_for_workers else Feature.PYTHON_ENVS, name, value


def _unsupported(needs: list[_Need], supports: Feature) -> list[tuple[str | None, Any]]:
    return [(name, value) for feature, name, value in needs if feature not in supports]


def _refuse_conflicts(count: int, rules: Rules, options: Options, start_method: str | None) -> None:
    """Combinations that no backend can serve."""
    if (spare_fns := options.get("spare_fns")) is not None:
        if rules.driver_class is PoolDriver:
            raise ValueError(
                "spare_fns= hides resets in lock step, and a Pool never waits for a reset; "
                "add those factories to env_fns instead"
            )
        if len(spare_fns) != count:
            raise ValueError(
                f"spare_fns has {len(spare_fns)} factories for {count} envs; give one for each"
            )
    if "worker_env" in options and start_method == "fork":
        raise ValueError(
            "worker_env= must be set before any import, which a fork of the main process cannot "
            'do; leave out start_method="fork"'
        )


def _refuse_without_workers(name: str | None, options: Options) -> None:
    if options.get("workers") == 0:
        raise ValueError(
            f"{name}= acts on worker processes, and workers=0 has none; "
            "use workers=1 or more, or leave it out"
        )
    if name != "env_timeout":  # The variable only drops a deadline, as a debugger needs.
        raise ValueError(
            f"{name}= acts on worker processes, and {WORKERS_VARIABLE}=0 leaves none; "
            "leave that option out, or unset the variable"
        )
