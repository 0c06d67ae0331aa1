"""A client's pool, waited on together with the commands that come for it."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import select
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from fastenv._api.base import poller_of
from fastenv._api.pool import Pool
from fastenv._backends.base import SLICE_SECONDS
from fastenv._common.batch import Batch
from fastenv._common.errors import WaitTimeoutError
from fastenv.remote._dial_in.spaces import Leaves

# A message costs about as much for one row as for many, so rows wait for those that were sent
# at about the same time. They wait longer where workers have other envs to step meanwhile.
_LINGER_SECONDS, _LINGER_SECONDS_WITH_SHARED_WORKERS = 0.001, 0.01
# The longest wait that a command cannot end, for when the pool has no descriptor to sleep on.
_POLL_SECONDS = 0.001

Command = TypeVar("Command")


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
        self._pool, self._poller = pool, poller_of(pool)
        self._seed: int | None = seed
        self._busy: set[int] = set()
        self._fresh: set[int] = set()  # Sent a command since the last batch.
        self._awaited: set[int] = set()  # Busy, and not late. To be late is to miss two batches.
        self._due_at = math.inf
        shares_workers = self.count >= 2 * len(pool.worker_pids)
        self._linger = _LINGER_SECONDS_WITH_SHARED_WORKERS if shares_workers else _LINGER_SECONDS
        self._is_asleep = False
        self._wake_reader, self._wake_writer = os.pipe()
        self._wake_lock = threading.Lock()

    def close(self) -> None:
        with self._wake_lock:
            self._is_asleep = False  # A late post must not write to a reused descriptor.
        os.close(self._wake_reader)
        os.close(self._wake_writer)

    def begin(self, envs: list[int]) -> None:
        """For a new link. Once a seed has been played, it would only repeat an episode."""
        self.reset(envs, self._seed)

    def reset(self, envs: list[int], seed: Any = None, options: Any = None) -> None:
        self._pool.reset(envs, seed, options)
        self._note_sent(envs)

    def step(self, envs: list[int], actions: Any) -> None:
        self._pool.send(actions, np.array(envs, np.int64))  # The form that it checks fastest.
        self._note_sent(envs)
        self._seed = None

    def _note_sent(self, envs: list[int]) -> None:
        self._due_at = min(self._due_at, time.monotonic() + self._linger)
        self._fresh.update(envs)
        self._awaited.update(envs)
        self._busy.update(envs)

    def post(self, inbox: queue.SimpleQueue[Command], command: Command) -> None:
        """From any thread."""
        inbox.put(command)
        with self._wake_lock:
            if self._is_asleep:
                self._is_asleep = False
                os.write(self._wake_writer, b"\0")

    def events(self, inbox: queue.SimpleQueue[Command]) -> Iterator[Command | Batch]:
        """Each command that is posted and each batch of results, as it comes."""
        while True:
            if not self._busy or not inbox.empty():
                yield inbox.get()
            elif batch := self._advance(inbox):
                self._busy.difference_update(batch.env_ids.tolist())
                self._awaited, self._fresh = self._fresh & self._busy, set()
                self._due_at = math.inf
                yield batch

    def _advance(self, inbox: queue.SimpleQueue[Command]) -> Batch | None:
        """Waits a little, and takes the rows if they are due."""
        missing = self._missing()
        seconds = min(max(self._due_at - time.monotonic(), 0), SLICE_SECONDS)
        # With every env busy no command can come but the last, so the pool does the waiting.
        if missing and len(self._busy) < self.count:
            seconds = self._sleep(inbox, seconds)
        with contextlib.suppress(WaitTimeoutError):
            self._poller.wait(self._poller.ready_rows() + missing, seconds)
        return None if self._missing() else self._poller.collect(None)

    def _missing(self) -> int:
        """How many more rows to wait for. A late row joins a batch, but stands in for no other."""
        ready, now = self._poller.ready_rows(), time.monotonic()
        if not ready:
            if now >= self._due_at:
                self._due_at = math.inf  # The first row starts the clock again.
            return 1 if self._due_at == math.inf else max(len(self._awaited), 1)
        self._due_at = min(self._due_at, now + self._linger)
        if now >= self._due_at or ready == len(self._busy):
            return 0
        return self._poller.count_not_ready(self._awaited)

    def _sleep(self, inbox: queue.SimpleQueue[Command], seconds: float) -> float:
        """Until a row or a command comes. Returns how long the pool may still wait."""
        descriptors = self._poller.descriptors()
        if not descriptors:
            return min(seconds, _POLL_SECONDS)
        poll = select.poll()
        for descriptor in (self._wake_reader, *descriptors):
            poll.register(descriptor, select.POLLIN)
        self._is_asleep = True
        if inbox.empty() and self._wake_reader in dict(poll.poll(1000 * seconds)):
            os.read(self._wake_reader, 4096)
        self._is_asleep = False
        return 0.0
