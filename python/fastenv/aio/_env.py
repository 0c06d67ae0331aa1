"""One env, awaited. Its results are not batched, cast or converted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from fastenv._adapters.adapt import as_gymnasium_env
from fastenv._adapters.asyncio import is_async, then
from fastenv._api.hosted import HostedObjects
from fastenv._common.options import StartMethod, check_options
from fastenv._common.pickling import copy_if_possible
from fastenv._common.signatures import has_env_methods, layers_of
from fastenv._engine.polling import Poller
from fastenv._engine.setup import checked_factories
from fastenv.aio._base import AsyncBase
from fastenv.aio._blocking_thread import BlockingThread


def _make(env_fn: Callable[[], Any]) -> Any:
    return then(_checked_env, env_fn())


def _checked_env(env: Any) -> Any:
    if isinstance(env, type) or not has_env_methods(env):
        raise TypeError(
            f"the factory returned {env!r:.80}, which is not an env; "
            "return an object with reset() and step()"
        )
    if isinstance(env, gym.Wrapper) and any(map(is_async, layers_of(env)[1:])):
        return as_gymnasium_env(env)  # Ordinary wrappers cannot read coroutines.
    return env


class _HostedEnv(HostedObjects):
    def __init__(
        self, env_fn: Any, options: dict[str, Any], method: StartMethod | None, _: BlockingThread
    ) -> None:
        factory = partial(_make, *checked_factories([env_fn]))
        super().__init__([factory], check_options(options, method), method)
        with self._engine.closing_on_error():
            self.submit("own_spaces", (), "construction")
            [self.spaces] = self.collect()


class Env(AsyncBase[_HostedEnv]):
    """One env in a worker. Open it with ``await`` or ``async with``.

    Arguments and results pass as they are, so the env needs no base class and no spaces. A
    cancelled ``step`` or ``reset`` goes on, and ``step_wait`` or ``reset_wait`` has its outcome.

    Args:
        env_fn: Creates the env.
        workers: 0 keeps the env in this process, on a thread.
        start_method, worker_env, env_timeout: As for a batch.
    """

    def __init__(
        self,
        env_fn: Callable[[], Any],
        *,
        workers: int = 1,
        start_method: StartMethod | None = None,
        worker_env: Mapping[str, str] | None = None,
        env_timeout: float | None = None,
    ) -> None:
        options = {"workers": workers, "worker_env": worker_env, "env_timeout": env_timeout}
        super().__init__(partial(_HostedEnv, env_fn, options, start_method))

    def _poller(self) -> Poller:
        return self._blocking.poller

    @property
    def observation_space(self) -> Any:
        """None if the env has none, or is a game with one for each agent."""
        return self._blocking.spaces[0]

    @property
    def action_space(self) -> Any:
        """As ``observation_space``."""
        return self._blocking.spaces[1]

    async def reset(self, *args: Any, **kwargs: Any) -> Any:
        """What the env's ``reset`` returns. It drops the result of a cancelled step."""
        return await self._request("reset", "invoke", "reset", args, kwargs)

    async def step(self, *args: Any, **kwargs: Any) -> Any:
        """What the env's ``step`` returns. Nothing is reset automatically."""
        return await self._request("step", "invoke", "step", args, kwargs)

    async def reset_wait(self) -> Any:
        """The outcome of a ``reset`` whose wait was cancelled."""
        return await self._resume("reset")

    async def step_wait(self) -> Any:
        """The outcome of a ``step`` whose wait was cancelled."""
        return await self._resume("step")

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the env, or reads an attribute that is not callable."""
        if name == "close":
            raise ValueError("call('close') would close the env twice; use close() directly")
        return await self._request("call", "get_or_invoke", name, args, kwargs)

    async def get_attr(self, name: str) -> Any:
        """As in Gymnasium, a method is called."""
        return await self.call(name)

    async def set_attr(self, name: str, value: Any) -> None:
        """Sets the attribute on the wrapper or env that has it."""
        await self._request("call", "set_inner", name, value)

    async def render(self) -> Any:
        """What the env's ``render`` returns."""
        return await self.call("render")

    async def _request(self, kind: str, method: str, name: str, *arguments: Any) -> Any:
        if kind != "call":  # After a cancellation the user may reuse them.
            arguments = tuple(map(copy_if_possible, arguments))

        async def work() -> Any:
            submit = partial(self._blocking.submit, method, (name, *arguments), name)
            [result] = await self._round(submit, self._blocking.collect)
            return result

        return await self._ask(kind, work)
