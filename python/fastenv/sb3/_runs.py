"""Saving a whole training run in one file, and going on from it exactly.

The file is the zip archive that ``model.save`` writes, with more entries under ``fastenv/``.
"""

from __future__ import annotations

import inspect
import io
import json
import os
import random
import zipfile
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.error import ResetNeeded
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnv

from fastenv._api import wrapped
from fastenv._common.errors import SnapshotError
from fastenv._snapshot import atomic, labels
from fastenv._snapshot import file as snapshot_file
from fastenv.sb3 import _overrides

FORMAT_VERSION = 1
_MANIFEST, _STATE = "fastenv/run.json", "fastenv/state.pkl"
_ENVS, _REPLAY_BUFFER = "fastenv/envs.snapshot", "fastenv/replay_buffer.pkl"

# What a VecEnv keeps for its next reset(), which loading a seeded model overwrites.
_PENDING = ("_seeds", "_options", "_seeds_were_drawn", "reset_infos")
_SDE_NOISE = ("exploration_mat", "exploration_matrices")
_SAFE_CALLBACKS = ("on_rollout_start", "on_training_end")
_WHEN = "call it from a callback's _on_rollout_start, or after learn() has run to its end"


def save_run(model: BaseAlgorithm, path: str | os.PathLike[str]) -> None:
    """Saves all that training depends on, so that ``load_run`` can go on exactly from here.

    That is the model with its optimizers and any replay buffer, its envs with their vector
    wrappers, and the global random generators. The file is replaced atomically. Saving changes
    nothing in the run.

    Call it between two rollouts: from a callback's ``_on_rollout_start``, or outside ``learn``.

    Args:
        model: An SB3 or sb3-contrib model whose envs are a ``fastenv.sb3.VecEnv``.
        path: The file's exact name. Missing folders are made, as by ``model.save``. SB3's own
            ``load`` can read the model from it.

    Raises:
        SnapshotError: A rollout or an update is under way, or an env cannot be captured.
    """
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"save_run got {model!r:.80}; give an SB3 model, and then the path")
    if model.env is None:
        raise ValueError("the model has no envs; use model.save(), or give it envs with set_env()")
    callback = _running_callback(model)
    resume = _pending_resume(model)
    generators = _generator_states()
    try:
        envs = wrapped.take_whole(model.env, with_script_streams=True)
    except ResetNeeded:
        if model._last_obs is not None:
            raise
        envs = None  # Training has not begun, and will begin with a reset.
    if callback == "on_rollout_start":
        resume = _rollout_start_state(model, generators)
    state = {
        "class": type(model),
        "device": str(model.device),
        "generators": generators,
        "pending": {name: getattr(model.env.unwrapped, name) for name in _PENDING},
        "rollout start": resume,
    }
    # The first save may be the one at pre-emption, when an error would cost the whole run.
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as file:
        model.save(file, include=["_last_lstm_states"])  # type: ignore[arg-type]
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(_MANIFEST, json.dumps({"version": FORMAT_VERSION}))
            archive.writestr(_STATE, cloudpickle.dumps(state, labels.PICKLE_PROTOCOL))
            if envs is not None:
                with archive.open(_ENVS, "w", force_zip64=True) as section:
                    snapshot_file.write(envs, section)
            if getattr(model, "replay_buffer", None) is not None:
                entry: Any = archive.open(_REPLAY_BUFFER, "w", force_zip64=True)
                with io.BufferedWriter(entry) as writer:
                    model.save_replay_buffer(writer)  # type: ignore[attr-defined]


def load_run(path: str | os.PathLike[str], envs: VecEnv) -> Any:
    """Returns the model that ``save_run`` saved, and puts ``envs`` and the global generators back.

    Go on with ``model.learn(total - model.num_timesteps, reset_num_timesteps=False)``.

    Args:
        path: What ``save_run`` wrote. Like any pickle, it must be trusted.
        envs: Built and wrapped as the saved ones were. They need not have been reset.

    Raises:
        SnapshotError: The file is damaged or foreign, or is of other envs or wrappers.
    """
    wrapped.unwrap(envs)
    with open(path, "rb") as file, _checked_archive(file, path) as archive:
        state = cloudpickle.loads(archive.read(_STATE))
        model = state["class"].load(file, envs, device=state["device"], force_reset=False)
        # Building the model anew has reseeded its action space and zeroed any recurrent state.
        vars(model).update(json_to_data(archive.read("data").decode()), n_envs=envs.num_envs)
        if _ENVS in archive.namelist():
            snapshot = snapshot_file.read(io.BytesIO(archive.read(_ENVS)), path)
            wrapped.restore_whole(model.env, snapshot, with_script_streams=True)
        if _REPLAY_BUFFER in archive.namelist():
            entry: Any = archive.open(_REPLAY_BUFFER)
            with io.BufferedReader(entry) as reader:
                model.load_replay_buffer(reader, truncate_last_traj=False)
    vars(model.env.unwrapped).update(state["pending"])
    if state["rollout start"] is not None:
        _overrides.add(model, "_init_callback", _Resume(model, state["rollout start"]))
    _set_generator_states(state["generators"])
    return model


def _checked_archive(file: Any, path: str | os.PathLike[str]) -> zipfile.ZipFile:
    foreign = SnapshotError(
        f"{path} is truncated, or is not a saved run; copy it again, or give a file that save_run "
        "wrote"
    )
    try:
        archive = zipfile.ZipFile(file)
        damaged = archive.testzip()
    except (zipfile.BadZipFile, OSError, EOFError, NotImplementedError) as error:
        raise foreign from error
    if damaged is not None:
        raise SnapshotError(f"{path} is damaged in {damaged}; copy it again, or use an earlier one")
    if _MANIFEST not in archive.namelist():
        raise foreign
    if (version := json.loads(archive.read(_MANIFEST))["version"]) != FORMAT_VERSION:
        raise SnapshotError(
            f"{path} has run format {version}, and this fastenv reads format {FORMAT_VERSION}; "
            "upgrade fastenv"
        )
    return archive


def _running_callback(model: BaseAlgorithm) -> str | None:
    """The callback method that ``learn`` is in, or None outside it. Refuses any other moment."""
    callback, frame = None, inspect.currentframe()
    while frame is not None:
        name, owner = frame.f_code.co_name, frame.f_locals.get("self")
        if isinstance(owner, BaseCallback) and name.startswith("on_"):
            callback = name
        if owner is model and name in ("collect_rollouts", "train", "learn"):
            if callback not in _SAFE_CALLBACKS:
                raise SnapshotError(f"save_run was called during a rollout or an update; {_WHEN}")
            break
        frame = frame.f_back
    callback = None if frame is None else callback
    if callback != "on_rollout_start" and _was_stopped(model):
        raise SnapshotError(
            "learn() was stopped in the middle of a rollout or an update, from where the run "
            f"cannot go on exactly; {_WHEN}"
        )
    return callback


def _was_stopped(model: BaseAlgorithm) -> bool:
    if model._last_obs is None or not model._total_timesteps or _pending_resume(model):
        return False
    # SB3 updates its progress once the model has taken in all that the envs have done.
    remaining = 1.0 - model.num_timesteps / model._total_timesteps
    return remaining > 0 or model._current_progress_remaining != remaining


def _generator_states() -> dict[str, Any]:
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],  # type: ignore[no-untyped-call]
    }


def _set_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


def _sde_distribution(model: BaseAlgorithm) -> Any:
    return getattr(model, "actor", model.policy).action_dist if model.use_sde else None


def _rollout_start_state(model: BaseAlgorithm, generators: dict[str, Any]) -> dict[str, Any]:
    """What a new ``learn`` disturbs before its first rollout: it resets and redraws the noise."""
    distribution = _sde_distribution(model)
    return {
        "timesteps": model.num_timesteps,
        "generators": generators,
        "action noise": model.action_noise,
        "sde noise": {
            name: getattr(distribution, name).detach() for name in _SDE_NOISE if distribution
        },
    }


def _pending_resume(model: BaseAlgorithm) -> dict[str, Any] | None:
    resume = vars(model).get("_init_callback")
    return resume.state if isinstance(resume, _Resume) else None


class _Resume(BaseCallback):
    """Takes the place of the model's ``_init_callback`` once, to join the next ``learn``."""

    def __init__(self, model: BaseAlgorithm, state: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.state = model, state
        self._is_due = True

    def __call__(self, callback: Any, *args: Any, **kwargs: Any) -> BaseCallback:
        _overrides.remove(self.model, "_init_callback")
        theirs = self.model._init_callback(callback, *args, **kwargs)
        if self.model.num_timesteps != self.state["timesteps"]:  # It starts a new run.
            return theirs
        both = CallbackList([self, theirs])
        both.model = self.model  # Not init_callback(), which would initialize theirs again.
        return both

    def _on_rollout_start(self) -> None:
        if self._is_due:
            self._is_due = False
            _set_generator_states(self.state["generators"])
            if self.model.action_noise is not None:
                vars(self.model.action_noise).update(vars(self.state["action noise"]))
            for name, noise in self.state["sde noise"].items():
                setattr(_sde_distribution(self.model), name, noise.to(self.model.device))

    def _on_step(self) -> bool:
        return True
