"""The arithmetic and the scripts of docs/clusters.md. Ray's messages are measured in on_ray/."""

import re
import subprocess

import gymnasium as gym
import numpy as np
import pytest

import traffic
from dial_in_rigs import SECONDS, connecting
from fastenv.remote import Server
from fastenv.remote._dial_in import messages


def test_the_projection_follows_from_the_formulas():
    text = " ".join(traffic.PAGE.read_text().split())
    found = re.search(
        r"([\d,]+) envs with ([\d,]+)-byte .* (\d+) MB .* ([\d.]+) s .* 10 Gbit", text
    )
    envs, observation_bytes, megabytes, seconds = (
        float(n.replace(",", "")) for n in found.groups()
    )
    for way in ("Ray, lock step", "Ray, `Pool`", "Dialling in"):
        total = envs * sum(traffic.bytes_an_env(way, observation_bytes))
        assert (round(total / 1e6, -1), round(total * 8 / 1e10, 2)) == (megabytes, seconds)


def test_the_messages_of_a_client_that_dials_in_are_as_large_as_it_says(monkeypatch):
    sizes, parse = {}, messages.parse

    def measure(kind, data):
        message = parse(kind, data)
        sizes[message.WhichOneof("kind")] = len(data)
        return message

    monkeypatch.setattr(messages, "parse", measure)
    env = gym.make("CartPole-v1")
    with Server(0, env.observation_space, env.action_space) as server:
        client = connecting(server.address, [lambda: gym.make("CartPole-v1")] * traffic.ENVS)
        batch = server.recv(traffic.ENVS, SECONDS)
        server.send(np.ones(traffic.ENVS, np.int64), batch.env_ids)
        batch = server.recv(traffic.ENVS, SECONDS)
        server.shutdown_clients()
        client.result(SECONDS)
    traffic.assert_as_documented(
        "Dialling in", batch.obs[0].nbytes, sizes["step"], sizes["results"]
    )


@pytest.mark.slow
def test_the_slurm_scripts_parse_and_use_real_flags():
    import typer.main
    from ray.scripts.scripts import cli

    from fastenv.cli.app import app

    with_ray, ending = re.findall(r"```sh\n(.*?)```", traffic.PAGE.read_text(), re.DOTALL)
    dialling_in = with_ray.partition("\n\n")[0] + "\n" + ending
    assert "\nray get-auth-token" in with_ray
    assert "get-auth-token" in cli.commands
    for script, words, command in [
        (with_ray, "ray start", cli.commands["start"]),
        (dialling_in, "fastenv connect", typer.main.get_command(app).commands["connect"]),
    ]:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        used = re.findall(r" (--?[\w-]+)", " ".join(re.findall(f"{words}( .*)", script)))
        assert used
        assert set(used) <= {flag for parameter in command.params for flag in parameter.opts}
