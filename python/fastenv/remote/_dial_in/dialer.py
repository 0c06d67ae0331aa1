"""A client's attempts to reach its server, and the pauses between them."""

from __future__ import annotations

import logging
import random
import time

import grpc

from fastenv.remote._dial_in import access
from fastenv.remote._dial_in.messages import printable

logger = logging.getLogger("fastenv")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
# Trying again would get the same answer.
_FINAL_CODES = {
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.OUT_OF_RANGE,
}


class LinkLost(Exception):
    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(f"{code.name}: {printable(details or '')}")
        self.code = code


class Dialer:
    def __init__(
        self,
        address: access.Address,
        token: str | None,
        credentials: grpc.ChannelCredentials | None,
        retry_for: float | None,
        link_timeout: float,
    ) -> None:
        self.address = address
        self.metadata = access.token_metadata(token)
        self.link_timeout = link_timeout
        self._credentials = credentials
        self._retry_for = retry_for
        self._dialled_at = 0.0
        self._failing_since: float | None = None
        self._pause = _FIRST_PAUSE
        # Not the global generator, which envs in this process may have seeded.
        self._jitter = random.SystemRandom()

    def open(self, ping_timeout: float) -> grpc.Channel:
        """A connection of its own each time, so that gRPC's own back-off never adds to ours."""
        self._dialled_at = time.monotonic()
        options = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.default_authority", str(self.address)),
            ("grpc.max_receive_message_length", -1),
            # Despite its name, this is how long an attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", access.milliseconds(self.link_timeout)),
            *access.keepalive_options(ping_timeout),
        ]
        if self._credentials is None:
            return grpc.insecure_channel(self.address.target, options)
        return grpc.secure_channel(self.address.target, self._credentials, options)

    def succeeded(self) -> None:
        self._failing_since, self._pause = None, _FIRST_PAUSE

    def failed(self, loss: LinkLost) -> None:
        """Raises, or returns when it is time for the next attempt."""
        if loss.code in _FINAL_CODES:
            raise ConnectionRefusedError(f"{self.address} refused this client ({loss})") from None
        now = time.monotonic()
        if now - self._dialled_at > max(2 * self.link_timeout, _LONGEST_PAUSE):
            self.succeeded()  # It was connected, though it was kept waiting for a reply.
        if self._failing_since is None:
            self._failing_since = now
        # Or a restarted server would get all of its clients at the same instant.
        pause = self._pause * self._jitter.uniform(0.5, 1)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if self._retry_for is not None:
            left = self._failing_since + self._retry_for - now
            if left <= 0:
                raise ConnectionError(
                    f"gave up on {self.address} after {self._retry_for:g} s ({loss}); check the "
                    "address and that both sides use TLS or neither, or retry for longer"
                ) from None
            pause = min(pause, left)
        logger.warning("no link to %s (%s); trying again in %.1f s", self.address, loss, pause)
        time.sleep(pause)
