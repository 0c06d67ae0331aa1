"""Missing resources, failing envs, and lost actors and nodes."""

import gc
import signal
import socket
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
import torch
from gymnasium.error import ClosedEnvironmentError
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

import fastenv
import fastenv.sb3
from async_envs import WAIT_FOR_EVER, async_clocks
from fastenv._backends.ray import backend, resources
from fastenv._backends.ray.relay_thread import RelayThread
from fastenv.remote import Ray
from ray_processes import actor_of
from rigs import clocks, eventually, is_running, logged, zeros


@pytest.mark.parametrize(
    ("cluster", "workers", "message"),
    [
        (Ray(resources={"carla": 1}), "auto", "1 CPU, 1 carla each.* 2 with 4 CPU, 0 carla"),
        (Ray(num_gpus=1), 3, "3 workers with 1 CPU, 1 GPU each.*0 GPU; 1 with 4 CPU, 2 GPU"),
        (Ray(num_cpus=3), 3, "no room for 3 workers with 3 CPU each"),
        (Ray(num_cpus=2, workers_per_actor=3), "auto", "2 CPU each, 3 to an actor"),
        (Ray(resources={"carla": 1}, autoscaling=True, start_timeout=0.3), 1, "0 carla free"),
    ],
)
def test_resources_that_the_cluster_lacks_are_named(cluster, workers, message):
    with pytest.raises(fastenv.WorkerError, match=message):
        fastenv.VectorEnv(clocks(3), workers=workers, cluster=cluster)


def test_a_wrong_address_is_refused(nodes):
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        cluster = Ray(f"127.0.0.1:{other.getsockname()[1]}")
        with pytest.raises(ConnectionError, match="no Ray cluster answers"):
            fastenv.VectorEnv(clocks(1), cluster=cluster)
        assert Ray(nodes.address)._room() == 8
        other.listen()
        with pytest.raises(ValueError, match=f"connected to Ray at {nodes.address}"):
            fastenv.VectorEnv(clocks(1), cluster=cluster)
    with pytest.raises(ValueError, match="HOST:PORT"):
        fastenv.VectorEnv(clocks(1), cluster=Ray("head"))


def test_files_that_come_too_late_to_be_uploaded_are_refused(tmp_path):
    Ray()._connect()
    with pytest.raises(ValueError, match="uploads only as it connects"):
        fastenv.VectorEnv(clocks(1), cluster=Ray(runtime_env={"py_modules": [tmp_path]}))


def test_a_node_with_another_fastenv_is_refused(monkeypatch):
    monkeypatch.setattr(backend, "edition", lambda: "0-older")
    with pytest.raises(fastenv.WorkerError, match="install the same one on every node"):
        fastenv.VectorEnv(clocks(1), cluster=Ray())


def test_envs_that_raise_crash_or_hang_are_restarted_and_so_is_a_lost_actor(caplog):
    options = {"on_failure": "restart", "env_timeout": 3, "restart_backoff": 0}
    cluster = Ray(workers_per_actor=2)
    with fastenv.VectorEnv(clocks(4, length=99), workers=2, cluster=cluster, **options) as envs:
        actor = actor_of(envs.worker_pids[0])

        def fail(action, failed):
            envs.reset()
            before = envs.step(zeros(envs))[0]
            if action is None:
                actor.kill()
            obs, _, _, truncated, infos = envs.step(np.array([0, action or 0, 0, 0]))
            assert np.flatnonzero(truncated).tolist() == failed
            assert np.array_equal(obs[truncated], before[truncated])
            assert envs.step(zeros(envs))[0][:, 0, 2].tolist() == np.where(truncated, 0, 3).tolist()
            return infos["env_failure"][1], caplog.records[-1].exc_info[1]

        assert "the simulator diverged" in fail(7, [1])[0]
        _, crash = fail(8, [0, 1])
        assert (crash.exitcode, crash.env_id, crash.call) == (-signal.SIGKILL, 1, "step")
        assert f"pid {crash.pid} on {socket.gethostname()}" in str(crash)
        _, stall = fail(9, [0, 1])
        assert (type(stall), stall.env_id, stall.call) == (fastenv.EnvTimeoutError, 1, "step")
        assert "in misbehave" in stall.stack
        assert actor_of(envs.worker_pids[0]) == actor
        pids = envs.worker_pids
        assert "was lost with its Ray actor" in fail(None, [0, 1, 2, 3])[0]
        assert eventually(lambda: not any(map(is_running, pids)))


def test_a_deadline_spares_slow_envs_and_blames_the_async_env_that_holds_the_cpu(
    caplog, monkeypatch
):
    options = {"on_failure": "restart", "env_timeout": 60, "restart_backoff": 0}
    with fastenv.VectorEnv(async_clocks(2), workers=1, cluster=Ray(), **options) as envs:
        envs.reset()
        envs._engine.backend._env_timeout = 0.5  # Too short for building on a loaded machine.
        for action, kind in [(8, fastenv.WorkerError), (9, fastenv.EnvTimeoutError)]:
            caplog.clear()
            envs.step(np.array([WAIT_FOR_EVER, action]))
            error = caplog.records[0].exc_info[1]
            assert (type(error), error.env_id, error.call) == (kind, 1, "step")
            envs.reset()
        # To the main process, a late report looks like a late call.
        finish_exchange = RelayThread._finish_exchange
        monkeypatch.setattr(
            RelayThread,
            "_finish_exchange",
            lambda *late: threading.Timer(1, finish_exchange, late).start(),
        )
        assert not envs.step(zeros(envs))[3].any()
        monkeypatch.undo()


def test_a_death_that_is_reported_before_the_workers_start_is_not_missed(monkeypatch):
    connect, finish_exchange, deaths = RelayThread.connect, RelayThread._finish_exchange, []

    def note_deaths(relay, route, settled, reports):
        finish_exchange(relay, route, settled, reports)
        deaths.extend(pid for pid, _, is_alive, *_ in reports if not is_alive)

    def connect_too_late(relay, actor, pid):
        monkeypatch.setattr(RelayThread, "connect", connect)
        psutil.Process(pid).kill()
        assert eventually(lambda: pid in deaths)
        return connect(relay, actor, pid)

    options = {"cluster": Ray(spread=False), "on_failure": "restart", "restart_backoff": 0}
    with fastenv.Pool(clocks(2, length=99), workers=2, **options) as pool:
        pool.start()
        pool.recv(2, 60)
        stuck = psutil.Process(pool.worker_pids[0])
        monkeypatch.setattr(RelayThread, "_finish_exchange", note_deaths)
        monkeypatch.setattr(RelayThread, "connect", connect_too_late)
        pool.send([9, 8], [0, 1])  # One hangs, which keeps an exchange out, and the other crashes.
        batch = pool.recv(1, 60)
        assert (batch.env_ids.tolist(), batch.truncated.tolist()) == ([1], [True])
        assert len(set(deaths)) == 2
        stuck.kill()


def test_a_batch_may_be_collected_on_rays_own_thread(tmp_path, monkeypatch):
    log, finish_exchange = tmp_path / "log", RelayThread._finish_exchange
    held = [fastenv.VectorEnv(clocks(1, log=log), cluster=Ray(resources={"second": 3}))]

    def drop_and_finish(*arguments):
        held.clear()
        gc.collect()
        finish_exchange(*arguments)

    monkeypatch.setattr(RelayThread, "_finish_exchange", drop_and_finish)
    held[0]._engine.driver.post("prepare", 0, ({},), 0)  # Ray answers it, and nobody waits.
    assert eventually(lambda: logged(log, "close"))
    assert eventually(lambda: ray.available_resources()["second"] == 100)


def test_a_close_during_a_restart_leaves_no_actor(monkeypatch):
    envs = fastenv.VectorEnv(clocks(1), cluster=Ray(resources={"second": 3}), on_failure="restart")
    envs.reset()
    actor_of(envs.worker_pids[0]).kill()
    live_nodes = resources.live_nodes
    monkeypatch.setattr(resources, "live_nodes", lambda: envs.close() or live_nodes())
    with pytest.raises(ClosedEnvironmentError):
        envs.step(zeros(envs))
    assert all(group.actor.loss for group in envs._engine.backend._groups)
    assert eventually(lambda: ray.available_resources()["second"] == 100)


def test_a_batch_that_outlives_its_connection_says_so_and_starts_no_cluster():
    with fastenv.VectorEnv(clocks(1), cluster=Ray()) as envs:
        envs.reset()
        ray.shutdown()
        with pytest.raises(fastenv.WorkerError, match="Ray was shut down"):
            envs.step(zeros(envs))
    assert not ray.is_initialized()


def test_ppo_trains_on_through_the_loss_of_the_second_node(nodes, caplog):
    def on_second_node(pid):
        (raylet,) = nodes.second.all_processes["raylet"]
        return psutil.Process(raylet.process.pid) in psutil.Process(pid).parents()

    class LoseNode(BaseCallback):
        def _on_step(self):
            if self.n_calls == 40:
                nodes.lose_second()
            return True

    torch.set_num_threads(1)
    ended = []
    # Each node has room for one worker, so the survivor must share its CPUs.
    options = {"cluster": Ray(num_cpus=3), "on_failure": "restart", "on_episode_end": ended.append}
    envs = fastenv.sb3.VecEnv([partial(gym.make, "CartPole-v1")] * 16, **options)
    try:
        (doomed,) = [at for at, pid in enumerate(envs.worker_pids) if on_second_node(pid)]
        model = PPO("MlpPolicy", envs, n_steps=64, batch_size=256, learning_rate=3e-3, seed=0)
        model.learn(16 * 64 * 8, LoseNode())
    finally:
        envs.close()
        if nodes.second is None:
            nodes.add_second()

    lost = list(range(8 * doomed, 8 * doomed + 8))
    assert [episode.env_id for episode in ended if episode.failure] == lost
    assert "so they will share" in caplog.text
    assert "(2 of 5 in a row)" not in caplog.text
    lengths = [episode.length for episode in ended if episode.env_id in lost]
    assert np.mean(lengths[-16:]) > 2 * np.mean(lengths[:16])
