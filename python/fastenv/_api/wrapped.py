"""Snapshots of a batch together with the vector wrappers around it."""

from __future__ import annotations

import os
from typing import Any

from fastenv._api.base import Indices, LockStepBase, engine_of
from fastenv._common.errors import SnapshotError
from fastenv._engine import snapshots
from fastenv._snapshot import labels
from fastenv._snapshot.file import Snapshot, contents_of


def snapshot(envs: Any, indices: Indices = None) -> Snapshot:
    """As ``envs.snapshot()``, and includes any vector wrappers around the batch.

    Args:
        envs: A ``VectorEnv`` or ``sb3.VecEnv``, or the outermost of Gymnasium's or SB3's vector
            wrappers around one.
        indices: The envs to take, of a batch without wrappers.

    Raises:
        SnapshotError: Part of the state cannot be captured.
    """
    wrappers, batch = unwrap(envs, indices)
    if not wrappers:
        return batch.snapshot(indices)
    from fastenv._snapshot.wrapper_observations import last_observations

    taken = take_whole(envs, with_script_streams=False)
    observations = snapshots.observations(engine_of(batch), taken)
    for wrapper, inner in reversed(list(zip(wrappers, [*wrappers[1:], batch], strict=True))):
        observations = last_observations(wrapper, inner, observations)
    contents_of(taken)["wrapped_observations"] = labels.dumps(observations)
    return taken


def restore(envs: Any, snapshot: Snapshot | str | os.PathLike[str], indices: Indices = None) -> Any:
    """As ``envs.restore()``, and also restores any vector wrappers around the batch.

    Returns:
        The observations that ``envs``, the outermost wrapper, had last returned.

    Raises:
        SnapshotError: The snapshot is of other envs or wrappers. Nothing has changed.
    """
    wrappers, batch = unwrap(envs, indices)
    if not wrappers:
        return batch.restore(snapshot, indices)
    if not isinstance(snapshot, Snapshot):
        snapshot = Snapshot.load(snapshot)
    restore_whole(envs, snapshot, with_script_streams=False)
    return labels.loads(contents_of(snapshot)["wrapped_observations"])


def take_whole(envs: Any, *, with_script_streams: bool) -> Snapshot:
    """``with_script_streams`` says that the caller saves the main process's global generators."""
    from fastenv._snapshot import state

    wrappers, batch = unwrap(envs)
    engine = engine_of(batch)
    with engine.exclusive("snapshot"):
        taken = snapshots.take(engine, range(engine.count), with_script_streams)
    if wrappers:
        surroundings = _surroundings(with_script_streams)
        contents_of(taken)["wrappers"] = state.capture_wrappers(wrappers, batch, surroundings)
    return taken


def restore_whole(envs: Any, snapshot: Snapshot, *, with_script_streams: bool) -> None:
    """Restores what ``take_whole`` returned."""
    from fastenv._snapshot import state

    wrappers, batch = unwrap(envs)
    saved = contents_of(snapshot).get("wrappers")
    if wrappers and saved is None:
        raise SnapshotError(
            f"the snapshot was taken without {_names(wrappers)}, which would keep the state that "
            "they have now; take it through them, or restore only the envs with "
            "envs.unwrapped.restore(...)"
        )
    if saved is not None and not wrappers:
        raise SnapshotError("the envs were saved with vector wrappers; put the same around these")
    surroundings = _surroundings(with_script_streams)
    apply = state.prepare_wrappers(wrappers, batch, saved, surroundings) if saved else lambda: None
    with engine_of(batch).exclusive("restore"):
        snapshots.restore(engine_of(batch), snapshot, None, with_script_streams)
    apply()


def _surroundings(with_script_streams: bool) -> Any:
    from fastenv._snapshot.state import Surroundings

    return Surroundings(uses_script_streams=True, script_streams_are_saved=with_script_streams)


def unwrap(envs: Any, indices: Indices = None) -> tuple[list[Any], LockStepBase]:
    """The wrappers, outermost first, and the batch."""
    from fastenv._snapshot.state.layers import is_vector_wrapper

    wrappers, inner = [], envs
    while is_vector_wrapper(inner):
        wrappers.append(inner)
        inner = inner.venv if "venv" in vars(inner) else inner.env
    if not isinstance(inner, LockStepBase):
        raise TypeError(
            f"a {type(inner).__name__} cannot be saved or restored here; give a fastenv.VectorEnv "
            "or a fastenv.sb3.VecEnv, with or without vector wrappers"
        )
    if wrappers and indices is not None:
        raise SnapshotError(
            f"the state of {_names(wrappers)} is of the whole batch; leave out indices, or use "
            "envs.unwrapped for the envs alone"
        )
    return wrappers, inner


def _names(wrappers: list[Any]) -> str:
    return " and ".join(type(wrapper).__name__ for wrapper in wrappers)
