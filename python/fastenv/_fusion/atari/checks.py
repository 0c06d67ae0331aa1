"""Checks the compiled image functions against the installed OpenCV and NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastenv._fusion import compiled
from fastenv._fusion.code import NotFused

Image = NDArray[np.uint8]

_SCREEN = (210, 160)


def find_resize_kernel(
    shape: tuple[int, ...], width: Any, height: Any
) -> compiled.AreaResize | str:
    """A kernel that agrees with OpenCV's area resize, or the reason why there is none."""
    if not all(type(each) is int or isinstance(each, np.integer) for each in (width, height)):
        return "its size is not a pair of integers"
    return _checked_resize(shape, int(width), int(height))


@functools.lru_cache(maxsize=32)
def _checked_resize(shape: tuple[int, ...], width: int, height: int) -> compiled.AreaResize | str:
    if shape[2:] not in ((), (1,), (3,)):
        return "its image has neither one channel nor three"
    if not (0 < height <= shape[0] and 0 < width <= shape[1]):
        return "only a resize that shrinks the image is compiled"
    if shape[0] % height == 0 and shape[1] % width == 0:
        return "OpenCV has a faster method for a resize by whole factors"
    # The order of sums shows only where a mean lies halfway between two integers. Such means are
    # common at 84x84, but may be too rare at the size that was asked for.
    if not (_resizes_like_opencv(_SCREEN, 84, 84) and _resizes_like_opencv(shape, width, height)):
        return "the installed OpenCV resizes to other values than fastenv's compiled code"
    return _area_resize(shape, width, height)


def _area_resize(shape: tuple[int, ...], width: int, height: int) -> compiled.AreaResize:
    return compiled.AreaResize(shape[0], shape[1], shape[2] if shape[2:] else 1, height, width)


def _resizes_like_opencv(shape: tuple[int, ...], width: int, height: int) -> bool:
    import cv2

    kernel = _area_resize(shape, width, height)
    return all(
        np.array_equal(
            kernel.apply(image), cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        )
        for image in _noise((4, *shape))
    )


def check_opencv_grey() -> None:
    """Raises ``NotFused`` unless ``to_opencv_grey`` agrees with the installed OpenCV."""
    if not _greys_like_opencv():
        raise NotFused("the installed OpenCV makes other greys than fastenv's compiled code")


@functools.cache
def _greys_like_opencv() -> bool:
    import cv2

    image = _noise((*_SCREEN, 3))
    return np.array_equal(compiled.to_opencv_grey(image), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))


def check_gymnasium_grey(to_grey: Callable[[Image], Any]) -> None:
    """Raises ``NotFused`` unless ``to_gymnasium_grey`` agrees with GrayscaleObservation's."""
    image = _colours_with_whole_greys()
    if not np.array_equal(
        compiled.to_gymnasium_grey(image), to_grey(image).reshape(image.shape[:2])
    ):
        raise NotFused("the installed NumPy makes other greys than fastenv's compiled code")


@functools.cache
def _colours_with_whole_greys() -> Image:
    """The wrapper truncates, so only for these can a rounding error change its result."""
    red, green = np.indices((256, 256)).reshape(2, -1)
    blue = -(2125 * red + 7154 * green) * pow(721, -1, 10_000) % 10_000
    return np.stack([red, green, blue], axis=-1)[None, blue < 256].astype(np.uint8, order="C")


def _noise(shape: tuple[int, ...]) -> Image:
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
