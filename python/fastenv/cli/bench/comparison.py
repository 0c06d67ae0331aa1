"""Times several contenders on one env, in interleaved rounds."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

from fastenv.cli.bench.contender_process import ContenderError, ContenderProcess
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import Factory, NamedEnv
from fastenv.cli.bench.profile import Profile
from fastenv.cli.bench.results import Result, ResultSet
from fastenv.cli.bench.steppers import SEED, Sample, Stepper, Timed

_WARM_UP_ROUNDS = 2
_CLOSE_SECONDS = 10.0
_URGENT_CLOSE_SECONDS = 1.0


@dataclass(frozen=True)
class Setup:
    """Where ``profile`` says that resets matter, ``rounds`` rounds play whole episodes."""

    env: NamedEnv | Factory
    num_envs: int
    seconds: float = 0.1
    timeout: float = 120.0
    verbose: bool = False
    policy_seconds: float = 0.0
    profile: Profile | None = None
    rounds: int = 20

    def load_factory(self) -> Factory:
        return self.env.load() if isinstance(self.env, NamedEnv) else self.env

    @property
    def episode_length(self) -> float | None:
        """None if turns go by the clock alone."""
        return self.profile.episode_length if self.profile and self.profile.resets_matter else None


def _build(contender: Contender, setup: Setup) -> Timed:
    timed = contender.build(setup.load_factory(), setup.num_envs)
    if setup.policy_seconds and hasattr(timed, "add_pause"):  # The limit has no policy.
        timed.add_pause(setup.policy_seconds)
    return timed


def _count_workers(timed: Timed) -> int | None:
    pids = getattr(timed.envs, "worker_pids", None) if isinstance(timed, Stepper) else None
    return None if pids is None else len(pids)


def calls_per_round(period: float, wanted: float, rounds: int) -> list[int]:
    """At least ``wanted`` calls a round, and in all a whole number of episodes of ``period``."""
    total = period * math.ceil(rounds * max(wanted, 2) / period)
    ends = [round(total * number / rounds) for number in range(rounds + 1)]
    return [end - start for start, end in itertools.pairwise(ends)]


class Comparison:
    """Made by ``compare``. A contender that fails gets an ``error``, and the others go on."""

    def __init__(self, setup: Setup, on_turn: Callable[[], object]) -> None:
        self.results = ResultSet()
        self._setup = setup
        self._on_turn = on_turn
        self._processes: dict[str, ContenderProcess] = {}
        self._calls: dict[str, tuple[Iterator[int], int]] = {}  # And each one's number of envs.
        self._shuffler = random.Random(SEED)

    def start(self, contenders: Sequence[Contender]) -> None:
        for contender in contenders:
            self.results[contender.name] = Result(contender.name, contender.role)
            build = partial(_build, contender, self._setup)
            self._processes[contender.name] = ContenderProcess(
                build, shows_output=self._setup.verbose
            )
        self._take_turns(lambda process, _: process.wait_until_built(self._setup.timeout))
        for _ in range(_WARM_UP_ROUNDS - 1):
            self._take_turns(lambda process, _: self._time(process))
        self._take_turns(self._prepare)

    def run_round(self) -> None:
        self._take_turns(self._record)

    def ask(self, name: str, function: Callable[[Any], Any]) -> Any:
        """Calls ``function`` on a contender's stepper. None for one that has failed, or fails."""
        with suppress(KeyError, ContenderError):
            return self._processes[name].ask(function, self._setup.timeout)
        return None

    def memory_bytes(self, name: str) -> int:
        """Of all a contender's processes; 0 for one that has failed."""
        return self._processes[name].memory_bytes() if name in self._processes else 0

    def close(self, grace_seconds: float) -> None:
        processes, self._processes = list(self._processes.values()), {}
        ContenderProcess.stop_all(processes, grace_seconds)

    def _time(self, process: ContenderProcess) -> Sample:
        return process.take_turn(self._setup.seconds, self._setup.timeout)

    def _prepare(self, process: ContenderProcess, result: Result) -> None:
        setup, rate = self._setup, self._time(process).steps_per_second
        result.workers = process.ask(_count_workers, setup.timeout)
        if (length := setup.episode_length) is not None:
            skip = methodcaller("skip_to_mid_episode", length)
            # A sweep's batches are larger than the setup's.
            expected = self._slowest(length + 1, 4 * setup.num_envs)
            period, num_envs = process.ask(skip, setup.timeout, expected)
            calls = calls_per_round(period, rate / num_envs * setup.seconds, setup.rounds)
            self._calls[result.name] = itertools.cycle(calls), num_envs

    def _slowest(self, calls: float, num_envs: int) -> float:
        """The seconds that so many calls take if the envs step and reset one after another."""
        profile, length = self._setup.profile, self._setup.episode_length
        assert profile is not None
        assert length is not None
        each = calls * profile.step_seconds + (calls / length + 1) * profile.reset_seconds
        return num_envs * each + calls * self._setup.policy_seconds

    def _record(self, process: ContenderProcess, result: Result) -> None:
        if result.name in self._calls:
            plan, num_envs = self._calls[result.name]
            calls = next(plan)
            run = methodcaller("run_calls", calls)
            result.add(process.ask(run, self._setup.timeout, self._slowest(calls, num_envs)))
        else:
            result.add(self._time(process))

    def _take_turns(self, turn: Callable[[ContenderProcess, Result], object]) -> None:
        # In a new order each time, so that none always runs in the wake of the same other.
        for name in self._shuffler.sample(list(self.results), len(self.results)):
            result = self.results[name]
            if process := self._processes.get(name):
                try:
                    turn(process, result)
                except ContenderError as error:
                    result.fail(str(error))
                    ContenderProcess.stop_all([self._processes.pop(name)], _URGENT_CLOSE_SECONDS)
                result.warnings = list(dict.fromkeys(process.warnings))
            self._on_turn()


def count_turns(contenders: int, rounds: int) -> int:
    """How often ``on_turn`` is called, from the start to the end of the last round."""
    return contenders * (1 + _WARM_UP_ROUNDS + rounds)


@contextmanager
def compare(
    setup: Setup, contenders: Sequence[Contender], on_turn: Callable[[], object] = lambda: None
) -> Iterator[Comparison]:
    """Builds and warms up every contender. However the block ends, no process is left."""
    comparison = Comparison(setup, on_turn)
    try:
        comparison.start(contenders)
        yield comparison
        comparison.close(_CLOSE_SECONDS)
    finally:
        comparison.close(_URGENT_CLOSE_SECONDS)
