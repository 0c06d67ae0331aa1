"""Keeps small layers on the calling thread, where that leaves every bit of their output as it is.

torch shares even a 64 by 64 layer among its OpenMP threads. That costs more than the layer, and
the threads then spin on the CPUs that the envs' workers need.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn

T = TypeVar("T")

_MOST_PRODUCTS = 2**21  # In one layer. A larger one gains from its threads.
_TRIALS = 8


@functools.cache
def _runtimes() -> list[Any]:
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)


def on_one_thread(function: Callable[..., T], *args: Any) -> T:
    """``torch.set_num_threads`` would also change MKL's settings, for good."""
    runtimes = _runtimes()
    counts = [runtime.get_num_threads() for runtime in runtimes]
    try:
        for runtime in runtimes:
            runtime.set_num_threads(1)
        return function(*args)
    finally:
        for runtime, count in zip(runtimes, counts, strict=True):
            runtime.set_num_threads(count)


def suits_one_thread(layers: Iterable[nn.Module], batch_size: int) -> bool:
    """Whether the layers are small, and give the same bits on one thread as on torch's own number.

    The order of a kernel's sums follows from shapes and threads, and not from the values. So
    random values show whether it has changed.
    """
    generator = torch.Generator()

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    width = 0  # Of the next layer's input.
    for layer in layers:
        function: Callable[[Tensor], Tensor] = layer.forward
        if isinstance(layer, nn.Linear):
            weight, width = layer.weight, layer.in_features
            is_usual = weight.dtype == torch.float32 and weight.is_contiguous()
            if not is_usual or batch_size * weight.numel() > _MOST_PRODUCTS:
                return False
            bias = None if layer.bias is None else random(layer.out_features)
            weight = random(*weight.shape)
            function = functools.partial(nn.functional.linear, weight=weight, bias=bias)
        elif not width:
            return False
        for _ in range(_TRIALS):
            batch = random(batch_size, width)
            with torch.no_grad():
                output = function(batch.clone())  # An activation may work in place.
                if not torch.equal(output, on_one_thread(function, batch)):
                    return False
        width = output.shape[1]
    return True
