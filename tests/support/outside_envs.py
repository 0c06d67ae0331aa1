"""Envs whose state is partly outside the instance, or in arrays that share memory."""

import array
import collections
import dataclasses
import functools
import itertools
import random
import threading
import types
from typing import ClassVar, NamedTuple

import gymnasium as gym
import numpy as np


class Scorer(gym.Env):
    """Its reward is what `score` returns."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, float(self.score()), self.t == 7, False, {}

    def begin(self):
        pass


def rewards(envs, steps=12):
    return [envs.step([0] * envs.num_envs)[1].tolist() for _ in range(steps)]


# Constants


class Tile:
    def __init__(self, name):
        self.name = name


@dataclasses.dataclass(frozen=True)
class Kind:
    size: int


class Place(NamedTuple):
    row: int


FLOOR, GOAL, TILES = Tile("floor"), Tile("goal"), {"lava": [Tile("lava")]}
IDLE, ORIGIN, SMALL, HOME, NO_ITEMS = "is idle", (0, 0.5), Kind(1), Place(0), []
SETTINGS = types.SimpleNamespace(wall=Tile("wall"))
UP = np.array([0, 1])


def with_constants():
    hidden = Tile("hidden")

    class Constants(Scorer):
        DOOR = Tile("door")

        def named(self, default=Tile("default")):  # noqa: B008
            return [
                *(FLOOR, GOAL, TILES["lava"][0], IDLE, ORIGIN, SMALL, HOME, NO_ITEMS, UP),
                *(SETTINGS.wall, self.DOOR, hidden, default),
            ]

        def begin(self):
            self.held = self.named()

        def score(self):
            pairs = zip(self.held, self.named(), strict=True)
            return sum(2**index for index, (own, named) in enumerate(pairs) if own is named)

    return Constants()


# State that the env changes outside itself

VISITS, LEVELS, COUNTS = {}, [], collections.defaultdict(int)
BOARD, STEPS, TICKETS = np.zeros((2, 2)), 0, iter([1, 5, 2, 8, 3] * 100)
DICE, WORLD = np.random.default_rng(0), types.SimpleNamespace(day=0)
CURRENT, ROOMS, BODIES = None, [Tile("a"), Tile("bb"), Tile("ccc")], {}
LOCK, LOG, MOVES = threading.Lock(), [], (move for move in itertools.count())


class Table(Scorer):
    def score(self):
        with LOCK:
            VISITS[self.t] = VISITS.get(self.t, 0) + 1
        return sum(VISITS.values())


def level(number):
    while len(LEVELS) <= number:
        LEVELS.append([int(DICE.integers(99))])
    return LEVELS[number]


class Helper(Scorer):
    def score(self):
        COUNTS["steps"] += 1
        return level(COUNTS["steps"])[0] + DICE.random()


class Variables(Scorer):
    total: ClassVar = 0

    def score(self):
        global STEPS, CURRENT
        STEPS += 1
        type(self).total += self.t
        WORLD.day += 2
        previous, CURRENT = CURRENT or ROOMS[0], ROOMS[STEPS % 3]
        return STEPS + self.total + WORLD.day + next(TICKETS) + len(previous.name + CURRENT.name)


class Aliased(Scorer):
    def __init__(self):
        self.row, self.visits = BOARD[1], VISITS

    def score(self):
        self.row += self.t
        self.visits[self.t] = self.row[0]
        return BOARD.sum() + sum(VISITS.values())


class Registered(Scorer):
    def begin(self):
        self.body = BODIES.setdefault(self.np_random_seed, [0])

    def score(self):
        self.body[0] += 1
        for body in BODIES.values():
            body[0] += 2
        return BODIES[self.np_random_seed][0]


def with_closure():
    count = 0

    class Closure(Scorer):
        def score(self, seen=[]):  # noqa: B006
            nonlocal count
            count += 1
            seen.append(count)
            return count + sum(seen)

    return Closure()


class SharedSpace(Scorer):
    goals = gym.spaces.Discrete(10**6)

    def score(self):
        return self.goals.sample()


class Keyed(Scorer):
    def score(self):
        globals()["KEYED"] = globals().get("KEYED", 0) + 1
        return globals()["KEYED"]


class SharedDice(Scorer):
    def __init__(self):
        self.dice = DICE

    def score(self):
        return self.dice.random()


class Drawing(Scorer):
    def score(self):
        return random.random() + np.random.normal()


class Logging(Scorer):
    def score(self):
        LOG.append(self.t)
        return self.t

    def unused(self):
        return np.random.rand()


class Generating(Scorer):
    def score(self):
        return next(MOVES)


@functools.cache
def random_level(number):
    return np.random.rand()


class Caching(Scorer):
    def score(self):
        return random_level(self.t)


LEVEL = 1


class GlobalCurriculum(Scorer):
    def harder(self):
        global LEVEL
        LEVEL += 1

    def score(self):
        return LEVEL


class ClassCurriculum(Scorer):
    level = 1

    @classmethod
    def harder(cls):
        cls.level += 1

    def score(self):
        return self.level


class DictViews(Scorer):
    def __init__(self):
        self.tables = {}, collections.OrderedDict()
        self.views = [view for t in self.tables for view in (t.keys(), t.values(), t.items())]

    def score(self):
        for table in self.tables:
            table[len(table)] = self.t
        return sum(map(len, self.views))


class KeyedByAddress(Scorer):
    def __init__(self):
        self.tile = Tile("own")
        self.visited = {id(self.tile)}

    def score(self):
        return id(self.tile) in self.visited


CHANGING = [
    Table,
    Helper,
    Variables,
    Aliased,
    Registered,
    with_closure,
    SharedSpace,
    Keyed,
    Drawing,
]


# Generated graphs


def _torch():
    import torch

    return torch


BASES = {
    "array": lambda: np.arange(8.0),
    "bytes": lambda: np.frombuffer(bytearray(64)),
    "fortran": lambda: np.zeros((2, 4), order="F").ravel("K"),
}
VIEWS = {
    "slice": lambda a: a[1:],
    "reversed": lambda a: a[::-1],
    "stride": lambda a: a[::2],
    "window": lambda a: np.lib.stride_tricks.sliding_window_view(a, 1),
    "broadcast": lambda a: np.broadcast_to(a, (2, *a.shape)),
    "masked": lambda a: np.ma.array(a, mask=a > 5, copy=False),
    "record": lambda a: a.view([("x", "f8")])[0],
    "buffer": lambda a: np.frombuffer(memoryview(a)),
    "tensor": lambda a: _torch().from_numpy(a),
}
CONSTANTS = [FLOOR, GOAL, SMALL, IDLE, TILES["lava"]]
SHELF = {}


class Box:
    __slots__ = ("__dict__", "first")


class Graph(Scorer):
    """Builds objects from a recipe of (kind, earlier object, earlier object), and uses them all."""

    KINDS = (
        *BASES,
        *VIEWS,
        *("list", "dict", "tuple", "box", "closure", "partial", "cycle", "set", "generator"),
        *("constant", "shelved", "objects", "part of objects", "array.array", "python generator"),
    )

    def __init__(self, recipe):
        self.recipe = recipe

    def begin(self):
        if not hasattr(self, "nodes"):
            SHELF.clear()
            self.nodes = [np.zeros(8)]
            for kind, *picks in self.recipe:
                self.nodes.append(self.build(kind, *picks))

    def build(self, kind, number, other):
        first, second = (self.nodes[each % len(self.nodes)] for each in (number, other))
        if kind in BASES:
            return BASES[kind]()
        if kind in VIEWS:
            arrays = [each for each in self.nodes if is_plain_array(each)]
            return VIEWS[kind](arrays[number % len(arrays)])
        if kind == "box":
            box = Box()
            box.first, box.second = first, second
            return box
        if kind == "cycle":
            cycle = [first]
            cycle.append(cycle)
            return cycle
        if kind == "shelved":
            return SHELF.setdefault(other % 2, [first])
        if kind == "objects":
            objects = np.empty(3, object)
            objects[0], objects[1], objects[2] = first, second, 0
            return objects
        if kind == "part of objects":
            grids = [each for each in self.nodes if getattr(each, "dtype", None) == "O"]
            return grids[number % len(grids)][::-1] if grids else None
        if kind == "array.array":
            numbers = array.array("d", range(8))
            return numbers, np.frombuffer(numbers)
        return {
            "list": lambda: [first, second],
            "dict": lambda: {"first": first, "second": second},
            "tuple": lambda: (first, second),
            "closure": lambda: lambda: first,
            "partial": lambda: functools.partial(list, [first]),
            "set": lambda: set(range(0, 97 * (number + 9), 97)) - {97},
            "generator": lambda: np.random.default_rng(number),
            "constant": lambda: CONSTANTS[number % len(CONSTANTS)],
            "python generator": lambda: (each for each in ()) if number == other else None,
        }[kind]()

    def score(self):
        seen = {}
        return self.visit([self.nodes, SHELF], seen) % 1e9 + len(seen)

    def visit(self, node, seen):
        """Changes each object once, and returns a sum of what it finds."""
        for number, constant in enumerate(CONSTANTS):
            if node is constant:
                return number + 0.5
        if id(node) in seen or node is None or isinstance(node, (int, types.GeneratorType)):
            return node if isinstance(node, int) else 0
        seen[id(node)] = node
        if isinstance(node, set):
            node.add(self.t * 1009 + len(node))
            return node.pop() + 3 * next(iter(node))
        if isinstance(node, np.random.Generator):
            return node.random()
        if isinstance(node, np.void):
            return node["x"]
        if isinstance(node, array.array):
            node[3] += 1
            return sum(node)
        if hasattr(node, "shape") and node.dtype != "O":
            if not isinstance(node, np.ndarray) or node.flags.writeable:
                node[-1:] += self.t
            return float((node.filled(1) if np.ma.isMaskedArray(node) else node).sum())
        if isinstance(node, np.ndarray):
            for index, item in enumerate(node):
                if isinstance(item, int):
                    node[index] = item + 1
        elif isinstance(node, list) and len(node) < 40:
            node.append(self.t)
        elif isinstance(node, Box):
            node = node.first, node.second
        elif isinstance(node, dict):
            node = node.values()
        elif callable(node):
            node = [node()]
        return sum((index + 1) * self.visit(part, seen) for index, part in enumerate(list(node)))


def is_plain_array(value):
    is_array = type(value) is np.ndarray and value.dtype == float and value.ndim == 1
    return is_array and value.size > 1 and value.flags.writeable and value.flags.c_contiguous


def play_alone(env, steps=9):
    trace = []
    for _ in range(steps):
        _, reward, has_ended, *_ = env.step(0)
        trace.append(reward)
        if has_ended:
            env.reset()
    return trace
