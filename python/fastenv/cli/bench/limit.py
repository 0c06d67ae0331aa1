"""The limit: bare env loops that run at once, in separate processes, and never wait."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any

from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.steppers import BareStepper
from fastenv.cli.errors import CommandError, describe
from fastenv.engine.placement import place_workers


class BareLoops:
    def __init__(self, factory: Factory, count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._connections: list[Connection] = []
        self._processes = []
        for env_id, place in enumerate(place_workers(count, {"workers": count})):
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            arguments = (theirs, factory, env_id, place.home_cpu)
            self._processes.append(context.Process(target=self._loop, args=arguments))
            self._processes[-1].start()
            theirs.close()
        self._replies()

    def steps_per_second(self, start_at: float, stop_at: float) -> float:
        # With one deadline for all, no loop is timed on CPUs that the others have left.
        for connection in self._connections:
            connection.send((start_at, stop_at))
        return float(sum(self._replies()))

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for process in self._processes:
            process.join()

    def _replies(self) -> list[Any]:
        replies = [connection.recv() for connection in self._connections]
        for reply in replies:
            if isinstance(reply, CommandError):
                raise reply
        return replies

    def _loop(self, connection: Connection, factory: Factory, env_id: int, cpu: int) -> None:
        for inherited in self._connections:
            inherited.close()
        try:
            with contextlib.closing(BareStepper(factory(), env_id)) as stepper:
                if cpu >= 0 and hasattr(os, "sched_setaffinity"):
                    os.sched_setaffinity(0, [cpu])
                connection.send(None)
                while True:
                    connection.send(stepper.steps_per_second(*connection.recv()))
        except Exception as error:
            with contextlib.suppress(OSError):
                connection.send(CommandError(describe(error)))
