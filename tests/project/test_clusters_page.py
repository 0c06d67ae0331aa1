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

WAYS = ["Ray, lock step", "Ray, `Pool`", "Dialling in"]


def test_the_projections_follow_from_the_formulas():
    row = r"^\| [^|]+ \| ([\d,]+) \| ([\d,]+) \|" + r" ([\d.]+) MB \|" * len(WAYS)
    rows = re.findall(row, traffic.PAGE.read_text(), re.MULTILINE)
    assert {envs for _, envs, *_ in rows} == {"1,000", "10,000"}
    for cells in rows:
        observation_bytes, envs, *megabytes = (float(cell.replace(",", "")) for cell in cells)
        totals = [envs * sum(traffic.bytes_an_env(way, observation_bytes)) for way in WAYS]
        assert megabytes == [float(f"{total / 1e6:.2g}") for total in totals]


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
    from ray.scripts.scripts import start

    from fastenv.cli.app import app

    connect = typer.main.get_command(app).commands["connect"]
    scripts = re.findall(r"```sh\n(#!.*?)```", traffic.PAGE.read_text(), re.DOTALL)
    commands = {"ray start": start, "fastenv connect": connect}
    for script, (words, command) in zip(scripts, commands.items(), strict=True):
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        used = re.findall(r"--[\w-]+", " ".join(re.findall(f"{words} (.*)", script)))
        assert used
        assert set(used) <= {flag for parameter in command.params for flag in parameter.opts}
