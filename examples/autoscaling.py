"""An autoscaling simulator with no base class and no spaces, served from an asyncio program.

Each client of the server gets a simulator in a worker of its own, and speaks lines of JSON. The
program also plays the clients: two controllers that connect over loopback at the same time.

    python examples/autoscaling.py
"""

import argparse
import asyncio
import json
import math
import random

from fastenv import aio

REQUESTS_PER_REPLICA = 100
BOOT_MINUTES = 3


class Cluster:
    """A day of traffic, a minute at a time. Replicas cost money, and so do requests that wait."""

    def reset(self, seed):
        self.random = random.Random(seed)
        self.minute, self.backlog, self.replicas = 0, 0, 4
        self.booting = [0] * BOOT_MINUTES
        return {"load": 0, "backlog": 0, "replicas": self.replicas}

    def step(self, wanted):
        self.minute += 1
        self.replicas = min(self.replicas + self.booting.pop(0), wanted)
        self.booting.append(max(wanted - self.replicas - sum(self.booting), 0))
        load = round(self.random.gauss(600 + 400 * math.sin(self.minute / 20), 30))
        self.backlog = max(self.backlog + load - self.replicas * REQUESTS_PER_REPLICA, 0)
        cost = self.replicas + sum(self.booting) + self.backlog / 50
        return {"load": load, "backlog": self.backlog, "replicas": self.replicas}, cost


async def write(writer, message):
    writer.write(json.dumps(message).encode() + b"\n")
    await writer.drain()


async def serve(reader, writer):
    try:
        async with aio.Env(Cluster, env_timeout=10) as env:
            await write(writer, await env.reset(seed=0))
            while line := await reader.readline():
                await write(writer, await env.step(int(line)))
    finally:
        writer.close()


def fixed(metrics):
    return 7


def reactive(metrics):
    return math.ceil((1.15 * metrics["load"] + metrics["backlog"] / 4) / REQUESTS_PER_REPLICA) or 4


async def control(port, controller, minutes):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    metrics, total = json.loads(await reader.readline()), 0.0
    for _ in range(minutes):
        await write(writer, controller(metrics))
        metrics, cost = json.loads(await reader.readline())
        total += cost
    writer.write_eof()
    await reader.read()  # Ends once the server has closed the simulator.
    writer.close()
    return total / minutes


async def main(minutes):
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        controllers = fixed, reactive
        costs = await asyncio.gather(*(control(port, each, minutes) for each in controllers))
    for controller, cost in zip(controllers, costs, strict=True):
        print(f"{controller.__name__}: mean cost {cost:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=int, default=1440)
    asyncio.run(main(parser.parse_args().minutes))
