"""The learner's side: a pool whose envs dial in."""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from fastenv._api.base import Indices
from fastenv._api.gymnasium_base import Seed
from fastenv._common.batch import Batch
from fastenv._common.env_ids import distinct_ids
from fastenv._common.errors import WaitTimeoutError
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.limits import check_env_count
from fastenv._common.options import SECONDS, TIMEOUT, Hook, check_options, whole_number
from fastenv._common.seeds import seeds_for
from fastenv.remote._dial_in import access, messages
from fastenv.remote._dial_in.accounts import Accounts
from fastenv.remote._dial_in.client_rows import gather
from fastenv.remote._dial_in.listener import Listener
from fastenv.remote._dial_in.parl_service import ParlService
from fastenv.remote._dial_in.registry import (
    EnvStatus,
    Limits,
    Registry,
    RemoteEnv,
    ResetCommand,
    logger,
)
from fastenv.remote._dial_in.spaces import Leaves
from fastenv.remote._dial_in.streams import StreamService, written_options

if TYPE_CHECKING:
    from typing_extensions import Self

_LARGEST_MESSAGE = 2**31 - 1
_LARGEST_SEED = 2**64 - 1


class Server:
    """``Pool``'s ``recv`` and ``send``, over the envs of whatever clients are connected.

    The rows of each id read as those of one env under next-step autoreset, whoever comes and goes.
    A lost client's episodes end as truncated, with the cause in ``infos["env_failure"]``. Answer
    those rows like any other: the action is dropped, and the id is then free for a new env.

    Args:
        address: "HOST:PORT", or a port alone for loopback. Port 0 takes any that is free.
        observation_space, action_space: Of one env. A client with others is refused.
        token, token_file: What clients must present. The default is ``$FASTENV_TOKEN``.
            With none, the server admits only its own user's processes, on loopback.
        allow_anonymous: With no token, admits anyone who can reach the address.
        allow_plaintext: Lets a server with a token listen beyond loopback without TLS.
        tls_cert, tls_key: PEM files, which turn TLS on.
        parl: Also serves PARL's ``Simulator.Send``.
        on_episode_end: A function of an ``Episode``, or a list of them. They run in ``recv``.
        max_envs: Of all clients together. Every env id is below it.
        link_timeout: Seconds until a client whose machine no longer answers is lost.
        parl_timeout: Seconds that a PARL client may take between a reply and its next call. Time
            in which the learner holds the GIL or is stopped does not count.
    """

    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(
        self,
        address: str | int,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        token: str | None = None,
        token_file: access.File | None = None,
        allow_anonymous: bool = False,
        allow_plaintext: bool = False,
        tls_cert: access.File | None = None,
        tls_key: access.File | None = None,
        parl: bool = False,
        on_episode_end: Hook | Sequence[Hook] | None = None,
        max_clients: int = 1024,
        max_envs: int = 16_384,
        max_envs_per_client: int = 4096,
        max_message_bytes: int = 64 * 2**20,
        link_timeout: float = 60.0,
        parl_timeout: float = 600.0,
    ) -> None:
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self._observations = observations = Leaves(observation_space, "observation")
        self._actions = actions = Leaves(action_space, "action")
        limits = Limits(max_clients, max_envs, max_envs_per_client, max_message_bytes)
        limits = _checked_limits(limits, observations)
        self.max_envs = limits.max_envs
        TIMEOUT.require("link_timeout", link_timeout)
        TIMEOUT.require("parl_timeout", parl_timeout)
        check_options({"on_episode_end": on_episode_end}, None)
        place, token = access.Address.parse(address), access.find_token(token, token_file)
        own_user_only = token is None and allow_anonymous is not True
        if own_user_only and not place.is_loopback:
            raise ValueError(
                f"anyone who can reach {place} could feed the learner; set "
                f"${access.TOKEN_VARIABLE} or token_file=, or else pass allow_anonymous=True"
            )
        credentials = access.server_credentials(tls_cert, tls_key)
        if token is not None and credentials is None and allow_plaintext is not True:
            access.require_loopback(place, "tls_cert= and tls_key=", "allow_plaintext=True")
        self._registry = registry = Registry(limits)
        self._accounts = Accounts(on_episode_end)
        self._losses_reported = 0
        listener = Listener(
            place,
            registry,
            StreamService(registry, observations, actions, link_timeout),
            ParlService(registry, observations, actions, parl_timeout) if parl else None,
            token,
            credentials,
            link_timeout,
            own_user_only=own_user_only,
        )
        self.address = str(listener.address)
        self._close = weakref.finalize(self, listener.close)

    @property
    def num_envs(self) -> int:
        """How many envs are connected now."""
        return self._registry.num_envs

    @property
    def clients(self) -> dict[str, list[int]]:
        """The env ids of each connected client, by its identity."""
        with self._registry.lock:
            return {
                identity: [remote.env_id for remote in link.remotes if remote.env_id is not None]
                for identity, link in self._registry.links.items()
            }

    @property
    def total_steps(self) -> int:
        """The env steps that ``recv`` has given. A reset is not a step."""
        return self._accounts.total_steps

    def recv(self, n: int | None = None, timeout: float | None = None) -> Batch:
        """The first ``n`` rows to be ready or, with None, all that are, and at least one.

        With too few envs connected, it waits for more to join. After a timeout, Ctrl-C or an
        error in a hook, the rows are still there for the next call.
        """
        whole_number(1).check("n", n)
        SECONDS.check("timeout", timeout)
        if self._accounts.is_in_hook:
            raise RuntimeError("an on_episode_end hook may not call recv")
        deadline = None if timeout is None else time.monotonic() + timeout
        while (batch := self._take(n, deadline)) is None:
            self._accounts.announce()
        return batch

    def _take(self, n: int | None, deadline: float | None) -> Batch | None:
        """None if hooks must run first."""
        registry = self._registry
        taken: dict[int, RemoteEnv] = {}
        try:
            with registry.lock:
                self._wait(n or 1, deadline)
                with interrupts_deferred():
                    first = dict(itertools.islice(registry.ready.items(), n))
                    env_ids, remotes = list(first), list(first.values())
                    self._accounts.count(env_ids, remotes)
                    if self._accounts.unannounced:
                        return None
                    sources: Any = [remote.source for remote in remotes]
                    batch = gather(env_ids, sources, self._observations)
                    registry.hand_out(env_ids)
                    taken = first
                    return batch
        except BaseException:
            with registry.lock:
                registry.take_back(taken)
            raise

    def _wait(self, count: int, deadline: float | None) -> None:
        registry = self._registry
        self._check_open()
        if count > self.max_envs - registry.num_held:
            raise ValueError(
                f"recv asks for {count} rows, but max_envs={self.max_envs}, and "
                f"{registry.num_held} envs await their actions; send those first, or ask for fewer"
            )
        while len(registry.ready) < count:
            left = threading.TIMEOUT_MAX if deadline is None else deadline - time.monotonic()
            if left <= 0:
                raise WaitTimeoutError(f"recv timed out: {self._shortage(count)}")
            if registry.num_envs < count and registry.losses > self._losses_reported:
                self._losses_reported = registry.losses
                logger.warning("recv waits for clients to join: %s", self._shortage(count))
            registry.await_change(min(left, threading.TIMEOUT_MAX))
            self._check_open()

    def _shortage(self, count: int) -> str:
        registry = self._registry
        return (
            f"{len(registry.ready)} of {count} rows are ready; {len(registry.links)} clients are "
            f"connected with {registry.num_envs} envs, and {registry.num_held} await their actions"
        )

    def send(self, actions: Any, env_ids: Indices) -> None:
        """Steps envs that ``recv`` has given.

        After an error nothing was sent, and after Ctrl-C either everything or nothing.
        """
        ids = distinct_ids(env_ids)
        columns = self._actions.split(actions, len(ids)) if ids else []
        if any(column.dtype == object for column in columns):
            # Tried first, so that no client gets its share of a batch that then fails.
            self._actions.write(messages.FromServer().step.actions, columns)
        with self._registry.lock, interrupts_deferred():
            self._check_open()
            self._registry.step([self._held(env_id) for env_id in ids], columns)

    def _held(self, env_id: int) -> RemoteEnv:
        remote = self._registry.remotes.get(env_id)
        if remote is None or remote.status is not EnvStatus.HELD:
            state = remote.status.value if remote else "is unknown"
            raise ValueError(f"env {env_id} {state}; send one action for each row that recv gives")
        return remote

    def reset(
        self, env_ids: Indices = None, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> None:
        """Resets some envs, or all, without waiting. An int seed gives env *i* ``seed + i``.

        A step that ``recv`` has not yet given is dropped. Envs that have left are passed over.
        """
        written, registry = written_options(options), self._registry
        with registry.lock:
            self._check_open()
            chosen = sorted(registry.remotes) if env_ids is None else distinct_ids(env_ids)
            commands = []
            for env_id, own in zip(chosen, seeds_for(seed, chosen), strict=True):
                if not 0 <= env_id < registry.ids_used:
                    raise ValueError(f"env {env_id} is unknown; give ids that recv has given")
                if own is not None and own > _LARGEST_SEED:
                    raise ValueError(f"the seed {own} is too large to send; give one below 2**64")
                if remote := registry.remotes.get(env_id):
                    if not (remote.link.takes_seeds or (own is None and options is None)):
                        raise ValueError(
                            f"env {env_id} speaks PARL's protocol, which carries no seed and no "
                            "options; leave them out"
                        )
                    commands.append((remote, ResetCommand(own, written)))
            with interrupts_deferred():
                registry.reset(commands)

    def shutdown_clients(self, identities: str | Iterable[str] | None = None) -> None:
        """Tells some connected clients, or all, to end. Their episodes end as failures."""
        registry = self._registry
        with registry.lock:
            self._check_open()
            chosen = [identities] if isinstance(identities, str) else identities
            chosen = list(registry.links if chosen is None else chosen)
            if not all(isinstance(identity, str) for identity in chosen):
                raise TypeError(f"{identities!r:.80} are not identities; give keys of clients")
            with interrupts_deferred():
                for identity in chosen:
                    if link := registry.links.get(identity):
                        registry.drop(link, "was told to shut down", None)

    def close(self) -> None:
        """Stops listening. Clients that were not shut down try to connect again."""
        with interrupts_deferred():  # It runs only once, and waits only briefly.
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._registry.is_closed:
            raise ClosedEnvironmentError("the server has been closed; create a new one")


def _checked_limits(limits: Limits, observations: Leaves) -> Limits:
    for name, value in limits._asdict().items():
        whole_number(1).require(name, value)
    check_env_count(limits.max_envs)
    row_bytes = observations.layout.row_bytes
    if not row_bytes < limits.max_message_bytes <= _LARGEST_MESSAGE:
        raise ValueError(
            f"max_message_bytes={limits.max_message_bytes} is not valid: give more than one "
            f"observation's {row_bytes:,} bytes, and less than 2 GiB"
        )
    return Limits(*map(int, limits))
