"""A log file that stays readable after a kill or a full disk."""

from __future__ import annotations

import errno
import os
import weakref
from pathlib import Path

_PAGE = 4096  # Linux copies a write to a file a page at a time, and checks for a kill in between.


class LogFile:
    """A new file with no buffer, so a kill has nothing to lose and a fork nothing to repeat.

    It appears with its whole header or not at all, as readers fail on an empty file.
    Raises ``FileExistsError`` if ``path`` is taken.
    """

    def __init__(self, path: Path, header: bytes) -> None:
        self.path = path
        _create(path, header)
        self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self._close.atexit = False  # The user's own exit handlers may still log.

    def append(self, data: bytes) -> None:
        """Writes all of it or, on a full disk, none: half a record would spoil those after it."""
        written = 0
        try:
            while written < len(data):
                written += os.write(self.descriptor, data[written:])
        except OSError as error:
            self._drop_last(written)
            error.filename = str(self.path)
            raise

    def append_row(self, row: bytes) -> None:
        """Starts it on a new page if it would cross into one, as a kill can end a write there."""
        room = -os.fstat(self.descriptor).st_size % _PAGE
        # Readers skip a blank line and the spaces before a number, but not those before "nan".
        blank = b" " if row.removeprefix(b"-")[:1].isdigit() else b"\n"
        self.append(blank * room + row if room < len(row) <= _PAGE else row)

    def extend_last_line(self, data: bytes) -> None:
        """``data`` takes the place of the newline that ends the file."""
        self._drop_last(1)
        try:
            self.append(data)
        except OSError:
            self.append(b"\n")
            raise

    def close(self) -> None:
        self._close()

    def _drop_last(self, size: int) -> None:
        os.ftruncate(self.descriptor, os.fstat(self.descriptor).st_size - size)


def _create(path: Path, header: bytes) -> None:
    # Only one process can create the draft, so no other takes `path` between check and rename.
    draft = path.with_name(f"{path.name}.new")
    draft.touch(exist_ok=False)
    try:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        draft.write_bytes(header)
        draft.rename(path)
    except OSError as error:
        draft.unlink()
        error.filename = str(path)
        raise


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{folder} is a file; give a folder to log in") from None
