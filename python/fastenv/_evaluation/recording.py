"""Episodes, written as a Minari dataset."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from fastenv._common.episode import Episode
from fastenv._common.interrupts import interrupts_deferred
from fastenv._common.packaging import needs_extra
from fastenv._evaluation.report import Trajectory
from fastenv._spaces.layout import Layout, spell, walk

with needs_extra("record=", "minari", '"minari[hdf5]" pillow'):
    import minari
    import PIL  # noqa: F401
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.serialization import serialize_space

    from fastenv._evaluation.dataset_writer import DatasetWriter


class Recorder:
    """Nothing is written before ``create``."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(os.path.abspath(folder))
        self._writer: DatasetWriter | None = None
        try:
            parse_dataset_id(self._folder.name)
        except (TypeError, ValueError):
            raise ValueError(
                f"record={os.fspath(folder)!r} is not valid: the folder's name is the dataset's "
                'id, so give letters, digits, "-" and "_", and a version, as in "data/expert-v0"'
            ) from None
        self._require_new()

    def _require_new(self) -> None:
        if self._folder.exists() and (self._folder.is_file() or any(self._folder.iterdir())):
            raise FileExistsError(
                f"{self._folder} already exists, and record= overwrites nothing; give another "
                "name or version"
            )

    def create(self, played: tuple[Space[Any], Space[Any]], env_spec: str | None) -> None:
        for name, space in zip(("observation", "action"), played, strict=True):
            _check_storable(name, space)
        self._layouts = [Layout(space) for space in played]
        metadata = {"dataset_id": self._folder.name, "minari_version": minari.__version__}
        if env_spec:
            metadata["env_spec"] = env_spec
        self._require_new()
        self._writer = DatasetWriter(self._folder / "data", played, metadata)

    def add(self, episode: Episode, trajectory: Trajectory) -> None:
        is_last = np.arange(1, episode.length + 1) == episode.length
        columns = {
            "observations": _stacked(self._layouts[0], trajectory.observations),
            "actions": _stacked(self._layouts[1], trajectory.actions),
            "rewards": np.array(trajectory.rewards, np.float64),
            "terminations": is_last & episode.terminated,
            "truncations": is_last & episode.truncated,
        }
        attributes = {
            name: value
            for name in ("seed", "task", "success")
            if (value := getattr(episode, name, None)) is not None
        }
        assert self._writer is not None
        with interrupts_deferred():  # Or Ctrl-C would lose a finished episode.
            self._writer.add(columns, attributes)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def _check_storable(name: str, space: Space[Any]) -> None:
    for path, part in walk(space):
        try:
            serialize_space(part)
        except NotImplementedError:
            raise TypeError(
                f"Minari cannot store {spell(name, path)}, whose space is {part}; "
                "turn it into arrays or text with a wrapper"
            ) from None
        parent: Any = space
        for key in path:
            is_name = isinstance(key, str) and key not in ("", ".") and "/" not in key
            if isinstance(parent, spaces.Dict) and not is_name:
                raise TypeError(
                    f"Minari cannot store {spell(name, path)} under the key {key!r}; "
                    'rename it with a wrapper, to text with no "/"'
                )
            parent = parent[key]


def _stacked(layout: Layout, steps: list[list[Any]]) -> Any:
    columns = zip(layout.leaves, zip(*steps, strict=True), strict=True)
    return layout.observation(
        [list(each) if leaf.dtype is None else np.array(each) for leaf, each in columns]
    )
