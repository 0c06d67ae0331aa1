"""The time and memory that starting workers costs, each time in a fresh interpreter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from figures import means

SCRIPT = Path(__file__).with_name("start_once.py")


def start_once(name, workers):
    command = [sys.executable, SCRIPT, name, str(workers)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    cost = json.loads(output.splitlines()[-1])
    assert cost["processes"] >= workers
    return cost


@pytest.mark.timeout(1800)
def test_startup(measure, report, short):
    workers = 2 if short else 16
    costs = {"SubprocVecEnv": [], "fastenv": []}

    def seconds_to_start():
        for name, rounds in costs.items():
            rounds.append(start_once(name, workers))
        return costs["fastenv"][-1]["seconds"]

    measure(seconds_to_start, rounds=1 if short else 3)
    theirs, ours = (
        {key: means([cost[key] for cost in rounds]) for key in rounds[0]}
        for rounds in costs.values()
    )
    report(
        "Start-up through make_vec_env, against SubprocVecEnv",
        f"{workers} workers",
        seconds=ours["seconds"],
        peer_seconds=theirs["seconds"],
        time_ratio=ours["seconds"] / theirs["seconds"],
        pss_mib=ours["pss_mib"],
        peer_pss_mib=theirs["pss_mib"],
        pss_ratio=ours["pss_mib"] / theirs["pss_mib"],
        pss_ratio_with_main=ours["pss_with_main_mib"] / theirs["pss_with_main_mib"],
    )
