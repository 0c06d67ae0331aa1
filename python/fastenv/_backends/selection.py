"""Choosing a backend, and refusing whatever is asked that it cannot do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from fastenv._backends.base import Backend, Feature, Rules
from fastenv._backends.inline import InlineBackend
from fastenv._backends.native.backend import NativeBackend
from fastenv._backends.native.catalogue import NativeFactory, refusal
from fastenv._backends.placement import WORKERS_VARIABLE, chosen_workers, place_workers
from fastenv._common.limits import max_batch_bytes
from fastenv._common.options import Options
from fastenv._core import Driver, PoolDriver
from fastenv._spaces.layout import is_array_space, walk
from fastenv._worker.block import BlockTraits
from fastenv._worker.recipe import Description, Recipe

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
# Blocks step and reset their own rows, so any other option is refused for them.
_OPTIONS_FOR_BLOCKS = (
    *("workers", "worker_env", "cluster", "fuse", "on_episode_end", "record_episodes"),
    *("env_timeout", "on_failure", "max_restarts", "restart_backoff"),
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
        autoreset=rules.autoreset.name,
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


def check_blocks(
    descriptions: Sequence[Description], rules: Rules, options: Options, *, skips_finished: bool
) -> None:
    """Refuses what batched envs cannot do. Only a built env shows that it is one."""
    blocks = [each.block for each in descriptions if each.block is not None]
    if not blocks:
        return
    if len(blocks) < len(descriptions):
        refuse_for_blocks("share a batch with single envs", "give each kind a batch of its own")
    if rules.driver_class is PoolDriver:
        refuse_for_blocks("be in a Pool", "use fastenv.VectorEnv")
    refused = [name for name in options if name not in _OPTIONS_FOR_BLOCKS]
    for name in refused + ["skip_finished"] * skips_finished:
        refuse_for_blocks(f"take the option {name}=", "do that in the env")
    for space in descriptions[0][:2]:
        for _, part in walk(space):
            if not is_array_space(part):
                refuse_for_blocks(
                    f"have the space {part}", "use arrays, or dicts or tuples of them"
                )
    seeded: dict[int, int] = {}  # From a row's seed to its block.
    for env_id, block in enumerate(blocks):
        _check_block(block, rules.autoreset.name, restarts=options.get("on_failure") == "restart")
        if shared := seeded.keys() & block.fixed_seeds:
            raise ValueError(
                f"envs {seeded[min(shared)]} and {env_id} both have a row with the seed "
                f"{min(shared)}, and would play the same episodes. EnvPool gives row i `seed + i` "
                "and ignores the seed of a reset; create each with seed=<its first row's number>"
            )
        seeded |= dict.fromkeys(block.fixed_seeds, env_id)


def _check_block(block: BlockTraits, autoreset: str, *, restarts: bool) -> None:
    if block.autoreset is None:
        raise ValueError(
            f"the batched env {block.name} does not say when it resets a row; set its "
            'metadata = {"autoreset_mode": ...} to a gymnasium.vector.AutoresetMode'
        )
    if block.is_partial:
        refuse_for_blocks(
            "return other rows than one for each of its envs",
            f"create {block.name} with one player, and without batch_size=",
        )
    if restarts and block.fixed_seeds:
        refuse_for_blocks(
            'take on_failure="restart" if its seeds are fixed',
            f"a new {block.name} would repeat the old one's episodes, so leave that option out",
        )
    if block.autoreset == autoreset:
        return
    own, asked = AutoresetMode[block.autoreset].value, AutoresetMode[autoreset].value
    change = f"change its autoreset mode from {own} to {asked}"
    keep = f'use fastenv.VectorEnv(..., autoreset_mode="{own}")'
    # A row that has not been reset in its last step can be reset by mask, but cannot skip a step.
    if own == "SameStep" or asked == "NextStep":
        refuse_for_blocks(change, f"give the env that mode, {keep}")
    if (layer := block.mask_breaker) is not None:
        fix = "have it do so and declare Disabled" if layer == block.name else "do without it"
        reason = f'{layer} does not handle options["reset_mask"]'
        refuse_for_blocks(f"{change}, as {reason}", f"{fix}, {keep}")


def refuse_for_blocks(what: str, advice: str) -> NoReturn:
    raise ValueError(f"a batched env cannot {what}; {advice}, or give one factory for each env")
