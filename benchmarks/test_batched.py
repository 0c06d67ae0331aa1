"""Users' batched envs in a batch, against the same envs alone. Nothing here asserts a speed."""

import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import fastenv
from figures import means

sys.path.append(str(Path(__file__).parents[1] / "examples"))

ROUND_SECONDS = 0.05


def cartpoles(rows):
    return gym.make_vec("CartPole-v1", rows, "vector_entry_point")


def pucks(rows):
    """The example's numba env, which here resets its own rows, in the step after their last."""
    from numba_env import Pucks

    class NextStepPucks(Pucks):
        def step(self, actions):
            ended = self.results[1] | self.results[2]
            result = super().step(actions)
            if ended.any():
                self.reset(options={"reset_mask": ended})
                for column in self.results:
                    column[ended] = 0
            return result

    env = NextStepPucks(rows)
    env.metadata["autoreset_mode"] = gym.vector.AutoresetMode.NEXT_STEP
    return env


def seconds_per_step(envs, actions):
    began, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < ROUND_SECONDS:
        for row in actions:
            envs.step(row)
        steps += actions.size
    return seconds / steps


@pytest.mark.parametrize(
    ("make", "rows", "workers"), [(cartpoles, 1024, 0), (pucks, 1024, 0), (cartpoles, 16384, 2)]
)
def test_against_the_env_alone(make, rows, workers, measure, report, short):
    blocks = max(workers, 1)
    with (
        fastenv.VectorEnv([partial(make, rows // blocks)] * blocks, workers=workers) as batch,
        fastenv.VectorEnv([partial(make, rows)], workers=0) as whole,
    ):
        rounds = {batch: [], make(rows): []} | ({whole: []} if workers else {})
        actions = np.random.default_rng(0).integers(batch.single_action_space.n, size=(32, rows))
        for envs in rounds:
            envs.reset(seed=0)
            seconds_per_step(envs, actions)

        def one_round():
            for envs, found in rounds.items():
                found.append(seconds_per_step(envs, actions))
            return rounds[batch][-1]

        measure(one_round, rounds=2 if short else 40)
    ours, alone, *unsplit = (1 / means(found) for found in rounds.values())
    report(
        "Batched envs",
        f"{make.__name__}: {blocks} x {rows // blocks}, workers={workers}",
        million_steps_per_second=ours / 1e6,
        vs_the_env_alone=ours / alone,
        vs_one_block_in_the_main_process=ours / unsplit[0] if workers else "",
    )
