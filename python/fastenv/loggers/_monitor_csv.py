"""Episodes as a file that SB3's ``load_results`` reads."""

from __future__ import annotations

import csv
import enum
import io
import itertools
import json
import os
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastenv._common.episode import Episode
from fastenv.loggers._base import Logger, total_and_parts
from fastenv.loggers._log_file import LogFile, make_folder

FORMAT_VERSION = 1
_SUFFIX = "monitor.csv"  # load_results finds files by this.
_COLUMNS = ("r", "l", "t", "env_id", "total_steps", "terminated", "truncated", "failure")
_REWARD_PART = re.compile(r"r_\d+")
# What a spreadsheet or pandas takes for a formula, a number, a date, a bool or a gap.
_MISREAD_TEXT = re.compile(
    r"[-=+@'#<.\d\s\uff1d\uff0b\uff0d\uff20]|(|nan|inf|infinity|n/?a|null|none|true|false)\s*\Z",
    re.IGNORECASE,
)


class MonitorCSV(Logger):
    """Writes one row per episode. It never changes a file that exists.

    The file is UTF-8. Its first line is "#" and a JSON object with ``t_start`` (Unix time) and
    ``fastenv_format`` (1). The columns are ``r``, ``l``, ``t`` (seconds since ``t_start``), the
    episode's ``env_id``, ``total_steps``, ``terminated``, ``truncated`` and ``failure``, and your
    keys, which are empty where absent. A vector reward adds ``r_0`` and so on; ``r`` is their sum.
    Some rows have blanks before them, so that a kill cannot cut a row of up to 4 KiB.

    Lists, arrays and dicts are written as JSON, and enums by name. Text is quoted, and a NUL or a
    lone surrogate becomes its backslash escape. Text that a spreadsheet or pandas could misread
    gets one leading apostrophe, which ``text.removeprefix("'")`` removes. That is text that is
    empty, starts with a digit, white space or one of ``= + - @ # < . '``, or is true, false, nan,
    inf, infinity, na, n/a, null or none in any case.

    Args:
        path: A folder, made if need be, or a file whose name ends in "monitor.csv".
        info_keys, variable_keys: Further columns, from the last info and from the variables.
        resume: If the file exists, start a numbered one beside it instead of raising.
            ``load_results`` joins the files of a folder.

    Attributes:
        path: The file being written.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        info_keys: Iterable[str] = (),
        variable_keys: Iterable[str] = (),
        resume: bool = False,
    ) -> None:
        super().__init__()
        self._info_keys = _keys("info_keys", info_keys)
        self._variable_keys = _keys("variable_keys", variable_keys)
        columns = [*_COLUMNS, *self._info_keys, *self._variable_keys]
        for name in columns:
            if columns.count(name) > 1 or _REWARD_PART.fullmatch(name):
                raise ValueError(
                    f"the column name {name!r} is taken; give each key once, and none of "
                    f"{', '.join(_COLUMNS)} or r_0, r_1, ..."
                )
        self._began_at = time.monotonic()
        self._last_time = 0.0
        self._part_count: int | None = None
        header = {"t_start": time.time(), "env_id": None, "fastenv_format": FORMAT_VERSION}
        first_lines = f"#{json.dumps(header)}\n".encode() + _line(columns)
        self._file = _create(_file_path(path), first_lines, resume)
        self.path = self._file.path

    def _log(self, episode: Episode) -> None:
        total, parts = total_and_parts(episode.reward)
        self._fit_reward_columns(len(parts))
        # load_results sorts by time, and would shuffle ties.
        self._last_time = round(max(time.monotonic() - self._began_at, self._last_time + 1e-6), 6)
        row = [
            total,
            episode.length,
            self._last_time,
            episode.env_id,
            episode.total_steps,
            episode.terminated,
            episode.truncated,
            episode.failure,
            *map(episode.info.get, self._info_keys),
            *map(episode.variables.get, self._variable_keys),
            *parts,
        ]
        self._file.append_row(_line(row))

    def _fit_reward_columns(self, count: int) -> None:
        """Adds the columns r_0, r_1, ... at the first episode, before any row is written."""
        if self._part_count is None:
            if count:
                names = (f"r_{index}" for index in range(count))
                self._file.extend_last_line(b"," + _line(names))
            self._part_count = count
        elif count != self._part_count:
            raise ValueError(
                f"{self.path} holds rewards of size {self._part_count or 1}, and this episode's "
                f"has size {count or 1}; give each batch a MonitorCSV of its own"
            )

    def _finish(self) -> None:
        self._file.close()


def _keys(name: str, given: Iterable[str]) -> list[str]:
    keys = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if keys is None or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"{name}={given!r:.80} is not valid: give a list of strings")
    return keys


def _file_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given).expanduser()
    if path.is_dir() or path.suffix.lower() != ".csv":
        return path / _SUFFIX
    if not path.name.endswith(_SUFFIX):
        raise ValueError(
            f"SB3's load_results would not find {path.name}; "
            f"name it {path.stem}.{_SUFFIX}, or give a folder"
        )
    return path


def _create(first_choice: Path, header: bytes, resume: bool) -> LogFile:
    make_folder(first_choice.parent)
    path, numbers = first_choice, itertools.count(1)
    while True:
        try:
            return LogFile(path, header)
        except FileExistsError as error:
            if not resume:
                raise FileExistsError(
                    f"{error.filename} exists; log somewhere else, delete it, or pass "
                    "resume=True to go on in a new file beside it"
                ) from None
        path = first_choice.with_name(f"{next(numbers)}.{first_choice.name}")


def _line(values: Iterable[Any]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, values))
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    value = _plain(value)
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    value = value.replace("\0", "\\x00")  # pandas ends a cell at a NUL.
    return "'" + value if _MISREAD_TEXT.match(value) else value


def _plain(value: Any) -> Any:
    """The value in JSON's types."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | float) else str(value)
