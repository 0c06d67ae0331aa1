"""The process that starts a batch's workers, hears how they end, and outlives none of them.

It is a fork of the main process, or a clean interpreter that imports what the factories need, and
it forks the workers from itself. It runs no env, so a worker that it starts days later sees the
same program, and it is always free to end a worker that is stuck.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import gc
import math
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from typing import NoReturn

import fastenv._core as _core
from fastenv._backends.process import orphans
from fastenv._backends.process.forking import (
    ForkCheck,
    become_main_thread,
    fork,
    limit_maths_threads,
)
from fastenv._backends.process.launch import Line, Message, interpreter_command
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._common.stopwatch import LOOK_SECONDS, Stopwatch
from fastenv._worker import main as worker
from fastenv._worker import signals
from fastenv._worker.building import Preloaded
from fastenv._worker.main import WorkerConfig
from fastenv._worker.report import Report
from fastenv._worker.script_streams import unseeded_generators

# Exit status when a worker had to be killed while it closed.
KILLED_WORKERS = 3

_ORPHANED_SECONDS = 1.5  # For envs to close once the main process has gone.
_SLOW_CLOSE_SECONDS = 2.0
_STACK_SECONDS = 0.25
_NO_REPORT: Message = {"exitcode": None, "stack": ""}


@dataclass
class _Child:
    report: Report
    channel_socket: socket.socket
    exitcode: int | None = None
    # Runs from when it is dismissed. It is killed after `grace` seconds, unless it is closing.
    dismissal: Stopwatch | None = None
    grace: float = 0.0

    def dismiss(self, grace: float) -> None:
        if self.dismissal is None:
            self.dismissal, self.grace = Stopwatch(), grace

    @property
    def is_overdue(self) -> bool:
        is_late = self.dismissal is not None and self.dismissal.seconds() > self.grace
        return is_late and not self.report.read_status().closing

    def note_exit(self, status: int) -> None:
        self.exitcode = os.waitstatus_to_exitcode(status)
        # The main process must hear of it even if an env's own fork holds the socket open.
        with contextlib.suppress(OSError):
            self.channel_socket.shutdown(socket.SHUT_RDWR)

    def close_files(self) -> None:
        os.close(self.report.descriptor)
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
    """The start of a supervisor that is a fork of the main process."""
    try:
        os.setpgid(0, 0)
        atexit._clear()
        become_main_thread()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        preloaded.handlers = _take_charge_of_signals()
        limit_maths_threads()
        Supervisor(line, slots_file).run(preloaded)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _take_charge_of_signals() -> signals.Handlers:
    handlers = signals.take_handlers()
    # Outside the terminal's foreground group, writing to it may otherwise stop a process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signals.ignore_interrupts()
    return handlers


def _preload(setup: bytes, line: Line) -> Preloaded | None:
    """Imports what the workers need. Returns None if they cannot be forked from the result."""
    # An import may hang. The main process is silent until we report, so SIGIO means its end.
    flags = fcntl.fcntl(line.socket, fcntl.F_GETFL)
    fcntl.fcntl(line.socket, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(line.socket, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        line.receive(0)
    except EOFError:
        os._exit(0)
    check = ForkCheck()
    gc.disable()  # Imports make no garbage to speak of, and collections slow them.
    preloaded: Preloaded = pickle.loads(setup).install()
    preloaded.unseeded_generators = unseeded_generators()
    gc.enable()
    fcntl.fcntl(line.socket, fcntl.F_SETFL, flags)
    return preloaded if check.is_safe() else None


class Supervisor:
    def __init__(self, line: Line, slots_file: int, setup_file: int = -1) -> None:
        self._line = line
        self._slots_file = slots_file
        self._preloaded: Preloaded | None = None
        self._first_environ = dict(os.environ)
        self._setup_file = setup_file
        self._main_pid = os.getppid()
        self._trapped_signals = signals.trapped_by(self._main_pid)
        self._children: dict[int, _Child] = {}
        self._wake, self._waker = socket.socketpair()
        self._was_terminated = False
        self._is_closing = False
        self._killed_any = False
        self._closed_workers = orphans.ClosedWorkers()
        self._orphans_due: dict[int, float] = {}
        self._last_report: Message = {}

    def run(self, preloaded: Preloaded | None) -> NoReturn:
        """Forks workers if there is a ``preloaded`` for them, and spawns them otherwise."""
        self._preloaded = preloaded
        timeout: float | None = _ORPHANED_SECONDS
        try:
            self._prepare()
            timeout = self._serve()
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            self._close(timeout)
            worker.exit_process(KILLED_WORKERS if self._killed_any else 0)

    def _prepare(self) -> None:
        _core.adopt_orphans()
        gc.freeze()  # A collection in a fork would write to, and so copy, every inherited page.
        self._wake.setblocking(False)
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signals.outlive_warnings(
            self._main_pid,
            self._trapped_signals,
            dict.fromkeys(self._preloaded.handlers if self._preloaded else ()),
            end=lambda _: setattr(self, "_was_terminated", True),
        )

    def _is_abandoned(self) -> bool:
        """The parent is checked because a fork of the main process may hold its socket open."""
        return os.getppid() != self._main_pid or self._was_terminated

    def _serve(self) -> float | None:
        """Returns how long the workers have to close their envs. None is for ever."""
        self._line.send({"id": 0})
        while not self._is_abandoned():
            message = self._line.receive(LOOK_SECONDS, wake_on=self._wake.fileno())
            self._reap()
            if message is None:
                continue
            if message["do"] == "close":
                timeout: float | None = message["timeout"]
                return timeout
            answer = {"start": self._start, "end": self._end, "retire": self._retire}
            self._line.send({"id": message["id"], **answer[message["do"]](message)})
        return _ORPHANED_SECONDS

    def _start(self, message: Message) -> Message:
        channel = self._line.take_descriptors()
        report_file = None
        try:
            if len(channel) != 2:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            report_file = _core.anonymous_file()
            files = *channel, self._slots_file, report_file
            config = WorkerConfig._make(
                [*message["place"], *files, self._main_pid, self._trapped_signals]
            )
            pid = fork()
            if pid == 0:
                self._become_worker(config, message["environ"])
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # The worker does this too, but perhaps too late for us.
            self._children[pid] = _Child(Report(report_file), socket.socket(fileno=channel.pop()))
            return {"pid": pid}
        except OSError as error:
            if report_file is not None:
                os.close(report_file)
            return {"errno": error.errno, "problem": error.strerror}
        finally:
            for descriptor in channel:
                os.close(descriptor)

    def _become_worker(self, config: WorkerConfig, environ: dict[str, str]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            atexit._clear()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for end in (self._line.socket, self._wake, self._waker):
                end.close()
            for child in self._children.values():
                child.close_files()
            if self._preloaded is not None:
                worker.run(config, self._preloaded)
            _core.die_with_parent()
            for descriptor in (self._setup_file, *config.descriptors):
                os.set_inheritable(descriptor, True)
            signal.pthread_sigmask(
                signal.SIG_BLOCK, [signal.SIGINT, signals.STACK_SIGNAL, *signals.WARNING_SIGNALS]
            )
            command = interpreter_command(worker.__name__, self._setup_file, config)
            os.execve(command[0], command, self._first_environ | environ)
        except BaseException:
            Report(config.report_file).write_stack(traceback.format_exc())
        finally:
            os._exit(1)

    def _end(self, message: Message) -> Message:
        """Reports on a worker that has died or, if it is stuck, on where; then it is gone."""
        pid = message["pid"]
        child = self._children.get(pid)
        if child is None:  # Asked again after Ctrl-C.
            return self._last_report if self._last_report.get("pid") == pid else _NO_REPORT
        if message["is_stuck"] and child.exitcode is None:
            os.kill(pid, signals.STACK_SIGNAL)
            self._await_stack(child)
        else:
            self._await_exit(child, 0.5)
        self._kill(pid)
        self._await_exit(child, 1.0)
        stack = child.report.read_stack()
        # A replacement may need the port or the device that a simulator still holds.
        while pid in self._orphans_due:
            time.sleep(0.01)
            self._reap()
        child.dismiss(0.0)
        self._last_report = {"pid": pid, "exitcode": child.exitcode, "stack": stack.strip()}
        return self._last_report

    def _retire(self, message: Message) -> Message:
        """Lets a worker that has been hung up on leave in its own time."""
        if child := self._children.get(message["pid"]):
            child.dismiss(message["grace"])
        return {}

    def _await_stack(self, child: _Child) -> None:
        deadline = time.monotonic() + _STACK_SECONDS
        size = 0
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if size == (size := len(child.report.read_stack())) != 0:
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
                if (child := self._children.get(ended[0])) is not None:
                    child.note_exit(ended[1])
                    if child.exitcode == 0 and (status := child.report.read_status()).closing:
                        self._closed_workers.add(ended[0], status)
                    else:
                        dead.append(ended[0])
        for pid, child in list(self._children.items()):
            if child.exitcode is None and child.is_overdue:
                self._killed_any |= self._is_closing
                self._kill(pid)
            elif child.exitcode is not None and child.dismissal is not None:
                self._children.pop(pid).close_files()
        if not (self._is_closing and self._children):  # One search then serves all workers.
            dead += self._closed_workers.poll()
        self._sweep(dead)

    def _sweep(self, dead: list[int]) -> None:
        """Asks what these workers left to go, and kills what was asked a while ago."""
        now = time.monotonic()
        if dead and orphans.signal_orphans(os.getpid(), dead, signal.SIGTERM):
            self._orphans_due |= dict.fromkeys(dead, now + orphans.GRACE_SECONDS)
        if due := [pid for pid, moment in self._orphans_due.items() if moment <= now]:
            orphans.signal_orphans(os.getpid(), due, signal.SIGKILL)
            for pid in due:
                del self._orphans_due[pid]

    def _close(self, timeout: float | None) -> None:
        """With no timeout, only a worker that has not begun to close has a time limit."""
        self._is_closing = True
        for child in self._children.values():
            child.dismiss(CLOSE_SECONDS if timeout is None else timeout)
        clock, limit, told = Stopwatch(), math.inf if timeout is None else timeout, ""
        self._reap()
        while (self._children or self._closed_workers) and clock.seconds() < limit:
            if self._is_abandoned():
                limit = min(limit, clock.seconds() + _ORPHANED_SECONDS)
            elif clock.seconds() > _SLOW_CLOSE_SECONDS and timeout is None:
                told = self._tell_what_is_awaited(told)
            waker = select.poll()
            waker.register(self._wake, select.POLLIN)
            waker.poll(1000 * min(0.05, max(limit - clock.seconds(), 0)))
            self._reap()
        self._killed_any |= bool(self._children or self._closed_workers.awaited)
        for pid in self._children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGTERM)  # Reaches its children where none is adopted.
            self._kill(pid)
        orphans.end_all_descendants()

    def _tell_what_is_awaited(self, told: str) -> str:
        """Says it once, until that is over."""
        statuses = (child.report.read_status() for child in self._children.values())
        awaited = [each.closing for each in statuses if each.closing]
        awaited = awaited or self._closed_workers.awaited
        if not awaited or told in awaited:
            return told
        others = f", and {len(awaited) - 1} more" if len(awaited) > 1 else ""
        with contextlib.suppress(OSError, ValueError):
            text = f"fastenv: waiting for {awaited[-1]}{others}. Ctrl-C stops the wait."
            print(text, file=sys.stderr, flush=True)
        return awaited[-1]
