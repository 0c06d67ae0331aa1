"""Times several contenders on one env, in interleaved rounds."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import gymnasium as gym

from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import Factory, NamedEnv
from fastenv.cli.bench.results import Result, Results
from fastenv.cli.bench.runner import Runner, RunnerError, Turn
from fastenv.cli.bench.steppers import SEED, Timed
from fastenv.cli.errors import CommandError, describe

TRACEBACK_HINT = "--verbose shows the traceback"
_WARM_UP_ROUNDS = 2
_CLOSE_SECONDS = 10.0
_URGENT_CLOSE_SECONDS = 1.0


@dataclass(frozen=True)
class Setup:
    env: NamedEnv | Factory
    num_envs: int
    seconds: float = 0.1
    timeout: float = 120.0
    verbose: bool = False

    def load_factory(self) -> Factory:
        return self.env.load() if isinstance(self.env, NamedEnv) else self.env


def check_env(setup: Setup) -> bool:
    """Builds one env, so that a mistake is reported once and before the slow imports.

    Returns whether it was named by a registered id, which only the user's module can tell.
    """
    runner = Runner(partial(_build_one_env, setup), shows_output=setup.verbose)
    try:
        return runner.wait_until_built(setup.timeout) == "id"
    except RunnerError as error:
        raise CommandError(str(error)) from None
    finally:
        Runner.stop_all([runner], _URGENT_CLOSE_SECONDS)


def _build_one_env(setup: Setup) -> str:
    try:
        factory = setup.load_factory()
        env = factory()
    except CommandError:
        raise
    except Exception as error:
        raise CommandError(
            f"the env cannot be built ({describe(error)}); check its code and its --env-kwarg "
            f"values ({TRACEBACK_HINT})"
        ) from error
    if isinstance(env, type) or not all(hasattr(env, name) for name in ("reset", "step")):
        raise CommandError(f"the factory returned {env!r:.60}; make it return one env")
    if hasattr(env, "close"):
        env.close()
    return "id" if getattr(factory, "func", None) is gym.make else "factory"


def _build(contender: Contender, setup: Setup) -> Timed:
    return contender.build(setup.load_factory(), setup.num_envs)


class Comparison:
    """Made by ``compare``. A contender that fails gets an ``error``, and the others go on."""

    def __init__(self, setup: Setup, on_turn: Callable[[], object]) -> None:
        self.results = Results()
        self._setup = setup
        self._on_turn = on_turn
        self._runners: dict[str, Runner] = {}
        self._shuffler = random.Random(SEED)

    def start(self, contenders: Sequence[Contender]) -> None:
        for contender in contenders:
            self.results[contender.name] = Result(contender.name, contender.role)
            build = partial(_build, contender, self._setup)
            self._runners[contender.name] = Runner(build, shows_output=self._setup.verbose)
        self._take_turns(lambda runner, _: runner.wait_until_built(self._setup.timeout))
        for _ in range(_WARM_UP_ROUNDS):
            self._take_turns(lambda runner, _: self._time(runner))

    def run_round(self) -> None:
        self._take_turns(self._record)

    def memory_bytes(self, name: str) -> int:
        """Of all a contender's processes; 0 for one that has failed."""
        return self._runners[name].memory_bytes() if name in self._runners else 0

    def close(self, patience: float) -> None:
        runners, self._runners = list(self._runners.values()), {}
        Runner.stop_all(runners, patience)

    def _time(self, runner: Runner) -> Turn:
        return runner.take_turn(self._setup.seconds, self._setup.timeout)

    def _record(self, runner: Runner, result: Result) -> None:
        turn = self._time(runner)
        result.rounds.append(turn.steps_per_second)
        result.details.append(turn.details)

    def _take_turns(self, turn: Callable[[Runner, Result], object]) -> None:
        # In a new order each time, so that none always runs in the wake of the same other.
        for name in self._shuffler.sample(list(self.results), len(self.results)):
            result = self.results[name]
            if runner := self._runners.get(name):
                try:
                    turn(runner, result)
                except RunnerError as error:
                    result.error, result.rounds, result.details = str(error), [], []
                    Runner.stop_all([self._runners.pop(name)], _URGENT_CLOSE_SECONDS)
                result.warnings = list(dict.fromkeys(runner.warnings))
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
