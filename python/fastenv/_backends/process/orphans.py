"""Ending the processes that envs started, once their worker has gone."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

from fastenv._worker.main import WORKER_VARIABLE, worker_mark

# Between SIGTERM and SIGKILL: enough to remove a lock file, and no more.
GRACE_SECONDS = 0.2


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


def end_all_descendants() -> None:
    import psutil

    kill_at = time.monotonic() + GRACE_SECONDS
    give_up_at = kill_at + GRACE_SECONDS
    asked: set[int] = set()
    while _has_children() and time.monotonic() < give_up_at:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process.pid not in asked:
                    asked.add(process.pid)
                    process.terminate()
        time.sleep(0.005)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass
    except ChildProcessError:
        return False
    return True
