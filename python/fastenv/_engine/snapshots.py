"""Taking a batch's snapshot, and restoring one wholly or not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from fastenv._backends.base import Call
from fastenv._backends.selection import refuse_for_blocks
from fastenv._common.errors import SnapshotError, name_envs, summary_of
from fastenv._core import Autoreset, Ledger
from fastenv._engine.engine import BLOCKING, RESET
from fastenv._engine.lock_step_engine import LockStepEngine
from fastenv._engine.record import Phase
from fastenv._engine.saved_records import (
    check_workers,
    load_records,
    regroup_workers,
    restore_record,
    save_records,
)
from fastenv._snapshot import labels
from fastenv._snapshot.file import Account, Contents, SavedEnv, SavedRow, Snapshot, contents_of
from fastenv._spaces.layout import Layout, Leaf


def take(
    engine: LockStepEngine, env_ids: Sequence[int], with_script_streams: bool = False
) -> Snapshot:
    """``with_script_streams``: the caller saves the main process's global generators too."""
    _refuse_unsupported(engine)
    engine.ensure_idle("snapshot")
    engine.require_reset_done("take a snapshot")
    if not env_ids:
        raise ValueError("indices is empty; choose at least one env, or leave it out for all")
    try:
        captured = engine.call(Call("capture", env_ids, (with_script_streams,), "snapshot"))
    finally:
        # Whatever else went wrong with such an env follows from this.
        if restarted := [each for each in env_ids if engine.records[each].phase is Phase.REBUILT]:
            raise SnapshotError(
                f"{name_envs(restarted)} restarted since the last step, so the running episode "
                "is gone; step or reset, and then take the snapshot"
            )
    envs = [_saved(engine, env_id, *own) for env_id, own in zip(env_ids, captured, strict=True)]
    for saved, record in zip(envs, save_records(engine, env_ids), strict=True):
        saved["record"] = record
    return Snapshot(
        Contents(
            envs=envs,
            num_envs=engine.count,
            leaves=_described(engine.layout),
            total_steps=engine.ledger.total_steps,
            total_episodes=engine.ledger.total_episodes,
        )
    )


def _refuse_unsupported(engine: LockStepEngine) -> None:
    if engine.rows.has_blocks:
        refuse_for_blocks("be in a snapshot", "save its arrays with a method of its own")
    if engine.resets.spares is not None:
        raise SnapshotError(
            "a snapshot cannot hold the twins that are resetting; leave out spare_fns= to use one"
        )


def _saved(engine: LockStepEngine, env_id: int, state: bytes, shown: list[list[Any]]) -> SavedEnv:
    pairs = zip(engine.rows.of(env_id), shown, strict=True)
    first, *others = [_saved_row(engine, row, leaves) for row, leaves in pairs]
    saved = cast("SavedEnv", {"env_id": env_id, "state": state, **first})
    if others:
        saved["other_rows"], saved["game"] = others, _account(engine.driver.env_ledger, env_id)
    return saved


def _saved_row(engine: LockStepEngine, row: int, leaves: list[Any]) -> SavedRow:
    return {
        "observation": [
            _pickled(value, f"{leaf.name} of env {row}") if leaf.dtype is None else value.tobytes()
            for leaf, value in zip(engine.layout.leaves, leaves, strict=True)
        ],
        "variables": _pickled(engine.episodes.variables_of(row), f"variables[{row}]"),
        **_account(engine.ledger, row),
    }


def _account(ledger: Ledger, index: int) -> Account:
    total, length, count, episode_index, seconds, finished = ledger.account(index)
    return Account(
        episode_return=total,
        episode_length=length,
        episode_count=count,
        episode_index=episode_index,
        episode_seconds=seconds,
        finished=finished,
    )


def _rows_of(saved: SavedEnv) -> list[SavedRow]:
    return [saved, *saved.get("other_rows", ())]


def _pickled(value: Any, name: str) -> bytes:
    try:
        return labels.dumps(value)
    except Exception as error:
        raise SnapshotError(
            f"{name} cannot be pickled ({summary_of(error)}); keep only plain data there"
        ) from error


def _described(layout: Layout) -> list[tuple[str, str | None, tuple[int, ...]]]:
    return [
        (leaf.name, None if leaf.dtype is None else leaf.dtype.str, leaf.shape)
        for leaf in layout.leaves
    ]


def observations(engine: LockStepEngine, snapshot: Snapshot) -> Any:
    """The batch of observations in a snapshot of all of its envs."""
    saved = [row for env in contents_of(snapshot)["envs"] for row in _rows_of(env)]
    rows = [_observation(engine.layout, row) for row in saved]
    columns = [
        (list if leaf.dtype is None else np.stack)([leaf.find(row) for row in rows])
        for leaf in engine.layout.leaves
    ]
    return engine.layout.batch(columns, engine.config.mapping)


def restore(
    engine: LockStepEngine,
    snapshot: Snapshot,
    env_ids: Sequence[int] | None,
    with_script_streams: bool = False,
) -> Any:
    contents = contents_of(snapshot)
    is_whole = env_ids is None and len(set(snapshot.env_ids)) == contents["num_envs"]
    _refuse_unsupported(engine)
    engine.ensure_idle("restore")
    targets = _targets(engine, contents, env_ids, is_whole=is_whole)
    rows = {
        row: saved
        for env_id, env in targets.items()
        for row, saved in zip(engine.rows.of(env_id), _rows_of(env), strict=True)
    }
    try:
        variables = {row: labels.loads(saved["variables"]) for row, saved in rows.items()}
        shown = {row: _observation(engine.layout, saved) for row, saved in rows.items()}
    except Exception as error:
        raise SnapshotError(
            f"the snapshot's variables or observations cannot be unpickled ({summary_of(error)}); "
            "define their classes before restoring"
        ) from error
    records = load_records(targets)
    if is_whole:
        check_workers(engine, records)
    _prepare(engine, targets, with_script_streams, is_whole)

    engine.set_reset_reason("its last restore did not finish")
    if regroup_workers(engine, records):
        _prepare(engine, targets, with_script_streams, is_whole)
    for env_id in targets:
        restore_record(engine, env_id, records.get(env_id))
    first_resets = [(engine.records[env_id].first_reset(),) for env_id in targets]
    engine.call(Call("commit_restore", list(targets), first_resets, "restore"))
    for row, saved in rows.items():
        _restore_account(engine.ledger, row, saved)
        engine.episodes.set_variables(row, variables[row])
    if engine.rows.has_games:
        shown = {env_id: [shown[row] for row in engine.rows.of(env_id)] for env_id in targets}
        for env_id, env in targets.items():
            _restore_account(engine.driver.env_ledger, env_id, env["game"])
    if is_whole:
        engine.ledger.total_steps = contents["total_steps"]
        engine.ledger.total_episodes = contents["total_episodes"]
    engine.start_showing(shown, BLOCKING)
    return engine.finish(RESET, engine.driver.collect_gymnasium)[0]


def _targets(
    engine: LockStepEngine, contents: Contents, env_ids: Sequence[int] | None, *, is_whole: bool
) -> dict[int, SavedEnv]:
    """Which state goes into which env, if all of it fits."""
    saved = contents["envs"]
    if env_ids is None:
        env_ids = [env["env_id"] for env in saved]
        if max(env_ids) >= engine.count or (is_whole and contents["num_envs"] != engine.count):
            raise SnapshotError(
                f"the snapshot comes from a batch of {contents['num_envs']} envs, and this one "
                f"has {engine.count}; create as many, or say where the states go with indices="
            )
    elif len(saved) == 1 and env_ids:
        saved = saved * len(env_ids)
    elif len(saved) != len(env_ids) or len(set(env_ids)) != len(env_ids):
        raise SnapshotError(
            f"the snapshot holds {len(saved)} envs, and indices names {len(set(env_ids))}; "
            "give a different index for each"
        )
    if contents["leaves"] != _described(engine.layout):
        raise SnapshotError(
            f"the snapshot's observations are {contents['leaves']}, but this batch's are "
            f"{_described(engine.layout)}; restore it into envs from the same factories"
        )
    has_finished = any(env.get("game", env)["finished"] for env in saved)
    if engine.config.autoreset is Autoreset.SAME_STEP and has_finished:
        raise SnapshotError(
            "the snapshot has envs that await a reset, which same-step autoreset never does; "
            "restore it into a batch with the autoreset mode that it was taken in"
        )
    targets = dict(zip(env_ids, saved, strict=True))
    for env_id, env in targets.items():
        if len(_rows_of(env)) != len(engine.rows.of(env_id)):
            raise SnapshotError(
                f"the snapshot's env {env['env_id']} has {len(_rows_of(env))} rows, and env "
                f"{env_id} here has {len(engine.rows.of(env_id))}; restore it into the same game"
            )
    if len(targets) < engine.count:
        engine.require_reset_done("restore only some envs")
    return targets


def _observation(layout: Layout, saved: SavedRow) -> Any:
    def load(leaf: Leaf, data: bytes) -> Any:
        if leaf.dtype is None:
            return labels.loads(data)
        return np.frombuffer(data, leaf.dtype).reshape(leaf.shape).copy()

    pairs = zip(layout.leaves, saved["observation"], strict=True)
    return layout.observation([load(leaf, data) for leaf, data in pairs])


def _prepare(
    engine: LockStepEngine, targets: dict[int, SavedEnv], with_script_streams: bool, is_whole: bool
) -> None:
    """Every env checks its state before any env takes one."""
    states = [(saved["state"], with_script_streams, is_whole) for saved in targets.values()]
    try:
        engine.call(Call("prepare_restore", list(targets), states, "restore"))
    except Exception:
        with contextlib.suppress(Exception):
            engine.call(Call("prepare_restore", list(targets), (None,), "restore"))
        raise


def _restore_account(ledger: Ledger, index: int, saved: Account) -> None:
    ledger.set_account(
        index,
        (
            saved["episode_return"],
            saved["episode_length"],
            saved["episode_count"],
            saved["episode_index"],
            saved["episode_seconds"],
            saved["finished"],
        ),
    )
