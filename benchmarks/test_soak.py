"""A thousand injected faults, with every row and the ledger checked throughout."""

import gc

import psutil
import pytest

from havoc import Havoc


@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore:the envs spend most of each step waiting")
def test_soak(benchmark, tmp_path):
    main = psutil.Process()
    Havoc(1, tmp_path, start_method=None).run(30)
    gc.collect()
    descriptors, children, memory = main.num_fds(), main.children(), main.memory_info().rss
    havoc = Havoc(2, tmp_path, start_method=None)
    faults = benchmark.pedantic(havoc.run, args=(1000, 100), rounds=1)
    gc.collect()
    assert (main.num_fds(), main.children()) == (descriptors, children)
    growth = (main.memory_info().rss - memory) / 2**20
    benchmark.extra_info.update(faults, faults=faults.total(), main_growth_mib=round(growth, 1))
