"""Seeded fault injection: workers are killed, stopped and hung at any point of the protocol,
while every row that comes back is checked."""

import collections
import contextlib
import logging
import random
import signal
import threading
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import fastenv
from rigs import MODES, Clock, is_running, misbehave

ENVS, WORKERS = 6, 3
ROWS = 1500  # A write takes a while, and a batch is leased.
TIMEOUT = 0.5
PLACES = ["build", "reset", "step", "write", "call", "idle", "anywhere"]
WAYS = ["kill"] * 12 + ["exit", "raise", "raise", "stop", "hang"]


class Victim(Clock):
    """Misbehaves once for each file named `<env>-<place>-<way>` in its folder."""

    def __init__(self, env_id, folder):
        self.folder = Path(folder)
        super().__init__(env_id, length=4 + env_id, rows=ROWS)
        half = self.observation_space
        self.observation_space = gym.spaces.Dict(first=half, second=half)

    def note(self, call):
        for order in self.folder.glob(f"{self.env_id}-{call}-*"):
            order.unlink()
            misbehave(order.name.split("-")[2])

    def halves(self):
        """The second half is asked for its array after the first has been written."""
        return {"first": self.observation, "second": Late(self)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.halves(), {}

    def step(self, action):
        rest = super().step(action)[1:]
        return self.halves(), *rest

    def poke(self):
        self.note("call")
        return self.env_id


class Late:
    def __init__(self, env):
        self.env = env

    def __array__(self, dtype=None, copy=None):
        self.env.note("write")
        return self.env.observation

    def __reduce__(self):
        return np.array, (self.env.observation,)


def row_of(observation, env_id):
    """The (episode, step) that an observation shows, if it is whole and this env's."""
    first, second = observation["first"], observation["second"]
    assert (first == first[0]).all(), "a torn row"
    assert np.array_equal(first, second), "a torn row"
    assert first[0, 0] == env_id, "another env's row"
    return first[0, 1], first[0, 2]


class Audit:
    """Follows each row by hand."""

    def __init__(self, mode):
        self.mode = mode
        self.shown = [None] * ENVS
        self.seen = set()
        self.returns, self.lengths = np.zeros(ENVS), np.zeros(ENVS, int)
        self.finished = np.zeros(ENVS, bool)
        self.episodes, self.steps = [], 0

    def begin(self, env_id, row):
        assert row[1] == 0
        assert (env_id, row) not in self.seen, "a stale row"
        self.seen.add((env_id, row))
        self.shown[env_id] = row
        self.returns[env_id], self.lengths[env_id], self.finished[env_id] = 0, 0, False

    def reset(self, batch, mask):
        for env_id, row in enumerate(rows_of(batch)):
            if mask[env_id]:
                self.begin(env_id, row)
            assert row == self.shown[env_id]

    def step(self, batch, rewards, terminated, truncated, infos, env_ids=range(ENVS)):
        for at, (env_id, row) in enumerate(zip(env_ids, rows_of(batch, env_ids), strict=True)):
            done = terminated[at] or truncated[at]
            if self.finished[env_id]:
                assert (rewards[at], done) == (0, False)
                self.begin(env_id, row)
                continue
            resets = done and self.mode == "SameStep"
            last = row_of(infos["final_obs"][at], env_id) if resets else row
            episode, step = self.shown[env_id]
            if truncated[at]:
                assert (last, rewards[at]) == ((episode, step), 0)
                assert (infos["final_info"] if resets else infos)["env_failure"][at]
            else:
                assert (last, rewards[at]) == ((episode, step + 1), step + 1), "a stale row"
                assert terminated[at] == (step + 1 == 4 + env_id)
            self.count(env_id, last, rewards[at], done, truncated[at])
            if resets:
                self.begin(env_id, row)

    def count(self, env_id, row, reward, done, failed):
        self.shown[env_id], self.finished[env_id] = row, done
        self.returns[env_id] += reward
        self.lengths[env_id] += 1
        self.steps += 1
        if done:
            self.episodes.append((env_id, self.returns[env_id], self.lengths[env_id], failed))

    def check_ledger(self, envs, ended):
        assert envs.total_steps == self.steps
        assert envs.episode_returns.tolist() == self.returns.tolist()
        assert envs.episode_lengths.tolist() == self.lengths.tolist()
        assert envs.episode_counts.sum() == len(self.episodes)
        heard = [(e.env_id, e.reward, e.length, e.failure is not None) for e in ended]
        assert sorted(heard) == sorted(self.episodes)
        assert [episode.number for episode in ended] == list(range(1, len(ended) + 1))


def rows_of(batch, env_ids=range(ENVS)):
    return [row_of({key: batch[key][at] for key in batch}, each) for at, each in enumerate(env_ids)]


def strike(pid, number):
    """Signals a worker, if it is still one of this process's."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if psutil.Process() in (worker := psutil.Process(pid)).parents():
            worker.send_signal(number)


class Havoc:
    batch_class = fastenv.VectorEnv

    def __init__(self, seed, folder, start_method="fork"):
        self.random = random.Random(seed)
        self.folder = Path(folder)
        self.start_method = start_method
        self.faults = collections.Counter()
        self.pids = set()

    def run(self, faults, faults_a_batch=25):
        """Returns how many faults struck at each place."""
        logging.getLogger("fastenv").disabled = True
        try:
            while self.faults.total() < faults:
                self.run_batch(faults_a_batch)
        finally:
            logging.getLogger("fastenv").disabled = False
        assert not any(map(is_running, self.pids))
        return self.faults

    def open(self, **options):
        factories = [partial(Victim, env_id, self.folder) for env_id in range(ENVS)]
        return self.batch_class(
            factories,
            workers=WORKERS,
            start_method=self.start_method,
            env_timeout=TIMEOUT,
            on_failure="restart",
            max_restarts=10**6,
            restart_backoff=0,
            **options,
        )

    def run_batch(self, faults):
        self.fail_to_start()
        mode, ended = MODES[self.faults["close"] % 3], []
        extra = [{}, {"recycle_after_episodes": 15}, {"reset_schedule": lambda *_: None}, {}]
        envs = self.open(
            autoreset_mode=mode, on_episode_end=ended.append, **extra[self.faults["close"] % 4]
        )
        try:
            audit = Audit(mode)
            self.begin(envs, audit, self.random.randrange(10**6))
            for _ in range(faults):
                with self.fault(envs):
                    self.use(envs, audit)
                    while any(self.folder.iterdir()):
                        self.use(envs, audit)
                self.use(envs, audit)
                self.settle(envs, audit)
                audit.check_ledger(envs, ended)
            self.order("close", self.random.choice(["kill", "stop", "hang"]))
        finally:
            self.pids.update(envs.worker_pids)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "some envs had not closed")
                envs.close(timeout=1)
        for order in self.folder.iterdir():  # Its worker had died, unnoticed, before the close.
            order.unlink()

    def fail_to_start(self):
        self.order("build", self.random.choice(WAYS), label="start-up")
        try:
            self.open().close()
        except (fastenv.WorkerError, fastenv.EnvTimeoutError, ZeroDivisionError):
            return
        raise AssertionError("a failed start-up went unreported")

    def order(self, place, way, env_id=None, label=None):
        env_id = self.random.randrange(ENVS) if env_id is None else env_id
        (self.folder / f"{env_id}-{place}-{way}").touch()
        self.faults[label or place] += 1
        return env_id

    @contextlib.contextmanager
    def fault(self, envs):
        place, way = self.random.choice(PLACES), self.random.choice(WAYS)
        self.pids.update(envs.worker_pids)
        if place not in ("idle", "anywhere"):
            env_id = self.order(place, "kill" if (place, way) == ("call", "raise") else way)
            if place == "build":
                self.order("step", "kill", env_id)
            yield
            return
        self.faults[place] += 1
        victim = self.random.choice(envs.worker_pids)
        number = signal.SIGSTOP if way == "stop" else signal.SIGKILL
        delay = self.random.uniform(0, 0.003) if place == "anywhere" else 0
        timer = threading.Timer(delay, strike, (victim, number))
        timer.start()
        if place == "idle":
            timer.join()
        yield
        timer.join()

    def begin(self, envs, audit, seed):
        audit.reset(envs.reset(seed=seed)[0], [True] * ENVS)

    def settle(self, envs, audit):
        """In lock step nothing is left running."""

    def use(self, envs, audit):
        for _ in range(3):
            chance = self.random.random()
            mask = np.array([self.random.random() < 0.3 for _ in range(ENVS)])
            if audit.mode == "Disabled" and envs.finished.any():
                mask, chance = envs.finished, 0
            if chance < 0.1 and mask.any():
                audit.reset(envs.reset(options={"reset_mask": mask})[0], mask)
            elif chance < 0.3:
                assert envs.call("poke") == tuple(range(ENVS))
            else:
                audit.step(*envs.step(np.zeros(ENVS, int)))


class PoolHavoc(Havoc):
    """Some envs are in a step or a reset whenever a fault strikes, or a call is made."""

    batch_class = fastenv.Pool

    def begin(self, pool, audit, seed):
        pool.start(seed=seed)
        audit.finished[:] = True  # So each next row must begin an episode.
        self.idle = set()

    def receive(self, pool, audit, count):
        env_ids, *results = pool.recv(count)
        assert self.idle.isdisjoint(env_ids)
        audit.step(*results, env_ids)
        self.idle.update(env_ids.tolist())

    def settle(self, pool, audit):
        if len(self.idle) < ENVS:
            self.receive(pool, audit, ENVS - len(self.idle))

    def use(self, pool, audit):
        for _ in range(4):
            must_reset = audit.finished & (audit.mode == "Disabled")
            resets = [e for e in sorted(self.idle) if self.random.random() < 0.05 or must_reset[e]]
            if resets:
                pool.reset(resets)
                audit.finished[resets] = True
            if steps := sorted(self.idle.difference(resets)):
                pool.send(np.zeros(len(steps), int), np.array(steps))
            self.idle.clear()
            if self.random.random() < 0.2:
                assert pool.call("poke") == tuple(range(ENVS))
            self.receive(pool, audit, self.random.randint(1, ENVS))
