"""Tokens, limits and bad messages: each gets its client a status, and disturbs no other."""

import codecs
import logging
import os
import socket
import sys

import grpc
import gymnasium as gym
import numpy as np
import pytest

import fastenv.remote
from dial_in_rigs import (
    ACTIONS,
    OBSERVATIONS,
    SECONDS,
    Auditor,
    Puppet,
    Traced,
    array,
    connecting,
    hello,
    info,
    open_channel,
    results,
    running,
    serve,
)
from fastenv.remote._dial_in import peer_user
from fastenv.remote._dial_in.access import Address, find_token
from rigs import eventually

TOKEN = "3f9a1c77e0b24d58"


@pytest.fixture(autouse=True)
def no_token_from_outside(monkeypatch):
    monkeypatch.delenv("FASTENV_TOKEN", raising=False)


def test_the_default_is_loopback():
    for address in (0, "0", ":0"):
        with serve(address) as server:
            assert server.address.startswith("127.0.0.1:")
    assert Address.parse("localhost:7").target == "ipv4:127.0.0.1:7"
    assert Address.parse("[::1]:7").target == "ipv6:[::1]:7"
    assert Address.parse("node-1.lab:7").target == "dns:///node-1.lab:7"


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "node-1:0"])
def test_any_other_address_needs_a_token(address, monkeypatch):
    monkeypatch.delattr(grpc, "server")  # So that even a broken guard opens no port.
    with pytest.raises(ValueError, match="allow_anonymous=True"):
        serve(address)


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "node-1:1"])
def test_a_token_does_not_leave_the_machine_in_clear_unasked(address, monkeypatch):
    for name in ("server", "insecure_channel"):  # So that even a broken guard opens nothing.
        monkeypatch.delattr(grpc, name)
    monkeypatch.setenv("FASTENV_TOKEN", TOKEN)
    with pytest.raises(ValueError, match=r"tls_cert=.*allow_plaintext=True"):
        serve(address, allow_anonymous=True)
    with pytest.raises(ValueError, match=r"tls_ca=.*allow_plaintext=True"):
        fastenv.remote.connect(address, [Traced], workers=0)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "[::1]"])
@pytest.mark.parametrize("has_netlink", [True, False])
@pytest.mark.parametrize("parl", [False, True])
@pytest.mark.old_releases
def test_by_default_only_the_servers_own_user_gets_in(host, has_netlink, parl, monkeypatch):
    if has_netlink:
        monkeypatch.delattr(peer_user.OwnUserCheck, "_is_own_process")
    else:
        monkeypatch.setattr(peer_user, "_NETLINK_SOCK_DIAG", 31)
    with serve(f"{host}:0", parl=True) as server:
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: 54321)
            refused = connecting(server.address, [Traced], parl=parl, retry_for=None)
            pytest.raises(ConnectionRefusedError, refused.result, SECONDS).match("its own user")
        assert server.num_envs == 0
        client = connecting(server.address, [Traced], parl=parl)
        Auditor().play_steps(server, 3)
        server.shutdown_clients()
        client.result(SECONDS)


@pytest.mark.slow
def test_a_real_other_user_needs_a_token_or_allow_anonymous():
    """Needs root, to become another user."""
    script = """if True:
        import os, sys, grpc, grpc._channel  # While the files can be read.
        os.setuid(54321)
        for address in sys.argv[1:]:
            options = [("grpc.enable_http_proxy", 0)]
            with grpc.insecure_channel(f"ipv4:{address}", options) as channel:
                call = channel.unary_unary("/simulator.Simulator/Send")
                reply = call.future(b"", metadata=[("authorization", "Bearer t")])
                print(reply.code().name, file=sys.stderr)
    """
    with (
        serve(parl=True) as default,
        serve(parl=True, token="t") as with_token,
        serve(parl=True, allow_anonymous=True) as anonymous,
        running(
            sys.executable, "-c", script, default.address, with_token.address, anonymous.address
        ) as client,
    ):
        codes = client.communicate(timeout=SECONDS)[1].split()
    # An empty request that is let in is read, and found to be wrong.
    assert codes == ["PERMISSION_DENIED", "INVALID_ARGUMENT", "INVALID_ARGUMENT"]


def test_a_closed_connection_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        check = peer_user.OwnUserCheck(Address(*listener.getsockname()))
        with socket.create_connection(listener.getsockname()) as client:
            peer = "ipv4:{}:{}".format(*client.getsockname())
            assert check.admits(peer)
        assert not check.admits(peer)


def test_two_servers_cannot_share_a_port():
    with serve() as server, pytest.raises(OSError, match="in use"):
        serve(server.address)


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"address": "localhost"}, "HOST:PORT"),
        ({"address": "127.0.0.1:70000"}, "HOST:PORT"),
        ({"address": "[host]:1"}, "HOST:PORT"),
        ({"token": " "}, "is empty"),
        ({"token": TOKEN, "token_file": "token"}, "only one"),
        ({"tls_cert": __file__}, "both"),
        ({"tls_cert": __file__, "tls_key": __file__}, "not a certificate and its key"),
        ({"max_clients": 0}, "at least 1"),
        ({"max_message_bytes": 24}, "24 bytes"),
        ({"link_timeout": 0}, "above 0"),
        ({"on_episode_end": 3}, "a function"),
        ({"observation_space": gym.spaces.Text(3), "parl": True}, "only numbers"),
    ],
)
def test_bad_settings_are_named(keywords, text):
    spaces = {"address": 0, "observation_space": OBSERVATIONS, "action_space": ACTIONS}
    with pytest.raises(ValueError, match=text):
        fastenv.remote.Server(**spaces | keywords)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(ImportError, match="pip install grpcio protobuf"):
        from fastenv.remote import Server  # noqa: F401


@pytest.mark.parametrize("source", ["keyword", "variable", "file"])
def test_only_the_token_lets_a_client_in(source, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    monkeypatch.setenv("FASTENV_TOKEN", TOKEN if source == "variable" else "overridden")
    keywords = {"keyword": {"token": TOKEN}, "file": {"token_file": tmp_path / "token"}}
    with serve(parl=True, **keywords.get(source, {})) as server:
        for given in (None, "", TOKEN[:-1], f"{TOKEN}0"):
            metadata = None if given is None else [("authorization", f"Bearer {given}")]
            with Puppet(server.address, metadata) as puppet:
                puppet.say(hello())
                code, details = puppet.status()
            assert code == "UNAUTHENTICATED"
            assert TOKEN[:-1] not in details
        with open_channel(server.address) as channel, pytest.raises(grpc.RpcError, match="UNAUTH"):
            channel.unary_unary("/simulator.Simulator/Send")(b"", timeout=SECONDS)
        with Puppet(server.address, [("authorization", f"Bearer {TOKEN}")]) as puppet:
            puppet.join()
    assert "token is missing or wrong" in caplog.text
    assert TOKEN[:-1] not in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        TOKEN.encode(),
        f"\n  {TOKEN}\t\r\n\r\n".encode(),
        codecs.BOM_UTF8 + f"{TOKEN}\r\n".encode(),
        f"{TOKEN}\r\n".encode("utf-16"),
    ],
)
def test_a_token_file_is_read_as_editors_save_it(content, tmp_path):
    (tmp_path / "token").write_bytes(content)
    assert find_token(None, tmp_path / "token") == TOKEN


@pytest.mark.parametrize(
    "content", ["", f"# mine\n{TOKEN}", f'"{TOKEN}"', f"FASTENV_TOKEN={TOKEN}", f"é{TOKEN}"]
)
def test_a_doubtful_token_file_is_refused_without_showing_it(content, tmp_path):
    (tmp_path / "token").write_text(content)
    with pytest.raises(ValueError, match="give the token alone") as caught:
        find_token(None, tmp_path / "token")
    assert TOKEN not in str(caught.value)


def box(**changes):
    return {"": {"dtype": "float64", "shape": [3], "low": [0], "high": [np.inf]} | changes}


def obs(**changes):
    return {"observations": {"": {"array": array(np.zeros((1, 3))) | changes}}}


BAD_HELLOS = [
    ({"version": 2}, "FAILED_PRECONDITION", "version 2"),
    ({"identity": "a\nb"}, "INVALID_ARGUMENT", "printable"),
    ({"identity": "bystander"}, "ALREADY_EXISTS", "its own identity"),
    ({"num_envs": 0}, "OUT_OF_RANGE", "1 to 4"),
    ({"num_envs": 5}, "OUT_OF_RANGE", "1 to 4"),
    ({"num_envs": 4}, "RESOURCE_EXHAUSTED", "max_envs=5"),
    ({"observation_space": box(shape=[4])}, "FAILED_PRECONDITION", "shape (4,)"),
    ({"observation_space": box(dtype="float32")}, "FAILED_PRECONDITION", "float32"),
    ({"observation_space": box(high=[1])}, "FAILED_PRECONDITION", "to [1]"),
    ({"action_space": {"/arm": {}}}, "FAILED_PRECONDITION", "'/arm'"),
]
BAD_ROWS = [
    ({"envs": []}, "no env"),
    ({"envs": [2]}, "has 2"),
    ({"envs": [0, 0]}, "twice"),
    ({"envs": [0], "rewards": []}, "0 of rewards"),
    ({"envs": [0], "rewards": [1]}, "due to reset"),
    ({"envs": [0], "observations": {}}, "leaves"),
    ({"envs": [0], **obs(shape=[3, 1])}, "shape (3, 1)"),
    ({"envs": [0], **obs(shape=[1, 1, 3])}, "shape (1, 3)"),
    ({"envs": [0], **obs(dtype="int64")}, "is int64"),
    ({"envs": [0], **obs(dtype="object")}, "not one of"),
    ({"envs": [0], **obs(data=b"1")}, "needs 24"),
    ({"envs": [0], **obs(shape=[1, 0, 2**31, 2**31], data=b"")}, "too large"),
    ({"envs": [0], "infos": [info(rows=[1])]}, "rising places"),
    ({"envs": [0], "infos": [info(), info()]}, "given twice"),
    ({"envs": [0], "infos": [info(key={"list": {}})]}, "a key"),
    ({"envs": [0], "infos": [info()] * 4097}, "limit of 4096"),
]


def status_after(server, *messages):
    with Puppet(server.address) as puppet:
        for message in messages:
            puppet.say(message)
        status = puppet.status()
    assert eventually(lambda: "puppet" not in server.clients)
    return status


def test_a_bad_client_gets_its_status_and_disturbs_no_other():
    cases = [([hello(**fields)], code, text) for fields, code, text in BAD_HELLOS]
    cases += [([hello(), results(**fields)], "INVALID_ARGUMENT", text) for fields, text in BAD_ROWS]
    large = results([0], **obs(data=bytes(2**20)))
    cases += [
        ([results([0])], "INVALID_ARGUMENT", "hello is due"),
        ([hello(), hello()], "INVALID_ARGUMENT", "results is due"),
        ([hello(), results([0]), results([0])], "INVALID_ARGUMENT", "out of turn"),
        ([hello(), large], "RESOURCE_EXHAUSTED", "larger than max"),
    ]
    auditor = Auditor()
    limits = {"max_envs": 5, "max_envs_per_client": 4, "max_message_bytes": 2**20}
    with serve(**limits) as server, Puppet(server.address) as bystander:
        bystander.join("bystander")
        for messages, code, text in cases:
            found, details = status_after(server, *messages)
            assert (found, text in details) == (code, True), details
            batch = server.recv(2, SECONDS)
            server.send(auditor.answer(batch), batch.env_ids)
            bystander.obey()
        assert (auditor.steps, auditor.failures) == (2 * len(cases) - 2, [])


def test_a_place_is_kept_only_for_a_client_that_is_there():
    with serve(max_clients=1, link_timeout=1) as server:
        with Puppet(server.address) as first:
            first.join("first")
            assert status_after(server, hello())[0] == "RESOURCE_EXHAUSTED"
        assert status_after(server)[0] in ("DEADLINE_EXCEEDED", "UNAVAILABLE")
        with Puppet(server.address) as second:
            second.join("second")
