"""The policy's forward pass, split into what decides the actions and what can wait.

Each layer is the torch operation that SB3 would run, on the same operands and device.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import policies, torch_layers
from torch import Tensor, nn

from fastenv.sb3._accelerate.recognition import Checks, Unrecognised
from fastenv.sb3._accelerate.samplers import (
    Draw,
    draw_from,
    draws_alike_on_one_thread,
    plan_sampler,
)
from fastenv.sb3._accelerate.threads import on_one_thread, suits_one_thread

T = TypeVar("T")
Layer = Callable[[Tensor], Tensor]
Scores = Callable[[], tuple[Tensor, Tensor]]
# From observations to actions, and a function that gives their values and log-probabilities.
Act = Callable[[Any], tuple[NDArray[Any], Scores]]


def plan_policy(policy: Any, batch_size: int, checks: Checks) -> Act:
    with checks.part("the policy"):
        return _LeanPolicy(policy, batch_size, checks).act

    def act(observations: Any) -> tuple[NDArray[Any], Scores]:
        with torch.no_grad():
            actions, values, log_probs = policy(observations)
        return actions.cpu().numpy(), lambda: (values, log_probs)

    return act


class _LeanPolicy:
    """Raises ``Unrecognised`` for a policy that it cannot stand in for."""

    def __init__(self, policy: Any, batch_size: int, checks: Checks) -> None:
        checks.require(
            policy, "ActorCriticPolicy.forward", "ActorCriticPolicy._get_action_dist_from_latent"
        )
        checks.require_no_hooks(policy)
        checks.watch_layers(policy, "mlp_extractor", "action_net", "value_net")
        extractor = policy.mlp_extractor
        checks.require(
            extractor,
            "MlpExtractor.forward",
            "MlpExtractor.forward_actor",
            "MlpExtractor.forward_critic",
        )
        checks.require_no_hooks(extractor)
        checks.watch_layers(extractor, "policy_net", "value_net")
        actor = _leaves(checks, extractor.policy_net, policy.action_net)
        critic = _leaves(checks, extractor.value_net, policy.value_net)
        if type(policy.action_net) is not nn.Linear:
            raise Unrecognised("its action_net is not one linear layer")
        self._policy, self._shape = policy, (-1, *policy.action_space.shape)
        *self._actor, self._head = (_function(layer, checks) for layer in actor)
        self._critic = [_function(layer, checks) for layer in critic]
        self._sample = plan_sampler(policy, batch_size, checks)
        self._takes_vectors = _takes_vectors(policy, checks)
        is_on_cpu = policy.action_net.weight.is_cpu
        has_threads = is_on_cpu and torch.get_num_threads() > 1
        self._is_confined = (
            has_threads
            and suits_one_thread(actor, batch_size)
            and suits_one_thread(critic, batch_size)
            and draws_alike_on_one_thread(policy, batch_size)
        )
        # Threads that ran during the envs' step would take the workers' CPUs.
        self._critic_waits = self._is_confined or not has_threads

    def act(self, observations: Any) -> tuple[NDArray[Any], Scores]:
        if self._takes_vectors and observations.ndim == 2:
            for_actor = for_critic = observations.float()
        else:
            with torch.no_grad():
                features = self._policy.extract_features(observations)
            is_shared = self._policy.share_features_extractor
            for_actor, for_critic = (features, features) if is_shared else features
        actions, log_probs = self._call(self._draw, for_actor)

        def scores() -> tuple[Tensor, Tensor]:
            return _run(self._critic, for_critic), log_probs()

        if self._critic_waits:
            return actions.reshape(self._shape), lambda: self._call(scores)
        ready = self._call(scores)
        return actions.reshape(self._shape), lambda: ready

    def _draw(self, features: Tensor) -> Draw:
        latent = _run(self._actor, features)
        # SB3 raises its own error for what the sampler leaves, unless those extremes are valid.
        return self._sample(self._head(latent)) or draw_from(
            self._policy._get_action_dist_from_latent(latent)
        )

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        # torch neither warns nor raises on overflow, so NumPy must not in its place.
        with torch.set_grad_enabled(False), np.errstate(all="ignore"):
            return on_one_thread(function, *args) if self._is_confined else function(*args)


def _takes_vectors(policy: Any, checks: Checks) -> bool:
    """Whether the features are just the observations, as float32."""
    checks.watch(policy, "share_features_extractor")
    checks.watch_layers(policy, "features_extractor")
    space, extractor = policy.observation_space, policy.features_extractor
    is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
    is_flat = type(extractor) is torch_layers.FlattenExtractor
    if not (is_vector and is_flat and policy.share_features_extractor):
        return False
    try:
        checks.require(policy, "ActorCriticPolicy.extract_features")
        checks.require(policies.BaseModel, "BaseModel.extract_features")
        checks.require(policies, "policies.preprocess_obs")
        checks.require(extractor, "FlattenExtractor.forward")
        checks.require_no_hooks(extractor)
        checks.watch_layers(extractor, "flatten")
        _require_own_forward(extractor.flatten, checks)
    except Unrecognised:
        return False
    # Another base class could come between the two halves of extract_features.
    definers = [each for each in type(policy).__mro__ if "extract_features" in vars(each)]
    is_direct = definers == [policies.ActorCriticPolicy, policies.BaseModel]
    return is_direct and type(extractor.flatten) is nn.Flatten


def _leaves(checks: Checks, *networks: Any) -> list[nn.Module]:
    """The layers in their order. All are torch's own, and draw no random numbers."""
    layers = []
    for network in networks:
        kind = type(network)
        _require_own_forward(network, checks)
        is_activation = kind.__module__ == nn.Tanh.__module__ and kind is not nn.RReLU
        if kind is nn.Sequential:
            checks.watch_layers(network, *network._modules)
            checks.watch_size(network._modules)
            layers += _leaves(checks, *network._modules.values())
        elif kind in (nn.Linear, nn.Identity) or is_activation:
            _require_torch_functions(network, checks)
            layers.append(network)
        else:
            raise Unrecognised(f"it has a {kind.__name__} layer")
    return layers


def _require_own_forward(module: nn.Module, checks: Checks) -> None:
    checks.require_no_hooks(module)
    home = getattr(checks.method(module, "forward"), "__globals__", {}).get("__name__")
    if home != type(module).__module__:
        raise Unrecognised(f"{type(module).__name__}.forward is inherited or patched")


def _function(layer: nn.Module, checks: Checks) -> Layer:
    if type(layer) is nn.Linear:
        if not layer._parameters.keys() >= {"weight", "bias"}:
            raise Unrecognised("the weight or bias of a linear layer is not a parameter")
        checks.watch(layer, "_parameters")
        checks.watch(layer._parameters, "weight", "bias")
        linear, weight, bias = nn.functional.linear, layer.weight, layer.bias
        return lambda tensor: linear(tensor, weight, bias)
    return torch.tanh if type(layer) is nn.Tanh else layer.forward


def _require_torch_functions(layer: nn.Module, checks: Checks) -> None:
    """A patched one could draw random numbers, which the critic would then do out of turn."""
    for name in type(layer).forward.__code__.co_names:
        for module in torch, nn.functional:
            if inspect.isroutine(function := vars(module).get(name)):
                checks.watch(module, name)
                if not getattr(function, "__globals__", vars(torch))["__name__"].startswith(
                    "torch"
                ):
                    raise Unrecognised(f"{module.__name__}.{name} has been patched")


def _run(layers: list[Layer], tensor: Tensor) -> Tensor:
    for layer in layers:
        tensor = layer(tensor)
    return tensor
