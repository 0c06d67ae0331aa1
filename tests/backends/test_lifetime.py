"""Ctrl-C, closing, threads and forks: nothing hangs and nothing is left behind."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError, NoAsyncCallError, ResetNeeded

import fastenv
from fastenv._backends.process.supervisor_client import SupervisorClient
from rigs import Clock, clocks, eventually, is_running, logged, run_script, start_script, zeros

batch = partial(fastenv.VectorEnv, workers=2, context="fork")
IMAGE_ROWS = 2000  # Large enough to be leased.


def interrupt_main_until(path):
    """For an env: presses Ctrl-C, and stays in its step until the script has reacted."""
    main = os.getpid()

    def interrupt():
        if not path.exists():
            os.kill(main, signal.SIGINT)
            eventually(path.exists)

    return interrupt


@pytest.mark.parametrize("then", ["resume", "reset", "step", "call"])
def test_after_ctrl_c_the_batch_carries_on(tmp_path, then):
    ended = []
    mishap = (interrupt_main_until(tmp_path / "go"), "step", 3)
    with batch(clocks(2, {1: mishap}), on_episode_end=ended.append) as envs:
        envs.reset()
        envs.step(zeros(envs))
        envs.step(zeros(envs))
        with pytest.raises(KeyboardInterrupt):
            envs.step(zeros(envs))
        (tmp_path / "go").touch()
        if then == "resume":
            assert envs.step_wait()[1].tolist() == [3, 3]
        elif then == "reset":
            assert envs.reset()[0][:, 0, 2].tolist() == [0, 0]
        elif then == "step":
            assert envs.step(zeros(envs))[1].tolist() == [0, 4]
        else:
            assert envs.get_attr("t") == (3, 3)
        assert (ended[0].env_id, ended[0].reward) == (0, 6)


def test_ctrl_c_inside_an_env_of_the_main_process_needs_a_reset():
    mishap = (partial(signal.raise_signal, signal.SIGINT), "step", 2)
    with batch(clocks(2, {1: mishap}), workers=0) as envs:
        envs.reset()
        envs.step(zeros(envs))
        with pytest.raises(KeyboardInterrupt):
            envs.step(zeros(envs))
        pytest.raises(ResetNeeded, envs.step_wait)
        pytest.raises(ResetNeeded, envs.step, zeros(envs))
        envs.reset()
        assert envs.step(zeros(envs))[1].tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"on_failure": "restart", "reset_schedule": lambda *_: None}, {"workers": 0}]
)
def test_an_interruption_at_any_moment_never_yields_a_wrong_row(options):
    random = np.random.default_rng(0)

    def interrupt(*_):
        raise KeyboardInterrupt

    gc.collect()  # An interruption inside an earlier test's finaliser would be swallowed.
    previous = signal.signal(signal.SIGPROF, interrupt)
    try:
        with batch(clocks(3), autoreset_mode="SameStep", **options) as envs:
            for _ in range(300):
                envs.reset()
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_PROF, random.uniform(1e-5, 1e-3))
                    while True:
                        envs.step(zeros(envs))
                        envs.get_attr("t")
                try:
                    shown = envs.step(zeros(envs))[0]
                except ResetNeeded:
                    shown = envs.reset()[0]
                assert tuple(shown[:, 0, 2]) == envs.get_attr("t") == tuple(envs.episode_lengths)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_ctrl_c_at_a_terminal_is_one_exception_and_no_noise(tmp_path, method):
    source = f"""
        import os, signal, time, fastenv, rigs
        group = os.getpgrp()
        def press():
            os.killpg(group, signal.SIGINT)
            time.sleep(0.3)
        once = ((press, "pressed"), "step", 1)
        with fastenv.VectorEnv(rigs.clocks(2, {{1: once}}), workers=2, context={method!r}) as envs:
            envs.reset()
            try:
                envs.step([0, 0])
            except KeyboardInterrupt:
                print("interrupted")
            envs.reset()
            print(envs.step([0, 0])[1])
        """
    assert run_script(tmp_path, source, start_new_session=True) == "interrupted\n[1. 1.]\n"


@pytest.mark.parametrize("workers", [0, 2])
def test_close_closes_each_env_once_with_results_unread(tmp_path, workers):
    envs = batch(clocks(5, log=tmp_path / "log"), workers=workers)
    envs.reset()
    envs.step_async(zeros(envs))
    envs.close()
    envs.close()
    del envs
    gc.collect()
    assert sorted(env_id for env_id, _ in logged(tmp_path / "log", "close")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("how", ["hang holding the GIL", "stop"])
@pytest.mark.parametrize("call", ["step", "close"])
def test_close_kills_a_stuck_worker_and_closes_the_others_envs(tmp_path, how, call):
    envs = batch(clocks(2, {0: (how, call, 1)}, log=tmp_path / "log"))
    pids = envs.worker_pids
    envs.reset()
    envs.step_async(zeros(envs))
    with pytest.warns(RuntimeWarning, match="workers were killed"):
        envs.close(timeout=1.2)
    assert not any(map(is_running, pids))
    assert (1, pids[1]) in logged(tmp_path / "log", "close")


def test_an_env_that_raises_in_close_does_not_stop_the_others(tmp_path):
    envs = batch(clocks(2, {0: ("raise", "close", 0)}, log=tmp_path / "log"), workers=0)
    with pytest.warns(RuntimeWarning, match="env 0 raised in close.*diverged"):
        envs.close()
    assert len(logged(tmp_path / "log", "close")) == 2


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_killing_the_main_process_ends_stuck_workers_and_their_children(tmp_path, method):
    source = f"""
        import os, subprocess, time, fastenv, rigs
        def start_simulators():
            subprocess.Popen(["sleep", "1000"])
            deaf = ["sh", "-c", "trap '' TERM; sleep 1000 & wait"]
            subprocess.Popen(deaf, start_new_session=True)
            print("stuck", flush=True)
            rigs.misbehave("hang holding the GIL")
        mishaps = {{0: (start_simulators, "reset", 0)}}
        envs = fastenv.VectorEnv(rigs.clocks(2, mishaps), workers=2, context={method!r})
        envs.reset()
        """
    with start_script(tmp_path, source) as main:
        assert main.stdout.readline() == "stuck\n"
        family = psutil.Process(main.pid).children
        assert eventually(lambda: len(family(recursive=True)) == 6)
        pids = [process.pid for process in family(recursive=True)]
        main.kill()
        assert eventually(lambda: not any(map(is_running, pids)), 3)


@pytest.mark.parametrize("is_imported", [False, True])
def test_killing_the_main_process_during_a_stuck_import_leaves_nothing(tmp_path, is_imported):
    (tmp_path / "slow.py").write_text(
        "import os, rigs\n"
        "def make(): ...\n"
        "if 'FASTENV_WORKER' in os.environ:\n"
        "    with open('pid', 'w') as file: print(os.getpid(), file=file)\n"
        "    rigs.misbehave('hang holding the GIL')\n"
    )
    source = f"import fastenv{', slow' * is_imported}, gymnasium as gym\n"
    source += "gym.register('Slow-v0', 'slow:make')\n"
    source += "fastenv.VectorEnv([lambda: gym.make('Slow-v0')], context='forkserver')"
    with start_script(tmp_path, source) as main:
        assert eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        pid = int((tmp_path / "pid").read_text())
        main.kill()
        assert eventually(lambda: not is_running(pid), 3)


def held_in_dev_shm(*pids):
    """The files there that these processes map or have open. Other tests use the folder too."""
    paths = set()
    for pid in pids:
        paths.update(re.findall(r"/.*", Path(f"/proc/{pid}/maps").read_text()))
        paths.update(map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir()))
    return {path for path in paths if path.startswith("/dev/shm/")}


def holdings():
    maps = Path("/proc/self/maps").read_text()
    in_dev_shm = held_in_dev_shm(os.getpid()), list(Path("/dev/shm").glob("*fastenv*"))
    return psutil.Process().num_fds(), maps.count("fastenv (deleted)"), in_dev_shm


@pytest.mark.parametrize("context", ["fork", None])
@pytest.mark.parametrize("end", ["close", "drop", "drop after a crash", "fail to build"])
def test_no_descriptor_mapping_or_process_is_left(context, end):
    def use():
        mishaps = {1: ("raise", "build", 0)} if end == "fail to build" else {}
        try:
            envs = batch(clocks(2, mishaps, rows=IMAGE_ROWS), context=context)
            envs.reset()
            envs.step([0, 8 if end == "drop after a crash" else 0])
        except (ZeroDivisionError, fastenv.WorkerError):
            return None
        if end == "close":
            envs.close()
            return envs
        return None

    gc.collect()
    before = holdings(), psutil.Process().children()
    kept = use()
    gc.collect()
    assert (holdings(), psutil.Process().children()) == before
    assert kept is None or kept.closed


@pytest.mark.slow
def test_a_hundred_batches_open_and_close_under_128_descriptors(tmp_path):
    source = """
        import resource, fastenv, rigs
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        kept = []
        for index in range(100):
            method = "fork" if index % 10 else None
            with fastenv.VectorEnv(rigs.clocks(4, rows=2000), workers=4, context=method) as envs:
                kept.append((envs, envs.reset()[0]))
        print(sum(shown[3, -1, 0] for _, shown in kept))
        try:
            fastenv.VectorEnv(rigs.clocks(200), workers=200)
        except OSError as error:
            print(error)
        """
    total, refusal = run_script(tmp_path, source).splitlines()
    assert total == "300.0"
    assert "ulimit -n" in refusal


@pytest.mark.slow
def test_large_images_do_not_use_dev_shm():
    """So its size, often 64 MB in a container, cannot matter."""
    held = held_in_dev_shm(os.getpid())
    with batch(clocks(4, rows=1_000_000)) as envs:
        shown = [envs.reset()[0], envs.step(zeros(envs))[0]]
        assert held_in_dev_shm(os.getpid(), *envs.worker_pids) <= held
    assert shown[1].nbytes > 64 * 2**20
    assert [each[3, -1, 2] for each in shown] == [0, 1]


@pytest.mark.parametrize("context", ["fork", None])
def test_a_batch_outlives_the_thread_that_built_it(context):
    with ThreadPoolExecutor(1) as pool:
        envs = pool.submit(batch, clocks(2), context=context).result()
    time.sleep(0.3)  # Longer than the supervisor takes to notice a lost main process.
    with envs:
        envs.reset()
        assert envs.step(zeros(envs))[1].tolist() == [1, 1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_forked_childs_exit_leaves_its_parents_batch_alone(tmp_path, workers):
    source = f"""
        import os, sys, fastenv, gymnasium, rigs
        envs = fastenv.VectorEnv(rigs.clocks(2, log="log"), workers={workers})
        envs.reset()
        if os.fork() == 0:
            try:
                envs.step([0, 0])
            except gymnasium.error.ClosedEnvironmentError as error:
                print(error)
            sys.exit()
        os.wait()
        print(envs.step([0, 0])[1], rigs.logged("log", "close"))
        """
    lines = run_script(tmp_path, source, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert lines.endswith("[1. 1.] []\n")
    assert ("forked from" in lines) == (workers > 0)
    assert len(logged(tmp_path / "log", "close")) == 2  # At the parent's exit.


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_keeps_its_own_copy_of_leased_observations():
    context = multiprocessing.get_context("fork")
    stepped, answers = context.Event(), context.SimpleQueue()
    with batch(clocks(2, rows=IMAGE_ROWS, length=100)) as envs:
        envs.reset()
        held = {name: envs.step(zeros(envs))[0] for name in ("dropped", "kept")}
        assert not held["kept"].flags.owndata

        def look():
            stepped.wait()
            held["kept"][:] = -1
            answers.put(np.unique(held["dropped"][:, :, 2]).tolist())

        child = context.Process(target=look)
        child.start()
        del held["dropped"]
        later = [envs.step(zeros(envs))[0] for _ in range(8)]
        stepped.set()
        child.join()
    assert answers.get() == [1]
    answers.close()
    assert [np.unique(each[:, :, 2]).tolist() for each in [held["kept"], *later]] == [
        [step] for step in range(2, 11)
    ]


def test_a_close_from_another_thread_ends_the_wait(tmp_path):
    envs = batch(clocks(2, {0: ("hang", "step", 1)}, log=tmp_path / "log"))
    envs.reset()
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(envs.step, zeros(envs))
        assert eventually(lambda: len(logged(tmp_path / "log", "step")) == 2)
        envs.close(terminate=True)
        assert isinstance(stepping.exception(), ClosedEnvironmentError)


def test_an_env_that_uses_its_own_batch_is_refused():
    with batch(clocks(1), workers=0) as envs:
        envs.reset()
        envs.set_attr("mishap", [(envs.reset, "step", 1)])
        pytest.raises(RuntimeError, envs.step, [0]).match("middle of another call")
        envs.set_attr("mishap", [(envs.close, "step", 1)])
        envs.reset()
        pytest.raises(ClosedEnvironmentError, envs.step, [0])


@pytest.mark.parametrize("workers", [0, 2])
def test_the_interpreter_exits_cleanly_while_a_daemon_thread_steps(tmp_path, workers):
    source = f"""
        import contextlib, threading, time, fastenv, rigs
        envs = fastenv.VectorEnv(rigs.clocks(2), workers={workers})
        envs.reset()
        def step_for_ever():
            with contextlib.suppress(Exception):
                while True:
                    envs.step([0, 0])
        threading.Thread(target=step_for_ever, daemon=True).start()
        time.sleep(0.1)
        """
    assert run_script(tmp_path, source) == ""


def test_a_signal_handler_cannot_take_over_a_step_in_progress(tmp_path):
    refusals, main = [], os.getpid()

    def checkpoint(*_):
        refusals.append(pytest.raises(RuntimeError, envs.snapshot).match("middle of another call"))
        (tmp_path / "go").touch()

    def signal_main():
        os.kill(main, signal.SIGUSR1)
        eventually((tmp_path / "go").exists)

    previous = signal.signal(signal.SIGUSR1, checkpoint)
    try:
        with batch(clocks(2, {1: (signal_main, "step", 1)})) as envs:
            envs.reset()
            assert envs.step([0, 0])[1].tolist() == [1, 1]
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert refusals == [True]


def test_a_call_that_ctrl_c_cut_short_in_the_main_process_has_no_results():
    with batch(clocks(2), workers=0) as envs:
        envs.call_async("poke", partial(signal.raise_signal, signal.SIGINT))
        pytest.raises(KeyboardInterrupt, envs.call_wait)
        pytest.raises(NoAsyncCallError, envs.call_wait)
        assert envs.call("poke") == (0, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_close_finishes_one_that_ctrl_c_cut_short(tmp_path, workers):
    mishaps = {0: (interrupt_main_until(tmp_path / "go"), "close", 0)}
    envs = batch(clocks(4, mishaps, log=tmp_path / "log"), workers=workers)
    pytest.raises(KeyboardInterrupt, envs.close)
    (tmp_path / "go").touch()
    envs.close()
    assert sorted(env_id for env_id, _ in logged(tmp_path / "log", "close")) == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dropped_batch_closes_though_its_factories_refer_to_its_owner(tmp_path, workers):
    class Trainer:
        def __init__(self):
            self.envs = batch([self.make] * 2, workers=workers)

        def make(self):
            return Clock(log=tmp_path / "log")

    Trainer()
    gc.collect()
    assert len(logged(tmp_path / "log", "close")) == 2


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_dropped_batch_closes_in_order_whatever_the_collector_meets_first(tmp_path, context):
    cycle = []
    cycle.append(cycle)
    gc.collect()
    envs = batch(clocks(2, log=tmp_path / "log"), context=context)
    clients = [x for x in gc.get_objects() if type(x) is SupervisorClient and x._line]
    cycle += [clients[-1], clients[-1]._line.socket, clients[-1]._popen]
    holder = [envs]
    gc.collect()
    cycle.append(holder)
    del envs, holder, clients
    gc.collect()  # Its sockets now come before it in the collector's order.
    del cycle
    gc.collect()  # A socket that is finalized first warns.
    assert len(logged(tmp_path / "log", "close")) == 2


def test_workers_start_though_standard_input_is_closed(tmp_path):
    source = """
        import os, fastenv, rigs
        os.close(0)
        with fastenv.VectorEnv(rigs.clocks(2)) as envs:
            print(envs.reset()[0][1, 0, 0])
        """
    assert run_script(tmp_path, source) == "1.0\n"
