"""The script's random state as a batch is made, from which each env's streams follow."""

from __future__ import annotations

import gc
import linecache
import math
import random
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastenv._common.global_streams import PYTHON_GENERATOR, torch_generator
from fastenv._common.introspection import module_of
from fastenv._common.seeds import mixed_seed
from fastenv._worker.env_streams import StreamSeeds

_BIT_GENERATORS = {np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64}
_BIT_GENERATORS |= {np.random.PCG64DXSM}
_UNSEEDED_RANDOM = re.compile(r"\bRandom\(\s*(None)?\s*\)")


class _Batch(Protocol):
    is_closed: bool


_batches_since_seeding: weakref.WeakKeyDictionary[_Batch, int] = weakref.WeakKeyDictionary()


class ScriptSeeds(NamedTuple):
    """One for each library, as a script may seed only one of them."""

    python: int
    numpy: int
    torch: int

    def for_env(self, number: int) -> StreamSeeds:
        return StreamSeeds(*(mixed_seed(seed, number) for seed in self))


def read_script_seeds(batch: _Batch) -> ScriptSeeds:
    """Draws nothing, so that the learner's streams are those of a run on another class.

    Two open batches get different seeds, unless the script seeded NumPy again in between.
    """
    numpy: Any = np.random.get_state(legacy=False)
    if not numpy["has_gauss"] and math.copysign(1, numpy["gauss"]) > 0:
        # The spare deviate is unused and equal to zero either way, and seeding clears the sign.
        np.random.set_state(numpy | {"gauss": -0.0})
        _batches_since_seeding.clear()
    taken = {each for other, each in _batches_since_seeding.items() if not other.is_closed}
    _batches_since_seeding[batch] = ordinal = min(set(range(len(taken) + 1)) - taken)
    numpy_state = [np.asarray(part).tolist() for part in numpy["state"].values()]
    torch = torch_generator()
    torch_state = numpy_state if torch is None else torch.get_state().numpy().tobytes()
    states = random.getstate(), numpy_state, torch_state
    return ScriptSeeds(*(mixed_seed(state, at, ordinal) for at, state in enumerate(states)))


def unseeded_generators() -> list[Any]:
    """The generators that were made with no seed, whose stream every fork would repeat."""
    kinds = {*_BIT_GENERATORS, random.Random}
    found = [each for each in gc.get_objects() if type(each) in kinds]
    plain = [each for each in found if type(each) is random.Random and each is not PYTHON_GENERATOR]
    unseeded = [each for each in found if _has_fresh_entropy(getattr(each, "seed_seq", None))]
    return unseeded + (list(_made_without_seed(plain)) if plain else [])


def _has_fresh_entropy(sequence: Any) -> bool:
    """NumPy takes 128 bits from the system, which is far more than people type."""
    entropy = getattr(sequence, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**96 and not sequence.spawn_key


def _made_without_seed(generators: list[random.Random]) -> Iterator[random.Random]:
    """A ``Random`` does not show how it was seeded, but the module that holds it does."""
    identities = set(map(id, generators))
    for holder in gc.get_referrers(*generators):
        is_namespace = type(holder) is dict
        name = holder.get("__module__", holder.get("__name__")) if is_namespace else None
        name = name if is_namespace else module_of(type(holder))
        if isinstance(name, str) and name in sys.modules and name != "builtins":
            namespace = vars(sys.modules[name])
            source = "".join(linecache.getlines(namespace.get("__file__") or "", namespace))
            if not source or _UNSEEDED_RANDOM.search(source):
                yield from (each for each in gc.get_referents(holder) if id(each) in identities)


def separate(generators: list[Any], worker: int) -> None:
    """Gives this worker's copies streams that no other worker's have."""
    for generator in generators:
        if isinstance(generator, random.Random):
            generator.seed(mixed_seed(generator.getrandbits(64), worker))
        else:
            generator.state = type(generator)(mixed_seed(generator.random_raw(), worker)).state
