"""An env sees the program as the script had it when the batch was made, or is refused."""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from fastenv._backends.process.forking import CUDA, live_runtime
from looking import Looker, looks
from rigs import run_script

pytestmark = pytest.mark.slow

SIMULATOR = """
import functools, logging, os, warnings, numpy as np, looking, settings
from settings import FRICTION
DEVICE = os.environ.get("DEVICE", "none")
def drag(): return 1
class Lander(looking.Looker):
    mass, legs = 1, [1]
    def thrust(self): return 1
    def look(self):
        logging.getLogger("simulator").info("looked")
        return 0
    def sees(self):
        try:
            warnings.warn("unstable")
            raises = False
        except UserWarning:
            raises = True
        own = self.mass, self.legs, self.thrust(), drag()
        shared = settings.GRAVITY, settings.WIND["speed"], settings.flags.level, FRICTION
        return *own, *shared, raises, np.geterr()["divide"], np.float_alias(2)
    def client(self): return settings.CLIENT
"""
SETTINGS = """
import argparse
GRAVITY, FRICTION, WIND, CLIENT, UNUSED = 9.8, 1, {"speed": 0}, None, None
flags = argparse.Namespace(level=0)
"""
CHANGES = """
import functools, logging, os, signal, threading, warnings, numpy as np, gymnasium as gym
import fastenv, settings, simulator
from gymnasium.envs.classic_control.acrobot import AcrobotEnv
from looking import Looker, looks
settings.GRAVITY, settings.FRICTION, settings.UNUSED = 1.6, 7, threading.Lock()
settings.WIND["speed"], settings.flags.level = 2, 3
simulator.Lander.mass, simulator.drag, np.float_alias = 4, lambda: 5, float
simulator.Lander.legs.append(2)
stock = simulator.Lander.thrust
simulator.Lander.thrust = functools.wraps(stock)(lambda self: stock(self) + 5)
stock_step = AcrobotEnv.step
def shaped(self, action):
    observation, reward, *rest = stock_step(self, action)
    return observation, reward + 100 * self.dt, *rest
AcrobotEnv.dt, AcrobotEnv.step = 0.05, shaped
logging.basicConfig(filename="train.log", level=logging.INFO, format="> %(message)s")
logging.getLogger("fastenv").setLevel(logging.ERROR)
warnings.filterwarnings("error", message="unstable")
np.seterr(divide="raise")
class Corridor(Looker):
    def step(self, action):
        return {}["boom"]
gym.register("Corridor-v0", "__main__:Corridor", disable_env_checker=True)
"""
SEEN = "(4, [1, 2], 6, 5, 1.6, 2, 3, 1, True, 'raise', 2.0)"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "simulator.py").write_text(SIMULATOR)
    (tmp_path / "settings.py").write_text(SETTINGS)
    return tmp_path


@pytest.mark.parametrize(
    "options",
    [{}, {"context": "forkserver"}, {"context": "spawn"}, {"worker_env": {"DEVICE": "1"}}],
)
def test_what_the_script_changed_reaches_envs_and_their_replacements(folder, options):
    source = f"""{CHANGES}
import traceback
options = {options!r} | dict(workers=1)
with fastenv.VectorEnv([simulator.Lander], on_failure="restart", **options) as envs:
    envs.reset()
    print(envs.call("sees")[0])
    settings.GRAVITY = 0
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    envs.step([0])
    print(envs.call("sees")[0])
with fastenv.make_vec("Acrobot-v1", 1, vector_kwargs=options) as envs:
    envs.reset()
    print(envs.step([0])[1])
try:
    looks([lambda: gym.make("Corridor-v0")], steps=1, **options)
except KeyError as error:
    print("return {{}}[" in str(error.__cause__))
"""
    assert run_script(folder, source) == f"{SEEN}\n{SEEN}\n[4.]\nTrue\n"
    assert "> looked" in (folder / "train.log").read_text()


LATE = """
import argparse, decimal, looking
from absl import flags
GRAVITY, _CONFIG = flags.DEFINE_float("gravity", 9.8, ""), argparse.Namespace(size=1)
class Env(looking.Looker):
    def sees(self):
        import mujoco, pandas
        switches = mujoco.get_mjcb_time()(), pandas.get_option("display.precision")
        return GRAVITY.value, flags.FLAGS.wind, _CONFIG.size, *switches, decimal.getcontext().prec
"""


@pytest.mark.slow
def test_box2d_in_a_worker_that_is_not_a_fork(tmp_path):
    """Its modules hold objects whose classes have no ``__module__``."""
    source = """
        import gymnasium as gym, fastenv
        from gymnasium.envs.box2d import lunar_lander
        lunar_lander.INITIAL_RANDOM = 10.0
        with fastenv.make_vec("LunarLander-v3", 1, vector_kwargs={"context": "spawn"}) as envs:
            ours = envs.reset(seed=0)[0][0]
        print((ours == gym.make("LunarLander-v3").reset(seed=0)[0]).all())
        """
    assert run_script(tmp_path, source).endswith("True\n")


def test_flags_switches_and_an_installed_packages_settings_are_carried(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/late.py").write_text(LATE)
    (tmp_path / "own.py").write_text(
        "import late\nLEVEL = {}\nclass Env(late.Env):\n"
        "    def level(self, level=LEVEL): return level, level is LEVEL"
    )
    source = """
        import decimal, sys, mujoco, pandas, fastenv
        from absl import flags
        sys.path.append("site-packages")
        import late, own
        flags.DEFINE_integer("wind", 0, "")
        flags.FLAGS(["train", "--gravity=1.6", "--wind=2"])
        late._CONFIG.size, own.LEVEL["hard"], decimal.getcontext().prec = 3, True, 6
        mujoco.set_mjcb_time(lambda: 4.0)
        pandas.set_option("display.precision", 5)
        def make():
            import mujoco, pandas
            return flags.FLAGS.wind and late.GRAVITY.value and own.Env()
        with fastenv.VectorEnv([make], context="forkserver") as envs:
            print(*envs.call("sees"), *envs.call("level"))
        """
    assert run_script(tmp_path, source) == "(1.6, 2, 3, 4.0, 5, 6) ({'hard': True}, True)\n"


def test_a_change_that_cannot_be_sent_is_named(folder):
    source = """
        import threading, fastenv, settings, simulator
        settings.CLIENT = threading.Lock()
        try:
            fastenv.VectorEnv([simulator.Lander], context="spawn")
        except Exception as error:
            print(error)
        """
    assert "the script changed settings.CLIENT" in run_script(folder, source)


@pytest.mark.parametrize("method", [None, "forkserver"])
def test_old_gyms_registry(tmp_path, method):
    source = f"""
        import contextlib, io, warnings, numpy as np, fastenv
        warnings.simplefilter("ignore")
        with contextlib.redirect_stderr(io.StringIO()):
            import gym
        gym.register("Short-v0", "gym.envs.classic_control:CartPoleEnv", max_episode_steps=3)
        with fastenv.VectorEnv([lambda: gym.make("Short-v0")], context={method!r}) as envs:
            print(envs.get_attr("_max_episode_steps"))
        """
    path = os.pathsep.join([str(Path(sys.prefix, "old/gym-0.26.2")), *sys.path])
    assert run_script(tmp_path, source, env={"PYTHONPATH": path}, quiet=False) == "(3,)\n"


def test_handles_and_large_tables_are_inherited_on_both_classes(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = """
        import ctypes, multiprocessing, signal, cv2, numpy as np, psutil, threadpoolctl, torch
        import fastenv.sb3
        from looking import Looker, looks
        torch.set_num_threads(2)
        def work():
            cv2.GaussianBlur(np.ones((900, 900)), (9, 9), 0)
            return (torch.ones(600, 600) @ torch.ones(600, 600)).exp().numel()
        work()
        table, counts = np.ones(10_000_000), torch.zeros(4).share_memory_()
        queue, libc, alarms = multiprocessing.Queue(), ctypes.CDLL(None), []
        queue.put(0), queue.get()
        signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
        class User(Looker):
            def __init__(self, rank, prices): self.rank, self.prices = rank, prices
            def look(self):
                counts[self.rank] += work() > 0
                queue.put(libc.abs(-self.rank))
                signal.raise_signal(signal.SIGALRM)
                threads = {each["num_threads"] for each in threadpoolctl.threadpool_info()}
                is_shared = self.prices.sum() and psutil.Process().memory_full_info().uss < 7e7
                return (alarms, threads, torch.get_num_threads(), is_shared) == ([1], {1}, 1, True)
        for cls in (fastenv.VectorEnv, fastenv.sb3.VecEnv):
            print(looks([lambda rank=rank: User(rank, table) for rank in range(4)], cls=cls))
        print(counts.tolist(), sorted(queue.get() for _ in range(8))[::2], torch.get_num_threads())
        print(work())
        """
    ones = "[1.0, 1.0, 1.0, 1.0]\n"
    assert (
        run_script(tmp_path, source) == f"{ones * 2}[2.0, 2.0, 2.0, 2.0] [0, 1, 2, 3] 2\n360000\n"
    )


def test_an_env_can_use_grpc_beside_a_script_that_does(folder):
    source = """
        import concurrent.futures, grpc, settings
        from looking import Looker, looks
        class Echo(grpc.GenericRpcHandler):
            def service(self, _):
                return grpc.unary_unary_rpc_method_handler(lambda text, _: text)
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), [Echo()])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        settings.GRAVITY = 1.5
        class Client(Looker):
            def look(self):
                with grpc.insecure_channel(address) as channel:
                    return float(channel.unary_unary("/a/b")(b"%f" % settings.GRAVITY, timeout=20))
        print(Client().look(), looks([Client] * 2))
        server.stop(0).wait()
        """
    assert run_script(folder, source) == "1.5 [1.5, 1.5]\n"


@pytest.mark.parametrize(
    ("threads", "files", "runtime"),
    [
        (["ZMQbg/IO/0", "jemalloc_bg_thd"], ["/dev/null"], None),
        (["cuda-EvtHandlr"], ["/dev/nvidiactl"], CUDA),
        ([], ["/dev/nvidia0", "/dev/dri/renderD128"], "OpenGL"),
        (["llvmpipe-0"], [], "OpenGL"),
        (["tf_XLAEigen"], ["/dev/nvidia0"], "JAX or TensorFlow"),
    ],
)
def test_runtimes_are_known_by_their_threads_and_devices(tmp_path, threads, files, runtime):
    (tmp_path / "comm").write_text("grpc_trainer.py\n")
    for number, name in enumerate(["grpc_trainer.py", *threads]):
        (tmp_path / f"task/{number}").mkdir(parents=True)
        (tmp_path / f"task/{number}/comm").write_text(f"{name}\n")
    (tmp_path / "fd").mkdir()
    for number, name in enumerate(files):
        (tmp_path / f"fd/{number}").symlink_to(name)
    assert live_runtime(tmp_path) == runtime


def test_beside_cuda_only_envs_that_may_use_it_start_afresh(tmp_path):
    source = """
        import sys, fastenv
        from fastenv._backends.process import start_method
        from looking import Looker, looks
        start_method.live_runtime = lambda: start_method.CUDA
        class Plain(Looker):
            pass
        class Unknown(Looker):
            def library(self):
                import ctypes
                return ctypes.CDLL(None)
        def is_fork(factory):
            with fastenv.VectorEnv([factory]) as envs:
                return open(f"/proc/{envs.worker_pids[0]}/cmdline").read().endswith("script.py\\0")
        print(is_fork(Plain), is_fork(Unknown))
        """
    assert run_script(tmp_path, source) == "True False\n"


class Numbered(Looker):
    def look(self):
        return multiprocessing.current_process()._identity[-1]


def test_workers_are_numbered_as_multiprocessings_children_are():
    assert looks([Numbered] * 3, context="fork") == [1, 2, 3]


def test_a_batch_starts_though_sigchld_is_ignored(tmp_path):
    source = """
        import signal
        from looking import Looker, looks
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(looks([Looker]), looks([Looker], context="forkserver"))
        """
    assert run_script(tmp_path, source) == "[0.0] [0.0]\n"


def test_a_learners_idle_threads_end_for_a_step_and_its_results_stay_the_same(tmp_path):
    source = """
        import os, time, psutil, torch, fastenv
        from looking import Looker
        class Counter(Looker):
            def look(self):
                time.sleep(0.05)
                return psutil.Process(learner).num_threads()
        learner, weights = os.getpid(), torch.randn(700, 700)
        torch.set_num_threads(3)
        def think():
            return (weights @ weights).tanh().sum().item(), torch.get_num_threads()
        expected = think()
        with fastenv.VectorEnv([Counter]) as envs:
            envs.reset()
            ended = []
            for _ in range(5):
                assert think() == expected
                ended.append(psutil.Process().num_threads() - envs.step([0])[0].item())
        print(max(ended) >= 2, expected[1])
        """
    assert run_script(tmp_path, source) == "True 3\n"
