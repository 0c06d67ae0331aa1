"""``fastenv.remote.Ray``: its settings, and the connection."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import ray

from fastenv._backends.ray.actors import session
from fastenv._backends.ray.backend import RayBackend
from fastenv._backends.ray.groups import ActorConfig
from fastenv._backends.ray.resources import Amounts, live_nodes, room_on, rounded_down, scaled
from fastenv._common.options import SECONDS, Cluster, Rule, one_of, whole_number

_CONNECT_SECONDS = 10.0
_UPLOAD_KEYS = ("working_dir", "py_modules", "excludes")
# Ray uploads local files only as it connects. These are the ones, and the connection's session.
_uploaded: tuple[dict[str, Any], object] | None = None

_AMOUNT = Rule(
    lambda value: SECONDS.accepts(value) and (value == 0 or value >= 0.0001),
    "an amount: 0, or at least 0.0001",
)
_SWITCH = Rule(lambda value: isinstance(value, bool), "True or False")
_RULES = {
    "address": Rule(
        lambda value: value is None or (isinstance(value, str) and bool(value)),
        '"HOST:PORT" of the head node, or None for the cluster at hand',
    ),
    "num_cpus": _AMOUNT,
    "num_gpus": _AMOUNT,
    "resources": Rule(
        lambda value: (
            value is None
            or (
                isinstance(value, Mapping)
                and all(isinstance(name, str) and name not in ("CPU", "GPU") for name in value)
                and all(map(_AMOUNT.accepts, value.values()))
            )
        ),
        'a dict of custom resources and their amounts, such as {"carla": 1}',
    ),
    "runtime_env": Rule(
        lambda value: value is None or isinstance(value, Mapping), "a dict, as Ray describes it"
    ),
    "spread": _SWITCH,
    "workers_per_actor": Rule(
        lambda value: one_of("auto").accepts(value) or whole_number(1).accepts(value),
        '"auto", or a whole number, at least 1',
    ),
    "start_timeout": Rule(lambda value: SECONDS.accepts(value) and value > 0, "seconds, above 0"),
    "autoscaling": _SWITCH,
}


@dataclass(frozen=True)
class Ray(Cluster):
    """Puts a batch's workers on a Ray cluster, as the ``cluster=`` option of any batch class.

    It holds only settings, so several batches may share one. Ray is connected when a batch is
    made, unless it already is, and stays connected.

    Args:
        address: As for ``ray.init``. None is the cluster that this process is connected to, or
            else one that is running on this machine or named by ``RAY_ADDRESS``.
        num_cpus: For each worker.
        num_gpus: For each worker, which sees only its own.
        resources: Custom resources for each worker.
        runtime_env: Ray's ``runtime_env`` for the actors.
        spread: Whether to spread the workers over the nodes.
        workers_per_actor: Workers that share an actor, and with it one message per step. With
            "auto", workers that reserve only CPUs share with the others on their node.
        start_timeout: Seconds for the actors to get their resources and their ``runtime_env``.
        autoscaling: Whether nodes may join, so that it is worth waiting for missing resources.
    """

    address: str | None = None
    _: KW_ONLY
    num_cpus: float = 1
    num_gpus: float = 0
    resources: Mapping[str, float] | None = None
    runtime_env: Mapping[str, Any] | None = None
    spread: bool = True
    workers_per_actor: int | Literal["auto"] = "auto"
    start_timeout: float = 120
    autoscaling: bool = False

    _supports = RayBackend.supports

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            rule.require(name, getattr(self, name))
        if self.num_gpus > 1 and self.num_gpus % 1:
            raise ValueError(
                f"num_gpus={self.num_gpus} is not valid: give a part of one GPU, or a whole number"
            )
        if self._group_size > 1 and round(self.num_gpus * self._group_size, 4) > 1:
            raise ValueError(
                f"{self.workers_per_actor} workers with num_gpus={self.num_gpus} would each see "
                "all of their actor's GPUs; lower workers_per_actor until they share one"
            )

    @property
    def _group_size(self) -> int:
        """How many workers must find room together."""
        return 1 if self.workers_per_actor == "auto" else self.workers_per_actor

    def _demand(self) -> Amounts:
        """Of one worker."""
        amounts = {"CPU": self.num_cpus, "GPU": self.num_gpus, **(self.resources or {})}
        return {name: rounded_down(amount) for name, amount in amounts.items() if amount}

    def _room(self) -> int:
        self._connect()
        # More workers than CPUs gain nothing, however little each one reserves.
        demand = self._demand() | {"CPU": max(self.num_cpus, 1.0)}
        demand = scaled(demand, self._group_size)
        actors = sum(room_on(node, demand) for node in live_nodes().values())
        return max(int(actors), 1) * self._group_size

    def _local_files(self) -> dict[str, Any]:
        """The part of ``runtime_env`` that has to be uploaded."""
        given = self.runtime_env or {}
        sources = [given.get("working_dir"), *(given.get("py_modules") or ())]
        if all(source is None or "://" in str(source) for source in sources):
            return {}
        kept = {key: given[key] for key in _UPLOAD_KEYS if key in given}
        return {key: own.copy() if isinstance(own, list) else own for key, own in kept.items()}

    def _actor_config(self) -> ActorConfig:
        demand, uploads = self._demand(), self._local_files()
        # Ray hands out devices by actor, and a custom resource may stand for one.
        is_by_node = self.workers_per_actor == "auto" and demand.keys() <= {"CPU"}
        size = None if is_by_node else self._group_size
        # Actors inherit what was uploaded.
        rest = {key: own for key, own in (self.runtime_env or {}).items() if key not in uploads}
        return ActorConfig(demand, size, self.spread, self.autoscaling, self.start_timeout, rest)

    def _make_backend(self, *arguments: Any) -> RayBackend:
        self._connect()
        return RayBackend(self._actor_config(), *arguments)

    def _connect(self) -> None:
        global _uploaded
        head, uploads = _reach(self.address), self._local_files()
        if not ray.is_initialized():
            try:
                # A copy of its own, as `uploads` is compared later.
                ray.init(address=self.address or "auto", runtime_env=self._local_files() or None)
            except ConnectionError as error:
                raise ConnectionError(
                    f"cannot connect to a Ray cluster ({error}); start one with `ray start "
                    "--head`, give its address=, or call ray.init() first"
                ) from error
            _uploaded = uploads, session()
            return
        if uploads and _uploaded != (uploads, session()):
            raise ValueError(
                f"runtime_env names local files, {uploads}, which Ray uploads only as it connects, "
                "and this process is already connected; give them to the first batch's Ray(...) "
                "too, or move them to your own ray.init(runtime_env=...)"
            )
        if head is not None:
            current = ray.get_runtime_context().gcs_address
            if head != _reach(current):
                raise ValueError(
                    f"address={self.address!r}, but this process is connected to Ray at "
                    f"{current}; leave out address=, or call ray.shutdown() first"
                )


def _reach(address: str | None) -> tuple[str, int] | None:
    """The IP and port behind HOST:PORT. Ray itself would try a dead one for minutes."""
    if address in (None, "auto", "local") or "://" in address:
        return None
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if host is None or port is None:
        raise ValueError(f'address={address!r} is not valid: give "HOST:PORT" of the head node')
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            ip = connection.getpeername()[0]
            # A machine has several addresses, and reaches itself from the one that it dials.
            return "this machine" if ip == connection.getsockname()[0] else ip, port
    except OSError as error:
        raise ConnectionError(
            f"no Ray cluster answers at {address} ({error}); "
            "give the address that `ray start --head` printed"
        ) from error
