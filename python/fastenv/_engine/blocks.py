"""Blocks in the main process: their resets, their aborted steps, and their infos in each form."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastenv._core as _core
from fastenv._backends.rows import Rows
from fastenv._common.seeds import block_seeds
from fastenv._engine.engine import STEP
from fastenv._engine.last_observations import LastObservations
from fastenv._spaces.infos import Part, add_final, join_infos, merge_column, split_infos

Infos = dict[Any, Any]

_FINAL_OBS = ("final_obs", "_final_obs")
_FINAL = (*_FINAL_OBS, "final_info", "_final_info")


def reset_keywords(
    rows: Rows, seed: Any, options: Infos | None, mask: NDArray[np.bool_] | None
) -> dict[int, Infos]:
    """For ``Block.reset``, of each block that has a row to reset."""
    keywords: dict[int, Infos] = {}
    for env_id, own in enumerate(block_seeds(seed, rows.firsts)):
        if mask is None:
            keywords[env_id] = {"seed": own, "options": options}
        elif (part := mask[rows.slice_of(env_id)]).any():
            keywords[env_id] = {"seed": own, "options": options or None, "mask": part}
    return keywords


def aborted_step(
    last: LastObservations, env_id: int, failure: Infos, autoreset: _core.Autoreset
) -> tuple[Any, ...]:
    """Truncates every row, even one that awaits its autoreset, as all are reset together next."""
    finals = last.by_row(env_id)
    size, own = len(finals), list(range(len(finals)))
    infos = failures = merge_column(own, [failure] * size, size)
    if autoreset is _core.Autoreset.SAME_STEP:
        add_final(infos := {}, own, finals, failures, size)
    return last.of(env_id), np.zeros(size), np.zeros(size, bool), np.ones(size, bool), infos


def collect_gymnasium(driver: _core.LockStepDriver, rows: Rows) -> Any:
    by_block = driver.block_infos()
    result = driver.collect_gymnasium()
    if len(by_block) == 1:
        result[-1].update(by_block[0])
    elif by_block:
        parts = []
        for env_id, infos in enumerate(by_block):
            own = rows.slice_of(env_id)
            parts.append(Part(infos, own.stop - own.start, slice(None), own))
        result[-1].update(joined := join_infos(parts, rows.count))
        if "_final_obs" in joined and len(result) == 5:  # ALE's has no mask of its own.
            joined["_final_obs"] &= result[2] | result[3]
    return result


def collect_sb3(driver: _core.LockStepDriver, rows: Rows, reset_infos: list[Infos]) -> Any:
    by_block, is_step = driver.block_infos(), driver.pending() == STEP
    result = driver.collect_sb3(reset_infos)
    for env_id, infos in enumerate(by_block or [{}] * (len(rows.firsts) - 1)):
        own, size = rows.slice_of(env_id), len(rows.of(env_id))
        plain = _without(infos, _FINAL)
        split = split_infos(plain, size, slice(None)) if plain else []
        if not is_step:
            reset_infos[own.start : own.start + len(split)] = split
            continue
        ended = np.flatnonzero(result[2][own])
        if ended.size:
            finals = split_infos(infos, size, ended)
        for at, index in enumerate(ended.tolist()):
            if "final_obs" not in finals[at]:
                raise ValueError(
                    f"batched env {env_id} reset a row in the step that ended it, and gave no "
                    'infos["final_obs"], which SB3 needs to value the last state; return that'
                )
            last = _last_info(finals[at]) | {"terminal_observation": finals[at]["final_obs"]}
            result[3][own.start + index] = last | result[3][own.start + index]
            if split:
                reset_infos[own.start + index], split[index] = split[index], {}
        for row, info in enumerate(split, own.start):
            result[3][row] = info | result[3][row]
    return result


def last_infos(driver: _core.Driver, rows: Rows, ended: list[int]) -> list[Infos]:
    """The info of the step that ended each of these rows, which are in order."""
    assert isinstance(driver, _core.LockStepDriver)
    if not (by_block := driver.block_infos()):
        return [{} for _ in ended]
    found, ends = [], np.array(ended)
    for env_id, infos in enumerate(by_block):
        own = rows.of(env_id)
        indices = ends[(own.start <= ends) & (ends < own.stop)] - own.start
        found += split_infos(_without(infos, _FINAL_OBS), len(own), indices)
    return list(map(_last_info, found))


def _last_info(info: Infos) -> Infos:
    """A block that gives no ``final_info``, as ALE's, has only the one info for that step."""
    return info["final_info"] if "final_info" in info else _without(info, _FINAL_OBS)


def _without(infos: Infos, keys: tuple[str, ...]) -> Infos:
    return {key: value for key, value in infos.items() if key not in keys}
