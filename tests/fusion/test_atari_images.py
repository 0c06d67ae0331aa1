"""The image kernels against OpenCV and Gymnasium, on more shapes than the wrappers' tests use."""

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from compare import assert_same
from fastenv._fusion import compiled


@st.composite
def images(draw, channels):
    """Noise in which runs of rows repeat, as on an Atari screen."""
    height, width = draw(st.integers(1, 250)), draw(st.integers(1, 170))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    rows = random.integers(0, 256, (height, width, draw(channels)), dtype=np.uint8)
    return rows[np.sort(random.integers(0, height, height))]


@settings(max_examples=150)
@given(images(st.sampled_from([1, 3])), st.data())
def test_resize(image, data):
    height, width = (data.draw(st.integers(1, size)) for size in image.shape[:2])
    assume(image.shape[0] % height or image.shape[1] % width)
    expected = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    assert_same(compiled.AreaResize(*image.shape, height, width).apply(image), expected)


@settings(max_examples=30)
@given(images(st.just(3)))
def test_greys(image):
    assert_same(compiled.to_opencv_grey(image), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    expected = (image * [0.2125, 0.7154, 0.0721]).sum(axis=-1).astype(np.uint8)
    assert_same(compiled.to_gymnasium_grey(image), expected)


@pytest.mark.parametrize(
    "image",
    [
        np.zeros((20, 16, 3), np.float32),
        np.zeros((20, 16, 4), np.uint8),
        np.zeros((20, 32, 3), np.uint8)[:, ::2],
        np.zeros((0, 16, 3), np.uint8),
        np.ma.zeros((20, 16, 3), np.uint8),
        [[[0, 0, 0]]],
    ],
)
def test_other_images_are_declined(image):
    kernel = compiled.AreaResize(20, 16, 3, 7, 7)
    for function in compiled.to_opencv_grey, compiled.to_gymnasium_grey, kernel.apply:
        assert "not a plain uint8 array" in function(image)
