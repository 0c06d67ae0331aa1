"""An env whose every step can be traced, a learner that traces them, and clients to steer."""

import contextlib
import functools
import importlib.util
import itertools
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import grpc
import gymnasium as gym
import numpy as np
from google.protobuf.message_factory import GetMessageClass

import fastenv.remote
from rigs import python_path

# Or gRPC would start its threads again in every worker that a later test forks.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

PROTOS = Path(fastenv.remote.__file__).with_name("_dial_in")
OBSERVATIONS = gym.spaces.Box(0, np.inf, (3,), np.float64)
ACTIONS = gym.spaces.Discrete(10**9)
SECONDS = 60
NO_PROXY = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Traced(gym.Env):
    """Shows a number drawn for the episode, its step, and the action that it was given."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, length=5, seconds=0):
        self.length, self.seconds = length, seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.np_random.integers(2**52), 0
        return np.array([self.episode, 0, 0], float), {"seed": seed, "options": options}

    def step(self, action):
        time.sleep(self.seconds)
        self.t += 1
        observation = np.array([self.episode, self.t, action], float)
        return observation, float(action), self.t >= self.length, False, {"t": self.t}


class Failing(gym.Wrapper):
    def step(self, action):
        if action == 3:
            raise ZeroDivisionError("the simulator diverged")
        return super().step(action)


class Auditor:
    """A learner that gives every action once, and checks each row against its id's last."""

    def __init__(self):
        self.running = {}  # By id: the last observation, and the action that answered it.
        self.seen = set()
        self.failures = []
        self.steps = 0
        self._actions = itertools.count(1)

    def answer(self, batch):
        causes = batch.infos.get("env_failure", [None] * len(batch.env_ids))
        rows = zip(*(np.asarray(column).tolist() for column in (*batch[:5], causes)), strict=True)
        return np.array([self.check(*row) for row in rows])

    def check(self, env_id, obs, reward, terminated, truncated, failure):
        last, action = self.running.pop(env_id, (None, None))
        if last is None:
            assert (obs[1:], reward, terminated, truncated) == ([0, 0], 0, False, False)
        elif failure:
            assert (obs, reward, terminated, truncated) == (last, 0, False, True)
            self.failures.append(failure)
        else:
            assert (obs, reward) == ([last[0], last[1] + 1, action], action)
            self.steps += 1
        if not failure:
            assert tuple(obs[:2]) not in self.seen
            self.seen.add(tuple(obs[:2]))
        action = next(self._actions)
        if not (terminated or truncated):
            self.running[env_id] = obs, action
        return action

    def play(self, server, until, n=None):
        deadline = time.monotonic() + SECONDS
        while not until():
            assert time.monotonic() < deadline
            with contextlib.suppress(TimeoutError):
                batch = server.recv(n, timeout=0.05)
                server.send(self.answer(batch), batch.env_ids)

    def play_steps(self, server, count, n=None):
        goal = self.steps + count
        self.play(server, lambda: self.steps >= goal, n)


def serve(address=0, **keywords):
    return fastenv.remote.Server(address, OBSERVATIONS, ACTIONS, **keywords)


def in_thread(function, *args, **keywords):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def connecting(address, env_fns, **keywords):
    """`connect` in a thread. By default it ends as soon as it has no link."""
    keywords = {"workers": 0, "retry_for": 0} | keywords
    return in_thread(fastenv.remote.connect, address, env_fns, **keywords)


def open_channel(address):
    return grpc.insecure_channel(f"ipv4:{address}", NO_PROXY)


@functools.cache
def compiled(name, source):
    """The modules that grpcio-tools makes of a .proto: its messages, and its stubs."""
    from grpc_tools import protoc

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"{name}.proto").write_text(source)
        outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
        assert protoc.main(["protoc", f"-I{folder}", *outputs, f"{name}.proto"]) == 0
        modules = []
        for module_name in (f"{name}_pb2", f"{name}_pb2_grpc"):
            spec = importlib.util.spec_from_file_location(module_name, f"{folder}/{module_name}.py")
            modules.append(
                sys.modules.setdefault(module_name, importlib.util.module_from_spec(spec))
            )
            spec.loader.exec_module(modules[-1])
        return modules


# Written from the protocol's description, and not from our simulator.proto.
PARL = """
syntax = "proto3";
package simulator;
service Simulator { rpc Send(Request) returns (Reply); }
message Request {
  repeated double observation = 1; double reward = 2; bool done = 3; string info = 4; int64 id = 5;
}
message Reply { repeated double action = 1; string extra = 2; }
"""


def parl_protocol():
    return compiled("simulator", PARL)


def protocol():
    return compiled("dial_in", (PROTOS / "dial_in.proto").read_text())


def array(values, dtype="float64"):
    values = np.asarray(values, dtype)
    return {"dtype": dtype, "shape": values.shape, "data": values.tobytes()}


def _message(descriptor, given):
    """protobuf 4 takes a dict for a message everywhere but in a map."""
    if isinstance(given, list):
        return [_message(descriptor, each) for each in given]
    if descriptor is None or not isinstance(given, dict):
        return given
    fields = descriptor.fields_by_name
    if descriptor.GetOptions().map_entry:
        return {key: _message(fields["value"].message_type, each) for key, each in given.items()}
    built = {name: _message(fields[name].message_type, each) for name, each in given.items()}
    return GetMessageClass(descriptor)(**built)


def hello(**changes):
    fields = {
        "version": 1,
        "identity": "puppet",
        "num_envs": 2,
        "observation_space": {"": {"dtype": "float64", "shape": [3], "low": [0], "high": [np.inf]}},
        "action_space": {"": {"dtype": "int64", "low": [0], "high": [10**9 - 1]}},
    }
    return _message(protocol()[0].FromClient.DESCRIPTOR, {"hello": fields | changes})


def results(envs, obs=None, **changes):
    obs = np.zeros((len(envs), 3)) if obs is None else obs
    fields = {
        "envs": envs,
        "observations": {"": {"array": array(obs)}},
        "rewards": [0] * len(envs),
        "terminated": [False] * len(envs),
        "truncated": [False] * len(envs),
    }
    return _message(protocol()[0].FromClient.DESCRIPTOR, {"results": fields | changes})


def info(**changes):
    return {"key": {"text": "k"}, "rows": [0], "column": {"array": array([1])}} | changes


class Puppet:
    """A client made from dial_in.proto alone, which moves only when the test says."""

    _episodes = itertools.count(1)

    def __init__(self, address, metadata=None):
        self.channel = open_channel(address)
        self._outbox = queue.SimpleQueue()
        stub = protocol()[1].LearnerStub(self.channel)
        self.call = stub.Play(iter(self._outbox.get, None), metadata=metadata, timeout=SECONDS)
        self.last = {}

    def join(self, identity="puppet", num_envs=2, **changes):
        self.say(hello(identity=identity, num_envs=num_envs, **changes))
        assert self.hear().HasField("welcome")
        self.start(range(num_envs))
        return self

    def say(self, message):
        self._outbox.put(message)

    def hear(self):
        return next(self.call)

    def start(self, envs):
        self.last |= {env: [next(self._episodes), 0, 0] for env in envs}
        self.say(results(envs, [self.last[env] for env in envs]))

    def obey(self, ends=False):
        """Carries out one order, as `Traced` would."""
        step = self.hear().step
        sent = step.actions[""].array
        actions = np.frombuffer(sent.data, sent.dtype).tolist()
        for env, action in zip(step.envs, actions, strict=True):
            self.last[env] = [self.last[env][0], self.last[env][1] + 1, action]
        obs = [self.last[env] for env in step.envs]
        self.say(results(list(step.envs), obs, rewards=actions, terminated=[ends] * len(obs)))

    def status(self):
        with contextlib.suppress(grpc.RpcError):
            list(self.call)
        return self.call.code().name, self.call.details()

    def leave(self):
        self.channel.close()
        self._outbox.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.leave()


@contextlib.contextmanager
def running(*arguments, **variables):
    """A process that can import this module, and that is gone when the block ends."""
    environ = {name: value for name, value in os.environ.items() if name != "FASTENV_TOKEN"}
    environ |= {"PYTHONPATH": python_path()} | variables
    with subprocess.Popen(arguments, env=environ, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def command(address, *words, prefix=(), **variables):
    start = [*prefix, sys.executable, "-m", "fastenv", "connect", address, "dial_in_rigs:Traced"]
    return running(*start, *words, **variables)
