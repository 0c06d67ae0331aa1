"""Replacing a file so that a crash leaves the old one or the new one, whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a new file that takes the place of ``path`` if the block ends without an error.

    It gets the permissions of the file that it replaces, before anything is written to it.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: create {target.parent} first")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"cannot save to {path}, which is a folder or a device; name a file")
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    mode = 0o600 if target.exists() else 0o666
    try:
        with open(draft, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists():
                _copy_permissions(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    with contextlib.suppress(PermissionError):  # Only root can keep another user's ownership.
        os.chown(new, status.st_uid, -1)
    # Some file systems have no permissions. The draft then stays as private as it can be.
    with contextlib.suppress(PermissionError):
        try:
            os.chown(new, -1, status.st_gid)
        except PermissionError:  # What the old group could do must not pass to another.
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
        else:
            shutil.copystat(old, new)  # With any access control list.


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
