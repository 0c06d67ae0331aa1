"""A backend whose workers run beside Ray actors."""

from __future__ import annotations

import atexit
import contextlib
import pickle
import sys
import time
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError

import fastenv._core as _core
from fastenv._backends.base import Rules
from fastenv._backends.placement import Place
from fastenv._backends.ray.actors import Actor
from fastenv._backends.ray.groups import ActorConfig, Group, Grouper
from fastenv._backends.ray.node_actor import Block, LaunchConfig, edition
from fastenv._backends.ray.relay_thread import RelayThread, join_relay_threads
from fastenv._backends.ray.worker import RemoteWorker
from fastenv._backends.worker_backend import WorkerBackend, WorkerSlot
from fastenv._common.errors import WorkerError, add_note, closed_error
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._spaces.layout import Layout
from fastenv._worker.recipe import Recipe

# For a close to travel there and back.
_TRAVEL_SECONDS = 1.0

_backends: weakref.WeakSet[RayBackend] = weakref.WeakSet()


class RayBackend(WorkerBackend):
    is_remote = True

    def __init__(
        self,
        config: ActorConfig,
        recipes: Sequence[Recipe],
        rules: Rules,
        places: list[Place],
        start_method: str | None,
        env_timeout: float | None,
    ) -> None:
        super().__init__(recipes, rules, places, start_method, env_timeout)
        self._config = config
        self._grouper = Grouper(config, places)
        self._groups: list[Group] = []
        inheritance = pickle.dumps(self._source)
        threads = max(int(config.demand.get("CPU", 0)), 1)
        self._launch_config = LaunchConfig(
            inheritance, _own_path(), [], start_method, env_timeout, threads
        )
        self._blocks: tuple[list[Block], int] | None = None
        self._relay = RelayThread()
        _backends.add(self)

    def _start_worker(self, place: Place) -> RemoteWorker:
        origin = self._places[place.number]  # Workers that isolate envs share its reservation.
        if not any(group.is_running and origin in group.places for group in self._groups):
            self._start_actors()
        actor = next(group.actor for group in self._groups if origin in group.places)
        assert actor is not None
        pid = actor.ask("start_worker", place, timeout=None)
        return RemoteWorker(pid, self._relay.connect(actor, pid), actor, self._relay)

    def _share_observations(self, layout: Layout) -> _core.Observations:
        self._relay.observations = observations = super()._share_observations(layout)
        blocks = [Block(leaf.dtype, leaf.shape) for leaf in layout.leaves]
        self._blocks = blocks, self.rows.count
        for group in self._groups:
            assert group.actor is not None
            group.actor.ask("attach", *self._blocks, timeout=None)
        return observations

    def _confirm_stall(self, slot: WorkerSlot) -> bool:
        if cast("RemoteWorker", slot.worker).is_stuck_at(slot.ticket):
            return True
        slot.stalled_for = 0.0
        return False

    # Starting actors

    def _start_actors(self) -> None:
        """All that are missing. After a failure or Ctrl-C, the next call starts them afresh."""
        try:
            self._try_to_start()
        except WorkerError as error:
            is_node_dead = isinstance(error.__cause__, (ActorDiedError, ActorUnschedulableError))
            if self._blocks is None or not is_node_dead:
                raise
            # Ray places actors on a dead node until it notices, which it now has.
            self._try_to_start()

    def _try_to_start(self) -> None:
        self._kill_unready()
        self._require_open()
        try:
            self._start_missing()
        finally:
            self._kill_unready()
            if self.is_closed:
                self._grouper.release()

    def _kill_unready(self) -> None:
        for group in self._groups:
            if group.actor is not None and not group.is_running:
                group.is_ready = False
                self._relay.drop(group.actor)
                group.actor.kill()

    def _require_open(self) -> None:
        """Another thread may close the batch at any time, and knows only of earlier actors."""
        if self.is_closed:
            raise closed_error()

    def _start_missing(self) -> None:
        if not ray.is_initialized():
            raise WorkerError("Ray was shut down while the batch was open; create a new batch")
        kept = [group for group in self._groups if group.is_ready]
        served = {id(place) for group in kept for place in group.places}
        places = [place for place in self._places if id(place) not in served]
        groups = self._grouper.form(places, is_restart=self._blocks is not None)
        self._groups = kept + groups
        actors = []
        for group in groups:
            group.actor = Actor(group.options | {"runtime_env": self._config.runtime_env})
            actors.append(group.actor)
        self._require_open()
        self._greet(actors)
        launches = [
            actor.submit("launch", self._launch_config._replace(places=group.places))
            for actor, group in zip(actors, groups, strict=True)
        ]
        for actor, group, launch in zip(actors, groups, launches, strict=True):
            actor.answer(launch, None)
            if self._blocks is not None:
                actor.ask("attach", *self._blocks, timeout=None)
            group.is_ready = True

    def _greet(self, actors: list[Actor]) -> None:
        waiting = {actor.submit("greet"): actor for actor in actors}
        deadline = time.monotonic() + self._config.start_timeout
        while waiting:
            ready, _ = ray.wait(list(waiting), timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                late = f"{len(waiting)} of {len(actors)} Ray actors had not started"
                raise self._grouper.late_error(late)
            _check_greeting(waiting.pop(ready[0]), ready[0])

    # The end

    def _end_workers(self, timeout: float | None) -> bool:
        # Without its head node, Ray takes a minute to refuse a kill.
        longest = None if timeout is None else timeout + 2 * _TRAVEL_SECONDS
        return self._relay.stop(partial(self._close_actors, timeout), longest)

    def _close_actors(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (timeout or 0) + _TRAVEL_SECONDS
        closes = {}
        for group in self._groups:
            if group.actor is not None and group.is_running:
                with contextlib.suppress(ConnectionError):
                    closes[group.actor] = group.actor.submit("close", timeout)
        had_time = True
        for actor, close in closes.items():
            try:
                if timeout is None:
                    _await_while_alive(actor, close)
                    deadline = time.monotonic() + _TRAVEL_SECONDS
                had_time &= actor.answer(close, max(deadline - time.monotonic(), 0))
            except WorkerError:  # One that had died took its envs with it.
                had_time &= timeout is None or time.monotonic() < deadline
        for group in self._groups:
            if group.actor is not None:
                group.actor.kill()
        self._grouper.release()
        return had_time


def _await_while_alive(actor: Actor, call: Any) -> None:
    while not ray.wait([call], timeout=_TRAVEL_SECONDS)[0]:
        actor.ask("greet", timeout=CLOSE_SECONDS)


def _check_greeting(actor: Actor, greeting: Any) -> None:
    try:
        their_edition, actor.node = actor.answer(greeting, None)
    except WorkerError as error:
        add_note(
            error, "Every node needs fastenv installed, and must be able to set up runtime_env."
        )
        raise
    if their_edition != edition():
        raise WorkerError(
            f"{actor.node} has another fastenv ({their_edition}) than this process ({edition()}); "
            "install the same one on every node",
            call="construction",
        )


def _own_path() -> list[str]:
    """Where the user's modules are. Installed packages are each node's own business."""
    prefixes = [Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    entries = [Path(entry).absolute() for entry in sys.path if isinstance(entry, str)]
    return [
        str(entry)
        for entry in entries
        if not entry.name.endswith("-packages") and not any(map(entry.is_relative_to, prefixes))
    ]


@atexit.register
def _close_before_ray_does() -> None:
    for backend in list(_backends):
        backend.close_implicitly()
    join_relay_threads(CLOSE_SECONDS + _TRAVEL_SECONDS)
