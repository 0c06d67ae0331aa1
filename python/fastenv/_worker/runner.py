"""A shard's envs, and all that the C++ loop leaves to Python."""

from __future__ import annotations

import contextlib
import os
import random
import warnings
from collections.abc import Callable, Coroutine, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

import fastenv._core as _core
from fastenv._adapters import conventions
from fastenv._adapters.adapt import as_gymnasium_env, innermost
from fastenv._adapters.asyncio import is_async, resolved
from fastenv._adapters.pettingzoo.game_env import GameEnv, agents_of
from fastenv._adapters.pettingzoo.parallel_adapter import ParallelAdapter
from fastenv._adapters.pettingzoo.protocol import has_several_rows, tell_index
from fastenv._common.errors import SnapshotError, summary_of
from fastenv._common.pickling import dumps_for_main
from fastenv._common.seeds import action_space_seed
from fastenv._common.signatures import layers_of, wrappers_of
from fastenv._fusion.plan import FusedEnv
from fastenv._spaces.layout import Layout, Leaf, require_no_extra_keys
from fastenv._worker import deadline, log_files, shared_spaces, time_limit
from fastenv._worker.block import Block, is_block
from fastenv._worker.env_streams import EnvStreams, entropy_from
from fastenv._worker.failure import Failure
from fastenv._worker.job import JOB, Job
from fastenv._worker.recipe import HOSTED, Description, Recipe, transformed_space
from fastenv._worker.setters import is_setter_name

# Among a reset's keywords, it says that the last `prepare` will serve, if it had the same seed.
PREPARED_KEY = "fastenv: prepared"
# Likewise, with the value None: the observation may have no key that its space lacks.
CHECKED_KEY = "fastenv: checked"


class EnvRunner:
    """A ``Call`` names a method here, which gets an env's id and the call's arguments."""

    def __init__(
        self,
        codec: _core.Codec,
        env_ids: range,
        *,
        in_worker: bool,
        slots_file: int = -1,
    ) -> None:
        self.envs: dict[int, gym.Env[Any, Any]] = {}
        self.streams: dict[int, EnvStreams] = {}  # In a worker, of the envs that may draw.
        self.pending_warnings: list[str] = []
        self.is_off_thread = False  # In the main process, but not on its thread.
        self._in_worker = in_worker
        self._slots_file = slots_file
        self._fused: dict[int, FusedEnv] = {}
        self._owners: dict[int, int] = {}  # From the identity of an innermost env to its id.
        self._restores: dict[int, Callable[[], None]] = {}
        self._prepared: dict[int, tuple[int | None, Any, Exception | None]] = {}  # Seed, outcome.
        self._first_resets: dict[int, dict[str, Any]] = {}  # Of restarted envs that await one.
        self._moved_logs: dict[int, dict[Path, Path]] = {}
        self._replacements: dict[int, log_files.Replacement] = {}  # Until their first reset.
        self._entropy: dict[int, random.Random] = {}  # For their factories.
        self._scans_files = True  # It is slow, so it stops once a factory leaves none open.
        self.factories: MutableMapping[int, Callable[[], Any]] = {}
        self._snapshot_notes: dict[Any, Any] = {}
        self.may_share_objects = not in_worker  # With other envs or the script, that may change.
        self._spaces: dict[bytes, gym.Space[Any]] = {}
        # Once set, the batch is going to be refused, so no more envs are built.
        self.oversize: Description | None = None
        self._first_rows: list[int] | None = None  # Only games and blocks have them.
        self._allows_lossy_casts = False
        self._leaves_warned_of: set[Leaf] = set()
        self.stepper = _core.Stepper(self, codec, env_ids.start, len(env_ids))

    # Building

    def build(self, env_id: int, recipe: Recipe) -> Description:
        if self.oversize is not None:
            return self.oversize
        self.remove(env_id)
        self.factories[env_id] = recipe.factory
        self._snapshot_notes.clear()
        files = log_files.open_for_writing() if self._scans_files else set()
        replacement, entropy = self._replacements.get(env_id), self._entropy.pop(env_id, None)
        with replacement.starting() if replacement else contextlib.nullcontext():
            with entropy_from(entropy) if entropy else contextlib.nullcontext():
                made = recipe.factory()
            env: Any = resolved(made)
        files = log_files.open_for_writing() - files if self._scans_files else set()
        self._scans_files = bool(files)
        if not (recipe.is_hosted or isinstance(env, Job)):
            env = self._checked_env(env_id, env, recipe.autoreset)
        if isinstance(made, Coroutine) or any(map(is_async, layers_of(env))):
            self.stepper.is_concurrent = True
        self.envs[env_id] = env
        if recipe.is_hosted:
            return HOSTED
        logs = (*log_files.find_logs(env), *files)
        if isinstance(env, Job):
            self.stepper.set_env(env_id, env, None, None)
            return JOB._replace(log_files=logs)
        tell_index(env, env_id)
        self._owners[id(innermost(env))] = env_id
        self._fused[env_id] = fused = FusedEnv(env, is_enabled=recipe.fuse is not False)
        self.stepper.set_env(env_id, fused.fastest, recipe.transform_obs, recipe.transform_reward)
        space = env.observation_space
        if recipe.observation_space is not None:
            space = recipe.observation_space
        elif recipe.transform_obs is not None:
            space = transformed_space(space, recipe.transform_obs)
        is_first = not self._spaces
        spaces = self._to_send(space), self._to_send(env.action_space)
        metadata, traits = dict(env.metadata or {}), env.traits if isinstance(env, Block) else None
        description = Description(
            *spaces,
            metadata,
            env.render_mode,
            _agents(env),
            logs,
            traits,
            self.stepper.is_concurrent,
        )
        if is_first and recipe.max_row_bytes and Layout(space).row_bytes > recipe.max_row_bytes:
            self.oversize = description
        return description

    def _to_send(self, space: gym.Space[Any]) -> Any:
        key = shared_spaces.key_of(space) if self._in_worker else b""
        self._spaces.setdefault(key, space)
        return key or space

    def space_of_key(self, _: int, key: bytes) -> gym.Space[Any]:
        return self._spaces[key]

    def own_spaces(self, env_id: int) -> list[Any]:
        """A hosted object's. A game's are methods, which would bring the whole game along."""
        found = (
            getattr(self.envs[env_id], f"{of}_space", None) for of in ("observation", "action")
        )
        return [None if callable(each) else each for each in found]

    def move_logs_aside(self, env_id: int, paths: tuple[str, ...], part: int, seed: int) -> None:
        """Precedes the build of an env that replaces one with these logs."""
        self.remove(env_id)
        self._replacements[env_id] = log_files.Replacement(part)
        self._entropy[env_id] = random.Random(f"{seed} {env_id} {part}")
        self._moved_logs[env_id] = log_files.move_aside(paths, part)

    def set_up_replacement(
        self,
        env_id: int,
        setters: list[tuple[str, tuple[Any, ...]]],
        first_reset: dict[str, Any] | None,
    ) -> None:
        """Follows that build. The env is reset with ``first_reset`` if a call needs that."""
        log_files.move_back_unreplaced(self._moved_logs.pop(env_id))
        log_files.rename_videos(self.envs[env_id], self._replacements[env_id].part)
        self._replacements[env_id].watch(self.envs[env_id])
        self._first_resets[env_id] = first_reset or {}
        for method, arguments in setters:
            getattr(self, method)(env_id, *arguments)
        if first_reset is None:
            self._first_resets.pop(env_id, None)

    def remove(self, env_id: int) -> None:
        self._prepared.pop(env_id, None)
        self._fused.pop(env_id, None)
        self._first_resets.pop(env_id, None)
        env = self.envs.pop(env_id, None)
        if env is None:
            return
        if isinstance(env, (gym.Env, Block)):
            self._owners.pop(id(innermost(env)), None)
        self.stepper.set_env(env_id, None, None, None)
        try:
            if close := getattr(env, "close", None):
                resolved(close())
        except Exception as error:
            self.pending_warnings.append(f"env {env_id} raised in close(): {summary_of(error)}")
        log_files.forget(env)

    def attach(
        self,
        _: int,
        leaves: list[Leaf],
        rows: int,
        allows_lossy_casts: bool,
        first_rows: list[int] | None,
        are_blocks: bool,
    ) -> None:
        if first_rows is not None and self._first_rows is None:
            self.stepper.assign_rows(first_rows, are_blocks)
            self._first_rows = first_rows
        self._allows_lossy_casts = allows_lossy_casts
        if self._slots_file >= 0:
            self.stepper.attach(_core.Observations(leaves, rows, self._slots_file))
            os.close(self._slots_file)
            self._slots_file = -1

    # Calls

    def get(self, env_id: int, name: str) -> Any:
        if env_id in self._first_resets:
            self.prepare(env_id, self._first_resets[env_id])
        return _attribute(self.envs[env_id], name)

    def has(self, env_id: int, name: str) -> bool:
        try:
            self.get(env_id, name)
        except AttributeError:
            return False
        return True

    def invoke(self, env_id: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_setter_name(name):
            method = _attribute(self.envs[env_id], name)
            return self._set(env_id, lambda: resolved(method(*args, **kwargs)))
        return resolved(self.get(env_id, name)(*args, **kwargs))

    def get_or_invoke(
        self, env_id: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if is_setter_name(name) and callable(_attribute(self.envs[env_id], name)):
            return self.invoke(env_id, name, args, kwargs)
        found = self.get(env_id, name)
        return resolved(found(*args, **kwargs)) if callable(found) else found

    def set_outer(self, env_id: int, name: str, value: Any) -> None:
        env = self.envs[env_id]
        is_ours = isinstance(env, (GameEnv, Block))  # Such a layer would hide the value.
        assign = env.set_wrapper_attr if is_ours else partial(setattr, env)
        self._set(env_id, partial(assign, name, value))

    def set_inner(self, env_id: int, name: str, value: Any) -> None:
        env = self.envs[env_id]
        assign = env.set_wrapper_attr if _has_wrapper_attrs(env) else partial(setattr, env)
        self._set(env_id, partial(assign, name, value))

    def get_innermost(self, env_id: int, name: str) -> Any:
        return getattr(innermost(self.envs[env_id]), name)

    def set_innermost(self, env_id: int, name: str, value: Any) -> None:
        self._set(env_id, partial(setattr, innermost(self.envs[env_id]), name, value))

    def seed_by_method(self, env_id: int, seed: int | None) -> tuple[bool, Any]:
        """Seeds the action space. Gives whether the env has a ``seed`` method, and its result."""
        env: Any = self.envs[env_id]
        env.action_space.seed(seed)
        try:
            return True, resolved(env.seed(seed))
        except (AttributeError, NotImplementedError):
            return False, None

    def _set(self, env_id: int, setter: Callable[[], Any]) -> Any:
        try:
            return setter()
        except Exception:
            if env_id not in self._first_resets:
                raise
            # It may have worked on the old env only because that one had been reset.
            self.reset_with(env_id, self._first_resets[env_id])
            return setter()
        finally:
            self._prepared.pop(env_id, None)  # That reset came before the change.

    def is_wrapped(self, env_id: int, wrapper_class: type) -> bool:
        return is_wrapped(self.envs[env_id], wrapper_class)

    def fusion(self, env_id: int) -> list[dict[str, Any]]:
        """A native env has no Python layers, and so no entries."""
        return self._fused[env_id].report() if env_id in self._fused else []

    def prepare(self, env_id: int, keywords: dict[str, Any]) -> None:
        """Resets an env ahead of time, and keeps the outcome for the reset that shows it."""
        seed = keywords.get("seed")
        try:
            result = deadline.as_reset(self.reset_with, env_id, keywords)
            self._prepared[env_id] = seed, result, None
        except Exception as error:
            self._prepared[env_id] = seed, None, error

    def capture(self, env_id: int, *scope: bool) -> tuple[bytes, list[list[Any]]]:
        """The env's state, and the leaves of each of its rows' last observation."""
        from fastenv._snapshot import state

        env = self.envs[env_id]
        seats = range(len(agents_of(env)))
        captured = state.capture(env, self._surroundings(env_id, *scope))
        return captured, [self.stepper.last_leaves(env_id, seat) for seat in seats]

    def prepare_restore(self, env_id: int, captured: bytes | None, *scope: bool) -> None:
        from fastenv._snapshot import state

        self._restores.pop(env_id, None)
        if not self._restores:
            self._snapshot_notes.clear()
        if captured is not None:
            surroundings = self._surroundings(env_id, *scope)
            self._restores[env_id] = state.prepare(self.envs[env_id], captured, surroundings)

    def _surroundings(self, env_id: int, *scope: bool) -> Any:
        """``scope`` gives the last fields, which only the main process knows."""
        from fastenv._snapshot.state import Surroundings

        own = self.factories[env_id], self.streams.get(env_id), not self._in_worker
        return Surroundings(self.envs, self._snapshot_notes, self.may_share_objects, *own, *scope)

    def commit_restore(self, env_id: int, first_reset: dict[str, Any] | None) -> None:
        if env_id not in self._restores:
            raise SnapshotError("the env was restarted while it was being restored; restore again")
        self._restores.pop(env_id)()
        self._prepared.pop(env_id, None)
        self._first_resets.pop(env_id, None)
        if first_reset is not None:
            self._first_resets[env_id] = first_reset

    # What the loop asks for

    def reset_with(self, env_id: int, keywords: dict[str, Any]) -> Any:
        keywords = dict(keywords)
        if CHECKED_KEY in keywords:
            del keywords[CHECKED_KEY]
            result = self.reset_with(env_id, keywords)
            observation, _ = self.read_reset_result(env_id, result)
            require_no_extra_keys(self.envs[env_id].observation_space, observation)
            return result
        prepared = self._prepared.pop(env_id, None)
        self._first_resets.pop(env_id, None)
        if keywords.pop(PREPARED_KEY, False) and prepared and prepared[0] == keywords["seed"]:
            _, result, error = prepared
            if error is not None:
                raise error
            return result
        if env_id in self.streams and keywords.get("seed") is not None:
            self.streams[env_id].seed_for_reset(keywords["seed"])
        env = self._fused.get(env_id, self.envs[env_id])
        if (replacement := self._replacements.pop(env_id, None)) is None:
            return resolved(env.reset(**keywords))
        if keywords.get("seed") is not None:
            _seed_action_spaces(self.envs[env_id], keywords["seed"])
        with replacement.starting():
            return resolved(env.reset(**keywords))

    def last_step(self, env_id: int, action: Any) -> Any:
        return time_limit.last_step(self.envs[env_id], action)

    def read_step_result(self, result: Any) -> conventions.StepResult:
        return conventions.read_step(resolved(result))

    def read_reset_result(self, env_id: int, result: Any) -> tuple[Any, dict[str, Any]]:
        return conventions.read_reset(resolved(result), self.envs[env_id].observation_space)

    def read_flag(self, name: str, flag: Any) -> bool:
        try:
            return conventions.read_flag(flag)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"step() gave {name}={flag!r:.80}; return one bool") from None

    def find_leaf(self, leaf: Leaf, observation: Any) -> Any:
        return leaf.find(observation)

    def fit_leaf(self, leaf: Leaf, value: Any) -> NDArray[Any]:
        array, lost_value = leaf.cast(value)
        if lost_value and leaf not in self._leaves_warned_of:
            problem = (
                f"{leaf.name} has values that its space's {leaf.dtype} cannot hold; "
                "round or clip them in the env, or give the space a wider dtype"
            )
            if not self._allows_lossy_casts:
                raise TypeError(problem)
            self._leaves_warned_of.add(leaf)
            self.pending_warnings.append(f"{problem}. Their fractions are dropped, as SB3 does")
        return array

    def reward_values(self, env_id: int, reward: Any) -> list[float]:
        if isinstance(reward, float):
            return [reward]
        array = np.asarray(reward)
        if array.dtype == object and hasattr(reward, "__float__") and array.ndim == 0:
            return [float(reward)]
        if array.dtype.kind not in "biuf":
            raise TypeError(f"the reward is {reward!r:.80}; return a number")
        if array.size != 1:
            space = self.get(env_id, "reward_space") if self.has(env_id, "reward_space") else None
            if array.ndim != 1 or array.size == 0 or getattr(space, "shape", None) != array.shape:
                raise ValueError(
                    f"the reward has shape {array.shape}; return one number or, for vector "
                    "rewards, give the env a reward_space of that shape"
                )
        values: list[float] = array.astype(np.float64).ravel().tolist()
        return values

    def blame_info_key(self, info: dict[str, Any]) -> None:
        for key, value in info.items():
            try:
                dumps_for_main(value)
            except Exception as error:
                raise TypeError(
                    f"info[{key!r}] cannot be pickled, so it cannot leave its worker "
                    f"({summary_of(error)}); leave it out of the info, or use workers=0"
                ) from error

    def reports(self, error: BaseException) -> bool:
        """Whether what is not an Exception goes into the reply, rather than ending the loop."""
        if self._in_worker:
            return not isinstance(error, (KeyboardInterrupt, SystemExit))
        return self.is_off_thread

    def describe_failure(self, error: Exception, env_id: int, activity: _core.Activity) -> Failure:
        failure = Failure.for_sending(env_id, error) if self._in_worker else Failure(env_id, error)
        failure.activity = activity
        return failure

    # The end

    def close(self) -> None:
        if not hasattr(self, "stepper"):
            return
        if self.envs:  # Or else the warnings are from closing them.
            self.pending_warnings.clear()
        for env_id in list(self.envs):
            self.remove(env_id)
        self.stepper.attach(None)
        # The loop holds this object where the garbage collector cannot see it.
        del self.stepper
        for text in self.pending_warnings:
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _checked_env(self, env_id: int, made: Any, autoreset: str) -> Any:
        env: Any
        if is_block(made):
            env = Block(made, autoreset)
        else:
            env = ParallelAdapter(made) if has_several_rows(made) else as_gymnasium_env(made)
        if isinstance(env, GameEnv) and not self._in_worker:
            env.separate_streams()
        firsts = self._first_rows
        if firsts and len(_agents(env)) != (count := firsts[env_id + 1] - firsts[env_id]):
            raise ValueError(
                f"the factory first returned an env with {count} rows, and now {env}, which has "
                "another number; have it return the same env each time"
            )
        if (owner := self._owners.get(id(innermost(env)))) is not None:
            raise ValueError(
                f"the factory returned the same object as env {owner}'s "
                "did; create a new env on each call, as in `lambda: gymnasium.make(...)`"
            )
        return env


def is_wrapped(env: gym.Env[Any, Any], wrapper_class: type) -> bool:
    return any(isinstance(wrapper, wrapper_class) for wrapper in wrappers_of(env))


def _agents(env: Any) -> tuple[Any, ...]:
    return (None,) * env.rows if isinstance(env, Block) else agents_of(env)


def _seed_action_spaces(env: Any, seed: int) -> None:
    """Those with no seed yet, or a replacement that samples one would never repeat."""
    for depth, layer in enumerate(layers_of(env)):
        space = getattr(layer, "action_space", None)
        if isinstance(space, gym.Space) and vars(space).get("_np_random") is None:
            space.seed(action_space_seed(seed, depth))


def _has_wrapper_attrs(env: Any) -> bool:
    """A hosted object may not."""
    return hasattr(type(env), "get_wrapper_attr")


def _attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if _has_wrapper_attrs(env) else getattr(env, name)
