"""Keeping what an env has logged when its factory runs again and would write over it."""

from __future__ import annotations

import glob
import io
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym

from fastenv._common.signatures import layers_of


def find_logs(env: Any) -> tuple[str, ...]:
    """The files that the env's layers hold open in mode "w", and the prefixes of its videos.

    It looks at each layer's attributes, and at theirs, which is where SB3's Monitor has its file.
    """
    paths = [str(_video_prefix(recorder)) for recorder in _video_recorders(env)]
    found = layers_of(env)
    for _ in range(2):
        found = [value for each in found for value in _attributes(each)]
        for each in found:
            if issubclass(type(each), io.IOBase) and getattr(each, "mode", "") in ("w", "wt", "wb"):
                name = getattr(each, "name", None)
                if isinstance(name, (str, os.PathLike)) and os.path.isfile(name):
                    paths.append(os.path.abspath(name))
    return tuple(dict.fromkeys(paths))


def move_aside(paths: Iterable[str], part: int) -> dict[Path, Path]:
    """Renames ``0.monitor.csv`` to the likes of ``part1.0.monitor.csv``, which SB3 also loads."""
    moved = {}
    for path in filter(Path.is_file, map(Path, paths)):
        names = (path.with_name(f"part{number}.{path.name}") for number in itertools.count(part))
        moved[path] = path.rename(next(name for name in names if not name.exists()))
    return moved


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
