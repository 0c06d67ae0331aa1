"""The settings of Python and NumPy that a script commonly changes."""

from __future__ import annotations

import decimal
import linecache
import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_PRINTING = ("precision", "threshold", "edgeitems", "linewidth", "suppress", "floatmode", "legacy")


class _Handler(NamedTuple):
    """One that writes neither to a file nor to standard output becomes one for standard error."""

    level: int
    text_format: str | None
    date_format: str | None
    style: str
    file: str | None
    uses_stdout: bool

    @classmethod
    def of(cls, handler: logging.Handler) -> _Handler:
        formatter: Any = handler.formatter or logging.Formatter()
        styles = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
        is_plain = type(formatter) is logging.Formatter
        return cls(
            handler.level,
            getattr(formatter, "_fmt", None) if is_plain else None,
            getattr(formatter, "datefmt", None),
            styles.get(type(formatter._style), "%") if is_plain else "%",
            getattr(handler, "baseFilename", None),
            getattr(handler, "stream", None) is sys.stdout,
        )

    def build(self) -> logging.Handler:
        handler: logging.Handler = logging.StreamHandler(sys.stdout if self.uses_stdout else None)
        if self.file is not None and os.path.exists(self.file):  # Another machine may lack it.
            handler = logging.FileHandler(self.file, encoding="utf-8", delay=True)
        handler.setLevel(self.level)
        style: Any = self.style
        handler.setFormatter(logging.Formatter(self.text_format, self.date_format, style))
        return handler


@dataclass
class Settings:
    loggers: dict[str, tuple[int, bool, list[_Handler]]]
    logging_disabled_at: int
    warning_filters: list[tuple[Any, ...]]
    numpy_errors: dict[str, Any]
    recursion_limit: int
    numpy_printing: dict[str, Any]
    decimal_context: decimal.Context
    socket_timeout: float | None
    sources: dict[str, list[str]]  # For tracebacks, and for reading the envs' code.

    @classmethod
    def capture(cls, script_files: Iterable[str]) -> Settings:
        known = {"": logging.root, **logging.root.manager.loggerDict}
        return cls(
            loggers={
                name: (logger.level, logger.propagate, handlers)
                for name, logger in known.items()
                if isinstance(logger, logging.Logger)
                and ((handlers := _handlers_of(logger)) or logger.level or not logger.propagate)
            },
            logging_disabled_at=logging.root.manager.disable,
            warning_filters=[
                (action, message, (category.__module__, category.__name__), *rest)
                for action, message, category, *rest in warnings.filters
                if isinstance(category, type)
            ],
            numpy_errors={k: v for k, v in np.geterr().items() if v not in ("call", "log")},
            recursion_limit=sys.getrecursionlimit(),
            numpy_printing={k: v for k, v in np.get_printoptions().items() if k in _PRINTING},
            decimal_context=decimal.getcontext(),
            socket_timeout=socket.getdefaulttimeout(),
            sources={file: linecache.getlines(file) for file in script_files},
        )

    def apply(self) -> None:
        """After the imports, as in the script."""
        for name, (level, propagates, handlers) in self.loggers.items():
            logger = logging.getLogger(name)
            logger.setLevel(level)
            logger.propagate = propagates
            logger.handlers[:] = [each.build() for each in handlers] or [*logger.handlers]
        logging.disable(self.logging_disabled_at)
        warnings.resetwarnings()
        for action, message, (module, name), *rest in self.warning_filters:
            if isinstance(category := getattr(sys.modules.get(module), name, None), type):
                warnings.filters.append((action, message, category, *rest))  # type: ignore[attr-defined]
        np.seterr(**self.numpy_errors)
        sys.setrecursionlimit(self.recursion_limit)
        np.set_printoptions(**self.numpy_printing)
        decimal.setcontext(self.decimal_context)
        socket.setdefaulttimeout(self.socket_timeout)
        for file, lines in self.sources.items():
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def _handlers_of(logger: logging.Logger) -> list[_Handler]:
    handlers = [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
    return list(dict.fromkeys(map(_Handler.of, handlers)))
