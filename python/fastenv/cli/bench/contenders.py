"""The rows of a comparison, and how each is built."""

from __future__ import annotations

import importlib.util
import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import gymnasium as gym
import psutil

from fastenv._api.vector_env import VectorEnv
from fastenv._backends.placement import usable_cpus
from fastenv._common.options import Options
from fastenv.cli.bench.limit import BareLoops
from fastenv.cli.bench.naming import Factory
from fastenv.cli.bench.steppers import GymnasiumStepper, SB3Stepper, Timed
from fastenv.cli.errors import CommandError

Role = Literal["fastenv", "peer", "limit", "native", "batched"]

# What a forked interpreter soon comes to own, before any env.
LEAST_BYTES_PER_PROCESS = 8 * 2**20


class Contender(NamedTuple):
    """``build(factory, num_envs)`` is called in a process of the contender's own."""

    name: str
    role: Role
    build: Callable[[Factory, int], Timed]
    needs: str | None = None

    @property
    def is_installed(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None


def vector_env(options: Options, name: str = "fastenv.VectorEnv") -> Contender:
    return Contender(name, "fastenv", partial(_vector_env, options))


def sb3_vec_env(options: Options) -> Contender:
    build = partial(_sb3_vec_env, options)
    return Contender("fastenv.sb3.VecEnv", "fastenv", build, needs="stable_baselines3")


def resized(contender: Contender, num_envs: int, name: str) -> Contender:
    """With a batch size of its own, so that several sizes can take turns in one comparison."""
    return contender._replace(
        name=name, build=lambda factory, _: contender.build(factory, num_envs)
    )


def limit(loops: int) -> Contender:
    return Contender("limit", "limit", lambda factory, _: BareLoops(factory, loops))


def limit_loops(num_envs: int, workers: int) -> int:
    """A loop per usable CPU, or per worker where envs that wait were given more workers."""
    return min(num_envs, max(usable_cpus(), workers))


def _vector_env(options: Options, factory: Factory, num_envs: int) -> Timed:
    return GymnasiumStepper(VectorEnv([factory] * num_envs, **options))


def _sb3_vec_env(options: Options, factory: Factory, num_envs: int) -> Timed:
    from fastenv.sb3 import VecEnv

    return SB3Stepper(VecEnv([factory] * num_envs, **options))


def _sync(factory: Factory, num_envs: int) -> Timed:
    return GymnasiumStepper(gym.vector.SyncVectorEnv([factory] * num_envs))


def _async(factory: Factory, num_envs: int) -> Timed:
    _check_room_for_processes(num_envs)
    # Where the default is not a fork, each worker would pay for its imports again.
    context = multiprocessing.get_start_method()
    context = "fork" if context == "forkserver" else context
    return GymnasiumStepper(gym.vector.AsyncVectorEnv([factory] * num_envs, context=context))


def _dummy(factory: Factory, num_envs: int) -> Timed:
    from stable_baselines3.common.vec_env import DummyVecEnv

    return SB3Stepper(DummyVecEnv([factory] * num_envs))


def _subproc(factory: Factory, num_envs: int) -> Timed:
    _check_room_for_processes(num_envs)
    from stable_baselines3.common.vec_env import SubprocVecEnv

    # By default each worker imports torch. Forks of this process, which has built no env, run
    # the same loop over the same pipes.
    return SB3Stepper(SubprocVecEnv([factory] * num_envs, start_method="fork"))


def _check_room_for_processes(count: int) -> None:
    # Two peers start a process per env at the same time.
    if 2 * count * LEAST_BYTES_PER_PROCESS > psutil.virtual_memory().available:
        raise CommandError(f"its {count:,} processes would not fit in the free memory")


SYNC = Contender("SyncVectorEnv", "peer", _sync)
ASYNC = Contender("AsyncVectorEnv", "peer", _async)
DUMMY = Contender("DummyVecEnv", "peer", _dummy, needs="stable_baselines3")
SUBPROC = Contender("SubprocVecEnv", "peer", _subproc, needs="stable_baselines3")
PEERS = (SYNC, ASYNC, DUMMY, SUBPROC)
