"""Objects that are not envs, hosted in workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import fastenv._core as _core
from fastenv._backends.base import Call, Rules
from fastenv._backends.selection import make_backend
from fastenv._common.options import Options
from fastenv._engine.engine import SPLIT, Engine
from fastenv._engine.polling import Poller
from fastenv._engine.setup import checked_factories, start_and_build

if TYPE_CHECKING:
    from typing_extensions import Self


class HostedObjects:
    """One object per factory, placed and watched as envs are, and reached only by calls.

    An object needs no base class and no spaces, and its methods may be ``async def``. Its
    ``close()``, if it has one, is called at the end. Leaving a ``with`` block by an exception
    kills the workers.

    Args:
        options: Checked ones among ``workers``, ``worker_env``, ``cluster`` and ``env_timeout``.
    """

    def __init__(
        self, factories: Iterable[Callable[[], Any]], options: Options, start_method: str | None
    ) -> None:
        rules = Rules(_core.Driver, _core.Autoreset.DISABLED)
        backend = make_backend(checked_factories(factories), rules, options, start_method)
        self._engine = Engine(backend, options)
        self.poller: Poller = self._engine
        with self._engine.closing_on_error():
            start_and_build(backend)

    def call_each(self, name: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Calls a method of every object, with a tuple of arguments for each."""
        requests: list[tuple[Any, ...]] = [(name, args, {}) for args in arguments]
        with self._engine.exclusive("call"):
            return self._engine.call(Call("invoke", range(self._engine.count), requests, name))

    def submit(self, method: str, arguments: tuple[Any, ...], name: str) -> None:
        """Starts an ``EnvRunner`` method on every object. ``name`` is for error messages."""
        with self._engine.exclusive("call"):
            self._engine.start_call(Call(method, range(self._engine.count), arguments, name), SPLIT)

    def collect(self) -> list[Any]:
        """Waits for what ``submit`` started, and returns one result per object."""
        with self._engine.exclusive("wait"):
            return self._engine.finish_call()

    def close(self, timeout: float | None = None) -> None:
        self._engine.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(None if kind is None else 0.0)
