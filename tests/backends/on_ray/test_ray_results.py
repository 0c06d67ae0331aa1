"""Whatever a batch does on one machine, it does with the same bits on a cluster."""

import asyncio
import marshal
import operator
import re
import time
from collections import defaultdict
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import fastenv
import fastenv.aio
import traffic
from async_envs import async_clocks
from compare import assert_same
from fastenv._backends.ray.actors import Actor
from fastenv._backends.ray.relay_thread import RelayThread
from fastenv.games import tournament
from fastenv.remote import Ray
from ray_envs import Located, balancer
from ray_processes import actor_of
from rigs import clocks, eventually, is_running, logged, run_script, zeros
from toy_games import connect_four, first_legal

LOCAL = {"workers": 2}
ON_TWO_NODES = {"workers": 2, "cluster": Ray()}
ON_ONE_ACTOR = {"workers": 2, "cluster": Ray(workers_per_actor=8)}
CARTPOLE = partial(gym.make, "CartPole-v1")
LEASED_ROWS = 3000  # A worker's share is large enough for Ray's object store, too.


def test_hooks_the_ledger_snapshots_and_leased_batches():
    def play(where):
        ended = []
        with fastenv.VectorEnv(
            clocks(4, rows=LEASED_ROWS),
            on_episode_end=ended.append,
            reset_schedule=lambda env_id, episode: {"seed": 10 * episode + env_id},
            transform_reward=operator.neg,
            **where,
        ) as envs:
            results = [envs.reset(), *(envs.step(zeros(envs)) for _ in range(7))]
            snapshot = envs.snapshot()
            for _ in range(2):
                results += [envs.step(zeros(envs) + 1)[0].copy() for _ in range(9)]
                results += [envs.reset(options={"reset_mask": np.arange(4) == 2})]
                results += [envs.restore(snapshot)]
            ledger = envs.episode_returns, envs.episode_lengths, envs.total_steps
        return results, ledger, [(each.env_id, each.reward, each.length) for each in ended]

    assert_same(play(ON_TWO_NODES), play(LOCAL))


def test_spares_and_recycling_need_no_more_resources():
    def play(where):
        options = {"spare_fns": clocks(3), "recycle_after_episodes": 3}
        with fastenv.VectorEnv(clocks(3), **options, **where) as envs:
            first_pids = envs.worker_pids
            results = [envs.reset(seed=0), *(envs.step(zeros(envs)) for _ in range(40))]
            assert len(set(first_pids) - set(envs.worker_pids)) >= 3
        return results

    whole_node = {"cluster": Ray(workers_per_actor=4, resources={"second": 25})}
    assert_same(play(ON_ONE_ACTOR | whole_node), play(LOCAL))


def test_an_asyncio_batch_over_async_envs_whose_twins_are_in_another_actor():
    async def play(where):
        options = {"spare_fns": async_clocks(3), "workers": 1, **where}
        async with fastenv.aio.VectorEnv(async_clocks(3), **options) as envs:
            results = [await envs.reset(seed=0), await envs.call("double", 2)]
            for turn in range(9):
                results += [await envs.step(zeros(envs)) for _ in range(turn % 6)]
                results += [await envs.reset(options={"reset_mask": np.arange(3) == turn % 3})]
        return results

    assert_same(asyncio.run(play({"cluster": Ray()})), asyncio.run(play({})))


def test_run_episodes_with_agents_beside_the_envs():
    def play(**where):
        run = fastenv.run_episodes(CARTPOLE, episodes=5, seed=0, agent_fn=balancer, **where)
        return sorted((episode.seed, episode.reward) for episode in run)

    assert play(**ON_ONE_ACTOR) == play(workers=0)


def test_a_tournament(monkeypatch):
    def play(**where):
        agents = [first_legal, "random"]
        return tournament(connect_four, agents, episodes=4, seed=0, demonstrations=True, **where)

    calls, submit = [], Actor.submit
    monkeypatch.setattr(Actor, "submit", lambda *call: calls.append(call[1]) or submit(*call))
    found, expected = play(cluster=Ray(num_cpus=4)), play(workers=0)
    assert calls.count("start_worker") == 2  # As many as the cluster holds.
    assert found == expected
    assert_same(found.demonstrations, expected.demonstrations)


def trajectories(pool, steps):
    rows = defaultdict(list)
    pool.start(seed=0)
    while min(len(rows[env_id]) for env_id in range(pool.num_envs)) < steps:
        batch = pool.recv(timeout=60)
        for env_id, *row in zip(batch.env_ids.tolist(), *batch[1:5], strict=True):
            rows[env_id].append(row)
        pool.send(batch.env_ids % 2, batch.env_ids)
    return [rows[env_id][:steps] for env_id in range(pool.num_envs)]


def test_a_pool_gives_the_same_trajectories_and_waits_for_no_stuck_env():
    with fastenv.Pool(clocks(5), workers=0) as pool:
        expected = trajectories(pool, 40)
    ended, began = [], time.monotonic()
    factories = [partial(Located, env_id, 3 + env_id) for env_id in range(5)]
    with closing(fastenv.Pool(factories, on_episode_end=ended.append, **ON_ONE_ACTOR)) as pool:
        assert set(pool.call("maths_threads")) == {"1"}  # Ray would give each both CPUs.
        assert_same(trajectories(pool, 40), expected)
        assert all(0 < episode.seconds < time.monotonic() - began for episode in ended)
        pool.start()
        pool.recv(5, 60)
        pool.send([9], [0])  # It hangs, in the same actor as env 4.
        for step in range(1, 6):
            pool.send([0], [4])
            assert pool.recv(timeout=60).obs[:, 0, 2].tolist() == [step]
        with pytest.warns(RuntimeWarning, match="had not closed"):
            pool.close(timeout=0.5)


def test_workers_get_their_resources_and_variables_and_give_them_back(tmp_path):
    import ray

    cluster = Ray(
        num_gpus=1, resources={"second": 3}, runtime_env={"env_vars": {"FROM_RUNTIME_ENV": "a"}}
    )
    factories = [partial(Located, env_id, log=tmp_path / "log") for env_id in range(5)]
    with fastenv.VectorEnv(
        factories, cluster=cluster, worker_env=lambda worker: {"FROM_WORKER_ENV": worker}
    ) as envs:
        pids = envs.worker_pids
        assert len(set(map(actor_of, pids))) == 2  # As many as there are GPUs.
        first, *_, last = envs.call("whereabouts")
        assert {first[0], last[0]} == {"0", "1"}
        assert first[1:] + last[1:] == ["a", "0", "a", "1"]
        assert eventually(lambda: ray.available_resources()["second"] == 94)
    assert sorted(env_id for env_id, _ in logged(tmp_path / "log", "close")) == list(range(5))
    assert not any(map(is_running, pids))
    assert eventually(lambda: ray.available_resources()["second"] == 100)


@pytest.mark.parametrize("way", ["Ray, lock step", "Ray, `Pool`"])
def test_the_messages_are_as_large_as_the_manual_says(way, monkeypatch):
    calls, sent, received = [], [], []
    submit, finish_exchange = Actor.submit, RelayThread._finish_exchange

    def note_requests(actor, method, *arguments):
        if method in ("exchange", "post"):
            calls.append(method)
            sent.extend(len(requests) for _, requests in marshal.loads(arguments[0])[1])
        return submit(actor, method, *arguments)

    def note_replies(relay, route, settled, reports):
        received.extend(len(report[1]) for report in reports)
        finish_exchange(relay, route, settled, reports)

    factories = [CARTPOLE] * traffic.ENVS
    actions, env_ids = np.ones(traffic.ENVS, np.int64), np.arange(traffic.ENVS)
    api = fastenv.Pool if "Pool" in way else fastenv.VectorEnv
    with api(factories, workers=1, cluster=Ray()) as envs:
        envs.reset() if api is fastenv.VectorEnv else (envs.start(), envs.recv(traffic.ENVS))
        monkeypatch.setattr(Actor, "submit", note_requests)
        monkeypatch.setattr(RelayThread, "_finish_exchange", note_replies)
        if api is fastenv.VectorEnv:
            obs = envs.step(actions)[0]
            assert calls == ["exchange"]
        else:
            envs.send(actions, env_ids)
            obs = envs.recv(traffic.ENVS).obs
    traffic.assert_as_documented(way, obs[0].nbytes, sum(sent), sum(received))


def test_a_script_uploads_its_code_runs_the_manuals_and_closes_at_exit(tmp_path):
    (block,) = re.findall(r"^```python\n(.*?)^```", traffic.PAGE.read_text(), re.DOTALL | re.M)
    log = tmp_path / "log"
    (tmp_path / "code").mkdir()
    (tmp_path / "code/uploaded.py").write_text("from rigs import Clock")
    beginning = (
        "import logging, fastenv\n"
        "logging.disable(logging.INFO)\n"
        "uploading = fastenv.remote.Ray(runtime_env={'working_dir': 'code'})\n"
        f"build = [lambda: __import__('uploaded').Clock(log={str(log)!r})] * 2\n"
        "left_open = fastenv.VectorEnv(build, workers=1, cluster=uploading)\n"
        "uploading._connect()\n"
    )
    run_script(tmp_path, beginning + block)
    assert len(logged(log, "close")) == 2


def test_batched_envs():
    def play(where):
        with fastenv.VectorEnv([partial(gym.make_vec, "CartPole-v1", 1500)] * 3, **where) as envs:
            results = [envs.reset(seed=0), *(envs.step(np.ones(4500, int)) for _ in range(12))]
            return results, envs.reset(options={"reset_mask": np.arange(4500) < 1500})

    assert_same(play(ON_TWO_NODES), play(LOCAL))
