"""What an env reads or shares outside itself, in a process where that is different."""

import argparse
import enum
import functools
import importlib
import itertools
import os
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from stable_baselines3 import PPO

import fastenv
from fastenv import SnapshotError
from fastenv._snapshot.file import contents_of
from outside_envs import Scorer, Tile, rewards
from rigs import run_script

SUPPORT = str(Path(sys.modules[Scorer.__module__].__file__).parent)
HERE = sys.modules[__name__]


def batch(factory, count=1, workers=0):
    return fastenv.VectorEnv([factory] * count, context="fork", workers=workers)


def saved(factory, count=1, workers=0):
    """A snapshot, and the rewards that follow it."""
    with batch(factory, count, workers) as envs:
        envs.reset(seed=0)
        rewards(envs, 3)
        return envs.snapshot(), rewards(envs)


def resumed(snapshot, factory, count=1, workers=0):
    with batch(factory, count, workers) as envs:
        envs.restore(snapshot)
        return rewards(envs)


def scoring(score, **attributes):
    def begin(self):
        vars(self).update({name: make() for name, make in attributes.items()})

    return type("Scoring", (Scorer,), {"score": score, "begin": begin})


# Globals that are only read


@dataclass(frozen=True)
class Arguments:
    wind: int
    job: int


class Mode(enum.Enum):
    EASY = 1
    HARD = 2


GRAVITY, MAZE, LEVELS, FOLDER, HEADER = 9.8, np.arange(4.0), [[1], [2]], "/old", ""
ARGUMENTS, CONFIG = Arguments(wind=2, job=1), {"drag": 3, "run": 1}
MODE, PRICES, FRAME = Mode.EASY, np.arange(1e5), pandas.DataFrame({"price": [1.0, np.nan]})


class Reading(Scorer):
    size = 5

    def score(self):
        self.has_settings = bool(FOLDER and HEADER)
        small = GRAVITY + MAZE.sum() + LEVELS[-1][0] + ARGUMENTS.wind + CONFIG["drag"] + self.size
        return small + MODE.value + PRICES[self.t] + FRAME.iat[0, 0]


@pytest.mark.parametrize("workers", [0, 2])
def test_globals_that_are_only_read_take_their_saved_values(monkeypatch, workers):
    snapshot, expected = saved(Reading, 2, workers)
    others = {"GRAVITY": 1.6, "MAZE": np.ones(7), "LEVELS": [[8]], "FOLDER": "/new"}
    others |= {"ARGUMENTS": Arguments(wind=0, job=2), "CONFIG": {"drag": 0, "run": 2}}
    for name, value in others.items():
        monkeypatch.setattr(HERE, name, value)
    monkeypatch.setattr(Reading, "size", 6)
    assert resumed(snapshot, Reading, 2) == expected
    assert (FOLDER, ARGUMENTS.job, CONFIG["run"]) == ("/new", 2, 2)


@pytest.mark.parametrize("name", ["MODE", "PRICES", "FRAME"])
def test_one_that_is_not_saved_and_differs_is_refused(monkeypatch, name):
    snapshot, _ = saved(Reading)
    monkeypatch.setattr(HERE, name, Mode.HARD if name == "MODE" else globals()[name] + 1)
    pytest.raises(SnapshotError, resumed, snapshot, Reading).match(f"reads .*{name}, which differs")


OPPONENT = torch.nn.Linear(1, 1)


def test_a_global_network_with_other_weights_is_refused():
    factory = scoring(lambda self: OPPONENT(torch.ones(1)).item())
    snapshot, expected = saved(factory)
    assert resumed(snapshot, factory) == expected
    OPPONENT.bias.data += 1
    pytest.raises(SnapshotError, resumed, snapshot, factory).match("OPPONENT, which differs")


MODEL = None


def test_a_global_sb3_opponent_with_other_weights_is_refused(tmp_path, monkeypatch):
    def load(seed):
        PPO("MlpPolicy", "Pendulum-v1", seed=seed).save(tmp_path / "model")
        monkeypatch.setattr(HERE, "MODEL", PPO.load(tmp_path / "model"))

    factory = scoring(lambda self: MODEL.predict(np.ones(3), deterministic=True)[0].item())
    load(1)
    snapshot, expected = saved(factory)
    load(1)
    assert resumed(snapshot, factory) == expected
    load(2)
    pytest.raises(SnapshotError, resumed, snapshot, factory).match("MODEL, which differs")


def test_an_env_that_plays_the_learner_is_restored_before_that_is_loaded(monkeypatch):
    factory = scoring(lambda self: MODEL.predict(np.ones(3), deterministic=True)[0].item())
    learner = PPO("MlpPolicy", "Pendulum-v1")
    monkeypatch.setattr(HERE, "MODEL", learner)
    snapshot, expected = saved(factory)
    monkeypatch.setattr(HERE, "MODEL", None)
    with batch(factory) as envs:
        envs.restore(snapshot)
        monkeypatch.setattr(HERE, "MODEL", learner)
        assert rewards(envs) == expected


class Rules:
    @functools.cached_property
    def table(self):
        return np.random.default_rng().random(3)


RULES = Rules()


def test_a_global_that_is_computed_at_its_first_use():
    factory = scoring(lambda self: RULES.table.sum())
    snapshot, expected = saved(factory, workers=1)
    assert resumed(snapshot, factory, workers=1) == expected


def test_envs_that_read_different_values_cannot_come_to_share_a_process(monkeypatch):
    def with_gravity(gravity):
        monkeypatch.setattr(HERE, "GRAVITY", gravity)
        return Reading()

    factories = [functools.partial(with_gravity, gravity) for gravity in (1, 2)]
    with fastenv.VectorEnv(factories, workers=2, context="fork") as envs:
        envs.reset()
        snapshot = envs.snapshot()
    pytest.raises(SnapshotError, resumed, snapshot, Reading, 2).match("different values.*GRAVITY")


# Environment variables, and other packages


def test_environment_variables_are_restored_but_for_the_jobs_own(monkeypatch):
    def score(self):
        os.environ["STEPS"] = str(int(os.environ.get("STEPS", 0)) + 10**9)
        self.is_known = "SECRET" in os.environ and bool(HEADER)
        return int(os.environ["STEPS"]) + int(os.getenv("LEVEL")) + ("BONUS" in os.environ)

    factory = scoring(score)
    monkeypatch.setenv("LEVEL", "1")
    monkeypatch.setenv("SECRET", "an old password")
    monkeypatch.setattr(HERE, "HEADER", "Bearer an old password")
    snapshot, expected = saved(factory, workers=1)
    for name, value in {"LEVEL": "2", "BONUS": "1", "SECRET": "a new password"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(HERE, "HEADER", "Bearer a new password")
    monkeypatch.setenv("STEPS", "0")
    assert resumed(snapshot, factory) == expected
    assert (os.environ["SECRET"], HEADER) == ("a new password", "Bearer a new password")


def test_environment_variables_with_computed_names_are_refused():
    def score(self):
        os.environ[f"STEP_{self.t}"] = "1"
        return f"STEP_{self.t + 1}" in os.environ

    pytest.raises(SnapshotError, saved, scoring(score), workers=1).match("os.environ")


PACKAGE = """
import random
VERSION, TABLE, CALLS, DICE = "1", {}, 0, random.Random(0)

def visit(key):
    global CALLS
    CALLS += 1
    TABLE[key] = TABLE.get(key, 0) + len(VERSION)
    return CALLS + sum(TABLE.values()) + DICE.random()

class Ticket:
    issued = 0

    def __init__(self):
        Ticket.issued += 1
        self.number = Ticket.issued
"""


def test_the_tables_and_counters_of_another_package(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/tickets.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    tickets = importlib.import_module("tickets")
    factory = scoring(lambda self: tickets.visit(self.t) + tickets.Ticket().number)
    snapshot, expected = saved(factory, 2, workers=2)
    assert resumed(snapshot, factory, 2, workers=2) == expected
    pytest.raises(SnapshotError, resumed, snapshot, factory, 2).match("tickets.*same workers")


# What the factories give to several envs


class Sharing(Scorer):
    def __init__(self, settings, results, model=None):
        self.settings, self.results, self.model = settings, results, model
        self.level = settings["levels"][1]

    def score(self):
        self.results.append({"at": self.t})
        weight = self.model.weight.item() if self.model else 0
        return len(self.results) + self.settings["levels"].index(self.level) + weight


def sharing(model=None):
    settings, results = {"levels": [Tile("a"), Tile("b")]}, []
    return (lambda: Sharing(settings, results, model)), settings, results


@pytest.mark.parametrize("workers", [0, 1])
def test_an_object_from_the_factories_stays_shared(workers):
    snapshot, expected = saved(sharing()[0], 2, workers)
    factory, _, results = sharing()
    assert resumed(snapshot, factory, 2, workers) == expected
    assert len(results) == (0 if workers else 28)
    pytest.raises(SnapshotError, resumed, snapshot, sharing()[0], 2, 2).match("results.*workers")


def test_the_script_goes_on_sharing_settings_and_weights_with_its_envs():
    def start():
        model = torch.nn.Linear(1, 1)
        factory, settings, _ = sharing(model)
        return batch(factory, 2), settings, model

    envs, settings, model = start()
    envs.reset()
    settings["levels"].append([1])
    snapshot, weight = envs.snapshot(), model.weight.item()
    envs, settings, model = start()
    envs.restore(snapshot)
    assert (settings["levels"][2:], model.weight.item()) == ([[1]], weight)
    model.weight.data.fill_(100)
    assert rewards(envs, 1) == [[102, 103]]
    assert all(env.settings is settings for env in envs.envs)


def test_what_each_env_is_given_for_itself_can_be_forked():
    settings, results = sharing()[1], [[], []]
    factories = [lambda number=number: Sharing(settings, results[number]) for number in (0, 1)]
    with fastenv.VectorEnv(factories, workers=0) as envs:
        envs.reset()
        root = envs.snapshot(0)
        rewards(envs, 2)
        envs.restore(root, indices=[0, 1])
        assert rewards(envs, 1) == [[2, 2]]


def test_a_restore_never_undoes_the_scripts_training():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with batch(sharing(model)[0], 2) as envs:
        envs.reset()
        snapshot = envs.snapshot()
        envs.restore(snapshot)
        model.weight.sum().backward()
        optimizer.step()
        trained = model.weight.item()
        pytest.raises(SnapshotError, envs.restore, snapshot).match("weight with an optimizer")
    assert model.weight.item() == trained


# What is the script's or the job's


def drag_in(table):
    return table["drag"]


class Configured(Scorer):
    def __init__(self, arguments, config, bonuses, log):
        self.arguments, self.config, self.bonuses, self.log = arguments, config, bonuses, log

    def score(self):
        self.log.append(self.arguments.run_name)
        config = self.config
        bonus = self.bonuses["first"] + self.bonuses[f"at {self.t % 2}"]
        return self.arguments.wind + drag_in(config) + config.get("lift", 0) + bonus


def test_settings_that_the_env_holds_and_does_not_read_stay_as_they_are():
    def start(n, **more):
        arguments = argparse.Namespace(wind=n, lr=n, run_name=f"run {n}")
        given = arguments, {"drag": n, "lr": n, **more}, {"first": n, "at 0": n, "at 1": n}, []
        return (lambda: Configured(*given)), *given

    snapshot, expected = saved(start(1)[0], 2)
    factory, arguments, config, _, log = start(2, lift=5)
    assert resumed(snapshot, factory, 2) == expected
    assert (arguments.lr, config["lr"], log) == (2, 2, ["run 2"] * 22)
    with batch(factory, 2) as envs:
        envs.reset()
        root = envs.snapshot(0)
        first = rewards(envs, 2)
        config["lr"] = 3
        envs.restore(root, indices=[0, 1])
        assert rewards(envs, 2) == first


API_KEY, LOG_DIR, JOB_ID, SERVICE = "swordfish", "runs/1", 1, [{"password": "swordfish"}, 1]
PAYOFFS = {"goal": 1, "lava": -1}


def test_the_jobs_names_and_secrets_are_neither_saved_nor_changed(monkeypatch):
    def score(self):
        repr([API_KEY, LOG_DIR, JOB_ID, os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("HF_TOKEN")])
        return SERVICE[1] + len(os.environ["DB_PASSWORD"][:1])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("DB_PASSWORD", "sword")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    factory = scoring(score)
    snapshot, expected = saved(factory)
    assert b"sword" not in zlib.decompress(contents_of(snapshot)["envs"][0]["state"][10:])
    names = {"API_KEY": "new", "LOG_DIR": "runs/2", "JOB_ID": 2}
    variables = {"CUDA_VISIBLE_DEVICES": "3", "DB_PASSWORD": "new", "HF_TOKEN": "new"}
    for name, value in {**names, "SERVICE": [{"password": "new"}, 2]}.items():
        monkeypatch.setattr(HERE, name, value)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resumed(snapshot, factory) == expected
    assert names.items() <= globals().items()
    assert variables.items() <= os.environ.items()
    assert SERVICE[0] == {"password": "new"}


QUEUE, SEEN = {"job_id": 0}, {"first": 0}


def test_tables_that_the_env_changes_are_restored_under_any_name():
    def score(self):
        QUEUE["job_id"] += 1
        table = self.tables[0]
        table[self.t] = table.get(self.t, 0) + 1
        return QUEUE["job_id"] + SEEN["first"] + table[self.t]

    factory = scoring(score, tables=lambda: [SEEN])
    snapshot, expected = saved(factory)
    assert resumed(snapshot, factory) == expected


def test_a_state_from_an_earlier_run_brings_none_of_its_log(tmp_path):
    from stable_baselines3.common.monitor import Monitor, load_results

    names = itertools.cycle("ab")

    def factory():
        return Monitor(Reading(), str(tmp_path / next(names)))

    with batch(factory, 2) as envs:
        envs.reset()
        rewards(envs)
        start = envs.snapshot(0)
    assert len(load_results(tmp_path)) == 2
    with batch(factory, 2) as envs:
        envs.reset()
        envs.restore(start, indices=[0, 1])
        rewards(envs, 4)
    assert len(load_results(tmp_path)) == 2


def test_a_table_with_computed_keys_is_restored_whole(monkeypatch):
    factory = scoring(lambda self: PAYOFFS["goal"] + PAYOFFS[self.tile], tile=lambda: "lava")
    snapshot, expected = saved(factory)
    monkeypatch.setitem(PAYOFFS, "lava", -5)
    assert resumed(snapshot, factory) == expected


# The order of sets


def tiles():
    return {Tile("a"), Tile("bb")}


def first_in_loop(self):
    for tile in self.tiles - {None}:
        return len(tile.name)
    return 0


def first_of(default, among):
    return len(next(iter(among)).name) + default


def named_tiles(self):
    return {tile for tile in self.row if tile.name}


def collecting(self):
    near = set()
    for tile in self.row:
        near.add(tile)
    return len(near.pop().name)


def first_by_name(tiles):
    tiles = sorted(tiles, key=lambda tile: tile.name)
    return len(next(iter(tiles)).name)


def total_in_loop(self):
    total = 0
    for tile in self.tiles:
        total += len(tile.name)
    return total


@pytest.mark.parametrize(
    "score",
    [
        first_in_loop,
        lambda self: len(self.np_random.choice(list(self.tiles)).name),
        lambda self: len(self.tiles.copy().pop().name),
        lambda self: len(next(iter(self.rooms[0])).name),
        lambda self: len([*set(self.row)][0].name),  # noqa: RUF015
        lambda self: len(min(self.tiles, key=lambda tile: tile.name[0] > "z").name),
        lambda self: first_of(0, self.tiles),
        lambda self: first_of(0, named_tiles(self)),
        collecting,
        lambda self: first_of(0, among=set() | self.tiles),
    ],
)
def test_using_the_order_of_objects_that_hash_by_address_is_refused(score):
    factory = scoring(score, tiles=tiles, rooms=lambda: [tiles()], row=lambda: list(tiles()))
    pytest.raises(SnapshotError, saved, factory).match("order of a set .* in .*addresses")


def spawning(self):
    if self.t > 4:
        self.alive.add(Tile("a"))
    return list(self.alive).count(0)


def waking(self):
    for tile in self.row:
        if self.t > 4:
            self.alive.add(tile)
    return list(self.alive).count(0)


def visiting(self):
    if self.t > 4:
        self.alive.add((self.t, 0))
        self.alive.add(self.t)
    return list(self.alive).count(0)


def test_a_set_that_is_still_empty_is_judged_by_what_will_be_added():
    for score in (spawning, waking):
        factory = scoring(score, alive=set, row=lambda: list(tiles()))
        pytest.raises(SnapshotError, saved, factory).match("order of a set .self.alive")
    factory = scoring(visiting, alive=set)
    snapshot, expected = saved(factory)
    assert resumed(snapshot, factory) == expected


@dataclass(frozen=True)
class Cell:
    row: int


@pytest.mark.parametrize(
    "score",
    [
        total_in_loop,
        lambda self: first_by_name(self.tiles),
        lambda self: sum(len(tile.name) for tile in self.tiles) + (self in self.tiles),
        lambda self: len(sorted(self.tiles, key=lambda tile: tile.name)[0].name),
        lambda self: next(iter(self.cells)).row + len(next(iter(self.rooms))),
    ],
)
def test_other_uses_of_sets_are_not(score):
    factory = scoring(score, tiles=tiles, cells=lambda: {Cell(1), Cell(9)}, rooms=lambda: [tiles()])
    snapshot, expected = saved(factory)
    assert resumed(snapshot, factory) == expected


@pytest.mark.slow
def test_the_order_of_text_needs_the_same_hash_seed(tmp_path, monkeypatch):
    source = f"""
        import os, sys, fastenv
        sys.path.append({SUPPORT!r})
        from outside_envs import Scorer, rewards
        os.environ.setdefault("PYTHONHASHSEED", "7")  # This is too late.
        ITEMS = set("abcdefgh")

        class Picking(Scorer):
            def score(self):
                return ord(self.np_random.choice(list(ITEMS)))

        with fastenv.VectorEnv([Picking], workers=0) as envs:
            envs.reset()
            envs.restore(envs.snapshot())
            try:
                envs.restore("saved") if os.path.exists("saved") else envs.snapshot().save("saved")
                print(rewards(envs))
            except fastenv.SnapshotError as error:
                print(error)
        """
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    printed = [run_script(tmp_path, source)]
    for seed in "778":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        printed.append(run_script(tmp_path, source))
    assert ["ITEMS in Picking.score" in text for text in printed] == [True, False, False, True]
    assert printed[1] == printed[2]
