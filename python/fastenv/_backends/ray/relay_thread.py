"""In the main process: carries requests from workers' channels to actors, and replies back."""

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
from fastenv._backends.ray.channel_selector import ChannelSelector
from fastenv._backends.ray.node_actor import Reports, Requests

_THREAD_NAME = "fastenv-ray"
_rays_thread: int | None = None  # The one that runs callbacks, and that every answer needs.


def join_relay_threads(timeout: float) -> None:
    """Call it once every relay thread has been stopped."""
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(timeout)


def _channel_pair() -> tuple[_core.Channel, _core.Channel]:
    """The main process's end, and the worker's."""
    near, far = socket.socketpair()
    with near, far, open(_core.anonymous_file(), "rb") as file:
        main_end = _core.Channel(False, file.fileno(), near.fileno())
        return main_end, _core.Channel(True, file.fileno(), far.fileno())


class _Signal(enum.Enum):
    CONTROL = enum.auto()  # A route needs another exchange. A hang-up means stop.
    BROADCAST = enum.auto()  # A broadcast wake-up: poll every channel.


class _Link(NamedTuple):
    route: _Route
    channel: _core.Channel


@dataclass(eq=False)
class _Route:
    actor: Actor
    links: dict[int, _Link] = field(default_factory=dict)
    hub: _core.NearHub = field(default_factory=_core.NearHub)
    posts: int = 0
    is_exchanging: bool = False


class RelayThread:
    """One thread serves a whole batch, and Ray's own thread hands the replies in.

    An actor has at most one ``exchange`` out, so its replies come in order. Requests that cannot
    wait for its return go by ``post``.
    """

    def __init__(self) -> None:
        self.observations: _core.Observations | None = None
        self._routes: dict[Actor, _Route] = {}
        self._unsettled: list[_Route] = []  # They need another exchange.
        # Reentrant, as the garbage collector may close the batch on any thread.
        self._lock = threading.RLock()
        self._selector: ChannelSelector[_Link | _Signal] = ChannelSelector()
        self._control_out, self._control_in = _channel_pair()
        self._selector.add(self._control_in, _Signal.CONTROL)
        self._wake_proxy, broadcasts = _channel_pair()
        self._selector.add(broadcasts, _Signal.BROADCAST)
        self._cleanup: Callable[[], bool] | None = None
        self._is_stopped = self._had_time = False
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def connect(self, actor: Actor, pid: int) -> _core.Channel:
        """A channel that behaves like that of a worker on this machine."""
        main_end, worker_end = _channel_pair()
        main_end.broadcast_through(self._wake_proxy)
        with self._lock:
            if self._is_stopped:
                worker_end.hang_up()
                return main_end
            route = self._routes.setdefault(actor, _Route(actor))
            route.links[pid] = link = _Link(route, worker_end)
            route.hub.add(pid, worker_end)
            self._selector.add(worker_end, link)
        return main_end

    def disconnect(self, actor: Actor, pid: int) -> None:
        """From now on no reply of this worker's can touch the observations."""
        with self._lock:
            route = self._routes.get(actor)
            if route and (link := route.links.pop(pid, None)):
                route.hub.remove(pid)
                self._selector.remove(link.channel)
                link.channel.hang_up()

    def drop(self, actor: Actor) -> None:
        with self._lock:
            if route := self._routes.get(actor):
                for pid in list(route.links):
                    self.disconnect(actor, pid)
                self._routes.pop(actor, None)

    def stop(self, cleanup: Callable[[], bool], timeout: float | None) -> bool:
        """Runs ``cleanup`` once, on the relay's thread. Returns its result, or False if late."""
        with self._lock:
            if not self._is_stopped:
                self._cleanup, self._is_stopped = cleanup, True
            for actor in list(self._routes):
                self.drop(actor)
            self.observations = None
            self._control_out.hang_up()
        # The garbage collector may be closing the batch on a thread that the cleanup needs.
        current = threading.current_thread()
        if current.name == _THREAD_NAME or threading.get_native_id() == _rays_thread:
            return True
        self._thread.join(timeout)
        return self._had_time

    def _run(self) -> None:
        # The second look finds the requests that were sent while this thread awaited the GIL.
        while (_Signal.CONTROL, False) not in (
            calls := self._selector.wait(None) + self._selector.wait(0)
        ):
            try:
                with self._lock:
                    messages = self._collect(calls)
                for route, requests in messages.items():
                    self._send(route, requests)
            except Exception as error:  # Such as a lack of memory. Requests have been lost.
                for route in list(self._routes.values()):
                    self._lose(route, error)
        self._selector.close()
        cleanup, self._cleanup = self._cleanup, None
        self._had_time = cleanup is None or cleanup()

    def _collect(self, calls: list[tuple[_Link | _Signal, bool]]) -> dict[_Route, Requests]:
        messages: dict[_Route, Requests] = {}
        signalled: set[_Route] = set()
        for source, is_wanted in calls:
            if source is _Signal.BROADCAST:
                signalled.update(list(self._routes.values()))
            elif source is _Signal.CONTROL:
                self._control_in.begin_sleep()
                while self._control_in.receive() is not None:
                    self._control_in.begin_sleep()
            elif is_wanted:
                signalled.add(source.route)
            else:
                self._selector.remove(source.channel)
        for route in signalled:
            if requests := route.hub.collect():
                messages[route] = requests
        while self._unsettled:
            if not (route := self._unsettled.pop()).is_exchanging:
                messages.setdefault(route, [])
        return messages

    def _send(self, route: _Route, requests: Requests) -> None:
        with self._lock:
            if not route.links:
                return
            method = "post" if route.is_exchanging else "exchange"
            route.is_exchanging = True
            route.posts += 1
        # Ray may make us wait, and its own thread must be able to take the lock meanwhile.
        try:
            message = marshal.dumps((route.posts - 1, requests))
            future = route.actor.submit(method, message).future()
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
                    self._finish_exchange(route, *marshal.loads(answer))
            except Exception as error:
                self._lose(route, error)

    def _finish_exchange(self, route: _Route, settled: int, reports: Reports) -> None:
        for pid in route.hub.deliver(reports, self.observations):
            self.disconnect(route.actor, pid)
        route.is_exchanging = False
        if settled < route.posts:
            self._unsettled.append(route)
            self._control_out.send(b"!")

    def _lose(self, route: _Route, error: Exception) -> None:
        """Even after a passing fault, nobody knows which requests the actor has carried out."""
        route.actor.note_loss(error)
        self.drop(route.actor)
