"""The one event loop on which all async envs of a process live."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from fastenv._adapters import asyncio as awaiting
from fastenv._adapters.asyncio.fibers import Fiber, current_fiber

Result = TypeVar("Result")

_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None
_starting = threading.Lock()
_inherited: list[object] = []


def env_loop() -> asyncio.AbstractEventLoop:
    """Outside a worker it has a thread of its own, as the user's may be running another loop."""
    global _loop, _thread
    with _starting:
        if _loop is None:
            loop = asyncio.new_event_loop()
            if awaiting.loop_is_on_main_thread:
                _thread = threading.main_thread()
            else:
                _thread = threading.Thread(
                    target=_run_for_ever, args=(loop,), name="fastenv envs", daemon=True
                )
                _thread.start()
            _loop = loop
        return _loop


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # One env's stray task must not stop the others' loop.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def is_loops_thread() -> bool:
    env_loop()
    return threading.current_thread() is _thread


def start(coroutine: Coroutine[Any, Any, Result]) -> concurrent.futures.Future[Result]:
    return asyncio.run_coroutine_threadsafe(coroutine, env_loop())


def wait(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Lets other envs run meanwhile if called on a fiber, and otherwise blocks."""
    if (fiber := current_fiber()) is not None:
        try:
            return fiber.drive(coroutine)  # type: ignore[no-any-return]
        except asyncio.CancelledError as error:
            # It would be mistaken for the cancellation of one of the user's tasks.
            raise RuntimeError("the env's coroutine ended in CancelledError") from error
    loop = env_loop()
    if not is_loops_thread():
        future = start(_outcome(coroutine))
        try:
            result, error_ = future.result()
        finally:
            future.cancel()  # After Ctrl-C.
    elif loop.is_running():
        coroutine.close()
        raise RuntimeError(
            "a task on the envs' event loop cannot block until an async env answers; "
            "await the env's own method, as in `await env.adapted.step(action)`"
        )
    else:
        result, error_ = loop.run_until_complete(_outcome(coroutine))
    if error_ is not None:
        raise error_
    return result  # type: ignore[no-any-return]


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """An error is returned, as futures would change some kinds and stop the loop at others."""
    fiber = Fiber()
    try:
        return await fiber.call(lambda: wait(coroutine)), None
    except BaseException as error:
        return None, error
    finally:
        fiber.end()


def _forget_after_fork() -> None:
    """The loop is kept alive, as closing it would unregister the parent's descriptors."""
    global _loop, _thread, _starting
    _inherited.append(_loop)
    _loop, _thread, _starting = None, None, threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
