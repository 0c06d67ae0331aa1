"""The part of an env's record that a snapshot holds, so that later restarts repeat too."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fastenv._common.errors import SnapshotError, summary_of
from fastenv._engine.batch_engine import BatchEngine
from fastenv._engine.record import Phase, Setter
from fastenv._snapshot.file import SavedEnv
from fastenv._worker.setters import setter_key

# These names are part of the file format.
_PLAIN_FIELDS = (
    "failures_in_a_row",
    "rebuilds",
    "seed",
    "seeds_derived",
    "restart_seed",
    "episodes_in_worker",
    "needs_recycling",
)


def save_records(engine: BatchEngine, env_ids: Sequence[int]) -> list[dict[str, Any]]:
    stored: dict[int, dict[str, Any] | None] = {}  # By identity, as most envs share their setters.

    def store(value: Any, name: str) -> dict[str, Any] | None:
        from fastenv._snapshot.state import values

        try:
            return stored.get(id(value)) or stored.setdefault(id(value), values.save(value))
        except Exception as error:
            if engine.rebuilder.restarts or engine.resets.replaces_envs:
                raise SnapshotError(
                    f"{name} cannot be saved ({summary_of(error)}), and a restarted or recycled "
                    "env would need that; pass only values that can be pickled"
                ) from error
            return None  # This batch replaces no env.

    saved = []
    for env_id in env_ids:
        record = engine.records[env_id]
        own = {name: copy.copy(getattr(record, name)) for name in _PLAIN_FIELDS}
        own["seed"] = record.base_seed()
        own["script_seeds"] = record.script_seeds or engine.backend.script_seeds
        own["steps_since_failure"] = int(engine.rebuilder.steps_since_failure[env_id])
        own["recycled_with"] = _recycled_with(engine, env_id)
        own["setters"] = [
            (method, value)
            for method, arguments in record.setters.values()
            if (value := store(arguments, f"what was given to {arguments[0]} of env {env_id}"))
        ]
        if record.scheduled_options is not None:
            own["scheduled_options"] = store(record.scheduled_options, "the schedule's options")
        saved.append(own)
    return saved


def load_records(targets: Mapping[int, SavedEnv]) -> dict[int, dict[str, Any]]:
    """Unpickles the users' values, and changes nothing."""
    loaded: dict[int, Any] = {}

    def load(value: dict[str, Any] | None) -> Any:
        from fastenv._snapshot.state import values

        if value is not None and id(value) not in loaded:
            loaded[id(value)] = values.load(value)
        return loaded.get(id(value))

    try:
        return {
            env_id: {
                **saved,
                "setters": [Setter(method, load(value)) for method, value in saved["setters"]],
                "scheduled_options": load(saved.get("scheduled_options")),
            }
            for env_id, env in targets.items()
            if (saved := env.get("record"))
        }
    except Exception as error:
        raise SnapshotError(
            f"the values that the snapshot's envs were given cannot be unpickled "
            f"({summary_of(error)}); define their classes before restoring"
        ) from error


def _recycled_with(engine: BatchEngine, env_id: int) -> tuple[int, int] | None:
    return engine.resets.recycler.group_of(env_id) if engine.resets.recycler else None


def check_workers(engine: BatchEngine, loaded: Mapping[int, dict[str, Any]]) -> None:
    """A whole batch recycles at the same resets only if the same envs share workers."""
    for env_id, own in loaded.items():
        then, now = own.get("recycled_with"), _recycled_with(engine, env_id)
        if then and now and then != now:
            count = len({each["recycled_with"] for each in loaded.values()})
            raise SnapshotError(
                f"the snapshot's envs were split among {count} workers, and recycle_after_episodes "
                f"counts by worker; give this batch the same split, as with workers={count}"
            )


def regroup_workers(engine: BatchEngine, loaded: Mapping[int, dict[str, Any]]) -> bool:
    """Returns whether any env was rebuilt, so that the envs share workers as they did."""
    recycler = engine.resets.recycler
    if recycler is None or not (recycler.has_limits and engine.rebuilder.restarts):
        return False
    return recycler.regroup({env_id: own["needs_recycling"][0] for env_id, own in loaded.items()})


def restore_record(engine: BatchEngine, env_id: int, loaded: dict[str, Any] | None) -> None:
    """With nothing saved, the env keeps its setters and seeds."""
    record = engine.records[env_id]
    record.restart_seed = record.sent_reset = None
    if loaded is not None:
        for name in (*_PLAIN_FIELDS, "scheduled_options"):
            setattr(record, name, copy.copy(loaded[name]))
        record.script_seeds = loaded.get("script_seeds")
        record.setters = {setter_key(*setter): setter for setter in loaded["setters"]}
        engine.rebuilder.steps_since_failure[env_id] = loaded["steps_since_failure"]
    engine.records.set_phase(
        env_id, Phase.RUNNING if record.restart_seed is None else Phase.ABORTED
    )
