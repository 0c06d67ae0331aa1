"""Replacing workers whose simulators leak, one env at a time as episodes end."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable

from fastenv.engine.recovery import Recovery
from fastenv.engine.workers import WorkerFleet
from fastenv.errors import name_envs
from fastenv.options import Options
from fastenv.shards.process import Worker

logger = logging.getLogger("fastenv")


class Recycling:
    """A worn worker's envs move to its successor at their next reset. It leaves after the last."""

    def __init__(self, fleet: WorkerFleet, recovery: Recovery, options: Options) -> None:
        self._fleet = fleet
        self._recovery = recovery
        self._max_episodes = options.get("recycle_after_episodes")
        self._max_bytes = options.get("recycle_above_bytes")

    def note_episodes(self, env_ids: Iterable[int]) -> None:
        """Episodes count whether they ended or were cut short by a reset."""
        fleet = self._fleet
        for index, count in Counter(fleet.lane_of[env_id] for env_id in env_ids).items():
            lane = fleet.lanes[index]
            lane.episodes += count
            if not lane.is_worn and (reason := self._wear(lane.episodes, lane.worker)):
                lane.is_worn = True
                logger.info(
                    "recycling the worker of %s %s", name_envs(fleet.envs_of(index)), reason
                )

    def _wear(self, episodes: int, worker: Worker) -> str | None:
        if self._max_episodes is not None and episodes >= self._max_episodes:
            return f"after {episodes} episodes"
        if self._max_bytes is not None and (resident := worker.resident_bytes()) > self._max_bytes:
            return f"at {resident:,} bytes"
        return None

    def move(self, env_ids: Iterable[int]) -> list[int]:
        """Moves those of these envs, all about to be reset, whose worker is worn."""
        fleet = self._fleet
        moving = [env_id for env_id in env_ids if fleet.lanes[fleet.lane_of[env_id]].is_worn]
        if not moving:
            return []
        self._recovery.remove(moving)  # First, as a new env may need the old one's port.
        for env_id in moving:
            old = fleet.lane_of[env_id]
            fleet.assign(env_id, fleet.lane_for(fleet.lanes[old].place))
            if not fleet.envs_of(old):
                fleet.retire_worker(old)
        self._recovery.mend()
        return moving
