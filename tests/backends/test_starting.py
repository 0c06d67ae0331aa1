"""Workers start from anywhere, and are like the main process in what matters."""

import os
import pickle
import random
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import fastenv
from fastenv._backends import placement
from rigs import Clock, clocks, logged, run_script

methods = pytest.mark.parametrize("method", ["forkserver", "spawn", "fork"])
clean = partial(fastenv.VectorEnv, context="forkserver")
cartpole = partial(gym.make, "CartPole-v1")

CLASSES_IN_MAIN = """
import dataclasses, enum, fastenv, gymnasium as gym, numpy as np

SCALE = 1

class Phase(enum.Enum):
    DAY = 1

@dataclasses.dataclass
class Report:
    phase: Phase
    def scale(self):
        return SCALE

class Oops(Exception):
    pass

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(9)
    built = 0
    def __init__(self, start=0):
        self.start = start
        Mine.built += 1
    def reset(self, *, seed=None, options=None):
        return self.start, {"report": Report(Phase.DAY)}
    def step(self, action):
        raise Oops("oops")
    def is_like(self, other):
        return other is Mine, Mine.built

gym.register("Mine-v0", Mine, kwargs={"start": 4}, disable_env_checker=True)
envs = fastenv.VectorEnv([lambda: gym.make("Mine-v0")] * 4, workers=2, context=METHOD)
shown, infos = envs.reset()
SCALE = 2
report = infos["report"][3]
assert shown.tolist() == [4] * 4
assert type(report) is Report and report.phase is Phase.DAY
assert report.scale() == 2, "the class in the main process was overwritten"
assert envs.call("is_like", Mine) == ((True, 2),) * 4, "the class in a worker was overwritten"
assert Mine.built == 0
try:
    envs.step([0] * 4)
except Oops:
    print("all is well")
envs.close()
"""


@methods
def test_a_script_with_no_main_guard_and_its_own_classes_and_ids(tmp_path, method):
    source = f"print('started')\nMETHOD = {method!r}\n{CLASSES_IN_MAIN}"
    assert run_script(tmp_path, source) == "started\nall is well\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_a_jupyter_cell(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        printed = []
        reply = client.execute_interactive(
            f"METHOD = None\n{CLASSES_IN_MAIN}",
            timeout=60,
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
        )
        halts = [
            client.execute_interactive(
                f"import pdb\nfastenv.VectorEnv([lambda: [{line}, len('')]])",
                timeout=60,
                output_hook=lambda _: None,
            )
            for line in ("breakpoint()", "pdb.Pdb().set_trace()")
        ]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(printed) == "all is well\n"
    assert ["FASTENV_WORKERS=0" in each["content"]["evalue"] for each in halts] == [True, True]


def test_the_path_the_folder_and_changes_to_the_registry_reach_workers(tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "work").mkdir()
    (tmp_path / "work/level.txt").write_text("7")
    (tmp_path / "hidden/levels.py").write_text(
        "import rigs\ndef make():\n    return rigs.Clock(int(open('level.txt').read()))\n"
    )
    source = """
        import os, sys, threading, fastenv, gymnasium as gym
        sys.path.append(os.path.abspath("hidden"))
        os.chdir("work")
        gym.register("Level-v0", "levels:make", disable_env_checker=True)
        gym.register("Unsendable-v0", "levels:make", kwargs={"lock": threading.Lock()})
        gym.spec("CartPole-v1").max_episode_steps = 3
        with fastenv.VectorEnv([lambda: gym.make("Level-v0")], context="forkserver") as envs:
            print(envs.get_attr("env_id"))
        with fastenv.VectorEnv([lambda: gym.make("CartPole-v1")], context="forkserver") as envs:
            print(envs.get_attr("_max_episode_steps"))
        try:
            fastenv.VectorEnv([lambda: gym.make("Unsendable-v0")], context="forkserver")
        except Exception as error:
            print("'Unsendable-v0' cannot be sent" in str(error))
        """
    assert run_script(tmp_path, source) == "(7,)\n(3,)\nTrue\n"


def test_an_env_can_start_processes_and_batches_of_its_own(tmp_path):
    source = """
        import multiprocessing, os, fastenv, rigs
        class Parent(rigs.Clock):
            def delegate(self):
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    forked = pool.apply(abs, (-1,))
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    spawned = pool.apply(abs, (-2,))
                    cpus = pool.apply(os.sched_getaffinity, (0,))
                with fastenv.VectorEnv([Parent], workers=1) as inner:
                    return forked, spawned, inner.call("poke"), cpus
        if __name__ == "__main__":
            with fastenv.VectorEnv([Parent] * len(os.sched_getaffinity(0))) as envs:
                print(envs.call_on(0, "delegate") == ((1, 2, (0,), os.sched_getaffinity(0)),))
        """
    assert run_script(tmp_path, source) == "True\n"


@pytest.mark.slow
def test_a_main_process_with_torch_threads_running(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = """
        import threading, torch, fastenv, rigs
        torch.set_num_threads(4)
        stop = threading.Event()
        def learn():
            while not stop.is_set():
                torch.ones(300, 300) @ torch.ones(300, 300)
        learner = threading.Thread(target=learn)
        learner.start()
        class Modelled(rigs.Clock):
            def think(self):
                product = torch.ones(300, 300) @ torch.ones(300, 300)
                return product[0, 0].item(), torch.get_num_threads(), torch.rand(1).item()
        try:
            with fastenv.VectorEnv([Modelled] * 2, workers=2) as envs:
                first, second = envs.call("think")
                print(first[:2], first[2] != second[2])
        finally:
            stop.set()
            learner.join()
        """
    assert run_script(tmp_path, source) == "(300.0, 1) True\n"


@methods
def test_each_factory_is_called_once_and_in_its_worker(tmp_path, method):
    with fastenv.VectorEnv(clocks(5, log=tmp_path / "log"), workers=3, context=method) as envs:
        first, second, third = envs.worker_pids
    built = sorted(logged(tmp_path / "log", "build"))
    assert built == list(enumerate([first, first, second, second, third]))
    assert os.getpid() not in (first, second, third)


class LoadsBadly:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_factory_that_cannot_travel_is_named_with_the_way_out():
    def holding(thing):
        return [Clock, lambda: Clock(int(thing is not None))]

    way_out = r'[\s\S]*start_method="fork"'
    with pytest.raises(pickle.PicklingError, match=f"factory of env 1.*lock{way_out}"):
        clean(holding(threading.Lock()))
    with pytest.raises(pickle.UnpicklingError, match=f"unpickled.*not a number{way_out}.*env 1"):
        clean(holding(LoadsBadly()))
    with pytest.raises(pickle.PicklingError, match="transform_reward= cannot be pickled"):
        clean([Clock], transform_reward=threading.Lock().acquire)
    with fastenv.VectorEnv(holding(threading.Lock()), start_method="fork") as envs:
        assert envs.get_attr("env_id") == (0, 1)


@pytest.mark.parametrize("options", [{}, {"workers": 2, "context": "forkserver"}])
def test_what_a_factory_holds_is_never_shared_between_envs(options):
    shared = []

    def make():
        shared.append(1)
        return Clock(len(shared))

    with fastenv.VectorEnv([make] * 3, **options) as envs:
        assert envs.get_attr("env_id") == (1, 1, 1)


@pytest.mark.parametrize(
    ("at_import", "imports"),
    [
        ("", 1),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", 3),
        ("DATA = open(__file__)", 3),
    ],
)
def test_workers_share_one_import_unless_forks_could_not_share_it(tmp_path, at_import, imports):
    (tmp_path / "simulator.py").write_text(
        f"import threading, numpy, rigs\nprint('imported', flush=True)\n{at_import}\n"
        "def make(): return rigs.Clock()\n"
    )
    source = """
        import fastenv, gymnasium as gym
        gym.register("Simulator-v0", "simulator:make")
        fastenv.make_vec("Simulator-v0", 2, "async", {"context": "forkserver"}).close()
        """
    assert run_script(tmp_path, source).count("imported") == imports


def test_a_factory_can_set_a_variable_before_its_simulator_is_imported(tmp_path):
    (tmp_path / "simulator.py").write_text(
        "import os, rigs\nDISPLAY = int(os.environ.get('SIMULATOR_DISPLAY', 0))\n"
        "def make(): return rigs.Clock(DISPLAY)\n"
    )
    source = """
        import os, fastenv, gymnasium as gym
        gym.register("Simulator-v0", "simulator:make")
        def make():
            os.environ["SIMULATOR_DISPLAY"] = "5"
            return gym.make("Simulator-v0")
        with fastenv.VectorEnv([make]) as envs:
            print(envs.get_attr("env_id"))
        """
    assert run_script(tmp_path, source) == "(5,)\n"


def test_a_module_that_starts_a_batch_as_it_is_imported_does_not_multiply(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import fastenv, rigs\ndef make(): return rigs.Clock()\n"
        "fastenv.VectorEnv([make], context='spawn')\n"
    )
    source = """
        try:
            import eager
        except Exception as error:
            print("'eager'" in str(error) and "move that code into a function" in str(error))
        """
    assert run_script(tmp_path, source) == "True\n"


@pytest.mark.parametrize(
    ("worker_env", "seen"),
    [
        ("lambda worker: {'DEVICE': worker}", ("0", "0", "1")),
        ("[{'DEVICE': 'a'}, {'DEVICE': '$(b); \\'c'}]", ("a", "a", "$(b); 'c")),
        ("{'DEVICE': 'all'}", ("all",) * 3),
    ],
)
def test_worker_env_is_set_before_any_import(tmp_path, worker_env, seen):
    (tmp_path / "simulator.py").write_text(
        "import os, rigs\nclass Placed(rigs.Clock):\n    device = os.environ.get('DEVICE')\n"
    )
    source = f"""
        import os, fastenv, simulator
        with fastenv.VectorEnv([simulator.Placed] * 3, workers=2, worker_env={worker_env}) as envs:
            print(envs.get_attr("device"), os.environ.get("DEVICE"))
        """
    assert run_script(tmp_path, source) == f"{seen} None\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"worker_env": [{}], "workers": 2}, "none for worker 1"),
        ({"worker_env": {"A=B": "c"}}, "variable's name"),
        ({"worker_env": {"A": None}}, "variable's name"),
        ({"worker_env": {"A": "b"}, "workers": 0}, "workers=0"),
        ({"worker_env": {"A": "b"}, "context": "fork"}, "before any import"),
    ],
)
def test_a_worker_env_that_cannot_be_honoured_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        fastenv.VectorEnv(clocks(2), **options)


class Peeking(Clock):
    def variable(self, name):
        return os.environ.get(name)

    def draws(self):
        return random.random(), np.random.random()


@pytest.mark.parametrize(("own", "seen"), [(None, ("1", "1")), ("3", ("3", None))])
def test_maths_threads_are_capped_unless_the_user_has_chosen(monkeypatch, own, seen):
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("OMP_NUM_THREADS", own)
    with fastenv.VectorEnv([Peeking]) as envs:
        assert tuple(envs.call("variable", name)[0] for name in names) == seen


@methods
def test_global_generators_differ_between_workers_and_follow_the_seed(method):
    with fastenv.VectorEnv([Peeking] * 2, workers=2, context=method) as envs:
        assert len(set(np.ravel(envs.call("draws")))) == 4
        runs = [(envs.reset(seed=seed), envs.call("draws"))[1] for seed in (1, 1, 5)]
    assert runs[0] == runs[1]
    assert len(set(np.ravel(runs[1:]))) == 8


def test_auto_follows_the_affinity_mask(tmp_path):
    source = """
        import os, fastenv
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with fastenv.make_vec("CartPole-v1", 4) as envs:
            print(len(envs.worker_pids))
        """
    assert run_script(tmp_path, source) == "1\n"


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/outside/the/container", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        (
            "5:memory:/job\n2:cpu,cpuacct:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
            2,
        ),
        *(
            (
                "4:cpuset:/\n3:cpuacct,cpu:/job",  # As on CentOS 7, and in a container there.
                {f"{folder}/cpu.cfs_quota_us": "400000", f"{folder}/cpu.cfs_period_us": "100000"},
                4,
            )
            for folder in ("cpu,cpuacct/job", "cpuacct,cpu")
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_auto_follows_the_cgroup_quota(tmp_path, monkeypatch, membership, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(placement, "allowed_cpus", lambda: list(range(8)))
    monkeypatch.setattr(placement, "usable_cpus", partial(placement.usable_cpus, tmp_path))
    with fastenv.VectorEnv([cartpole] * 9, context="fork") as envs:
        assert len(envs.worker_pids) == cpus


@pytest.mark.parametrize(
    ("granted", "cpus"),
    [("3", 3), (" 1\n", 1), ("64", 4), *((bad, 4) for bad in ("", "0", "-2", "2.5", "2(x3)"))],
)
def test_auto_follows_what_slurm_granted(monkeypatch, granted, cpus):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    monkeypatch.setattr(placement, "allowed_cpus", lambda: list(range(4)))
    monkeypatch.setattr(placement, "cpu_quota", lambda _: None)
    with fastenv.VectorEnv([cartpole] * 5, context="fork") as envs:
        assert len(envs.worker_pids) == cpus


def test_importing_fastenv_loads_no_learner(tmp_path):
    source = """
        import sys, fastenv
        print(sorted({"torch", "stable_baselines3", "tensorboard"} & set(sys.modules)))
        """
    assert run_script(tmp_path, source) == "[]\n"
