"""`connect` and `fastenv connect` against a real server, on loopback."""

import contextlib
import ctypes
import enum
import queue
import signal
import subprocess
import sys
from concurrent import futures
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import fastenv.remote
from compare import assert_same, spoil
from dial_in_rigs import SECONDS, Auditor, Failing, Traced, command, connecting, in_thread, serve
from fastenv.cli import main
from fastenv.remote._dial_in import local_envs
from rigs import eventually, start_script
from toy_games import Shifts

NUMBERS = spaces.Box(-1, 1, (2,))
MEDLEY = spaces.Dict(
    image=spaces.Box(0, 255, (3, 2), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    dials=spaces.MultiDiscrete([2, 5]),
    text=spaces.Text(5),
    graph=spaces.Graph(NUMBERS, spaces.Discrete(2)),
    trail=spaces.Sequence(NUMBERS),
    either=spaces.OneOf([NUMBERS, spaces.Discrete(2)]),
)


class Medley(gym.Env):
    """Every kind of space. Its observation is its action, and its infos differ between rows."""

    observation_space = action_space = MEDLEY

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        MEDLEY.seed(int(self.np_random.integers(100)))
        return MEDLEY.sample(), {"options": options}

    def step(self, action):
        draw = self.np_random.random()
        infos = [
            {"n": 1, "half": np.float16(draw), "inner": {"cells": np.eye(2), "word": "é"}},
            {"n": 2, "things": [None, b"\0", (1, {2: draw})], "inner": {"flag": True}},
            {},
        ]
        return action, draw, draw < 0.1, draw > 0.9, infos[int(draw * 100) % 3]


class Camera(gym.Env):
    observation_space, action_space = spaces.Box(0, 255, (1024, 1024), np.uint8), spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[::4]

    def step(self, action):
        image = self.np_random.integers(256, size=(1024, 1024), dtype=np.uint8)
        return image, 0.0, False, False, {"action": action}


@pytest.fixture(autouse=True)
def no_token_from_outside(monkeypatch):
    monkeypatch.delenv("FASTENV_TOKEN", raising=False)


def finish(server, client):
    server.shutdown_clients()
    assert client.result(SECONDS) is None


@pytest.mark.parametrize(
    ("factory", "steps", "limits"),
    [
        (partial(gym.make, "CartPole-v1"), 60, {}),
        (partial(gym.make, "Pendulum-v1", max_episode_steps=5), 12, {}),
        (Medley, 30, {}),
        (Camera, 2, {}),
        (Camera, 2, {"max_message_bytes": 3 * 2**19}),
    ],
    ids=["CartPole", "Pendulum", "every space", "over 4 MiB", "over the limit"],
)
def test_results_are_those_of_a_local_batch(factory, steps, limits):
    local = gym.vector.SyncVectorEnv([factory] * 5)
    own_spaces = local.single_observation_space, local.single_action_space
    local.action_space.seed(0)
    with fastenv.remote.Server(0, *own_spaces, **limits) as server:
        client = connecting(server.address, [factory] * 5)
        env_ids = server.recv(5, SECONDS).env_ids
        expected = local.reset(seed=7, options={"x_init": 1})
        server.reset(seed=7, options={"x_init": 1})
        assert_same(server.recv(5, SECONDS)[1::4], expected)
        for _ in range(steps):
            actions = local.action_space.sample()
            if isinstance(actions, np.ndarray) and actions.dtype == np.float32:
                actions = actions.astype(float) / 3  # The env must get the learner's own dtype.
            expected = local.step(actions)
            server.send(actions, env_ids)
            batch = server.recv(5, SECONDS)
            assert_same(tuple(batch), (env_ids, *expected))
            spoil(batch[1:])
        finish(server, client)


def test_seeds_follow_the_identity():
    def seeds(**keywords):
        with serve() as server:
            client = connecting(server.address, [Traced] * 2, **keywords)
            found = server.recv(2, SECONDS).infos["seed"].tolist()
            finish(server, client)
        assert found[1] == found[0] + 1 < 2**32
        return found[0]

    assert seeds(identity="a") == seeds(identity="a")
    others = [
        seeds(identity="a"),
        seeds(identity="b"),
        seeds(identity="a", seed=1),
        seeds(),
        seeds(),
    ]
    assert len(set(others)) == 5


class Gated(Traced):
    """Each step waits for a file."""

    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def step(self, action):
        eventually(self.gate.exists, 2 * SECONDS)
        return super().step(action)


def test_a_slow_env_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(local_envs, "SLICE_SECONDS", 2 * SECONDS)  # An order must end the wait.
    auditor = Auditor()
    with serve() as server:
        client = connecting(server.address, [partial(Gated, tmp_path / "go"), Traced], workers=2)
        auditor.play_steps(server, 20)
        assert auditor.running[0][0][1] == 0
        (tmp_path / "go").touch()
        finish(server, client)


def test_rows_that_were_split_share_a_message_again(tmp_path):
    gates = [tmp_path / "0", tmp_path / "1"]
    with (
        fastenv.Pool([partial(Gated, gate) for gate in gates], workers=2) as pool,
        contextlib.closing(local_envs.LocalEnvs(pool, 0)) as envs,
    ):
        events, linger = envs.events(queue.SimpleQueue()), envs._linger
        envs._linger = SECONDS
        envs.begin([0, 1])
        assert len(next(events).env_ids) == 2
        envs._linger = linger
        gates[0].touch()
        envs.step([0, 1], np.array([1, 2]))
        assert next(events).env_ids.tolist() == [0]
        envs._linger = SECONDS
        envs.step([0], np.array([3]))
        coming = in_thread(next, events)
        pytest.raises(futures.TimeoutError, coming.result, 0.05)
        gates[1].touch()
        assert sorted(coming.result(SECONDS).rewards) == [2, 3]


class Result(enum.Enum):
    WIN = 1


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)

    def __deepcopy__(self, _):
        return self


class Telling(Traced):
    def __init__(self, info):
        super().__init__()
        self.info = info

    def reset(self, **keywords):
        return super().reset(**keywords)[0], self.info


@pytest.mark.parametrize("parl", [False, True])
def test_a_set_or_an_enum_in_an_info_arrives_as_data(parl):
    info = {"alive": {11}, "none": set(), "pairs": [frozenset({2})], "result": Result.WIN}
    with serve(parl=parl) as server:
        client = connecting(server.address, [partial(Telling, info)], parl=parl)
        infos = server.recv(1, SECONDS).infos
        finish(server, client)
    alive, none, (pair,), result = (infos[key][0] for key in info)
    assert [alive, none, pair, result] == ([[11], [], [2], 1] if parl else [{11}, set(), {2}, 1])
    assert parl or (type(alive), type(pair)) == (set, frozenset)


@pytest.mark.parametrize("parl", [False, True])
def test_an_info_that_is_not_plain_data_is_refused_by_its_key(parl):
    loop = []
    loop += [loop, loop]
    for value in (Trap(), {"inner": loop}, [b"" if parl else 2**70]):
        with serve(parl=parl) as server:
            client = connecting(server.address, [partial(Telling, {"odd": value})], parl=parl)
            with pytest.raises(TypeError, match=r"in info\['odd'\], .* with a wrapper"):
                client.result(SECONDS)


def test_an_info_key_may_have_a_masks_name():
    class Clashing(Traced):
        def step(self, action):
            info = {"inner": {"x": 1, "_x": 2}, "y": 3, "_y": False} if action else {}
            return *super().step(action)[:4], info

    with serve() as server:
        client = connecting(server.address, [Clashing] * 2)
        server.send([0, 1], server.recv(2, SECONDS).env_ids)
        batch = server.recv(2, SECONDS)
        assert batch.infos["inner"]["x"].tolist() == [0, 1]
        finish(server, client)


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_the_learner_hears_why_an_env_failed(on_failure):
    auditor, episodes = Auditor(), []
    with serve(on_episode_end=episodes.append) as server:
        client = connecting(server.address, [Traced], wrappers=[Failing], on_failure=on_failure)
        auditor.play(server, lambda: auditor.failures)
        assert "ZeroDivisionError: the simulator diverged" in episodes[0].failure
        if on_failure == "raise":
            assert isinstance(client.exception(SECONDS), ZeroDivisionError)
        else:
            auditor.play_steps(server, 10)
            finish(server, client)


def test_what_cannot_be_sent_is_named():
    class TwoGoals(Traced):
        reward_space = NUMBERS

        def step(self, action):
            return super().step(action)[0], np.ones(2), False, False, {}

    with serve() as server:
        client = connecting(server.address, [TwoGoals])
        Auditor().play(server, client.done)
    assert "one number a step" in str(client.exception())
    with serve(max_message_bytes=1000) as server:
        game = partial(Shifts, (0, 5), (0, 2))
        assert "several learning seats" in str(
            connecting(server.address, [game]).exception(SECONDS)
        )
        client = connecting(server.address, [Traced])
        server.reset(server.recv(1, SECONDS).env_ids, options={"echoed": bytes(1000)})
        assert "max_message_bytes=" in str(client.exception(SECONDS))


def test_a_refusal_is_final_and_a_missing_server_is_retried_with_back_off(caplog):
    with serve(token="right") as server:
        refused = connecting(server.address, [Traced], token="wrong", retry_for=None)
        assert isinstance(refused.exception(SECONDS), ConnectionRefusedError)
        assert "token is missing or wrong" in str(refused.exception())
    with serve(max_envs=1) as server:
        first = connecting(server.address, [Traced])
        server.recv(1, SECONDS)
        caplog.clear()
        error = connecting(server.address, [Traced], retry_for=1).exception(SECONDS)
        finish(server, first)
    assert type(error) is ConnectionError
    assert "gave up" in str(error)
    assert "the server is full" in str(error)
    pauses = [record.args[-1] for record in caplog.records if record.msg.startswith("no link")]
    assert 1 <= len(pauses) <= 5
    assert pauses[:-1] == sorted(pauses[:-1])


def certify(folder, name):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"]
    arguments = ["req", "-x509", *new_key, *names, "-out", cert, "-keyout", key]
    subprocess.run(["openssl", *arguments], check=True, capture_output=True)
    return cert, key


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_tls(tmp_path, encoding):
    (cert, key), (other, _) = certify(tmp_path, "learner"), certify(tmp_path, "other")
    for path in (cert, key):
        path.write_text(path.read_text(), encoding)
    with serve("localhost:0", tls_cert=cert, tls_key=key, token="t") as server:
        by_number = server.address.replace("localhost", "127.0.0.1")
        for address, trusted in (
            (server.address, None),
            (server.address, other),
            (by_number, cert),
        ):
            error = connecting(address, [Traced], tls_ca=trusted, token="t").exception(SECONDS)
            assert type(error) is ConnectionError
        client = connecting(server.address, [Traced], tls_ca=cert, token="t")
        Auditor().play_steps(server, 10)
        finish(server, client)
        with pytest.raises(ValueError, match="no certificate"):
            fastenv.remote.connect(server.address, [Traced], tls_ca=key)


@pytest.mark.slow
@pytest.mark.old_releases
def test_a_busy_peer_is_not_taken_for_a_dead_one(tmp_path):
    """Each side holds the GIL for longer than the other's link_timeout."""
    script = """
        import ctypes, sys, fastenv.remote
        from dial_in_rigs import Traced

        class Busy(Traced):
            def step(self, action):
                if action == 1:
                    ctypes.PyDLL(None).sleep(3)
                return super().step(action)

        fastenv.remote.connect("ADDRESS", [Busy], workers=0, link_timeout=1.5, retry_for=0)
    """
    auditor = Auditor()
    with (
        serve(link_timeout=1.5) as server,
        start_script(tmp_path, script.replace("ADDRESS", server.address)) as client,
    ):
        try:
            auditor.play_steps(server, 2)
            ctypes.PyDLL(None).sleep(3)
            auditor.play_steps(server, 2)
            assert not auditor.failures
            server.shutdown_clients()
            assert client.wait(SECONDS) == 0
        finally:
            client.kill()


@pytest.mark.slow
def test_the_command_wraps_its_envs_and_ends_on_ctrl_c(tmp_path):
    (tmp_path / "token").write_text("secret\n")
    episodes, auditor = [], Auditor()
    words = ["-n", "3", "-w", "1", "-k", "length=4", "--identity", "node-7", "--restart"]
    words += ["--wrapper", "dial_in_rigs:Failing", "--token-file", tmp_path / "token"]
    with (
        serve(token="secret", on_episode_end=episodes.append) as server,
        command(server.address, *words) as client,
    ):
        auditor.play(server, lambda: len(episodes) > 5)
        assert server.clients == {"node-7": [0, 1, 2]}
        assert sum("diverged" in (episode.failure or "") for episode in episodes) == 1
        assert {episode.length for episode in episodes if not episode.failure} == {4}
        client.send_signal(signal.SIGINT)
        errors = client.communicate(timeout=SECONDS)[1]
        assert eventually(lambda: not server.clients)
    assert client.returncode == 130
    assert "connected to" in errors
    assert "secret" not in errors


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["nowhere", "CartPole-v1"], "give HOST:PORT"),
        (["ADDRESS", "CartPol-v1"], "did you mean"),
        (["ADDRESS", "CartPole-v1", "--wrapper", "os:nothing"], "is not found"),
        (["ADDRESS", "CartPole-v1", "--token-file", "missing"], "cannot be read"),
        (["ADDRESS", "CartPole-v1", "--retry-for", "-1"], "seconds"),
        (["ADDRESS", "CartPole-v1", "-w", "0"], "float32 of shape (4,)"),
        (["ADDRESS", "CartPole-v1", "-w", "0", "--parl"], "parl=True"),
    ],
)
def test_the_command_names_a_mistake_in_one_line(words, text, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with serve() as server:
        words = [word.replace("ADDRESS", server.address) for word in words]
        monkeypatch.setattr(sys, "argv", ["fastenv", "connect", *words])
        assert main() == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("fastenv: error: ")
    assert text in last
