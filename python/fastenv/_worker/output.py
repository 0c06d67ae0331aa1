"""Getting what envs print out of their worker, even if it is then killed."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import io
import os
import sys
from typing import Any, NoReturn

NO_TERMINAL = (
    "a worker has no terminal for a debugger; set FASTENV_WORKERS=0, or pass workers=0, to run "
    "the envs in the main process"
)
_LINE_BUFFERED = 1  # C's _IOLBF.


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def write_lines_at_once() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError, ValueError):
                stream.reconfigure(line_buffering=True)
    libc = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    libc.setvbuf(stdout, None, _LINE_BUFFERED, ctypes.c_size_t(0))


def explain_breakpoints() -> None:
    """A debugger that the user chose, such as an editor's or a remote one, is left in place."""
    # A Jupyter kernel's own hook and prompt need its sockets, which a fork cannot use.
    is_kernel = str(getattr(input, "__module__", "")).startswith("ipykernel")
    if is_kernel:
        builtins.input = _refuse_prompt
    is_stock = is_kernel or sys.breakpointhook is sys.__breakpointhook__
    if is_stock and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _refuse_prompt


def _refuse_prompt(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"breakpoint() or input() was called, and {NO_TERMINAL}")
