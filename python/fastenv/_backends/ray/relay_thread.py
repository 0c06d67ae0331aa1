"""In the caller: carries requests from the workers' channels to their actors, and replies back."""

from __future__ import annotations

import enum
import marshal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import fastenv._core as _core
from fastenv._backends.ray.actors import Actor
from fastenv._backends.ray.node_actor import Reports, Requests
from fastenv._backends.ray.switchboard import Switchboard

_THREAD_NAME = "fastenv-ray"
_rays_thread: int | None = None  # The one that runs callbacks, and that every answer needs.


def await_farewells(timeout: float) -> None:
    """Call it once every relay thread has been stopped."""
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(timeout)


def _channel_pair() -> tuple[_core.Channel, _core.Channel]:
    """The caller's end, and the worker's."""
    near, far = socket.socketpair()
    with near, far, open(_core.anonymous_file(), "rb") as file:
        caller_end = _core.Channel(False, file.fileno(), near.fileno())
        return caller_end, _core.Channel(True, file.fileno(), far.fileno())


class _Call(enum.Enum):
    BELL = enum.auto()  # A route is unsettled or, with a hang-up, the batch has closed.
    CROWD = enum.auto()  # Most links have a request, and none has called.


class _Link(NamedTuple):
    route: _Route
    channel: _core.Channel


@dataclass(eq=False)
class _Route:
    actor: Actor
    links: dict[int, _Link] = field(default_factory=dict)
    hub: _core.NearHub = field(default_factory=_core.NearHub)
    posts: int = 0
    is_trading: bool = False


class RelayThread:
    """One thread serves a whole batch, and Ray's own thread hands the replies in.

    An actor has at most one ``trade`` out, so its replies come in order. Requests that cannot wait
    for its return go by ``post``.
    """

    def __init__(self) -> None:
        self.observations: _core.Observations | None = None
        self._routes: dict[Actor, _Route] = {}
        self._unsettled: list[_Route] = []  # They need another trade.
        # Reentrant, as the garbage collector may close the batch on any thread.
        self._lock = threading.RLock()
        self._board: Switchboard[_Link | _Call] = Switchboard()
        self._bell, self._ear = _channel_pair()
        self._board.add(self._ear, _Call.BELL)
        self._wake_proxy, porters_ear = _channel_pair()
        self._board.add(porters_ear, _Call.CROWD)
        self._farewell: Callable[[], bool] | None = None
        self._is_stopped = self._had_time = False
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def connect(self, actor: Actor, pid: int) -> _core.Channel:
        """A channel that behaves like that of a worker on this machine."""
        caller_end, worker_end = _channel_pair()
        caller_end.broadcast_through(self._wake_proxy)
        with self._lock:
            if self._is_stopped:
                worker_end.hang_up()
                return caller_end
            route = self._routes.setdefault(actor, _Route(actor))
            route.links[pid] = link = _Link(route, worker_end)
            route.hub.add(pid, worker_end)
            self._board.add(worker_end, link)
        return caller_end

    def disconnect(self, actor: Actor, pid: int) -> None:
        """From now on no reply of this worker's can touch the observations."""
        with self._lock:
            route = self._routes.get(actor)
            if route and (link := route.links.pop(pid, None)):
                route.hub.remove(pid)
                self._board.remove(link.channel)
                link.channel.hang_up()

    def drop(self, actor: Actor) -> None:
        with self._lock:
            if route := self._routes.get(actor):
                for pid in list(route.links):
                    self.disconnect(actor, pid)
                self._routes.pop(actor, None)

    def stop(self, farewell: Callable[[], bool], timeout: float | None) -> bool:
        """Runs ``farewell`` once, on the relay's thread. Returns its result, or False if late."""
        with self._lock:
            if not self._is_stopped:
                self._farewell, self._is_stopped = farewell, True
            for actor in list(self._routes):
                self.drop(actor)
            self.observations = None
            self._bell.hang_up()
        # The garbage collector may be closing the batch on a thread that the farewell needs.
        current = threading.current_thread()
        if current.name == _THREAD_NAME or threading.get_native_id() == _rays_thread:
            return True
        self._thread.join(timeout)
        return self._had_time

    def _run(self) -> None:
        # The second look finds the requests that were sent while this thread awaited the GIL.
        while (_Call.BELL, False) not in (calls := self._board.wait(None) + self._board.wait(0)):
            try:
                with self._lock:
                    parcels = self._collect(calls)
                for route, requests in parcels.items():
                    self._send(route, requests)
            except Exception as error:  # Such as a lack of memory. Requests have been lost.
                for route in list(self._routes.values()):
                    self._lose(route, error)
        self._board.close()
        farewell, self._farewell = self._farewell, None
        self._had_time = farewell is None or farewell()

    def _collect(self, calls: list[tuple[_Link | _Call, bool]]) -> dict[_Route, Requests]:
        parcels: dict[_Route, Requests] = {}
        callers: set[_Route] = set()
        for caller, is_wanted in calls:
            if caller is _Call.CROWD:
                callers.update(list(self._routes.values()))
            elif caller is _Call.BELL:
                self._ear.begin_sleep()
                while self._ear.receive() is not None:
                    self._ear.begin_sleep()
            elif is_wanted:
                callers.add(caller.route)
            else:
                self._board.remove(caller.channel)
        for route in callers:
            if requests := route.hub.collect():
                parcels[route] = requests
        while self._unsettled:
            if not (route := self._unsettled.pop()).is_trading:
                parcels.setdefault(route, [])
        return parcels

    def _send(self, route: _Route, requests: Requests) -> None:
        with self._lock:
            if not route.links:
                return
            method = "post" if route.is_trading else "trade"
            route.is_trading = True
            route.posts += 1
        # Ray may make us wait, and its own thread must be able to take the lock meanwhile.
        try:
            parcel = marshal.dumps((route.posts - 1, requests))
            future = route.actor.submit(method, parcel).future()
            future.add_done_callback(partial(self._hand_in, route))
        except Exception as error:
            self._lose(route, error)

    def _hand_in(self, route: _Route, future: Future[Any]) -> None:
        global _rays_thread
        if threading.get_ident() != self._thread.ident:  # Or else the answer was there already.
            _rays_thread = threading.get_native_id()
        with self._lock:
            try:
                if (answer := future.result()) is not None:
                    self._finish_trade(route, *marshal.loads(answer))
            except Exception as error:
                self._lose(route, error)

    def _finish_trade(self, route: _Route, settled: int, reports: Reports) -> None:
        for pid in route.hub.deliver(reports, self.observations):
            self.disconnect(route.actor, pid)
        route.is_trading = False
        if settled < route.posts:
            self._unsettled.append(route)
            self._bell.send(b"!")

    def _lose(self, route: _Route, error: Exception) -> None:
        """Even after a passing fault, nobody knows which requests the actor has carried out."""
        route.actor.note_loss(error)
        self.drop(route.actor)
