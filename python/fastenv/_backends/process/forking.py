"""When a process can be forked, and what that takes."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import warnings
from pathlib import Path

from fastenv._worker.output import flush_output

CUDA = "CUDA"
# Each worker has one CPU, so a pool of threads in it would only contend with the others.
THREAD_CAPS = dict.fromkeys(
    (
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
    ),
    "1",
)
# Runtimes that hang or crash in a fork once they have started, by their threads and devices.
_RUNTIMES = {
    "OpenGL": r"llvmpipe|/dev/dri/|/dev/nvidia-modeset",
    "JAX or TensorFlow": r"tf_",
    "gRPC": r"grpc|event_engine|default-executo",
    "a Rust thread pool": r"polars-|rayon",
    CUDA: r"/dev/(nvidia|kfd|dxg)",
}


def live_runtime(process: Path = Path("/proc/self")) -> str | None:
    """What has started in this process that a fork of it could not use. CUDA comes last."""
    if sys.platform == "darwin":
        return "macOS's system libraries"
    signs = []
    for entry in (*process.glob("task/*/comm"), *process.glob("fd/*")):
        with contextlib.suppress(OSError):  # It has just gone.
            signs.append(os.readlink(entry) if entry.is_symlink() else entry.read_text())
    own_name = (process / "comm").read_text()  # Unnamed threads have the program's name.
    for runtime, pattern in _RUNTIMES.items():
        if any(re.match(pattern, sign) for sign in signs if sign != own_name):
            return runtime
    return None


def fork() -> int:
    """Forks, without the warning about threads or a second copy of buffered output."""
    flush_output()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def become_main_thread() -> None:
    """In a fork of any thread, so that it waits at its exit for the threads that envs start."""
    # They would be daemons if it is one, and an executor would fail as it tried to join it.
    threading.current_thread()._daemonic = False  # type: ignore[attr-defined]
    if executors := sys.modules.get("concurrent.futures.thread"):
        executors._threads_queues.clear()


def limit_maths_threads() -> None:
    """In a fork of the main process: for libraries that are loaded, and those that will be."""
    from threadpoolctl import threadpool_limits

    if "OMP_NUM_THREADS" in os.environ:
        return
    os.environ.update({**THREAD_CAPS, **os.environ})
    threadpool_limits(1)
    for module in ("torch", "numexpr"):
        if set_threads := getattr(sys.modules.get(module), "set_num_threads", None):
            set_threads(1)


class ForkCheck:
    """Whether imports can be shared with forks. Made before them, and asked after them."""

    def __init__(self) -> None:
        import psutil  # Not at the top, where it would be a fifth of `import fastenv`.

        self._process = psutil.Process()
        self._descriptors = self._process.num_fds()

    def is_safe(self) -> bool:
        # Forks would share an open file's position, or a connection. CUDA opens devices too.
        return self._process.num_fds() <= self._descriptors and not self._started_threads()

    def _started_threads(self) -> bool:
        if self._process.num_threads() > 1:
            # OpenBLAS stops its pool at a fork, and starts it again when it is needed.
            if (pid := fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
        return bool(self._process.num_threads() > 1)
