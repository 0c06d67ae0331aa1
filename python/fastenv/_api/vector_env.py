"""``VectorEnv``: Gymnasium's API."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space
from numpy.typing import NDArray

from fastenv._api.base import LockStepBase
from fastenv._api.gymnasium_base import (
    GymnasiumBase,
    Infos,
    Seed,
    checked_autoreset_mode,
    seeds_by_env,
)
from fastenv._common.options import Options, StartMethod, check_options, whole_number
from fastenv._core import Autoreset
from fastenv._engine import blocks
from fastenv._engine.engine import BLOCKING, RESET, SPLIT, STEP
from fastenv._engine.episodes import add_episode_infos
from fastenv._engine.lock_step_engine import LockStepEngine
from fastenv._engine.setup import ApiConfig

if TYPE_CHECKING:
    from typing_extensions import Unpack

Step = tuple[Any, NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_], Infos]
ObservationMode = str | tuple[gym.Space[Any], gym.Space[Any]]


class VectorEnv(GymnasiumBase, LockStepBase, gym.vector.VectorEnv[Any, Any, Any]):
    """Stands in for ``SyncVectorEnv`` and ``AsyncVectorEnv``, and returns what the first does.

    Whatever is returned is yours: it is writable, and no later call changes it.
    After Ctrl-C or a timeout in a wait on workers, the wait can be resumed, or the batch reset or
    closed. After an env raises in a step or a reset, the batch must be reset. Use a batch from
    one thread at a time.

    Args:
        env_fns: One factory per env, or per batched env. Each is called in the process that
            steps its env.
        copy, shared_memory, daemon: Accepted, and without effect. Results are always your
            own, and envs may always start processes.
        context: How workers start: "fork", "forkserver" or "spawn". See docs/reference.md.
        worker: Refused unless None, as there is no pipe protocol to speak.
        observation_mode: "same", "different", or a pair of the batched and the single space.
        autoreset_mode: An ``AutoresetMode`` or its value.
        max_concurrency: How many workers may run at once.
        skip_finished: With autoreset disabled, ``step`` passes over finished envs instead of
            refusing. Their rows keep their last observation, with reward 0 and no flags.
        options: See ``fastenv.Options``.
    """

    _engine: LockStepEngine

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        copy: bool = True,
        shared_memory: bool = True,
        daemon: bool = True,
        context: StartMethod | None = None,
        start_method: StartMethod | None = None,
        worker: None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        skip_finished: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if worker is not None:
            raise ValueError(
                "worker= takes a function that speaks AsyncVectorEnv's pipe protocol, which "
                "fastenv does not use; put its logic in a wrapper (workers= sets their number)"
            )
        if context and start_method and context != start_method:
            raise ValueError("context= and start_method= are the same setting; give only one")
        whole_number(1).check("max_concurrency", max_concurrency)
        self.copy = copy
        self.observation_mode = observation_mode
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        if skip_finished and self.autoreset_mode is not AutoresetMode.DISABLED:
            raise ValueError('skip_finished=True needs autoreset_mode="Disabled"')
        given_spaces = _given_spaces(observation_mode)
        config = ApiConfig(
            Autoreset[self.autoreset_mode.name],
            observation_strictness="equal" if observation_mode == "same" else "shapes",
            skips_finished=skip_finished,
            max_busy=int(max_concurrency or 0),
            observation_space=given_spaces[1] if given_spaces else None,
        )
        method = start_method or context
        checked = check_options(options, method)
        self._engine = engine = LockStepEngine(env_fns, checked, method, config)
        with engine.closing_on_error():
            self._describe(given_spaces[0] if given_spaces else None)
        self._collect_reset: Callable[[], Any] = engine.driver.collect_gymnasium
        if engine.rows.has_blocks:
            self._collect_reset = partial(blocks.collect_gymnasium, engine.driver, engine.rows)
        records = engine.episodes.are_recorded
        self._collect = self._collect_with_episodes if records else self._collect_reset

    def _describe(self, batched_space: gym.Space[Any] | None) -> None:
        engine = self._engine
        self.env_fns = engine.env_fns
        self.num_envs = engine.rows.count
        self.metadata = engine.descriptions[0].metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = engine.descriptions[0].render_mode
        self.single_action_space = engine.action_space
        self.action_space = batch_space(engine.action_space, self.num_envs)
        self.single_observation_space = engine.observation_space
        if batched_space is not None:
            self.observation_space = batched_space
        elif self.observation_mode == "same":
            self.observation_space = batch_space(engine.observation_space, self.num_envs)
        else:
            own = [engine.descriptions[env_id].observation_space for env_id in engine.rows.env_ids]
            self.observation_space = batch_differing_spaces(own)

    # Steps

    def step(self, actions: Any) -> Step:
        """Steps every env, and waits for all of them.

        With next-step autoreset, an env that has finished ignores its action, and returns its
        reset's observation and info with reward 0. With same-step autoreset, it is reset at once:
        its last observation and info go under ``infos["final_obs"]`` and ``infos["final_info"]``.
        ``on_episode_end`` hooks run before this returns.

        Args:
            actions: One per row, in the form of ``action_space``. They are not cast or clipped.

        Returns:
            Observations, float64 rewards, terminated, truncated and infos. Each info key has an
            array with one entry per row, and a mask under ``"_" + key``.

        Raises:
            ValueError: The actions do not fit. No env has stepped.
            ResetNeeded: The batch has not been reset since it was made or since an env raised, or
                an env has finished with autoreset disabled.
            WorkerError, EnvTimeoutError: A worker died or hung, and the batch must be closed.
            Exception: Whatever an env raised. The others have stepped.

            With ``on_failure="restart"``, the last two kinds truncate the episodes instead.
        """
        engine = self._engine
        with engine.exclusive("step"):
            engine.start_step(actions, BLOCKING)
            return engine.finish(STEP, self._collect)  # type: ignore[no-any-return]

    def step_async(self, actions: Any) -> None:
        """Starts a ``step``. Other requests are refused until ``step_wait`` has finished it."""
        with self._engine.exclusive("step"):
            self._engine.start_step(actions, SPLIT)

    def step_wait(self, timeout: float | None = None) -> Step:
        """Returns the results of the step that ``step_async`` started, or Ctrl-C interrupted.

        Raises:
            multiprocessing.TimeoutError: ``timeout`` seconds have passed. Wait again, or reset.
            NoAsyncCallError: No step is pending.
        """
        with self._engine.exclusive("wait"):
            return self._engine.finish(STEP, self._collect, timeout)  # type: ignore[no-any-return]

    def _collect_with_episodes(self) -> Any:
        result = self._collect_reset()
        if ended := self._engine.episodes.take_recorded():
            add_episode_infos(result[-1], ended, self.num_envs, self._engine.config.autoreset)
        return result

    @property
    def finished(self) -> NDArray[np.bool_]:
        """The rows of the envs, or whole games, that have ended and not been reset since."""
        engine = self._engine
        finished = engine.reset_ledger.finished()
        return finished[engine.rows.env_ids] if engine.rows.has_games else finished

    @property
    def all_finished(self) -> bool:
        """Whether every env awaits a reset."""
        return bool(self.finished.all())

    # Resets

    def reset(self, *, seed: Seed = None, options: Infos | None = None) -> tuple[Any, Infos]:
        """Resets the envs, and returns the whole batch's observations and infos.

        An episode that this cuts short is not counted, and reaches no hook.

        Args:
            seed: An int gives env *i* ``seed + i``. A sequence gives one seed, or None, per env.
            options: Passed to each env. With a bool array under ``"reset_mask"``, only those envs
                are reset, and the others repeat their last observation.
        """
        with self._engine.exclusive("reset"):
            self._engine.start_reset(self._reset_keywords(seed, options), BLOCKING)
            return self._finish_reset(None)

    def reset_async(self, seed: Seed = None, options: Infos | None = None) -> None:
        """Starts a ``reset``, which ``reset_wait`` finishes."""
        with self._engine.exclusive("reset"):
            self._engine.start_reset(self._reset_keywords(seed, options), SPLIT)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        """As ``step_wait``, for a reset."""
        with self._engine.exclusive("wait"):
            return self._finish_reset(timeout)

    def _finish_reset(self, timeout: float | None) -> tuple[Any, Infos]:
        return self._engine.finish(RESET, self._collect_reset, timeout)  # type: ignore[no-any-return]

    def _reset_keywords(self, seed: Seed, options: Infos | None) -> dict[int, Infos]:
        rows, mask = self._engine.rows, None
        if isinstance(options, Mapping) and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        if rows.has_blocks:
            return blocks.reset_keywords(rows, seed, options, mask)
        seeds = seeds_by_env(seed, range(self.num_envs), rows)
        env_ids: Iterable[int] = seeds
        if mask is not None:
            env_ids = rows.whole_owners(np.flatnonzero(mask).tolist(), "reset_mask")
        return {env_id: {"seed": seeds[env_id], "options": options} for env_id in env_ids}

    # Split calls

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a ``call``, which ``call_wait`` finishes."""
        with self._engine.exclusive("split call"):
            call = self._engine.rows.by_env(self._call(None, name, args, kwargs))
            self._engine.start_call(call, SPLIT)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """As ``step_wait``, for a call."""
        with self._engine.exclusive("wait"):
            return tuple(self._engine.finish_call(timeout))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    def __del__(self) -> None:
        """The engine closes itself. Gymnasium 1.1 would also close a half-built or forked copy."""

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Closes each env once, and waits for as long as that takes.

        With ``timeout``, workers that are still running after that many seconds are killed.
        """
        self._engine.close(0.0 if terminate else timeout)


def _given_spaces(mode: ObservationMode) -> tuple[gym.Space[Any], gym.Space[Any]] | None:
    if isinstance(mode, str) and mode in ("same", "different"):
        return None
    is_pair = isinstance(mode, tuple) and len(mode) == 2
    if isinstance(mode, tuple) and is_pair and all(isinstance(each, gym.Space) for each in mode):
        return mode
    raise (TypeError if is_pair else ValueError)(
        f'observation_mode={mode!r} is not valid: give "same", "different", or a pair of the '
        "batched space and the single one"
    )


def _checked_mask(mask: Any, count: int) -> NDArray[np.bool_]:
    advice = f"give a NumPy array of {count} bools, at least one of them True"
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError(f'options["reset_mask"] is {mask!r:.80}; {advice}')
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f'options["reset_mask"] is {mask!r:.80}; {advice}')
    return np.array(mask)
