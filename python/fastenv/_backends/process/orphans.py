"""The processes that envs started, once their worker has gone."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from fastenv._common.limits import CLOSE_SECONDS
from fastenv._common.stopwatch import Stopwatch
from fastenv._worker.main import WORKER_VARIABLE, worker_mark
from fastenv._worker.report import Status

if TYPE_CHECKING:
    import psutil

# Between SIGTERM and SIGKILL: enough to remove a lock file, and no more.
GRACE_SECONDS = 0.2
_CLOCK_ERROR_SECONDS = 2.0  # Of a process's creation time.


def signal_orphans(supervisor_pid: int, worker_pids: Collection[int], number: int) -> bool:
    """Signals what dead workers left, and returns whether there was anything."""
    import psutil

    found = False
    for pid in worker_pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not psutil.pid_exists(pid):  # Or else the number, and the group, are another's.
                os.killpg(pid, number)
                found = True
    # One that has left the group still bears the mark. While the supervisor lives, it adopts them.
    marks = {worker_mark(supervisor_pid, pid) for pid in worker_pids}
    is_supervisor = os.getpid() == supervisor_pid
    for process in psutil.Process().children(True) if is_supervisor else psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(WORKER_VARIABLE) in marks:
                process.send_signal(number)
                found = True
    return found


class ClosedWorkers:
    """Watches what workers that closed their envs have left running. For the supervisor."""

    def __init__(self) -> None:
        self._workers: dict[int, tuple[Status, Stopwatch]] = {}
        self.awaited: list[str] = []  # As of the last ``poll``.

    def add(self, pid: int, status: Status) -> None:
        self._workers[pid] = status, Stopwatch()

    def __bool__(self) -> bool:
        return bool(self._workers)

    def poll(self) -> list[int]:
        """Returns the workers that have left only servers, whose time to stop is up."""
        import psutil

        left: dict[int, list[psutil.Process]] = {pid: [] for pid in self._workers}
        for process in psutil.Process().children() if left and has_children() else ():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                group = os.getpgid(process.pid)
                mark = process.environ().get(WORKER_VARIABLE, "").rpartition("-")[2]
                owner = group if group in left or not mark.isdigit() else int(mark)
                left.get(owner, []).append(process)
        self.awaited, overdue = [], []
        for pid, processes in left.items():
            status, clock = self._workers[pid]
            is_late = clock.seconds() > CLOSE_SECONDS
            finishing = [name for each in processes if (name := _if_finishing(each, status))]
            self.awaited += finishing
            if not processes or (is_late and not finishing):
                del self._workers[pid]
                overdue += [pid] if processes else []
        return overdue


def _if_finishing(process: psutil.Process, status: Status) -> str | None:
    """Its name, unless it is a server: started with its env, and never told to stop."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        age = process.create_time() - status.ready_at
        is_later = age > 0 if abs(age) > _CLOCK_ERROR_SECONDS else process.pid > status.ready_pid
        # A pipe from the worker has just been closed, as ffmpeg's is when a video is complete.
        if is_later or process.pid in status.signalled or _reads_a_pipe(process.pid):
            return f"{process.name()} (pid {process.pid}), which an env started"
    return None


def _reads_a_pipe(pid: int) -> bool:
    return stat.S_ISFIFO(os.stat(f"/proc/{pid}/fd/0").st_mode)


def end_all_descendants() -> None:
    import psutil

    kill_at = time.monotonic() + GRACE_SECONDS
    give_up_at = kill_at + GRACE_SECONDS
    asked: set[int] = set()
    while _reap_all() and time.monotonic() < give_up_at:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.terminate()
        time.sleep(0.005)


def has_children() -> bool:
    if not hasattr(os, "waitid"):
        return True
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _reap_all() -> bool:
    """Returns whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass
    except ChildProcessError:
        return False
    return True
