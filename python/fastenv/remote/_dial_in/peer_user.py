"""Whether the other end of a loopback connection belongs to this process's user."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
import sys
import urllib.parse

import psutil

from fastenv.remote._dial_in.access import Address

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_ESTABLISHED = 4, 20, 1, 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_QUERY = struct.Struct("=BBxxI")  # inet_diag_req_v2: family, protocol, states; a socket id follows
_SOCKET_ID = struct.Struct("!HH16s16sIq")  # ports, addresses, interface, cookie
_ANSWER = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode
_ANY_STATE, _NO_COOKIE = 0xFFFFFFFF, -1


class OwnUserCheck:
    """Asks the system at every call, as a port can pass to another user between two calls."""

    def __init__(self, server: Address) -> None:
        self._server = server.numeric
        self._known_clients: set[psutil.Process] = set()

    def admits(self, peer: str) -> bool:
        """``peer`` is as gRPC gives it, such as "ipv4:127.0.0.1:50312"."""
        client = Address.parse(urllib.parse.unquote(peer).partition(":")[2])
        uid = _owner_of_socket(client, self._server)
        return self._is_own_process(client) if uid is None else uid == os.geteuid()

    def _is_own_process(self, client: Address) -> bool:
        """The slow way, for macOS and for sandboxes that have no netlink."""
        wanted = _endpoint(*client), _endpoint(*self._server)
        known = self._known_clients.copy()
        for process in [*known, *psutil.process_iter()]:
            with contextlib.suppress(psutil.Error):
                if process.uids().effective == os.geteuid() and any(
                    each.raddr and (_endpoint(*each.laddr), _endpoint(*each.raddr)) == wanted
                    for each in process.net_connections("tcp")
                ):
                    if process not in known:
                        self._known_clients = {process, *filter(psutil.Process.is_running, known)}
                    return True
        return False


def _owner_of_socket(local: Address, remote: Address) -> int | None:
    """The uid from Linux's socket table, or None if that has no answer."""
    if sys.platform != "linux":
        return None
    hosts = [_endpoint(*each)[0] for each in (local, remote)]
    family = socket.AF_INET if len(hosts[0]) == 4 else socket.AF_INET6
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY_STATE)
    query += _SOCKET_ID.pack(local.port, remote.port, *hosts, 0, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.connect((0, 0))  # Takes replies from the kernel alone.
            kernel.send(header + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    # A socket that its owner has closed may be listed as root's.
    return int(uid) if state == _TCP_ESTABLISHED and inode else None


def _endpoint(host: str, port: int) -> tuple[bytes, int]:
    ip = ipaddress.ip_address(host)
    return (getattr(ip, "ipv4_mapped", None) or ip).packed, port
