"""Envs that dial in over loopback, against a call for each env step and against local workers."""

import contextlib
import itertools
import json
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np
import pytest

from fastenv.cli.bench import contenders
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.results import fastest
from fastenv.remote import Server, connect
from fastenv.remote._dial_in.messages import PARL_SEND, ParlReply, ParlRequest
from figures import rate, ratio
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)

SECONDS = 120


def stream_client(address, number, factory, num_envs, **options):
    connect(address, [factory] * num_envs, identity=str(number), retry_for=0, **options)


def parl_client(address, number, factory, _):
    """One env, with plain grpcio."""
    env = factory()
    obs, reward, done, info = env.reset(seed=number)[0], 0, False, {"first": True}
    with grpc.insecure_channel(f"ipv4:{address}", [("grpc.enable_http_proxy", 0)]) as channel:
        send = channel.unary_unary(PARL_SEND, ParlRequest.SerializeToString, ParlReply.FromString)
        while True:
            fields = {"observation": obs.tolist(), "reward": reward, "done": done, "id": number}
            reply = send(ParlRequest(info=json.dumps(info), **fields))
            if json.loads(reply.extra).get("shutdown"):
                return
            obs, reward, terminated, truncated, info = env.step(int(reply.action[0]))
            if done := terminated or truncated:
                info |= {"last_obs": obs.tolist(), "timeout": truncated}
                obs = env.reset()[0]


class Clients:
    """Forked before this process starts gRPC's threads, and told the address afterwards."""

    def __init__(self, client, count, factory, num_envs):
        context = multiprocessing.get_context("fork")
        self._addresses = context.SimpleQueue()

        def run(number):
            client(self._addresses.get(), number, factory, num_envs // count)

        self._processes = [context.Process(target=run, args=[each]) for each in range(count)]
        for process in self._processes:
            process.start()

    def dial(self, address):
        for _ in self._processes:
            self._addresses.put(address)

    def join(self):
        for process in self._processes:
            process.join()


class Counted:
    """Its ``steps`` grow during ``run_until``."""

    def steps_per_second(self, start_at, stop_at):
        self.run_until(start_at)
        began, steps = time.perf_counter(), self.steps
        self.run_until(stop_at)
        return (self.steps - steps) / (time.perf_counter() - began)


class Learner(Counted):
    def __init__(self, client, count, factory, num_envs):
        self._clients = Clients(client, count, factory, num_envs)
        with contextlib.closing(factory()) as env:
            self._server = Server(0, env.observation_space, env.action_space, parl=True)
        self._clients.dial(self._server.address)
        # Drawn beforehand, as for the local workers.
        self._actions = itertools.cycle(np.random.default_rng(0).integers(2, size=(1024, num_envs)))
        self._answer(self._server.recv(num_envs, SECONDS))

    @property
    def steps(self):
        return self._server.total_steps

    def run_until(self, deadline):
        while time.perf_counter() < deadline:
            self._answer(self._server.recv(timeout=SECONDS))

    def _answer(self, batch):
        self._server.send(next(self._actions)[: len(batch.env_ids)], batch.env_ids)

    def close(self):
        self._server.shutdown_clients()
        self._server.close()
        self._clients.join()


class BareParlServer(Counted):
    """The least that a server can do: it answers each call at once, with no learner behind it."""

    def __init__(self, factory, num_envs):
        self._clients = Clients(parl_client, num_envs, factory, num_envs)
        self.steps, self._extra = 0, "{}"
        self._is_running, self._arrivals = threading.Event(), threading.Semaphore(0)
        send = grpc.unary_unary_rpc_method_handler(
            self._send, ParlRequest.FromString, ParlReply.SerializeToString
        )
        handler = grpc.method_handlers_generic_handler("simulator.Simulator", {"Send": send})
        self._server = grpc.server(ThreadPoolExecutor(num_envs), [handler])
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self._clients.dial(f"127.0.0.1:{port}")
        assert all(self._arrivals.acquire(timeout=SECONDS) for _ in range(num_envs))

    def _send(self, request, _):
        if json.loads(request.info).get("first"):
            self._arrivals.release()
        self._is_running.wait()
        self.steps += 1
        return ParlReply(action=[self.steps % 2], extra=self._extra)

    def run_until(self, deadline):
        self._is_running.set()
        time.sleep(max(deadline - time.perf_counter(), 0))
        self._is_running.clear()

    def close(self):
        self._extra = '{"shutdown": true}'
        self._is_running.set()
        self._clients.join()
        self._server.stop(0)


def test_against_a_call_for_each_step(race, report):
    workload = WORKLOADS["cartpole64"]
    ours = Contender("connect", "fastenv", partial(Learner, stream_client, 1))
    peers = [
        Contender("Server(parl=True)", "peer", partial(Learner, parl_client, workload.num_envs)),
        Contender("bare grpcio", "peer", BareParlServer),
    ]
    results = race(workload, [ours, *peers], rounds=15, seconds=0.5)
    peer = fastest(results[each.name] for each in peers)
    report(
        "fastenv connect, against a Simulator.Send client for each env (target: 10x)",
        "cartpole64",
        steps_per_second=rate(results[ours.name]),
        their_fastest_server=peer.name,
        vs_fastest=ratio(results[ours.name], peer),
        vs_parl_on_our_server=ratio(results[ours.name], results[peers[0].name]),
    )


def test_against_local_workers(race, report):
    ours, in_client = (
        Contender(name, "fastenv", partial(Learner, partial(stream_client, workers=workers), 8))
        for name, workers in (("connect", 1), ("connect -w 0", 0))
    )
    local = contenders.vector_env({"workers": 8})
    results = race(WORKLOADS["waiting"], [ours, in_client, local], rounds=15, seconds=0.5)
    report(
        "8 clients with a worker each, against 8 local workers (target: 0.5x)",
        "waiting",
        steps_per_second=rate(results[ours.name]),
        vs_local=ratio(results[ours.name], results[local.name]),
        vs_local_with_no_workers=ratio(results[in_client.name], results[local.name]),
    )
