"""Ending the processes that envs started, once their worker has gone."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from fastenv.shards.worker import WORKER_VARIABLE

# Between SIGTERM and SIGKILL: enough to remove a lock file, and no more.
GRACE_SECONDS = 0.2


def signal_strays_of(worker_pid: int, number: signal.Signals) -> bool:
    """Signals what a dead worker left, and returns whether there was anything."""
    found = False
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker_pid, number)
        found = True
    # One that has left the group is our descendant still, and has the variable.
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.environ().get(WORKER_VARIABLE) == str(worker_pid):
                process.send_signal(number)
                found = True
    return found


def end_all_descendants() -> None:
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
