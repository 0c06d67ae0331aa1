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
# with them. They can wait longer where that leaves no worker without an env to step.
_LINGER_SECONDS, _LINGER_SECONDS_WITH_SHARED_WORKERS = 0.001, 0.01
# While envs run, the network is looked at this often: a share of the time since anything happened.
_GLANCE_SHARE = 0.05
_SHORTEST_GLANCE, _LONGEST_GLANCE = 0.0005, 0.1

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
        self._just_ordered: set[int] = set()
        shares_workers = self.count >= 2 * len(pool.worker_pids)
        self._linger = _LINGER_SECONDS_WITH_SHARED_WORKERS if shares_workers else _LINGER_SECONDS

    def begin(self, envs: list[int]) -> None:
        """For a new link. Once a seed has been played, it would only repeat an episode."""
        self.reset(envs, self._seed)

    def reset(self, envs: list[int], seed: Any = None, options: Any = None) -> None:
        self._pool.reset(envs, seed, options)
        self._just_ordered.update(envs)

    def step(self, envs: list[int], actions: Any) -> None:
        self._pool.send(actions, np.array(envs, np.int64))  # The form that it checks fastest.
        self._just_ordered.update(envs)
        self._seed = None

    def events(self, inbox: queue.SimpleQueue[Order]) -> Iterator[Order | Batch]:
        """Each order and each batch of results, as it comes."""
        while True:
            self._busy |= self._just_ordered
            if not self._busy or not inbox.empty():
                yield inbox.get()
            elif batch := self._wait(inbox):
                self._busy.difference_update(batch.env_ids.tolist())
                yield batch

    def _wait(self, inbox: queue.SimpleQueue[Order]) -> Batch | None:
        began = time.monotonic()
        expected, self._just_ordered = len(self._just_ordered), set()
        if expected:
            with contextlib.suppress(WaitTimeoutError):
                return self._pool.recv(expected, self._linger)
        glance = 0.0
        while True:
            with contextlib.suppress(WaitTimeoutError):
                return self._pool.recv(None, glance)
            if not inbox.empty():
                return None
            glance = max(_GLANCE_SHARE * (time.monotonic() - began), _SHORTEST_GLANCE)
            if glance > _LONGEST_GLANCE or len(self._busy) == self.count:
                glance = _LONGEST_GLANCE
