"""Envs share a process only on evidence, and so give what they give with a process each."""

import importlib
import itertools
import os
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastenv
from fastenv._backends import placement
from looking import Looker, looks
from rigs import run_script

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")

cartpole = partial(gym.make, "CartPole-v1")
forked = partial(fastenv.VectorEnv, context="fork")


@pytest.fixture(autouse=True)
def two_cpus(monkeypatch):
    monkeypatch.setattr(placement, "usable_cpus", lambda: 2)


# Where a counter is kept: the module's text, and an expression for it. `NEW` makes one.
PLACES = {
    "instance": ("", "self.own"),
    "global": ("COUNTER = NEW", "COUNTER"),
    "nested": ("WORLD = {'rooms': [(NEW, 1)]}", "WORLD['rooms'][0][0]"),
    "class attribute": ("Looker = type('Looker', (Looker,), {'held': NEW})", "self.held"),
    "closure": ("get = (lambda held: lambda: held)(NEW)", "get()"),
    "default": ("def get(held=NEW): return held", "get()"),
    "cache": ("@functools.cache\ndef get(): return NEW", "get()"),
    "function attribute": ("def get(): return get.held\nget.held = NEW", "get()"),
    "other module": ("", "HELPER.fetch()"),
    "lazy": ("h = None\ndef get():\n global h\n h = NEW if h is None else h\n return h", "get()"),
    "singleton": ("class A:\n def get(self): return self.it\nONE = A(); ONE.it = NEW", "ONE.get()"),
    "argument": ("", "self.given"),
}
# What it is, how it is changed, and how it is read.
KINDS = {
    "list": ("[]", "{0}.append(1)", "len({0})"),
    "dict": ("dict(n=0)", "{0}['n'] += 1", "{0}['n']"),
    "array": ("np.zeros(2)", "view = {0}[1:]; view += 1", "{0}[1]"),
    "object": ("types.SimpleNamespace(n=0)", "{0}.n += 1", "{0}.n"),
    "iterator": ("itertools.count()", "next({0})", "next({0})"),
}
ROUTES = ["PLACE", "same(PLACE)", "[PLACE][0]", "self.pass_on(held=PLACE)", "(None or PLACE)"]
MODULE = """
import functools, itertools, types, numpy as np, gymnasium as gym, HELPER
from looking import Looker
{top}
GIVEN = NEW
def same(held): return held
class Env(Looker):
    def __init__(self, given):
        self.own, self.given, self.age = NEW, given, 0
    def pass_on(self, **named): return named["held"]
    def look(self):
        self.age += 1
        if self.age < {late}:
            return 0
        {change}
        return {read}
gym.register("HELPER-v0", Env, disable_env_checker=True)
by_class = lambda: Env(GIVEN)
by_id = lambda: gym.make("HELPER-v0", given=GIVEN)
by_computed_id = lambda: gym.make("HELPER-v" + str(0), given=GIVEN)
"""
_numbers = itertools.count()


@pytest.mark.slow
@settings(max_examples=60)
@given(
    place=st.sampled_from(list(PLACES)),
    kind=st.sampled_from(list(KINDS)),
    route=st.sampled_from(ROUTES),
    late=st.sampled_from([0, 4]),
    factory=st.sampled_from(["by_class", "by_id", "by_computed_id"]),
)
def test_hidden_state_gives_what_async_vector_env_does(
    tmp_path_factory, place, kind, route, late, factory
):
    folder, name = tmp_path_factory.mktemp("hidden"), f"hidden{next(_numbers)}"
    (top, expression), (new, change, read) = PLACES[place], KINDS[kind]
    held = route.replace("PLACE", expression)
    text = MODULE.format(top=top, late=late, change=change.format(held), read=read.format(held))
    helper = "import itertools, types, numpy as np\nHELD = NEW\ndef fetch(): return HELD\n"
    for module, source in ((name, text), (f"{name}_helper", helper)):
        source = source.replace("NEW", new).replace("HELPER", f"{name}_helper")
        (folder / f"{module}.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        env_fns = [getattr(importlib.import_module(name), factory)] * 4
        try:
            expected = looks(env_fns, 5, gym.vector.AsyncVectorEnv, context="fork")
            with forked(env_fns) as envs:
                envs.reset(seed=0)
                shown = [envs.step(np.zeros(4, int))[0] for _ in range(5)][-1]
                workers = len(envs.worker_pids)
        finally:
            del gym.registry[f"{name}_helper-v0"], sys.modules[name], sys.modules[f"{name}_helper"]
    assert shown[:, 0].tolist() == expected
    assert workers == 4 or place == "instance"
    assert workers == 2 or place != "instance" or kind == "iterator"  # Its factory holds one.


@pytest.mark.slow
def test_pybullets_default_client_on_both_classes(tmp_path):
    source = """
        import functools, pybullet, fastenv.sb3
        from looking import Looker, looks
        class Drop(Looker):
            def __init__(self, height):
                pybullet.connect(pybullet.DIRECT)
                self.height = height
            def reset(self, **keywords):
                pybullet.resetSimulation()
                pybullet.setGravity(0, 0, -10)
                self.ball = pybullet.createMultiBody(1, basePosition=[0, 0, self.height])
                return super().reset(**keywords)
            def look(self):
                for _ in range(20):
                    pybullet.stepSimulation()
                return round(pybullet.getBasePositionAndOrientation(self.ball)[0][2])
        env_fns = [functools.partial(Drop, height) for height in range(10, 70, 10)]
        for cls in (fastenv.VectorEnv, fastenv.sb3.VecEnv):
            print(looks(env_fns, 5, cls))
        """
    lines = run_script(tmp_path, source, quiet=False).splitlines()
    assert [line for line in lines if "[" in line][-2:] == [
        "[9.0, 19.0, 29.0, 39.0, 49.0, 59.0]"
    ] * 2


class Client(Looker):
    """As of a server that answers only once all six have connected."""

    def __init__(self, folder, rank):
        (folder / str(rank)).touch()
        while len(os.listdir(folder)) < 6:
            time.sleep(0.01)


def test_envs_that_wait_for_each_other_get_a_worker_each(tmp_path):
    with forked([partial(Client, tmp_path, rank) for rank in range(6)], env_timeout=20) as envs:
        assert [each["worker"] for each in envs.placement].count(0) == 1
        assert len(envs.worker_pids) == 6
        assert "Client.__init__ (test_placement.py" in envs.placement[3]["reason"]
        assert "time.sleep" in envs.placement[3]["reason"]


class Sleeper(Looker):
    def nap(self):
        time.sleep(0)


def test_only_the_envs_with_a_doubt_are_moved_out():
    with forked([Looker, Looker, Sleeper, Looker, Sleeper, Looker, Looker, Looker]) as envs:
        workers = [each["worker"] for each in envs.placement]
        assert envs.reset()[0].shape == (8, 1)
        assert envs.placement[0]["reason"] == "its code keeps to itself"
    assert [len(list(run)) for _, run in itertools.groupby(workers)] == [2, 1, 1, 1, 3]
    assert len(set(workers)) == 5


def test_a_number_of_workers_is_the_users_word():
    with forked([Sleeper] * 6, workers=3) as envs:
        assert envs.placement[5] == {"worker": 2, "reason": "workers=3 was given"}


@pytest.mark.slow
def test_sb3s_own_factories_share():
    from stable_baselines3.common.env_util import make_vec_env

    import fastenv.sb3

    for env in ("CartPole-v1", Looker):
        options = {"vec_env_cls": fastenv.sb3.VecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        with make_vec_env(env, 6, seed=0, **options) as envs:
            assert len(envs.worker_pids) == 2


def test_more_processes_than_the_machine_holds_are_refused(monkeypatch):
    monkeypatch.setattr(placement, "_WORKER_BYTES", 2**50)
    with pytest.raises(ValueError, match=r"6 more worker.*free memory.*time\.sleep.*workers="):
        forked([Sleeper] * 6)


@pytest.mark.parametrize(("text", "workers"), [("0", 0), (" 3 ", 3), ("AUTO", 2), ("", 1)])
def test_the_variable_overrides_the_option(monkeypatch, text, workers):
    monkeypatch.setenv("FASTENV_WORKERS", text)
    with forked([cartpole] * 4, workers=1, env_timeout=60) as envs:
        assert len(envs.worker_pids) == workers
        assert envs.reset()[0].shape == (4, 4)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [("-1", {}, "give auto, 0"), ("0", {"spare_fns": [cartpole]}, "spare_fns= acts on worker")],
)
def test_a_variable_that_cannot_be_honoured_is_named(monkeypatch, text, options, words):
    monkeypatch.setenv("FASTENV_WORKERS", text)
    with pytest.raises(ValueError, match=words) as caught:
        forked([cartpole], **options)
    assert "FASTENV_WORKERS" in str(caught.value)
