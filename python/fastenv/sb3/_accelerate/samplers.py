"""Draws actions from the policy's output exactly as its distribution would, in fewer torch calls.

Between env steps the CPU's caches are cold, and each torch call costs many times its arithmetic.
Adding, multiplying and dividing round the same way everywhere, so on the CPU NumPy does those.
Random draws, sums, exp and log stay with torch. A sampler that relies on how torch composes its
operations is tried against SB3 first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from stable_baselines3.common import distributions as sb3
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from fastenv.sb3._accelerate.recognition import Checks, Unrecognised
from fastenv.sb3._accelerate.threads import on_one_thread

# Actions, and a function that gives their log-probabilities.
Draw = tuple[NDArray[Any], Callable[[], Tensor]]
# Gives None, and draws nothing, for parameters that SB3 may refuse or treat in another way.
Sampler = Callable[[Tensor], Draw | None]

_LOG_SQRT_TAU = np.float32(math.log(math.sqrt(math.tau)))
_TRIALS = 8
_TORCH_CLASSES: dict[type, type] = {
    sb3.DiagGaussianDistribution: Normal,
    sb3.CategoricalDistribution: Categorical,
    sb3.MultiCategoricalDistribution: Categorical,
    sb3.BernoulliDistribution: Bernoulli,
}


def plan_sampler(policy: Any, batch_size: int, checks: Checks) -> Sampler:
    """Raises ``Unrecognised``."""
    kind = type(policy.action_dist)
    if kind not in _GENERAL:
        raise Unrecognised(f"it samples from a {kind.__name__}")
    checks.watch(policy, "action_dist")
    methods = [f"{kind.__name__}.{name}" for name in ("proba_distribution", "sample", "log_prob")]
    checks.require(policy.action_dist, "Distribution.get_actions", *methods)
    _require_torch_distribution(_TORCH_CLASSES[kind], checks)
    weight = policy.action_net.weight
    is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if kind in _ON_CPU and weight.is_cpu and is_float32:
        shape, stand_in = (batch_size, len(weight)), _stand_in(policy)
        if _agrees(_ON_CPU[kind](stand_in, shape), stand_in, shape):
            return _ON_CPU[kind](policy, shape)
        checks.left_to_sb3.append("sampling: this release of torch computes it in another way")
    return partial(_sample, _GENERAL[kind], policy)


def _require_torch_distribution(torch_class: type, checks: Checks) -> None:
    """SB3 must build torch's own class. A later patch of it, or of SB3's sum, means a new trial."""
    name = torch_class.__name__
    checks.watch(sb3, name, "sum_independent_dims")
    if vars(sb3)[name] is not torch_class:
        raise Unrecognised(f"{sb3.__name__}.{name} has been patched")
    for method in "__init__", "sample", "rsample", "log_prob":
        checks.of_class(torch_class, method)


def draw_from(action_dist: Any) -> Draw:
    drawn = action_dist.sample()
    # A copy, since an env may edit its action before the log-probability is taken.
    return drawn.cpu().numpy().copy(), lambda: action_dist.log_prob(drawn)


# On any device: torch's own distributions, with one check in place of their many.


def _sample(build: Callable[[Any, Tensor], Any], policy: Any, parameters: Tensor) -> Draw | None:
    if not math.isfinite(parameters.sum().item()) or (built := build(policy, parameters)) is None:
        return None
    policy.action_dist.distribution = built
    return draw_from(policy.action_dist)


def _normal(policy: Any, means: Tensor) -> Normal | None:
    deviations = policy.log_std.exp()
    if not deviations.min().item() > 0:
        return None
    return Normal(means, torch.ones_like(means) * deviations, validate_args=False)


def _categoricals(policy: Any, logits: Tensor) -> list[Categorical]:
    parts = torch.split(logits, list(policy.action_dist.action_dims), dim=1)
    return [Categorical(logits=part, validate_args=False) for part in parts]


_GENERAL: dict[type, Callable[[Any, Tensor], Any]] = {
    sb3.DiagGaussianDistribution: _normal,
    sb3.CategoricalDistribution: lambda _, logits: Categorical(logits=logits, validate_args=False),
    sb3.MultiCategoricalDistribution: _categoricals,
    sb3.BernoulliDistribution: lambda _, logits: Bernoulli(logits=logits, validate_args=False),
}


# On the CPU, in float32.


def _like(template: Any, **tensors: Tensor) -> Any:
    """The distribution of this step, which callbacks can read from ``policy.action_dist``."""
    made = object.__new__(type(template))
    made.__dict__ = vars(template) | tensors
    return made


class _Gaussian:
    def __init__(self, policy: Any, shape: tuple[int, int]) -> None:
        self._policy = policy
        self._noise = torch.zeros(shape, dtype=torch.float32, device="cpu")
        self._noise_array = self._noise.numpy()
        self._log_std = b""

    def __call__(self, parameters: Tensor) -> Draw | None:
        policy, means = self._policy, parameters.numpy()
        if (log_std := policy.log_std.detach().numpy().tobytes()) != self._log_std:
            normal = _normal(policy, self._noise)
            # A log_std set from NumPy may be float64, which the trials do not cover.
            if normal is None or normal.scale.dtype != torch.float32:
                return None
            self._log_std, self._template = log_std, normal
            self._scale, self._log_scale = normal.scale.numpy(), normal.scale.log().numpy()
            self._minus_twice_variance = -2 * (self._scale * self._scale)
        if not math.isfinite(np.add.reduce(means, None)):
            return None
        policy.action_dist.distribution = _like(self._template, loc=parameters)
        self._noise.normal_()
        actions = means + self._noise_array * self._scale
        errors = actions - means

        def log_probs() -> Tensor:
            terms = errors * errors / self._minus_twice_variance - self._log_scale - _LOG_SQRT_TAU
            return torch.from_numpy(terms).sum(1)

        return actions, log_probs


class _Categorical:
    def __init__(self, policy: Any, shape: tuple[int, int]) -> None:
        self._action_dist = policy.action_dist
        self._scratch = torch.zeros(shape, dtype=torch.float32, device="cpu")
        self._array = self._scratch.numpy()
        self._rows = np.arange(shape[0])
        self._template = Categorical(logits=self._scratch, validate_args=False)

    def __call__(self, parameters: Tensor) -> Draw | None:
        logits = parameters.numpy()
        if not math.isfinite(np.add.reduce(logits, None)):
            return None
        largest = np.maximum.reduce(logits, 1, keepdims=True)
        np.subtract(logits, largest, self._array)
        normalized = logits - (self._scratch.exp_().sum(1, True).log_().numpy() + largest)
        tensor = torch.from_numpy(normalized)
        probs = tensor.softmax(1)
        self._action_dist.distribution = _like(
            self._template, logits=tensor, _param=tensor, probs=probs
        )
        # Each action has an exponential waiting time at its own rate, and the earliest is taken.
        self._scratch.exponential_()
        actions = (probs.numpy() / self._array).argmax(1)
        chosen = normalized[self._rows, actions]
        return actions, lambda: torch.from_numpy(chosen)


_ON_CPU: dict[type, Callable[[Any, tuple[int, int]], Sampler]] = {
    sb3.DiagGaussianDistribution: _Gaussian,
    sb3.CategoricalDistribution: _Categorical,
}


# Trials on random parameters. They change neither the policy nor the generator.


def draws_alike_on_one_thread(policy: Any, batch_size: int) -> bool:
    stand_in = _stand_in(policy)
    shape = batch_size, policy.action_net.out_features
    return _agrees(partial(on_one_thread, _as_sb3, stand_in), stand_in, shape)


def _stand_in(policy: Any) -> Any:
    return SimpleNamespace(action_dist=copy(policy.action_dist))


def _as_sb3(policy: Any, parameters: Tensor) -> Draw:
    is_gaussian = isinstance(policy.action_dist, sb3.DiagGaussianDistribution)
    policy.action_dist.proba_distribution(parameters, *([policy.log_std] if is_gaussian else []))
    actions, log_probs = draw_from(policy.action_dist)
    ready = log_probs()
    return actions, lambda: ready


def _agrees(sampler: Sampler, stand_in: Any, shape: tuple[int, int]) -> bool:
    """Whether actions, log-probabilities and the generator's next state are all SB3's."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), np.errstate(all="ignore"):
        for _ in range(_TRIALS):
            parameters = 3 * torch.randn(shape, dtype=torch.float32, device="cpu")
            stand_in.log_std = parameters[0] / 3
            before = torch.get_rng_state()
            found = _outcome(sampler(parameters))
            torch.set_rng_state(before)
            if found != _outcome(_as_sb3(stand_in, parameters)):
                return False
    return True


def _outcome(draw: Draw | None) -> list[bytes]:
    arrays = [draw[0], draw[1]().numpy()] if draw else []
    return [array.tobytes() for array in (*arrays, torch.get_rng_state().numpy())]
