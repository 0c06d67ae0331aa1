"""Keeping what an env has logged when its factory runs again and would write over it."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import inspect
import io
import itertools
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from fastenv._common.signatures import layers_of

_thread = threading.local()  # Has the ``replacement`` that it is starting.
_by_layer: dict[int, Replacement] = {}


def find_logs(env: Any) -> tuple[str, ...]:
    """The files that the env's layers hold open in mode "w" or "x", and the prefixes of its videos.

    It looks at each layer's attributes, and at theirs, which is where SB3's Monitor has its file.
    """
    paths = [str(_video_prefix(recorder)) for recorder in _video_recorders(env)]
    found = layers_of(env)
    for _ in range(2):
        found = [value for each in found for value in _attributes(each)]
        for each in found:
            mode = str(getattr(each, "mode", "")) if issubclass(type(each), io.IOBase) else ""
            if mode.startswith(("w", "x")):
                name = getattr(each, "name", None)
                if isinstance(name, (str, os.PathLike)) and os.path.isfile(name):
                    paths.append(os.path.abspath(name))
    return tuple(dict.fromkeys(paths))


def open_for_writing() -> set[str]:
    """The files that the process only writes, and not by appending. It finds native code's too."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(int(link.name), fcntl.F_GETFL)
            if flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY and link.is_file():
                found.add(str(link.readlink()))
    return found


def move_aside(paths: Iterable[str], part: int) -> dict[Path, Path]:
    """Renames ``0.monitor.csv`` to the likes of ``part1.0.monitor.csv``, which SB3 also loads."""
    files = filter(Path.is_file, map(Path, paths))
    return {path: path.rename(_free_name(path, part)) for path in files}


def _free_name(path: Path, part: int) -> Path:
    names = (path.with_name(f"part{number}.{path.name}") for number in itertools.count(part))
    return next(name for name in names if not name.exists())


class Replacement:
    """Copies aside each file that a rebuilt env opens in mode "w", unless it is no log."""

    def __init__(self, part: int) -> None:
        self.part = part
        self._copies: dict[Path, Path | None] = {}  # For each file that it has opened.
        _watch_opens()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """A copy stays only if it has more lines than the block leaves, unlike one of settings."""
        _thread.replacement, earlier = self, set(self._copies)
        try:
            yield
        finally:
            _thread.replacement = None
            for path in self._copies.keys() - earlier:
                with contextlib.suppress(OSError):
                    if (copy := self._copies[path]) and _count_lines(copy) <= _count_lines(path):
                        copy.unlink()

    def watch(self, env: Any) -> None:
        """Also covers what the env's methods open later, until ``forget``."""
        _by_layer.update(dict.fromkeys(map(id, layers_of(env)), self))

    def before_overwrite(self, path: Path) -> None:
        if path not in self._copies:
            self._copies[path] = None
            if path.is_file() and path.stat().st_size:
                self._copies[copy := _free_name(path, self.part)] = None  # Copying opens it too.
                with contextlib.suppress(PermissionError):  # Such as a device's setting under /sys.
                    self._copies[path] = Path(shutil.copy(path, copy))
        elif earlier := self._copies[path]:  # The env writes over its own too.
            earlier.unlink(missing_ok=True)
            self._copies[path] = None


def forget(env: Any) -> None:
    for layer in layers_of(env) if _by_layer else ():
        _by_layer.pop(id(layer), None)


@functools.cache
def _watch_opens() -> None:
    """A hook cannot be removed, so only a process that has rebuilt an env gets it."""
    sys.addaudithook(_before_open)


def _before_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or "w" not in (arguments[1] or "") or isinstance(arguments[0], int):
        return
    replacement, frame = getattr(_thread, "replacement", None), inspect.currentframe()
    while replacement is None and _by_layer and (frame := frame and frame.f_back):
        replacement = _by_layer.get(id(frame.f_locals.get("self")))
    if replacement is not None:
        replacement.before_overwrite(Path(os.fsdecode(arguments[0])).absolute())


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)


def move_back_unreplaced(moved: dict[Path, Path]) -> None:
    """For the factories that choose a new name each time."""
    for path, aside in moved.items():
        if not path.exists():
            aside.rename(path)


def rename_videos(env: Any, part: int) -> None:
    """A new RecordVideo counts episodes from 0 again, so it needs a prefix of its own."""
    for recorder in _video_recorders(env):
        pattern = glob.escape(str(_video_prefix(recorder)))
        free = next(n for n in itertools.count(part) if not glob.glob(f"{pattern}-part{n}-*"))
        recorder.name_prefix += f"-part{free}"


def _attributes(value: Any) -> Iterable[Any]:
    """Without ``getattr``, which a proxy would send to its server."""
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    return own.values()


def _video_recorders(env: Any) -> list[Any]:
    return [layer for layer in layers_of(env) if isinstance(layer, gym.wrappers.RecordVideo)]


def _video_prefix(recorder: Any) -> Path:
    return Path(recorder.video_folder, recorder.name_prefix)
