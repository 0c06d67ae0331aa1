import gc
import os
import time

import psutil
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The tests' networks are small, and idle maths threads spin on CPUs that other tests need.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = ["shipping"]  # `make test-shipping` first builds what those tests need.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or every collection, and many tests force one, would walk all of torch.


def _new_processes(known):
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if process.pid not in known and not _belongs_to_multiprocessing(process)
    ]


def _belongs_to_multiprocessing(process):
    """The peers' fork server and resource tracker stay until the interpreter exits."""
    try:
        return "from multiprocessing." in " ".join(process.cmdline())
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
