"""Where a batch's envs can run. A new kind of shard joins the conformance suite here."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

import fastenv
import ray_harness


class Placement(NamedTuple):
    name: str
    options: Callable[[int], dict]  # From the number of envs to a batch's keywords.
    examples: int  # How many generated rollouts it gets: fewer where starting costs more.
    is_slow: bool = False


def _forked(workers):
    return {"workers": workers, "start_method": "fork"}


MAIN = Placement("main", lambda count: {"workers": 0}, 40)
UNEVEN = Placement("uneven", lambda count: _forked(min(2, count)), 15, is_slow=True)
PLACEMENTS = [
    MAIN,
    Placement("one-worker", lambda count: _forked(1), 10, is_slow=True),
    UNEVEN,
    Placement("one-per-env", _forked, 8, is_slow=True),
    Placement("default", lambda count: {}, 3, is_slow=True),
    Placement("spawn", lambda count: {"workers": 1, "start_method": "spawn"}, 2, is_slow=True),
]


def _on_ray(count):
    ray_harness.require_isolation()
    return {"workers": min(2, count), "cluster": fastenv.remote.Ray()}


if ray_harness.is_isolated():  # test_ray.py runs these cases there.
    PLACEMENTS.append(Placement("ray", _on_ray, 2, is_slow=True))

every_placement = pytest.mark.parametrize(
    "placement",
    [
        pytest.param(each, id=each.name, marks=[pytest.mark.slow] if each.is_slow else [])
        for each in PLACEMENTS
    ],
)

# For batches of three envs or more: one worker then holds several, and the other does not hold 0.
IN_MAIN = MAIN.options(3)
IN_WORKERS = UNEVEN.options(3)
in_main_and_workers = pytest.mark.parametrize(
    "where", [IN_MAIN, IN_WORKERS], ids=["main", "workers"]
)
# For long lists of cases, whose workers would take most of a quick run.
in_main_and_slowly_in_workers = pytest.mark.parametrize(
    "where",
    [IN_MAIN, pytest.param(IN_WORKERS, marks=pytest.mark.slow)],
    ids=["main", "workers"],
)
