"""A batch's saved state, and its file.

A file is a header (the magic, the format version, the body's size and its SHA-256) and a body: a
pickle of built-in types alone, in which the users' own objects are nested as bytes.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import struct
from typing import IO, Any, TypedDict

from fastenv._common.errors import SnapshotError
from fastenv._snapshot import atomic
from fastenv._snapshot.labels import PICKLE_PROTOCOL

FORMAT_VERSION = 2
_MAGIC = b"\x89fastenv-snapshot\r\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sIQ32s")


class Account(TypedDict):
    episode_return: list[float]
    episode_length: int
    episode_count: int
    episode_index: int
    episode_seconds: float
    finished: bool


class SavedRow(Account):
    observation: list[Any]  # For each leaf, its raw bytes or, if it is no array, its pickle.
    variables: bytes


class _WithOtherRows(TypedDict, total=False):
    # Only a game with several rows has these.
    other_rows: list[SavedRow]
    game: Account
    record: dict[str, Any]  # See _engine/saved_records.py. Format 1 has none.


class SavedEnv(SavedRow, _WithOtherRows):
    """An env, with its first row."""

    env_id: int
    state: bytes


class _WithWrappers(TypedDict, total=False):
    # Only a snapshot that was taken through vector wrappers has these.
    wrappers: bytes
    wrapped_observations: bytes


class Contents(_WithWrappers):
    envs: list[SavedEnv]
    num_envs: int
    leaves: list[tuple[str, str | None, tuple[int, ...]]]  # Name, dtype and shape.
    total_steps: int
    total_episodes: int


class Snapshot:
    """What ``envs.snapshot()`` returns. It can be restored any number of times."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def env_ids(self) -> list[int]:
        """The envs that the states came from."""
        return [env["env_id"] for env in self._contents["envs"]]

    def __repr__(self) -> str:
        return f"<fastenv.Snapshot of {len(self.env_ids)} of {self._contents['num_envs']} envs>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file atomically: after a crash it is the old one or the new one, whole.

        A file that is replaced keeps its permissions.
        """
        with atomic.replacing(path) as file:
            write(self, file)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Snapshot:
        """Reads a file. Like any pickle it can run code, so it must come from someone trusted."""
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"{path!r:.80} is not a snapshot; give one, or the path of one")
        with open(path, "rb") as file:
            return read(file, path)


def contents_of(snapshot: Snapshot) -> Contents:
    return snapshot._contents  # noqa: SLF001


def write(snapshot: Snapshot, file: IO[bytes]) -> None:
    from fastenv._snapshot import state

    contents = contents_of(snapshot)
    for each in [contents.get("wrappers", b""), *(env["state"] for env in contents["envs"])]:
        state.check_lasting(each)
    body = pickle.dumps(contents, PICKLE_PROTOCOL)
    file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, len(body), _digest(body)))
    file.write(body)


def read(file: IO[bytes], path: object) -> Snapshot:
    """``path`` names the file in errors."""
    header = file.read(_HEADER.size)
    if not header or not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise SnapshotError(
            f"{path} is not a fastenv snapshot; give a file that Snapshot.save wrote"
        )
    body = file.read()
    advice = "copy it again, in binary mode, or use an earlier snapshot"
    if len(header) < _HEADER.size:
        raise SnapshotError(f"{path} is truncated; {advice}")
    _, version, size, digest = _HEADER.unpack(header)
    if not 1 <= version <= FORMAT_VERSION:
        raise SnapshotError(
            f"{path} has snapshot format {version}, and this fastenv reads formats "
            f"1 to {FORMAT_VERSION}; upgrade fastenv"
        )
    if len(body) < size:
        raise SnapshotError(f"{path} is truncated to {len(body)} of {size} bytes; {advice}")
    if len(body) != size or _digest(body) != digest:
        raise SnapshotError(f"{path} is damaged: its checksum does not match; {advice}")
    return Snapshot(pickle.loads(body))


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()
