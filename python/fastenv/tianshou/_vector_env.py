"""A pool as a Tianshou ``BaseVectorEnv``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray
from tianshou.env import BaseVectorEnv

from fastenv._api.base import BatchBase, Indices
from fastenv._api.gymnasium_base import Seed
from fastenv._backends.base import Call
from fastenv._common.batch import Batch
from fastenv._common.env_ids import distinct_ids
from fastenv._common.errors import WaitTimeoutError, name_envs
from fastenv._common.options import SECONDS, Options, StartMethod, check_options, whole_number
from fastenv._common.seeds import check_seed, seeds_for
from fastenv._core import Autoreset
from fastenv._engine.pool_engine import PoolEngine
from fastenv._engine.record import Phase
from fastenv._engine.setup import ApiConfig, checked_factories
from fastenv._worker.runner import CHECKED_KEY
from fastenv.tianshou._results import Results

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CONFIG = ApiConfig(
    Autoreset.DISABLED,
    observation_strictness="shapes",
    takes_action_rows=True,
    gives_info_dicts=True,
)
_ONE_PLAYER = "train one player with fastenv.games.with_opponents"


class VectorEnv(BatchBase, BaseVectorEnv):  # type: ignore[misc]
    """Stands in for ``DummyVectorEnv`` and ``SubprocVectorEnv``, and returns what the first does.

    An env that has finished, or whose step or reset was cut short, must be reset before it steps.
    Use a batch from one thread at a time.

    Args:
        env_fns: One factory per env. Each is called in the process that steps its env.
        wait_num: For ``AsyncCollector``: ``step`` returns once this many envs are ready.
        timeout: Likewise: after this many seconds, it returns as soon as any is.
        start_method: How workers start: "fork", "forkserver" or "spawn".
        options: See ``fastenv.Options``.
    """

    _engine: PoolEngine

    # The base class's constructor would make an EnvWorker for each env.
    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        start_method: StartMethod | None = None,
        **options: Unpack[Options],
    ) -> None:
        factories = checked_factories(env_fns)
        whole_number(1).check("wait_num", wait_num)
        SECONDS.check("timeout", timeout)
        self.env_num = len(factories)
        self.wait_num = int(wait_num or self.env_num)
        if self.wait_num > self.env_num:
            raise ValueError(f"wait_num={wait_num} is not valid: give at most {self.env_num}")
        self.timeout = timeout
        self.is_async = self.wait_num < self.env_num or timeout is not None
        self.is_closed = False
        self.waiting_id: list[int] = []  # The envs whose steps have yet to be returned.
        self._needs_reset = set(range(self.env_num))
        checked = check_options(options, start_method)
        try:
            self._engine = engine = PoolEngine(factories, checked, start_method, _CONFIG)
        except ValueError as error:
            if "PettingZooEnv" not in str(error):  # It claims to be a game, and is not one.
                raise
            raise TypeError(
                "Tianshou's PettingZooEnv gives observations that do not fit its space, which "
                f"fastenv cannot batch; use SubprocVectorEnv, or {_ONE_PLAYER}"
            ) from error
        self._results = Results(engine.observation_space)
        has_keys = isinstance(engine.observation_space, spaces.Dict)
        self._check = {CHECKED_KEY: None} if has_keys else {}
        with engine.closing_on_error():
            _check_fits_tianshou(engine)
            # Collectors keep these to draw random actions from, and seed() must reach them.
            call = Call("get", self._chosen(None), ("action_space",), "construction")
            self._action_spaces = self._ask(call)

    @property
    def ready_id(self) -> list[int]:
        """The envs that are not in ``waiting_id``."""
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    # Steps

    def step(self, action: Any, id: Indices = None) -> tuple[NDArray[Any], ...]:
        """Steps the chosen envs, with one action for each. No env resets itself.

        With ``wait_num`` or ``timeout``, the results are those of whichever envs are ready, and
        ``action=None`` only waits for steps that are running.

        Returns:
            Observations, float64 rewards, terminated, truncated and infos, which have "env_id".
        """
        if action is None and not self.is_async:
            raise ValueError("action=None needs wait_num= or timeout=; give an action for each env")
        env_ids = [] if action is None else self._distinct(id)
        with self._engine.exclusive("step"):
            if env_ids:
                self._send(action, env_ids)
        batch = self._first_ready() if self.is_async else self._results_of(env_ids)
        infos: Any = batch.infos
        for env_id, info in zip(batch.env_ids.tolist(), infos, strict=True):
            info["env_id"] = env_id
        if recorded := self._engine.episodes.recorded:
            over = batch.terminated | batch.truncated
            for info in infos[over]:
                ended = recorded[info["env_id"]]
                info["episode"] = {"r": ended.reward, "l": ended.length, "t": ended.seconds}
        return batch.obs, batch.rewards, batch.terminated, batch.truncated, infos

    def _send(self, action: Any, env_ids: list[int]) -> None:
        self._engine.require_open()
        if busy := sorted(set(self.waiting_id).intersection(env_ids)):
            raise ValueError(
                f"the last step of {name_envs(busy)} has not been returned; "
                'step only the envs that came back, whose ids are in info["env_id"]'
            )
        finished = self._engine.ledger.finished().tolist()
        if stopped := [each for each in env_ids if finished[each] or each in self._needs_reset]:
            raise ResetNeeded(
                f"no episode is running in {name_envs(stopped)}; call reset({stopped}) first"
            )
        if not self._engine.try_send(action, np.array(env_ids)):
            self._engine.send(action, env_ids)
        if self.is_async:
            self.waiting_id = self.waiting_id + env_ids

    def _first_ready(self) -> Batch:
        self._engine.require_open()
        if not self.waiting_id:
            raise ValueError("step() would wait for ever, as no env is stepping; give it actions")
        waiting = set(self.waiting_id)
        missing = min(self.wait_num, len(waiting)) - len(waiting & set(self._results.env_ids))
        while missing > 0:
            self._receive(missing, self.timeout)
            missing = int(waiting.isdisjoint(self._results.env_ids))
        ready = [env_id for env_id in self._results.env_ids if env_id in waiting]
        self._stop_waiting_for(ready)
        return self._results.pop(ready)

    def _results_of(self, env_ids: list[int]) -> Batch:
        self._needs_reset.update(env_ids)  # It stays so if the wait is cut short.
        while missing := set(env_ids).difference(self._results.env_ids):
            self._receive(len(missing), None)
        self._needs_reset.difference_update(env_ids)
        return self._results.pop(env_ids)

    def _receive(self, count: int, timeout: float | None) -> None:
        """Keeps all the results that are ready once ``count`` are, or the time has passed."""
        engine = self._engine
        try:
            with contextlib.suppress(WaitTimeoutError):
                engine.wait(count, timeout)
            if engine.ready_rows() or not set(self.waiting_id) & set(self._results.env_ids):
                self._results.add(engine.receive(None, None))
        except Exception:
            records = engine.records
            failed = [each for each in self.waiting_id if records[each].phase is Phase.STOPPED]
            self._needs_reset.update(failed)
            self._stop_waiting_for(failed)
            raise

    def _stop_waiting_for(self, env_ids: Iterable[int]) -> None:
        over = set(env_ids)
        self.waiting_id = [env_id for env_id in self.waiting_id if env_id not in over]

    # Resets

    def reset(self, env_id: Indices = None, **kwargs: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Resets the chosen envs, and returns their observations and infos.

        As in Tianshou, each gets the same keywords, and so the same ``seed``: use ``seed()``.
        A step that is running ends first, and its result is dropped.
        """
        if "seed" in kwargs:
            kwargs["seed"] = check_seed(kwargs["seed"])
        batch = self._reset({each: dict(kwargs) for each in self._distinct(env_id)})
        infos: Any = batch.infos
        return batch.obs, infos

    def _reset(self, keywords: dict[int, dict[str, Any]]) -> Batch:
        with self._engine.exclusive("reset"):
            self._needs_reset.update(keywords)
            self._stop_waiting_for(keywords)
            self._results.drop(keywords)
            # Tianshou's own classes pass on keys that the space lacks, often an action mask.
            self._engine.reset({each: own | self._check for each, own in keywords.items()})
        return self._results_of(list(keywords))

    def seed(self, seed: Seed = None) -> list[Any]:
        """Seeds each action space, and each env: by its ``seed`` method, or else by a reset.

        An int gives env *i* ``seed + i``.
        """
        env_ids = self._chosen(None)
        seeds = seeds_for(seed, env_ids)
        answers = self._ask(Call("seed_by_method", env_ids, [(own,) for own in seeds], "seed"))
        results, resets = [], {}
        for env_id, (own, (has_method, result)) in enumerate(zip(seeds, answers, strict=True)):
            self._action_spaces[env_id].seed(own)
            results.append(result if has_method else [own])
            if not has_method:
                resets[env_id] = {"seed": own}
        if resets:
            self._reset(resets)
        return results

    # Calls

    def get_env_attr(self, key: str, id: Indices = None) -> list[Any]:
        """Reads the envs beneath their wrappers, but gives the spaces that the wrappers have."""
        env_ids = self._chosen(id)
        if key == "action_space":
            return [self._action_spaces[env_id] for env_id in env_ids]
        if key == "observation_space":
            return [self._engine.descriptions[env_id].observation_space for env_id in env_ids]
        return self._ask(Call("get_innermost", env_ids, (key,), "get_env_attr"))

    def set_env_attr(self, key: str, value: Any, id: Indices = None) -> None:
        """Sets the envs beneath their wrappers. An env that is rebuilt later gets the value too."""
        self._ask(Call("set_innermost", self._chosen(id), (key, value), "set_env_attr"))

    def render(self, **kwargs: Any) -> list[Any]:
        """What ``render()`` of each env returns."""
        return self._ask(Call("invoke", self._chosen(None), ("render", (), kwargs), "render"))

    def close(self, timeout: float | None = None) -> None:
        """Closes each env once, and waits for as long as that takes.

        With ``timeout``, workers that are still running after that many seconds are killed.
        """
        self._engine.close(timeout)
        self.is_closed = True

    def _distinct(self, indices: Indices) -> list[int]:
        if not (env_ids := distinct_ids(np.array(self._chosen(indices)))):
            raise ValueError("no env is chosen; give at least one id, or None for all")
        return env_ids


def _check_fits_tianshou(engine: PoolEngine) -> None:
    if engine.rows.has_games:
        raise TypeError(f"Tianshou needs one env from each factory, not a game; {_ONE_PLAYER}")
    if isinstance(engine.observation_space, spaces.Tuple):
        raise TypeError(
            "Tianshou takes no Tuple observations; use gymnasium.wrappers.FlattenObservation"
        )
