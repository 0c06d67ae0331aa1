"""Writes a Minari dataset that opens after a kill at any moment, or a full disk.

An HDF5 file that is changed in place can be spoiled as a whole, so none is. Each episode gets a
file of its own, and the main file, which is replaced by a rename, links to them. ``close`` joins
them into the one file that Minari itself would have written.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import h5py
from gymnasium import Space
from minari.dataset.minari_storage import MinariStorage

_MAIN_FILE, _METADATA_FILE, _EPISODE_FOLDER = "main_data.hdf5", "metadata.json", "episodes"


class DatasetWriter:
    """``folder`` is the dataset's data folder, and must not exist."""

    def __init__(
        self, folder: Path, spaces: tuple[Space[Any], Space[Any]], metadata: dict[str, Any]
    ) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._episode_bytes = 0
        self._links = io.BytesIO()
        h5py.File(self._links, "w", track_order=True).close()
        draft = folder.with_name(f".{folder.name}.new")
        draft.mkdir(parents=True)
        try:
            # JPEG, Minari's default for images, would change the observations.
            MinariStorage.new(draft, *spaces, jpeg_encoding=False).update_metadata(metadata)
            self._metadata = MinariStorage.read_raw_metadata(draft) | {"dataset_size": 0.0}
            (draft / _MAIN_FILE).write_bytes(self._links.getvalue())
            (draft / _EPISODE_FOLDER).mkdir()
            draft.rename(folder)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def add(self, columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> None:
        """``columns`` has the observations, actions, rewards, terminations and truncations."""
        number, steps = self._metadata["total_episodes"], len(columns["rewards"])
        name, episode = f"episode_{number}", io.BytesIO()
        with h5py.File(episode, "w") as file:
            group = file.create_group(name)
            group.attrs.update(attributes, id=number, total_steps=steps)
            _write_columns(group, columns)
        with h5py.File(self._links, "r+") as file:
            file[name] = h5py.ExternalLink(_file_of(name), name)
        self._episode_bytes += len(episode.getbuffer())
        metadata = self._metadata | {
            "total_episodes": number + 1,
            "total_steps": self._metadata["total_steps"] + steps,
            "dataset_size": round(self._episode_bytes / 1e6, 1),
        }
        # In this order: readers take as many episodes as the metadata counts.
        for path, content in (
            (_file_of(name), episode.getvalue()),
            (_MAIN_FILE, self._links.getvalue()),
            (_METADATA_FILE, json.dumps(metadata).encode()),
        ):
            with _replacing(self._folder / path) as new:
                new.write(content)
        self._metadata = metadata

    def close(self) -> None:
        """Where the disk has no room to join the episodes, they stay as linked files."""
        if os.getpid() != self._pid:
            return  # The parent process is still adding to them.
        with contextlib.suppress(OSError):
            with _replacing(self._folder / _MAIN_FILE) as new:
                self._join_episodes(new)
                os.fsync(new.fileno())  # The other copy is about to be deleted.
            shutil.rmtree(self._folder / _EPISODE_FOLDER)

    def _join_episodes(self, new: BinaryIO) -> None:
        target = _DeferredErrorFile(new.fileno())
        with h5py.File(target, "w", track_order=True) as joined:
            for number in range(self._metadata["total_episodes"]):
                name = f"episode_{number}"
                with h5py.File(self._folder / _file_of(name), "r") as file:
                    file.copy(name, joined)
                if target.error:
                    break
        if target.error:
            raise target.error


class _DeferredErrorFile(io.FileIO):
    """Keeps a write's error from HDF5, which cannot close a file after one, and may crash."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "r+", closefd=False)
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        left = memoryview(data)
        try:
            while left:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


def _file_of(episode_name: str) -> str:
    return f"{_EPISODE_FOLDER}/{episode_name}.hdf5"


def _write_columns(group: Any, columns: Mapping[str, Any]) -> None:
    """In the layout of Minari's dataset standard."""
    for key, column in columns.items():
        if isinstance(column, tuple):
            column = {f"_index_{index}": part for index, part in enumerate(column)}
        if isinstance(column, dict):
            _write_columns(group.create_group(key), column)
        elif isinstance(column, list):
            group.create_dataset(key, data=column, dtype=h5py.string_dtype(), maxshape=(None,))
        else:
            group.create_dataset(key, data=column, maxshape=(None, *column.shape[1:]))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of ``path`` if the block ends without an error."""
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w+b") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
