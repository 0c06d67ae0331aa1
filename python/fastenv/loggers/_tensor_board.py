"""Episodes as TensorBoard scalars."""

from __future__ import annotations

import importlib
import io
import os
import secrets
import time
from pathlib import Path
from typing import Any

from fastenv._common.episode import Episode
from fastenv.loggers._base import LogFile, Logger, make_folder, total_and_parts


class TensorBoard(Logger):
    """Writes ``episode/reward`` and ``episode/length`` against the batch's total steps.

    Args:
        folder: Made if need be. The logger adds an event file of its own.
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
        make_folder(folder)
        self.path = (
            folder / f"events.out.tfevents.{int(time.time())}.fastenv.{secrets.token_hex(4)}"
        )
        self._file = LogFile(self.path)
        self._write(self._event_class(wall_time=time.time(), file_version="brain.Event:2"))

    def _log(self, episode: Episode) -> None:
        total, parts = total_and_parts(episode.reward)
        scalars = {"reward": total, "length": episode.length}
        scalars.update((f"reward_{index}", part) for index, part in enumerate(parts))
        event = self._event_class(wall_time=time.time(), step=episode.total_steps)
        for group in ("episode", f"env_{episode.env_id}") if self._per_env else ("episode",):
            for name, value in scalars.items():
                event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
        self._write(event)

    def _write(self, event: Any) -> None:
        record = io.BytesIO()
        self._writer_class(record).write(event.SerializeToString())
        self._file.append(record.getvalue())

    def _finish(self) -> None:
        self._file.close()


def _from_tensorboard(module: str) -> Any:
    try:
        return importlib.import_module(f"tensorboard.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"fastenv.loggers.TensorBoard needs the tensorboard extra ({error}); "
            "run: pip install tensorboard",
            name=error.name,
        ) from error
