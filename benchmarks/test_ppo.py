"""Training time: SB3's PPO end to end, at torch's default thread count."""

import pytest

from figures import detail, ratio
from ppo import TASKS, accelerated, learners

pytestmark = pytest.mark.timeout(900)

ROUNDS = {"cartpole": 15, "cheetah": 10, "atari": 5}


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
    rollouts = (detail(each, "rollout_seconds") for each in results.with_role("peer"))
    best_rollout = min(rollouts, key=sum)
    for result in results.values():
        rollout = detail(result, "rollout_seconds")
        report(
            f"PPO, {settings}, per iteration. A ratio above 1 is faster than SB3's better class",
            f"{name}: {result.name}",
            threads=result.details[0]["torch_threads"],
            rollout_ms=1000 * rollout,
            total_ms=1000 * detail(result, "seconds"),
            rollout_ratio=best_rollout / rollout,
            total_ratio=ratio(result, results.fastest_peer),
        )
