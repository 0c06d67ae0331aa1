"""How to build one env, and what the main process learns about it."""

from __future__ import annotations

import copy
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from fastenv._common.errors import add_note
from fastenv._worker.block import BlockTraits

Transform = Callable[[Any], Any]

FORK_ADVICE = (
    "Create or set it inside the factory instead, or pass "
    'start_method="fork" (context="fork" to fastenv.VectorEnv) or workers=0, which pickle nothing'
)


class Recipe(NamedTuple):
    factory: Callable[[], Any]
    transform_obs: Transform | None
    transform_reward: Transform | None
    observation_space: Space[Any] | None
    fuse: bool | None = None
    is_hosted: bool = False  # Whether the factory's object is only called, and is no env.
    max_row_bytes: int | None = None  # With larger observations, the batch will be refused.
    autoreset: str = "NEXT_STEP"  # The batch's, for a block.


class Description(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    agents: tuple[Any, ...] = (None,)  # Whose each of its rows is.
    log_files: tuple[str, ...] = ()
    block: BlockTraits | None = None
    is_async: bool = False


HOSTED = Description(Space(), Space(), {}, None)


class BuildRequest(NamedTuple):
    number: int  # Of the recipe. Those of spares follow those of the envs.
    pickled_recipe: bytes | None  # None if the worker has inherited it.
    may_defer: bool = False
    rebuilds: int = 0
    script_seeds: tuple[int, ...] | None = None  # In place of those that the worker has.


class Outcome(NamedTuple):
    """With no description, the env was left for another worker."""

    description: Description | None
    doubt: str | None  # Why it needs a process of its own.


def transformed_space(space: Space[Any], transform: Transform) -> Space[Any]:
    """Works out a transform's space from a sample, so that the env itself is not touched."""
    try:
        sampled = copy.deepcopy(space)
        sampled.seed(0)
        with np.errstate(all="ignore"):
            return space_of(transform(sampled.sample()))
    except Exception as error:
        add_note(
            error,
            "This came from trying transform_obs on a sample of the env's observation_space, to "
            "work out the new space. Pass observation_space= to give it instead.",
        )
        raise


def space_of(value: Any) -> Space[Any]:
    """The widest space of values with this structure, shape and dtype."""
    if isinstance(value, Mapping):
        return spaces.Dict([(key, space_of(item)) for key, item in value.items()])
    if isinstance(value, tuple):
        return spaces.Tuple([space_of(item) for item in value])
    if isinstance(value, str):
        return spaces.Text(max(len(value), 1024), min_length=0, charset=string.printable)
    array = np.asarray(value)
    dtype: Any = array.dtype
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape, dtype)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape, dtype)
    if dtype.kind == "b":
        return spaces.Box(0, 1, array.shape, dtype)
    raise TypeError(f"no Gymnasium space fits {value!r:.80}")
