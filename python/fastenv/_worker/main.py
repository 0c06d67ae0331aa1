"""The life of a worker process."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import os
import pickle
import secrets
import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

import fastenv._core as _core
from fastenv._adapters import asyncio as awaiting
from fastenv._common.errors import summary_of
from fastenv._common.pickling import dumps_for_caller
from fastenv._worker import deadline
from fastenv._worker.env_streams import EnvStreams, StreamSeeds
from fastenv._worker.output import flush_output
from fastenv._worker.randomness import seed_globals
from fastenv._worker.recipe import FORK_ADVICE, Description, Recipe
from fastenv._worker.runner import EnvRunner

STACK_SIGNAL = signal.SIGUSR2
# Holds a worker's mark. The processes that its envs start inherit it.
WORKER_VARIABLE = "FASTENV_WORKER"


class Post(NamedTuple):
    """A worker's place in its batch. All are numbers, so that they can go into a command."""

    first_env: int
    env_count: int
    home_cpu: int
    channel_file: int
    channel_socket: int
    slots_file: int
    stack_file: int

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.channel_file, self.channel_socket, self.slots_file, self.stack_file


@dataclass
class Preloaded:
    """What a worker has from the process that it was forked from, or loads for itself."""

    specs: dict[str, EnvSpec] = field(default_factory=dict)
    recipes: Sequence[Recipe] = ()


class _WorkerRunner(EnvRunner):
    preloaded: Preloaded

    def load_and_build(self, env_id: int, given: bytes | int) -> Description:
        """Takes a pickled recipe, or the number of an inherited one."""
        recipe = self.preloaded.recipes[given] if isinstance(given, int) else _load(given)
        # Each time, as an import may have replaced what the caller registered.
        gym.registry.update(self.preloaded.specs)
        seeds = StreamSeeds(*(secrets.randbits(63) for _ in range(3)))
        self.streams[env_id] = EnvStreams(seeds, is_rebuilt=False)
        self.stepper.call_before_turns(env_id, self.streams[env_id].activate)
        return self.build(env_id, recipe)


def _load(pickled_recipe: bytes) -> Recipe:
    try:
        recipe: Recipe = pickle.loads(pickled_recipe)
    except Exception as error:
        raise pickle.UnpicklingError(
            "the factory, or a transform, cannot be unpickled in its worker "
            f"({summary_of(error)}). {FORK_ADVICE}"
        ) from error
    return recipe


def worker_mark(supervisor_pid: int, worker_pid: int) -> str:
    return f"{supervisor_pid}-{worker_pid}"


def ignore_interrupts() -> None:
    """Ctrl-C is the caller's to handle. A handler, unlike SIG_IGN, is not passed on to programs."""
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def exit_process(status: int) -> NoReturn:
    """Exits without tearing down the modules, which is slow and may belong to another process."""
    try:
        atexit._run_exitfuncs()
        flush_output()
    finally:
        os._exit(status)


def main(setup: bytes, setup_file: int, *post: int) -> NoReturn:
    """The start of a worker that is spawned."""
    os.close(setup_file)
    run(Post(*post), setup)


def run(post: Post, preloaded: Preloaded | bytes) -> NoReturn:
    status = 1
    try:
        _prepare(post)
        if isinstance(preloaded, bytes):
            preloaded = Preloaded(pickle.loads(preloaded).install())
        _serve(post, preloaded)
        status = 0
    except BaseException as error:
        os.write(post.stack_file, traceback.format_exc().encode(errors="replace"))
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = (error.code or 0) % 256
    finally:
        exit_process(status)


def _prepare(post: Post) -> None:
    _core.die_with_parent()
    os.environ[WORKER_VARIABLE] = worker_mark(os.getppid(), os.getpid())
    for descriptor in post.descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(post.stack_file)
    faulthandler.register(STACK_SIGNAL, post.stack_file)
    ignore_interrupts()
    seed_globals(None)
    awaiting.loop_is_on_main_thread = True


def _serve(post: Post, preloaded: Preloaded) -> None:
    channel = _core.Channel(True, post.channel_file, post.channel_socket, post.slots_file)
    os.close(post.channel_file)
    os.close(post.channel_socket)
    runner = _WorkerRunner(
        _core.Codec.between_processes(dumps_for_caller, pickle.loads),
        range(post.first_env, post.first_env + post.env_count),
        in_worker=True,
        slots_file=post.slots_file,
    )
    runner.preloaded = preloaded
    deadline.channel = channel
    if not _core.serve(runner.stepper, channel, post.home_cpu):
        _serve_async_envs(runner, channel)
    runner.close()
    gc.collect()  # Flushes the files that envs left open.


def _serve_async_envs(runner: EnvRunner, channel: _core.Channel) -> None:
    from fastenv._adapters.asyncio.loop import env_loop
    from fastenv._worker import async_envs

    env_loop().run_until_complete(async_envs.serve(runner, channel))
