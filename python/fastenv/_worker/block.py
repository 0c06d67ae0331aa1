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
        self.traits = traits = _traits(env, self.unwrapped, autoreset)
        self._layout = Layout(self.observation_space)
        self._resets_by_mask = autoreset == "SAME_STEP" != traits.autoreset
        self._checks_left = _CHECKED_AUTORESETS if autoreset == "NEXT_STEP" else 0
        self._ended = np.zeros(self.rows, np.bool_)  # Kept only for those checks.
        has_own_autoreset = self._resets_by_mask and traits.autoreset == "NEXT_STEP"
        self._mask_checks_left = _CHECKED_AUTORESETS if has_own_autoreset else 0
        # The env's flag arrays that the last masked reset left set: perhaps a pending autoreset.
        self._uncleared_flags: dict[str, NDArray[np.bool_]] = {}
        self._last: Any = None  # Its own latest observations.
        self._old: Any = None  # Those of the block that it replaces.
        self._shows_old = np.zeros(self.rows, np.bool_)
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
        return self._reset_ended(actions, result) if self._resets_by_mask else result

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

    def _reset_ended(self, actions: Any, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """Turns a step into one with same-step autoreset."""
        observations, rewards, terminated, truncated, infos = result
        if self._uncleared_flags:
            self._check_uncleared_flags(rewards)
        if not (ended := terminated | truncated).any():
            everyone = Part(infos, self.rows, slice(None), slice(None))
            return *result[:4], join_infos([everyone], self.rows)
        rows, others = np.flatnonzero(ended), np.flatnonzero(~ended)
        # Both are copies, as the reset may write into the env's arrays.
        last, own = copy.deepcopy((self._leaves(observations), infos))
        flags = self._flags_within(ended) if self._mask_checks_left else {}
        observations, fresh = self._reset_rows(ended, last, None, None, actions)
        if self._mask_checks_left:
            self._mask_checks_left -= 1
            none_cleared = self._flags_within(ended).keys() >= flags.keys()
            self._uncleared_flags = flags if none_cleared else {}
        parts = Part(own, self.rows, others, others), Part(fresh, self.rows, rows, rows)
        infos = join_infos(parts, self.rows)
        finals = [self._layout.row(last, row) for row in rows.tolist()]
        last_infos = join_infos([Part(own, self.rows, rows, rows)], self.rows)
        add_final(infos, rows, finals, last_infos, self.rows)
        return observations, rewards, terminated, truncated, infos

    def _flags_within(self, rows: NDArray[np.bool_]) -> dict[str, NDArray[np.bool_]]:
        """The env's arrays of a flag per row that are set for some of these rows, and no other."""
        return {
            name: value == 1
            for name, value in getattr(self.unwrapped, "__dict__", {}).items()
            if type(value) is np.ndarray and value.shape == rows.shape and value.dtype.kind in "biu"
            if value.max() == 1 and not value[~rows].any()
        }

    def _check_uncleared_flags(self, rewards: Any) -> None:
        """A flag that the reset left, and that a step without reward clears, is an autoreset."""
        uncleared, self._uncleared_flags = self._uncleared_flags, {}
        for name, rows in uncleared.items():
            if not (rewards[rows].any() or np.asarray(getattr(self.unwrapped, name))[rows].any()):
                raise ValueError(
                    f"{self.traits.name}.reset() leaves self.{name} set for the rows in "
                    'options["reset_mask"], so its next step seems to reset them again; have it '
                    f"do self.{name}[mask] = False"
                )

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        mask: NDArray[np.bool_] | None = None,
        others: Any = None,
    ) -> tuple[NDArray[np.bool_], Any, dict[str, Any]]:
        """Returns which rows have been reset, the observations and the infos.

        A block that replaces another must be reset whole, whatever the ``mask``. ``others`` then
        has the old one's observations, which the other rows show until they are reset too.
        """
        self._uncleared_flags = {}
        if mask is None or others is not None:
            result = self.env.reset(seed=seed, options=options)
            observations, infos = self._unpacked("reset", result, 2)
            self._last, self._old = observations, copy.deepcopy(others)
            self._shows_old[:] = others is not None
        else:
            before = copy.deepcopy(self._leaves(self._last))
            observations, infos = self._reset_rows(mask, before, seed, options)
        mask = np.ones(self.rows, np.bool_) if mask is None else mask
        self._ended &= ~mask
        self._shows_old &= ~mask
        if self._shows_old.any():
            old = [leaf[self._shows_old] for leaf in self._leaves(self._old)]
            leaves = _overlaid(self._leaves(observations), self._shows_old, old)
            observations, rows = self._layout.observation(leaves), np.flatnonzero(mask)
            infos = join_infos([Part(infos, self.rows, rows, rows)], self.rows)
        return mask, observations, infos

    def _reset_rows(
        self, mask: Any, before: list[Any], seed: int | None, options: Any, actions: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """``actions`` are those of the step that has just ended these rows, if one has."""
        rows, is_envpool = np.flatnonzero(mask), _is_envpool(self.unwrapped)
        if is_envpool and actions is not None:
            # Its own autoreset. After a lost life, reset() would start a new Atari game.
            layout = Layout(self.action_space)
            own = layout.observation([leaf.find(actions)[rows] for leaf in layout.leaves])
            result = self.env.step(own, rows)[::4]
        else:
            options = {**(options or {}), "reset_mask": mask.copy()}
            result = self.env.reset(seed=seed, options=options)
        observations, infos = self._unpacked("reset", result, 2)
        after = self._leaves(observations)
        if is_envpool:  # It returns only those rows.
            observations = self._layout.observation(_overlaid(before, rows, after))
            infos = join_infos([Part(infos, len(rows), slice(None), rows)], self.rows)
        elif [each.shape for each in after] != [each.shape for each in before] or (
            self._bytes(after) != self._bytes(_overlaid(before, rows, [new[rows] for new in after]))
        ):
            raise ValueError(
                f'{self.traits.name} does not honour options["reset_mask"], which fastenv needs '
                "to reset some of its rows; have reset() leave the other rows as they are, and "
                "return the observations of all"
            )
        self._last = observations
        return observations, infos

    def _leaves(self, observations: Any) -> list[Any]:
        return [np.asarray(leaf.find(observations)) for leaf in self._layout.leaves]

    def _bytes(self, leaves: list[Any]) -> list[bytes]:
        pairs = zip(leaves, self._layout.leaves, strict=True)
        return [np.asarray(values, leaf.dtype).tobytes() for values, leaf in pairs]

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


def _overlaid(leaves: list[Any], rows: Any, values: list[Any]) -> list[Any]:
    copies = [leaf.copy() for leaf in leaves]
    for leaf, own in zip(copies, values, strict=True):
        leaf[rows] = own
    return copies


def _is_envpool(inner: Any) -> bool:
    return any(each.__module__.startswith("envpool.") for each in type(inner).__mro__)


def _traits(env: Any, inner: Any, autoreset: str) -> BlockTraits:
    name, mode, rows = type(inner).__name__, _declared_mode(env, inner), env.num_envs
    if not _is_envpool(inner):
        is_partial = type(inner).__module__.startswith("ale_py.") and inner.batch_size != rows
        return BlockTraits(name, mode, _mask_breaker(env, mode), is_partial, ())
    config, breaker = inner.config, None
    if env is not inner:
        breaker = f"{type(env).__name__} around EnvPool"
    elif config.get("episodic_life") and autoreset == "DISABLED":
        breaker = "EnvPool with episodic_life=True"
    is_partial = config["batch_size"] not in (0, rows) or config["max_num_players"] > 1
    seeds = config.get("env_seed") or range(config["seed"], config["seed"] + rows)
    return BlockTraits(name, mode, breaker, is_partial, seeds)


def _declared_mode(env: Any, inner: Any) -> str | None:
    """ALE writes its mode into the metadata that all VectorEnvs inherit, and Gymnasium 1.1 into
    that of the env's class. So an env's attribute counts first, and the inherited dict never."""
    metadata = getattr(env, "metadata", None) or {}
    mode: Any = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
    if mode is None or metadata is getattr(inner, "metadata", None):
        mode = getattr(inner, "autoreset_mode", mode)
    return next((each.name for each in AutoresetMode if mode in (each, each.value)), None)


def _mask_breaker(env: Any, mode: str | None) -> str | None:
    """Observations need not show that a layer has reset all rows, so its code must read the mask.

    Gymnasium's wrappers that do so still clear the statistics of all rows.
    """
    is_read = mode == "DISABLED"  # That mode promises it.
    while isinstance(env, VectorWrapper):
        if (reset := type(env).reset) not in _PLAIN_RESETS:
            if reset.__module__.startswith("gymnasium.") or not _reads_masks(env):
                return type(env).__name__
            is_read = True
        env = env.env
    return None if is_read or _reads_masks(env) else type(env).__name__


def _reads_masks(layer: Any) -> bool:
    methods = (member for each in type(layer).__mro__ for member in vars(each).values())
    functions = map(inspect.unwrap, filter(inspect.isfunction, methods))
    return any(
        "reset_mask" in each.__code__.co_consts for each in filter(inspect.isfunction, functions)
    )
