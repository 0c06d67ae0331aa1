"""The process that starts a batch's workers, hears how they end, and outlives none of them.

It imports what the factories need once, and forks the workers from itself. It runs no env, so it
is always free to notice that the caller has gone and to end a worker that is stuck.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import gc
import os
import pickle
import signal
import socket
import time
import traceback
from dataclasses import dataclass
from typing import NoReturn

import fastenv._core as _core
from fastenv._backends.process import orphans
from fastenv._backends.process.forking import ForkCheck, fork
from fastenv._backends.process.launch import Line, Message, interpreter_command
from fastenv._worker import main as worker
from fastenv._worker.main import Post, Preloaded

# Exit status when a worker had to be killed while it closed.
KILLED_WORKERS = 3

_ORPHAN_GRACE_SECONDS = 1.5
_LOOK_SECONDS = 0.25
_STACK_SECONDS = 0.25
_MAX_STACK_BYTES = 32_000
_NO_REPORT: Message = {"exitcode": None, "stack": ""}


@dataclass
class _Child:
    stack_file: int
    channel_socket: socket.socket
    exitcode: int | None = None
    kill_at: float | None = None

    def note_exit(self, status: int) -> None:
        self.exitcode = os.waitstatus_to_exitcode(status)
        # The caller must hear of it even if an env's own fork holds the socket open.
        with contextlib.suppress(OSError):
            self.channel_socket.shutdown(socket.SHUT_RDWR)

    def close_files(self) -> None:
        os.close(self.stack_file)
        self.channel_socket.close()


def main(setup: bytes, setup_file: int, control: int, slots_file: int, may_fork: int) -> NoReturn:
    """The start of a supervisor in a clean interpreter."""
    for descriptor in (setup_file, control, slots_file):
        os.set_inheritable(descriptor, False)
    line = Line(socket.socket(fileno=control))
    _take_charge_of_signals()
    os.environ[worker.WORKER_VARIABLE] = worker.worker_mark(os.getpid(), os.getpid())
    supervisor = Supervisor(line, slots_file, setup_file)
    supervisor.run(_preload(setup, line) if may_fork else None)


def main_after_fork(line: Line, slots_file: int, preloaded: Preloaded) -> NoReturn:
    """The start of a supervisor that is a fork of the caller."""
    try:
        os.setpgid(0, 0)
        atexit._clear()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _take_charge_of_signals()
        Supervisor(line, slots_file).run(preloaded)
    finally:
        os._exit(1)


def _take_charge_of_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # Outside the terminal's foreground group, writing to it may otherwise stop a process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    worker.ignore_interrupts()


def _preload(setup: bytes, line: Line) -> Preloaded | None:
    """Imports what the workers need. Returns None if they cannot be forked from the result."""
    # An import may hang. The caller is silent until we report, so SIGIO can only mean its end.
    flags = fcntl.fcntl(line.socket, fcntl.F_GETFL)
    fcntl.fcntl(line.socket, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(line.socket, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        line.receive(0)
    except EOFError:
        os._exit(0)
    check = ForkCheck()
    gc.disable()  # Imports make no garbage to speak of, and collections slow them.
    specs = pickle.loads(setup).install()
    gc.freeze()
    gc.enable()
    fcntl.fcntl(line.socket, fcntl.F_SETFL, flags)
    return Preloaded(specs) if check.is_safe() else None


class Supervisor:
    def __init__(self, line: Line, slots_file: int, setup_file: int = -1) -> None:
        self._line = line
        self._slots_file = slots_file
        self._preloaded: Preloaded | None = None
        self._first_environ = dict(os.environ)
        self._setup_file = setup_file
        self._caller = os.getppid()
        self._children: dict[int, _Child] = {}
        self._wake, self._waker = socket.socketpair()
        self._was_terminated = False
        self._is_closing = False
        self._killed_any = False
        self._orphans_due: dict[int, float] = {}
        self._last_report: Message = {}

    def run(self, preloaded: Preloaded | None) -> NoReturn:
        """Forks workers if there is a ``preloaded`` for them, and spawns them otherwise."""
        self._preloaded = preloaded
        grace = _ORPHAN_GRACE_SECONDS
        try:
            self._prepare()
            grace = self._serve()
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            self._close(grace)
            worker.exit_process(KILLED_WORKERS if self._killed_any else 0)

    def _prepare(self) -> None:
        _core.adopt_orphans()
        gc.freeze()  # A collection in a fork would write to, and so copy, every inherited page.
        self._wake.setblocking(False)
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_was_terminated", True))

    def _serve(self) -> float:
        """Returns how long the workers have to close their envs."""
        self._line.send({"id": 0})
        # The parent is checked because a fork of the caller may hold its socket open.
        while os.getppid() == self._caller and not self._was_terminated:
            message = self._line.receive(_LOOK_SECONDS, wake_on=self._wake.fileno())
            self._reap()
            if message is None:
                continue
            if message["do"] == "close":
                return float(message["grace"])
            answer = {"start": self._start, "end": self._end, "retire": self._retire}
            self._line.send({"id": message["id"], **answer[message["do"]](message)})
        return _ORPHAN_GRACE_SECONDS

    def _start(self, message: Message) -> Message:
        channel = self._line.take_descriptors()
        stack_file = None
        try:
            if len(channel) != 2:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            stack_file = _core.anonymous_file()
            post = Post._make([*message["place"], *channel, self._slots_file, stack_file])
            pid = fork()
            if pid == 0:
                self._become_worker(post, message["environ"])
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # The worker does this too, but perhaps too late for us.
            self._children[pid] = _Child(stack_file, socket.socket(fileno=channel.pop()))
            return {"pid": pid}
        except OSError as error:
            if stack_file is not None:
                os.close(stack_file)
            return {"errno": error.errno, "problem": error.strerror}
        finally:
            for descriptor in channel:
                os.close(descriptor)

    def _become_worker(self, post: Post, environ: dict[str, str]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            atexit._clear()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for end in (self._line.socket, self._wake, self._waker):
                end.close()
            for child in self._children.values():
                child.close_files()
            if self._preloaded is not None:
                worker.run(post, self._preloaded)
            _core.die_with_parent()
            for descriptor in (self._setup_file, *post.descriptors):
                os.set_inheritable(descriptor, True)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, worker.STACK_SIGNAL])
            command = interpreter_command(worker.__name__, self._setup_file, post)
            os.execve(command[0], command, self._first_environ | environ)
        except BaseException:
            os.write(post.stack_file, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)

    def _end(self, message: Message) -> Message:
        """Reports on a worker that has died or, if it is stuck, on where; then it is gone."""
        pid = message["pid"]
        child = self._children.get(pid)
        if child is None:  # Asked again after Ctrl-C.
            return self._last_report if self._last_report.get("pid") == pid else _NO_REPORT
        if message["is_stuck"] and child.exitcode is None:
            os.kill(pid, worker.STACK_SIGNAL)
            self._await_stack(child)
        else:
            self._await_exit(child, 0.5)
        self._kill(pid)
        self._await_exit(child, 1.0)
        stack = os.pread(child.stack_file, _MAX_STACK_BYTES, 0).decode(errors="replace")
        # A replacement may need the port or the device that a simulator still holds.
        while pid in self._orphans_due:
            time.sleep(0.01)
            self._reap()
        child.kill_at = 0.0
        self._last_report = {"pid": pid, "exitcode": child.exitcode, "stack": stack.strip()}
        return self._last_report

    def _retire(self, message: Message) -> Message:
        """Lets a worker that has been hung up on leave in its own time."""
        if child := self._children.get(message["pid"]):
            child.kill_at = time.monotonic() + message["grace"]
        return {}

    def _await_stack(self, child: _Child) -> None:
        deadline = time.monotonic() + _STACK_SECONDS
        size = 0
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if size == (size := os.fstat(child.stack_file).st_size) != 0:
                return

    def _await_exit(self, child: _Child, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._reap()
        while child.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.001)
            self._reap()

    def _kill(self, pid: int) -> None:
        # Until we have reaped it, the pid cannot belong to anyone else.
        if pid in self._children and self._children[pid].exitcode is None:
            os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake.recv(4096)
        dead = []
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
                if ended[0] in self._children:
                    self._children[ended[0]].note_exit(ended[1])
                    dead.append(ended[0])
        if not self._is_closing:
            self._sweep(dead)
        for pid, child in list(self._children.items()):
            if child.kill_at is not None and child.exitcode is not None:
                self._children.pop(pid).close_files()
            elif child.kill_at is not None and time.monotonic() > child.kill_at:
                self._kill(pid)

    def _sweep(self, dead: list[int]) -> None:
        """Asks what these workers left to go, and kills what was asked a while ago."""
        now = time.monotonic()
        if dead and orphans.signal_orphans(os.getpid(), dead, signal.SIGTERM):
            self._orphans_due |= dict.fromkeys(dead, now + orphans.GRACE_SECONDS)
        if due := [pid for pid, moment in self._orphans_due.items() if moment <= now]:
            orphans.signal_orphans(os.getpid(), due, signal.SIGKILL)
            for pid in due:
                del self._orphans_due[pid]

    def _close(self, grace: float) -> None:
        self._is_closing = True
        deadline = time.monotonic() + grace
        for child in list(self._children.values()):
            self._await_exit(child, deadline - time.monotonic())
        for pid, child in self._children.items():
            self._killed_any |= child.exitcode is None
            if child.exitcode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGTERM)  # Reaches its children where none is adopted.
            self._kill(pid)
        orphans.end_all_descendants()
