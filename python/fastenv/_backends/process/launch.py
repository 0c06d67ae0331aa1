"""Starting a clean interpreter, and talking to the supervisor."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

# The path comes first, so that fastenv is imported from where the caller found it. Only numbers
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
        deadline = None if timeout is None else time.monotonic() + timeout
        poller = select.poll()
        for descriptor in (self.socket.fileno(), wake_on):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        while b"\n" not in self._unread:
            left = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
            if self.socket.fileno() not in dict(poller.poll(left)):
                return None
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
