"""What the asyncio classes of whole batches share: options, attributes and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from fastenv._api.base import Indices
from fastenv._api.gymnasium_base import GymnasiumBase
from fastenv.aio._base import AsyncBase
from fastenv.aio._blocking_thread import BlockingThread

Blocking = TypeVar("Blocking", bound=GymnasiumBase)

# These are read in this process, with no wait.
_ATTRIBUTES = frozenset(
    {"num_envs", "metadata", "render_mode", "autoreset_mode", "worker_pids", "variables"}
    | {"placement"}
    | {"observation_space", "action_space", "single_observation_space", "single_action_space"}
    | {"episode_returns", "episode_lengths", "episode_counts", "total_steps"}
    | {"finished", "all_finished", "game_ids", "agents", "alive"}
)


class AsyncBatchBase(AsyncBase[Blocking]):
    def __init__(
        self, kind: Callable[..., Blocking], env_fns: Iterable[Any], keywords: dict[str, Any]
    ) -> None:
        super().__init__(partial(_create, kind, env_fns, keywords))

    def __getattr__(self, name: str) -> Any:
        if name == "_blocking":  # The property has raised, and its words are the right ones.
            return object.__getattribute__(self, name)
        if name not in _ATTRIBUTES:
            raise AttributeError(f"fastenv.aio.{type(self).__name__} has no attribute {name!r}")
        return getattr(self._blocking, name)

    async def fusion(self) -> list[list[dict[str, Any]]]:
        """The blocking class's ``fusion``. It is a method here, as it asks the workers."""
        return await self._call(lambda: self._blocking.fusion)

    async def report(self) -> dict[str, Any]:
        """As the blocking class's."""
        return await self._call(self._blocking.report)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As the blocking batch's ``call``."""
        return await self.call_on(None, name, *args, **kwargs)

    async def call_on(
        self, indices: Indices, name: str, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """As the blocking batch's ``call_on``."""
        return await self._call(lambda: self._blocking.call_on(indices, name, *args, **kwargs))

    async def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """As the blocking batch's ``get_attr``."""
        return await self.call_on(indices, name)

    async def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """As the blocking batch's ``set_attr``."""
        await self._call(lambda: self._blocking.set_attr(name, values, indices))

    async def render(self, indices: Indices = None) -> tuple[Any, ...]:
        """As the blocking batch's ``render``."""
        return await self.call_on(indices, "render")


def _create(
    kind: Callable[..., Blocking], env_fns: Any, keywords: dict[str, Any], thread: BlockingThread
) -> Blocking:
    def on_loop(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [on_loop(each) for each in value]
        return thread.on_loop(value) if callable(value) else value  # The batch refuses the rest.

    hooks = keywords.keys() & {"on_episode_end", "reset_schedule"}
    return kind(env_fns, **keywords | {name: on_loop(keywords[name]) for name in hooks})
