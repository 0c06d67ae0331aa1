"""Which envs may share a process. Each case is the body of a module that defines `make`."""

import importlib
import itertools
import re
import sys
import textwrap
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

from fastenv._isolation import inspect_env, inspect_factory

HEAD = """
import collections, copy, dataclasses, enum, functools, heapq, itertools, logging, math, os, random
import socket, subprocess, sys, threading, time, types, typing
import gymnasium as gym, numpy as np, pandas as pd
TABLE = {"speed": 2, "log": [], "rows": [[0, 1], [2, 3]]}
GRID, PRICES = np.zeros((3, 3)), np.arange(9.0)
FRAME = pd.DataFrame({"close": PRICES})
class Base(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
"""
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(step, top="", init="pass", make="Env"):
        body = [textwrap.indent(textwrap.dedent(each), " " * 8) for each in (init, step)]
        names.append(f"inspected_{next(_numbers)}")
        (tmp_path / f"{names[-1]}.py").write_text(
            f"{HEAD}{textwrap.dedent(top)}\nclass Env(Base):\n"
            f"    def __init__(self, given=None):\n{body[0]}\n"
            f"    def step(self, action):\n{body[1]}\nmake = {make}\n"
        )
        importlib.invalidate_caches()
        return importlib.import_module(names[-1]).make

    yield load
    for name in names:
        del sys.modules[name]


def findings_of(make):
    before = inspect_factory([make], may_import=True)
    return before if before.reasons else inspect_env(make(), [make])


KEEP_TO_THEMSELVES = [
    ("self.x = TABLE['speed']; self.x += 1",),
    ("self.x += PRICES[self.t] + GRID[0, 1]", "", "self.x = PRICES[0]"),
    ("self.grid[0, 0] = 1", "", "self.grid = GRID.copy()"),
    ("self.grid[0] += 1", "", "self.grid = np.array(GRID)"),
    ("self.rows[0][0] = 1", "", "self.rows = copy.deepcopy(TABLE['rows'])"),
    ("self.rows[0][0] = 1", "", "self.rows = [list(row) for row in TABLE['rows']]"),
    ("grid = GRID\ngrid = grid + 1\ngrid[0] = 2",),
    (
        "return self.prices[self.t : self.t + 5].mean()",
        "",
        "self.prices = given",
        "lambda: Env(PRICES)",
    ),
    ("self.cash += self.frame.iloc[self.t]['close'] * 2", "", "self.frame = FRAME; self.cash = 0"),
    ("return FRAME.loc[3, 'close'], FRAME['close'].values[:2].astype('f')",),
    ("self.at += self.np_random.uniform(PRICES, PRICES)", "", "self.at = np.clip(PRICES, 0, 1)"),
    (
        "return CONFIG.speed * CONFIG.twice()",
        """
        @dataclasses.dataclass
        class Config:
            speed: int = 1
            def twice(self): return 2 * self.speed
        CONFIG = Config()""",
    ),
    (
        "self.body.move(Move.UP.value); return Move(action) is Move.UP, Point(1, 2).x",
        """
        class Move(enum.Enum):
            UP = 1
        class Point(typing.NamedTuple):
            x: int
            y: int
        class Body:
            def __init__(self): self.trail = collections.deque()
            def move(self, by): self.trail.append(by)""",
        "self.body = Body()",
    ),
    (
        "LOG.info('x'); print(time.time(), os.environ.get('A'), math.pi)",
        "LOG = logging.getLogger('x')",
    ),
    ("return self.action_space.contains(action), self.action_space.n",),
    ("for name, row in TABLE.items(): self.seen.append(name)", "", "self.seen = []"),
    ("if self.render_mode == 'human': time.sleep(1)",),
    ("pass", "def plot(self): import matplotlib.pyplot as plt; plt.plot()\nBase.render = plot"),
    (
        "pass",
        "",
        "pass",
        "lambda: gym.wrappers.TransformReward(Env(), lambda r: r * TABLE['speed'])",
    ),
]


@pytest.mark.parametrize("case", KEEP_TO_THEMSELVES, ids=lambda case: case[0][:50])
def test_code_that_only_reads_what_is_shared(load, case):
    findings = findings_of(load(*case))
    assert findings.reasons == []
    assert not findings.draws


DO_NOT = [
    ("TABLE['speed'] += 1",),
    ("TABLE['log'].append(1)",),
    ("add = TABLE['log'].append",),
    ("dict.update(TABLE, speed=3)",),
    ("del TABLE['speed']",),
    ("global SPEED\nSPEED = 1",),
    ("Env.count = 1",),
    ("type(self).count = 1",),
    ("self.__class__.count = 1",),
    ("setattr(Base, 'count', 1)",),
    ("vars(sys.modules[__name__])['SPEED'] = 1",),
    ("globals()['SPEED'] = 1",),
    ("self.log.append(1)", "Base.log = []"),
    ("self.table['speed'] = 1", "", "self.table = TABLE"),
    ("self.table['speed'] = 1", "", "self.table = given", "lambda: Env(TABLE)"),
    ("self.table['speed'] = 1", "", "self.table = given", "functools.partial(Env, given=TABLE)"),
    (
        "self.table['x'] = 1",
        "gym.register('In-v0', lambda given: Env(given))",
        "self.table = given",
        "lambda: gym.make('In-v0', given=TABLE)",
    ),
    ("self.log.append(1)", "", "vars(self).update(TABLE)"),
    ("self.log.append(1)", "", "for k, v in TABLE.items(): setattr(self, k, v)"),
    ("self.rows[0][0] = 1", "", "self.rows = TABLE['rows'].copy()"),
    ("self.rows[0][0] = 1", "", "self.rows = list(TABLE['rows'])[:]"),
    ("self.all[0]['x'] = 1", "", "self.all = []; alias = self.all; alias.append(TABLE)"),
    ("self.box.it['x'] = 1", "", "self.box = types.SimpleNamespace(it=TABLE)"),
    ("Box(TABLE).it['x'] = 1", "@dataclasses.dataclass\nclass Box:\n    it: dict"),
    ("self.grid += 1", "", "self.grid = GRID"),
    ("self.row[0] = 1", "", "self.row = np.asarray(GRID).reshape(-1)[2:]"),
    ("row = GRID[0]\nrow += 1",),
    ("np.add(PRICES, 1, out=PRICES)",),
    ("np.add(PRICES, 1, PRICES)",),
    ("np.add.at(PRICES, 0, 1)",),
    ("self.np_random.shuffle(PRICES)",),
    ("random.shuffle(TABLE['rows'])",),
    ("heapq.heappush(TABLE['log'], 1)",),
    ("FRAME.loc[0, 'close'] = 1",),
    ("FRAME.fillna(0, inplace=True)",),
    ("for row in TABLE['rows']: row.reverse()",),
    ("for at, row in enumerate(TABLE['rows']): row[0] = at",),
    ("list(map(lambda row: row.clear(), TABLE['rows']))",),
    ("get()['x'] = 1", "def get(): return TABLE"),
    ("bump(table=TABLE)", "def bump(**given): given['table']['x'] = 1"),
    ("self.bump(TABLE)", "Base.bump = lambda self, table: table.clear()"),
    ("self.world['x'] = 1", "Base.world = property(lambda self: TABLE)"),
    ("count()", "def count(seen=[]): seen.append(1)"),
    ("count()", "def count(): count.calls = 1"),
    (
        "count()",
        "def outer(n=0):\n def count():\n  nonlocal n; n += 1\n return count\ncount = outer()",
    ),
    ("cached()", "@functools.cache\ndef cached(): return []"),
    ("next(IDS)", "IDS = itertools.count()"),
    ("SEEN[action]", "SEEN = collections.defaultdict(int)"),
    ("RNG.random()", "RNG = np.random.default_rng()"),
    ("self.action_space.sample()",),
    ("WORLD.tick()", "class World:\n    def tick(self): self.t = 1\nWORLD = World()"),
    ("World.get()", "class World:\n    @classmethod\n    def get(cls): cls.one = cls()"),
    ("pass", "ONE = Base()", "pass", "lambda: ONE"),
    ("os.environ['A'] = '1'",),
    ("os.chdir('.')",),
    ("os.getpid()",),
    ("np.seterr(all='raise')",),
    ("time.sleep(1)",),
    ("sleep(1)", "from time import sleep"),
    ("threading.Event().wait(1)",),
    ("socket.socket()",),
    ("subprocess.run('true')",),
    ("import pybullet\npybullet.stepSimulation()",),
    ("import matplotlib.pyplot as plt\nplt.plot()",),
    ("hidden()", "exec('def hidden(): pass')"),
    ("pass", "", "pass", "lambda: gym.wrappers.TransformReward(Env(), lambda r: TABLE.clear())"),
]


@pytest.mark.parametrize("case", DO_NOT, ids=lambda case: case[0][:50])
def test_code_that_changes_what_is_shared_or_may_wait(load, case):
    try:
        (reason,) = inspect_factory([load(*case)], may_import=True).reasons
    finally:
        gym.registry.pop("In-v0", None)
    assert "could not be checked" not in reason


@pytest.mark.parametrize(
    "step", ["np.random.rand()", "random.random()", "FRAME.sample()", "np.random.seed(0)"]
)
def test_global_generators_are_no_doubt_but_are_noted(load, step):
    findings = findings_of(load(step))
    assert (findings.reasons, findings.draws) == ([], True)


def test_a_reason_says_where_and_what(load):
    (reason,) = findings_of(load("TABLE['speed'] += 1")).reasons
    assert re.match(r"Env.step \(inspected_\d+.py:\d+\) changes TABLE", reason)


def test_an_exhaustive_inspection_lists_all_that_is_changed(load):
    make = load(
        "TABLE['log'].append(1); time.sleep(0); GRID[0] = RNG.random(); Base.count = 1",
        "RNG = np.random.default_rng()",
    )
    module = sys.modules[make.__module__]
    findings = inspect_env(make(), exhaustive=True)
    assert list(map(id, findings.written)) == [
        *map(id, (module.TABLE["log"], module.RNG, module.GRID))
    ]
    assert findings.assigned == [(module.Base, "count")]


def _sb3_atari():
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    return AtariWrapper(Monitor(gym.make("ale_py:ALE/Pong-v5", frameskip=1)))


def _spread():
    from mpe2.simple_spread import simple_spread

    return simple_spread.parallel_env()


def _cleanrl(env_id="Pendulum-v1"):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
    env = gym.wrappers.NormalizeObservation(gym.wrappers.ClipAction(env))
    return gym.wrappers.TransformReward(env, lambda reward: min(reward, 10))


IDS = ["CartPole-v1", "FrozenLake-v1", "HalfCheetah-v5", "LunarLander-v3"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        *(partial(gym.make, each) for each in (*IDS, "minigrid:MiniGrid-DoorKey-5x5-v0")),
        *(_sb3_atari, _spread, _cleanrl),
    ],
)
def test_known_families(make):
    assert findings_of(make).reasons == []


def test_a_patch_of_a_known_family_is_read(monkeypatch):
    from gymnasium.envs.classic_control import acrobot

    calls, make = [], partial(gym.make, "Acrobot-v1")
    for owner, name in ((acrobot.AcrobotEnv, "step"), (acrobot, "rk4")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: calls.append(1))
            assert "changes calls" in inspect_factory([make], may_import=True).reasons[0]


def test_the_families_that_are_taken_not_to_draw_do_not():
    import ale_py
    import stable_baselines3.common as sb3

    files = [*Path(gym.__file__).parent.rglob("*.py"), *Path(ale_py.__file__).parent.glob("*.py")]
    files += [Path(sb3.__file__).with_name(name) for name in ("atari_wrappers.py", "monitor.py")]
    draw = re.compile(r"^[^#>`\n]*(\bnp\.random\.(?!default_rng)[a-z]\w*\(|^import random)", re.M)
    assert [file.name for file in files if draw.search(file.read_text())] == []
