"""``make_vec``: a batch from an env's id."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec, VectorizeMode

from fastenv._api.planning import Wrap, plan_batch
from fastenv._api.vector_env import VectorEnv


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrap] | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Stands in for ``gymnasium.make_vec``.

    Args:
        id: An id, ``module:id``, or a spec, such as that of another batch.
        num_envs: How many envs.
        vectorization_mode: None for a worker per CPU, "sync" for no workers, "async" for a
            worker per env, "native" for the C++ kernel of a classic control env, or
            "vector_entry_point" for the id's own batched env. That runs in this process or, with
            ``workers`` in ``vector_kwargs``, is split into one for each worker.
        vector_kwargs: Keywords for ``fastenv.VectorEnv``, fastenv's options among them.
        wrappers: Applied to each env, in order.
        kwargs: Keywords for ``gymnasium.make``.
    """
    plan = plan_batch(id, num_envs, vectorization_mode, vector_kwargs, wrappers, kwargs)
    envs = VectorEnv(plan.env_fns, **plan.keywords)
    envs.spec = plan.spec
    return envs
