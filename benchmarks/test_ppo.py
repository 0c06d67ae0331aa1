"""Training time: SB3's PPO end to end, at torch's default thread count."""

import pytest

from ppo import TASKS, accelerated, learners

pytestmark = pytest.mark.timeout(900)

ROUNDS = {"cartpole": 7, "cheetah": 7, "atari": 6}


@pytest.mark.parametrize("settings", ["tuned", "defaults"])
@pytest.mark.parametrize("name", TASKS)
def test_end_to_end(name, settings, race, report, short, request):
    task = TASKS[name] if settings == "tuned" else TASKS[name].with_defaults()
    task = task.shortened() if short else task
    task = task._replace(device=request.config.getoption("--device", default="cpu"))
    contenders = [accelerated(task, "fastenv.sb3.VecEnv"), *learners(task)]
    if settings == "tuned":
        contenders.append(accelerated(task, "DummyVecEnv"))
    results = race(task.workload, contenders, rounds=ROUNDS[name])
    best_rollout = min(each.median_of("rollout_seconds") for each in results.with_role("peer"))
    for result in results.values():
        rollout = result.median_of("rollout_seconds")
        report(
            f"PPO, {settings}, per iteration. A ratio above 1 is faster than SB3's better class",
            f"{name}: {result.name}",
            threads=int(result.median_of("torch_threads")),
            rollout_ms=1000 * rollout,
            total_ms=1000 * result.median_of("seconds"),
            spread=result.spread,
            rollout_ratio=best_rollout / rollout,
            total_ratio=result.ratio_to(results.fastest_peer),
        )
