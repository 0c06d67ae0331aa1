import gc
import os
import signal
import time

import psutil
import pytest
from hypothesis import HealthCheck, settings

# Under `nohup ... &` it is ignored, here and in every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.pop("SLURM_CPUS_PER_TASK", None)  # Tests expect a worker for each CPU that they allow.
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The tests' networks are small, and idle maths threads spin on CPUs that other tests need.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Run by `make test-shipping`, by test_ray.py and by `make test-trainers`, which prepare for them.
collect_ignore = ["project/shipping", "backends/on_ray", "trainers"]

_LIBRARY_MARKS = ("from multiprocessing.", "-packages/ray/", "/oldest/ray/", "ray::")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Ray's tests take longest, so they go first.

    gRPC's go last, as a process that has started gRPC spawns its workers instead of forking them.
    """

    def rank(item):
        starts_grpc = item.path.name.startswith(("test_dial_in_", "test_clusters_page"))
        return starts_grpc, item.path.name != "test_ray.py"

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # Or every collection, and many tests force one, would walk all of torch.


def _new_processes(known):
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if process.pid not in known and not _belongs_to_a_library(process)
    ]


def _belongs_to_a_library(process):
    """The peers' fork server and resource tracker stay, and so do Ray's processes."""
    try:
        command = " ".join(process.cmdline())
        return any(mark in command for mark in _LIBRARY_MARKS)
    except psutil.Error:
        return True


@pytest.fixture(autouse=True)
def no_process_is_left():
    known = {process.pid for process in psutil.Process().children(recursive=True)}
    yield
    deadline = time.monotonic() + 5
    while (left := _new_processes(known)) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.05)
    assert not left
