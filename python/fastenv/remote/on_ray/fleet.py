"""A fleet whose workers run beside Ray actors."""

from __future__ import annotations

import atexit
import contextlib
import logging
import pickle
import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.exceptions import ActorDiedError

from fastenv import _core
from fastenv.engine.engine import CLOSE_SECONDS
from fastenv.engine.fleet import Rules
from fastenv.engine.placement import Place
from fastenv.engine.workers import Lane, WorkerFleet
from fastenv.errors import WorkerError, add_note, closed_error
from fastenv.layout import Layout
from fastenv.remote.on_ray import resources
from fastenv.remote.on_ray.actors import Actor
from fastenv.remote.on_ray.courier import Courier, await_farewells
from fastenv.remote.on_ray.host import Block, Charter, Culprit, edition
from fastenv.shards.process import Ending
from fastenv.shards.recipe import Recipe

if TYPE_CHECKING:
    from fastenv.remote.on_ray.cluster import Ray

logger = logging.getLogger("fastenv")

# More than an actor itself waits for its supervisor.
_ANSWER_SECONDS = 15.0
# For a close to travel there and back.
_TRAVEL_SECONDS = 1.0

_fleets: weakref.WeakSet[RayFleet] = weakref.WeakSet()


@dataclass
class _RemoteWorker:
    pid: int
    channel: _core.Channel
    actor: Actor
    courier: Courier

    @property
    def name(self) -> str:
        return f"pid {self.pid} on {self.actor.node}"

    def end(self, *, is_stuck: bool) -> Ending:
        self.courier.disconnect(self.actor, self.pid)
        if (answer := self._ask("end", is_stuck)) is None:
            return Ending(None, f"Ray says: {self.actor.loss}", "was lost with its Ray actor")
        ending: Ending = answer[0]
        self._blame(answer[1])
        return ending

    def is_stuck_at(self, ticket: int) -> bool:
        culprit = self._ask("find_stall", ticket)
        self._blame(culprit)
        return culprit is not None

    def _blame(self, culprit: Culprit | None) -> None:
        if culprit is not None:
            self.courier.disconnect(self.actor, self.pid)  # Or a late report could undo it.
            self.channel.set_progress(0, culprit[0], _core.Activity(culprit[1]))

    def retire(self, grace: float) -> None:
        self.courier.disconnect(self.actor, self.pid)
        self._ask("retire", grace)

    def resident_bytes(self) -> int:
        return self._ask("resident_bytes") or 0

    def _ask(self, method: str, *arguments: Any) -> Any:
        with contextlib.suppress(WorkerError):
            return self.actor.ask(method, self.pid, *arguments, timeout=_ANSWER_SECONDS)
        self.courier.drop(self.actor)
        self.actor.kill()
        return None


@dataclass(eq=False)
class _Group:
    """The places that share an actor."""

    places: list[Place]
    actor: Actor | None = None
    is_ready: bool = False

    @property
    def is_manned(self) -> bool:
        return self.is_ready and self.actor is not None and self.actor.loss is None


class RayFleet(WorkerFleet):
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
        size = cluster.workers_per_actor
        self._groups = [_Group(places[at : at + size]) for at in range(0, len(places), size)]
        inheritance = pickle.dumps(self._inheritance)
        self._charter = Charter(inheritance, _own_path(), [], start_method, env_timeout)
        self._blocks: tuple[list[Block], int] | None = None
        self._courier = Courier()
        _fleets.add(self)

    def _start_worker(self, place: Place) -> _RemoteWorker:
        group = next(group for group in self._groups if place in group.places)
        if not group.is_manned:
            try:
                self._start_actors()
            except WorkerError as error:
                # Ray places actors on a dead node until it notices, which it now has.
                if self._blocks is None or not isinstance(error.__cause__, ActorDiedError):
                    raise
                self._start_actors()
        assert group.actor is not None
        pid = group.actor.ask("start_worker", place, timeout=None)
        channel = self._courier.connect(group.actor, pid)
        return _RemoteWorker(pid, channel, group.actor, self._courier)

    def _share_observations(self, layout: Layout) -> _core.Observations:
        self._courier.observations = observations = super()._share_observations(layout)
        blocks = [Block(leaf.dtype, leaf.shape) for leaf in layout.leaves]
        self._blocks = blocks, self.rows.count
        for group in self._groups:
            assert group.actor is not None
            group.actor.ask("attach", *self._blocks, timeout=None)
        return observations

    def _confirm_stall(self, lane: Lane) -> bool:
        if cast("_RemoteWorker", lane.worker).is_stuck_at(lane.ticket):
            return True
        lane.stalled_for = 0.0
        return False

    # Starting actors

    def _start_actors(self) -> None:
        """All that are missing. After a failure or Ctrl-C, the next call starts them afresh."""
        self._dismiss_unready()
        self._require_open()
        try:
            self._man([group for group in self._groups if not group.is_manned])
        finally:
            self._dismiss_unready()

    def _dismiss_unready(self) -> None:
        for group in self._groups:
            if group.actor is not None and not group.is_manned:
                group.is_ready = False
                self._courier.drop(group.actor)
                group.actor.kill()

    def _require_open(self) -> None:
        """Another thread may close the batch at any time, and knows only of earlier actors."""
        if self.is_closed:
            raise closed_error()

    def _man(self, groups: list[_Group]) -> None:
        if not ray.is_initialized():
            raise WorkerError("Ray was shut down while the batch was open; create a new batch")
        demand = self._demand_for(groups)
        actors = []
        for group in groups:
            group.actor = Actor(self._actor_options(resources.scaled(demand, len(group.places))))
            actors.append(group.actor)
        self._require_open()
        self._greet(actors, demand)
        launches = [
            actor.submit("launch", self._charter._replace(places=group.places))
            for actor, group in zip(actors, groups, strict=True)
        ]
        for actor, group, launch in zip(actors, groups, launches, strict=True):
            actor.answer(launch, None)
            if self._blocks is not None:
                actor.ask("attach", *self._blocks, timeout=None)
            group.is_ready = True

    def _demand_for(self, groups: list[_Group]) -> resources.Amounts:
        """What each of these groups' workers will reserve."""
        demand, nodes = self._cluster._demand(), resources.live_nodes()

        def all_fit(each: resources.Amounts) -> bool:
            demands = [resources.scaled(each, len(group.places)) for group in self._groups]
            return self._cluster.autoscaling or resources.fit(demands, nodes)

        is_replacement = self._blocks is not None
        if is_replacement and not self._cluster.autoscaling and "CPU" in demand:
            needed = demand["CPU"] * sum(len(group.places) for group in groups)
            if not all_fit(demand) or ray.available_resources().get("CPU", 0) < needed:
                logger.warning("no CPUs are free for the restarted workers, so they will share")
                del demand["CPU"]
        if not all_fit(demand):
            raise WorkerError(
                f"the Ray cluster has no room for {len(self._places)} workers with "
                f"{resources.spell(demand, demand)} each, {self._cluster.workers_per_actor} to an "
                f"actor. Its nodes are: {resources.spell_nodes(nodes, demand)}. Ask for less, add "
                "nodes or, if they join on demand, pass autoscaling=True",
                call="construction",
            )
        return demand

    def _actor_options(self, demand: resources.Amounts) -> dict[str, Any]:
        return {
            "num_cpus": demand.pop("CPU", 0),
            "num_gpus": demand.pop("GPU", 0),
            "resources": demand,
            "runtime_env": self._cluster._actors_runtime_env(),
            "scheduling_strategy": "SPREAD" if self._cluster.spread else "DEFAULT",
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

    def _end_workers(self, timeout: float) -> bool:
        # Without its head node, Ray takes a minute to refuse a kill.
        longest = timeout + 2 * _TRAVEL_SECONDS
        return self._courier.stop(partial(self._close_actors, timeout), longest)

    def _close_actors(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout + _TRAVEL_SECONDS
        closes = {}
        for group in self._groups:
            if group.actor is not None and group.is_manned:
                with contextlib.suppress(ConnectionError):
                    closes[group.actor] = group.actor.submit("close", timeout)
        had_time = True
        for actor, close in closes.items():
            try:
                had_time &= actor.answer(close, max(deadline - time.monotonic(), 0))
            except WorkerError:  # One that had died took its envs with it.
                had_time &= time.monotonic() < deadline
        for group in self._groups:
            if group.actor is not None:
                group.actor.kill()
        return had_time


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
    for fleet in list(_fleets):
        fleet.close(CLOSE_SECONDS)
    await_farewells(CLOSE_SECONDS + _TRAVEL_SECONDS)
