"""A client's pool, waited on together with the orders that come for it."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from fastenv.batch import Batch
from fastenv.errors import WaitTimeoutError
from fastenv.pool import Pool
from fastenv.remote.dial_in.spaces import Leaves

# A message costs about as much for one row as for many, so rows wait for those that were ordered
# at about the same time. They wait longer where workers have other envs to step meanwhile.
_LINGER_SECONDS, _LINGER_SECONDS_WITH_SHARED_WORKERS = 0.001, 0.01
# While envs run, the network is looked at this often: a share of the time since anything happened.
_GLANCE_SHARE = 0.05
_SHORTEST_GLANCE, _LONGEST_GLANCE = 0.001, 0.1

Order = TypeVar("Order")


class LocalEnvs:
    def __init__(self, pool: Pool, seed: int) -> None:
        self.count = pool.num_envs
        if len(set(pool.game_ids.tolist())) < self.count:
            raise ValueError(
                "a server steps each row by itself, and these games have several learning seats; "
                "leave one seat to the learner, and give the others to opponents"
            )
        self.observations = Leaves(pool.single_observation_space, "observation")
        self.actions = Leaves(pool.single_action_space, "action")
        self._pool = pool
        self._seed: int | None = seed
        self._busy: set[int] = set()
        self._awaited: set[int] = set()  # Ordered since the last batch, and not yet late.
        self._awaited_until = 0.0
        shares_workers = self.count >= 2 * len(pool.worker_pids)
        self._linger = _LINGER_SECONDS_WITH_SHARED_WORKERS if shares_workers else _LINGER_SECONDS

    def begin(self, envs: list[int]) -> None:
        """For a new link. Once a seed has been played, it would only repeat an episode."""
        self.reset(envs, self._seed)

    def reset(self, envs: list[int], seed: Any = None, options: Any = None) -> None:
        self._pool.reset(envs, seed, options)
        self._note_ordered(envs)

    def step(self, envs: list[int], actions: Any) -> None:
        self._pool.send(actions, np.array(envs, np.int64))  # The form that it checks fastest.
        self._note_ordered(envs)
        self._seed = None

    def _note_ordered(self, envs: list[int]) -> None:
        if not self._awaited:
            self._awaited_until = time.monotonic() + self._linger
        self._awaited.update(envs)
        self._busy.update(envs)

    def events(self, inbox: queue.SimpleQueue[Order]) -> Iterator[Order | Batch]:
        """Each order and each batch of results, as it comes."""
        while True:
            if not self._busy or not inbox.empty():
                yield inbox.get()
            elif batch := self._wait(inbox):
                self._busy.difference_update(batch.env_ids.tolist())
                self._awaited.clear()
                yield batch

    def _wait(self, inbox: queue.SimpleQueue[Order]) -> Batch | None:
        """None if an order comes first."""
        began = time.monotonic()
        while inbox.empty():
            now = time.monotonic()
            glance = max(_GLANCE_SHARE * (now - began), _SHORTEST_GLANCE)
            if glance > _LONGEST_GLANCE or len(self._busy) == self.count:
                glance = _LONGEST_GLANCE
            if self._awaited:
                glance = min(glance, max(self._awaited_until - now, 0))
            with contextlib.suppress(WaitTimeoutError):
                return self._pool.recv(len(self._awaited) or None, glance)
            if time.monotonic() >= self._awaited_until:
                self._awaited.clear()
        return None
