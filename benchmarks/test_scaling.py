"""How the stepper's own costs grow with calls, envs and workers."""

from functools import partial

import pytest

from fastenv.cli.bench import contenders
from fastenv.cli.bench.contenders import Contender
from figures import detail, rate, ratio
from probes import MainProcessCost, MaskCalls, Masked
from workloads import WORKLOADS, Workload

pytestmark = pytest.mark.timeout(900)


def test_action_masks(race, report):
    callers = [
        each._replace(name=f"{each.name}.env_method", build=partial(MaskCalls, each.build))
        for each in (contenders.sb3_vec_env({}), contenders.DUMMY, contenders.SUBPROC)
    ]
    vector_env, sb3_vec_env = contenders.vector_env({}), contenders.sb3_vec_env({})
    workload = Workload(Masked, WORKLOADS["null"].num_envs)
    results = race(workload, [*callers, vector_env, sb3_vec_env])
    for caller in (results[each.name] for each in callers):
        report(
            f'env_method("action_masks") on {workload.num_envs} envs, in fastenv\'s null steps',
            caller.name,
            us_a_call=1e6 * workload.num_envs / rate(caller),
            vector_env_steps=ratio(results[vector_env.name], caller),
            sb3_class_steps=ratio(results[sb3_vec_env.name], caller),
        )


@pytest.mark.parametrize("name", ["null", "cartpole64"], ids=["null", "cartpole"])
def test_many_envs(name, race, report, short, request):
    sizes = [64, 256] if short else [64, 256, 1024, 4096, 16_384]
    # SyncVectorEnv shows how much of any growth is the envs' own, as they outgrow the caches.
    classes = {"ours": contenders.vector_env({}), "sync": contenders.SYNC}
    entrants = [
        contenders.resized(contender, size, f"{key} {size}")
        for key, contender in classes.items()
        for size in sizes
    ]
    memory = {}

    def weigh(comparison):
        memory.update({each.name: comparison.memory_bytes(each.name) for each in entrants})

    def bytes_an_added_env(key, size):
        if size == sizes[0]:
            return "-"
        return (memory[f"{key} {size}"] - memory[f"{key} {sizes[0]}"]) / (size - sizes[0])

    results = race(WORKLOADS[name], entrants, rounds=11, inspect=weigh)
    for size in sizes:
        ours = results[f"ours {size}"]
        report(
            f"Batch sizes. Memory is that of all processes, for each env beyond {sizes[0]}",
            f"{request.node.callspec.id} {size:,}",
            ns_an_env_step=1e9 / rate(ours),
            cost_vs_smallest=ratio(results[f"ours {sizes[0]}"], ours),
            sync_ns_an_env_step=1e9 / rate(results[f"sync {size}"]),
            total_mib=memory[ours.name] / 2**20,
            bytes_an_env=bytes_an_added_env("ours", size),
            sync_bytes_an_env=bytes_an_added_env("sync", size),
        )


def test_many_workers(race, report, short):
    counts = [2, 4] if short else [2, 4, 8, 16, 32, 64, 128]
    probe = Contender("", "fastenv", MainProcessCost)
    entrants = [contenders.resized(probe, count, f"{count} workers") for count in counts]
    results = race(WORKLOADS["null"], entrants, rounds=11, seconds=0.2)
    for result in results.values():
        report(
            "The main process's CPU time per worker per step, with one null env a worker",
            result.name,
            **{f"{part}_us": 1e6 * detail(result, part) for part in result.details[0]},
            wall_us=1e6 / rate(result),
        )
