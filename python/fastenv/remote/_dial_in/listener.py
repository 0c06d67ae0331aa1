"""The gRPC server itself: its port, its threads, and who may call what."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import grpc

from fastenv.remote._dial_in import messages
from fastenv.remote._dial_in.access import TOKEN_VARIABLE, Address, has_token, keepalive_options
from fastenv.remote._dial_in.messages import Refusal
from fastenv.remote._dial_in.parl_service import ParlService
from fastenv.remote._dial_in.peer_user import OwnUserCheck
from fastenv.remote._dial_in.registry import Registry, logger
from fastenv.remote._dial_in.streams import StreamService

_CLOSE_SECONDS = 5.0
# Beyond the clients' own calls: room to tell a newcomer why it is refused.
_SPARE_CALLS = 64
_ANOTHER_USER = (
    "this server admits only its own user's processes; give both sides a token, or the server "
    "allow_anonymous=True"
)


class _DaemonExecutor:
    """A thread for each call. Python would wait at exit for those of a ``ThreadPoolExecutor``."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((partial(function, *args), future))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="fastenv-call", daemon=True).start()
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            function, future = job
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            del job, function, future
            self._idle.release()
        self.stop()

    def stop(self) -> None:
        self._jobs.put(None)


class _Router(grpc.GenericRpcHandler):
    """Decides on a call's headers, before any of its messages is read."""

    def __init__(self, token: str | None, streams: StreamService, parl: ParlService | None) -> None:
        self._token = token
        self.own_user: OwnUserCheck | None = None
        play = partial(self._if_admitted, streams.play)
        self._handlers: dict[str, Any] = {
            messages.PLAY: grpc.stream_stream_rpc_method_handler(play),
            messages.PARL_SEND: grpc.stream_unary_rpc_method_handler(
                partial(self._if_admitted, parl.send)
            )
            if parl
            else _refusing("this server needs parl=True for PARL's protocol", "UNIMPLEMENTED"),
        }
        self._unknown = _refusing(f"this server has only {messages.PLAY}", "UNIMPLEMENTED")
        self._unauthenticated = _refusing(
            f"the token is missing or wrong; give the server's in ${TOKEN_VARIABLE} or a file",
            "UNAUTHENTICATED",
        )

    def service(self, handler_call_details: Any) -> Any:
        metadata = handler_call_details.invocation_metadata or ()
        if self._token is not None and not has_token(metadata, self._token):
            return self._unauthenticated
        return self._handlers.get(handler_call_details.method, self._unknown)

    def _if_admitted(self, serve: Callable[..., Any], requests: Any, context: Any) -> Any:
        if self.own_user is not None and not self.own_user.admits(context.peer()):
            _refuse(_ANOTHER_USER, "PERMISSION_DENIED", requests, context)
        return serve(requests, context)


def _refusing(reason: str, code: str) -> Any:
    return grpc.stream_unary_rpc_method_handler(partial(_refuse, reason, code))


def _refuse(reason: str, code: str, _: object, context: grpc.ServicerContext) -> None:
    logger.warning("client %r was refused: %s", context.peer(), reason)
    context.abort(grpc.StatusCode[code], reason)


class Listener:
    def __init__(
        self,
        address: Address,
        registry: Registry,
        streams: StreamService,
        parl: ParlService | None,
        token: str | None,
        credentials: grpc.ServerCredentials | None,
        link_timeout: float,
        *,
        own_user_only: bool,
    ) -> None:
        self._registry, self._parl, self._pid = registry, parl, os.getpid()
        self._threads = _DaemonExecutor()
        router = _Router(token, streams, parl)
        options = [
            # Or two servers could share a port, and each get some of the clients.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", registry.limits.max_message_bytes),
            ("grpc.http2.max_ping_strikes", 0),
            *keepalive_options(link_timeout),
        ]
        self._server = grpc.server(
            self._threads,  # type: ignore[arg-type]
            [router],
            options=options,
            maximum_concurrent_rpcs=2 * registry.limits.max_clients + _SPARE_CALLS,
        )
        try:
            if credentials is None:
                port = self._server.add_insecure_port(str(address.numeric))
            else:
                port = self._server.add_secure_port(str(address.numeric), credentials)
        except RuntimeError:
            raise OSError(
                f"cannot listen on {address}: the port is in use, or the address is not this "
                "machine's; give another, or port 0 for any that is free"
            ) from None
        self.address = address._replace(port=port)
        if own_user_only:
            router.own_user = OwnUserCheck(self.address)
        self._server.start()
        if parl:
            threading.Thread(
                target=parl.drop_silent_clients, name="fastenv-parl-timeouts", daemon=True
            ).start()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked copy has none of the threads.
        registry = self._registry
        with registry.changed:
            registry.is_closed = True
            closed = Refusal("the server has closed", grpc.StatusCode.UNAVAILABLE)
            for link in list(registry.links.values()):
                registry.drop(link, "was let go, as the server closed", closed)
            registry.changed.notify_all()
        try:
            if self._parl:
                self._parl.stop(_CLOSE_SECONDS)
        finally:
            self._server.stop(_CLOSE_SECONDS).wait(2 * _CLOSE_SECONDS)
            self._threads.stop()
