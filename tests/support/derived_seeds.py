"""Runs whose seeds fastenv derives: restarts, spares and recycling.

`python tests/support/derived_seeds.py` prints them. tests/data/derived-seeds-0.1.json is that
output from version 0.1, and users' seeded runs repeat only while it still holds.
"""

import json
import logging
from functools import partial

import gymnasium as gym
import numpy as np

import fastenv
from rigs import MODES, Clock

RAISE, KILL, _ = Clock.ACTIONS
ENVS, STEPS = 3, 24
RESTART = {"on_failure": "restart", "restart_backoff": 0}
# Actions by (env, its turn). Env 2 has a worker of its own, so a kill takes no neighbour.
FAULTS = {(0, 1): RAISE, (2, 6): KILL, (0, 10): RAISE, (2, 15): KILL}


class ShowsSeed(gym.Wrapper):
    """Replaces the observation's first column with the seed that its generator last had."""

    def reset(self, **keywords):
        observation, _ = self.env.reset(**keywords)
        observation[:, 0] = self.np_random_seed
        return observation, {}


def make(env_id):
    return ShowsSeed(Clock(length=2 + env_id))


FACTORIES = [partial(make, env_id) for env_id in range(ENVS)]
SCENARIOS = {
    "restarts": RESTART,
    "spares": {"spare_fns": FACTORIES},
    "recycling": {"recycle_after_episodes": 3},
    "restarts and spares": {**RESTART, "spare_fns": FACTORIES},
    "restarts and recycling": {**RESTART, "recycle_after_episodes": 3},
    "spares and recycling": {"spare_fns": FACTORIES, "recycle_after_episodes": 3},
}


def _action(options, env_id, turn):
    return FAULTS.get((env_id, turn), 0) if "on_failure" in options else 0


def _note(seeds, env_ids, observations):
    for env_id, observation in zip(env_ids, observations, strict=True):
        if seeds[env_id][-1:] != [seed := int(observation[0, 0])]:
            seeds[env_id].append(seed)


def lock_step_seeds(mode, options):
    """For each env, the seeds that its episodes came from, in order."""
    seeds = [[] for _ in range(ENVS)]
    keywords = {"workers": 2, "start_method": "fork", "autoreset_mode": mode}
    with fastenv.VectorEnv(FACTORIES, **keywords, **options) as envs:
        _note(seeds, range(ENVS), envs.reset(seed=11)[0])
        for turn in range(STEPS):
            actions = [_action(options, env_id, turn) for env_id in range(ENVS)]
            _note(seeds, range(ENVS), envs.step(actions)[0])
            if mode == "Disabled" and envs.finished.any():
                _note(seeds, range(ENVS), envs.reset(options={"reset_mask": envs.finished})[0])
    return seeds


def pool_seeds(mode, options):
    """With a worker for each env, so that the order of arrivals does not matter."""
    seeds = [[] for _ in range(ENVS)]
    keywords = {"workers": ENVS, "start_method": "fork", "autoreset_mode": mode}
    with fastenv.Pool(FACTORIES, **keywords, **options) as pool:
        pool.start(seed=11)
        for turn in range(STEPS):
            batch = pool.recv(ENVS)
            _note(seeds, batch.env_ids, batch.obs)
            resets = (batch.terminated | batch.truncated) & (mode == "Disabled")
            if resets.any():
                pool.reset(batch.env_ids[resets])
            if len(env_ids := batch.env_ids[~resets]):
                pool.send(np.array([_action(options, each, turn) for each in env_ids]), env_ids)
    return seeds


def _runs():
    for number, (name, options) in enumerate(SCENARIOS.items()):
        for mode in MODES if name == "restarts" else [MODES[number % 3]]:
            yield f"{name}, {mode}", partial(lock_step_seeds, mode, options)
            if "spare_fns" not in options:
                yield f"{name}, {mode}, Pool", partial(pool_seeds, mode, options)


RUNS = dict(_runs())

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    lines = [f"{json.dumps(name)}: {json.dumps(run())}" for name, run in RUNS.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
