"""The simulators' side: local envs that serve a learner elsewhere."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode

from fastenv._api.pool import Pool
from fastenv._common.options import SECONDS, TIMEOUT, Options, StartMethod, whole_number
from fastenv._common.seeds import hashed
from fastenv.remote._dial_in import access
from fastenv.remote._dial_in.dialer import Dialer, LinkLost, logger
from fastenv.remote._dial_in.local_envs import LocalEnvs
from fastenv.remote._dial_in.messages import check_identity
from fastenv.remote._dial_in.parl_client import ParlClient
from fastenv.remote._dial_in.stream_client import StreamClient

if TYPE_CHECKING:
    from typing_extensions import Unpack

Wrap = Callable[[Any], Any]

# With the env's number added, a seed still fits the 32 bits that old envs take.
_SEED_BITS = 31
_PARL_ID_BITS = 62


def connect(
    address: str | int,
    env_fns: Iterable[Callable[[], Any]],
    *,
    identity: str | None = None,
    seed: int = 0,
    wrappers: Sequence[Wrap] = (),
    token: str | None = None,
    token_file: access.File | None = None,
    tls_ca: access.File | None = None,
    allow_plaintext: bool = False,
    parl: bool = False,
    retry_for: float | None = 600.0,
    link_timeout: float = 60.0,
    start_method: StartMethod | None = None,
    **options: Unpack[Options],
) -> None:
    """Runs envs for the server at ``address``, and returns when that tells it to shut down.

    Whenever the link is lost, it connects again and resets its envs. It raises
    ``ConnectionRefusedError`` if the server will never take it, ``ConnectionError`` if it gives up,
    and whatever an env raises. It ignores proxies. To share a message, a finished row waits for
    others for up to 10 ms, or 1 ms with fewer than two envs per worker.

    Args:
        address: "HOST:PORT", or a port alone for this machine.
        env_fns: One factory per env.
        identity: Its name at the server. The default is the host's name and a random part.
        seed: Mixed with the identity to give the envs' seeds.
        wrappers: Applied to each env, in order.
        token, token_file: The server's token. The default is ``$FASTENV_TOKEN``.
        tls_ca: A PEM file with the server's certificate or its signer's, which turns TLS on.
        allow_plaintext: Lets a token go beyond loopback without TLS.
        parl: Speaks PARL's ``Simulator.Send``.
        retry_for: Seconds without a link until it gives up; None for never.
        link_timeout: Seconds until a server whose machine no longer answers is lost.
        start_method, options: As for ``fastenv.Pool``.
    """
    if identity is None:
        identity = f"{socket.gethostname()}-{os.urandom(4).hex()}"
    check_identity(identity)
    whole_number(0).require("seed", seed)
    SECONDS.check("retry_for", retry_for)
    TIMEOUT.require("link_timeout", link_timeout)
    if not isinstance(wrappers, Sequence) or not all(map(callable, wrappers)):
        raise TypeError(
            f"wrappers={wrappers!r:.80} is not valid: give a list of functions of an env"
        )
    place = access.Address.parse(address)
    if place.port == 0:
        raise ValueError(f"{place} has no port; give the one in the server's address")
    token, credentials = access.find_token(token, token_file), access.client_credentials(tls_ca)
    if token is not None and credentials is None and allow_plaintext is not True:
        access.require_loopback(
            place, "tls_ca= (--tls-ca)", "allow_plaintext=True (--allow-plaintext)"
        )
    dialer = Dialer(place, token, credentials, retry_for, link_timeout)
    if wrappers:
        env_fns = [partial(_wrapped, env_fn, tuple(wrappers)) for env_fn in env_fns]
    mode = AutoresetMode.SAME_STEP if parl else AutoresetMode.NEXT_STEP
    with (
        Pool(env_fns, autoreset_mode=mode, start_method=start_method, **options) as pool,
        closing(LocalEnvs(pool, hashed(f"{seed}:{identity}", _SEED_BITS))) as envs,
    ):
        client = (
            ParlClient(envs, dialer, hashed(identity, _PARL_ID_BITS))
            if parl
            else StreamClient(envs, dialer, identity)
        )
        while True:
            try:
                client.play()
            except LinkLost as loss:
                dialer.failed(loss)
            else:
                logger.info("%s told this client to shut down", place)
                return


def _wrapped(env_fn: Callable[[], Any], wrappers: Sequence[Wrap]) -> Any:
    env = env_fn()
    for wrap in wrappers:
        env = wrap(env)
    return env
