"""The manylinux wheel against the local build. `make benchmark-wheel` builds it and runs this."""

import random
import sys
import venv
import zipfile
from functools import partial
from pathlib import Path

import pytest

from fastenv.cli.bench import batched, contenders
from fastenv.cli.bench.contender_process import ContenderProcess
from figures import means
from workloads import WORKLOADS

pytestmark = pytest.mark.timeout(900)

WHEELS = Path(__file__).parent.parent / "build/benchmarked"
# A process keeps the luck of its memory layout, so each build gets several.
COPIES = 3
IN_MAIN = contenders.vector_env({"workers": 0})
CASES = {
    "null": ("null", contenders.vector_env({})),
    "null, workers=0": ("null", IN_MAIN),
    "info, workers=0": ("info", IN_MAIN),
    "cartpole64, native": ("cartpole64", batched.NATIVE),
    "cartpole x 4096, native": ("cartpole64", contenders.resized(batched.NATIVE, 4096, "native")),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The wheel's files, and an interpreter that knows nothing of the editable install."""
    wheels = list(WHEELS.glob("*-cp{}{}-*.whl".format(*sys.version_info)))
    assert len(wheels) == 1, "run: make benchmark-wheel"
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(wheels[0]) as archive:
        archive.extractall(folder)
    venv.create(folder / "venv", symlinks=True)
    return folder


def start(contender, workload, folder, *, is_wheel):
    def build():
        from fastenv import _core

        assert Path(_core.__file__).is_relative_to(folder) == is_wheel
        return contender.build(*workload)

    with pytest.MonkeyPatch.context() as patch:
        if is_wheel:
            patch.setattr(sys, "executable", str(folder / "venv/bin/python"))
            patch.syspath_prepend(folder)
        return ContenderProcess(build, shows_output=True)


@pytest.mark.parametrize("case", CASES)
def test_against_the_local_build(case, unpacked, measure, report, short, request):
    name, contender = CASES[case]
    processes, speeds = [], {True: [], False: []}
    request.addfinalizer(partial(ContenderProcess.stop_all, processes, 10))
    turns = []
    for is_wheel in [True, False] * (1 if short else COPIES):
        processes.append(start(contender, WORKLOADS[name], unpacked, is_wheel=is_wheel))
        processes[-1].wait_until_built(120)
        turns.append((processes[-1], speeds[is_wheel]))
    shuffler = random.Random(0)

    def seconds_per_step():
        for process, own in shuffler.sample(turns, len(turns)):
            own.append(process.take_turn(0.04, 120).steps_per_second)
        return 1 / speeds[True][-1]

    measure(seconds_per_step, rounds=2 if short else 25)
    wheel, local = map(means, speeds.values())
    report("The wheel; the target is 0.97", case, steps_per_second=wheel, vs_local=wheel / local)
