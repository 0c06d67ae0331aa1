"""Gymnasium's MuJoCo envs, v4 and v5. Their equations are in cpp/fusion/mujoco."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import mujoco  # type: ignore[import-untyped]
import numpy as np

from fastenv._fusion import compiled, thin_wrappers
from fastenv._fusion.code import NotFused, recognise
from fastenv._fusion.runs import Refusal, Run


class Task(NamedTuple):
    name: str
    version: int
    reset: str | None  # The digest of its reset. None if that stays in Python.
    shares_tendons: bool = False  # Its infos hold MuJoCo's live arrays.


# By the digest of `step`, for Gymnasium 1.1.0 to 1.4.0.
TASKS = {
    "0f9ac33ecff7e2e8": Task("Ant", 4, "f3da6b1dbb19a479"),
    "e7fdbf48f5d445eb": Task("Ant", 5, "b4075b8ef4e35709"),
    "2e0a5caf63a4172f": Task("HalfCheetah", 4, "4c099d8d0f7e1769"),
    "f20cd5a62a1eb3ba": Task("HalfCheetah", 5, "f1086983de63fb31"),
    "fc84930ce7882bac": Task("Hopper", 4, "987469a001f25982"),
    "3316afae4d6e826e": Task("Hopper", 5, "ce380a2b8bd01238"),
    "229d5c64cfc9368a": Task("Humanoid", 4, "bf2e0873b4da28e3"),  # To 1.2.0.
    "34133606c7fa997a": Task("Humanoid", 4, "bf2e0873b4da28e3"),
    "c615e26961d87018": Task("Humanoid", 5, "64fe3f18b2e39bf3", True),  # To 1.2.0.
    "1060bbc409763f51": Task("Humanoid", 5, "64fe3f18b2e39bf3", True),  # To 1.3.0.
    "fec8597d6adddde9": Task("Humanoid", 5, "a5be8a705d9d1368"),
    "e8f93c7a8cbe59c2": Task("HumanoidStandup", 4, "45f1bd14aca1ab49"),
    "0abdbf6b30675592": Task("HumanoidStandup", 5, "454ca632fbc400fe", True),  # To 1.3.0.
    "fd75338b33bfe46b": Task("HumanoidStandup", 5, "3474a6b0dceffe64"),
    "840cac8a8e6ae127": Task("InvertedDoublePendulum", 4, "020480b54f38cee4"),
    "835cb679c0b5dbae": Task("InvertedDoublePendulum", 5, "ca71cc54d0e50244"),
    "6b0c505f28325113": Task("InvertedPendulum", 4, "932bcb58b05417e1"),
    "6438268cae739595": Task("InvertedPendulum", 5, "18fe6766d7d6b230"),
    "72a737a8103c3f3e": Task("Pusher", 5, None),
    "b35a6f5384348b22": Task("Reacher", 4, None),
    "2bd484df907f7058": Task("Reacher", 5, None),
    "e39cdd4bb29c43ce": Task("Swimmer", 4, "53a51009b92b9e37"),
    "009a033a85fedc87": Task("Swimmer", 5, "25d20f50e1d5660d"),
    "0695bf15690e6721": Task("Walker2d", 4, "987469a001f25982"),
    "85c8b0eaea791192": Task("Walker2d", 5, "ce380a2b8bd01238"),
}

_IGNORED = ("render",)  # A call that would render runs as Python.
_CALLBACKS = ("passive", "control", "contactfilter", "sensor", "act_dyn", "act_gain", "act_bias")


def fuse(layers: list[Any]) -> Iterator[Run | Refusal]:
    env = layers[-1]
    step_guard, reset_guard = compiled.Guard(), compiled.Guard()
    try:
        task = recognise(env, "step", TASKS, step_guard, _IGNORED)
        _check_sums()
        if task.name == "Humanoid":
            _check_centre_of_mass(type(env).step.__globals__["mass_center"])
        callbacks = [ctypes.addressof(_variable(name)) for name in _CALLBACKS]
        clock = _variable("time")
        built_in_clock = clock.value if mujoco.get_mjcb_time() is None else None
        step, reset = compiled.mujoco_methods(
            env,
            task.name,
            task.version,
            task.shares_tendons,
            mujoco,
            callbacks,
            ctypes.addressof(clock),
            built_in_clock or 0,
        )
        yield from thin_wrappers.fuse(layers[:-1])
        yield Run([env], "step", step, step_guard)
        if task.reset is not None:
            recognise(env, "reset", {task.reset: None}, reset_guard, _IGNORED)
            yield Run([env], "reset", reset, reset_guard)
    except NotFused as error:
        yield Refusal(env, str(error))


@functools.cache
def _variable(callback: str) -> ctypes.c_void_p:
    """Where MuJoCo keeps a callback. Asking Python for it would slow every step."""
    try:
        # A search of the extension module goes on into the library that it links.
        library = ctypes.CDLL(sys.modules[mujoco.mj_step.__module__].__file__)
        return ctypes.c_void_p.in_dll(library, f"mjcb_{callback}")
    except (OSError, ValueError) as error:
        raise NotFused(f"MuJoCo's callbacks cannot be found: {error}") from error


@functools.cache
def _check_sums() -> None:
    generator = np.random.default_rng(0)
    for size in (*range(1, 20), 84, 127, 129, 300) * 3:
        values = generator.standard_normal(size)
        for array in values, values.astype(np.float32):
            _require_equal(compiled.sum_of_squares(array), np.sum(np.square(array)), "sum")
        for short in values[:2], values[:3]:
            _require_equal(compiled.norm(short), np.linalg.norm(short, ord=2), "linalg.norm")


@functools.cache
def _check_centre_of_mass(reference: Callable[[Any, Any], Any]) -> None:
    generator = np.random.default_rng(0)
    for bodies in (2, 7, 14, 14, 14, 40, 200) * 3:
        model = SimpleNamespace(body_mass=generator.random(bodies))
        data = SimpleNamespace(xipos=generator.standard_normal((bodies, 3)))
        ours = compiled.centre_of_mass(model.body_mass, data.xipos.ravel())
        _require_equal(ours, reference(model, data), "centre of mass")


def _require_equal(ours: Any, theirs: Any, operation: str) -> None:
    if type(ours) is not type(theirs) or ours.tobytes() != theirs.tobytes():
        raise NotFused(f"the {operation} of NumPy {np.__version__} rounds otherwise than fastenv's")
