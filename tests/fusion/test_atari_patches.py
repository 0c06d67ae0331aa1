"""Atari code that differs from the checked code runs as Python, and says why."""

import ale_py
import cv2
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.monitor import Monitor

from atari_stacks import (
    Twins,
    assert_fused,
    bare,
    cleanrl_stack,
    find,
    gymnasium_stack,
    sb3_stack,
)
from fastenv._fusion import compiled
from fastenv._fusion.atari import checks


def inverting(function):
    return lambda *arguments, **keywords: 255 - function(*arguments, **keywords)


def rewarding(step):
    def patched(*arguments):
        observation, reward, *rest = step(*arguments)
        return observation, reward + 1, *rest

    return patched


def counting(function):
    return lambda *arguments: function(*arguments) + 1


def with_extra_key(get_info):
    return lambda *arguments: {**get_info(*arguments), "extra": 1}


# What to patch (a str is a layer's name), the patch, and a layer that must then run as Python.
PATCHES = {
    gymnasium_stack: [
        (cv2, "resize", inverting, "AtariPreprocessing"),
        (wrappers.AtariPreprocessing, "_get_obs", inverting, "AtariPreprocessing"),
        ("AtariPreprocessing", "step", rewarding, "AtariPreprocessing"),
        (wrappers.OrderEnforcing, "step", rewarding, "OrderEnforcing"),
        (wrappers.FrameStackObservation, "step", rewarding, "FrameStackObservation"),
        ("AtariEnv", "step", rewarding, "AtariEnv"),
        (ale_py.AtariEnv, "_get_info", with_extra_key, "AtariEnv"),
        (ale_py.ALEInterface, "getFrameNumber", counting, "AtariEnv"),
    ],
    sb3_stack: [
        (cv2, "cvtColor", inverting, "WarpFrame"),
        ("WarpFrame", "observation", inverting, "WarpFrame"),
        (Monitor, "step", rewarding, "Monitor"),
        ("AtariEnv", "_get_obs", inverting, "AtariEnv"),
        (ale_py.ALEInterface, "getScreenRGB", inverting, "AtariEnv"),
    ],
    cleanrl_stack: [
        ("GrayscaleObservation", "func", inverting, "GrayscaleObservation"),
        ("ResizeObservation", "func", inverting, "ResizeObservation"),
        (atari_wrappers.MaxAndSkipEnv, "step", rewarding, "MaxAndSkipEnv"),
        ("RecordEpisodeStatistics", "step", rewarding, "RecordEpisodeStatistics"),
    ],
}


@pytest.mark.parametrize("stack", PATCHES)
def test_late_patches(stack, monkeypatch):
    twins = Twins(lambda: stack(bare(frames=10_000))).play(2)
    for target, name, patch, layer in PATCHES[stack]:
        targets = [find(env, target) for env in twins.envs] if isinstance(target, str) else [target]
        is_new = isinstance(target, str) and name not in vars(targets[0])
        with monkeypatch.context() as patches:
            for each in targets:
                patched = patch(getattr(each, name))
                if is_new:
                    patches.setitem(vars(each), name, patched)
                else:
                    patches.setattr(each, name, patched)
            reason = twins.play(2).reasons()[layer]
            assert "patched" in reason or "replaced" in reason, (target, name)
        assert_fused(twins.play(1).fused.report(), stack)


def test_an_early_patch_of_the_emulator(monkeypatch):
    patched = inverting(ale_py.ALEInterface.getScreenRGB)
    monkeypatch.setattr(ale_py.ALEInterface, "getScreenRGB", patched)
    assert "getScreenRGB has been patched" in Twins(bare).play(3).reasons()["AtariEnv"]


def test_a_proxy_for_the_emulator_sees_every_call():
    class Proxy:
        def __init__(self, ale):
            self.ale, self.calls = ale, []

        def __getattr__(self, name):
            self.calls.append(name)
            return getattr(self.ale, name)

    twins = Twins(lambda: gymnasium_stack(bare())).play(2)
    for env in twins.envs:
        env.unwrapped.ale = Proxy(env.unwrapped.ale)
    assert "replaced" in twins.play(3).reasons()["AtariEnv"]
    assert twins.envs[0].unwrapped.ale.calls == twins.envs[1].unwrapped.ale.calls


def test_subclasses():
    class Renamed(atari_wrappers.MaxAndSkipEnv):
        pass

    class Cropped(atari_wrappers.WarpFrame):
        def observation(self, frame):
            return super().observation(frame[30:])

    reasons = Twins(lambda: Cropped(Renamed(bare()))).play(5).reasons()
    assert reasons["Renamed"] is None
    assert "overridden" in reasons["Cropped"]


@pytest.fixture
def unchecked():
    caches = checks._checked_resize, checks._greys_like_opencv
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.usefixtures("unchecked")
def test_a_kernel_that_differs_by_one_pixel_is_not_used(monkeypatch):
    def nearly(function):
        def wrong(*arguments):
            image = function(*arguments)
            image.flat[-1] ^= 1
            return image

        return wrong

    monkeypatch.setattr(compiled.AreaResize, "apply", nearly(compiled.AreaResize.apply))
    for name in "to_opencv_grey", "to_gymnasium_grey":
        monkeypatch.setattr(compiled, name, nearly(getattr(compiled, name)))

    def make_env():
        env = wrappers.ResizeObservation(bare(), (100, 100))
        env = wrappers.TransformObservation(
            atari_wrappers.WarpFrame(env), to_rgb, env.observation_space
        )
        return wrappers.GrayscaleObservation(env)

    def to_rgb(image):
        return np.repeat(image, 3, axis=-1)

    reasons = Twins(make_env).play(2).reasons()
    assert "installed OpenCV resizes" in reasons["ResizeObservation"]
    assert "installed OpenCV makes other greys" in reasons["WarpFrame"]
    assert "installed NumPy" in reasons["GrayscaleObservation"]
