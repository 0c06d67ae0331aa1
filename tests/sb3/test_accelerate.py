"""``accelerate`` against SB3's own loop: weights, logs, callbacks' locals and wrappers' state."""

import copy
import gc
import os
import signal
import subprocess
import sys
import weakref
import zipfile
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common import distributions, on_policy_algorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations
from threadpoolctl import threadpool_limits
from torch import nn

from compare import assert_same
from fastenv.sb3 import VecEnv, accelerate, load_run, save_run
from rigs import run_script
from trainees import (
    ACTIONS,
    IMAGE,
    MIXED,
    VECTOR,
    Noise,
    assert_trains_alike,
    build,
    end_state,
    noise,
    outcome,
)

in_workers = partial(VecEnv, workers=2)
in_process = partial(VecEnv, workers=0)
stack = partial(VecFrameStack, n_stack=3)


@pytest.fixture(autouse=True)
def one_thread():
    """A second thread only spins, on networks this small."""
    with threadpool_limits(1, "openmp"):
        yield


@pytest.fixture
def left_to_sb3(capsys):
    def parts():
        start = "fastenv does not accelerate "
        lines = capsys.readouterr().out.splitlines()
        return [line.removeprefix(start).split(":")[0] for line in lines if line.startswith(start)]

    return parts


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize(("algorithm", "vec_env_cls"), [(PPO, in_process), (A2C, DummyVecEnv)])
def test_every_action_space(algorithm, vec_env_cls, actions, left_to_sb3):
    assert_trains_alike(
        partial(build, noise(VECTOR, actions), VecNormalize, vec_env_cls, algorithm)
    )
    assert left_to_sb3() == []


CHANNELS_FIRST = spaces.Box(0, 255, (2, 36, 36), np.uint8)
COLOUR = spaces.Box(0, 255, (36, 36, 3), np.uint8)
LEAN = {
    "workers": {"vec_env_cls": in_workers, "wrap": VecNormalize},
    "SubprocVecEnv": {"vec_env_cls": partial(SubprocVecEnv, start_method="fork")},
    "one env": {"n_envs": 1, "wrap": lambda envs: VecNormalize(VecFrameStack(envs, 1))},
    "many envs": {"n_envs": 19, "wrap": VecNormalize, "env": noise(spaces.Box(-1, 1, (1,)))},
    "float64": {"env": noise(spaces.Box(-9, 9, (2, 3), np.float64)), "wrap": VecNormalize},
    "integers": {"env": noise(spaces.Box(-9, 9, (4,), np.int16)), "wrap": VecNormalize},
    "clipped": {"wrap": partial(VecNormalize, clip_obs=0.5, clip_reward=0.3, gamma=0.5)},
    "frozen": {"wrap": partial(VecNormalize, training=False)},
    "rewards only": {"wrap": partial(VecNormalize, norm_obs=False)},
    "observations only": {"wrap": partial(VecNormalize, norm_reward=False)},
    "stacked, then normalized": {"wrap": lambda envs: VecNormalize(stack(envs))},
    "normalized, then stacked": {"wrap": lambda envs: stack(VecNormalize(envs))},
    "over another wrapper": {"wrap": lambda envs: VecNormalize(VecCheckNan(stack(envs)))},
    "discrete observations": {"env": noise(spaces.Discrete(4))},
    "multi-discrete observations": {"env": noise(spaces.MultiDiscrete([2, 3]))},
    "grey": {"env": noise(IMAGE, "discrete"), "wrap": stack, "policy": "CnnPolicy"},
    "colour": {
        "env": noise(COLOUR),
        "wrap": stack,
        "policy": "CnnPolicy",
        "vec_env_cls": in_workers,
    },
    "channels first": {"env": noise(CHANNELS_FIRST), "wrap": stack, "policy": "CnnPolicy"},
    "transposed, then stacked": {
        "env": noise(COLOUR),
        "wrap": lambda envs: stack(VecTransposeImage(envs)),
        "policy": "CnnPolicy",
    },
    "not transposed": {"env": noise(IMAGE), "wrap": partial(VecTransposeImage, skip=True)},
    "dict": {
        "env": noise(MIXED),
        "wrap": lambda envs: VecNormalize(stack(envs), norm_obs_keys=["vector"]),
        "vec_env_cls": in_process,
    },
    "dict with a discrete key": {
        "env": noise(spaces.Dict(goal=spaces.Discrete(3), vector=VECTOR)),
        "wrap": partial(VecNormalize, norm_obs=False),
    },
    "other layers": {
        "policy_kwargs": {
            "net_arch": {"pi": [], "vf": [7]},
            "activation_fn": nn.PReLU,
            "share_features_extractor": False,
        }
    },
}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("name", LEAN)
def test_observations_wrappers_and_policies(name, left_to_sb3):
    assert_trains_alike(partial(build, **LEAN[name]))
    assert left_to_sb3() == []


@pytest.mark.old_releases
def test_the_code_that_it_replaces_does_not_run():
    replaced = [
        OnPolicyAlgorithm.collect_rollouts,
        ActorCriticPolicy.forward,
        RolloutBuffer.add,
        RunningMeanStd.update,
        StackedObservations.update,
        VecNormalize.step_wait,
        VecTransposeImage.step_wait,
    ]

    def called(prepare):
        model = build(noise(IMAGE), lambda envs: VecNormalize(stack(envs), norm_obs=False))
        codes = set()
        sys.setprofile(lambda frame, *_: codes.add(frame.f_code))
        try:
            prepare(model).learn(1)
        finally:
            sys.setprofile(None)
        return [function for function in replaced if function.__code__ in codes]

    assert called(lambda model: model) == replaced
    assert called(accelerate) == []


@pytest.mark.parametrize(
    ("actions", "n_envs", "width"), [("box", 16, 64), ("discrete", 3, 64), ("box", 40, 256)]
)
def test_with_several_torch_threads(actions, n_envs, width):
    def count_threads(callback):
        assert torch.get_num_threads() == 2

    settings = {"n_envs": n_envs, "n_steps": 2, "policy_kwargs": {"net_arch": [width] * 2}}
    make = partial(build, noise(VECTOR, actions), batch_size=2 * n_envs, **settings)
    with threadpool_limits(2, "openmp"):
        assert_trains_alike(make, count_threads)


def test_a_torch_that_samples_in_another_way(monkeypatch, left_to_sb3):
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.sample() * 2)
    assert_trains_alike(build)
    assert left_to_sb3() == ["sampling"]


@pytest.mark.slow
def test_a_policy_on_another_device(tmp_path):
    output = run_script(tmp_path, "import second_device")
    assert output.count("trained alike") == len(ACTIONS) + 2
    assert "does not accelerate" not in output


def test_a_model_is_freed():
    model = weakref.ref(accelerate(build(wrap=VecNormalize)).learn(1))
    gc.collect()
    assert model() is None


class Scribbling(Noise):
    def step(self, action):
        result = super().step(action)
        action[...] = 0
        return result


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, in_process])
def test_an_env_that_edits_its_action(vec_env_cls):
    env = partial(Scribbling, VECTOR, ACTIONS["multi-discrete"])
    assert_trains_alike(partial(build, env, vec_env_cls=vec_env_cls))


# Callbacks


def edit_locals(callback):
    shown = callback.locals
    shown["rewards"] *= 2
    shown["new_obs"][0] = 0.25
    shown["values"] += 1
    shown["infos"][1]["TimeLimit.truncated"] = False
    shown["log_probs"] = None  # Rebinding a name has no effect on the loop.


def edit_model(callback):
    callback.model.policy.log_std.data -= 0.1
    callback.model.gamma *= 0.9
    callback.model.env.training = callback.n_calls % 3 == 0
    callback.model.env.obs_rms = callback.model.env.obs_rms.copy()


def read_distribution(callback):
    callback.seen.append(callback.model.policy.action_dist.entropy().numpy())


def use_envs_and_policy(callback):
    callback.model.env.step(callback.model.predict(callback.model.env.reset())[0])


def set_plain_weights(callback):
    layer = callback.model.policy.action_net
    weight = layer.weight.detach() + 0.1
    del layer.weight
    layer.weight = weight


def stop_early(callback):
    return callback.n_calls < 11


@pytest.mark.parametrize(
    "meddle",
    [
        edit_locals,
        edit_model,
        read_distribution,
        use_envs_and_policy,
        set_plain_weights,
        stop_early,
    ],
)
def test_a_callback_has_the_same_effect(meddle):
    assert_trains_alike(partial(build, Noise, lambda e: VecNormalize(stack(e)), in_process), meddle)


def test_the_distribution_of_discrete_actions_can_be_read():
    assert_trains_alike(partial(build, noise(VECTOR, "discrete")), read_distribution)


def test_sb3s_own_callbacks(tmp_path):
    def run(prepare, folder):
        model = prepare(build(wrap=VecNormalize))
        evaluation = EvalCallback(build(wrap=VecNormalize).env, eval_freq=5, n_eval_episodes=2)
        model.learn(48, [evaluation, CheckpointCallback(11, folder, save_vecnormalize=True)])
        saved = (folder / "rl_model_vecnormalize_33_steps.pkl").read_bytes()
        return end_state(model), evaluation.last_mean_reward, b"fastenv" in saved

    assert_same(run(accelerate, tmp_path / "ours"), run(lambda model: model, tmp_path / "theirs"))


# What is left to SB3


class Greedy(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(obs, deterministic=True)


class Jitter(nn.Module):
    def forward(self, tensor):
        return tensor + torch.rand_like(tensor)


class JitteryFeatures(FlattenExtractor):
    def forward(self, observations):
        return observations + torch.rand_like(observations)


class HalvingBuffer(RolloutBuffer):
    def add(self, obs, action, reward, *rest):
        super().add(obs, action, reward / 2, *rest)


class Shifted(VecNormalize):
    def _normalize_obs(self, obs, obs_rms):
        return super()._normalize_obs(obs, obs_rms) + 1


class Repeating(VecNormalize):
    def step(self, actions):
        super().step(actions)
        return super().step(actions)


class Reusing(VecEnvWrapper):
    """Overwrites the last observations as soon as the next step begins."""

    def reset(self):
        self.last = self.venv.reset()
        return self.last

    def step_async(self, actions):
        self.last[...] = 0
        self.venv.step_async(actions)

    def step_wait(self):
        self.last, *rest = self.venv.step_wait()
        return self.last, *rest


CUSTOM = {
    "policy": ({"policy": Greedy}, ["the policy"]),
    "layer": ({"policy_kwargs": {"activation_fn": Jitter}}, ["the policy"]),
    "features": ({"policy_kwargs": {"features_extractor_class": JitteryFeatures}}, []),
    "gSDE": ({"use_sde": True, "sde_sample_freq": 3}, ["the policy"]),
    "squashed": ({"use_sde": True, "policy_kwargs": {"squash_output": True}}, ["the policy"]),
    "buffer": ({"rollout_buffer_class": HalvingBuffer}, ["the rollout buffer"]),
    "wrapper": ({"wrap": Shifted}, ["Shifted"]),
    "step": ({"wrap": Repeating}, ["the envs"]),
    "step_async": ({"wrap": Reusing}, []),
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_code_runs_as_it_is(name, left_to_sb3):
    settings, parts = CUSTOM[name]
    assert_trains_alike(partial(build, vec_env_cls=in_process, **settings))
    assert left_to_sb3() == parts


def double_first(function):
    return lambda first, *rest: function(first * 2, *rest)


def replace_hooks(model, _):
    model.policy.value_net._forward_hooks = OrderedDict()
    model.policy.value_net.register_forward_hook(lambda *a: a[2] + 1)


PATCHES = {
    "new table of hooks": replace_hooks,
    "layer built again": lambda model, _: model.policy.value_net.__init__(64, 1),
    "network built again": lambda model, _: model.policy.mlp_extractor.__init__(5, [64], nn.ReLU),
    "flatten's forward": lambda model, patch: patch(
        model.policy.features_extractor.flatten, "forward", torch.sin
    ),
    "float64 log_std": lambda model, _: setattr(
        model.policy.log_std, "data", torch.tensor(np.log([0.5, 0.4, 0.3]))
    ),
    "hook": lambda model, _: model.policy.value_net.register_forward_hook(lambda *a: a[2] + 1),
    "new layer": lambda model, _: model.policy.mlp_extractor.policy_net.append(nn.ReLU()),
    "named layer": lambda model, _: model.policy.mlp_extractor.value_net.add_module("x", nn.ReLU()),
    "flatten": lambda model, _: setattr(model.policy.features_extractor, "flatten", nn.Tanh()),
    "tensors": lambda _, patch: patch(
        on_policy_algorithm, "obs_as_tensor", double_first(on_policy_algorithm.obs_as_tensor)
    ),
    "Normal": lambda _, patch: patch(distributions, "Normal", double_first(distributions.Normal)),
    "log_prob": lambda _, patch: patch(distributions.Normal, "log_prob", lambda _, value: -value),
    "sum": lambda _, patch: patch(distributions, "sum_independent_dims", lambda x: x.mean(1)),
    "linear": lambda _, patch: patch(nn.functional, "linear", double_first(nn.functional.linear)),
    "tanh": lambda _, patch: patch(torch, "tanh", lambda x: x.sin() + torch.rand(1)),
    "relu": lambda model, patch: (
        model.policy.mlp_extractor.value_net.append(nn.ReLU()),
        patch(nn.functional, "relu", lambda x, inplace: x + torch.rand(1)),
    ),
    "rewards": lambda model, patch: patch(
        model.env, "normalize_reward", lambda _: model.env.returns.astype(np.float32)
    ),
    "other layer": lambda model, _: setattr(model.policy, "action_net", nn.Linear(64, 3)),
    "policy": lambda model, patch: patch(
        model.policy, "forward", double_first(model.policy.forward)
    ),
    "wrapper": lambda model, patch: patch(model.env, "normalize_obs", lambda obs: obs),
    "class": lambda _, patch: patch(RunningMeanStd, "update", lambda self, batch: None),
    "distribution": lambda _, patch: patch(
        DiagGaussianDistribution,
        "proba_distribution",
        lambda self, mean, _: (
            vars(self).update(distribution=torch.distributions.Normal(mean, 3)) or self
        ),
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_in_the_middle_of_a_rollout_takes_effect(name):
    def run(prepare):
        with pytest.MonkeyPatch.context() as patcher:

            def meddle(callback):
                if callback.n_calls == 3:
                    PATCHES[name](callback.model, patcher.setattr)

            return outcome(prepare(build(wrap=VecNormalize)), meddle)

    assert_same(run(accelerate), run(lambda model: model))


def test_a_normalizer_whose_unused_statistics_were_dropped():
    def wrap(envs):
        envs = VecNormalize(envs, norm_obs=False)
        envs.obs_rms = None
        return envs

    assert_trains_alike(partial(build, wrap=wrap))


def test_training_after_a_rollout_in_inference_mode():
    def run(prepare):
        model = prepare(build())
        callback = model._setup_learn(24)[1]
        with torch.inference_mode():
            model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
        return outcome(model)

    assert_same(run(accelerate), run(lambda model: model))


class ExtraAxis(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()[:, None]

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations[:, None], *rest


def test_observations_with_an_axis_that_their_space_lacks():
    assert_trains_alike(partial(build, wrap=ExtraAxis, n_envs=1))


class OwnLoop(PPO):
    def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
        torch.rand(1)
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)


def test_an_unknown_loop_runs_as_it_is_with_a_warning():
    with pytest.warns(UserWarning, match="no effect.*OwnLoop.collect_rollouts") as caught:
        assert_trains_alike(partial(build, algorithm=OwnLoop))
    assert len(caught) == 1


def test_a_loop_that_was_patched_on_the_model_is_kept():
    model = build()
    model.collect_rollouts = patched = partial(PPO.collect_rollouts, model)
    with pytest.warns(UserWarning, match="no effect.*patched"):
        assert accelerate(model).collect_rollouts is patched


@pytest.mark.parametrize("algorithm", [DQN, TRPO, MaskablePPO, RecurrentPPO])
def test_other_algorithms_are_refused_by_name(algorithm):
    model = algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", "CartPole-v1")
    with pytest.raises(TypeError, match=f"cannot help {algorithm.__name__}; give it a PPO or A2C"):
        accelerate(model)


# Failures


@pytest.mark.parametrize(
    ("actions", "parameter", "value"),
    [
        *((actions, "action_net.bias", np.nan) for actions in ACTIONS),
        ("discrete", "action_net.bias", np.inf),
        ("box", "log_std", np.nan),
        ("box", "log_std", -200),
    ],
)
def test_a_diverged_policy_raises_sb3s_error(actions, parameter, value):
    model = accelerate(build(noise(VECTOR, actions)))
    model.policy.get_parameter(parameter).data[0] = value
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        model.learn(1)
    assert model.num_timesteps == 0


def test_training_goes_on_after_ctrl_c_while_the_envs_step(monkeypatch):
    def interrupt(self, actions):
        monkeypatch.undo()
        os.kill(os.getpid(), signal.SIGINT)

    model = accelerate(build(noise(VECTOR, "multi-binary"), vec_env_cls=in_workers))
    monkeypatch.setattr(torch.distributions.Bernoulli, "log_prob", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(24)
    assert model.learn(24, reset_num_timesteps=False).num_timesteps == 24
    model.env.close()


# Saving and copying


def test_a_saved_model_has_nothing_of_fastenv(tmp_path):
    def saved(model, name):
        model.learn(24).save(tmp_path / name)
        with zipfile.ZipFile(tmp_path / name) as archive:
            return [line.split(b":")[0] for line in archive.read("data").splitlines()]

    assert saved(accelerate(accelerate(build())), "ours.zip") == saved(build(), "theirs.zip")
    script = (
        "import sys; sys.modules['fastenv'] = None\n"
        "from stable_baselines3 import PPO; print(PPO.load('ours.zip').num_timesteps)"
    )
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "24\n"


def test_a_run_resumes_exactly(tmp_path):
    make = partial(build, Noise, VecNormalize, in_process)
    expected = end_state(make().learn(72))

    class Saver(CheckpointCallback):
        def _on_rollout_start(self):
            if self.model.num_timesteps == 24:
                save_run(self.model, tmp_path / "run.zip")

    assert_same(end_state(accelerate(make()).learn(72, Saver(999, tmp_path))), expected)
    model = accelerate(load_run(tmp_path / "run.zip", make().env))
    assert_same(end_state(model.learn(48, reset_num_timesteps=False)), expected)


def test_a_shallow_copy_collects_for_itself():
    def run(prepare):
        model = prepare(build())
        return outcome(copy.copy(model)), model.num_timesteps

    assert_same(run(accelerate), run(lambda model: model))


def test_a_copy_and_new_envs_are_followed():
    def run(prepare):
        model = prepare(build(noise(VECTOR, "discrete"))).learn(24)
        del model.policy.action_dist.distribution, model._logger  # Neither can be copied.
        twin = copy.deepcopy(model).learn(24)
        model.set_env(build(noise(VECTOR, "discrete"), VecNormalize).env)
        return end_state(twin), outcome(model)

    assert_same(run(accelerate), run(lambda model: model))
