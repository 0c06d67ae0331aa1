"""Any order of sends, receipts, timeouts, cancellations and faults, against a simple model."""

import asyncio
import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.error import ResetNeeded
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from async_envs import until
from fastenv import aio

COUNT, LENGTH = 3, 3
PLAY, HOLD, FAIL = range(3)
ENV_IDS = st.integers(0, COUNT - 1)


class Counter(gym.Env):
    """Shows its step. A step can be made to fail, or to last until a file appears."""

    observation_space, action_space = gym.spaces.Discrete(LENGTH + 1), gym.spaces.Discrete(3)

    def __init__(self, gate, dies):
        self.gate, self.dies = gate, dies

    async def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    async def step(self, action):
        if action == FAIL and self.dies:
            os._exit(1)
        if action == FAIL:
            raise ZeroDivisionError(self.gate.name)
        if action == HOLD:
            await until(self.gate.exists)
            self.gate.unlink()
        self.t += 1
        return self.t, float(self.t), self.t == LENGTH, False, {}


class Machine(RuleBasedStateMachine):
    """Each env is in one of idle, due, held, failing and aside, and has its latest row."""

    def __init__(self, options):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.gates = [Path(self.folder.name, str(each)) for each in range(COUNT)]
        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete
        self.hooked = []
        self.restarts = "on_failure" in options
        factories = [partial(Counter, gate, dies=self.restarts) for gate in self.gates]
        self.pool = aio.Pool(factories, on_episode_end=self.hooked.append, **options)
        self.run(self.pool.start())
        self.states, self.rows = ["due"] * COUNT, [(0, 0, False, False)] * COUNT
        self.episodes = 0

    def those(self, *states):
        return [env_id for env_id, state in enumerate(self.states) if state in states]

    @rule(env_id=ENV_IDS, action=st.sampled_from([PLAY, PLAY, PLAY, HOLD, FAIL]))
    def send(self, env_id, action):
        sending = self.pool.send([action], [env_id])
        if self.states[env_id] != "idle":
            with pytest.raises((ValueError, ResetNeeded)):
                self.run(sending)
            return
        self.run(sending)
        shown, _, terminated, truncated = self.rows[env_id]
        if terminated or truncated:
            self.begin_episode(env_id)
        elif action == FAIL and self.restarts:
            self.states[env_id], self.rows[env_id] = "due", (shown, 0, False, True)
        else:
            self.states[env_id] = ["due", "held", "failing"][action]
            self.rows[env_id] = (shown + 1, shown + 1, shown + 1 == LENGTH, False)

    # No preconditions: what Hypothesis draws must not depend on which env came first.

    @rule(env_id=ENV_IDS)
    def release(self, env_id):
        if self.states[env_id] == "held":
            self.gates[env_id].touch()
            self.states[env_id] = "due"

    @rule(env_id=ENV_IDS)
    def reset(self, env_id):
        if self.states[env_id] in ("idle", "aside"):
            self.run(self.pool.reset([env_id]))
            self.begin_episode(env_id)

    def begin_episode(self, env_id):
        self.states[env_id], self.rows[env_id] = "due", (0, 0, False, False)

    @rule(n=st.integers(1, COUNT))
    def recv(self, n):
        if n := min(n, len(self.those("due"))):
            self.settle(self.pool.recv(n, timeout=30), n)

    @rule(n=st.integers(1, COUNT), timeout=st.sampled_from([0, 0.003]))
    def recv_briefly(self, n, timeout):
        with contextlib.suppress(TimeoutError):
            self.settle(self.pool.recv(n, timeout), n)

    @rule(n=st.integers(1, COUNT), turns=st.integers(0, 6))
    def recv_and_cancel(self, n, turns):
        async def cancelling():
            task = asyncio.create_task(self.pool.recv(n))
            for _ in range(turns):
                await asyncio.sleep(0.0002)
            task.cancel()
            return await task

        with contextlib.suppress(asyncio.CancelledError):
            self.settle(cancelling(), n)

    def settle(self, receiving, n):
        try:
            batch = self.run(receiving)
        except ZeroDivisionError as error:
            self.note_failure(error)
            return
        assert len(batch.env_ids) == n
        for env_id, *row in zip(*batch[:5], strict=True):
            assert (self.states[env_id], self.rows[env_id]) == ("due", tuple(row))
            self.states[env_id] = "idle"
            self.episodes += any(row[2:])

    def note_failure(self, error):
        """One error stands for all the envs that failed together, and its note names the others."""
        others = "".join(getattr(error, "__notes__", ()))
        for env_id in map(int, filter(str.isdigit, str(error)[0] + others)):
            assert self.states[env_id] == "failing"
            self.states[env_id] = "aside"

    def teardown(self):
        try:
            for env_id in self.those("held"):
                self.gates[env_id].touch()
                self.states[env_id] = "due"
            while self.those("due", "failing"):  # Nothing has been lost,
                self.settle(self.pool.recv(1, timeout=30), 1)
            with pytest.raises(TimeoutError):  # or doubled.
                self.run(self.pool.recv(1, timeout=0.005))
            assert len(self.hooked) == self.episodes
        finally:
            self.run(self.pool.close())
            self.loop.close()
            self.folder.cleanup()


RESTARTS = {"on_failure": "restart", "restart_backoff": 0, "max_restarts": 100}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "examples"),
    [
        ({"workers": 0}, 40),
        ({"workers": 2, "start_method": "fork"}, 12),
        ({"workers": COUNT, "start_method": "fork", **RESTARTS}, 10),
    ],
    ids=["main", "workers", "deaths"],
)
def test_the_pool_follows_the_model(options, examples):
    run_state_machine_as_test(
        lambda: Machine(options), settings=settings(max_examples=examples, stateful_step_count=40)
    )
