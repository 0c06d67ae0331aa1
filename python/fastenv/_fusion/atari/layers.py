"""Decides what is fused in an Atari env.

Only the work on pixels, and the loops round it, is replaced. Wrappers that clip rewards or count
lives stay in Python. So do resets, whose cost is in the emulator and in the steps that they call.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ale_py
from gymnasium.spaces import Box
from gymnasium.vector.utils import concatenate

from fastenv._fusion import compiled
from fastenv._fusion.atari import checks, digests
from fastenv._fusion.code import NotFused, recognise, recognise_function
from fastenv._fusion.compiled import Guard
from fastenv._fusion.runs import Refusal, Run

# The compiled steps call these less often than Python does, or in place of each other.
_INTERFACE_METHODS = (
    *("act", "game_over", "game_truncated", "lives", "getFrameNumber", "getEpisodeFrameNumber"),
    *("getScreen", "getScreenGrayscale", "getScreenRGB", "getString"),
)


def fuse(layers: list[Any]) -> Iterator[Run | Refusal]:
    """The runs and refusals for these layers, the last of which is an AtariEnv."""
    env = layers[-1]
    try:
        _recognise_emulator(env, Guard())
    except NotFused as error:
        env_step = None
        yield Refusal(env, str(error))
    else:
        env_step = compiled.AtariEnvStep(env, env.ale)
        yield _attempt(_env_step, env, env_step)
    for depth, layer in enumerate(layers[:-1], 1):
        # An attribute suggests what a wrapper is, and its code decides. So a project's own copies
        # of these wrappers are fused too.
        attributes = vars(layer)
        if env_step is not None and attributes.keys() & {"obs_buffer", "_obs_buffer"}:
            yield _attempt(_frame_skip, layer, layers[depth:], env_step)
        for name, build in _BY_ATTRIBUTE.items():
            if name in attributes:
                yield _attempt(build, layer)


def _attempt(build: Callable[..., Run], layer: Any, *arguments: Any) -> Run | Refusal:
    try:
        return build(layer, Guard(), *arguments)
    except NotFused as error:
        return Refusal(layer, str(error))


def _recognise_emulator(env: Any, guard: Guard) -> None:
    ale, replaced = vars(env).get("ale"), "the ALEInterface has been replaced"
    if type(ale) is not ale_py.ALEInterface:
        raise NotFused(replaced)
    guard.item(vars(env), "ale", replaced)
    for name in _INTERFACE_METHODS:
        reason = f"ALEInterface.{name} has been patched"
        # The types of nanobind's methods and of pybind11's.
        if type(vars(type(ale)).get(name)).__name__ not in ("nb_method", "instancemethod"):
            raise NotFused(reason)
        guard.member(ale, name, reason)


def _recognise_env(env: Any, guard: Guard) -> None:
    recognise(env, "step", digests.ENV_STEP, guard, ignore=("map_action_idx", "np_random"))
    _recognise_emulator(env, guard)


def _env_step(env: Any, guard: Guard, env_step: compiled.AtariEnvStep) -> Run:
    _recognise_env(env, guard)
    return Run([env], "step", env_step, guard)


def _frame_skip(layer: Any, guard: Guard, inner: list[Any], env_step: compiled.AtariEnvStep) -> Run:
    """The run includes the layers inside if it knows them all. Otherwise it calls them."""
    ignored = ("ale", "_get_obs")
    step_class = recognise(layer, "step", digests.FRAME_SKIP, guard, ignored)
    *wrappers, env = inner
    _recognise_emulator(env, guard)
    whole = Guard()
    try:
        recognise(layer, "step", digests.FRAME_SKIP, whole, ignored)
        kinds = [(each, *recognise(each, "step", digests.INNER_STEP, whole)) for each in wrappers]
        _recognise_env(env, whole)
        if step_class is compiled.PreprocessingStep:
            recognise(layer, "ale", digests.ALE, whole)
            for each in inner:
                recognise(each, "unwrapped", digests.UNWRAPPED, whole)
    except NotFused:
        pass
    else:
        if _can_bypass(vars(env)):
            return Run([layer, *inner], "step", step_class(layer, env_step, kinds), whole)
    return Run([layer], "step", step_class(layer, env_step, None), guard)


def _can_bypass(settings: dict[str, Any]) -> bool:
    """So that layers which would always run their own code are not reported as fused."""
    is_picture = settings["_obs_type"] != "ram" and not settings.get("sound_obs")
    return is_picture and type(settings["_frameskip"]) is int and not settings["continuous"]


def _pool_and_resize(layer: Any, guard: Guard) -> Run:
    recognise(layer, "_get_obs", digests.POOL_AND_RESIZE, guard)
    return Run([layer], "_get_obs", compiled.PoolAndResize(layer, checks.find_resize_kernel), guard)


def _warp(layer: Any, guard: Guard) -> Run:
    recognise(layer, "observation", digests.WARP, guard)
    checks.check_opencv_grey()
    return Run([layer], "observation", compiled.Warp(layer, checks.find_resize_kernel), guard)


class _Transform:
    """A TransformObservation's ``func``, recognised anew when a restored snapshot replaces it."""

    def __init__(self, layer: Any, build: Callable[[Any, Guard], compiled.Callable]) -> None:
        self._layer, self._build = layer, build
        self._recognise()

    def __call__(self, frame: Any) -> Any:
        if self._layer.func is not self._function:
            self._recognise()
        if isinstance(self._fast, str):
            return self._fast
        return self._guard.violation() or self._fast(frame)

    def _recognise(self) -> None:
        function, guard = self._layer.func, Guard()
        try:
            self._fast: compiled.Callable | str = self._build(function, guard)
        except NotFused as error:
            self._fast = str(error)
        self._function, self._guard = function, guard


def _transform(build: Callable[[Any, Guard], compiled.Callable], layer: Any, guard: Guard) -> Run:
    recognise(layer, "observation", digests.TRANSFORM, guard)
    return Run([layer], "observation", _Transform(layer, build), guard)


def _shrink(function: Any, guard: Guard) -> compiled.Callable:
    recognise_function(function, digests.SHRINK, guard)
    # In a copied wrapper, the lambda still reads the original's attributes.
    variables = inspect.getclosurevars(function).nonlocals
    space = variables.get("new_observation_space")
    return compiled.Shrink(variables["self"], checks.find_resize_kernel, space)


def _grey(function: Any, guard: Guard) -> compiled.Callable:
    keeps_axis = recognise_function(function, digests.GREY, guard)
    checks.check_gymnasium_grey(function)
    return compiled.Grey(keeps_axis)


def _stack(layer: Any, guard: Guard) -> Run:
    recognise(layer, "step", digests.STACK, guard)
    concatenate_boxes = concatenate.dispatch(Box)
    recognise_function(concatenate_boxes, digests.CONCATENATE_BOXES, guard)
    fast = compiled.StackStep(layer, concatenate, Box, concatenate_boxes)
    return Run([layer], "step", fast, guard)


_BY_ATTRIBUTE: dict[str, Callable[[Any, Guard], Run]] = {
    "obs_buffer": _pool_and_resize,
    "height": _warp,
    "cv2_shape": partial(_transform, _shrink),
    "keep_dim": partial(_transform, _grey),
    "obs_queue": _stack,
}
