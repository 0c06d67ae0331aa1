"""Envs get the time to save, and signals end a job only when its script lets them."""

import concurrent.futures
import os
import signal
import subprocess
import threading
import time
from functools import partial

import psutil
import pytest

import fastenv
from looking import Looker, looks
from rigs import clocks, eventually, is_running, run_script, start_script, zeros

pytestmark = pytest.mark.slow

SAVERS = """
import multiprocessing, pathlib, subprocess, threading, time, fastenv
from looking import Looker
def save(name):
    time.sleep(4)
    pathlib.Path(name).write_text("whole")
def shell(text, **keywords):
    return subprocess.Popen(["sh", "-c", text], **keywords)
class Slow(Looker):
    def close(self): save("close.video")
class Threaded(Looker):
    def close(self): threading.Thread(target=save, args=["thread.video"]).start()
class Forking(Looker):
    def __init__(self): multiprocessing.Process(target=save, args=["fork.video"]).start()
class Late(Looker):
    def close(self): shell("(sleep 4; echo > late.video) &")
class Piped(Looker):
    def __init__(self): self.ffmpeg = shell("cat; sleep 4; echo > pipe.video", stdin=-1)
class Told(Looker):
    def __init__(self):
        text = "trap 'sleep 4; echo > told.video; exit' TERM; echo; while :; do sleep 0.1; done"
        self.recorder = shell(text, stdout=-1)
        self.recorder.stdout.readline()
    def close(self): self.recorder.terminate()
class Leaky(Looker):
    def reset(self, **keywords):
        pathlib.Path("server").write_text(str(subprocess.Popen(["sleep", "1000"]).pid))
        return super().reset(**keywords)
envs = fastenv.VectorEnv([Slow, Threaded, Forking, Late, Piped, Told, Leaky])
envs.reset()
"""


@pytest.mark.parametrize("ending", ["envs.close()", ""], ids=["close", "exit"])
def test_envs_their_threads_and_their_children_finish_saving(tmp_path, ending):
    with start_script(tmp_path, SAVERS + ending) as script:
        assert script.wait(60) == 0
        saved = sorted(path.stem for path in tmp_path.glob("*.video"))
        errors = script.stderr.read()
    assert saved == ["close", "fork", "late", "pipe", "thread", "told"]
    assert "fastenv: waiting for " in errors
    assert not is_running(int((tmp_path / "server").read_text()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_the_wait_says_what_it_is_for_and_can_be_ended(tmp_path, number):
    source = """
        import fastenv, rigs
        envs = fastenv.VectorEnv(rigs.clocks(2, {1: ("hang", "close", 0)}))
        envs.close()
        """
    with start_script(tmp_path, source) as script:
        assert "waiting for env 1 to close" in script.stderr.readline()
        family = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(number)
        script.wait(20)
    assert eventually(lambda: not any(is_running(process.pid) for process in family))


def test_a_worker_that_is_stuck_in_a_step_is_not_waited_for():
    envs = fastenv.VectorEnv(clocks(2, {0: ("hang", "step", 1)}), context="fork")
    envs.reset()
    envs.step_async(zeros(envs))
    with pytest.warns(RuntimeWarning, match="still in a call"):
        envs.close()


class Finisher(Looker):
    def __init__(self, path):
        self.path = path

    def step(self, action):
        return super().step(action)[0], 0.0, True, False, {}

    def close(self):
        name = self.path / str(os.getpid())
        threading.Timer(0.3, subprocess.run, [["touch", name]]).start()


def test_a_recycled_worker_finishes_saving_too(tmp_path):
    env_fns = [partial(Finisher, tmp_path)]
    with fastenv.VectorEnv(env_fns, recycle_after_episodes=1, context="fork") as envs:
        envs.reset()
        pids = {pid for _ in range(4) for pid in (envs.step([0]) and envs.worker_pids)}
    assert len(pids) > 1
    assert {int(path.name) for path in tmp_path.iterdir()} >= pids


def _in_an_executor(job):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        executor.submit(job).result()


def _in_a_daemon(job):
    thread = threading.Thread(target=job, daemon=True)
    thread.start()
    thread.join()


@pytest.mark.parametrize("run", [_in_an_executor, _in_a_daemon])
def test_an_envs_threads_finish_whatever_thread_made_the_batch(tmp_path, run):
    run(partial(looks, [partial(Finisher, tmp_path)], context="fork"))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("method", [None, "spawn"])
def test_workers_outlive_what_the_script_traps_and_do_not_run_its_handler(tmp_path, method):
    source = f"""
        import os, signal, sys, psutil, fastenv
        from looking import Looker
        callbacks = [lambda: print("saved"), sys.exit]
        def save_and_exit(*_):
            for callback in callbacks:
                callback()
        signal.signal(signal.SIGTERM, save_and_exit)
        with fastenv.VectorEnv([Looker] * 2, workers=2, context={method!r}) as envs:
            signal.signal(signal.SIGUSR1, save_and_exit)
            envs.reset()
            for number in (signal.SIGTERM, signal.SIGUSR1):
                for process in psutil.Process().children(recursive=True):
                    process.send_signal(number)
                print(envs.step([0, 0])[1])
            os.kill(envs.worker_pids[0], signal.SIGUSR2)
            try:
                while True:
                    envs.step([0, 0])
            except fastenv.WorkerError as error:
                print(error.exitcode == -signal.SIGUSR2)
        """
    assert run_script(tmp_path, source) == "[0. 0.]\n[0. 0.]\nTrue\n"


def test_a_handler_that_sets_a_flag_runs_beside_the_envs(tmp_path):
    source = """
        import signal
        from looking import Looker, looks
        stopping = False
        def note(*_):
            global stopping
            print("stopping")
            stopping = True
        signal.signal(signal.SIGTERM, note)
        class Heeding(Looker):
            def look(self):
                signal.raise_signal(signal.SIGTERM)
                return stopping
        print(looks([Heeding]))
        """
    assert run_script(tmp_path, source) == "stopping\n[1.0]\n"


def test_a_suspension_does_not_count_against_the_time_to_start(tmp_path):
    (tmp_path / "heavy.py").write_text(
        "import os, time, looking, rigs\nopen('importing', 'w').close()\n"
        "rigs.eventually(lambda: os.path.exists('resumed'))\nclass Env(looking.Looker): pass\n"
    )
    source = """
        import fastenv, gymnasium as gym
        from fastenv._backends.process import launcher
        launcher.START_SECONDS = 6
        gym.register("Heavy-v0", "heavy:Env")
        fastenv.make_vec("Heavy-v0", 1, None, {"context": "forkserver", "env_timeout": 6}).close()
        """
    with start_script(tmp_path, source) as script:
        assert eventually((tmp_path / "importing").exists)
        script.send_signal(signal.SIGSTOP)
        time.sleep(6.5)
        script.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        (tmp_path / "resumed").touch()
        assert (script.wait(60), script.stderr.read()) == (0, "")
