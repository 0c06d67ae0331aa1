"""The rows that step an id's envs with no Python env: a kernel, EnvPool and Gymnasium's own."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration

from fastenv._api.make_vec import make_vec
from fastenv._api.planning import plan_batch
from fastenv.cli.bench.comparison import Setup
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.runner import Runner, RunnerError
from fastenv.cli.bench.steppers import SEED, GymnasiumStepper, Timed
from fastenv.cli.errors import CommandError

_CLOSE_SECONDS = 1.0


def _id_and_keywords(factory: Factory) -> tuple[str, dict[str, Any]]:
    assert isinstance(factory, partial)
    return factory.args[0], factory.keywords


def _vectorized(make: Callable[..., Any], mode: str, factory: Factory, num_envs: int) -> Timed:
    env_id, keywords = _id_and_keywords(factory)
    return GymnasiumStepper(make(env_id, num_envs, mode, **keywords))


def _envpool(factory: Factory, num_envs: int) -> Timed:
    envpool = importlib.import_module("envpool")
    envs = envpool.make_gymnasium(_id_and_keywords(factory)[0], num_envs=num_envs, seed=SEED)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
        return GymnasiumStepper(envs)


NATIVE = Contender("fastenv native", "native", partial(_vectorized, make_vec, "native"))
GYMNASIUM = Contender(
    "Gymnasium batched", "batched", partial(_vectorized, gym.make_vec, "vector_entry_point")
)
ENVPOOL = Contender("EnvPool", "batched", _envpool, needs="envpool")
ROWS = (NATIVE, GYMNASIUM, ENVPOOL)


def existing(setup: Setup) -> list[Contender]:
    """The rows that exist for a registered id. Finding out imports the user's code and EnvPool."""
    runner = Runner(partial(_existing_names, setup), shows_output=setup.verbose)
    try:
        names = runner.wait_until_built(setup.timeout).splitlines()
    except RunnerError as error:
        raise CommandError(str(error)) from None
    finally:
        Runner.stop_all([runner], _CLOSE_SECONDS)
    return [row for row in ROWS if row.name in names]


def _existing_names(setup: Setup) -> str:
    env_id, keywords = _id_and_keywords(setup.load_factory())
    exists = {
        NATIVE.name: _has_kernel(env_id, keywords),
        GYMNASIUM.name: registration._find_spec(env_id).vector_entry_point is not None,
        # Its keywords are not Gymnasium's.
        ENVPOOL.name: not keywords and ENVPOOL.is_installed and _is_in_envpool(env_id),
    }
    return "\n".join(name for name, found in exists.items() if found)


def _has_kernel(env_id: str, keywords: dict[str, Any]) -> bool:
    try:
        plan_batch(env_id, 1, "native", None, None, keywords)
    except ValueError:
        return False
    return True


def _is_in_envpool(env_id: str) -> bool:
    try:
        return env_id in importlib.import_module("envpool").list_all_envs()
    except ImportError:
        return False
