"""How long a failure, Ctrl-C and a close take to have their effect, with a worker stuck."""

import os
import signal
import threading
import time

import psutil
import pytest

import fastenv
from figures import means
from rigs import clocks, eventually, is_running, start_script

pytestmark = pytest.mark.filterwarnings("ignore:some envs had not closed")

STUCK = dict.fromkeys(range(2), ("hang holding the GIL", "step", 1))


def stuck_batch():
    envs = fastenv.VectorEnv(clocks(2, STUCK), workers=2)
    envs.reset()
    envs.step_async([0, 0])
    return envs


def seconds_until_raised(error, choose_pid, number):
    envs, sent_at = stuck_batch(), []

    def send():
        sent_at.append(time.perf_counter())
        os.kill(choose_pid(envs), number)

    threading.Timer(0.31, send).start()
    pytest.raises(error, envs.step_wait)
    seconds = time.perf_counter() - sent_at[0]
    envs.close(terminate=True)
    return seconds


def worker_killed(_):
    return seconds_until_raised(
        fastenv.WorkerError, lambda envs: envs.worker_pids[0], signal.SIGKILL
    )


def ctrl_c(_):
    return seconds_until_raised(KeyboardInterrupt, lambda _: os.getpid(), signal.SIGINT)


def close(_):
    envs = stuck_batch()
    began = time.perf_counter()
    with pytest.warns(RuntimeWarning, match="still in a call"):
        envs.close()
    return time.perf_counter() - began


def main_killed(folder):
    source = f"""
        import fastenv, rigs
        envs = fastenv.VectorEnv(rigs.clocks(2, {STUCK}), workers=2)
        envs.reset()
        envs.step_async([0, 0])
        print(flush=True)
        envs.step_wait()
        """
    with start_script(folder, source) as main:
        main.stdout.readline()
        pids = [child.pid for child in psutil.Process(main.pid).children(recursive=True)]
        began = time.perf_counter()
        main.kill()
        assert eventually(lambda: not any(map(is_running, pids)))
        return time.perf_counter() - began


@pytest.mark.parametrize("event", [worker_killed, ctrl_c, close, main_killed])
def test_promptness(event, measure, report, short, tmp_path):
    times = []

    def once():
        times.append(event(tmp_path))
        return times[-1]

    measure(once, rounds=1 if short else 3)
    report("Promptness", event.__name__, seconds=means(times))
