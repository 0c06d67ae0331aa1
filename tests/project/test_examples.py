"""Each example, run as a user runs it, on a small budget."""

import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.monitor import load_results

from event_files import scalars

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


def run(name, arguments, folder):
    command = [sys.executable, EXAMPLES / name, *arguments.split()]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_ppo_learns_cartpole(tmp_path):
    # Random play scores about 22.
    assert float(run("ppo.py", "--steps 16384", tmp_path).split()[-1]) > 120


def test_sb3_with_tensorboard(tmp_path):
    output = run("sb3_tensorboard.py", "--steps 512 --num-envs 2 --folder run", tmp_path)
    rewards = list(load_results(str(tmp_path / "run"))["r"])
    assert output.startswith(f"{len(rewards)} episodes")
    assert [value for _, value in scalars(tmp_path / "run/episodes")["episode/reward"]] == rewards
    step, sb3s_mean = scalars(tmp_path / "run/PPO_1")["rollout/ep_rew_mean"][-1]
    assert (step, sb3s_mean) == (512, pytest.approx(sum(rewards) / len(rewards)))


@pytest.mark.parametrize("simulator", ["highway", "carla-like"])
def test_driving(simulator, tmp_path):
    arguments = f"--simulator {simulator} --steps 48 --horizon 16 --step-cap 2 --folder run"
    output = run("driving.py", arguments, tmp_path)
    assert "actions: Box(-1.0, 1.0, (2,), float32)" in output
    results, curves = load_results(str(tmp_path / "run")), scalars(tmp_path / "run")
    assert results["l"].max() == 2
    assert (results["truncated"] == (results["l"] == 2)).all()
    for env_id in range(3):
        rewards = list(results["r"][results["env_id"] == env_id])
        assert len(rewards) >= 8
        assert [value for _, value in curves[f"env_{env_id}/reward"]] == pytest.approx(rewards)


def test_the_actor_loop_learns_from_first_ready_batches(tmp_path):
    output = run("actor_loop.py", "--num-envs 4 --generations 6", tmp_path)
    assert float(output.split()[-1]) > 120  # Its first, random policies score about 60.


def test_maskable_ppo_beats_random_in_both_seats(tmp_path):
    assert float(run("beat_random.py", "", tmp_path).split()[-1]) >= 0.8


def test_search_from_snapshots_beats_random(tmp_path):
    assert run("search.py", "--games 2 --playouts 42", tmp_path) == "search won 2 of 2\n"


def test_autoscaling(tmp_path):
    lines = run("autoscaling.py", "--minutes 200", tmp_path).splitlines()
    fixed, reactive = (float(line.split()[-1]) for line in lines)
    assert reactive < fixed / 2


def test_ppo_learns_on_the_numba_env(tmp_path):
    # About a fifth arrive by chance.
    assert float(run("numba_env.py", "--steps 50000", tmp_path).split()[-1]) > 0.8
