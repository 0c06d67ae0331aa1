"""From an env's id to what a batch's constructor takes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, VectorizeMode

from fastenv._backends.native.catalogue import native_factory
from fastenv._backends.placement import even_sizes, usable_cpus
from fastenv._common.limits import check_env_count
from fastenv._common.options import check_options, whole_number

Wrap = Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]


class BatchPlan(NamedTuple):
    """What a batch's constructor gets, and the spec that makes the same batch again."""

    env_fns: list[Callable[[], Any]]
    keywords: dict[str, Any]
    spec: EnvSpec


def plan_batch(
    id: str | EnvSpec,
    num_envs: int,
    vectorization_mode: VectorizeMode | str | None,
    vector_kwargs: dict[str, Any] | None,
    wrappers: Sequence[Wrap] | None,
    kwargs: dict[str, Any],
) -> BatchPlan:
    if not isinstance(id, (str, EnvSpec)):
        raise TypeError(f"the id {id!r} is not valid; give text or an EnvSpec")
    # The public gymnasium.spec() does not import "module:" or find the newest version.
    spec = copy.deepcopy(id if isinstance(id, EnvSpec) else registration._find_spec(id))
    kwargs, spec.kwargs = spec.kwargs | kwargs, {}
    num_envs = kwargs.pop("num_envs", num_envs)
    mode = kwargs.pop("vectorization_mode", vectorization_mode)
    vector_kwargs = kwargs.pop("vector_kwargs", vector_kwargs) or {}
    wrappers = kwargs.pop("wrappers", wrappers) or []
    whole_number(1).require("num_envs", num_envs)
    check_env_count(num_envs)
    mode = mode.value if isinstance(mode, VectorizeMode) else mode

    factory: Callable[[], gym.Env[Any, Any]] = partial(_make_env, spec, kwargs, wrappers)
    if mode == "native":
        factory = native_factory(factory, spec, kwargs, wrappers)
    env_fns: list[Callable[[], Any]] = [factory] * num_envs
    keywords = _with_workers(vector_kwargs, mode, num_envs)
    if mode == "vector_entry_point":
        workers = check_options({"workers": keywords["workers"]}, None)["workers"]
        blocks = usable_cpus() if workers == "auto" else workers or 1
        make = partial(gym.make_vec, spec, vectorization_mode=mode, wrappers=wrappers, **kwargs)
        env_fns = [partial(make, size) for size in even_sizes(num_envs, int(blocks))]

    batch_kwargs = {
        "num_envs": num_envs if num_envs != 1 else None,
        "vectorization_mode": mode,
        "vector_kwargs": vector_kwargs,
        "wrappers": wrappers,
    }
    batch_spec = copy.copy(spec)
    batch_spec.kwargs = kwargs | {name: value for name, value in batch_kwargs.items() if value}
    return BatchPlan(env_fns, keywords, batch_spec)


def _with_workers(vector_kwargs: dict[str, Any], mode: str | None, count: int) -> dict[str, Any]:
    if mode in (None, "native"):
        return vector_kwargs
    if mode == "vector_entry_point":  # The split may change its rows, so it is never implicit.
        return vector_kwargs | {"workers": vector_kwargs.get("workers") or 0}
    if mode not in ("sync", "async"):
        raise ValueError(
            f'vectorization_mode={mode!r} is not valid: give None, "sync", "async", '
            '"vector_entry_point" or "native"'
        )
    workers = 0 if mode == "sync" else count
    if vector_kwargs.get("workers", workers) not in (workers, None):
        raise ValueError(
            f"vectorization_mode={mode!r} means workers={workers}, but vector_kwargs has "
            f"workers={vector_kwargs['workers']!r}; give only one of the two"
        )
    return vector_kwargs | {"workers": workers}


def _make_env(spec: EnvSpec, kwargs: dict[str, Any], wrappers: Sequence[Wrap]) -> gym.Env[Any, Any]:
    env = gym.make(spec, **kwargs)
    for wrap in wrappers:
        env = wrap(env)
    return env
