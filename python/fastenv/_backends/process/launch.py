"""Starting a clean interpreter, and talking to the supervisor."""

from __future__ import annotations

import json
import marshal
import math
import os
import select
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

import fastenv._core as _core
from fastenv._common.stopwatch import LOOK_SECONDS, Stopwatch

Message = dict[str, Any]

# The path comes first, so that fastenv is imported from where the script found it. Only numbers
# are written into the command.
_BOOTSTRAP = """\
import marshal, os, sys
os.setpgid(0, 0)
sys.path[:], setup = marshal.loads(os.pread({file}, os.fstat({file}).st_size, 0))
from {module} import main
main(setup, {file}, *{numbers})
"""
_MAX_DESCRIPTORS = 2


def interpreter_command(module: str, setup_file: int, numbers: Sequence[int]) -> list[str]:
    """A command that runs ``main(setup, setup_file, *numbers)`` of the named module."""
    code = _BOOTSTRAP.format(module=module, file=setup_file, numbers=[int(n) for n in numbers])
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code]


def setup_file(payload: bytes) -> BinaryIO:
    """What ``interpreter_command`` reads: the path, and the ``setup`` that ``main`` gets."""
    file = open(_core.anonymous_file(), "wb")  # noqa: SIM115
    file.write(marshal.dumps(([str(each) for each in sys.path if isinstance(each, str)], payload)))
    file.flush()
    return file


class Line:
    """One end of a socket that carries lines of JSON, with descriptors."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._unread = b""
        self._descriptors: list[int] = []

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        data = json.dumps(message).encode() + b"\n"
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        self.socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def receive(self, timeout: float | None, *, wake_on: int | None = None) -> Message | None:
        """Returns None after ``timeout``, or once ``wake_on`` is readable; raises EOFError."""
        clock, limit = Stopwatch(), math.inf if timeout is None else timeout
        poller = select.poll()
        for descriptor in (self.socket.fileno(), wake_on):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        while b"\n" not in self._unread:
            left = max(limit - clock.seconds(), 0)
            ready = dict(poller.poll(1000 * min(left, LOOK_SECONDS)))
            if self.socket.fileno() not in ready:
                if ready or left <= LOOK_SECONDS:
                    return None
                continue
            try:
                data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 20, _MAX_DESCRIPTORS)
            except ConnectionError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._unread += data
            self._descriptors += descriptors
        line, _, self._unread = self._unread.partition(b"\n")
        message: Message = json.loads(line)
        return message

    def take_descriptors(self) -> list[int]:
        taken, self._descriptors = self._descriptors, []
        for descriptor in taken:
            os.set_inheritable(descriptor, False)
        return taken
