"""Addresses, tokens and certificates, as the server and the client both read them."""

from __future__ import annotations

import codecs
import hashlib
import hmac
import ipaddress
import os
import re
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

TOKEN_VARIABLE = "FASTENV_TOKEN"
_LONGEST_TOKEN = 1024
_LONGEST_TOKEN_FILE = 2**16
_LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(
    r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})", re.ASCII
)

File = str | os.PathLike[str]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, address: str | int) -> Address:
        """With no host, it is on loopback."""
        match = _ADDRESS.fullmatch(str(address).strip())
        if match and int(match["port"]) < 2**16:
            parsed = cls(match["ipv6"] or match["host"] or _LOOPBACK, int(match["port"]))
            if not match["ipv6"] or isinstance(parsed._ip, ipaddress.IPv6Address):
                return parsed
        raise ValueError(
            f"the address {address!r:.80} is not valid: give HOST:PORT, as in 10.0.0.5:7000 or "
            "[::1]:7000, or a port alone for this machine"
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def _ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(_LOOPBACK if self.host == "localhost" else self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self._ip is not None and self._ip.is_loopback

    @property
    def numeric(self) -> Address:
        """Without "localhost", which a resolver could map to anything."""
        return self._replace(host=_LOOPBACK) if self.host == "localhost" else self

    @property
    def target(self) -> str:
        """Only a name is looked up."""
        scheme = "dns:///" if self._ip is None else f"ipv{self._ip.version}:"
        return f"{scheme}{self.numeric}"


def find_token(token: str | None, token_file: File | None) -> str | None:
    """No message here may show any part of a token."""
    if token is not None and token_file is not None:
        raise ValueError("token= and token_file= are the same setting; give only one")
    if token_file is not None:
        source, token = f"the token file {token_file}", _read_token_file(Path(token_file))
    elif token is not None:
        source = "token="
        if not isinstance(token, str):
            raise TypeError(f"token= is a {type(token).__name__}; give text")
    elif (token := os.environ.get(TOKEN_VARIABLE)) is not None:
        source = f"${TOKEN_VARIABLE}"
    else:
        return None
    token = token.strip()
    if not token:
        problem = "is empty"
    elif len(token.splitlines()) > 1:
        problem = "has more than one line"
    elif len(token) > _LONGEST_TOKEN:
        problem = f"is longer than {_LONGEST_TOKEN} characters"
    elif token[0] in "\"'" or token.startswith(f"{TOKEN_VARIABLE}="):
        problem = "starts with a quote or a variable's name"
    elif not re.fullmatch(r"[!-~]+", token):
        problem = "has a space, or a character that is not printable ASCII"
    else:
        return token
    raise ValueError(
        f"{source} {problem}; give the token alone, as `openssl rand -hex 32` prints it"
    )


def _read_token_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST_TOKEN_FILE)
    except OSError as error:
        # Not the name: it may be a token that was given in a file's place.
        raise OSError(error.errno, f"the token file cannot be read: {error.strerror}") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")


def require_loopback(address: Address, tls_option: str, opt_out: str) -> None:
    """For a side that has a token and no TLS."""
    if not address.is_loopback:
        raise ValueError(
            f"the token (from token=, token_file= or ${TOKEN_VARIABLE}) would cross the network in "
            f"clear at {address}; give {tls_option} or, on a network that you trust, {opt_out}"
        )


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return () if token is None else (("authorization", f"Bearer {token}"),)


def has_token(metadata: Iterable[tuple[str, Any]], token: str) -> bool:
    given = str(dict(metadata).get("authorization", ""))
    # Digests have one length, so the time shows neither the token's length nor its characters.
    return hmac.compare_digest(_digest(given), _digest(f"Bearer {token}"))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def server_credentials(cert: File | None, key: File | None) -> grpc.ServerCredentials | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ValueError("TLS needs both tls_cert= and tls_key=; give both or neither")
    pair = _read_pem(key), _read_pem(cert)
    try:
        # gRPC would only say that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise ValueError(
            f"{cert} and {key} are not a certificate and its key ({error}); give PEM files "
            "saved as UTF-8, with no passphrase"
        ) from None
    return grpc.ssl_server_credentials([pair])


def client_credentials(authority: File | None) -> grpc.ChannelCredentials | None:
    if authority is None:
        return None
    certificates = _read_pem(authority)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
    except ssl.SSLError:
        raise ValueError(
            f"{authority} holds no certificate; give the server's, or its signer's, as a PEM file "
            "saved as UTF-8"
        ) from None
    return grpc.ssl_channel_credentials(certificates)


def _read_pem(path: File) -> bytes:
    """gRPC stumbles on a BOM, which a file joined from several may have before each part."""
    return Path(path).read_bytes().replace(codecs.BOM_UTF8, b"")


def milliseconds(seconds: float) -> int:
    """Within what gRPC's options hold, even when doubled."""
    return int(min(max(seconds * 1000, 1), 2**29))


def keepalive_options(link_timeout: float) -> list[tuple[str, int]]:
    """gRPC's own threads answer pings, so a peer whose Python is busy still does."""
    third = milliseconds(link_timeout / 3)
    return [
        ("grpc.keepalive_time_ms", third),
        ("grpc.keepalive_timeout_ms", 2 * third),
        ("grpc.http2.ping_timeout_ms", 2 * third),
        ("grpc.http2.max_pings_without_data", 0),
    ]
