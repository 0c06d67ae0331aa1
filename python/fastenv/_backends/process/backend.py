"""The backend whose workers are processes on this machine."""

from __future__ import annotations

from collections.abc import Sequence

from fastenv._backends.base import Feature, Rules
from fastenv._backends.placement import Place
from fastenv._backends.process.launcher import Launcher
from fastenv._backends.process.supervisor_client import Worker
from fastenv._backends.worker_backend import WorkerBackend
from fastenv._worker.recipe import Recipe


class ProcessBackend(WorkerBackend):
    supports = WorkerBackend.supports | Feature.FORK

    def __init__(
        self,
        recipes: Sequence[Recipe],
        rules: Rules,
        places: list[Place],
        start_method: str | None,
        env_timeout: float | None,
    ) -> None:
        super().__init__(recipes, rules, places, start_method, env_timeout)
        self.driver.share_cpus()
        self._launcher = Launcher(self._slots_file, self._source, places, start_method, env_timeout)

    def _start_worker(self, place: Place) -> Worker:
        return self._launcher.start_worker(place)

    def _end_workers(self, timeout: float | None) -> bool:
        return self._launcher.supervisor_client.close(timeout)

    def disown(self) -> None:
        self._launcher.supervisor_client.forget()
        super().disown()
