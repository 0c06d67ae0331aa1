"""A user's batched env as a block: one env that owns many rows, and steps them all at once."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper, VectorWrapper
from numpy.typing import NDArray

from fastenv._common.signatures import has_env_methods, layers_of
from fastenv._spaces.infos import Part, add_final, join_infos
from fastenv._spaces.layout import Layout

# So many of a block's first autoresets are compared with the mode that it declares.
_CHECKED_AUTORESETS = 32
_KEPT_BYTES = 8 * 2**20
_GYMNASIUMS = ("gymnasium.envs.", "gymnasium.wrappers.")
_PLAIN_RESETS = (VectorWrapper.reset, VectorObservationWrapper.reset)


class BlockTraits(NamedTuple):
    """What ``selection.py`` judges a block by."""

    name: str
    autoreset: str | None  # An AutoresetMode's name, if it declares one.
    mask_breaker: str | None  # A layer that would mishandle a masked reset.
    is_partial: bool  # Whether a step returns other rows than one for each env.
    fixed_seeds: Sequence[int]  # Of its rows, if reset() cannot change them.


def is_block(env: Any) -> bool:
    if isinstance(env, (VectorEnv, gym.Env, type)):
        return isinstance(env, VectorEnv)
    names = "num_envs", "single_observation_space", "single_action_space"
    # Without getattr, which a proxy would send to its server.
    found = [inspect.getattr_static(env, name, None) for name in names]
    return all(each is not None for each in found) and has_env_methods(env)


class Block:
    """What the stepping loop and calls see of it. ``autoreset`` names the batch's mode."""

    def __init__(self, env: Any, autoreset: str) -> None:
        self.env, self.rows = env, int(env.num_envs)
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.metadata = getattr(env, "metadata", None) or {}
        self.render_mode = getattr(env, "render_mode", None)
        self.unwrapped = getattr(env, "unwrapped", env)
        self.traits = traits = _traits(env, self.unwrapped)
        self._layout = Layout(self.observation_space)
        self._resets_by_mask = autoreset == "SAME_STEP" != traits.autoreset
        self._checks_left = _CHECKED_AUTORESETS if autoreset == "NEXT_STEP" else 0
        self._ended = np.zeros(self.rows, np.bool_)  # Kept only for those checks.
        self._last: Any = None  # Its own latest observations.
        # Once glibc has freed this much at once, it keeps a step's temporary arrays for the next
        # step, and no longer has the kernel map their pages again each time.
        np.empty(_KEPT_BYTES, np.uint8)

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        if self._checks_left or self._resets_by_mask or type(result) is not tuple:
            result = self.read_step(result)
        self._last = result[0]
        if self._checks_left:
            self._check_next_step(*result[1:])
        return self._reset_ended(*result) if self._resets_by_mask else result

    def read_step(self, result: Any) -> tuple[Any, ...]:
        """In the form that the stepping loop takes."""
        observations, rewards, terminated, truncated, infos = self._unpacked("step", result, 5)
        return (
            observations,
            self._column("rewards", rewards),
            self._column("terminated", terminated).astype(np.bool_, copy=False),
            self._column("truncated", truncated).astype(np.bool_, copy=False),
            infos,
        )

    def _unpacked(self, method: str, result: Any, size: int) -> tuple[Any, ...]:
        is_sized = isinstance(result, (tuple, list)) and len(result) == size
        if not (is_sized and isinstance(result[-1], Mapping)):
            raise TypeError(
                f"{self.traits.name}.{method}() returned {result!r:.80}; as a batched env it must "
                f"return {size} values, of which the last is one dict of infos for all rows"
            )
        return *result[:-1], dict(result[-1])

    def _column(self, name: str, value: Any) -> NDArray[Any]:
        column = np.asarray(value)
        if column.dtype.kind not in "biuf" or column.shape not in ((self.rows,), (self.rows, 1)):
            raise ValueError(
                f"{self.traits.name}.step() gave {name} of dtype {column.dtype} and shape "
                f"{column.shape}; return one number for each of its {self.rows} rows"
            )
        return np.array(column.ravel(), column.dtype.char if column.itemsize <= 8 else "d")

    def _check_next_step(self, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> None:
        """A wrapper may give the reset a reward."""
        is_paid = self.env is self.unwrapped and rewards[self._ended].any()
        if is_paid or "final_obs" in infos:
            found = "a reward in the step after an episode's last" if is_paid else "a final_obs"
            raise ValueError(
                f"{self.traits.name} declares next-step autoreset, but gave {found}; have that "
                'step only reset the row, with reward 0, or correct metadata["autoreset_mode"]'
            )
        self._checks_left -= bool(self._ended.any())
        self._ended = terminated | truncated

    def _reset_ended(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> tuple[Any, ...]:
        """Turns a step into one with same-step autoreset."""
        if (ended := terminated | truncated).any():
            rows, others = np.flatnonzero(ended), np.flatnonzero(~ended)
            # Both are copies, as the reset may write into the env's arrays.
            last, own = self._copied(observations), copy.deepcopy(infos)
            observations, fresh = self._reset_rows(ended, last, None, {})
            parts = Part(own, self.rows, others, others), Part(fresh, self.rows, rows, rows)
            infos = join_infos(parts, self.rows)
            finals = [self._layout.row(last, row) for row in rows.tolist()]
            last_infos = join_infos([Part(own, self.rows, rows, rows)], self.rows)
            add_final(infos, rows, finals, last_infos, self.rows)
        return observations, rewards, terminated, truncated, infos

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        mask: NDArray[np.bool_] | None = None,
        others: Any = None,
    ) -> tuple[NDArray[np.bool_], Any, dict[str, Any]]:
        """Returns which rows have been reset, the observations and the infos.

        ``others`` has the observations of the rows outside ``mask``, if this block is new and so
        must be reset whole.
        """
        if mask is not None and others is None:
            observations, infos = self._reset_rows(mask, self._copied(self._last), seed, options)
        else:
            result = self.env.reset(seed=seed, options=options)
            observations, infos = self._unpacked("reset", result, 2)
            self._last = observations
        if mask is None:
            mask = np.ones(self.rows, np.bool_)
        elif others is not None:
            rows, leaves = np.flatnonzero(mask), self._copied(others)
            for kept, new in zip(leaves, self._copied(observations), strict=True):
                kept[rows] = new[rows]
            observations = self._layout.observation(leaves)
            infos = join_infos([Part(infos, self.rows, rows, rows)], self.rows)
        self._ended &= ~mask
        return mask, observations, infos

    def _reset_rows(
        self, mask: NDArray[np.bool_], before: list[Any], seed: int | None, options: Any
    ) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options={**(options or {}), "reset_mask": mask.copy()})
        observations, infos = self._unpacked("reset", result, 2)
        after = [np.asarray(leaf.find(observations)) for leaf in self._layout.leaves]
        if _is_envpool(self.unwrapped):  # It returns only the rows that it has reset.
            rows, leaves = np.flatnonzero(mask), copy.deepcopy(before)
            for kept, new in zip(leaves, after, strict=True):
                kept[rows] = new
            observations = self._layout.observation(leaves)
            infos = join_infos([Part(infos, len(rows), slice(None), rows)], self.rows)
        elif not all(
            old.shape == new.shape and np.array_equal(old[~mask], new[~mask], equal_nan=True)
            for old, new in zip(before, after, strict=True)
        ):
            raise ValueError(
                f'{self.traits.name} does not honour options["reset_mask"], which fastenv needs '
                "to reset some of its rows; have reset() leave the other rows as they are, and "
                "return the observations of all"
            )
        self._last = observations
        return observations, infos

    def _copied(self, observations: Any) -> list[Any]:
        return [np.asarray(leaf.find(observations)).copy() for leaf in self._layout.leaves]

    def close(self) -> None:
        if close := getattr(self.env, "close", None):
            close()

    def get_wrapper_attr(self, name: str) -> Any:
        return self.render_mode if name == "render_mode" else getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        """Never makes a new attribute, which would not reach the envs in a ``SyncVectorEnv``."""
        setattr(self._holder(name), name, value)

    def _holder(self, name: str) -> Any:
        for layer in layers_of(self.env):
            if hasattr(layer, name):
                return layer
        raise AttributeError(
            f"{self.traits.name} has no attribute {name!r}. It is a batched env, so a call reaches "
            "the whole of it, and not its rows"
        )


def _is_envpool(inner: Any) -> bool:
    return any(each.__module__.startswith("envpool.") for each in type(inner).__mro__)


def _traits(env: Any, inner: Any) -> BlockTraits:
    metadata = getattr(env, "metadata", None) or {}
    # ALE writes its mode into the metadata that all VectorEnvs inherit, and Gymnasium 1.1 into
    # that of the env's class. So an env's attribute counts first, and the inherited dict never.
    mode: Any = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    if mode is None or metadata is getattr(inner, "metadata", None):
        mode = getattr(inner, "autoreset_mode", mode)
    names = {value: each.name for each in AutoresetMode for value in (each, each.value)}
    rows = env.num_envs
    seeds: Sequence[int] = ()
    is_partial = type(inner).__module__.startswith("ale_py.") and inner.batch_size != rows
    if _is_envpool(inner):
        config = inner.config
        is_partial = config["batch_size"] not in (0, rows) or config["max_num_players"] > 1
        seeds = config.get("env_seed") or range(config["seed"], config["seed"] + rows)
    return BlockTraits(type(inner).__name__, names.get(mode), _mask_breaker(env), is_partial, seeds)


def _mask_breaker(env: Any) -> str | None:
    """Gymnasium's batched envs reset every row. A wrapper may clear its state for every row, as
    Gymnasium's do, and no observation would show that."""
    layers = layers_of(env)
    if all(type(each).__module__.startswith(_GYMNASIUMS) for each in layers):
        return type(layers[-1]).__name__
    for layer in layers:
        if isinstance(layer, VectorWrapper) and (reset := type(layer).reset) not in _PLAIN_RESETS:
            names = getattr(getattr(reset, "__code__", None), "co_consts", ())
            if reset.__module__.startswith(_GYMNASIUMS) or "reset_mask" not in names:
                return type(layer).__name__
    return None
