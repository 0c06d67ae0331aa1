"""The names that a function uses, read from its bytecode so that no source is needed."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple

from fastenv._common.introspection import nested_code

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# A list or a file that is only ever used so is a log. It cannot affect the env.
APPENDS = frozenset({"append", "extend", "add", "write", "flush"})


class DottedName(NamedTuple):
    """Such as ``np.random.rand``. ``scope`` is "global", "closure" or "import"."""

    scope: str
    first: str
    attributes: tuple[str, ...] = ()


class Names(NamedTuple):
    dotted: frozenset[DottedName]
    attributes: frozenset[str]  # Also strings, which may be keywords or go to getattr.
    appended_to: frozenset[str]  # Attributes that are read only to be appended to.
    stored: frozenset[str]  # Globals, closure variables and attributes that it assigns.
    identifiers: frozenset[str]  # Every global and attribute.


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    """Includes those of the functions, classes and comprehensions inside it."""
    dotted: set[DottedName] = set()
    attributes: set[str] = set()
    appended_to: set[str] = set()
    stored: set[str] = set()
    imported: dict[str, DottedName] = {}  # By local variable.
    for part in nested_code(code):
        steps = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        module = ""
        for index, step in enumerate(steps):
            operation, name, following = step.opname, step.argval, _attributes_after(steps, index)
            start = None
            if operation.startswith("LOAD_FAST") and isinstance(name, tuple):
                name = name[-1]  # From Python 3.13, one instruction may load two variables.
            if operation in _ATTRIBUTE_LOADS:
                (appended_to if APPENDS.intersection(following[:1]) else attributes).add(name)
            elif operation == "LOAD_CONST":
                texts = name if isinstance(name, tuple) else [name]
                attributes.update(text for text in texts if isinstance(text, str))
            elif operation == "KW_NAMES":
                attributes.update(part.co_consts[step.arg or 0])
            elif operation in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                stored.add(name)
            elif operation == "IMPORT_NAME":
                module = "." * (steps[index - 2].argval or 0) + name
                imported[steps[index + 1].argval] = DottedName("import", module.partition(".")[0])
            elif operation == "IMPORT_FROM":
                is_alias = steps[index - 1].opname == "IMPORT_NAME" and not steps[index - 2].argval
                parent = module.rpartition(".")[0] if is_alias else module
                imported[steps[index + 1].argval] = DottedName("import", parent, (name,))
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                start = DottedName("global", name)
            elif operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
                is_free = name in code.co_freevars
                start = DottedName("closure", name) if is_free else imported.get(name)
            if start is not None:
                dotted.add(start._replace(attributes=start.attributes + following))
    identifiers = frozenset(name for part in nested_code(code) for name in part.co_names)
    return Names(frozenset(dotted), *map(frozenset, (attributes, appended_to, stored, identifiers)))


def _attributes_after(steps: list[dis.Instruction], index: int) -> tuple[str, ...]:
    stop = index + 1
    while stop < len(steps) and steps[stop].opname in _ATTRIBUTE_LOADS:
        stop += 1
    return tuple(step.argval for step in steps[index + 1 : stop])
