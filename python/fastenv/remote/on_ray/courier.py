"""In the caller: carries requests from the workers' channels to their actors, and replies back."""

from __future__ import annotations

import socket
import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from fastenv import _core
from fastenv.remote.on_ray.actors import Actor
from fastenv.remote.on_ray.host import Requests
from fastenv.remote.on_ray.switchboard import Switchboard


def _channel_pair() -> tuple[_core.Channel, _core.Channel]:
    """The caller's end, and the worker's."""
    near, far = socket.socketpair()
    with near, far, open(_core.anonymous_file(), "rb") as file:
        caller_end = _core.Channel(False, file.fileno(), near.fileno())
        return caller_end, _core.Channel(True, file.fileno(), far.fileno())


class _Link(NamedTuple):
    route: _Route
    pid: int
    channel: _core.Channel
    relay: _core.NearRelay


@dataclass(eq=False)
class _Route:
    actor: Actor
    links: dict[int, _Link] = field(default_factory=dict)
    posts: int = 0
    is_trading: bool = False


class Courier:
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
        self._board: Switchboard[_Link | None] = Switchboard()
        self._bell, self._ear = _channel_pair()
        self._board.add(self._ear, None)
        threading.Thread(target=self._run, name="fastenv-ray", daemon=True).start()

    def connect(self, actor: Actor, pid: int) -> _core.Channel:
        """A channel that behaves like that of a worker on this machine."""
        caller_end, worker_end = _channel_pair()
        with self._lock:
            route = self._routes.setdefault(actor, _Route(actor))
            route.links[pid] = link = _Link(route, pid, worker_end, _core.NearRelay(worker_end))
            self._board.add(worker_end, link)
        return caller_end

    def disconnect(self, actor: Actor, pid: int) -> None:
        """From now on no reply of this worker's can touch the observations."""
        with self._lock:
            route = self._routes.get(actor)
            if route and (link := route.links.pop(pid, None)):
                self._board.remove(link.channel)
                link.channel.hang_up()

    def drop(self, actor: Actor) -> None:
        with self._lock:
            if route := self._routes.get(actor):
                for pid in list(route.links):
                    self.disconnect(actor, pid)
                self._routes.pop(actor, None)

    def stop(self) -> None:
        with self._lock:
            for actor in list(self._routes):
                self.drop(actor)
            self.observations = None
            self._bell.hang_up()

    def _run(self) -> None:
        try:
            # The second look finds the requests that were sent while this thread awaited the GIL.
            while (None, False) not in (calls := self._board.wait(None) + self._board.wait(0)):
                with self._lock:
                    self._dispatch(calls)
        finally:
            self.stop()
            self._board.close()

    def _dispatch(self, calls: list[tuple[_Link | None, bool]]) -> None:
        parcels: dict[_Route, Requests] = defaultdict(list)
        for link, is_wanted in calls:
            if link is None:
                self._ear.begin_sleep()
                while self._ear.receive() is not None:
                    self._ear.begin_sleep()
            elif not is_wanted:
                self._board.remove(link.channel)
            elif link.route.links.get(link.pid) is link and (bundle := link.relay.collect()):
                parcels[link.route].append([link.pid, bundle])
        while self._unsettled:
            if not (route := self._unsettled.pop()).is_trading:
                parcels.setdefault(route, [])
        for route, requests in parcels.items():
            if route.links:
                self._send(route, requests)

    def _send(self, route: _Route, requests: Requests) -> None:
        method = "post" if route.is_trading else "trade"
        route.is_trading = True
        route.posts += 1
        try:
            future = route.actor.submit(method, route.posts - 1, requests).future()
            future.add_done_callback(partial(self._hand_in, route))
        except Exception as error:
            self._lose(route, error)

    def _hand_in(self, route: _Route, future: Future[Any]) -> None:
        with self._lock:
            try:
                if (answer := future.result()) is not None:
                    self._finish_trade(route, *answer)
            except Exception as error:
                self._lose(route, error)

    def _finish_trade(self, route: _Route, settled: int, reports: list[list[Any]]) -> None:
        for pid, replies, is_alive, ticket, env_id, activity in reports:
            if link := route.links.get(pid):
                link.channel.set_progress(ticket, env_id, _core.Activity(activity))
                link.relay.deliver(replies, self.observations)
                if not is_alive:
                    self.disconnect(route.actor, pid)
        route.is_trading = False
        if settled < route.posts:
            self._unsettled.append(route)
            self._bell.send(b"!")

    def _lose(self, route: _Route, error: Exception) -> None:
        """Even after a passing fault, nobody knows which requests the actor has carried out."""
        route.actor.note_loss(error)
        self.drop(route.actor)
