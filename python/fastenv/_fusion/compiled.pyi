from collections import abc
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

class Guard:
    def member(self, subject: object, name: str, reason: str, /) -> None: ...
    def item(self, subject: dict[str, Any], name: str, reason: str, /) -> None: ...
    def attribute(self, subject: object, name: str, reason: str, /) -> None: ...
    def code(self, function: abc.Callable[..., Any], reason: str, /) -> None: ...
    def violation(self) -> str | None: ...

class Callable:
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class Shortcut(Callable):
    def __init__(
        self, layer: object, method: str, fast: abc.Callable[..., Any], guard: Guard, /
    ) -> None: ...
    @property
    def reason(self) -> str | None: ...
    @property
    def fused_calls(self) -> int: ...

class Overlay(Callable):
    def __init__(
        self,
        replacements: abc.Iterable[tuple[object, str, abc.Callable[..., Any]]],
        target: object,
        method: str,
        /,
    ) -> None: ...

class ThinWrappers(Callable):
    def __init__(
        self,
        conditions: abc.Iterable[tuple[object, str, str]],
        time_limits: abc.Iterable[object],
        inner: object,
        /,
    ) -> None: ...

def mujoco_methods(
    env: object,
    name: str,
    version: int,
    shares_tendons: bool,
    module: object,
    callback_addresses: list[int],
    clock_address: int,
    built_in_clock: int,
    /,
) -> tuple[Callable, Callable]: ...
def sum_of_squares(array: Any, /) -> Any: ...
def norm(array: Any, /) -> Any: ...
def centre_of_mass(masses: Any, positions: Any, /) -> Any: ...

# Atari. A str in place of an image is the reason why Python must do the work.

class Counter:
    NOTHING: Counter
    TIME_LIMIT: Counter
    MONITOR: Counter
    EPISODE_STATISTICS: Counter

_InnerLayers: TypeAlias = abc.Iterable[tuple[object, tuple[str, ...], Counter]] | None
_FindKernel: TypeAlias = abc.Callable[[tuple[int, ...], Any, Any], AreaResize | str]

class AtariEnvStep(Callable):
    def __init__(self, env: object, ale: object, /) -> None: ...

class PreprocessingStep(Callable):
    def __init__(self, wrapper: object, env_step: AtariEnvStep, inner: _InnerLayers, /) -> None: ...

class MaxAndSkipStep(Callable):
    def __init__(self, wrapper: object, env_step: AtariEnvStep, inner: _InnerLayers, /) -> None: ...

class StackStep(Callable):
    def __init__(
        self, wrapper: object, concatenate: object, box: type, concatenate_boxes: object, /
    ) -> None: ...

class PoolAndResize(Callable):
    def __init__(self, wrapper: object, find_kernel: _FindKernel, /) -> None: ...

class Warp(Callable):
    def __init__(self, wrapper: object, find_kernel: _FindKernel, /) -> None: ...

class Shrink(Callable):
    def __init__(self, wrapper: object, find_kernel: _FindKernel, space: object, /) -> None: ...

class Grey(Callable):
    def __init__(self, keeps_axis: bool, /) -> None: ...

class AreaResize:
    def __init__(
        self, height: int, width: int, channels: int, new_height: int, new_width: int, /
    ) -> None: ...
    def apply(self, image: object, /) -> NDArray[np.uint8] | str: ...

def to_opencv_grey(rgb: object, /) -> NDArray[np.uint8] | str: ...
def to_gymnasium_grey(rgb: object, /) -> NDArray[np.uint8] | str: ...
