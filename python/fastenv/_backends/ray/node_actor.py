"""The actor. It runs no env, so it answers even while one is stuck, and outlives its crashes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
import os
import pickle
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import ray

import fastenv._core as _core
from fastenv._backends.placement import Place
from fastenv._backends.process.diagnosis import culprit_on
from fastenv._backends.process.launcher import Launcher
from fastenv._backends.process.supervisor_client import Ending, LocalWorker
from fastenv._backends.ray.channel_selector import ChannelSelector

WIRE_VERSION = 3

# A step's messages are marshalled, as Ray passes on bytes much faster than any other value.
Requests = list[tuple[int, bytes]]  # By pid.
Report = tuple[int, bytes, bool, int, int, int]  # pid, replies, is_alive, ticket, env_id, activity
Reports = list[Report]
Culprit = tuple[int, int]  # An env, and the value of its Activity.

# A pool's results that are this close together share a message.
_LINGER_SECONDS = 0.001


@functools.cache
def edition() -> str:
    """The same wherever the same fastenv is, however it was installed."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{WIRE_VERSION}-{digest.hexdigest()[:12]}"


class LaunchConfig(NamedTuple):
    """What an actor needs to start workers."""

    inheritance: bytes
    path: list[str]
    places: list[Place]
    start_method: str | None
    env_timeout: float | None
    maths_threads: int  # Of each worker.


class Block(NamedTuple):
    """As much of a ``Leaf`` as it takes to find its rows."""

    dtype: Any
    shape: tuple[int, ...] | None
    path: tuple[()] = ()


class FastenvNode:
    """Its calls run on several threads and in any order, but only one ``exchange`` at a time."""

    def __init__(self) -> None:
        self._slots_file = _core.anonymous_file()
        self._observations: _core.Observations | None = None
        self._selector: ChannelSelector[int] = ChannelSelector()
        self._hub = _core.FarHub()
        self._workers: dict[int, LocalWorker] = {}  # Also the dead, until they are asked about.
        self._delivered = 0
        self._early: dict[int, Requests] = {}
        self._missing: Reports = []
        self._delivering = threading.Lock()
        self._supervising = threading.Lock()

    def greet(self) -> list[str]:
        """Never to be changed, as it must reach a main process of any other edition."""
        return [edition(), socket.gethostname()]

    def launch(self, config: LaunchConfig) -> None:
        sys.path += [entry for entry in config.path if entry not in sys.path]
        inheritance, _, places, start_method, env_timeout, maths_threads = config
        _set_maths_threads(maths_threads)
        # A deadline runs from when the main process hears of a call, so it must hear soon.
        self._longest_wait = min(env_timeout / 4, 1.0) if env_timeout else 1.0
        with self._supervising:
            self._launcher = Launcher(
                self._slots_file, pickle.loads(inheritance), places, start_method, env_timeout
            )
            self._launcher.launch()

    def attach(self, blocks: list[Any], rows: int) -> None:
        self._observations = _core.Observations(blocks, rows, self._slots_file)

    def start_worker(self, place: Place) -> int:
        with self._supervising:
            worker = self._launcher.start_worker(place)
        self._workers[worker.pid] = worker
        self._hub.add(worker.pid, worker.channel)
        self._selector.add(worker.channel, worker.pid)
        return worker.pid

    def post(self, message: bytes) -> None:
        """Passes requests on, in the order of their numbers."""
        number, requests = marshal.loads(message)
        with self._delivering:
            self._early[number] = requests
            while (due := self._early.pop(self._delivered, None)) is not None:
                self._missing += self._hub.deliver(due)
                self._delivered += 1

    def exchange(self, message: bytes) -> bytes:
        """Posts, and waits for replies. Also gives how many posts leave nothing more to fetch."""
        self.post(message)
        hub = self._hub
        reports: Reports = []
        give_up_at = time.monotonic() + self._longest_wait
        while hub.is_owed() and (left := give_up_at - time.monotonic()) > 0:
            hub.mute()
            dead = [pid for pid, is_alive in self._selector.wait(left) if not is_alive]
            replies, is_urgent = hub.collect(self._observations)
            reports += replies
            for pid in dead:
                reports += hub.report_death(pid)
                self._unlink(pid)
            if is_urgent or dead:
                give_up_at = min(give_up_at, time.monotonic() + _LINGER_SECONDS)
        with self._delivering:
            owing = hub.report_owing()
            settled = 0 if owing else self._delivered
            reports += owing + self._missing
            self._missing = []
        return marshal.dumps((settled, reports))

    def _unlink(self, pid: int) -> None:
        self._hub.remove(pid)
        if worker := self._workers.get(pid):
            self._selector.remove(worker.channel)

    def find_stall(self, pid: int, ticket: int) -> Culprit | None:
        """None if the worker has got beyond this ticket, or has nothing to answer."""
        worker = self._workers.get(pid)
        if worker is None or not self._hub.owes(pid) or worker.channel.progress()[0] != ticket:
            return None
        return _culprit(worker)

    def end(self, pid: int, is_stuck: bool) -> tuple[Ending, Culprit | None]:
        self._unlink(pid)
        with self._supervising:
            if (worker := self._workers.pop(pid, None)) is None:
                return Ending(None, ""), None
            ending = worker.end(is_stuck=is_stuck)
        return ending, None if is_stuck else _culprit(worker)

    def retire(self, pid: int, grace: float) -> None:
        self._unlink(pid)
        with self._supervising:
            if worker := self._workers.pop(pid, None):
                worker.retire(grace)

    def resident_bytes(self, pid: int) -> int:
        return worker.resident_bytes() if (worker := self._workers.get(pid)) else 0

    def close(self, timeout: float | None) -> bool:
        for worker in list(self._workers.values()):
            worker.channel.hang_up()
        with self._supervising:
            return self._launcher.supervisor_client.close(timeout)


def _set_maths_threads(count: int) -> None:
    """Ray's default follows the actor's CPUs, which are not those of one worker."""
    name, chosen = "OMP_NUM_THREADS", ray.get_runtime_context().runtime_env.env_vars()
    if name not in chosen and name not in _nodes_environ():
        os.environ[name] = str(count)


def _nodes_environ() -> dict[str, str]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return dict(psutil.Process(os.getppid()).environ())
    return {}


def _culprit(worker: LocalWorker) -> Culprit:
    env_id, activity = culprit_on(worker.channel)
    return env_id, activity.value
