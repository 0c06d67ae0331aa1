"""The tests of each feature that has a floor, on the floors. `make test-oldest` runs this."""

import pytest

import ray_harness
from old_releases import assert_passes, pins

pytestmark = pytest.mark.timeout(1500)

# By the packages that they use. All of them use NumPy, Gymnasium and cloudpickle.
FEATURES = {
    "numpy": "api/test_codec backends/test_streams backends/test_native",
    "gymnasium": "api/test_vector_env api/test_make_vec",
    "cloudpickle": "snapshot/test_outside_state games/test_game_opponents",
    "greenlet": "adapters/test_async_envs",
    "psutil threadpoolctl": "backends/test_closing backends/test_script_state",
    "typer rich matplotlib": "cli/test_cli cli/test_doctor engine/test_report",
    "stable-baselines3": "sb3/test_vec_env sb3/test_accelerate sb3/test_runs",
    "tensorboard": "loggers/test_loggers",
    "grpcio protobuf": "remote/test_dial_in_*",
    "pettingzoo imageio": "games/test_game_rows games/test_game_turns games/test_tournament",
    "minari": "evaluation/test_run_episodes_recording evaluation/test_dataset_writer",
}
LEFT_OUT = [
    "test_a_script_may_fork",  # It sets GRPC_ENABLE_FORK_SUPPORT, with which 1.80 ends the child.
    "test_pettingzoos_own_tests_pass",  # Its checks take other arguments in 1.24.
    "test_it_names_what_is_fused",  # Gymnasium 1.1 closes a batch when its wrapper is dropped.
    "test_a_real_tensorboard",  # The old server needs packages that its writer does not.
]


@pytest.mark.parametrize("packages", FEATURES)
def test_a_feature(packages, tmp_path, pytestconfig):
    tests = pytestconfig.rootpath / "tests"
    found = [sorted(tests.glob(f"{name}.py")) for name in FEATURES[packages].split()]
    assert all(found)
    chosen = " and ".join(f"not {name}" for name in LEFT_OUT)
    assert_passes("-k", chosen, f"--basetemp={tmp_path}", *(f for files in found for f in files))


def test_ray(tmp_path):
    assert "ray" in pins(), "this Python has no wheel of the oldest Ray; use Python 3.11"
    assert_passes(
        *("-p", "ray_harness", f"--basetemp={tmp_path}", "tests/backends/on_ray"),
        "-Wignore::ResourceWarning",  # That Ray leaves its log files open.
        python=ray_harness.command(),
    )
