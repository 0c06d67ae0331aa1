"""Game steps a second on mpe2's spread, against a plain loop and SuperSuit in the same run."""

import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import supersuit
from mpe2 import simple_spread_v4

import fastenv
from fastenv._backends.placement import allowed_cpus
from figures import means

pytestmark = pytest.mark.timeout(300)

SEATS = 3
SUPERSUIT_CPUS = (0, 2, 4)


def spread():
    return simple_spread_v4.parallel_env()


def plain_loop(count):
    """It builds no batch, which is in its favour."""
    games = [spread() for _ in range(count)]
    for seed, game in enumerate(games):
        game.reset(seed=seed)

    def step(actions):
        for game, own in zip(games, actions.reshape(count, SEATS), strict=True):
            game.step(dict(zip(game.agents, own, strict=True)))
            if not game.agents:
                game.reset()

    return step


def seconds_per_step(step, actions):
    """Over one whole episode of every game, with its reset."""
    began = time.perf_counter()
    for each in actions:
        step(each)
    return (time.perf_counter() - began) / len(actions)


def start_free_loop(cpu, count):
    global free_loop
    os.sched_setaffinity(0, {cpu})
    free_loop = plain_loop(count)


def run_free_loop(actions):
    return seconds_per_step(free_loop, actions)


@contextlib.contextmanager
def free_loops(count):
    """A share of the games for each CPU, with no wait between steps. Gives the slowest's time."""
    cpus, fork = allowed_cpus()[:count], multiprocessing.get_context("fork")
    shares = [len(share) for share in np.array_split(range(count), len(cpus))]
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, fork, start_free_loop, each))
            for each in zip(cpus, shares, strict=True)
        ]

        def run(actions):
            pairs = zip(pools, shares, strict=True)
            runs = [pool.submit(run_free_loop, actions[:, : own * SEATS]) for pool, own in pairs]
            return max(each.result() for each in runs)

        yield run


@pytest.mark.parametrize("count", [8, 32])
def test_spread(count, measure, report, short):
    actions = np.random.default_rng(0).integers(5, size=(25, count * SEATS))
    with contextlib.ExitStack() as stack:
        batches = {
            f"SuperSuit, num_cpus={cpus}": supersuit.concat_vec_envs_v1(
                supersuit.pettingzoo_env_to_vec_env_v1(spread()), count, cpus, "gymnasium"
            )
            for cpus in SUPERSUIT_CPUS
        }
        peers = list(batches)
        batches["fastenv"] = fastenv.VectorEnv([spread] * count, autoreset_mode="SameStep")
        steps = {"plain loop": plain_loop(count)}
        for name, batch in batches.items():
            stack.callback(batch.close)
            batch.reset(seed=0)
            steps[name] = batch.step
        rounds = {name: [] for name in [*steps, "limit"]}
        limit = stack.enter_context(free_loops(count))

        def one_round():
            for name, step in steps.items():
                rounds[name].append(seconds_per_step(step, actions) / count)
            rounds["limit"].append(limit(actions) / count)
            return rounds["fastenv"][-1]

        measure(one_round, rounds=1 if short else 320 // count)

    def speed_against(name):
        return means(rounds[name]) / means(rounds["fastenv"])

    best = min(peers, key=lambda name: sum(rounds[name]))
    report(
        "Games: mpe2's spread",
        f"{count} games",
        game_steps_per_second=1 / means(rounds["fastenv"]),
        vs_plain_loop=speed_against("plain loop"),
        share_of_limit=speed_against("limit"),
        best_supersuit=best,
        vs_best_supersuit=speed_against(best),
    )
