"""MuJoCo's models and data, written back in place because viewers and array views point at them.

All of ``MjData`` is kept, not just the integrator's state: envs read positions and forces that
are left over from the last step, and ``mj_forward`` would compute slightly later ones. The model
is kept too, since domain randomisation edits it.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
from collections.abc import Callable
from typing import Any

import mujoco  # type: ignore[import-untyped]
import numpy as np

from fastenv._common.errors import SnapshotError

_SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom", "nbuffer", "narena")
_VISUAL_PARTS = ("global_", "quality", "headlight", "map", "scale", "rgba")
# A renderer sets these to the size of its own picture.
_LEFT_ALONE = ("signature", "offwidth", "offheight")


def _model_of(simulator: Any) -> Any:
    return simulator.model if isinstance(simulator, mujoco.MjData) else simulator


def identity(simulator: Any) -> dict[str, Any]:
    model = _model_of(simulator)
    names = bytes(model.names).decode(errors="replace").split("\0")
    return {
        "MuJoCo version": mujoco.__version__,
        "MuJoCo model": names[0],
        "MuJoCo model sizes": {size: int(getattr(model, size)) for size in _SIZES},
        "MuJoCo model parts": names[1:],
    }


def save(simulator: Any) -> bytes:
    if mujoco.mj_version() < 320:
        raise SnapshotError(
            f"MuJoCo {mujoco.__version__} cannot copy a simulation's contacts and forces, so its "
            "envs cannot be restored. Upgrade to MuJoCo 3.2 or later."
        )
    is_old_data = mujoco.mj_version() < 324 and isinstance(simulator, mujoco.MjData)
    if is_old_data and not simulator.xquat.any():
        raise SnapshotError(
            f"MuJoCo {mujoco.__version__} crashes when it copies data that was never computed. "
            "Call mj_forward in the env's reset, or upgrade to MuJoCo 3.2.4 or later."
        )
    return pickle.dumps(simulator, 5)  # That of an MjData includes its model.


def prepare(simulator: Any, saved: bytes) -> Callable[[], None]:
    source = pickle.loads(saved)
    model = _model_of(simulator)
    edits = _model_edits(model, _model_of(source))

    def apply() -> None:
        for edit in edits:
            edit()
        if simulator is not model:
            _copy_data(simulator, model, source)

    return apply


def _copy_data(target: Any, model: Any, source: Any) -> None:
    if hasattr(mujoco, "mj_copyData"):
        mujoco.mj_copyData(target, model, source)
    else:  # Older bindings lack it, but the C library that they link to has it.
        copy = ctypes.CDLL(mujoco._functions.__file__).mj_copyData
        copy(*(ctypes.c_void_p(each._address) for each in (target, model, source)))


def _parts_of(model: Any) -> list[Any]:
    return [model, model.opt, model.stat, *(getattr(model.vis, name) for name in _VISUAL_PARTS)]


def _model_edits(model: Any, source: Any) -> list[Callable[[], None]]:
    if model.__getstate__() == source.__getstate__():
        return []
    edits: list[Callable[[], None]] = []
    for live, saved in zip(_parts_of(model), _parts_of(source), strict=True):
        for name in dir(live):
            if name.startswith("_") or name in _LEFT_ALONE:
                continue
            now, then = getattr(live, name), getattr(saved, name)
            if isinstance(now, np.ndarray):
                if now.shape != then.shape:
                    raise SnapshotError(
                        f"The state is of another MuJoCo model: its {name} has shape "
                        f"{then.shape}, and this env's has {now.shape}."
                    )
                edits.append(functools.partial(np.copyto, now, then))
            elif isinstance(now, int | float) and now != then:
                edits.append(functools.partial(setattr, live, name, then))
    return edits
