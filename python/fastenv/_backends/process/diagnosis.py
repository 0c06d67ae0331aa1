"""Saying what became of a worker, and what to do about it."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastenv._common.errors import EnvTimeoutError, WorkerError, name_envs
from fastenv._core import Activity, Channel
from fastenv._worker.failure import describe

if TYPE_CHECKING:
    from fastenv._backends.process.supervisor_client import Worker

_HOGGING_SECONDS = 0.1
_RESTART_HINT = 'To carry on after such failures, pass on_failure="restart".'
_SIGNAL_HINTS = {
    signal.SIGKILL: (
        "Unless someone killed it, that is the out-of-memory killer: look in `dmesg` or the job's "
        "log, and use fewer envs or, if they leak, recycle_above_bytes=."
    ),
    signal.SIGSEGV: "That is a crash in native code, most likely the simulator's.",
    signal.SIGABRT: "Native code gave up; its own message is in the error output.",
}


def culprit_on(channel: Channel) -> tuple[int, Activity]:
    _, env_id, activity = running = channel.running()
    # Among async envs, one that keeps the CPU is to blame before the one that has waited longest.
    if activity is not Activity.IDLE:
        time.sleep(_HOGGING_SECONDS)
    if activity is Activity.IDLE or channel.running() != running:
        _, env_id, activity = channel.progress()
    return env_id, activity


def _last_call(worker: Worker, call_name: str) -> tuple[int | None, str | None]:
    env_id, activity = culprit_on(worker.channel)
    return (None, None) if activity is Activity.IDLE else (env_id, describe(activity, call_name))


def _message(lines: list[str], call: str | None, stack: str) -> str:
    hints = [] if call == "construction" else [_RESTART_HINT]
    return " ".join(lines + hints) + (f"\n\n{stack}" if stack else "")


def death_of(worker: Worker, env_ids: Sequence[int], call_name: str) -> WorkerError:
    exitcode, stack, how = worker.end(is_stuck=False)
    env_id, call = _last_call(worker, call_name)
    hints = []
    if exitcode is not None and exitcode >= 0:
        how = f"exited with status {exitcode}"
    elif exitcode is not None:
        known = -exitcode in tuple(signal.Signals)
        how = f"was killed by {signal.Signals(-exitcode).name if known else f'signal {-exitcode}'}"
        hints = [hint for number, hint in _SIGNAL_HINTS.items() if number == -exitcode]
    if env_id is not None:
        how += f" while env {env_id} was in {call}"
    elif exitcode is not None:  # Or else its last report may be old.
        how += " between calls"
    lines = [f"the worker of {name_envs(env_ids)} ({worker.name}) {how}.", *hints]
    return WorkerError(
        _message(lines, call, stack),
        env_ids=env_ids,
        pid=worker.pid,
        exitcode=exitcode,
        env_id=env_id,
        call=call,
        stack=stack,
    )


def stall_of(
    worker: Worker, env_ids: Sequence[int], call_name: str, seconds: float
) -> EnvTimeoutError:
    env_id, call = _last_call(worker, call_name)
    exitcode, stack, _ = worker.end(is_stuck=True)
    who = f"the worker of {name_envs(env_ids)}" if env_id is None else f"env {env_id}"
    what = "did not respond" if call is None else f"did not finish {call}"
    lines = [
        f"{who} {what} within env_timeout={seconds:g} s, so its process ({worker.name}) was "
        "ended. Raise env_timeout if the env is merely slow."
    ]
    return EnvTimeoutError(
        _message(lines, call, stack),
        env_ids=env_ids,
        pid=worker.pid,
        exitcode=exitcode,
        env_id=env_id,
        call=call,
        stack=stack,
    )
