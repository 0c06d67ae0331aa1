"""``--sweep``: which batch sizes and worker counts are tried, and which is recommended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastenv._backends.placement import place_workers
from fastenv._common.limits import MAX_ENVS
from fastenv.cli.bench import contenders
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import NamedEnv
from fastenv.cli.bench.results import Result, Results

_SIZE_FACTOR = 4
_MOST_WORKERS_AN_ENV_EACH = 128
# A larger batch changes how an agent learns, so it has to earn more than other workers do.
SIZE_TOLERANCE = 0.1
WORKERS_TOLERANCE = 0.05
_SHARE_OF_FREE_MEMORY = 0.8


class Cell(NamedTuple):
    num_envs: int
    workers: int

    @property
    def name(self) -> str:
        return f"num_envs={self.num_envs}, workers={self.workers}"

    @property
    def is_auto(self) -> bool:
        return self.workers == len(place_workers(self.num_envs, {}))

    @property
    def contender(self) -> Contender:
        face = contenders.gymnasium_face({"workers": self.workers})
        return contenders.resized(face, self.num_envs, self.name)


def grid(given: Cell, cpus: int) -> list[Cell]:
    """Around the batch that was asked for, which is always among them."""
    smaller, larger = given.num_envs // _SIZE_FACTOR, given.num_envs * _SIZE_FACTOR
    cells = set()
    for size in (max(smaller, 1), given.num_envs, min(larger, MAX_ENVS)):
        counts = [0, max(cpus // 2, 1), cpus, 2 * cpus, given.workers]
        if size <= _MOST_WORKERS_AN_ENV_EACH:
            counts.append(size)
        cells |= {Cell(size, min(count, size)) for count in counts}
    return sorted(cells)


def that_fit(cells: Sequence[Cell], bytes_an_env: float, free_bytes: int) -> list[Cell]:
    """All exist at once, so the largest are left out where memory is short."""
    room = free_bytes * _SHARE_OF_FREE_MEMORY
    for count, cell in enumerate(cells):
        room -= cell.num_envs * bytes_an_env + cell.workers * contenders.LEAST_BYTES_A_PROCESS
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
    return min(close, key=lambda cell: (not cell.is_auto, cell.workers))


def as_json(
    cells: Sequence[Cell], results: Results, given: Cell, env: NamedEnv, *, is_id: bool
) -> dict[str, Any]:
    left_out = Result("", "fastenv", error="it would not fit in the free memory")
    found = {cell: results.get(cell.name, left_out) for cell in cells}
    rates = {cell: rate for cell, result in found.items() if (rate := result.steps_per_second)}

    def advice(among: Mapping[Cell, float]) -> dict[str, Any] | None:
        if not among:
            return None
        cell = recommend(among)
        workers = "auto" if cell.is_auto else cell.workers
        module, factory = env.source(is_id=is_id)
        return cell._asdict() | {
            "is_auto": cell.is_auto,
            "steps_per_second": rates[cell],
            "ratio_to_given": found[cell].ratio_to(found[given]),
            "code": f"import fastenv\nimport {module}\n\nmake_env = lambda: {factory}\n"
            f"envs = fastenv.VectorEnv([make_env] * {cell.num_envs}, workers={workers!r})",
        }

    same_size = {cell: rate for cell, rate in rates.items() if cell.num_envs == given.num_envs}
    rows = [
        cell._asdict()
        | {key: getattr(result, key) for key in ("steps_per_second", "spread", "rounds", "error")}
        for cell, result in found.items()
    ]
    return {"results": rows, "recommended": advice(rates), "for_given_size": advice(same_size)}
