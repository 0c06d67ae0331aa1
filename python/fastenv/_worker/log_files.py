"""Keeping what an env has logged when its factory runs again and would write over it."""

from __future__ import annotations

import contextlib
import functools
import glob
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

# Its ``copies`` are those of the block of ``keeping_overwritten`` that this thread is in.
_watch = threading.local()


def find_logs(env: Any) -> tuple[str, ...]:
    """The files that the env's layers hold open in mode "w" or "x", and the prefixes of its videos.

    It looks at each layer's attributes, and at theirs, which is where SB3's Monitor has its file.
    """
    paths = [str(_video_prefix(recorder)) for recorder in _video_recorders(env)]
    found = layers_of(env)
    for _ in range(2):
        found = [value for each in found for value in _attributes(each)]
        for each in found:
            if issubclass(type(each), io.IOBase) and str(getattr(each, "mode", ""))[:1] in (
                "w",
                "x",
            ):
                name = getattr(each, "name", None)
                if isinstance(name, (str, os.PathLike)) and os.path.isfile(name):
                    paths.append(os.path.abspath(name))
    return tuple(dict.fromkeys(paths))


def move_aside(paths: Iterable[str], part: int) -> dict[Path, Path]:
    """Renames ``0.monitor.csv`` to the likes of ``part1.0.monitor.csv``, which SB3 also loads."""
    files = filter(Path.is_file, map(Path, paths))
    return {path: path.rename(_free_name(path, part)) for path in files}


def _free_name(path: Path, part: int) -> Path:
    names = (path.with_name(f"part{number}.{path.name}") for number in itertools.count(part))
    return next(name for name in names if not name.exists())


@contextlib.contextmanager
def keeping_overwritten(part: int) -> Iterator[None]:
    """Copies aside each file that the block opens in mode "w", for logs that no layer holds open.

    A copy stays only if it has more lines than the block leaves, unlike a file of settings.
    """
    _watch_opens()
    copies: dict[Path, Path] = {}
    _watch.copies = copies, part
    try:
        yield
    finally:
        _watch.copies = None
        for path, copy in copies.items():
            with contextlib.suppress(OSError):
                if _count_lines(copy) <= _count_lines(path):
                    copy.unlink()


@functools.cache
def _watch_opens() -> None:
    """A hook cannot be removed, so only a process that has rebuilt an env gets it."""
    sys.addaudithook(_before_open)


def _before_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not (watched := getattr(_watch, "copies", None)):
        return
    (name, mode, _), (copies, part) = arguments, watched
    if "w" not in (mode or "") or isinstance(name, int):
        return
    path = Path(os.fsdecode(name)).absolute()
    if path in copies or not path.is_file() or not path.stat().st_size:
        return
    _watch.copies = None  # Copying opens files too.
    try:
        with contextlib.suppress(PermissionError):  # Such as a device's setting under /sys.
            copies[path] = Path(shutil.copy(path, _free_name(path, part)))
    finally:
        _watch.copies = watched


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
