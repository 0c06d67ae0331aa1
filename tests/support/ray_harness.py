"""The only way in which tests and benchmarks start Ray, which otherwise calls outside addresses.

    python tests/support/ray_harness.py -m pytest -p ray_harness tests/backends/on_ray

runs Python with those arguments in a new network namespace that has only `lo`, with Ray's settings
for staying on it. As a pytest plugin, it then gives the whole session one cluster of two nodes.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# The settings rest on Ray's internals. Before adding a release, read how it finds its own address,
# reports usage, and asks clouds for metadata. 2.20 does the last only where it finds a TPU.
RAY_VERSIONS = ("2.20.0", "2.61.0")
LOOPBACK = "127.0.0.1"
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or else it dials a public DNS address to learn its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# With this file in the home folder, it does not ask the clouds' metadata services where it is.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
# A report goes out even when statistics are off.
REPORT_VARIABLE = "RAY_USAGE_STATS_REPORT_URL"

CPUS_A_NODE = 4
# A lost node is noticed in about three seconds, rather than in half a minute.
HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 5,
}


def command(*arguments):
    """Runs Python with these arguments, isolated."""
    return [sys.executable, __file__, *map(str, arguments)]


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def is_isolated():
    bootstrap = Path.home() / BOOTSTRAP_FILE
    return (
        has_only_loopback()
        and os.environ.items() >= SETTINGS.items()
        and os.environ.get(REPORT_VARIABLE, "").startswith(f"http://{LOOPBACK}:")
        and bootstrap.is_file()
        and bootstrap.read_text() == "{}"
    )


def require_isolation():
    if not is_isolated():
        raise RuntimeError(f"Ray would call outside addresses from here; run through {__file__}")


class Nodes:
    """A head and a second node, each with a custom resource of its own name."""

    def __init__(self, cpus=CPUS_A_NODE):
        require_isolation()
        import ray
        from ray.cluster_utils import Cluster

        assert ray.__version__ in RAY_VERSIONS, "check the settings against this Ray's source"
        self._ray, self._cluster, self._cpus = ray, Cluster(), cpus
        os.environ.pop("OMP_NUM_THREADS", None)  # The nodes should have Ray's own default.
        try:
            head = self._add("head", _system_config=HEALTH_CHECKS)
            if ray.__version__ == "2.20.0":
                _attach_drivers_to(head)
            self.add_second()
        except BaseException:
            self.close()
            raise
        self.address = os.environ["RAY_ADDRESS"] = self._cluster.address

    def _add(self, name, **keywords):
        return self._cluster.add_node(
            node_ip_address=LOOPBACK,
            include_dashboard=False,
            num_cpus=self._cpus,
            resources={name: 100},
            **keywords,
        )

    def add_second(self):
        self.second = self._add("second", num_gpus=2)  # Ray takes their number on trust.

    @contextlib.contextmanager
    def third(self, **variables):
        with mock.patch.dict(os.environ, variables):
            node = self._add("third")
        try:
            yield
        finally:
            self._cluster.remove_node(node, allow_graceful=True)

    def lose_second(self):
        self._cluster.remove_node(self.second, allow_graceful=False)
        self.second = None

    def close(self):
        self._ray.shutdown()
        self._cluster.shutdown()


def _attach_drivers_to(head):
    """That Ray takes any node with the driver's address, even the one that a test will lose."""
    from ray._private import services

    services.get_node_to_connect_for_driver = lambda *_: {
        "object_store_socket_name": head.plasma_store_socket_name,
        "raylet_socket_name": head.raylet_socket_name,
        "node_manager_port": head.node_manager_port,
        "node_id": head.node_id,
    }


@pytest.fixture(scope="session", autouse=True)
def nodes():
    with contextlib.closing(Nodes()) as started:
        yield started


def _run_inside(arguments):
    assert has_only_loopback()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The folder's name is short, as Ray keeps sockets under it. Nothing listens on the port.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, socket.socket() as reports:
        reports.bind((LOOPBACK, 0))
        Path(home, BOOTSTRAP_FILE).write_text("{}")
        environ = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        environ |= SETTINGS | {"HOME": home, "RAY_TMPDIR": home}
        environ[REPORT_VARIABLE] = f"http://{LOOPBACK}:{reports.getsockname()[1]}/"
        child = os.posix_spawn(sys.executable, [sys.executable, *arguments], environ)
        # As the namespace's first process, it gets orphans.
        while (ended := os.wait())[0] != child:
            pass
        return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        sys.exit(_run_inside(sys.argv[2:]))
    # Its own processes, too, so that none outlives it.
    namespaces = ["--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    os.execvp("unshare", ["unshare", *namespaces, *command("--inside", *sys.argv[1:])])
