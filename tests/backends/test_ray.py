"""Runs on_ray/ and the conformance suite on a real cluster, and checks what needs none."""

import copy
import pickle
import re
import subprocess
from pathlib import Path

import pytest

import fastenv
import ray_harness
from rigs import clocks, run_script

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.mark.timeout(1500)
def test_on_a_cluster_of_two_nodes(tmp_path):
    """It needs util-linux's `unshare`, iproute2, and the right to make namespaces."""
    files = [
        "tests/conformance/test_conformance.py",
        "tests/games/test_game_rows.py",
        "tests/backends/on_ray",
    ]
    pytest_words = ["-m", "pytest", "-p", "ray_harness", "-p", "no:cacheprovider", "--tb=short"]
    chosen = ["-k", "on_ray or -ray] or [ray", f"--basetemp={tmp_path}", "-v", *files]
    inner = subprocess.run(
        ray_harness.command(*pytest_words, *chosen), cwd=ROOT, capture_output=True, text=True
    )
    assert inner.returncode == 0, inner.stdout[-20_000:] + inner.stderr[-5000:]
    for file in files:
        assert re.search(f"^{file}.* PASSED", inner.stdout, re.MULTILINE), file


def test_the_harness_starts_ray_only_in_isolation(monkeypatch):
    for name, value in ray_harness.SETTINGS.items():
        monkeypatch.setenv(name, value)
    assert not ray_harness.is_isolated()
    with pytest.raises(RuntimeError, match="outside addresses"):
        ray_harness.require_isolation()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"address": 6379}, "address=6379 is not valid"),
        ({"num_cpus": -1}, "num_cpus=-1 is not valid"),
        ({"num_gpus": "1"}, "num_gpus='1' is not valid"),
        ({"num_gpus": 1e-9}, "at least 0.0001"),
        ({"num_gpus": 1.5}, "or a whole number"),
        ({"resources": {"GPU": 1}}, "custom resources"),
        ({"resources": {"carla": float("nan")}}, "custom resources"),
        ({"runtime_env": "pip"}, "runtime_env='pip' is not valid"),
        ({"spread": 1}, "True or False"),
        ({"workers_per_actor": 0}, "at least 1"),
        ({"workers_per_actor": "all"}, '"auto", or a whole number'),
        ({"start_timeout": 0}, "above 0"),
        ({"num_gpus": 1, "workers_per_actor": 2}, "lower workers_per_actor"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        fastenv.remote.Ray(**keywords)


@pytest.fixture
def cluster(monkeypatch):
    """One that can never be connected."""
    monkeypatch.setattr(fastenv.remote.Ray, "_connect", lambda _: pytest.fail("it connected"))
    return fastenv.remote.Ray(resources={"carla": 1})


def test_options_that_cannot_work_on_a_cluster_are_refused(cluster):
    with pytest.raises(ValueError, match=r"give a fastenv\.remote\.Ray"):
        fastenv.VectorEnv(clocks(2), cluster="auto")
    with pytest.raises(ValueError, match="workers=0 has none"):
        fastenv.VectorEnv(clocks(2), cluster=cluster, workers=0)
    with pytest.raises(ValueError, match="cannot be forked"):
        fastenv.Pool(clocks(2), cluster=cluster, start_method="fork")
    with pytest.raises(ValueError, match="the option cluster="):
        fastenv.make_vec("CartPole-v1", 2, "native", {"cluster": cluster})


def test_the_settings_can_be_copied_with_a_spec(cluster):
    assert copy.deepcopy(cluster) == pickle.loads(pickle.dumps(cluster)) == cluster


@pytest.mark.parametrize(
    ("workers", "size", "demand", "nodes", "fits"),
    [
        (3, 1, {"CPU": 2}, [{"CPU": 3}, {"CPU": 3}], False),
        (6, 2, {"CPU": 1}, [{"CPU": 3}, {"CPU": 3}], False),
        (5, 2, {"CPU": 1}, [{"CPU": 3}, {"CPU": 2}], True),
        (5, 2, {"CPU": 1}, [{"CPU": 2}, {"CPU": 2}], False),
        (2, 4, {"CPU": 1}, [{"CPU": 1}, {"CPU": 1}], False),
        (10, 1, {"CPU": 0.1}, [{"CPU": 1}], True),
        (1, 1, {"CPU": 1, "carla": 1}, [{"CPU": 1}, {"carla": 1}], False),
        (3, 1, {"GPU": 0.6}, [{"GPU": 2}], False),
        (3, 1, {}, [{}], True),
    ],
)
def test_what_fits_on_a_cluster(workers, size, demand, nodes, fits):
    from fastenv._backends.ray.resources import could_fit

    assert could_fit(workers, size, demand, nodes) == fits


@pytest.mark.parametrize("parts", [3, 6, 7, 10, 49])
def test_equal_parts_of_a_gpu_fit_in_one(parts):
    from fastenv._backends.ray.resources import could_fit, scaled

    demand = scaled(fastenv.remote.Ray(num_cpus=0, num_gpus=1 / parts)._demand(), 1)
    assert could_fit(parts, 1, demand, [{"GPU": 1}])
    assert not could_fit(parts + 1, 1, demand, [{"GPU": 1}])


def test_the_missing_extra_is_named(tmp_path):
    source = """
        import sys, fastenv
        sys.modules["ray"] = None
        try:
            fastenv.remote.Ray
        except ImportError as error:
            print(error)
        """
    assert re.search(r"needs the ray extra .* pip install ray", run_script(tmp_path, source))
