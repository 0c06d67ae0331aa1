"""``--sweep``: which batch sizes and worker counts are tried, and which is recommended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastenv._common.limits import MAX_ENVS
from fastenv.cli.bench import contenders
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import NamedEnv
from fastenv.cli.bench.results import Result, ResultSet

_SIZE_FACTOR = 4
_MOST_SINGLE_ENV_WORKERS = 128
# A larger batch changes how an agent learns, so it has to earn more than other workers do.
SIZE_TOLERANCE = 0.1
WORKERS_TOLERANCE = 0.05
_SHARE_OF_FREE_MEMORY = 0.8


class Cell(NamedTuple):
    num_envs: int
    workers: int | None  # None leaves it to fastenv.

    @property
    def name(self) -> str:
        return f"num_envs={self.num_envs}, workers={'auto' if self.is_auto else self.workers}"

    @property
    def is_auto(self) -> bool:
        return self.workers is None

    @property
    def contender(self) -> Contender:
        envs = contenders.vector_env({} if self.workers is None else {"workers": self.workers})
        return contenders.resized(envs, self.num_envs, self.name)


def _order(cell: Cell) -> tuple[int, int]:
    return cell.num_envs, -1 if cell.workers is None else cell.workers


def grid(given: Cell, cpus: int) -> list[Cell]:
    """Around the batch that was asked for, which is always among them."""
    smaller, larger = given.num_envs // _SIZE_FACTOR, given.num_envs * _SIZE_FACTOR
    cells = {given}
    for size in (max(smaller, 1), given.num_envs, min(larger, MAX_ENVS)):
        counts = [0, max(cpus // 2, 1), 2 * cpus, given.workers or 0]
        if size <= _MOST_SINGLE_ENV_WORKERS:
            counts.append(size)
        cells |= {Cell(size, None), *(Cell(size, min(count, size)) for count in counts)}
    return sorted(cells, key=_order)


def that_fit(cells: Sequence[Cell], bytes_per_env: float, free_bytes: int) -> list[Cell]:
    """All exist at once, so the largest are left out where memory is short."""
    room = free_bytes * _SHARE_OF_FREE_MEMORY
    for count, cell in enumerate(cells):
        workers = cell.num_envs if cell.workers is None else cell.workers
        room -= cell.num_envs * bytes_per_env + workers * contenders.LEAST_BYTES_PER_PROCESS
        if room < 0:
            return list(cells[:count])
    return list(cells)


def recommend(rates: Mapping[Cell, float]) -> Cell:
    """The smallest batch that is nearly the fastest; for it, the plainest workers that are too."""
    enough = max(rates.values()) * (1 - SIZE_TOLERANCE)
    size = min(cell.num_envs for cell, rate in rates.items() if rate >= enough)
    rivals = {cell: rate for cell, rate in rates.items() if cell.num_envs == size}
    enough = max(rivals.values()) * (1 - WORKERS_TOLERANCE)
    close = [cell for cell, rate in rivals.items() if rate >= enough]
    return min(close, key=_order)


def candidates(
    cells: Sequence[Cell], results: ResultSet, given: Cell, cpus: int
) -> dict[str, Cell | None]:
    """The best cell, and the best of the given size, as they did in the grid."""
    ran = {cell: results[cell.name] for cell in cells if cell.name in results}
    if any(cell.is_auto and each.workers == cell.num_envs > cpus for cell, each in ran.items()):
        # fastenv keeps these envs apart, and sharing a process could change their results.
        ran = {cell: each for cell, each in ran.items() if cell.workers in (None, cell.num_envs)}
    rates = {cell: rate for cell, result in ran.items() if (rate := result.steps_per_second)}
    same_size = {cell: rate for cell, rate in rates.items() if cell.num_envs == given.num_envs}
    return {
        "recommended": recommend(rates) if rates else None,
        "for_given_size": recommend(same_size) if same_size else None,
    }


def rows_as_json(cells: Sequence[Cell], results: ResultSet) -> list[dict[str, Any]]:
    left_out = Result("", "fastenv", error="it would not fit in the free memory")
    return [_as_json(cell, results.get(cell.name, left_out)) for cell in cells]


def _as_json(cell: Cell, result: Result) -> dict[str, Any]:
    workers = result.workers if cell.is_auto else cell.workers
    row = {"num_envs": cell.num_envs, "workers": workers, "is_auto": cell.is_auto}
    return row | {
        key: getattr(result, key) for key in ("steps_per_second", "spread", "rounds", "error")
    }


def advice_as_json(
    cell: Cell | None, given: Cell, rerun: ResultSet, env: NamedEnv, *, is_id: bool
) -> dict[str, Any] | None:
    """From a second race, as the best of many noisy figures is too high.

    A cell that is not clearly faster than the given one is not recommended.
    """
    if cell is None:
        return None
    own = rerun[given.name]
    gain = None if cell == given else rerun[cell.name].compared_with(own)
    is_faster = gain is not None and gain["interval"] is not None and gain["interval"][0] > 1
    if own.rounds and not is_faster:
        cell, gain = given, None
    result = rerun[cell.name]
    if not result.rounds:
        return None
    imports, factory = env.source(is_id=is_id)
    workers = "" if cell.is_auto else f", workers={cell.workers}"
    return _as_json(cell, result) | {
        "is_given": cell == given,
        "ratio_to_given": result.ratio_to(own),
        "vs_given": gain,
        "code": f"import fastenv\n{imports}\n\nmake_env = lambda: {factory}\n"
        f"envs = fastenv.VectorEnv([make_env] * {cell.num_envs}{workers})",
    }
