"""What the main process knows of each env, apart from the ledger and the env's worker."""

from __future__ import annotations

import enum
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastenv._common.seeds import derived_seed

Keywords = Mapping[str, Any]  # Those of an env's reset().


class Phase(enum.Enum):
    """How the env in the worker relates to its rows in the batch."""

    RUNNING = enum.auto()  # Its rows show its own last step or reset.
    RESET_SENT = enum.auto()  # Likewise, and its last command was a reset that may need a retry.
    REBUILT = enum.auto()  # It is new after a failure, and its rows still show the old env.
    ABORTED = enum.auto()  # It is new, the old episode has been ended, and it awaits a reset.
    STOPPED = enum.auto()  # In a pool: it cannot step until the user resets it.


class Setter(NamedTuple):
    """An ``EnvRunner`` method and its arguments. Snapshots store both."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(slots=True)
class EnvRecord:
    phase: Phase = Phase.RUNNING  # Change it through Records.set_phase.
    stop_reason: str = ""  # Why it is STOPPED.
    failure: str | None = None  # The cause of its latest restart.
    failures_in_a_row: int = 0
    rebuilds: int = 0
    script_seeds: tuple[int, ...] | None = None  # Those of the batch that a snapshot came from.

    sent_reset: Keywords | None = None  # Its last command, if that was a reset.
    queued_reset: Keywords | None = None  # In a pool: a reset that waits for a step to end.
    scheduled_options: Any = None  # What the schedule gave its last reset.

    seed: int | None = None  # The last one that a reset had, and the base of derived seeds.
    seeds_derived: int = 0
    has_users_seed: bool = False  # Whether the user chose the seed of its last reset.
    restart_seed: int | None = None  # For the first reset after a restart, if that has no other.

    setters: dict[tuple[Any, ...], Setter] = field(default_factory=dict)  # In calling order.
    log_files: tuple[str, ...] = ()

    # For the env, and for its spare.
    episodes_in_worker: list[int] = field(default_factory=lambda: [0, 0])
    needs_recycling: list[bool] = field(default_factory=lambda: [False, False])

    @property
    def is_rebuilt(self) -> bool:
        return self.phase in (Phase.REBUILT, Phase.ABORTED)

    def note_seed(self, seed: int | None) -> None:
        if seed is not None and seed != self.seed:
            self.seed, self.seeds_derived = seed, 0

    def base_seed(self) -> int:
        """Drawn once if no reset had a seed, so that a snapshot can hold it."""
        if self.seed is None:
            self.seed = secrets.randbits(63)
        return self.seed

    def derive_seed(self, env_id: int) -> int:
        self.seeds_derived += 1
        return derived_seed(self.base_seed(), env_id, self.seeds_derived)

    def first_reset(self) -> dict[str, Any] | None:
        """For a restarted env that a call reaches before the batch has reset it."""
        if self.restart_seed is None:
            return None
        options = {} if self.scheduled_options is None else {"options": self.scheduled_options}
        return {"seed": self.restart_seed, **options}


class Records(dict[int, EnvRecord]):
    """By env id. A record is created when it is first used."""

    def __init__(self) -> None:
        self.not_running: set[int] = set()  # An index, so that a step need not read every record.

    def __missing__(self, env_id: int) -> EnvRecord:
        return self.setdefault(env_id, EnvRecord())

    def set_phase(self, env_id: int, phase: Phase) -> None:
        self.not_running.add(env_id)  # First, in case of Ctrl-C.
        self[env_id].phase = phase
        if phase is Phase.RUNNING:
            self.not_running.discard(env_id)
