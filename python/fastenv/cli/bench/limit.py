"""The limit: bare env loops that run at once, in separate processes, and never wait."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from fastenv._backends.placement import place_workers
from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.steppers import BareStepper, Sample, Timed
from fastenv.cli.errors import CommandError, describe


class SideBySide:
    """Builds each in a process of its own, runs them all at once, and sums their rates."""

    def __init__(self, builds: Iterable[Callable[[], Timed]]) -> None:
        context = multiprocessing.get_context("fork")
        self._connections: list[Connection] = []
        self._processes = []
        for build in builds:
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            self._processes.append(context.Process(target=self._loop, args=(theirs, build)))
            self._processes[-1].start()
            theirs.close()
        self._replies()

    def steps_per_second(self, start_at: float, stop_at: float) -> float:
        # With one deadline for all, no loop is timed on CPUs that the others have left.
        return float(sum(self._ask("steps_per_second", start_at, stop_at)))

    def skip_to_mid_episode(self, length: float) -> tuple[float, int]:
        replies = self._ask("skip_to_mid_episode", length)
        return replies[0][0], sum(num_envs for _, num_envs in replies)

    def run_calls(self, calls: int) -> Sample:
        samples = self._ask("run_calls", calls)
        seconds = statistics.fmean(each.seconds for each in samples)
        steps = sum(each.steps_per_second * each.seconds for each in samples)
        return Sample(steps / seconds, seconds)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for process in self._processes:
            process.join()

    def _ask(self, method: str, *arguments: float) -> list[Any]:
        for connection in self._connections:
            connection.send((method, arguments))
        return self._replies()

    def _replies(self) -> list[Any]:
        replies = [connection.recv() for connection in self._connections]
        for reply in replies:
            if isinstance(reply, CommandError):
                raise reply
        return replies

    def _loop(self, connection: Connection, build: Callable[[], Timed]) -> None:
        for inherited in self._connections:
            inherited.close()
        try:
            with contextlib.closing(build()) as stepper:
                connection.send(None)
                while True:
                    method, arguments = connection.recv()
                    connection.send(getattr(stepper, method)(*arguments))
        except Exception as error:
            with contextlib.suppress(OSError):
                connection.send(CommandError(describe(error)))


class BareLoops(SideBySide):
    def __init__(self, factory: Factory, count: int) -> None:
        super().__init__(
            partial(_bare_loop, factory, env_id, place.home_cpu)
            for env_id, place in enumerate(place_workers(count, {"workers": count}))
        )


def _bare_loop(factory: Factory, env_id: int, cpu: int) -> Timed:
    stepper = BareStepper(factory(), env_id)
    if cpu >= 0 and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [cpu])
    return stepper
