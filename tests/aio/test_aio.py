"""The asyncio classes."""

import asyncio
import inspect
import logging
import threading
import time
from functools import partial

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.wrappers import TimeLimit

import fastenv
from async_envs import AsyncClock, async_clocks, until
from compare import assert_same
from fastenv import aio
from odd_envs import OldStyle
from placements import IN_WORKERS, in_main_and_workers
from rigs import Clock, clocks, eventually, logged, zeros
from toy_games import shifts


def in_loop(test):
    """Makes a test of a coroutine function."""

    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 60))

    run.__signature__ = inspect.signature(test)
    return run


def await_gate(gate):
    gate.with_suffix(".entered").touch()
    assert eventually(gate.exists)


def gated(gate, call="step", **keywords):
    """An env that blocks in its first such call, until the file exists."""
    return partial(Clock, mishap=(partial(await_gate, gate), call, int(call == "step")), **keywords)


async def entering(gate):
    await until(gate.with_suffix(".entered").exists)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@in_main_and_workers
@pytest.mark.parametrize("make", [clocks, async_clocks])
@pytest.mark.parametrize(
    "options",
    [{}, {"autoreset_mode": "SameStep", "reset_schedule": lambda env, episode: {"seed": episode}}],
    ids=["plain", "scheduled"],
)
@in_loop
async def test_a_vector_env_returns_what_the_blocking_one_does(where, make, options):
    with fastenv.VectorEnv(clocks(3), workers=0, **options) as expected:
        async with aio.VectorEnv(make(3), **options, **where) as envs:
            assert_same(await envs.reset(seed=4), expected.reset(seed=4))
            await envs.set_attr("gain", 2.0), expected.set_attr("gain", 2.0)
            for _ in range(9):
                assert_same(await envs.step(zeros(envs)), expected.step(zeros(envs)))
            assert_same(envs.episode_returns, expected.episode_returns)
            assert await envs.get_attr("t") == expected.get_attr("t")
            await envs.reset()
            with pytest.raises(ZeroDivisionError, match="env 1, in step"):
                await envs.step([0, 7, 0])


class Spaceless:
    def reset(self, level):
        return ["a list", level]

    def step(self, action):
        return {1 / action}, 0, False


@pytest.mark.parametrize("where", [{"workers": 0}, {"start_method": "fork"}], ids=str)
@in_loop
async def test_one_env_returns_its_own_results(where):
    async with aio.Env(Spaceless, **where) as env:
        assert env.observation_space is None
        assert_same(await env.reset(level=2), ["a list", 2])
        assert_same(await env.step(2), ({0.5}, 0, False))
        with pytest.raises(ZeroDivisionError, match="in step"):
            await env.step(0)
        await env.set_attr("gain", 3)
        assert await env.get_attr("gain") == 3
    async with aio.Env(AsyncClock, **where) as env:
        assert env.action_space == Clock().action_space
        assert_same(await env.reset(seed=1), Clock().reset(seed=1))
        assert await env.call("double", 4) == 8
    async with aio.Env(lambda: TimeLimit(AsyncClock(), 1), **where) as env:
        await env.reset()
        assert (await env.step(0))[3]
    async with aio.Env(shifts, **where) as env:
        assert env.observation_space is None
        assert_same(await env.reset(seed=1), shifts().reset(seed=1))


@in_main_and_workers
@pytest.mark.parametrize("call", ["build", "step", "close"])
@pytest.mark.parametrize("api", ["Env", "VectorEnv", "Pool"])
@in_loop
async def test_a_ticker_runs_while_an_env_blocks(where, call, api, tmp_path):
    gate = tmp_path / "gate"

    async def tick():
        await entering(gate)
        for _ in range(5):
            await asyncio.sleep(0.001)
        gate.touch()  # Only this lets the env go on.

    ticker = asyncio.create_task(tick())
    factory = gated(gate, call)
    async with getattr(aio, api)(factory if api == "Env" else [factory], **where) as envs:
        if api == "Pool":
            await envs.start()
            await envs.send([0], (await envs.recv()).env_ids)
            await envs.recv()
            await envs.start()
            await envs.recv()
        else:
            await envs.reset()
            await envs.step(0 if api == "Env" else [0])
            await envs.reset()
    assert ticker.done()


@in_loop
async def test_a_wait_sets_no_timer_and_does_not_spin(tmp_path):
    gate, loop = tmp_path / "gate", asyncio.get_running_loop()
    selector, turns = loop._selector, []
    async with aio.Pool([gated(gate)], **IN_WORKERS) as pool:
        await pool.start()
        await pool.send([0], (await pool.recv()).env_ids)
        select = selector.select
        selector.select = lambda timeout: turns.append(timeout) or select(timeout)
        threading.Timer(0.3, gate.touch).start()
        await pool.recv()
    assert not [timeout for timeout in turns if timeout and timeout < 1]
    assert len(turns) < 30


@in_main_and_workers
@in_loop
async def test_a_cancelled_step_keeps_its_results(where, tmp_path):
    gate = tmp_path / "gate"
    async with aio.VectorEnv([gated(gate)], **where) as envs:
        await envs.reset()
        with pytest.raises(NoAsyncCallError):
            await envs.step_wait()
        stepping = asyncio.create_task(envs.step([1]))
        await entering(gate)
        await cancel(stepping)
        with pytest.raises(AlreadyPendingCallError, match="step_wait"):
            await envs.step([0])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(envs.step_wait(), 0.01)
        gate.touch()
        assert (await envs.step_wait())[1].tolist() == [1.25]
        assert (await envs.step([0]))[1].tolist() == [2]


@pytest.mark.parametrize("turns", range(1, 9))
@in_loop
async def test_a_step_may_be_cancelled_at_any_point_and_not_awaited(turns):
    async def cancelled_step():
        actions = np.ones(1, np.int64)
        stepping = asyncio.create_task(envs.step(actions))
        for _ in range(turns):
            await asyncio.sleep(0)
            time.sleep(0.001)  # So that each turn of the loop finds the thread's work done.
        actions[:] = 0
        return stepping.cancel()

    async with aio.VectorEnv(clocks(1), workers=0) as envs:
        await envs.reset()
        if await cancelled_step():
            assert (await envs.step_wait())[1].tolist() == [1.25]
        await cancelled_step()
        await envs.reset()
        assert (await envs.step([0]))[1].tolist() == [1]


@in_loop
async def test_a_recv_with_no_time_gets_what_has_arrived(tmp_path):
    gate, ended = tmp_path / "gate", []
    options = IN_WORKERS | {"env_timeout": 60, "on_episode_end": ended.append}
    async with aio.Pool([partial(Clock, length=2), gated(gate)], **options) as pool:
        await pool.start()
        await pool.recv(2)
        await pool.send([0], [1])
        for _ in range(2):  # First a look at the deadlines is due, and then a hook too.
            await pool.send([0], [0])
            await pool.get_attr("t", [0])
            await asyncio.sleep(0.06)
            assert (await pool.recv(1, timeout=0)).env_ids.tolist() == [0]
        gate.touch()
    assert len(ended) == 1


@in_main_and_workers
@in_loop
async def test_tasks_that_keep_calling_do_not_starve_a_recv(where):
    async def watch():
        while not playing.done():
            await pool.get_attr("t")

    async def play():
        for step in range(3):
            batch = await pool.recv(2, timeout=20)
            assert batch.obs[:, 0, 2].tolist() == [step] * 2
            await pool.send([0, 0], batch.env_ids)

    async with aio.Pool(clocks(2), **where) as pool:
        await pool.start()
        playing = asyncio.create_task(play())
        await asyncio.gather(watch(), watch(), playing)


@in_main_and_workers
@in_loop
async def test_hooks_run_on_the_loop_and_may_await_calls(where):
    seen = []

    async def harder(episode):
        await envs.set_attr("gain", 10.0, [episode.env_id])
        with pytest.raises(AlreadyPendingCallError, match="hook"):
            await envs.reset()

    hooks = [lambda episode: seen.append(threading.current_thread()), harder]
    async with aio.VectorEnv(clocks(2), on_episode_end=hooks, **where) as envs:
        await envs.reset()
        for _ in range(3):
            await envs.step([0, 0])
        assert await envs.get_attr("gain") == (10, 1)
    assert seen == [threading.current_thread()]


def be_cancelled(*_):
    raise asyncio.CancelledError


@in_loop
async def test_a_stray_cancelled_error_is_reported_and_cancels_nothing():
    stray = partial(Clock, mishap=(be_cancelled, "reset", 0))
    async with aio.Env(stray, start_method="fork") as env:
        with pytest.raises(RuntimeError, match="CancelledError"):
            await env.reset()
    async with aio.Pool(clocks(1, length=1), on_episode_end=be_cancelled, workers=0) as pool:
        await pool.start()
        await pool.send([0], (await pool.recv()).env_ids)
        with pytest.raises(RuntimeError, match="CancelledError"):
            await pool.recv()


@in_loop
async def test_a_restarts_back_off_leaves_the_loop_free(monkeypatch, tmp_path):
    gate = tmp_path / "gate"
    monkeypatch.setattr("fastenv._engine.rebuilder.sleep", lambda _: await_gate(gate))
    async with aio.VectorEnv(clocks(1), on_failure="restart", **IN_WORKERS) as envs:
        await envs.reset()
        await envs.step([8])
        await envs.reset()
        stepping = asyncio.create_task(envs.step([8]))
        await entering(gate)
        gate.touch()
        assert (await stepping)[3].tolist() == [True]


@pytest.mark.parametrize(("action", "error"), [(8, "WorkerError"), (9, "EnvTimeoutError")])
@in_loop
async def test_deaths_and_deadlines_end_a_wait(action, error):
    options = IN_WORKERS | ({"env_timeout": 0.5} if action == 9 else {})
    async with aio.VectorEnv(clocks(2), **options) as envs, aio.Pool(clocks(2), **options) as pool:
        await envs.reset()
        await pool.start()
        await pool.recv(2)
        await pool.send([0, action], [0, 1])
        for raised in await asyncio.gather(
            envs.step([0, action]), pool.recv(2), return_exceptions=True
        ):
            assert (type(raised), raised.env_id) == (getattr(fastenv, error), 1)


@in_main_and_workers
@in_loop
async def test_one_task_sends_while_another_waits(where):
    async with aio.Pool(clocks(3), **where) as pool:
        await pool.start()
        await pool.recv(3)
        waiting = [asyncio.create_task(pool.recv(n)) for n in (2, 1)]
        for env_id in (2, 0, 1):
            await asyncio.sleep(0.01)
            await pool.send([0], [env_id])
        first, second = await asyncio.gather(*waiting)
        assert sorted([*first.env_ids, *second.env_ids]) == [0, 1, 2]
        with pytest.raises(ValueError, match="for ever"):
            await pool.recv(4)


def test_a_recv_waits_for_a_start_from_a_task_that_does_not_exist_yet():
    async def main():
        async with aio.Pool(clocks(2), workers=0) as pool:
            asyncio.get_running_loop().call_later(0.01, lambda: asyncio.ensure_future(pool.start()))
            return await pool.recv(2)

    assert sorted(asyncio.run(main()).env_ids) == [0, 1]


@in_main_and_workers
@in_loop
async def test_close_ends_waits_and_never_raises(where, caplog, tmp_path):
    gate = tmp_path / "gate"
    envs = await aio.VectorEnv([gated(gate)], **where)
    await envs.reset()
    stepping = asyncio.create_task(envs.step([0]))
    await entering(gate)
    await asyncio.gather(envs.close(0.2), envs.close("soon"))
    with pytest.raises(ClosedEnvironmentError):
        await stepping
    gate.touch()
    assert {record.levelno for record in caplog.records} == {logging.WARNING}
    await aio.Env(OldStyle).close()  # Never opened.
    async with aio.Env(partial(Clock, mishap=("raise", "close", 0)), workers=0):
        pass


@in_loop
async def test_a_cancelled_opening_closes_what_it_built(tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"
    envs = aio.VectorEnv([gated(gate, "build", log=log)], **IN_WORKERS)
    with pytest.raises(AttributeError, match="not open yet"):
        _ = envs.num_envs
    opening = asyncio.ensure_future(envs)
    await entering(gate)
    await cancel(opening)
    gate.touch()
    await until(lambda: logged(log, "close"))
    await envs.close()
    with pytest.raises(TypeError, match="not an env"):
        await aio.Env(dict, workers=0)


@in_loop
async def test_an_opening_that_is_cancelled_at_its_very_end_closes_too(tmp_path):
    envs = aio.VectorEnv(clocks(1, log=tmp_path / "log"), workers=0)
    opening = asyncio.ensure_future(envs)
    while not hasattr(envs, "num_envs"):
        await asyncio.sleep(0)
    await cancel(opening)
    await until(lambda: logged(tmp_path / "log", "close"))
