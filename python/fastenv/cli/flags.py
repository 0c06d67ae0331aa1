"""The reading of flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from fastenv._common.limits import MAX_ENVS
from fastenv._common.options import Options

Given = TypeVar("Given")
Parsed = TypeVar("Parsed")

EnvName = Annotated[
    str, typer.Argument(metavar="ENV", help="An id, module:id, module:factory or file.py:factory.")
]
EnvKeywords = Annotated[
    list[str] | None,
    typer.Option(
        "--env-kwarg",
        "-k",
        metavar="NAME=VALUE",
        help="A keyword for the env: Python or JSON, or else text. Repeatable.",
    ),
]


def parsed(option: str, parse: Callable[[Given], Parsed], given: Given) -> Parsed:
    try:
        return parse(given)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=repr(option)) from None


def worker_options(text: str) -> Options:
    if text.lower() == "auto":
        return {}
    if not text.isdecimal() or int(text) > MAX_ENVS:
        raise ValueError(f"give auto, 0 (no worker processes) or a number of them, not {text!r}")
    return {"workers": int(text)}
