import signal
import threading

import psutil
import pytest

from havoc import PLACES, Havoc, PoolHavoc, strike

pytestmark = pytest.mark.filterwarnings("ignore:the envs spend most of each step waiting")


@pytest.mark.parametrize(("havoc", "count"), [(Havoc, 100), (PoolHavoc, 60)])
def test_no_fault_hangs_tears_a_row_leaks_or_upsets_the_ledger(tmp_path, havoc, count):
    descriptors = psutil.Process().num_fds()
    faults = havoc(0, tmp_path).run(count, faults_a_batch=count // 5)
    assert set(faults) == {*PLACES, "start-up", "close"}
    assert psutil.Process().num_fds() == descriptors


@pytest.mark.slow
def test_the_same_with_the_default_start_method(tmp_path):
    assert Havoc(1, tmp_path, start_method=None).run(60, faults_a_batch=15).total() >= 60


@pytest.mark.slow
def test_ppo_finishes_training_while_workers_are_killed():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    from fastenv.sb3 import VecEnv

    ended, stop = [], threading.Event()
    options = {"workers": 2, "on_failure": "restart", "on_episode_end": ended.append}
    envs = make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=VecEnv, vec_env_kwargs=options)

    def kill_workers():
        # By steps and not by the clock, or on a loaded machine this would be a crash loop.
        turn, due = 0, 2_000
        while not stop.wait(0.05):
            if envs.total_steps >= due:
                turn, due = turn + 1, envs.total_steps + 2_000
                strike(envs.worker_pids[turn % 2], signal.SIGKILL)

    def failures():
        return sum(episode.failure is not None for episode in ended)

    killer = threading.Thread(target=kill_workers)
    with envs:
        model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
        killer.start()
        try:
            while model.num_timesteps < 15_000 or failures() < 12:
                model.learn(5_000, reset_num_timesteps=False)
        finally:
            stop.set()
            killer.join()
    assert envs.total_steps == model.num_timesteps
    whole = [episode.reward for episode in ended if episode.failure is None]
    assert sum(whole[-20:]) > 2 * sum(whole[:20])
