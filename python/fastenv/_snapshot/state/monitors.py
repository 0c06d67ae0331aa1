"""The file of SB3's ``Monitor`` or ``VecMonitor``, which a resumed run empties as it is built."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any

from fastenv._snapshot.state.objects import inherits


def _file_of(layer: Any) -> Any:
    is_monitor = inherits(layer, "stable_baselines3", "Monitor", "VecMonitor")
    file = getattr(layer.results_writer, "file_handler", None) if is_monitor else None
    return file if file and "w" in file.mode and Path(file.name).is_file() else None


def save(layer: Any) -> dict[str, Any] | None:
    """None for any other layer."""
    if (file := _file_of(layer)) is None:
        return None
    return {"path": file.name, "text": Path(file.name).read_bytes(), "start": layer.t_start}


def restore(layer: Any, saved: dict[str, Any]) -> None:
    """Puts the saved episodes back if they were overwritten. A log is never wound back."""
    if (file := _file_of(layer)) is None or file.name != saved["path"]:
        return
    path, text = Path(file.name), saved["text"]
    parts = list(path.parent.glob(f"part*.{glob.escape(path.name)}"))  # As restarts name them.
    for each in (path, *parts):
        with each.open("rb") as other:
            if text.startswith(other.readline() or b"\n"):  # The header has the time of its start.
                return
    if path.read_bytes().count(b"\n") > 2:  # It has logged episodes of its own since.
        path.with_name(f"part{saved['start']}.{path.name}").write_bytes(text)
        return
    file.seek(0)
    file.buffer.write(text)
    file.truncate()
    layer.t_start = saved["start"]
