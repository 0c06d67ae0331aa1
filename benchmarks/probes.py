"""Contenders that time something other than whole steps."""

import collections
import time

import numpy as np

from fastenv import VectorEnv
from fastenv.cli.bench.steppers import SEED, SB3Stepper
from workloads import Null


class Masked(Null):
    def action_masks(self):
        return self.mask

    def reset(self, *, seed=None, options=None):
        self.mask = np.array([True, False])
        return super().reset(seed=seed)


class MaskCalls(SB3Stepper):
    """Calls ``env_method`` as MaskablePPO does, where a stepper would step."""

    def __init__(self, build, factory, num_envs):
        super().__init__(build(factory, num_envs).envs)

    def advance(self, calls):
        env_method = self.envs.env_method
        for _ in range(calls):
            env_method("action_masks")


class MainProcessCost:
    """The CPU time of the calling thread, with a worker for each env.

    Back to back, it includes the main process's spinning while it waits. With a pause in which all
    workers answer, collecting has nothing to wait for, and sending has sleepers to wake.
    """

    def __init__(self, factory, num_envs):
        self._envs = VectorEnv([factory] * num_envs, workers=num_envs)
        self._envs.reset(seed=SEED)
        self._actions = np.zeros(num_envs, np.int64)
        self._pause = 0.002 + 0.0001 * num_envs

    def steps_per_second(self, start_at, stop_at):
        self._step_until(start_at)
        began = time.perf_counter()
        steps, send, wait = self._step_until((start_at + stop_at) / 2)
        rate = steps / (time.perf_counter() - began)
        _, waking_send, collect = self._step_until(stop_at, self._pause)
        self._details = {
            "step": send + wait,
            "send": send,
            "waking_send": waking_send,
            "collect": collect,
        }
        return rate

    def _step_until(self, deadline, pause=0):
        """Returns the env steps, and the CPU seconds of each half for one of them."""
        envs, clock = self._envs, time.thread_time
        totals = collections.Counter()
        while not totals or time.perf_counter() < deadline:
            # A read of this clock is a system call, so its own cost is measured and taken off.
            before, began = clock(), clock()
            envs.step_async(self._actions)
            sent = resumed = clock()
            if pause:
                time.sleep(pause)
                resumed = clock()
            envs.step_wait()
            ended, read = clock(), began - before
            totals.update(
                steps=envs.num_envs, send=sent - began - read, wait=ended - resumed - read
            )
        return totals["steps"], totals["send"] / totals["steps"], totals["wait"] / totals["steps"]

    def details(self):
        return self._details

    def close(self):
        self._envs.close()
