"""The life of a worker process."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from typing import Any, NamedTuple, NoReturn

import fastenv._core as _core
from fastenv._adapters import asyncio as awaiting
from fastenv._worker import deadline, output, signals
from fastenv._worker.building import Preloaded, WorkerRunner
from fastenv._worker.report import MAX_SIGNALLED, Report

# Holds a worker's mark. The processes that its envs start inherit it.
WORKER_VARIABLE = "FASTENV_WORKER"


class WorkerConfig(NamedTuple):
    """All are numbers, so that they can go into a command."""

    first_env: int
    env_count: int
    home_cpu: int
    channel_file: int
    channel_socket: int
    slots_file: int
    report_file: int
    main_pid: int
    trapped_signals: int

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.channel_file, self.channel_socket, self.slots_file, self.report_file


def worker_mark(supervisor_pid: int, worker_pid: int) -> str:
    return f"{supervisor_pid}-{worker_pid}"


def exit_process(status: int) -> NoReturn:
    """Exits without tearing down the modules, which is slow and may belong to another process."""
    try:
        atexit._run_exitfuncs()
        output.flush_output()
    finally:
        os._exit(status)


def main(setup: bytes, setup_file: int, *config: int) -> NoReturn:
    """The start of a worker that is spawned."""
    os.close(setup_file)
    run(WorkerConfig(*config), setup)


def run(config: WorkerConfig, preloaded: Preloaded | bytes) -> NoReturn:
    """Runs as ``multiprocessing``'s children do.

    So the script's queues, locks and managers work, and the envs' threads and processes are joined.
    """
    report, status = Report(config.report_file), 1

    def live() -> None:
        nonlocal status
        try:
            _prepare(config, preloaded.handlers if isinstance(preloaded, Preloaded) else {})
            loaded = (
                pickle.loads(preloaded).install() if isinstance(preloaded, bytes) else preloaded
            )
            _serve(config, loaded, report)
            status = 0
        except BaseException as error:
            report.write_stack(traceback.format_exc())
            if isinstance(error, SystemExit) and isinstance(error.code, int | None):
                status = (error.code or 0) % 256
            exit_process(status)

    try:
        name = f"FastenvWorker-{config.first_env}"
        process: Any = multiprocessing.Process(target=live, name=name, daemon=False)
        # Envs derive ports and seeds from it. Every fork of the supervisor would get the same.
        process._identity = (*process._identity[:-1], config.first_env + 1)
        process._bootstrap()
    finally:
        exit_process(status)


def _prepare(config: WorkerConfig, handlers: signals.Handlers) -> None:
    _core.die_with_parent()
    os.environ[WORKER_VARIABLE] = worker_mark(os.getppid(), os.getpid())
    for descriptor in config.descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(config.report_file)
    faulthandler.register(signals.STACK_SIGNAL, config.report_file)
    for number, handler in handlers.items():
        if number not in (signal.SIGINT, *signals.WARNING_SIGNALS):
            signal.signal(number, handler)
    signals.outlive_warnings(config.main_pid, config.trapped_signals, handlers)
    signals.ignore_interrupts()
    output.write_lines_at_once()
    output.explain_breakpoints()
    awaiting.loop_is_on_main_thread = True


def _serve(config: WorkerConfig, preloaded: Preloaded, report: Report) -> None:
    channel = _core.Channel(True, config.channel_file, config.channel_socket, config.slots_file)
    os.close(config.channel_file)
    os.close(config.channel_socket)
    env_ids = range(config.first_env, config.first_env + config.env_count)
    runner = WorkerRunner(env_ids, config.slots_file, preloaded, report)
    deadline.channel = channel
    if not _core.serve(runner.stepper, channel, config.home_cpu):
        _serve_async_envs(runner, channel)
    _close(runner, f"env {env_ids[0]}" if len(env_ids) == 1 else "a worker")


def _serve_async_envs(runner: WorkerRunner, channel: _core.Channel) -> None:
    from fastenv._adapters.asyncio.loop import env_loop
    from fastenv._worker import async_envs

    env_loop().run_until_complete(async_envs.serve(runner, channel))


def _close(runner: WorkerRunner, owner: str) -> None:
    signalled = runner.status.signalled

    def note_signal(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and arguments[1] and len(signalled) < MAX_SIGNALLED:
            signalled.append(abs(arguments[0]))

    sys.addaudithook(note_signal)
    runner.leaving = f"{owner} to exit"
    runner.close()
    gc.collect()  # Flushes the files that envs left open.
    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    running: list[Any] = [*others, *multiprocessing.active_children()]
    if names := ", ".join(each.name for each in running if not each.daemon):
        runner.leaving = f"the threads and processes of {owner} to end: {names:.500}"
    runner.report_closing(None)
