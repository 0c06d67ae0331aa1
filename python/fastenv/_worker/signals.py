"""What a worker and its supervisor do about signals."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

# What schedulers send to every process of a job before they end it.
WARNING_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGXCPU)
# What a handler may call, and still be said only to set a flag.
_HARMLESS_CALLS = frozenset({"set", "add", "append", "print", "info", "warning"})

Handlers = dict[int, Any]


def trapped_by(pid: int) -> int:
    """A bit for each signal that this process handles or ignores now, the lowest for signal 1."""
    with contextlib.suppress(OSError):
        masks = re.findall(r"Sig(?:Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        return sum(int(mask, 16) for mask in masks) & (2**31 - 1)
    return 0


def take_handlers() -> Handlers:
    """Removes the script's handlers from this fork of it, and returns them."""
    signal.set_wakeup_fd(-1)
    handlers: Handlers = {signal.SIGCHLD: signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL}
    for number in signal.valid_signals():
        if callable(handler := signal.getsignal(number)):
            handlers[number] = handler
    for each in handlers:
        signal.signal(each, signal.SIG_DFL)
    return handlers


def ignore_interrupts() -> None:
    """Ctrl-C is the main process's to handle. Programs inherit SIG_IGN, but not a handler."""
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def outlive_warnings(
    main_pid: int, trapped_at_start: int, handlers: Handlers, end: Callable[[int], None] = die_of
) -> None:
    """Lives through the signals that the script traps, so that it can still save its envs.

    The script's handler runs here only if it just sets a flag, or says so. Any other may exit, or
    write this process's old copy of the model over a checkpoint.
    """
    own_pid = os.getpid()

    def handle(number: int, frame: types.FrameType | None) -> None:
        is_trapped = (trapped_at_start | trapped_by(main_pid)) >> (number - 1) & 1
        if os.getpid() != own_pid:  # An env's fork, which the env must be able to terminate.
            die_of(number)
        elif _only_sets_flags(handlers.get(number)):
            handlers[number](number, frame)
        elif not is_trapped and number not in handlers:
            end(number)

    for number in WARNING_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handle)


def _only_sets_flags(handler: Any) -> bool:
    import dis

    function = getattr(handler, "__func__", handler)
    if not isinstance(function, types.FunctionType):
        return False
    calls = 0  # Those that are not accounted for by a harmless name.
    for instruction in dis.get_instructions(function):
        operation = instruction.opname
        if operation in ("IMPORT_NAME", "RAISE_VARARGS", "MAKE_FUNCTION"):
            return False
        calls += operation.startswith("CALL")
        is_named = operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
        calls -= is_named and instruction.argval in _HARMLESS_CALLS
    return calls <= 0
