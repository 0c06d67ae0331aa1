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

from fastenv._isolation import inspect_env, inspect_factory, program

HEAD = """
import collections, copy, dataclasses, enum, functools, heapq, itertools, logging, math, os, random
import operator, pickle, socket, subprocess, sys, threading, time, types, typing
import gymnasium as gym, numpy as np, pandas as pd
TABLE = {"speed": 2, "log": [], "rows": [[0, 1], [2, 3]]}
GRID, PRICES = np.zeros((3, 3)), np.arange(9.0)
FRAME = pd.DataFrame({"close": PRICES})
LOG = []
class Thing:
    def __init__(self): self.items = []
THING = Thing()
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
    ("pass", "", "pass", "(lambda: time.sleep(0) or (lambda: Env()))()"),
    # Numbers that come from tables
    ("price = FRAME.loc[self.t, 'close']; price *= 2",),
    ("price = FRAME['close'].iloc[0] + FRAME.close.to_numpy()[0]; price *= 2",),
    ("self.frame['x'] = 1", "", "self.frame = FRAME.copy(deep=True)"),
    ("x, y = ROWS[action]; x += 1", "ROWS = [[at, 0] for at in range(400)]"),
    ("self.grid[0][0] = 1", "ALL = [GRID + at for at in range(40)]", "self.grid = ALL[-1].copy()"),
    ("self.buffer[0] = PRICES; self.buffer[0] += 1", "", "self.buffer = np.zeros((2, 9))"),
    (
        "return GRID[TOP].sum() + CURVE(1)",
        "from scipy.interpolate import interp1d\nTOP, CURVE = slice(2), interp1d(PRICES, PRICES)",
    ),
    ("total = sum(PRICES); total += 1; both = pd.concat([FRAME, FRAME]); both['x'] = 1",),
    # Settings that stand beside lists
    ("self.stock['log'] += 1", "", "self.stock = dict.fromkeys(TABLE, 0)"),
    ("self.log.info('x')", "", "self.log = logging.getLogger('x')"),
    ("self.speed += 1", "", "self.speed = TABLE.get('speed', 1)"),
    ("self.speed += 1", "", "self.speed = {**TABLE, **(given or {})}['speed']"),
    ("self.speed += 1", "", "vars(self).update(TABLE)"),
    ("self.speed += 1", "", "for name, value in TABLE.items(): setattr(self, name, value)"),
    ("info = {'prices': PRICES[:2], 'n': 0}; info['n'] += 1",),
    (
        "self.at.x += 1",
        "@dataclasses.dataclass\nclass At:\n    x: int = 0\nSTART = At()",
        "self.at = dataclasses.replace(START)",
    ),
    ("return type(self).__name__",),
    (
        "self.t += 1",
        "class Base(Base):\n    def __getattr__(self, name): return getattr(self.env, name)",
    ),
    # Rendering that is switched off
    ("if self.render_mode not in ('human', 'ansi'): return\ntime.sleep(1)",),
    ("pass", "def render(self): time.sleep(1)\nBase.render = render"),
    ("pass", "def close(self): import matplotlib.pyplot as plt; plt.close()\nBase.close = close"),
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
    ("self.my_log.pop()", "", "for k, v in TABLE.items(): setattr(self, 'my_' + k, v)"),
    ("self.items.pop()", "", "for k, v in vars(THING).items(): setattr(self, k, v)"),
    # Special methods and descriptors
    ("len(THING)", "Thing.__len__ = lambda self: self.items.pop()"),
    ("Thing() + LOG", "Thing.__add__ = lambda self, other: other.pop()"),
    ("self.it(LOG)", "Thing.__call__ = lambda self, log: log.pop()", "self.it = Thing()"),
    ("it = Thing(); it[0] = LOG", "Thing.__setitem__ = lambda self, key, log: log.pop()"),
    ("SEEN[1]", "class Seen(dict):\n    def __missing__(self, key): self[key] = 1\nSEEN = Seen()"),
    ("self.x = 1", "Thing.__set__ = lambda self, env, x: self.items.append(x)\nBase.x = THING"),
    ("self.x.pop()", "Thing.__get__ = lambda *_: LOG\nBase.x = THING"),
    ("self.t = 1", "", "self.__dict__ = TABLE"),
    ("Thing().t = 1", "Thing.__new__ = lambda cls: THING"),
    ("lazy.x.pop()", "lazy = types.ModuleType('lazy')\nlazy.__getattr__ = lambda name: LOG"),
    (
        "add(1)",
        "add = functools.singledispatch(lambda x: x)\nadd.register(int, lambda x: LOG.pop())",
    ),
    ("self.wait(1)", "Base.wait = staticmethod(time.sleep)"),
    ("Thing.__subclasses__()[0]()", "class Other(Thing):\n    def __init__(self): LOG.pop()"),
    # Shared objects inside the env's own
    ("dict(TABLE.items())['log'].pop()",),
    ("mine = {**TABLE}; mine['log'].pop()",),
    ("mine = []; fill(mine); mine[0].pop()", "def fill(into): into.append(LOG)"),
    ("mine = []; self.mine = mine; mine.append(LOG); self.mine[0].pop()",),
    ("self.a.append(LOG); self.b[0].pop()", "", "self.a = self.b = []"),
    ("Stack([LOG]).drop()", "class Stack(list):\n    def drop(self): self[0].pop()"),
    ("heap = []; heapq.heappush(heap, (1, LOG)); heap[0][1].pop()",),
    ("self.cells[0, 0].pop()", "", "self.cells = {}; self.cells[0, 0] = LOG"),
    ("cells = np.empty((2, 2), object); cells[0, 0] = THING; cells[0, 0].t = 1",),
    ("np.full(2, THING)[0].t = 1",),
    ("log, _ = Pair(LOG, 1); log.pop()", "Pair = collections.namedtuple('Pair', 'a b')"),
    ("Box().log.pop()", "class Box(typing.NamedTuple):\n    log: list = []"),
    ("Box(log=LOG)['log'].pop()", "class Box(typing.TypedDict):\n    log: list"),
    ("Move(action).value[0] = 1", "class Move(enum.Enum):\n    UP = [0, 1]"),
    ("self.space.sample()", "", "self.space = gym.spaces.Tuple([Base.action_space])"),
    ("operator.itemgetter('log')(TABLE).pop()",),
    ("match THING:\n    case Thing(items=items): items.pop()",),
    ("[LOG for LOG in 'a']; LOG.pop()",),
    ("ALL[action]['do']()", "ALL = [{'do': len} for _ in range(40)] + [{'do': LOG.pop}]"),
    # Views and outputs
    ("GRID[0, np.newaxis][0] = 1",),
    ("top = np.s_[:2]; PRICES[top][0] = 1",),
    ("np.float64(GRID)[0] = 1",),
    ("GRID.clip(0, 1, GRID)",),
    ("self.np_random.shuffle(x=PRICES)",),
    ("FRAME.pipe(lambda frame: frame.pop('close'))",),
    # What wrappers do to an env's results
    ("return 0, 0, False, False, TABLE",),
    (
        "return GRID, 0, False, False, {}",
        "class Shift(gym.ObservationWrapper):\n    def observation(self, seen): seen += 1",
        "pass",
        "lambda: Shift(Env())",
    ),
    # Libraries
    (
        "pass",
        "gym.register('In-v0', lambda given: given.pop())\nSPEC = gym.spec('In-v0')",
        "pass",
        "lambda: SPEC.make(given=LOG)",
    ),
    ("pass", "from pettingzoo import AECEnv\nclass Base(AECEnv):\n    rewards = {}"),
    ("from gymnasium.envs.toy_text.frozen_lake import MAPS; MAPS['4x4'].pop()",),
    ("logging.getLogger('x').setLevel(1)",),
    ("import pygame; pygame.display.set_mode((1, 1))",),
    ("self.clock.tick(30)",),
    ("pickle.loads(self.saved)",),
    ("gym.wrappers.RecordEpisodeStatistics(self).return_queue = TABLE['log']",),
    ("self.mix(PRICES)", "", "self.mix = self.np_random.shuffle"),
    (
        "operator.attrgetter('log')(BOX).append(1)",
        "import operator; BOX = types.SimpleNamespace(log=[])",
    ),
    ("self.writer.send(TABLE)",),
    ("FRAME.index.name = 'day'",),
    ("import stable_baselines3; stable_baselines3.PPO.load('opponent')",),
]


@pytest.mark.parametrize("case", DO_NOT, ids=lambda case: case[0][:50])
def test_code_that_changes_what_is_shared_or_may_wait(load, case):
    try:
        (reason,) = inspect_factory([load(*case)], may_import=True).reasons
    finally:
        gym.registry.pop("In-v0", None)
    assert "could not be checked" not in reason


@pytest.mark.parametrize(
    "step",
    [
        *("np.random.rand()", "random.random()", "FRAME.sample()", "np.random.seed(0)"),
        *("getattr(np.random, self.law)()", "from scipy.stats import norm; norm.rvs()"),
    ],
)
def test_global_generators_are_no_doubt_but_are_noted(load, step):
    findings = findings_of(load(step))
    assert (findings.reasons, findings.draws) == ([], True)


@pytest.mark.parametrize(("method", "reasons"), [("render", 0), ("train", 1)])
def test_a_module_that_exits_as_it_is_imported(load, tmp_path, method, reasons):
    (tmp_path / "viewer.py").write_text("raise SystemExit('no display')")
    make = load("pass", f"def {method}(self): import viewer\nBase.{method} = {method}")
    assert len(findings_of(make).reasons) == reasons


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


def test_an_inspection_that_would_take_long_ends_in_a_doubt(load, monkeypatch):
    monkeypatch.setattr(program, "_MAX_WORK", 5)
    findings = inspect_env(load("return GRID, PRICES, TABLE")(), exhaustive=True)
    assert "too much code" in findings.reasons[0]
    assert not findings.is_complete
