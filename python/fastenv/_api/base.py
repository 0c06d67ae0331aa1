"""What all batch classes offer beyond stepping."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, overload

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from fastenv._backends.base import Call
from fastenv._common.env_ids import whole_numbers
from fastenv._engine import snapshots
from fastenv._engine.batch_engine import BatchEngine
from fastenv._engine.lock_step_engine import LockStepEngine
from fastenv._engine.polling import Poller, PoolPoller
from fastenv._snapshot.file import Snapshot

if TYPE_CHECKING:
    from typing_extensions import Self

    from fastenv._api.pool import Pool

Indices = SupportsIndex | Iterable[SupportsIndex] | None


class _Absent:
    """An attribute of the peers' classes that has no counterpart here."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        names = " or ".join(f".{name}" for name in dir(owner) if getattr(owner, name, None) is self)
        raise AttributeError(f"a fastenv batch has no {names}; {self._advice}")


class BatchBase:
    _engine: BatchEngine
    close: Callable[..., None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a batch cannot be pickled or copied; create another from the same factories, and "
            "carry its state over with snapshot() and restore(). To send an SB3 model, which holds "
            "its batch, to the envs, wrap it in fastenv.games.frozen"
        )

    @property
    def episode_returns(self) -> NDArray[np.float64]:
        """Each row's sum of its env's own rewards since its last reset. A copy."""
        return self._engine.ledger.returns()

    @property
    def episode_lengths(self) -> NDArray[np.int64]:
        """Each row's steps since its last reset. A copy."""
        return self._engine.ledger.lengths()

    @property
    def episode_counts(self) -> NDArray[np.int64]:
        """The episodes that each row has finished. One cut short by ``reset`` is not counted."""
        return self._engine.ledger.counts()

    @property
    def total_steps(self) -> int:
        """Steps taken, over all envs. A next-step autoreset is not a step."""
        return self._engine.ledger.total_steps

    @property
    def game_ids(self) -> NDArray[np.int64]:
        """The number of the game, or the env, that each row belongs to."""
        return np.array(self._engine.rows.env_ids)

    @property
    def agents(self) -> list[Any]:
        """Each row's agent in its parallel game. None for any other row."""
        return list(self._engine.rows.agents)

    @property
    def alive(self) -> NDArray[np.bool_]:
        """Which rows have an episode running, so that their next action counts."""
        return ~self._engine.ledger.finished()

    @property
    def variables(self) -> list[dict[str, Any]]:
        """A dict of your own for each env's running episode. It ends up in the ``Episode``."""
        return self._engine.episodes.variables

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers; empty with ``workers=0`` or once closed."""
        return self._engine.backend.worker_pids()

    @property
    def placement(self) -> list[dict[str, Any]]:
        """For each env, ``"worker"`` (a number, or None for this process) and the ``"reason"``."""
        return self._engine.backend.placement()

    @property
    def fusion(self) -> list[list[dict[str, Any]]]:
        """For each row, a dict for each layer of its env, outermost first. It asks the workers.

        The keys are ``"layer"`` (the class's name), ``"fused"`` (whether compiled code steps it
        now), ``"reason"`` (why all or part of it runs as Python, or None) and ``"calls"`` (the
        number of compiled calls so far, by method).
        """
        return self._ask(Call("fusion", self._chosen(None), (), "fusion"))

    def report(self) -> dict[str, Any]:
        """Where the time has gone since the first reset. It prints as a table.

        The keys are ``"steps"``; ``"seconds"``, by ``"steps"``, ``"resets"``, ``"waiting"``,
        ``"fastenv"`` and ``"user"``; each env's ``"placement"`` and ``"fusion"``; and ``"advice"``,
        the ``"change"`` that would help most with its ``"reason"``. It asks the workers, so call it
        between steps and before ``close``.
        """
        with self._engine.exclusive("call"):
            return self._engine.report()

    remotes = _Absent("use get_attr, set_attr, and env_method or call")
    processes = _Absent("worker_pids lists the workers")
    buf_obs = buf_rews = buf_dones = buf_infos = _Absent("keep what step() and reset() return")

    @property
    def envs(self) -> list[gym.Env[Any, Any]]:
        """The envs themselves. They exist in this process only with ``workers=0``."""
        if (envs := self._engine.backend.local_envs()) is None:
            raise AttributeError(
                "the envs live in worker processes, so the batch has no .envs; "
                "use get_attr and set_attr, or pass workers=0 (or set FASTENV_WORKERS=0)"
            )
        return [env for _, env in sorted(envs.items())]

    def _ask(self, call: Call) -> list[Any]:
        with self._engine.exclusive("call"):
            return self._engine.call(self._engine.rows.by_env(call))

    def _chosen(self, indices: Indices) -> Sequence[int]:
        """Rows in the order given. Negative ones count from the end."""
        count = self._engine.rows.count
        if indices is None:
            return range(count)
        chosen = whole_numbers(indices)
        for index in chosen:
            if not -count <= index < count:
                raise IndexError(f"there is no env {index}; the batch has envs 0 to {count - 1}")
        return [index % count for index in chosen]


class LockStepBase(BatchBase):
    """Between two of its calls every env is at rest, and so has a state to capture."""

    _engine: LockStepEngine

    def snapshot(self, indices: Indices = None) -> Snapshot:
        """The state of all envs, or of the chosen ones. Raises if any cannot be captured whole."""
        with self._engine.exclusive("snapshot"):
            return snapshots.take(self._engine, self._engine.rows.owners(self._chosen(indices)))

    def restore(self, snapshot: Snapshot | str | os.PathLike[str], indices: Indices = None) -> Any:
        """Puts envs back as they were, and returns the whole batch's observations.

        Args:
            snapshot: A snapshot, or the path of one. Like any pickle, it must be trusted.
            indices: The envs that receive the states, in order; by default those that they came
                from. A snapshot of one env can go into any number.

        A snapshot that does not fit raises ``SnapshotError`` and changes nothing.
        """
        if not isinstance(snapshot, Snapshot):
            snapshot = Snapshot.load(snapshot)
        env_ids = None if indices is None else self._engine.rows.owners(self._chosen(indices))
        with self._engine.exclusive("restore"):
            return snapshots.restore(self._engine, snapshot, env_ids)


def engine_of(batch: LockStepBase) -> LockStepEngine:
    """For this package. The others use ``poller_of``."""
    return batch._engine  # noqa: SLF001


@overload
def poller_of(batch: Pool) -> PoolPoller: ...
@overload
def poller_of(batch: LockStepBase) -> Poller: ...
def poller_of(batch: BatchBase) -> Poller:
    """The batch's engine, as far as fastenv's other packages may use it."""
    return batch._engine  # noqa: SLF001
