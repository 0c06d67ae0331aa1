"""What is learnt from one env, in a process of its own, before any batch is built."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from fastenv._adapters.adapt import as_gymnasium_env
from fastenv._backends.placement import usable_cpus
from fastenv._common.signatures import has_env_methods
from fastenv._fusion.plan import FusedEnv
from fastenv.cli.bench import batched
from fastenv.cli.bench.comparison import Setup
from fastenv.cli.bench.contender_process import ContenderError, ContenderProcess
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.profile import Profile, profile_env
from fastenv.cli.errors import TRACEBACK_HINT, CommandError, describe

_CLOSE_SECONDS = 1.0
_PROFILED_TURNS = 3


class Inspection(NamedTuple):
    is_id: bool
    is_fused: bool
    batched_rows: list[Contender]
    profile: Profile | None
    notes: list[str]


def inspect(setup: Setup, skipped: list[str]) -> Inspection:
    """Raises ``CommandError`` if the env cannot be built, once and before the slow imports."""
    process = ContenderProcess(partial(_OneEnv, setup), shows_output=setup.verbose)
    try:
        try:
            process.wait_until_built(setup.timeout)
            found: Inspection = process.ask(partial(_OneEnv.look, skipped=skipped), setup.timeout)
        except ContenderError as error:
            raise CommandError(str(error)) from None
        try:
            profile: Profile = process.ask(_OneEnv.profile, setup.timeout)
        except ContenderError as error:
            found.notes.append(f"One env cannot be played alone, so resets may be missed: {error}")
            return found
        if profile.resets_matter and profile.episode_length is None:
            found.notes.append(
                f"No episode ended in time, so resets of {profile.reset_seconds:.3g} s are missing "
                "from these figures; a larger --timeout waits longer for one"
            )
        return found._replace(profile=profile)
    finally:
        ContenderProcess.stop_all([process], _CLOSE_SECONDS)


class _OneEnv:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        try:
            self._factory = setup.load_factory()
            self._env = env = self._factory()
        except CommandError:
            raise
        except Exception as error:
            raise CommandError(
                f"the env cannot be built ({describe(error)}); check its code and its --env-kwarg "
                f"values ({TRACEBACK_HINT})"
            ) from error
        if isinstance(env, type) or not has_env_methods(env):
            raise CommandError(f"the factory returned {env!r:.60}; make it return one env")

    def look(self, skipped: list[str]) -> Inspection:
        env: Any = self._env
        is_id = getattr(self._factory, "func", None) is gym.make
        rows, notes = batched.rows_for(env, self._factory if is_id else None, skipped)
        return Inspection(is_id, FusedEnv(env).fastest is not env, rows, None, notes)

    def profile(self) -> Profile:
        setup, env = self._setup, as_gymnasium_env(self._env)
        most_seconds = setup.timeout / 2
        least_seconds = min(_PROFILED_TURNS * setup.seconds, most_seconds)
        return profile_env(env, setup.num_envs, usable_cpus(), least_seconds, most_seconds)

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
