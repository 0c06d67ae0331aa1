"""Episodes as TensorBoard scalars.

TensorBoard joins the event files of a folder into one run, and there a point erases every earlier
one whose step is not below its own. So the steps in a folder must always rise.
"""

from __future__ import annotations

import fcntl
import importlib
import io
import os
import secrets
import struct
import time
from collections import deque
from pathlib import Path
from typing import Any

from fastenv._common.episode import Episode
from fastenv._common.packaging import needs_extra
from fastenv.loggers._base import Logger, total_and_parts
from fastenv.loggers._log_file import LogFile, make_folder

_OWN_FILES = "events.out.tfevents.*.fastenv." + "?" * 8
# A record is its data's length, the length's checksum, the data, and the data's checksum.
_RECORD_HEAD, _CHECKSUM_BYTES = struct.Struct("<QI"), 4
_BATCHES_TRACKED = 64


class TensorBoard(Logger):
    """Writes ``episode/reward`` and ``episode/length`` against the env steps taken so far.

    A vector reward adds ``episode/reward_0`` and so on, and ``reward`` is their sum. TensorBoard
    hides a point whose step does not rise, so episodes that end together are one step apart.

    Args:
        folder: Made if need be. The logger adds an event file, and continues the curves of
            earlier loggers there. While another is open there, it writes to a subfolder.
        per_env: Whether to write ``env_0/reward``, ``env_0/length`` and so on as well.

    Attributes:
        path: The event file.
    """

    def __init__(self, folder: str | os.PathLike[str], *, per_env: bool = True) -> None:
        super().__init__()
        # TensorBoard's own classes: tensorboardX imports torch wherever it is installed.
        self._event_class = _from_tensorboard("compat.proto.event_pb2").Event
        self._writer_class = _from_tensorboard("summary.writer.record_writer").RecordWriter
        self._per_env = per_env
        folder = Path(folder).expanduser()
        self._file = self._create(folder)
        others = set(folder.glob(_OWN_FILES)) - {self._file.path}
        if any(map(_is_being_written, others)):
            self._file.path.unlink()
            self._file.close()
            self._file, others = self._create(folder / secrets.token_hex(4)), set()
        self.path = self._file.path
        events = [self._event_class.FromString(_last_record(other)) for other in others]
        self._steps = _RisingSteps(max((event.step for event in events), default=0))

    def _create(self, folder: Path) -> LogFile:
        make_folder(folder)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.fastenv.{secrets.token_hex(4)}"
        header = self._event_class(wall_time=time.time(), file_version="brain.Event:2")
        file = LogFile(folder / name, self._record(header))
        _try_lock(file.descriptor, fcntl.LOCK_EX)
        return file

    def _log(self, episode: Episode) -> None:
        total, parts = total_and_parts(episode.reward)
        scalars = {"reward": total, "length": episode.length}
        scalars.update((f"reward_{index}", part) for index, part in enumerate(parts))
        event = self._event_class(wall_time=time.time(), step=self._steps.advance(episode))
        for group in ("episode", f"env_{episode.env_id}") if self._per_env else ("episode",):
            for name, value in scalars.items():
                event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
        self._file.append(self._record(event))

    def _record(self, event: Any) -> bytes:
        record = io.BytesIO()
        self._writer_class(record).write(event.SerializeToString())
        return record.getvalue()

    def _finish(self) -> None:
        self._file.close()


class _RisingSteps:
    """The env steps of all batches together, raised where episodes end at the same step."""

    def __init__(self, start: int) -> None:
        self._total = self._last = start
        # The number and total_steps of each batch's latest episode.
        self._latest: deque[tuple[int, int]] = deque(maxlen=_BATCHES_TRACKED)

    def advance(self, episode: Episode) -> int:
        number, steps = episode.number, episode.total_steps
        # An episode does not name its batch, so it is taken to follow the nearest one before it.
        before = [each for each in self._latest if each[0] < number and each[1] <= steps]
        if before:
            self._latest.remove(previous := max(before))
            self._total += steps - previous[1]
        elif number == 1:
            self._total += steps
        else:  # A restored batch, whose earlier steps may have been counted.
            self._total = max(self._total, steps)
        self._latest.append((number, steps))
        self._last = max(self._total, self._last + 1)
        return self._last


def _try_lock(descriptor: int, kind: int) -> bool:
    """False if another holds the lock. Some cluster file systems have no locks at all."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _is_being_written(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, PermissionError):  # Just moved aside, or another user's.
        return True


def _last_record(path: Path) -> bytes:
    """The data of the last whole record."""
    last = b""
    with path.open("rb") as file:
        left = os.fstat(file.fileno()).st_size
        while left >= _RECORD_HEAD.size:
            length, _ = _RECORD_HEAD.unpack(file.read(_RECORD_HEAD.size))
            left -= _RECORD_HEAD.size + length + _CHECKSUM_BYTES
            if left >= 0 and length:
                last = file.read(length + _CHECKSUM_BYTES)[:length]
    return last


def _from_tensorboard(module: str) -> Any:
    with needs_extra("fastenv.loggers.TensorBoard", "tensorboard", "tensorboard"):
        return importlib.import_module(f"tensorboard.{module}")
