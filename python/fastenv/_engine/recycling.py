"""Replacing workers whose simulators leak, one env at a time as episodes end."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable

from fastenv._backends.process.backend import ProcessBackend
from fastenv._backends.process.supervisor_client import Worker
from fastenv._common.errors import name_envs
from fastenv._common.options import Options
from fastenv._engine.recovery import Recovery

logger = logging.getLogger("fastenv")


class Recycling:
    """A worn worker's envs move to its successor at their next reset. It leaves after the last."""

    def __init__(self, backend: ProcessBackend, recovery: Recovery, options: Options) -> None:
        self._backend = backend
        self._recovery = recovery
        self._max_episodes = options.get("recycle_after_episodes")
        self._max_bytes = options.get("recycle_above_bytes")

    def note_episodes(self, env_ids: Iterable[int]) -> None:
        """Episodes count whether they ended or were cut short by a reset."""
        backend = self._backend
        for index, count in Counter(backend.lane_of[env_id] for env_id in env_ids).items():
            lane = backend.lanes[index]
            lane.episodes += count
            if not lane.needs_recycling and (reason := self._wear(lane.episodes, lane.worker)):
                lane.needs_recycling = True
                logger.info(
                    "recycling the worker of %s %s", name_envs(backend.envs_of(index)), reason
                )

    def _wear(self, episodes: int, worker: Worker) -> str | None:
        if self._max_episodes is not None and episodes >= self._max_episodes:
            return f"after {episodes} episodes"
        if self._max_bytes is not None and (resident := worker.resident_bytes()) > self._max_bytes:
            return f"at {resident:,} bytes"
        return None

    def move(self, env_ids: Iterable[int]) -> list[int]:
        """Moves those of these envs, all about to be reset, whose worker is worn."""
        backend = self._backend
        moving = [
            env_id for env_id in env_ids if backend.lanes[backend.lane_of[env_id]].needs_recycling
        ]
        if not moving:
            return []
        self._recovery.remove(moving)  # First, as a new env may need the old one's port.
        for env_id in moving:
            old = backend.lane_of[env_id]
            backend.assign(env_id, backend.lane_for(backend.lanes[old].place))
            if not backend.envs_of(old):
                backend.retire_worker(old)
        self._recovery.mend()
        return moving
