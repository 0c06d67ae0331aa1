"""Starting workers on this machine, along with their supervisor whenever there is none."""

from __future__ import annotations

from collections.abc import Sequence

from fastenv._backends.placement import Place
from fastenv._backends.process.inheritance import Inheritance
from fastenv._backends.process.supervisor_client import LocalWorker, SupervisorClient
from fastenv._common.errors import EnvTimeoutError
from fastenv._common.limits import START_SECONDS
from fastenv._worker.building import Preloaded


class Launcher:
    """``source`` is what a clean interpreter takes over, or what a fork inherits."""

    def __init__(
        self,
        slots_file: int,
        source: Inheritance | Preloaded,
        places: Sequence[Place],
        start_method: str | None,
        env_timeout: float | None,
    ) -> None:
        self.supervisor_client = SupervisorClient(slots_file)
        self._slots_file = slots_file
        self._source = source
        self._places = places
        self._start_method = start_method
        self._env_timeout = env_timeout

    def start_worker(self, place: Place) -> LocalWorker:
        self.launch()
        return self.supervisor_client.start_worker(place.env_ids, place.home_cpu, place.environ)

    def launch(self) -> None:
        if self.supervisor_client.is_alive:
            return
        self.supervisor_client.close(0)
        self.supervisor_client = SupervisorClient(self._slots_file)
        if isinstance(self._source, Inheritance):
            # Workers whose variables differ cannot share their imports.
            first = self._places[0].environ
            alike = all(place.environ == first for place in self._places)
            forks = alike and self._start_method != "spawn"
            self.supervisor_client.launch(self._source, first if alike else {}, forks=forks)
        else:
            self.supervisor_client.launch_by_fork(self._source)
        limit = None if self._env_timeout is None else max(self._env_timeout, START_SECONDS)
        if not self.supervisor_client.await_ready(limit):
            raise EnvTimeoutError(
                f"importing the envs' modules took over {limit:g} s; raise env_timeout above that",
                env_ids=sorted({env_id for place in self._places for env_id in place.env_ids}),
                call="construction",
            )
