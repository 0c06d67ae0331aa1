"""Trains with and without `accelerate` on a torch device that is not the CPU, and compares.

The device computes on the CPU. Like a GPU it has its own generator, refuses to mix its tensors
with the CPU's, and gives none to NumPy. It cannot be removed again, so this runs as a script.
"""

import contextlib
import warnings
from functools import partial

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import fastenv.sb3
from trainees import ACTIONS, IMAGE, MIXED, VECTOR, assert_trains_alike, build, noise

_setup_privateuseone_for_python_backend("second")
torch.autograd.set_multithreading_enabled(False)
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "You are trying to run .* on the GPU")
DEVICE = torch.device("second:0")
GENERATOR = torch.Generator()


@contextlib.contextmanager
def own_generator():
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    yield
    GENERATOR.set_state(torch.get_rng_state())
    torch.set_rng_state(cpu_state)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, dict(kwargs or {})
        on_cpu = [x for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor and x.ndim]
        if on_cpu and name not in ("copy_", "index"):
            raise RuntimeError(f"{name} got tensors on two devices")
        goes_to_cpu = kwargs.pop("device", None) == torch.device("cpu")
        held_args, held_kwargs = tree_map_only(cls, lambda each: each.held, (args, kwargs))
        draws = torch.Tag.nondeterministic_seeded in operation.tags
        with own_generator() if draws else contextlib.nullcontext():
            result = operation(*held_args, **held_kwargs)
        if name.endswith("_") and operation._schema.is_mutable:
            return args[0]
        return result if goes_to_cpu else tree_map_only(torch.Tensor, cls, result)


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def empty(size, *, dtype=None, **_):
    return OnDevice(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, *, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def model_on_device(**settings):
    GENERATOR.manual_seed(0)
    model = build(vec_env_cls=partial(fastenv.sb3.VecEnv, workers=1), device=DEVICE, **settings)
    assert not model.policy.action_net.weight.is_cpu
    return model


CASES = [
    *({"env": noise(VECTOR, actions), "wrap": VecNormalize} for actions in ACTIONS),
    {"env": noise(IMAGE), "wrap": partial(VecFrameStack, n_stack=4), "policy": "CnnPolicy"},
    {"env": noise(MIXED), "algorithm": A2C},
]
for case in CASES:
    assert_trains_alike(partial(model_on_device, **case))
    print("trained alike")
