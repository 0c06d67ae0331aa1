"""The rows that step no Python env: a kernel, EnvPool, and Gymnasium's and ALE's own."""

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
from fastenv.cli.bench import atari
from fastenv.cli.bench.contenders import Contender
from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.steppers import SEED, GymnasiumStepper, Timed


def _id_and_keywords(factory: Factory) -> tuple[str, dict[str, Any]]:
    assert isinstance(factory, partial)
    return factory.args[0], factory.keywords


def _vectorized(make: Callable[..., Any], mode: str, factory: Factory, num_envs: int) -> Timed:
    env_id, keywords = _id_and_keywords(factory)
    return GymnasiumStepper(make(env_id, num_envs, mode, **keywords))


def _envpool(factory: Factory, num_envs: int) -> Timed:
    return _envpool_with(_id_and_keywords(factory)[0], {}, factory, num_envs)


def _envpool_with(env_id: str, keywords: dict[str, Any], _: Factory, num_envs: int) -> Timed:
    envpool = importlib.import_module("envpool")
    envs = envpool.make_gymnasium(env_id, num_envs=num_envs, seed=SEED, **keywords)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
        return GymnasiumStepper(envs)


NATIVE = Contender("fastenv native", "native", partial(_vectorized, make_vec, "native"))
GYMNASIUM = Contender(
    "Gymnasium batched", "batched", partial(_vectorized, gym.make_vec, "vector_entry_point")
)
ENVPOOL = Contender("EnvPool", "batched", _envpool, needs="envpool")
ALE = "ALE vector env"
NAMES = (NATIVE.name, GYMNASIUM.name, ALE, ENVPOOL.name)


def rows_for(
    env: Any, id_factory: Factory | None, skipped: list[str]
) -> tuple[list[Contender], list[str]]:
    """The rows that do the same work as ``env``, and notes on those that cannot."""
    wants_envpool = ENVPOOL.name not in skipped and ENVPOOL.is_installed
    rows = []
    if atari.is_atari(env):
        try:
            settings = atari.settings_of(env)
        except atari.NoEqualError as error:
            return [], [f"ALE's vector env and EnvPool are left out, as they lack {error}"]
        if GYMNASIUM.name not in skipped:  # It is the id's vector_entry_point.
            rows.append(Contender(ALE, "batched", partial(atari.build_ale, settings)))
        env_id, keywords = atari.envpool_arguments(settings)
        if wants_envpool and settings["maxpool"] and _is_in_envpool(env_id):
            rows.append(ENVPOOL._replace(build=partial(_envpool_with, env_id, keywords)))
    elif id_factory is not None:
        env_id, keywords = _id_and_keywords(id_factory)
        if _has_kernel(env_id, keywords):
            rows.append(NATIVE)
        if registration._find_spec(env_id).vector_entry_point is not None:
            rows.append(GYMNASIUM)
        # Its keywords are not Gymnasium's.
        if wants_envpool and not keywords and _is_in_envpool(env_id):
            rows.append(ENVPOOL)
    return [row for row in rows if row.name not in skipped], []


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
