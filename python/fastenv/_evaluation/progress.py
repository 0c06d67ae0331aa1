"""The progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # It is missing or closed.
        return False


@contextlib.contextmanager
def progress_bar(total: int, *, is_wanted: bool) -> Iterator[Callable[[], None]]:
    """Gives a function that counts an episode. Only a terminal shows anything."""
    if not (is_wanted and _is_terminal(sys.stderr)):
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        "episodes",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        # Prints then go above the bar, but what is meant for a file must still get there.
        redirect_stdout=_is_terminal(sys.stdout),
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
