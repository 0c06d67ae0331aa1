"""A process that holds one contender.

Apart, contenders share no heap, imports or forks; one that crashes or hangs takes no other with
it; and nothing that an env prints reaches the command's standard output.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from fastenv.cli.bench.steppers import Sample, Timed
from fastenv.cli.errors import CommandError, describe, one_line

_BOOTSTRAP = """\
import sys
descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from fastenv.cli.bench.contender_process import serve
serve(int(descriptor))
"""
_STDERR = 2
# Wakes the workers and refills the caches that the previous contender used.
_LEAD_IN_SHARE = 0.1


class ContenderError(Exception):
    """The contender raised, died or ran out of time."""


class ContenderProcess:
    """Starts at once, and builds in the background an object that has ``close``."""

    def __init__(self, build: Callable[[], Any], *, shows_output: bool) -> None:
        self.warnings: list[str] = []
        message = cloudpickle.dumps(build)
        self._connection, theirs = multiprocessing.Pipe()
        output = _STDERR if shows_output else subprocess.DEVNULL
        with theirs:
            # In a session of its own, Ctrl-C does not reach it, and its orphans can be found.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send(message)

    def wait_until_built(self, timeout: float) -> None:
        self._reply(timeout)

    def memory_bytes(self) -> int:
        """Over the process and its descendants, with a page that they share counted once."""
        return sum(
            map(_data_bytes, [self._process.pid, *(each.pid for each in self._descendants())])
        )

    def ask(self, function: Callable[[Any], Any], timeout: float, expected: float = 0) -> Any:
        """Calls ``function`` on the built object. ``timeout`` runs from the ``expected`` end."""
        self._send(cloudpickle.dumps(function))
        return self._reply(timeout, after=expected)

    def take_turn(self, seconds: float, timeout: float) -> Sample:
        expected = seconds * (1 + _LEAD_IN_SHARE)
        sample: Sample = self.ask(partial(_timed_turn, seconds), timeout, expected)
        return sample

    def _send(self, message: bytes) -> None:
        # If the process has ended, the wait for its reply says so.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(message)

    def _reply(self, timeout: float, after: float = 0) -> Any:
        try:
            if not self._connection.poll(after + timeout):
                raise ContenderError(f"no answer in {timeout:g} s (--timeout allows more)")
            reply, warned = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ContenderError(self._cause_of_death()) from None
        self.warnings += warned
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        if status is not None and status < 0:
            return f"its process was killed ({signal.strsignal(-status)})"
        return f"its process ended with status {status}"

    def _descendants(self) -> list[psutil.Process]:
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self._process.pid).children(recursive=True)
        return []

    @staticmethod
    def stop_all(processes: Sequence[ContenderProcess], grace_seconds: float) -> None:
        """Lets each close its envs for ``grace_seconds`` seconds, then kills whatever is left."""
        deadline = time.monotonic() + grace_seconds
        descendants = []
        try:
            for process in processes:
                descendants += process._descendants()  # noqa: SLF001
                process._connection.close()  # noqa: SLF001
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process._process.wait(max(deadline - time.monotonic(), 0))  # noqa: SLF001
        finally:
            for process in processes:
                descendants += process._descendants()  # noqa: SLF001
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process._process.pid, signal.SIGKILL)  # noqa: SLF001
                process._process.wait()  # noqa: SLF001
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()


def _timed_turn(seconds: float, timed: Timed) -> Sample:
    start_at = time.perf_counter() + seconds * _LEAD_IN_SHARE
    rate = float(timed.steps_per_second(start_at, start_at + seconds))
    taken = max(time.perf_counter() - start_at, seconds)
    return Sample(rate, taken, getattr(timed, "details", dict)())


def _data_bytes(pid: int) -> int:
    # Without libraries, whose share moves whenever another process starts or ends.
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
        if sizes := re.findall(r"^Pss_(?:Anon|Shmem): +(\d+) kB", text, re.MULTILINE):
            return 1024 * sum(map(int, sizes))
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_full_info().uss
    return 0


def serve(descriptor: int) -> None:
    """The child's side. It ends when the other side hangs up."""
    connection = Connection(descriptor)
    # A worker that held this end would hide the process's death.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    warned: list[str] = []
    warnings.showwarning = lambda message, *_, **__: warned.append(one_line(str(message)))

    def reply(value: Any) -> None:
        with contextlib.suppress(ConnectionError):
            connection.send((value, warned))
        warned.clear()

    try:
        with contextlib.closing(connection.recv()()) as built:
            reply(None)
            while (function := _next_request(connection)) is not None:
                try:
                    reply(function(built))
                except Exception as error:
                    # Reported before the close, in which a broken peer may hang.
                    reply(_failure(error))
    except Exception as error:
        reply(_failure(error))


def _next_request(connection: Connection) -> Any:
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return None


def _failure(error: Exception) -> ContenderError:
    if not isinstance(error, CommandError) or error.__cause__:
        traceback.print_exception(error)
    if isinstance(error, (EOFError, BrokenPipeError, ConnectionResetError)):
        return ContenderError(f"one of its processes ended ({describe(error)})")
    return ContenderError(describe(error))
