"""A learner and its clients on separate hosts: network namespaces, joined by veth pairs.

The hosts have no route but to each other, and addresses are numbers, so nothing is looked up.
These tests need iproute2, and root or its powers over namespaces.
"""

import contextlib
import json
import subprocess
import sys
import time
import uuid

import pytest

from dial_in_rigs import SECONDS, Auditor, command, running

pytestmark = pytest.mark.slow

PORT = 7000  # The namespace is the test's own.
LINK_TIMEOUT = 3

# It logs every row with the action that answered it, and the test audits the log.
LEARNER = """
import contextlib, itertools, json, pathlib, sys
from dial_in_rigs import Auditor, serve

address, log, link_timeout, token = sys.argv[1:]
stop = pathlib.Path(log).with_name("stop")
keywords = {"token": token, "allow_plaintext": True} if token else {"allow_anonymous": True}
keywords["parl"] = not token

class Scribe(Auditor):
    actions = itertools.count(1)

    def check(self, env_id, *row):
        owners = [name for name, ids in server.clients.items() if env_id in ids]
        print(json.dumps([owners, env_id, *row]), file=file, flush=True)
        return next(self.actions)

with serve(address, link_timeout=float(link_timeout), **keywords) as server, open(log, "a") as file:
    while not stop.exists():
        with contextlib.suppress(TimeoutError):
            batch = server.recv(timeout=0.1)
            server.send(Scribe().answer(batch), batch.env_ids)
    server.shutdown_clients()
"""


def ip(*words):
    done = subprocess.run(["ip", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Network:
    """Host n is 10.0.n.2, and reaches the learner at 10.0.n.1 over its own wire."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.name = stack, folder, f"fastenv-{uuid.uuid4().hex[:12]}"
        self.seen = set()
        self._add_host("learner")
        for host in (1, 2):
            self._add_host(host)
            here, there = f"{self.name}-learner", f"{self.name}-{host}"
            peer = ["peer", "name", "wire", "netns", there]
            ip("link", "add", f"wire{host}", "netns", here, "type", "veth", *peer)
            for namespace, wire, number in ((here, f"wire{host}", 1), (there, "wire", 2)):
                ip("-n", namespace, "address", "add", f"10.0.{host}.{number}/24", "dev", wire)
                ip("-n", namespace, "link", "set", wire, "up")

    def _add_host(self, host):
        ip("netns", "add", f"{self.name}-{host}")
        self.stack.callback(ip, "netns", "delete", f"{self.name}-{host}")

    def _on(self, host):
        return "ip", "netns", "exec", f"{self.name}-{host}"

    def set_wire(self, host, state):
        ip("-n", f"{self.name}-learner", "link", "set", f"wire{host}", state)

    def start_learner(self, token="secret"):
        """A new learner knows no env, but must not be given a transition that the last one had."""
        log = self.folder / f"{uuid.uuid4().hex}.log"
        log.touch()
        self.log, self.unfinished = self.stack.enter_context(log.open()), ""
        self.auditor = Auditor()
        self.auditor.seen = self.seen
        script = [sys.executable, "-c", LEARNER, f"0.0.0.0:{PORT}", log, str(LINK_TIMEOUT), token]
        self.learner = self.stack.enter_context(running(*self._on("learner"), *script))

    def start_client(self, host, identity, *words, token="secret"):
        words += ("-n", "2", "-k", "length=1000000", "-k", "seconds=0.005")
        words += ("--allow-plaintext", "--identity", identity, "--link-timeout", str(LINK_TIMEOUT))
        variables = {"FASTENV_TOKEN": token} if token else {}
        started = command(f"10.0.{host}.1:{PORT}", *words, prefix=self._on(host), **variables)
        return self.stack.enter_context(started)

    def audit(self):
        """Returns the clients whose envs have stepped since the last audit."""
        *lines, self.unfinished = (self.unfinished + self.log.read()).split("\n")
        stepped = []
        for owners, *row in map(json.loads, lines):
            steps = self.auditor.steps
            self.auditor.check(*row)
            stepped += owners * (self.auditor.steps - steps)
        return stepped

    def wait_for(self, steps_of=(), failures=0):
        stepped, deadline = [], time.monotonic() + SECONDS
        while len(self.auditor.failures) < failures or any(
            sum(name.startswith(wanted) for name in stepped) < 20 for wanted in steps_of
        ):
            assert self.learner.poll() is None, self.learner.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.02)
            stepped += self.audit()

    def shut_down(self, *clients):
        (self.folder / "stop").touch()
        assert {process.wait(SECONDS) for process in (self.learner, *clients)} == {0}
        self.audit()


@pytest.fixture
def network(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Network(stack, tmp_path)


def test_a_killed_client_a_cut_link_and_a_restarted_server(network):
    network.start_learner()
    steady, victim = network.start_client(1, "steady", "-w", "1"), network.start_client(2, "victim")
    network.wait_for(["steady", "victim"])

    victim.kill()
    heir = network.start_client(2, "heir", "-w", "0")
    network.wait_for(["steady", "heir"], failures=2)
    assert network.auditor.failures == ["client 'victim' was lost"] * 2

    # A cut that is over before either side has noticed, so that TCP delivers late.
    network.set_wire(2, "down")
    network.wait_for(["steady"])
    network.set_wire(2, "up")
    network.wait_for(["heir"])

    known = len(network.auditor.failures)
    network.set_wire(2, "down")
    network.wait_for(failures=known + 2)
    network.wait_for(["steady"])
    network.set_wire(2, "up")
    network.wait_for(["steady", "heir"])
    assert all("'heir' was lost" in failure for failure in network.auditor.failures[2:])

    network.learner.kill()
    network.learner.wait()
    network.audit()
    network.start_learner()
    network.wait_for(["steady", "heir"])
    network.shut_down(steady, heir)


def test_parl_through_a_restarted_server_that_takes_anyone(network):
    network.start_learner(token="")
    client = network.start_client(1, "legacy", "--parl", "-w", "0", token="")
    network.wait_for(["parl"])
    network.learner.kill()
    network.learner.wait()
    network.audit()
    network.start_learner(token="")
    network.wait_for(["parl"])
    network.shut_down(client)
