"""Whether what has been imported can be shared with forked workers."""

from __future__ import annotations

import os
import random
import sys
import warnings

import numpy as np

from fastenv._worker.output import flush_output

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def fork() -> int:
    """Forks, without the warning about threads or a second copy of buffered output."""
    flush_output()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


class ForkCheck:
    """Made before the imports, and asked after them."""

    def __init__(self) -> None:
        import psutil  # Not at the top, where it would be a fifth of `import fastenv`.

        self._process = psutil.Process()
        self._descriptors = self._process.num_fds()
        self._modules = set(sys.modules)

    def is_safe(self) -> bool:
        # Forks would share an open file's position, or a connection. CUDA opens devices too.
        return (
            self._process.num_fds() <= self._descriptors
            and not self._made_generator()
            and not self._started_threads()
        )

    def _started_threads(self) -> bool:
        if self._process.num_threads() > 1:
            # OpenBLAS stops its pool at a fork, and starts it again when it is needed.
            if (pid := fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
        return bool(self._process.num_threads() > 1)

    def _made_generator(self) -> bool:
        """Whether a user's module has a generator, whose stream every fork would repeat."""
        libraries = (sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib")
        for name in set(sys.modules) - self._modules:
            names = getattr(sys.modules[name], "__dict__", {})
            file = names.get("__file__")
            if not isinstance(file, str) or file.startswith(libraries) or "-packages" in file:
                continue
            values = list(names.values())
            values += [
                attribute
                for value in values
                if isinstance(value, type) and value.__module__ == name
                for attribute in vars(value).values()
            ]
            if any(isinstance(value, _GENERATORS) for value in values):
                return True
        return False
