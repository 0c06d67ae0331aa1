"""``Pool``: envs that are handed out as each becomes ready."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode

from fastenv._api.base import Indices
from fastenv._api.gymnasium_base import (
    GymnasiumBase,
    Infos,
    Seed,
    checked_autoreset_mode,
    seeds_by_env,
)
from fastenv._common.batch import Batch
from fastenv._common.env_ids import distinct_ids
from fastenv._common.options import SECONDS, Options, StartMethod, check_options, whole_number
from fastenv._common.pickling import copy_if_possible
from fastenv._core import Autoreset
from fastenv._engine.pool_engine import PoolEngine
from fastenv._engine.setup import ApiConfig

if TYPE_CHECKING:
    from typing_extensions import Unpack

_COUNT = whole_number(1)


class Pool(GymnasiumBase):
    """Envs that each go at their own pace. Every env's own trajectory is its lock-step one.

    Whatever is returned is yours to keep and change. A call that is refused, times out or is
    interrupted in its wait loses nothing. An env that raises is stopped until it is reset, and
    the others go on. Use a pool from one thread at a time.

    Args:
        env_fns: One factory per env. Each is called in the process that steps its env.
        autoreset_mode: An ``AutoresetMode`` or its value.
        start_method: How workers start: "fork", "forkserver" or "spawn". See docs/reference.md.
        options: See ``fastenv.Options``.
    """

    _engine: PoolEngine

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        start_method: StartMethod | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        checked = check_options(options, start_method)
        config = ApiConfig(Autoreset[self.autoreset_mode.name], "equal")
        self._engine = engine = PoolEngine(env_fns, checked, start_method, config)
        self.num_envs = engine.rows.count
        self.single_observation_space = engine.observation_space
        self.single_action_space = engine.action_space
        self.metadata = engine.descriptions[0].metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = engine.descriptions[0].render_mode

    def start(self, seed: Seed = None, options: Infos | None = None) -> None:
        """Resets all envs, without waiting. An int seed gives env *i* ``seed + i``."""
        self.reset(range(self.num_envs), seed, options)

    def reset(self, env_ids: Indices, seed: Seed = None, options: Infos | None = None) -> None:
        """As ``start``, for some envs. Their first observations come from ``recv``.

        A step that is running ends first. Any result of theirs that was not received is dropped.
        """
        seeds = seeds_by_env(seed, self._distinct(env_ids), self._engine.rows)
        options = copy_if_possible(options)  # The reset may begin long after this call.
        keywords = {env_id: {"seed": own, "options": options} for env_id, own in seeds.items()}
        with self._engine.exclusive("reset"):
            self._engine.reset(keywords)

    def send(self, actions: Any, env_ids: Indices) -> None:
        """Starts a step of envs that ``recv`` has returned, without waiting.

        Args:
            actions: A batch with one action for each id. They are copied, and not cast.
            env_ids: Distinct ids, such as ``batch.env_ids``.

        Raises:
            ValueError: An id is busy, repeated or unknown, or the actions do not fit. Nothing is
                sent.
            ResetNeeded: An env has not been started, has raised, or has finished with autoreset
                disabled.
        """
        engine = self._engine
        with engine.exclusive("send"):
            if not engine.try_send(actions, env_ids):
                engine.send(actions, self._distinct(env_ids))

    def recv(self, n: int | None = None, timeout: float | None = None) -> Batch:
        """The first ``n`` envs to be ready, in order. None gives all that are, at least one.

        Hooks, restarts and recycling run in here. Ctrl-C loses no row.

        Raises:
            TimeoutError: ``timeout`` seconds have passed. Nothing is lost.
            ValueError: Fewer than ``n`` envs are running or ready.
            Exception: Whatever an env raised. That env needs ``reset``, and the others go on.
        """
        return self._engine.receive(checked_recv_count(n, timeout), timeout)

    def _distinct(self, env_ids: Indices) -> list[int]:
        """Unlike indices, ids do not count from the end: a negative one is likely a mistake."""
        chosen = distinct_ids(env_ids)
        if unknown := [each for each in chosen if not 0 <= each < self.num_envs]:
            raise ValueError(
                f"there is no env {unknown[0]}; the pool has envs 0 to {self.num_envs - 1}"
            )
        return chosen

    def close(self, timeout: float | None = None) -> None:
        """Closes each env once, and waits for as long as that takes.

        With ``timeout``, workers that are still running after that many seconds are killed.
        """
        self._engine.close(timeout)


def checked_recv_count(n: int | None, timeout: float | None) -> int | None:
    if timeout is not None:
        SECONDS.check("timeout", timeout)
    if n is None or (type(n) is int and n > 0):
        return n
    _COUNT.require("n", n)
    return int(n)
