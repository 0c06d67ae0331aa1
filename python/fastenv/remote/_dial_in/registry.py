"""Which envs are connected, what each is waiting for, and which id the learner knows it by.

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

from fastenv.remote._dial_in.client_rows import ClientRows
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.values import Array

logger = logging.getLogger("fastenv")


class Limits(NamedTuple):
    max_clients: int
    max_envs: int
    max_envs_per_client: int
    max_message_bytes: int


class ResetCommand(NamedTuple):
    seed: int | None
    options: Any


class Link(abc.ABC):
    """One connection of a client. It is called under the registry's lock, so it must not wait."""

    takes_seeds = True

    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.remotes: list[RemoteEnv] = []
        self.loss: str | None = None

    @abc.abstractmethod
    def step(self, envs: list[int], actions: list[Array]) -> None: ...

    @abc.abstractmethod
    def reset(self, commands: dict[int, ResetCommand]) -> None: ...

    @abc.abstractmethod
    def end(self, refusal: Refusal | None) -> None:
        """Sends that status or, with None, the command to shut down."""


class EnvStatus(enum.Enum):
    """The values are for error messages."""

    BUSY = "is busy"
    READY = "has a row that recv has not yet given"
    HELD = "awaits its action"


@dataclass(slots=True, eq=False)
class RemoteEnv:
    """One env of a link. It has no id while lost envs still hold all that are left."""

    link: Link
    index: int  # Among the client's envs.
    env_id: int | None = None
    status: EnvStatus = EnvStatus.BUSY
    source: tuple[ClientRows, int] | None = None
    # As of the last row that the learner was given, or is being given.
    is_in_episode: bool = False
    is_counted: bool = False
    reset_due: ResetCommand | None = None
    reward: float = 0.0
    length: int = 0
    began_at: float = 0.0


class Registry:
    """Any thread may call ``join``, ``accept`` and ``drop``. The rest need ``lock`` held."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        # The learner takes the lock itself: Ctrl-C in a Condition's own `with` can leave it held.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.links: dict[str, Link] = {}
        self.remotes: dict[int, RemoteEnv] = {}
        self.ready: dict[int, RemoteEnv] = {}
        self.num_envs = 0
        self.num_held = 0
        self.ids_used = 0
        self.losses = 0
        self.is_closed = False
        self._free_ids: list[int] = []
        self._without_id: dict[RemoteEnv, None] = {}

    # Clients

    def join(self, link: Link, count: int) -> None:
        with self.changed:
            self._check_room(link.identity, count)
            link.remotes = [RemoteEnv(link, env) for env in range(count)]
            self.links[link.identity] = link
            self.num_envs += count
            self._without_id.update(dict.fromkeys(link.remotes))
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

    def accept(self, link: Link, results: ClientRows) -> None:
        """Takes all of the rows, or raises and takes none."""
        with self.changed:
            if link.loss is not None:
                return
            remotes = _awaiting(link, results)
            resets = {}
            for row, remote in enumerate(remotes):
                if remote.reset_due is None:
                    self._queue(remote, results, row)
                else:
                    resets[remote.index], remote.reset_due = remote.reset_due, None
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
            if not link.remotes:
                return
            del self.links[link.identity]
            self.num_envs -= len(link.remotes)
            self.losses += 1
            for remote in link.remotes:
                self._without_id.pop(remote, None)
            for remote in link.remotes:
                is_unseen_start = not (remote.is_in_episode or remote.is_counted)
                if remote.status is EnvStatus.BUSY or (
                    remote.status is EnvStatus.READY and is_unseen_start
                ):
                    self._end_lost_env(remote)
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
            self.ready.pop(env_id).status = EnvStatus.HELD
        self.num_held += len(env_ids)

    def take_back(self, remotes: dict[int, RemoteEnv]) -> None:
        """Undoes ``hand_out``, for rows that never reached the learner."""
        held = {
            env_id: remote for env_id, remote in remotes.items() if remote.status is EnvStatus.HELD
        }
        for remote in held.values():
            remote.status = EnvStatus.READY
        self.ready = held | self.ready
        self.num_held -= len(held)
        self.changed.notify_all()

    def step(self, remotes: list[RemoteEnv], actions: list[Array]) -> None:
        rows_by_link: dict[Link, list[int]] = {}
        self.num_held -= len(remotes)
        for row, remote in enumerate(remotes):
            remote.status = EnvStatus.BUSY
            if remote.link.loss is None:
                rows_by_link.setdefault(remote.link, []).append(row)
            else:
                self._end_lost_env(remote)
        for link, rows in rows_by_link.items():
            envs = [remotes[row].index for row in rows]
            link.step(envs, [column.take(rows, 0) for column in actions])
        self.changed.notify_all()

    def reset(self, commands: Iterable[tuple[RemoteEnv, ResetCommand]]) -> None:
        by_link: dict[Link, dict[int, ResetCommand]] = {}
        for remote, command in commands:
            assert remote.env_id is not None
            self.ready.pop(remote.env_id, None)
            self.num_held -= remote.status is EnvStatus.HELD
            was_busy, remote.status = remote.status is EnvStatus.BUSY, EnvStatus.BUSY
            remote.is_in_episode = False
            if remote.link.loss is not None:
                self._end_lost_env(remote)
            elif was_busy:
                # It goes out when the row that is on its way has come, and that row is dropped.
                remote.reset_due = command
            else:
                by_link.setdefault(remote.link, {})[remote.index] = command
        for link, own in by_link.items():
            link.reset(own)
        self.changed.notify_all()

    # Envs

    def _queue(self, remote: RemoteEnv, results: ClientRows, row: int) -> None:
        remote.source, remote.status, remote.is_counted = (results, row), EnvStatus.READY, False
        if remote.env_id is not None:
            self.ready[remote.env_id] = remote

    def _end_lost_env(self, remote: RemoteEnv) -> None:
        """For a lost env whose next row is due."""
        if remote.is_in_episode:
            assert remote.source is not None
            results, row = remote.source
            self._queue(remote, results.cut_short(row, str(remote.link.loss)), 0)
        elif remote.env_id is not None:
            self.ready.pop(remote.env_id, None)
            del self.remotes[remote.env_id]
            heapq.heappush(self._free_ids, remote.env_id)
            self._give_ids()

    def _give_ids(self) -> None:
        while self._without_id and len(self.remotes) < self.limits.max_envs:
            remote = next(iter(self._without_id))
            del self._without_id[remote]
            remote.env_id = heapq.heappop(self._free_ids) if self._free_ids else self.ids_used
            self.ids_used = max(self.ids_used, remote.env_id + 1)
            self.remotes[remote.env_id] = remote
            if remote.status is EnvStatus.READY:
                self.ready[remote.env_id] = remote


def _awaiting(link: Link, results: ClientRows) -> list[RemoteEnv]:
    if len(set(results.envs)) < len(results.envs):
        raise Refusal("the results name an env twice")
    if (last := max(results.envs)) >= len(link.remotes):
        raise Refusal(f"the results name env {last}, but the client has {len(link.remotes)}")
    remotes = [link.remotes[env] for env in results.envs]
    for row, remote in enumerate(remotes):
        if remote.status is not EnvStatus.BUSY:
            raise Refusal(
                f"env {remote.index} sent a row out of turn; wait for a command after each"
            )
        is_start = not remote.is_in_episode and remote.reset_due is None
        if is_start and (results.rewards[row] or results.terminated[row] or results.truncated[row]):
            raise Refusal(
                f"env {remote.index} was due to reset, but sent a reward or a flag; after an "
                "episode's last row, ignore the action and reset"
            )
    return remotes
