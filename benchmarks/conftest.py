"""What the benchmarks share: their length, their way into pytest-benchmark, and the summary."""

import signal

import numpy as np
import pytest
from rich import box
from rich.console import Console
from rich.table import Table

from fastenv.cli.bench.comparison import Setup, compare
from figures import spell

# Under `nohup ... &` it is ignored, and the benchmark of Ctrl-C would wait in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SUMMARY = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="only check that the benchmarks run")
    parser.addoption("--device", default="cpu", help="where PPO learns, end to end")


@pytest.fixture
def short(request):
    return request.config.getoption("--short", default=False)


class Meter:
    """A clock that moves by the figure measured, so that pytest-benchmark stores that figure.

    Rounds have a fixed length, so on a real clock they would all look alike.
    """

    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


_METER = Meter()


def pytest_collection_modifyitems(items):
    for item in items:
        if "measure" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.benchmark(timer=_METER, group=item.originalname))


@pytest.fixture
def measure(benchmark):
    """Calls a function ``rounds`` times, and records the seconds that it returns."""

    def run(function, rounds):
        def one_round():
            _METER.seconds += function()

        try:
            benchmark.pedantic(one_round, rounds=rounds)
        except BaseException:
            # After a timeout, pytest-benchmark would fail on the empty result and lose all others.
            benchmark.has_error = True
            raise

    return run


@pytest.fixture
def race(measure, benchmark, short):
    """Interleaves contenders on a workload. What is recorded is the first's time per env step.

    ``inspect`` is called after the last round, while the contenders' processes still exist.
    """

    def run(workload, contenders, rounds=20, seconds=0.1, inspect=lambda comparison: None):
        setup = Setup(workload.make_env, workload.num_envs, seconds, timeout=300)
        with compare(setup, contenders) as comparison:
            results = comparison.results

            def seconds_per_step():
                comparison.run_round()
                assert not {name: each.error for name, each in results.items() if each.error}
                return 1 / results[contenders[0].name].rounds[-1]

            measure(seconds_per_step, rounds=2 if short else rounds)
            inspect(comparison)
        benchmark.extra_info.update(results.as_json())
        return results

    return run


@pytest.fixture
def report(benchmark, request):
    """Puts figures into ``extra_info``, and into the summary as a row of the table ``title``."""

    def add(title, row, **figures):
        stored = {name: np.asarray(figure).tolist() for name, figure in figures.items()}
        benchmark.extra_info.setdefault("rows", {})[row] = stored
        request.config.stash.setdefault(_SUMMARY, {}).setdefault(title, {})[row] = figures

    return add


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    console = Console(width=200, markup=False, highlight=False)
    for title, rows in config.stash.get(_SUMMARY, {}).items():
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name in next(iter(rows.values())):
            table.add_column(name.replace("_", " "), justify="right")
        for row, figures in rows.items():
            table.add_row(row, *map(spell, figures.values()))
        with console.capture() as captured:
            console.print(table)
        terminalreporter.section(title, sep="-")
        terminalreporter.write(captured.get())
