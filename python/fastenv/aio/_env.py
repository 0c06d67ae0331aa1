"""One env, awaited. Its results are not batched, cast or mended."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from fastenv._adapters.adapt import as_gymnasium_env
from fastenv._adapters.asyncio import is_async, resolved, then
from fastenv._api.base import BatchBase
from fastenv._backends.base import Call
from fastenv._common.options import StartMethod, check_options
from fastenv._common.pickling import copy_if_possible
from fastenv._common.signatures import has_env_methods, layers_of
from fastenv._core import Autoreset
from fastenv._engine.engine import SPLIT, Engine
from fastenv._engine.setup import ApiConfig, checked_factories
from fastenv.aio._base import AsyncBase
from fastenv.aio._blocking_thread import BlockingThread


class _Holder(gym.Env[Any, Any]):
    """Takes a row in the env's place, so that the env needs no spaces. Only calls reach it."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, env: Any) -> None:
        if isinstance(env, type) or not has_env_methods(env):
            raise TypeError(
                f"the factory returned {env!r:.80}, which is not an env; "
                "return an object with reset() and step()"
            )
        if isinstance(env, gym.Wrapper) and any(map(is_async, layers_of(env)[1:])):
            env = as_gymnasium_env(env)  # Ordinary wrappers cannot read coroutines.
        self.env = env  # Under this name, its async methods are found.

    def relay(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        found = self.read(name)
        return found(*args, **kwargs) if callable(found) else found

    def read(self, name: str) -> Any:
        is_gymnasium = isinstance(self.env, gym.Env)
        return self.env.get_wrapper_attr(name) if is_gymnasium else getattr(self.env, name)

    def write(self, name: str, value: Any) -> None:
        if isinstance(self.env, gym.Env):
            self.env.set_wrapper_attr(name, value)
        else:
            setattr(self.env, name, value)

    def spaces(self) -> list[Any]:
        """A game's are methods, which would bring the whole game along."""
        found = [getattr(self.env, name, None) for name in ("observation_space", "action_space")]
        return [None if callable(each) else each for each in found]

    def close(self) -> None:
        if close := getattr(self.env, "close", None):
            resolved(close())


def _hold(env_fn: Callable[[], Any]) -> Any:
    return then(_Holder, env_fn())


class _One(BatchBase):
    def __init__(
        self, env_fn: Any, options: dict[str, Any], method: StartMethod | None, _: BlockingThread
    ) -> None:
        factories: list[Callable[[], Any]] = [partial(_hold, *checked_factories([env_fn]))]
        config = ApiConfig(Autoreset.DISABLED, "equal", "equal")
        self._engine = Engine(factories, check_options(options, method), method, config)
        with self._engine.closing_on_error():
            [self.spaces] = self._engine.call(
                Call("invoke", [0], ("spaces", (), {}), "construction")
            )
        self.close = self._engine.close


class Env(AsyncBase[_One]):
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
        super().__init__(partial(_One, env_fn, options, start_method))

    @property
    def observation_space(self) -> Any:
        """None if the env has none, or is a game with one for each agent."""
        return self._blocking.spaces[0]

    @property
    def action_space(self) -> Any:
        return self._blocking.spaces[1]

    async def reset(self, *args: Any, **kwargs: Any) -> Any:
        return await self._relay("reset", "relay", "reset", args, kwargs)

    async def step(self, *args: Any, **kwargs: Any) -> Any:
        return await self._relay("step", "relay", "step", args, kwargs)

    async def reset_wait(self) -> Any:
        return await self._resume("reset")

    async def step_wait(self) -> Any:
        return await self._resume("step")

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the env, or reads an attribute that is not callable."""
        if name == "close":
            raise ValueError("call('close') would close the env twice; use close() directly")
        return await self._relay("call", "relay", name, args, kwargs)

    async def get_attr(self, name: str) -> Any:
        return await self.call(name)

    async def set_attr(self, name: str, value: Any) -> None:
        await self._relay("call", "write", name, (value,), {})

    async def render(self) -> Any:
        return await self.call("render")

    async def _relay(
        self, kind: str, method: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if kind != "call":  # After a cancellation the caller may reuse them.
            args, kwargs = copy_if_possible(args), copy_if_possible(kwargs)
        call = Call("invoke", [0], (method, (name, *args), kwargs), name)

        async def work() -> Any:
            engine = self._blocking._engine
            [result] = await self._round(
                partial(engine.start_call, call, SPLIT), engine.finish_call
            )
            return result

        return await self._ask(kind, work)
