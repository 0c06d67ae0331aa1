"""The order of a set, which decides what ``list(cells)[i]`` and ``cells.pop()`` give.

It depends on the size of the set's hash table and on what was removed, and pickling keeps neither.
Python has no interface for them, so this reads and writes CPython's table, which is the same from
3.10 to 3.13. A set whose items hash differently after a restore is left as pickle built it.
"""

from __future__ import annotations

import ctypes
from typing import Any

_SMALL_SIZE = 8


class _Entry(ctypes.Structure):
    _fields_ = (("key", ctypes.c_void_p), ("hash", ctypes.c_ssize_t))


class _Set(ctypes.Structure):
    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("fill", ctypes.c_ssize_t),  # Items, and slots whose item was removed.
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", ctypes.c_void_p),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),  # Where pop() looks first.
        ("small_table", _Entry * _SMALL_SIZE),
        ("weak_references", ctypes.c_void_p),
    )


_REMOVED = ctypes.c_void_p.in_dll(ctypes.pythonapi, "_PySet_Dummy").value
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_Calloc", ctypes.pythonapi)
)
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


def _entries(address: int, size: int) -> Any:
    return (_Entry * size).from_address(address)


def _items(value: Any) -> list[Any]:
    return list((set if isinstance(value, set) else frozenset).__iter__(value))


def layout_of(value: set[Any] | frozenset[Any]) -> dict[str, Any]:
    """The items in order, and the slot and hash of each."""
    raw = _Set.from_address(id(value))
    slots = list(enumerate(_entries(raw.table, raw.mask + 1)))
    return {
        "items": _items(value),
        "slots": [(slot, each.hash) for slot, each in slots if each.key not in (None, _REMOVED)],
        "removed": [slot for slot, each in slots if each.key == _REMOVED],
        "size": raw.mask + 1,
        "finger": raw.finger,
    }


def arrange(value: set[Any] | frozenset[Any], layout: dict[str, Any]) -> None:
    """Moves the items of ``value`` to the slots that they had."""
    own = {item: item for item in _items(value)}
    saved = list(zip(layout["items"], layout["slots"], strict=True))
    if len(own) != len(saved) or any(item not in own or hash(item) != h for item, (_, h) in saved):
        return
    size, raw = layout["size"], _Set.from_address(id(value))
    if not (address := _allocate(size, ctypes.sizeof(_Entry))):
        raise MemoryError
    entries = _entries(address, size)
    for item, (slot, item_hash) in saved:
        entries[slot] = id(own[item]), item_hash
    for slot in layout["removed"]:
        entries[slot] = _REMOVED, -1
    changed = _Set.from_buffer_copy(raw)
    small, unused = ctypes.addressof(raw.small_table), [raw.table]
    changed.table, changed.mask, changed.finger = address, size - 1, layout["finger"]
    changed.fill = len(saved) + len(layout["removed"])
    if size == _SMALL_SIZE:
        changed.table, changed.small_table = small, entries
        unused.append(address)
    # One copy, so that Ctrl-C cannot leave half a set.
    start, stop = _Set.fill.offset, _Set.weak_references.offset
    memoryview(raw).cast("B")[start:stop] = bytes(changed)[start:stop]
    for table in unused:
        if table != small:
            _free(table)
