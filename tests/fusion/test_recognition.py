"""Only code that fastenv has checked is fused, and the user's objects are left as they were."""

import copy
import functools
import gc
import logging
import pickle
import weakref
from types import ModuleType
from unittest import mock

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco import hopper_v5, humanoid_v5, mujoco_env
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.wrappers import TimeLimit

import fastenv
from fastenv._fusion import mujoco as family
from mujoco_twins import Twins, make

pytestmark = pytest.mark.old_releases


class Heavier(HopperEnv):
    """Changes nothing that a step or a reset runs."""

    def __init__(self):
        super().__init__(ctrl_cost_weight=0.5)
        self.model.body_mass[1:] *= 2


class Thrifty(HopperEnv):
    def control_cost(self, action):
        return 7.0


class Impatient(HopperEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 1, *rest


class Drifting(HopperEnv):
    _healthy_reward = property(lambda self: self.data.time, lambda self, value: None)


class Spying(HopperEnv):
    def __getattribute__(self, name):
        return 9.0 if name == "_healthy_reward" else super().__getattribute__(name)


class Crouching(HopperEnv):
    def reset_model(self):
        self.init_qpos[1] = self.np_random.uniform(1.2, 1.3)
        return super().reset_model()


def twice(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        function(*arguments, **keywords)
        return function(*arguments, **keywords)

    return wrapper


def other_cost(self, action):
    return 3.0


PATCHES = {
    "method": lambda: mock.patch.object(HopperEnv, "control_cost", other_cost),
    "step": lambda: mock.patch.object(HopperEnv, "step", twice(HopperEnv.step)),
    "property": lambda: mock.patch.object(HopperEnv, "healthy_reward", property(lambda _: 4.0)),
    "constant": lambda: mock.patch.object(HopperEnv, "healthy_reward", 4.0),
    "base": lambda: mock.patch.object(mujoco_env.MujocoEnv, "dt", property(lambda _: 0.5)),
    "library": lambda: mock.patch.object(mujoco, "mj_step", twice(mujoco.mj_step)),
    "mock": lambda: mock.patch.object(mujoco, "mj_rnePostConstraint"),
    "swap": lambda: mock.patch.object(np, "square", np.abs),
    "builtin": lambda: mock.patch.object(hopper_v5, "all", any, create=True),
}


def test_a_subclass_that_overrides_nothing_that_runs_is_fused():
    with Twins(Heavier) as twins:
        twins.run_fused(30)


@pytest.mark.parametrize("kind", [Thrifty, Impatient, Drifting, Spying])
def test_a_subclass_that_overrides_something_runs_as_python(kind):
    with Twins(kind) as twins:
        twins.run_in_python(5, "__getattribute__" if kind is Spying else "overridden")


def test_a_class_is_not_recognised_by_its_name():
    namesake = type("HopperEnv", (Thrifty,), {"__module__": HopperEnv.__module__})
    with Twins(namesake) as twins:
        twins.run_in_python(5, "overridden")


def test_an_overridden_reset_leaves_the_step_fused():
    with Twins(Crouching) as twins:
        twins.run_fused(60)
        assert twins.episodes
        assert "its reset" in twins.report["reason"]


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_made_before_the_batch(name):
    with PATCHES[name](), Twins(HopperEnv) as twins:
        twins.run_in_python(5, "patched")


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_made_later_counts_until_it_is_undone(name):
    with Twins(HopperEnv) as twins:
        twins.run_fused(3)
        with PATCHES[name]():
            twins.run_in_python(3, "patched")
        twins.run_fused(3)


def test_a_patched_function_of_the_envs_module():
    with (
        Twins(humanoid_v5.HumanoidEnv) as twins,
        mock.patch.object(humanoid_v5, "mass_center", lambda model, data: data.qpos[:2].copy()),
    ):
        twins.run_in_python(3, "mass_center")


def test_a_library_is_not_recognised_by_the_name_that_it_is_imported_under(monkeypatch):
    """As in a copy of an env with ``import another_library as np``."""
    single = ModuleType("single_precision")
    vars(single).update(numpy=np, __getattr__=np.__getattribute__)
    exec("def sum(array): return numpy.sum(array, dtype='f2')", vars(single))
    for name in "clip", "concatenate", "logical_and", "square", "all":
        exec(f"def {name}(*arguments): return numpy.{name}(*arguments)", vars(single))
    monkeypatch.setattr(hopper_v5, "np", single)
    with Twins(HopperEnv) as twins:
        twins.run_in_python(3, "np is single_precision")


def test_replaced_code(monkeypatch):
    with Twins(HopperEnv) as twins:
        monkeypatch.setattr(HopperEnv.control_cost, "__code__", other_cost.__code__)
        twins.run_in_python(3, "code")


def test_code_that_differs_from_its_source(monkeypatch):
    code = HopperEnv._get_obs.__code__
    edited = code.replace(co_consts=tuple(1 if each == 10 else each for each in code.co_consts))
    assert edited != code
    monkeypatch.setattr(HopperEnv._get_obs, "__code__", edited)
    with Twins(HopperEnv) as twins:
        twins.run_in_python(3, "_get_obs is patched")


@pytest.mark.parametrize("name", ["step", "do_simulation"])
def test_a_patch_on_the_instance(name):
    def patch(env):
        setattr(env, name, twice(getattr(env, name)))
        return env

    with Twins(lambda: patch(HopperEnv())) as twins:
        twins.run_in_python(3, "patched")
    with Twins(HopperEnv) as twins:
        twins.run_fused(3)
        for env in twins.envs:
            patch(env)
        twins.run_in_python(3, "patched")


def test_a_change_of_class():
    with Twins(HopperEnv) as twins:
        twins.set("__class__", Thrifty)
        twins.run_in_python(3, "class")


def test_a_wrapper_that_patches_its_env_during_a_step():
    class Meddling(gym.Wrapper):
        def step(self, action):
            if self.env.data.time > 0.02 and not hasattr(self, "is_done"):
                self.is_done, self.env.step = True, twice(self.env.step)
            return self.env.step(action)

    with Twins(lambda: Meddling(HopperEnv())) as twins:
        twins.run_fused(3)
        twins.run_in_python(3, "patched")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_wrapper_that_copies_its_env_during_a_step(clone):
    class Copyable(HopperEnv):
        def __getstate__(self):  # Gymnasium's would rebuild the env from its arguments.
            return {**vars(self), "mujoco_renderer": None}

        def __setstate__(self, state):
            vars(self).update(state)

    class Planning(gym.Wrapper):
        def step(self, action):
            foreseen = clone(self.env).step(-action)[1]
            observation, reward, *rest = self.env.step(action=action)
            return observation, reward - foreseen, *rest

    Copyable.__qualname__ = "Copyable"
    with (
        mock.patch.dict(globals(), Copyable=Copyable),
        Twins(lambda: Planning(Copyable())) as twins,
    ):
        twins.run_in_python(3, "unusual arguments")


def shallow_copy(env):
    clone = object.__new__(type(env))
    clone.__dict__.update(env.__dict__)
    return clone


class LooksAheadByHand(gym.Wrapper):
    def step(self, action):
        clone = shallow_copy(self.env)
        clone.data = copy.deepcopy(clone.data)
        clone.step(-action)
        return self.env.step(action)


class LooksAheadByCopy(gym.Wrapper):
    def step(self, action):
        clone = copy.copy(self.env)
        clone.env = HopperEnv()
        clone.step(-action)
        return self.env.step(action)


class Cloneable(HopperEnv):
    def clone(self):
        clone = shallow_copy(self)
        clone.data = copy.deepcopy(clone.data)
        return clone


class LooksAheadByClone(gym.Wrapper):
    def step(self, action):
        self.env.clone().step(-action)
        return self.env.step(action)


class Planner:
    def plan(self, env, action):
        Cloneable.clone(env).step(-action)


class LooksAheadByPlanner(gym.Wrapper):
    planner = Planner()

    def step(self, action):
        self.planner.plan(self.env, action)
        return self.env.step(action)


HIDDEN = {"clone": Cloneable.clone}  # No reading of the code finds it here.


@pytest.mark.parametrize(
    "factory",
    [
        lambda: LooksAheadByHand(HopperEnv()),
        lambda: LooksAheadByCopy(TimeLimit(HopperEnv(), 9)),
        lambda: LooksAheadByClone(Cloneable()),
        lambda: LooksAheadByPlanner(HopperEnv()),
    ],
)
def test_a_wrapper_that_makes_shallow_copies_keeps_its_env_in_python(factory):
    with Twins(factory) as twins:
        twins.run_in_python(3, "may copy")


def test_a_copy_by_an_installed_package_is_foreseen(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/cloning.py").write_text(
        "import copy\nclone = lambda x: copy.copy(x)"
    )
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    import cloning

    class LooksAhead(gym.Wrapper):
        def step(self, action):
            cloning.clone(self.env).step(-action)
            return self.env.step(action)

    with Twins(lambda: LooksAhead(HopperEnv())) as twins:
        twins.run_in_python(3, "may copy")


def test_a_wrapper_that_only_calls_libraries_is_no_copier():
    class Logs(gym.Wrapper):
        log = logging.getLogger("steps")

        def step(self, action):
            self.log.debug("%s", pytest.approx(np.abs(action.copy())))
            return self.env.step(action)

    with Twins(lambda: Logs(HopperEnv())) as twins:
        twins.run_fused(2)


def test_a_shallow_copy_that_was_not_foreseen_is_refused():
    class LooksAhead(gym.Wrapper):
        def step(self, action):
            clone = HIDDEN["clone"](self.env)
            clone.step(-action)
            return self.env.step(action)

    with Twins(lambda: LooksAhead(HopperEnv())) as twins:
        with pytest.raises(RuntimeError, match=r"shallow copy of HopperEnv.*pass fuse=False"):
            twins.ours.step(twins.actions())
        assert twins.envs[0].data.time == 0


def test_a_shallow_copy_that_is_kept_for_later_steps_itself():
    class Shadowed(gym.Wrapper):
        def reset(self, **keywords):
            result = self.env.reset(**keywords)
            self.shadow = HIDDEN["clone"](self.env)
            return result

        def step(self, action):
            step = self.env.step  # A reference that is no copy.
            observation, reward, *rest = step(action)
            return observation, reward - self.shadow.step(-action)[1], *rest

    with Twins(lambda: Shadowed(HopperEnv())) as twins:
        twins.run_fused(5)


def test_ordinary_calls_do_not_search_the_heap_for_copies():
    with (
        mock.patch.object(gc, "get_objects") as search,
        Twins(lambda: make("Hopper-v5", max_episode_steps=4)) as twins,
    ):
        twins.run_fused(10)
    search.assert_not_called()


def test_closing_frees_a_fused_env_that_refers_to_its_batch():
    envs = fastenv.VectorEnv([lambda: make("Hopper-v5")], workers=0)
    envs.reset(seed=0)
    envs.step(np.zeros((1, 3)))
    env = weakref.ref(envs.envs[0].unwrapped)
    env().batch = envs
    envs.close()
    del envs
    gc.collect()
    assert env() is None


def test_a_wrapper_that_replaces_its_env():
    class Rebuilds(gym.Wrapper):
        def reset(self, **keywords):
            self.env = HopperEnv(healthy_reward=5)
            return self.env.reset(**keywords)

    with Twins(lambda: Rebuilds(HopperEnv())) as twins:
        twins.run_in_python(3, "after the env was built")


def test_a_patch_that_was_undone_leaves_no_trace():
    with fastenv.VectorEnv([HopperEnv], workers=0) as envs:
        with mock.patch.object(mujoco, "mj_step") as patched:
            envs.reset(seed=0)
        envs.step(np.zeros((1, 3)))
        assert envs.fusion[0][0]["calls"] == {"step": 1, "reset": 1}
    patched.assert_not_called()


def test_gymnasiums_own_wrappers():
    def factory():
        inner = gym.wrappers.ClipReward(make("Hopper-v5", max_episode_steps=7), 0, 1)
        return TimeLimit(TimeLimit(inner, 9), 8)

    def set_limits(*limits):
        for batch in twins.ours, twins.theirs:
            outer = batch.envs[0].env
            for layer, limit in zip([outer, outer.env, outer.env.env.env], limits, strict=True):
                layer._max_episode_steps = limit

    def fused():
        return [each["fused"] for each in twins.ours.fusion[0]]

    with Twins(factory) as twins:
        for limits in (8, 9, 7), (3, 9, 7), (8, np.int64(4), 7), (8, 9, 2.5):
            set_limits(*limits)
            twins.run_fused(18)
        assert twins.episodes >= 12
        assert fused() == [False, True, True, False, True, True, True, True]
        with mock.patch.object(TimeLimit, "step", twice(TimeLimit.step)):
            twins.run(9)
            assert fused() == [False] * 7 + [True]
        twins.call("reset")
        for batch in twins.ours, twins.theirs:
            batch.envs[0].set_wrapper_attr("_has_reset", False)
        with pytest.raises(gym.error.ResetNeeded):
            twins.ours.step(twins.actions())


def test_other_numerics_mean_python(monkeypatch):
    exact = family.compiled.sum_of_squares
    monkeypatch.setattr(family.compiled, "sum_of_squares", lambda array: exact(array[::-1].copy()))
    family._check_sums.cache_clear()
    with Twins(HopperEnv) as twins:
        twins.run_in_python(3, "rounds otherwise")


def test_the_report_has_every_layer():
    factories = [lambda: gym.wrappers.ClipAction(make("Hopper-v5"))] * 2
    with fastenv.VectorEnv(factories, workers=0) as envs:
        envs.reset(seed=0)
        for _ in range(3):
            envs.step(np.zeros((2, 3), np.float32))
        first, second = envs.fusion
    assert first == second
    names = ["ClipAction", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "HopperEnv"]
    assert [each["layer"] for each in first] == names
    calls = {"step": 3, "reset": 1}
    assert first[-1] == {"layer": "HopperEnv", "fused": True, "reason": None, "calls": calls}
    assert [each["fused"] for each in first] == [False, True, True, True, True]
    assert "no compiled step" in first[0]["reason"]

    with fastenv.VectorEnv(factories, workers=0, fuse=False) as envs:
        assert {(each["fused"], each["reason"]) for each in envs.fusion[0]} == {
            (False, "fuse=False")
        }
    with pytest.raises(ValueError, match="True or False"):
        fastenv.VectorEnv(factories, fuse="no")
