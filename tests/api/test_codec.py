"""The value codec: exact round trips, and a decoder that no bytes can crash."""

import collections
import enum
import pickle
import random
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fastenv
from fastenv._core import Codec
from rigs import Clock

codec = Codec.between_processes(pickle.dumps, pickle.loads)


class Colour(enum.IntEnum):
    RED = 1


Point = collections.namedtuple("Point", "x y")

dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | st.just(np.dtype(np.longlong))
whole_arrays = arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0))
hashables = st.none() | st.booleans() | st.integers() | st.binary() | st.text(st.characters())
values = st.recursive(
    hashables
    | st.floats()
    | st.text("ab", min_size=254, max_size=257)
    | dtypes.flatmap(arrays.from_dtype)
    | whole_arrays
    | whole_arrays.map(lambda array: array.T[::-1] if array.ndim else array)
    | st.sampled_from([Colour.RED, Point(1, 2), collections.OrderedDict(a=1), np.ma.array([1])]),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(lambda items: np.fromiter(items, object))
        | st.tuples(inner, inner)
        | st.dictionaries(hashables, inner)
    ),
    max_leaves=12,
)


def fingerprint(value):
    if isinstance(value, dict):
        return type(value), [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)) or getattr(value, "dtype", None) == np.dtype(object):
        return type(value), [fingerprint(item) for item in value]
    if isinstance(value, (np.ndarray, np.generic)):
        native = np.asarray(value).astype(value.dtype.newbyteorder("="))
        return type(value), native.dtype, value.shape, native.tobytes()
    return type(value), pickle.dumps(value) if isinstance(value, float) else value


@settings(max_examples=400)
@given(values)
def test_a_value_comes_back_exactly(value):
    encoded = codec.encode(value)
    assert fingerprint(codec.decode(encoded)) == fingerprint(value)
    assert Codec.size_of_first(encoded + b"more") == len(encoded)


def test_plain_values_are_not_pickled():
    def refuse(value):
        raise AssertionError(value)

    plain = {"a": [1, 2.0, None, True, "é", b"x", (np.float32(1), np.ones((2, 3), np.uint8)[:, 1])]}
    strict = Codec.between_processes(refuse, refuse)
    assert fingerprint(strict.decode(strict.encode(plain))) == fingerprint(plain)


def test_keys_that_share_a_place_in_the_cache_stay_apart():
    keys = {f"k{number}": number for number in range(3000)}
    assert codec.decode(codec.encode([keys, keys])) == [keys, keys]


@pytest.mark.parametrize("depth", [31, 32, 33, 34, 35, 200])
def test_deep_values_and_infos_arrive(depth):
    deep = 5
    for _ in range(depth):
        deep = {"in": deep}
    assert codec.decode(codec.encode(deep)) == deep

    class Deep(Clock):
        def step(self, action):
            return *super().step(action)[:4], deep

    with fastenv.VectorEnv(
        [partial(Deep, length=1)], context="fork", autoreset_mode="SameStep"
    ) as envs:
        envs.reset()
        found = envs.step([0])[4]["final_info"]
    for _ in range(depth):
        found = (found if isinstance(found, dict) else found[0])["in"]
    assert found == 5


def test_a_value_that_contains_itself_arrives():
    loop = {}
    loop["left"] = loop["right"] = loop
    copy = codec.decode(codec.encode(loop))
    assert copy["left"] is copy["right"] is copy

    class Loopy(Clock):
        def reset(self, **keywords):
            return super().reset(**keywords)[0], loop

    with fastenv.VectorEnv([Loopy] * 2, context="fork") as envs:
        column = envs.reset()[1]["left"]["right"]
    assert column[1]["left"] is column[1]


def test_a_container_that_changes_while_it_is_encoded_does_no_harm():
    class Vandal:
        def __reduce__(self):
            victim.clear()
            return int, (7,)

    for victim in ([Vandal(), "a" * 999, 2.5], {"first": Vandal(), "second": [1.5] * 999}):
        assert codec.decode(codec.encode(victim)) in ([7], {"first": 7})


def mutate(data, corpus, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        span = slice(at, at + rng.choice([0, 1, 1, 1, 4, 8, 10**6]))
        extreme = rng.choice([0, 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1]).to_bytes(
            8, "little"
        )
        data[span] = rng.choice(
            [
                b"",
                bytes([rng.randrange(32)]),
                rng.randbytes(1),
                extreme,
                extreme[:4],
                rng.choice(corpus),
            ]
        )
    return bytes(data)


def test_the_decoder_survives_damaged_bytes():
    inert = Codec.between_processes(lambda _: b"pickle", bytes)  # Fuzzing pickle proves nothing.
    samples = [
        {"key": [1, 2.5, None, True], "é": (b"bytes", "text" * 80), 3: {"deep": [[[()]]]}},
        [np.zeros((2, 3), np.float32), np.zeros((0, 4), bool), np.complex128(1), np.int8(1)],
        [np.zeros((), np.float16), Colour.RED, np.bool_(True)],
    ]
    corpus = [inert.encode(sample) for sample in samples]
    corpus += [inert.encode([[]])[:5] * 100_000, bytes([14, 0, 0, 0, 0])]
    rng = random.Random(0)
    outcomes = collections.Counter()
    for _ in range(100_000):
        data = mutate(rng.choice(corpus[:3] * 200 + corpus[3:]), corpus[:3], rng)
        for read in (inert.decode, Codec.size_of_first):
            try:
                read(data)
                outcomes["read"] += 1
            except (RuntimeError, TypeError, ValueError):
                outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 5000
