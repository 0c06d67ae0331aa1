"""Training time: SB3's PPO end to end, at torch's default thread count."""

import pytest

from ppo import TASKS, learners

pytestmark = pytest.mark.timeout(900)

ROUNDS = {"cartpole": 17, "cheetah": 15, "pong": 5}


@pytest.mark.parametrize("name", TASKS)
def test_end_to_end(name, race, report, short, request):
    task = TASKS[name].shortened() if short else TASKS[name]
    task = task._replace(device=request.config.getoption("--device", default="cpu"))
    results = race(task.workload, learners(task), rounds=ROUNDS[name])
    best_rollout = min(each.median_of("rollout_seconds") for each in results.with_role("peer"))
    for result in results.values():
        rollout = result.median_of("rollout_seconds")
        report(
            "PPO, per iteration. A ratio above 1 is faster than SB3's better class",
            f"{name} {result.name}",
            torch_threads=int(result.median_of("torch_threads")),
            total_ms=1000 * result.median_of("seconds"),
            spread=result.spread,
            rollout_ms=1000 * rollout,
            total_ratio=result.ratio_to(results.fastest_peer),
            rollout_ratio=best_rollout / rollout,
        )
