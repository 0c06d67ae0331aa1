"""The objects that an env has from its factory, and that other envs or the script hold too."""

from __future__ import annotations

import collections
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastenv._common.introspection import module_of
from fastenv._common.signatures import layers_of
from fastenv._isolation.libraries import is_users
from fastenv._snapshot.state import contents, places
from fastenv._snapshot.state.bytecode import names_in
from fastenv._snapshot.state.objects import inherits
from fastenv._snapshot.state.places import Path

_MAX_OBJECTS = 1000  # What a factory hands over is near the top, both there and in the env.


def by_name(factory: Callable[[], Any] | None) -> dict[str, Any]:
    """All that it can give, under names that are the same in another process."""
    return {places.shown(path): value for path, value in _reached([factory], lambda _: False)}


def shared(
    factory: Any, met: dict[int, Any], envs: Iterable[Any], notes: dict[Any, Any]
) -> dict[str, Any]:
    """The outermost of those that the env holds (``met``), and another of ``envs`` if any."""

    def is_held(value: Any) -> bool:
        return id(value) in met and _is_mutable(value)

    held = {id(value) for _, value in _reached([factory], is_held) if is_held(value)}
    if held and "holders" not in notes:
        reaches = [_reached(layers_of(env), lambda _: False) for env in envs]
        counts = collections.Counter(id(value) for reach in reaches for _, value in reach)
        notes["holders"] = {key for key, count in counts.items() if count >= min(2, len(reaches))}
    held &= notes.get("holders", set())
    return {name: v for name, v in by_name(factory).items() if id(v) in held} if held else {}


def holds_part_of(env: Any, value: Any) -> bool:
    """Whether the env also has an attribute that points into ``value``."""
    own = {id(each) for _, each in _reached(layers_of(env), lambda each: each is value)}
    parts = (each for path, each in _reached([value], lambda _: False) if len(path) > 1)
    return any(id(each) in own and _is_mutable(each) for each in parts)


def _is_mutable(value: Any) -> bool:
    return contents.is_writable(value) or places.is_record(value, is_users)


def _reached(roots: list[Any], is_end: Callable[[Any], bool]) -> Iterator[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = [((("factory",),), root) for root in roots]
    seen = set(map(id, roots))
    for path, value in itertools.islice(found, _MAX_OBJECTS):
        yield path, value
        for step, part in () if is_end(value) else _parts_of(value).items():
            if id(part) not in seen and not places.is_plain(part):
                seen.add(id(part))
                found.append(((*path, step), part))


def _parts_of(value: Any) -> dict[places.Step, Any]:
    if inherits(value, "torch", "Module"):  # Each env gets a copy, around the same weights.
        return {("attribute", name): v for name, v in value.state_dict(keep_vars=True).items()}
    is_large = isinstance(value, places.CONTAINERS) and len(value) > _MAX_OBJECTS
    if is_large or isinstance(value, (type, types.ModuleType)):
        return {}
    parts = places.parts_of(value)
    if isinstance(value, types.FunctionType) and is_users(module_of(value)):
        for name in sorted(names_in(value.__code__).dotted):
            part = value.__globals__.get(name.first) if name.scope == "global" else None
            if isinstance(part, types.ModuleType) and name.attributes:
                parts["attribute", name.attributes[0]] = vars(part).get(name.attributes[0])
            elif part is not None:
                parts["attribute", name.first] = part
    return parts
