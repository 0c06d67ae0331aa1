"""A backend whose workers run beside Ray actors."""

from __future__ import annotations

import atexit
import contextlib
import logging
import pickle
import sys
import time
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError

import fastenv._core as _core
from fastenv._backends.base import Rules
from fastenv._backends.placement import Place
from fastenv._backends.process.backend import ProcessBackend, WorkerSlot
from fastenv._backends.ray import grouping, resources
from fastenv._backends.ray.actors import Actor
from fastenv._backends.ray.node_actor import Block, LaunchConfig, edition
from fastenv._backends.ray.relay_thread import RelayThread, await_farewells
from fastenv._backends.ray.worker import RemoteWorker
from fastenv._common.errors import WorkerError, add_note, closed_error
from fastenv._common.limits import CLOSE_SECONDS
from fastenv._spaces.layout import Layout
from fastenv._worker.recipe import Recipe

if TYPE_CHECKING:
    from fastenv._backends.ray.cluster import Ray

logger = logging.getLogger("fastenv")

# After that many claims have lost their node to other work, each worker fends for itself.
_MOST_COLLISIONS = 5
# For a close to travel there and back.
_TRAVEL_SECONDS = 1.0

_backends: weakref.WeakSet[RayBackend] = weakref.WeakSet()


class RayBackend(ProcessBackend):
    is_remote = True

    def __init__(
        self,
        cluster: Ray,
        recipes: Sequence[Recipe],
        rules: Rules,
        places: list[Place],
        start_method: str | None,
        env_timeout: float | None,
    ) -> None:
        super().__init__(recipes, rules, places, start_method, env_timeout)
        self._cluster = cluster
        self._groups: list[grouping.Group] = []
        inheritance = pickle.dumps(self._source)
        self._launch_config = LaunchConfig(inheritance, _own_path(), [], start_method, env_timeout)
        self._blocks: tuple[list[Block], int] | None = None
        self._relay = RelayThread()
        _backends.add(self)

    def _start_worker(self, place: Place) -> RemoteWorker:
        origin = self._places[place.number]  # Workers that isolate envs share its reservation.
        if not any(group.is_manned and origin in group.places for group in self._groups):
            self._start_actors()
        actor = next(group.actor for group in self._groups if origin in group.places)
        assert actor is not None
        pid = actor.ask("start_worker", place, timeout=None)
        return RemoteWorker(pid, self._relay.connect(actor, pid), actor, self._relay)

    def _share_observations(self, layout: Layout) -> _core.Observations:
        self._relay.observations = observations = super()._share_observations(layout)
        blocks = [Block(leaf.dtype, leaf.shape) for leaf in layout.leaves]
        self._blocks = blocks, self.rows.count
        for group in self._groups:
            assert group.actor is not None
            group.actor.ask("attach", *self._blocks, timeout=None)
        return observations

    def _confirm_stall(self, lane: WorkerSlot) -> bool:
        if cast("RemoteWorker", lane.worker).is_stuck_at(lane.ticket):
            return True
        lane.stalled_for = 0.0
        return False

    # Starting actors

    def _start_actors(self) -> None:
        """All that are missing. After a failure or Ctrl-C, the next call starts them afresh."""
        collisions, may_meet_dead_node = 0, self._blocks is not None
        while True:
            is_crowded = collisions == _MOST_COLLISIONS
            try:
                return self._try_to_start(is_crowded=is_crowded)
            except WorkerError as error:
                if isinstance(error.__cause__, ActorUnschedulableError) and not is_crowded:
                    collisions += 1
                    grouping.pause_after_collision()
                elif isinstance(error.__cause__, ActorDiedError) and may_meet_dead_node:
                    # Ray places actors on a dead node until it notices, which it now has.
                    may_meet_dead_node = False
                else:
                    raise

    def _try_to_start(self, *, is_crowded: bool) -> None:
        self._dismiss_unready()
        self._require_open()
        try:
            self._man(is_crowded=is_crowded)
        finally:
            self._dismiss_unready()

    def _dismiss_unready(self) -> None:
        for group in self._groups:
            if group.actor is not None and not group.is_manned:
                group.is_ready = False
                self._relay.drop(group.actor)
                group.actor.kill()

    def _require_open(self) -> None:
        """Another thread may close the batch at any time, and knows only of earlier actors."""
        if self.is_closed:
            raise closed_error()

    def _man(self, *, is_crowded: bool) -> None:
        if not ray.is_initialized():
            raise WorkerError("Ray was shut down while the batch was open; create a new batch")
        kept = [group for group in self._groups if group.is_ready]
        served = {id(place) for group in kept for place in group.places}
        places = [place for place in self._places if id(place) not in served]
        demand = self._demand_for(len(places))
        groups = self._grouped(places, demand, is_crowded=is_crowded)
        self._groups = kept + groups
        actors = []
        for group in groups:
            group.actor = Actor(self._actor_options(group, demand))
            actors.append(group.actor)
        self._require_open()
        self._greet(actors, demand)
        launches = [
            actor.submit("launch", self._launch_config._replace(places=group.places))
            for actor, group in zip(actors, groups, strict=True)
        ]
        for actor, group, launch in zip(actors, groups, launches, strict=True):
            actor.answer(launch, None)
            if self._blocks is not None:
                actor.ask("attach", *self._blocks, timeout=None)
            group.is_ready = True

    def _grouped(
        self, places: list[Place], demand: resources.Amounts, *, is_crowded: bool
    ) -> list[grouping.Group]:
        cluster = self._cluster
        if len(places) > 1 and cluster._groups_by_node and resources.can_choose_nodes():
            # Or each loss would split the batch further. Workers with no CPUs must share the load.
            spread = cluster.spread and (self._blocks is None or not demand)
            groups = None if is_crowded else grouping.by_node(places, demand, spread=spread)
            if groups is not None:
                return groups
            logger.warning(
                "the Ray cluster has no room for all %d workers at once, so each waits for an "
                "actor of its own, which makes short steps slower; to keep them together, give "
                "workers_per_actor=",
                len(places),
            )
        return grouping.of_size(places, cluster._group_size)

    def _demand_for(self, workers: int) -> resources.Amounts:
        """What each of that many new workers will reserve."""
        demand, nodes = self._cluster._demand(), resources.live_nodes()
        size = self._cluster._group_size
        groups = grouping.of_size(self._places, size)

        def all_fit(each: resources.Amounts) -> bool:
            demands = [resources.scaled(each, len(group.places)) for group in groups]
            return self._cluster.autoscaling or resources.fit(demands, nodes)

        may_share = self._blocks is not None and not self._cluster.autoscaling and "CPU" in demand
        if may_share and not (all_fit(demand) and resources.await_cpus(demand["CPU"] * workers)):
            logger.warning("no CPUs are free for the restarted workers, so they will share")
            del demand["CPU"]
        if not all_fit(demand):
            together = f", {size} to an actor" if size > 1 else ""
            raise WorkerError(
                f"the Ray cluster has no room for {len(self._places)} workers with "
                f"{resources.spell(demand, demand)} each{together}. Its nodes are: "
                f"{resources.spell_nodes(nodes, demand)}. Ask for less, add nodes or, if they join "
                "on demand, pass autoscaling=True",
                call="construction",
            )
        return demand

    def _actor_options(self, group: grouping.Group, each: resources.Amounts) -> dict[str, Any]:
        demand = resources.scaled(each, len(group.places))
        strategy: object = "SPREAD" if self._cluster.spread else "DEFAULT"
        if group.node_id is not None:
            strategy = resources.only_on(group.node_id)
        return {
            "num_cpus": demand.pop("CPU", 0),
            "num_gpus": demand.pop("GPU", 0),
            "resources": demand,
            "runtime_env": self._cluster._actors_runtime_env(),
            "scheduling_strategy": strategy,
        }

    def _greet(self, actors: list[Actor], demand: resources.Amounts) -> None:
        waiting = {actor.submit("greet"): actor for actor in actors}
        seconds = self._cluster.start_timeout
        deadline = time.monotonic() + seconds
        while waiting:
            ready, _ = ray.wait(list(waiting), timeout=max(deadline - time.monotonic(), 0))
            if not ready:
                raise WorkerError(
                    f"{len(waiting)} of {len(actors)} Ray actors had not started after "
                    f"start_timeout={seconds:g} s. Each worker needs "
                    f"{resources.spell(demand, demand)}, and the cluster now has "
                    f"{resources.spell(ray.available_resources(), demand)} free. `ray status` "
                    "shows the rest; raise start_timeout if a runtime_env or a node is on its way",
                    call="construction",
                )
            _check_greeting(waiting.pop(ready[0]), ready[0])

    # The end

    def _end_workers(self, timeout: float | None) -> bool:
        # Without its head node, Ray takes a minute to refuse a kill.
        longest = None if timeout is None else timeout + 2 * _TRAVEL_SECONDS
        return self._relay.stop(partial(self._close_actors, timeout), longest)

    def _close_actors(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (timeout or 0) + _TRAVEL_SECONDS
        closes = {}
        for group in self._groups:
            if group.actor is not None and group.is_manned:
                with contextlib.suppress(ConnectionError):
                    closes[group.actor] = group.actor.submit("close", timeout)
        had_time = True
        for actor, close in closes.items():
            try:
                if timeout is None:
                    _await_while_alive(actor, close)
                    deadline = time.monotonic() + _TRAVEL_SECONDS
                had_time &= actor.answer(close, max(deadline - time.monotonic(), 0))
            except WorkerError:  # One that had died took its envs with it.
                had_time &= timeout is None or time.monotonic() < deadline
        for group in self._groups:
            if group.actor is not None:
                group.actor.kill()
        return had_time


def _await_while_alive(actor: Actor, call: Any) -> None:
    while not ray.wait([call], timeout=_TRAVEL_SECONDS)[0]:
        actor.ask("greet", timeout=CLOSE_SECONDS)


def _check_greeting(actor: Actor, greeting: Any) -> None:
    try:
        their_edition, actor.node = actor.answer(greeting, None)
    except WorkerError as error:
        add_note(
            error, "Every node needs fastenv installed, and must be able to set up runtime_env."
        )
        raise
    if their_edition != edition():
        raise WorkerError(
            f"{actor.node} has another fastenv ({their_edition}) than this process ({edition()}); "
            "install the same one on every node",
            call="construction",
        )


def _own_path() -> list[str]:
    """Where the user's modules are. Installed packages are each node's own business."""
    prefixes = [Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    entries = [Path(entry).absolute() for entry in sys.path if isinstance(entry, str)]
    return [
        str(entry)
        for entry in entries
        if not entry.name.endswith("-packages") and not any(map(entry.is_relative_to, prefixes))
    ]


@atexit.register
def _close_before_ray_does() -> None:
    for backend in list(_backends):
        backend.close_implicitly()
    await_farewells(CLOSE_SECONDS + _TRAVEL_SECONDS)
