"""The runner of a shard whose envs are the rows of a native kernel."""

from __future__ import annotations

from typing import Any, cast

import gymnasium as gym

import fastenv._core as _core
from fastenv._backends.native.catalogue import NativeFactory
from fastenv._backends.native.row import NativeRow
from fastenv._worker.recipe import Description
from fastenv._worker.runner import EnvRunner, is_wrapped


class NativeRunner(EnvRunner):
    def __init__(
        self,
        codec: _core.Codec,
        count: int,
        kernel: _core.Kernel,
        factory: NativeFactory,
        prototype: gym.Env[Any, Any],
    ) -> None:
        super().__init__(codec, range(count), in_worker=False)
        self._kernel = kernel
        self._prototype = prototype
        self._rows = [NativeRow(kernel, row, factory, prototype) for row in range(count)]
        self._description = Description(
            prototype.observation_space, prototype.action_space, dict(prototype.metadata), None
        )

    def build_row(self, env_id: int) -> Description:
        self.envs[env_id] = cast("gym.Env[Any, Any]", self._rows[env_id])
        self.stepper.set_env(env_id, self.envs[env_id], None, None)
        return self._description

    def remove(self, env_id: int) -> None:
        del self.envs[env_id]

    def set_outer(self, env_id: int, name: str, value: Any) -> None:
        self.set_inner(env_id, name, value)

    def is_wrapped(self, env_id: int, wrapper_class: type) -> bool:
        """Answers for the wrappers that ``gymnasium.make`` adds, whose work the batch does."""
        return is_wrapped(self._prototype, wrapper_class)

    def capture(self, env_id: int, *_: bool) -> tuple[bytes, list[list[Any]]]:
        return self._rows[env_id]._capture(), [self.stepper.last_leaves(env_id, 0)]  # noqa: SLF001

    def prepare_restore(self, env_id: int, captured: bytes | None, *_: bool) -> None:
        self._restores.pop(env_id, None)
        if captured is not None:
            self._restores[env_id] = self._rows[env_id]._prepare(captured)  # noqa: SLF001

    def close(self) -> None:
        self._kernel.stop_threads()
        self._prototype.close()
        super().close()
