"""``accelerate``, and the loop that takes the place of a model's ``collect_rollouts``."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common import on_policy_algorithm

from fastenv.sb3 import _overrides
from fastenv.sb3._accelerate.buffer import plan_buffer
from fastenv.sb3._accelerate.envs import Stepper
from fastenv.sb3._accelerate.policy import plan_policy
from fastenv.sb3._accelerate.recognition import Checks

Model = TypeVar("Model", bound=PPO | A2C)
_METHOD = "collect_rollouts"


def accelerate(model: Model) -> Model:
    """Makes an SB3 model collect its rollouts faster, and learn exactly the same weights.

    Callbacks, their ``locals``, wrappers and logs behave as before. Any part that is customised,
    patched, or from an unchecked SB3 release runs as it is; a model with ``verbose=1`` prints
    which. ``model.save`` writes nothing of fastenv, so call this again after loading.

    Args:
        model: A ``PPO`` or an ``A2C``, over any ``VecEnv``. It is changed in place, and returned.

    Raises:
        TypeError: The model is of another algorithm.
    """
    if not isinstance(model, (PPO, A2C)):
        found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"accelerate cannot help {found}; give it a PPO or A2C model, and train other "
            "algorithms without it"
        )
    current = vars(model).get(_METHOD)
    if current is None:
        _overrides.add(model, _METHOD, _Collector(model))
    elif not isinstance(current, _Collector):
        _warn_of_no_effect(f"this model's {_METHOD} has been patched")
    return model


def _warn_of_no_effect(reason: str) -> None:
    warnings.warn(
        f"accelerate has no effect, and training goes on as before: {reason}", stacklevel=3
    )


class _Plan:
    """The lean or the original code for each part of a step."""

    def __init__(self, model: Any, envs: Any, buffer: Any) -> None:
        self.envs, self._buffer, self._settings = envs, buffer, _torch_settings()
        self.checks = checks = Checks()
        self.is_lean = False
        with checks.part("the loop"):
            checks.require(type(model), "OnPolicyAlgorithm.collect_rollouts")
            self.is_lean = True
        checks.watch(model, "policy", "device")
        self.act = plan_policy(model.policy, envs.num_envs, checks)
        self.step = Stepper(envs, checks).step
        self.add = plan_buffer(buffer, checks)

    def suits(self, envs: Any, buffer: Any) -> bool:
        is_same = envs is self.envs and buffer is self._buffer
        return is_same and self._settings == _torch_settings() and self.checks.still_hold()


def _torch_settings() -> tuple[int, bool]:
    return torch.get_num_threads(), torch.is_autocast_enabled("cpu")


class _Collector:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._plan: _Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model, "_plan": None}  # A copy of the model makes its own plan.

    def _current_plan(self, envs: Any, buffer: Any) -> _Plan:
        old = self._plan
        if old and old.suits(envs, buffer):
            return old
        with torch.inference_mode(False):  # Its tensors must stay writable after that mode ends.
            self._plan = plan = _Plan(self._model, envs, buffer)
        reasons = plan.checks.left_to_sb3
        if reasons != (old.checks.left_to_sb3 if old else []):
            if not plan.is_lean:
                _warn_of_no_effect(reasons[0].partition(": ")[2])
            elif self._model.verbose >= 1:
                for reason in reasons:
                    print(f"fastenv does not accelerate {reason}")
        return plan

    def __call__(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        # A shallow copy of the model holds this object too. Only its callback tells them apart.
        caller = getattr(callback, "model", None)
        model: Any = caller if getattr(caller, _METHOD, None) is self else self._model
        is_lean = model is self._model and self._current_plan(env, rollout_buffer).is_lean
        if not is_lean or model._last_obs is None:
            original = getattr(type(model), _METHOD)
            return original(model, env, callback, rollout_buffer, n_rollout_steps)  # type: ignore[no-any-return]
        # What callbacks see as `locals`, under the names that SB3's loop has for them.
        shown = {
            "self": model,
            "env": env,
            "callback": callback,
            "rollout_buffer": rollout_buffer,
            "n_rollout_steps": n_rollout_steps,
        }
        model.policy.set_training_mode(False)
        rollout_buffer.reset()
        if model.use_sde:
            model.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        plan = self._current_plan(env, rollout_buffer)

        for step in range(n_rollout_steps):
            if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                model.policy.reset_noise(env.num_envs)
            shown["n_steps"] = step
            shown.update(_step(model, plan))
            callback.update_locals(shown.copy())
            if not callback.on_step():
                return False
            # The callback may have patched something.
            plan = self._current_plan(env, rollout_buffer)
            _store(model, plan, shown)

        with torch.no_grad():
            values = model.policy.predict_values(_as_tensor(model, shown["new_obs"]))
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=shown["dones"])
        shown.update(n_steps=n_rollout_steps, values=values)
        callback.update_locals(shown)
        callback.on_rollout_end()
        return True


def _as_tensor(model: Any, observations: Any) -> Any:
    """By the name that SB3's loop uses, which programs patch to convert their observations."""
    return vars(on_policy_algorithm)["obs_as_tensor"](observations, model.device)


def _step(model: Any, plan: _Plan) -> dict[str, Any]:
    """Chooses actions and steps the envs."""
    observations = _as_tensor(model, model._last_obs)
    actions, scores = plan.act(observations)
    sent = actions
    if isinstance(space := model.action_space, spaces.Box):
        is_squashed = model.policy.squash_output
        sent = (
            model.policy.unscale_action(actions)
            if is_squashed
            else actions.clip(space.low, space.high)
        )
    (new_obs, rewards, dones, infos), (values, log_probs) = plan.step(sent, scores)
    model.num_timesteps += plan.envs.num_envs
    return {
        "obs_tensor": observations,
        "actions": actions,
        "values": values,
        "log_probs": log_probs,
        "clipped_actions": sent,
        "new_obs": new_obs,
        "rewards": rewards,
        "dones": dones,
        "infos": infos,
    }


def _store(model: Any, plan: _Plan, shown: dict[str, Any]) -> None:
    """Takes in a step, with any changes that callbacks have made to its arrays and infos."""
    rewards, dones, infos = shown["rewards"], shown["dones"], shown["infos"]
    model._update_info_buffer(infos, dones)
    if isinstance(model.action_space, spaces.Discrete):
        shown["actions"] = shown["actions"].reshape(-1, 1)
    for row in np.asarray(dones).nonzero()[0]:
        final = infos[row].get("terminal_observation")
        if final is not None and infos[row].get("TimeLimit.truncated", False):
            # One at a time, since a batch of them would round differently.
            observation = model.policy.obs_to_tensor(final)[0]
            with torch.no_grad():
                value = model.policy.predict_values(observation)[0]
            rewards[row] += model.gamma * value
            shown.update(terminal_obs=observation, terminal_value=value)
    shown.update(idx=len(dones) - 1, done=dones[-1])
    plan.add(
        model._last_obs,
        shown["actions"],
        rewards,
        model._last_episode_starts,
        shown["values"],
        shown["log_probs"],
    )
    model._last_obs, model._last_episode_starts = shown["new_obs"], dones
