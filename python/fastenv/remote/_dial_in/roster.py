"""Which envs are connected, whose turn it is for each, and which id the learner knows it by.

An id's rows always read as those of one env under next-step autoreset. So a lost env's episode is
ended by a row of its own, and its id passes to another env only when the next row that the learner
expects of that id is a reset.
"""

from __future__ import annotations

import abc
import enum
import heapq
import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.results import Results
from fastenv.remote._dial_in.values import Array

logger = logging.getLogger("fastenv")


class Limits(NamedTuple):
    max_clients: int
    max_envs: int
    max_envs_per_client: int
    max_message_bytes: int


class ResetOrder(NamedTuple):
    seed: int | None
    options: Any


class Link(abc.ABC):
    """One connection of a client. The roster calls it under its lock, so nothing here may wait."""

    takes_seeds = True

    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.seats: list[Seat] = []
        self.loss: str | None = None

    @abc.abstractmethod
    def step(self, envs: list[int], actions: list[Array]) -> None: ...

    @abc.abstractmethod
    def reset(self, orders: dict[int, ResetOrder]) -> None: ...

    @abc.abstractmethod
    def end(self, refusal: Refusal | None) -> None:
        """Sends that status or, with None, the order to shut down."""


class Turn(enum.Enum):
    CLIENT = "is busy"
    QUEUE = "has a row that recv has not yet given"
    LEARNER = "awaits its action"


@dataclass(slots=True, eq=False)
class Seat:
    """One env of a link. It has no id while lost envs still hold all that are left."""

    link: Link
    env: int
    env_id: int | None = None
    turn: Turn = Turn.CLIENT
    source: tuple[Results, int] | None = None
    # As of the last row that the learner was given, or is being given.
    is_in_episode: bool = False
    is_counted: bool = False
    reset_due: ResetOrder | None = None
    reward: float = 0.0
    length: int = 0
    began_at: float = 0.0


class Roster:
    """Any thread may call ``join``, ``accept`` and ``drop``. The rest need ``lock`` held."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        # The learner takes the lock itself: Ctrl-C in a Condition's own `with` can leave it held.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.links: dict[str, Link] = {}
        self.seats: dict[int, Seat] = {}
        self.ready: dict[int, Seat] = {}
        self.num_envs = 0
        self.num_held = 0
        self.ids_used = 0
        self.losses = 0
        self.is_closed = False
        self._free_ids: list[int] = []
        self._without_id: dict[Seat, None] = {}

    # Clients

    def join(self, link: Link, count: int) -> None:
        with self.changed:
            self._check_room(link.identity, count)
            link.seats = [Seat(link, env) for env in range(count)]
            self.links[link.identity] = link
            self.num_envs += count
            self._without_id.update(dict.fromkeys(link.seats))
            self._give_ids()
        logger.info("client %r joined with %d envs", link.identity, count)

    def _check_room(self, identity: str, count: int) -> None:
        codes, limits = grpc.StatusCode, self.limits
        if self.is_closed:
            raise Refusal("the server has closed", codes.UNAVAILABLE)
        most = min(limits.max_envs_per_client, limits.max_envs)
        if not 1 <= count <= most:
            raise Refusal(
                f"the client has {count} envs; give it 1 to {most}, or raise the server's "
                "max_envs_per_client= and max_envs=",
                codes.OUT_OF_RANGE,
            )
        if identity in self.links:
            raise Refusal(
                f"another client is connected as {identity!r}; give each its own identity",
                codes.ALREADY_EXISTS,
            )
        if len(self.links) >= limits.max_clients or self.num_envs + count > limits.max_envs:
            raise Refusal(
                f"the server is full, with {len(self.links)} clients and {self.num_envs} envs; "
                f"raise its max_clients={limits.max_clients} or max_envs={limits.max_envs}",
                codes.RESOURCE_EXHAUSTED,
            )

    def accept(self, link: Link, results: Results) -> None:
        """Takes all of the rows, or raises and takes none."""
        with self.changed:
            if link.loss is not None:
                return
            seats = _awaiting(link, results)
            resets = {}
            for row, seat in enumerate(seats):
                if seat.reset_due is None:
                    self._queue(seat, results, row)
                else:
                    resets[seat.env], seat.reset_due = seat.reset_due, None
            if resets:
                link.reset(resets)
            self.changed.notify_all()

    def drop(self, link: Link, what_happened: str, refusal: Refusal | None) -> None:
        """Ends a link as ``Link.end`` does. Doing so again, or before it has joined, is safe."""
        with self.changed:
            if link.loss is not None:
                return
            link.loss = f"client {link.identity!r} {what_happened}"
            link.end(refusal)
            if not link.seats:
                return
            del self.links[link.identity]
            self.num_envs -= len(link.seats)
            self.losses += 1
            for seat in link.seats:
                self._without_id.pop(seat, None)
            for seat in link.seats:
                is_unseen_start = not (seat.is_in_episode or seat.is_counted)
                if seat.turn is Turn.CLIENT or (seat.turn is Turn.QUEUE and is_unseen_start):
                    self._wind_up(seat)
            self.changed.notify_all()
            is_expected = refusal is None or self.is_closed
        logger.log(logging.INFO if is_expected else logging.WARNING, "%s", link.loss)

    # The learner

    def await_change(self, timeout: float) -> None:
        try:
            self.changed.wait(timeout)
        except BaseException:
            try:
                self.changed.notify(0)
            except RuntimeError:  # Ctrl-C fell just as the wait had let go of the lock.
                self.lock.acquire()
            raise

    def hand_out(self, env_ids: list[int]) -> None:
        for env_id in env_ids:
            self.ready.pop(env_id).turn = Turn.LEARNER
        self.num_held += len(env_ids)

    def take_back(self, seats: dict[int, Seat]) -> None:
        """Undoes ``hand_out``, for rows that never reached the learner."""
        held = {env_id: seat for env_id, seat in seats.items() if seat.turn is Turn.LEARNER}
        for seat in held.values():
            seat.turn = Turn.QUEUE
        self.ready = held | self.ready
        self.num_held -= len(held)
        self.changed.notify_all()

    def step(self, seats: list[Seat], actions: list[Array]) -> None:
        rows_by_link: dict[Link, list[int]] = {}
        self.num_held -= len(seats)
        for row, seat in enumerate(seats):
            seat.turn = Turn.CLIENT
            if seat.link.loss is None:
                rows_by_link.setdefault(seat.link, []).append(row)
            else:
                self._wind_up(seat)
        for link, rows in rows_by_link.items():
            envs = [seats[row].env for row in rows]
            link.step(envs, [column.take(rows, 0) for column in actions])
        self.changed.notify_all()

    def reset(self, orders: Iterable[tuple[Seat, ResetOrder]]) -> None:
        by_link: dict[Link, dict[int, ResetOrder]] = {}
        for seat, order in orders:
            assert seat.env_id is not None
            self.ready.pop(seat.env_id, None)
            self.num_held -= seat.turn is Turn.LEARNER
            was_busy, seat.turn = seat.turn is Turn.CLIENT, Turn.CLIENT
            seat.is_in_episode = False
            if seat.link.loss is not None:
                self._wind_up(seat)
            elif was_busy:
                # It goes out when the row that is on its way has come, and that row is dropped.
                seat.reset_due = order
            else:
                by_link.setdefault(seat.link, {})[seat.env] = order
        for link, own in by_link.items():
            link.reset(own)
        self.changed.notify_all()

    # Seats

    def _queue(self, seat: Seat, results: Results, row: int) -> None:
        seat.source, seat.turn, seat.is_counted = (results, row), Turn.QUEUE, False
        if seat.env_id is not None:
            self.ready[seat.env_id] = seat

    def _wind_up(self, seat: Seat) -> None:
        """For a lost env whose next row is due."""
        if seat.is_in_episode:
            assert seat.source is not None
            results, row = seat.source
            self._queue(seat, results.cut_short(row, str(seat.link.loss)), 0)
        elif seat.env_id is not None:
            self.ready.pop(seat.env_id, None)
            del self.seats[seat.env_id]
            heapq.heappush(self._free_ids, seat.env_id)
            self._give_ids()

    def _give_ids(self) -> None:
        while self._without_id and len(self.seats) < self.limits.max_envs:
            seat = next(iter(self._without_id))
            del self._without_id[seat]
            seat.env_id = heapq.heappop(self._free_ids) if self._free_ids else self.ids_used
            self.ids_used = max(self.ids_used, seat.env_id + 1)
            self.seats[seat.env_id] = seat
            if seat.turn is Turn.QUEUE:
                self.ready[seat.env_id] = seat


def _awaiting(link: Link, results: Results) -> list[Seat]:
    if len(set(results.envs)) < len(results.envs):
        raise Refusal("the results name an env twice")
    if (last := max(results.envs)) >= len(link.seats):
        raise Refusal(f"the results name env {last}, but the client has {len(link.seats)}")
    seats = [link.seats[env] for env in results.envs]
    for row, seat in enumerate(seats):
        if seat.turn is not Turn.CLIENT:
            raise Refusal(f"env {seat.env} sent a row out of turn; wait for an order after each")
        is_start = not seat.is_in_episode and seat.reset_due is None
        if is_start and (results.rewards[row] or results.terminated[row] or results.truncated[row]):
            raise Refusal(
                f"env {seat.env} was due to reset, but sent a reward or a flag; after an "
                "episode's last row, ignore the action and reset"
            )
    return seats
