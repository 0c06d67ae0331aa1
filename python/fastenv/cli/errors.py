"""How a command fails."""

from __future__ import annotations

import re

TRACEBACK_HINT = "--verbose shows the traceback"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_LINE = 500


class CommandError(Exception):
    """Shown as one line, without a traceback. The message names the cause and the fix."""


def one_line(text: str) -> str:
    """Other people's text, without colours, line breaks or anything else a terminal would obey."""
    printable = "".join(each if each.isprintable() else " " for each in _COLOUR.sub("", text))
    return " ".join(printable.split())


def describe(error: BaseException) -> str:
    text = one_line(str(error))
    if isinstance(error, CommandError):
        return text
    if len(text) > _LONGEST_LINE:
        text = text[:_LONGEST_LINE] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
