"""Starts workers through SB3's ``make_vec_env``, and prints the cost as JSON.

Usage: python start_once.py {fastenv|SubprocVecEnv} WORKERS
"""

import json
import sys
import time

import psutil
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv


def pss_mib(processes):
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def main(name, workers):
    began = time.perf_counter()
    if name == "fastenv":
        from fastenv.sb3 import VecEnv

        keywords = {"vec_env_cls": VecEnv, "vec_env_kwargs": {"workers": workers}}
    else:
        keywords = {"vec_env_cls": SubprocVecEnv}
    envs = make_vec_env("CartPole-v1", n_envs=workers, seed=0, **keywords)
    envs.reset()
    seconds = time.perf_counter() - began

    descendants = psutil.Process().children(recursive=True)
    cost = {
        "seconds": seconds,
        "processes": len(descendants),
        "pss_mib": pss_mib(descendants),
        "pss_with_main_mib": pss_mib([psutil.Process(), *descendants]),
    }
    envs.close()
    print(json.dumps(cost))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
