"""Copying an agent, and reseeding the generators in the copy."""

from __future__ import annotations

import copy
import gc
import logging
import random
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from fastenv._common.pickling import forwards_attributes
from fastenv._common.seeds import generator_seed

Memo = dict[int, Any]  # As deepcopy's: from an original's id to what replaces it in the copy.

_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, logging.Logger)


def sharing(values: Iterable[Any]) -> Memo:
    """A memo under which a copy keeps these very objects."""
    return {id(value): value for value in values}


def deep_copy(value: Any, memo: Memo) -> Any:
    """``copy.deepcopy``, also for objects whose ``__getattr__`` makes that recurse."""
    given = dict(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        memo.clear()  # It now holds half-built copies.
        memo.update(given)
        if not isinstance(error, RecursionError):
            raise
    originals = list(_forwarders_in(value, given))
    memo.update({id(each): object.__new__(type(each)) for each in originals})
    for each in originals:
        memo[id(each)].__dict__.update(copy.deepcopy(vars(each), memo))
    return copy.deepcopy(value, memo)


def _forwarders_in(value: Any, skipped: Collection[int]) -> Iterator[Any]:
    seen, unvisited = set(skipped), [value]
    while unvisited:
        each = unvisited.pop()
        if id(each) not in seen and not issubclass(type(each), _NEVER_COPIED):
            seen.add(id(each))
            unvisited += gc.get_referents(each)
            if forwards_attributes(each):
                yield each


def reseed(parts: Iterable[Any], seed: int) -> None:
    """Gives each generator among ``parts`` a stream of its own, derived from ``seed``."""
    torch_generator = getattr(sys.modules.get("torch"), "Generator", ())
    kinds = np.random.Generator, np.random.RandomState, random.Random, Space, torch_generator
    generators: list[Any] = [part for part in parts if isinstance(part, kinds)]
    for number, generator in enumerate(generators):
        own = generator_seed(seed, number)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            (getattr(generator, "manual_seed", None) or generator.seed)(own)
