"""The main process's handle on worker processes and their supervisor."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import pickle
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import fastenv._core as _core
from fastenv._backends.process import orphans, supervisor
from fastenv._backends.process.forking import THREAD_CAPS, fork
from fastenv._backends.process.inheritance import Inheritance
from fastenv._backends.process.launch import Line, Message, interpreter_command, setup_file
from fastenv._common import pickling
from fastenv._common.errors import WorkerError
from fastenv._common.stopwatch import Stopwatch
from fastenv._worker.building import Preloaded
from fastenv._worker.script_streams import unseeded_generators

_ANSWER_SECONDS = 10.0
# Of a close's time limit, this much is kept for ending what is left by force.
_FORCE_SECONDS = 0.6
# So that the garbage collector cannot close a dropped batch's socket before the batch itself.
_connected: set[SupervisorClient] = set()


class Ending(NamedTuple):
    exitcode: int | None
    stack: str
    loss: str = "was lost along with the process that supervises it"  # If it has no exit code.


class Worker(Protocol):
    """A process that steps envs, on any machine."""

    pid: int
    channel: _core.Channel

    @property
    def name(self) -> str:
        """How to find it, for messages."""

    def end(self, *, is_stuck: bool) -> Ending:
        """Reports on a worker that has died or is stuck. Afterwards it writes nothing more."""

    def retire(self, grace: float) -> None:
        """Lets it close its envs and leave. It has ``grace`` seconds to begin that."""

    def resident_bytes(self) -> int:
        """0 if it has gone, which the next request will show."""


@dataclass
class LocalWorker:
    pid: int
    channel: _core.Channel
    supervisor_client: SupervisorClient

    @property
    def name(self) -> str:
        return f"pid {self.pid}"

    def end(self, *, is_stuck: bool) -> Ending:
        answer = self.supervisor_client.ask({"do": "end", "pid": self.pid, "is_stuck": is_stuck})
        self.supervisor_client.worker_pids.discard(self.pid)
        return Ending(answer["exitcode"], answer["stack"]) if answer else Ending(None, "")

    def retire(self, grace: float) -> None:
        self.channel.hang_up()
        self.supervisor_client.ask({"do": "retire", "pid": self.pid, "grace": grace})
        self.supervisor_client.worker_pids.discard(self.pid)

    def resident_bytes(self) -> int:
        import psutil

        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self.pid).memory_info().rss)
        return 0


class SupervisorClient:
    """One supervisor. Its workers are started, ended and closed through it."""

    def __init__(self, slots_file: int) -> None:
        self._slots_file = slots_file
        self._line: Line | None = None
        self._pid: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._exitcode: int | None = None
        self._is_ready = False
        self._ids = itertools.count(1)
        self.worker_pids: set[int] = set()

    def launch(self, inheritance: Inheritance, environ: Mapping[str, str], *, forks: bool) -> None:
        caps = {} if "OMP_NUM_THREADS" in {**os.environ, **environ} else THREAD_CAPS
        with setup_file(pickle.dumps(inheritance)) as setup, self._connection() as far_end:
            passed = (far_end.fileno(), self._slots_file)
            self._popen = subprocess.Popen(
                interpreter_command(supervisor.__name__, setup.fileno(), (*passed, forks)),
                stdin=subprocess.DEVNULL,
                pass_fds=(setup.fileno(), *passed),
                env={**caps, **os.environ, **environ},
            )
            self._pid = self._popen.pid

    def launch_by_fork(self, preloaded: Preloaded) -> None:
        pickling.register_classes_before_fork()
        preloaded = dataclasses.replace(preloaded, unseeded_generators=unseeded_generators())
        _core.end_openmp_threads()  # A fork lacks them, and would wait for them for ever.
        # The fork lets go of every batch's files, this one's too.
        with self._connection() as far_end, open(os.dup(self._slots_file), "rb") as slots:
            self._pid = fork()
            if self._pid == 0:
                self.abandon()
                pickling.inherit_classes_after_fork()
                supervisor.main_after_fork(Line(far_end), slots.fileno(), preloaded)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        """Gives the supervisor's socket. Ctrl-C waits until that process can ignore it."""
        near_end, far_end = socket.socketpair()
        for end in (near_end, far_end):
            end.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
        self._line = Line(near_end)
        _connected.add(self)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with far_end:
                yield far_end
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def await_ready(self, timeout: float | None) -> bool:
        assert self._line is not None
        try:
            self._is_ready = self._line.receive(timeout) is not None
        except EOFError:
            self._await_exit(1.0)
            raise WorkerError(
                f"the process that starts the workers ended with status {self._exitcode} while "
                "it imported the envs' modules; its error output says why",
                pid=self._pid,
                exitcode=self._exitcode,
                call="construction",
            ) from None
        return self._is_ready

    @property
    def is_alive(self) -> bool:
        return self._is_ready and not self._await_exit(0)

    def start_worker(
        self, env_ids: range, home_cpu: int, environ: Mapping[str, str]
    ) -> LocalWorker:
        near_end, far_end = socket.socketpair()
        with near_end, far_end, open(_core.anonymous_file(), "rb") as file:
            channel = _core.Channel(False, file.fileno(), near_end.fileno(), self._slots_file)
            place = (env_ids.start, len(env_ids), home_cpu)
            answer = self.ask(
                {"do": "start", "place": place, "environ": dict(environ)},
                (file.fileno(), far_end.fileno()),
            )
        if answer is None:
            raise WorkerError("the process that starts the workers has ended", env_ids=env_ids)
        if "errno" in answer:
            raise OSError(answer["errno"], f"cannot start a worker: {answer['problem']}")
        self.worker_pids.add(answer["pid"])
        return LocalWorker(answer["pid"], channel, self)

    def ask(self, message: Message, descriptors: Sequence[int] = ()) -> Message | None:
        """Returns None if the supervisor has gone. One that does not answer is killed."""
        line, number = self._line, next(self._ids)
        if line is None:
            return None
        with contextlib.suppress(EOFError, ConnectionError):
            line.send({"id": number, **message}, descriptors)
            # Skips the answers to questions that Ctrl-C cut short.
            while (answer := line.receive(_ANSWER_SECONDS)) is not None:
                if answer["id"] == number:
                    return answer
        self._kill()
        return None

    def close(self, timeout: float | None) -> bool:
        """Hang up on the workers first. Returns whether all of them ended by themselves."""
        grace = None if timeout is None else max(timeout - _FORCE_SECONDS, timeout / 2)
        if (line := self._line) is not None and self._is_ready:  # Another thread may close too.
            with contextlib.suppress(OSError):
                line.send({"do": "close", "timeout": grace})
        elif timeout is not None and self._is_ready and not self._await_exit(timeout):
            self._kill()  # It was told to wait for ever, by a close that Ctrl-C cut short.
            return False
        self.abandon()
        if self._is_ready:
            self._await_exit(math.inf if grace is None else grace + _FORCE_SECONDS - 0.1)
        self._kill()
        return self._exitcode != supervisor.KILLED_WORKERS

    def abandon(self) -> None:
        line, self._line = self._line, None
        _connected.discard(self)
        if line is not None:
            line.socket.close()

    def forget(self) -> None:
        """For a fork of the main process, to which the supervisor does not belong."""
        self.abandon()
        self._pid = None
        if self._popen is not None:
            self._popen.returncode = 0

    def _kill(self) -> None:
        if self._pid is not None and not self._await_exit(0):
            # Before it is ready, its group holds whatever its imports started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
            os.kill(self._pid, signal.SIGKILL)
            self._await_exit(0.5)
        if self._pid is not None and self._exitcode not in (0, supervisor.KILLED_WORKERS):
            # It had no chance to clear up after its workers.
            orphans.signal_orphans(self._pid, self.worker_pids, signal.SIGKILL)
        self.worker_pids.clear()

    def _await_exit(self, seconds: float) -> bool:
        clock = Stopwatch()
        while self._pid is not None and self._exitcode is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # The program reaps its children itself.
                pid, status = self._pid, 0
            if pid != 0:
                self._exitcode = os.waitstatus_to_exitcode(status)
                if self._popen is not None:
                    self._popen.returncode = self._exitcode
            elif clock.seconds() >= seconds:
                return False
            else:
                time.sleep(0.001 if clock.seconds() < 1 else 0.02)
        return True
