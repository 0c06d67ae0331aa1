"""What `import fastenv` adds to importing Gymnasium, each time in a fresh interpreter."""

import os
import subprocess
import sys

from figures import means

SOURCE = """
import time, gymnasium
start = time.perf_counter()
import fastenv
print(time.perf_counter() - start)
"""


def test_import(measure, report, short):
    # An installed package has its bytecode, so the first run writes it and is not counted.
    environ = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    rounds = []

    def seconds_to_import():
        rounds.append(float(subprocess.check_output([sys.executable, "-c", SOURCE], env=environ)))
        return rounds[-1]

    seconds_to_import()
    measure(seconds_to_import, rounds=2 if short else 20)
    milliseconds = 1000 * means(rounds[1:])
    report("Importing; the target is under 50 ms", "fastenv", milliseconds=milliseconds)
