"""Exact comparison of whatever a batch returns."""

import struct

import numpy as np


def assert_same(found, expected, path="result"):
    """Types, dtypes, shapes, key order and bits must all agree. NaN equals NaN; -0.0 is not 0.0."""
    assert type(found) is type(expected), f"{path}: {found!r:.200} is not like {expected!r:.200}"
    if isinstance(expected, dict):
        assert list(found) == list(expected), f"{path}: keys {list(found)} != {list(expected)}"
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(found) == len(expected), f"{path}: length {len(found)} != {len(expected)}"
        for index, (own, other) in enumerate(zip(found, expected, strict=True)):
            assert_same(own, other, f"{path}[{index}]")
    elif isinstance(expected, (np.ndarray, np.generic)):
        _assert_same_array(found, expected, path)
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), f"{path}: {found}, {expected}"
    elif type(expected).__eq__ is object.__eq__ and hasattr(expected, "__dict__"):
        assert_same(vars(found), vars(expected), f"vars({path})")
    else:
        assert found == expected, f"{path}: {found!r:.200} != {expected!r:.200}"


def _assert_same_array(found, expected, path):
    assert found.dtype == expected.dtype, f"{path}: dtype {found.dtype} != {expected.dtype}"
    assert found.shape == expected.shape, f"{path}: shape {found.shape} != {expected.shape}"
    assert found.flags.writeable or not expected.flags.writeable, f"{path} is read-only"
    if expected.dtype == object:
        assert_same(list(found.flat), list(expected.flat), path)
    else:
        is_same = found.tobytes() == expected.tobytes()
        assert is_same, f"{path}: {found!r:.300} != {expected!r:.300}"


def spoil(value):
    """Overwrites everything that can be changed in place, as the value's owner is free to."""
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            spoil(list(value.flat))
        if value.flags.writeable:
            value[...] = 77
    elif isinstance(value, dict):
        spoil(list(value.values()))
        value["spoilt"] = True
    elif isinstance(value, (list, tuple)):
        for item in value:
            spoil(item)
        if isinstance(value, list):
            value.append("spoilt")
    elif hasattr(value, "spoil"):
        value.spoil()


def error_text(error):
    """The message and notes that a traceback shows."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])
