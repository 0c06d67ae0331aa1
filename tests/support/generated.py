"""Hypothesis strategies for spaces, infos and whole scripts."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from scripted import FORMS, Script, Token, TokenSpace

_DTYPES = [
    np.dtype(code)
    for code in ["f4", "f8", "f2", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "?"]
]
_shapes = npst.array_shapes(min_dims=0, max_dims=3, min_side=1, max_side=3)
_keys = st.sampled_from(["b", "a", "z", "image", "größe", "with space"])


def _box(shape, dtype):
    low, high = {"f": (-100, 100), "i": (-100, 100), "u": (0, 200), "b": (0, 1)}[dtype.kind]
    return spaces.Box(low, high, shape, dtype.type)


_boxes = st.builds(_box, _shapes | st.just((2, 0)), st.sampled_from(_DTYPES))
_discretes = st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3))
_small_arrays = st.one_of(
    _boxes,
    _discretes,
    st.builds(
        spaces.MultiDiscrete,
        st.sampled_from([[3], [2, 5], [[2, 3], [4, 5]]]),
        dtype=st.sampled_from([np.int64, np.int32, np.uint8]),
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, [2, 3]])),
)
# Batches of 32 KB or more are leased, not copied. The last is on either side, by the env count.
_large_arrays = st.sampled_from([((65, 65), "f8"), ((3, 53, 53), "f4"), ((105, 105), "u1")]).map(
    lambda pair: _box(pair[0], np.dtype(pair[1]))
)
_vectors = st.builds(_box, st.just((2,)), st.sampled_from(_DTYPES[:2]))
_objects = st.one_of(
    st.builds(spaces.Text, st.integers(1, 300), min_length=st.integers(0, 1)),
    st.builds(spaces.Text, st.just(5), charset=st.just("aé\0語")),
    st.builds(spaces.Sequence, _vectors | _discretes, stack=st.booleans()),
    st.builds(spaces.Graph, _vectors | _discretes, st.none() | _vectors | _discretes),
    st.builds(spaces.OneOf, st.lists(_vectors | _discretes, min_size=1, max_size=3)),
    st.builds(TokenSpace),
)


def _containers(parts):
    mappings = st.dictionaries(_keys, parts, min_size=1, max_size=3)
    return st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        mappings.map(spaces.Dict),
        mappings.map(lambda mapping: spaces.Dict(OrderedDict(mapping))),  # Left unsorted.
    )


def _nested(leaves):
    return st.recursive(leaves, _containers, max_leaves=5)


def _either(*strategies):
    """With equal chances: ``one_of`` would flatten nested choices."""
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)


_arrays = _either(_small_arrays, _small_arrays, _large_arrays)
_action_spaces = _either(_small_arrays, _nested(_either(_small_arrays, _objects)))

_numeric_dtypes = st.sampled_from([*_DTYPES, np.dtype("c8"), np.dtype(np.longlong)])
_other_dtypes = st.sampled_from([np.dtype("U3"), np.dtype("M8[s]"), np.dtype("i2,f4")])
_plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_keys, inner, max_size=2),
    max_leaves=4,
)
# Each draw is a strategy for values of one kind, which Gymnasium puts in one column unharmed.
_kinds = _either(
    st.sampled_from([st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats()]),
    _numeric_dtypes.map(lambda dtype: npst.from_dtype(dtype).map(dtype.type)),
    st.builds(npst.arrays, _numeric_dtypes | _other_dtypes, _shapes | st.just((0,))),
    st.sampled_from(
        [
            st.none() | st.text() | st.binary() | st.just("long " * 60),
            st.lists(_plain_values, max_size=3),
            st.tuples(_plain_values, npst.arrays(np.float32, 2)),
            st.builds(Token, st.integers()) | st.frozensets(st.integers(), max_size=2),
        ]
    ),
)
_choices = _kinds.flatmap(lambda kind: st.lists(kind, min_size=1, max_size=3))
_info_keys = _keys | st.sampled_from([7, ("x", 1), "", "k" * 300])
_infos = st.dictionaries(
    _info_keys,
    st.recursive(
        _choices, lambda inner: st.dictionaries(_info_keys, inner, max_size=3), max_leaves=4
    ),
    max_size=4,
)


class Spaces(NamedTuple):
    strategy: st.SearchStrategy
    richest: spaces.Space  # One of everything, for the placements that get few examples.


_every_array = spaces.Dict(
    image=spaces.Box(0, 255, (64, 64, 3), np.uint8),
    depth=spaces.Box(0, 1, (48, 48)),
    speed=spaces.Box(-1, 1, (3,), np.float64),
    gear=spaces.Discrete(5, start=-1),
    dials=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    lamps=spaces.MultiBinary(3),
)
_every_object = spaces.Tuple(
    [
        spaces.Text(9),
        spaces.Sequence(spaces.Discrete(3)),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        TokenSpace(),
    ]
)
ANY_SPACES = Spaces(
    _nested(_either(_arrays, _arrays, _objects)),
    spaces.Dict(objects=_every_object, arrays=_every_array),
)
FLAT_SPACES = Spaces(_arrays | _containers(_arrays), _every_array)  # All that DummyVecEnv takes.


def rich_script(observation_space):
    inner = {"name": ["a", None], "token": [Token(1), Token(2)]}
    infos = {"lives": [1, 2], "force": [np.zeros(2), np.ones(2)], "inner": inner}
    return Script(observation_space, spaces.Box(-1, 1, (2,)), tuple(FORMS), infos)


def scripts(observation_spaces):
    return st.builds(
        Script,
        observation_space=observation_spaces,
        action_space=_action_spaces,
        forms=st.lists(st.sampled_from(list(FORMS)), min_size=1, max_size=4),
        infos=_infos,
        reward_type=st.sampled_from([float, int, bool, np.float32, np.float64, np.uint8, np.array]),
        flag_type=st.sampled_from([bool, np.bool_, int]),
    )


mixed_info_values = st.one_of(
    st.sampled_from([0, 1, -1, 300, 2**53 + 1, 2**63, 2**70, True, 0.75, 2.0, 1e300, float("nan")]),
    st.sampled_from([np.True_, np.uint8(3), np.int8(-3), np.float32(0.1), np.uint64(2**64 - 1)]),
    st.sampled_from([None, "7", "text", b"bytes", 1j, [1, 2], (0.5, 2), [], [1, [2]], [1, "a"]]),
    st.sampled_from([np.array(["a", "b"]), np.array(["long", "er"]), np.array([None, 1])]),
    npst.arrays(st.sampled_from(_DTYPES), st.sampled_from([(), (1,), (2,)])),
)
