"""Arrays and tensors that share memory, which pickling alone would separate.

Sharing is found by address, so it does not matter how a view was made. One pass over the state
finds the memory that overlaps. The next saves that memory once, and each array as a view of it.
"""

from __future__ import annotations

import array
import bisect
import ctypes
import functools
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastenv._snapshot.state.objects import attributes_of, full_name, inherits
from fastenv._snapshot.state.references import Field, Maker, UncapturableError

Array = NDArray[Any]

# They cannot be rebuilt as views, so the arrays that overlap them become views of them.
BUFFERS = (bytearray, array.array, ctypes.Array)
_ALIGNMENT = 16
_SMALL = 2**16  # Up to this many bytes of gaps are saved to keep an array's strides.


class _Extent(NamedTuple):
    """The addresses that ``holder`` covers."""

    start: int
    stop: int
    holder: Any
    device: str = "cpu"


def is_tensor(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def _address(value: Any) -> int:
    return int(value.data_ptr() if is_tensor(value) else value.__array_interface__["data"][0])


def _extent(value: Any) -> _Extent | None:
    """None if it has no plain block of memory."""
    if is_tensor(value):
        is_plain = value.layout is sys.modules["torch"].strided and not (
            value.is_quantized or value.is_nested or value.is_meta
        )
        if not is_plain:
            return None
        size, device, described = value.element_size(), str(value.device), value
        strides = [stride * size for stride in value.stride()]
    else:
        described = value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
        size, device, strides = described.itemsize, "cpu", list(described.strides)
    if 0 in described.shape or not size:
        return None
    reaches = [(count - 1) * step for count, step in zip(described.shape, strides, strict=True)]
    start = _address(described) + sum(reach for reach in reaches if reach < 0)
    return _Extent(start, start + sum(map(abs, reaches)) + size, value, device)


def _owner(value: Array) -> Any:
    """The last object in the chain of bases."""
    owner: Any = value
    while True:
        is_view = isinstance(owner, (np.ndarray, np.void)) or type(owner).__name__ == "DummyArray"
        base = owner.obj if isinstance(owner, memoryview) else owner.base if is_view else None
        if base is None:
            return owner
        owner = base


def _is_one_block(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.is_contiguous() and value.device.type == "cpu")
    return not isinstance(value, np.ndarray) or value.flags.forc


def _overlapping(extents: Iterable[_Extent]) -> list[list[_Extent]]:
    groups: list[list[_Extent]] = []
    end = "", 0
    for extent in sorted(extents, key=lambda each: (each.device, each.start)):
        if (extent.device, extent.start) >= end:
            groups.append([])
        groups[-1].append(extent)
        end = max(end, (extent.device, extent.stop))
    return groups


def _keeps_strides(extent: _Extent) -> bool:
    """Strides decide whether ``reshape`` copies. A column of a data set is saved without them."""
    value = extent.holder
    if type(value) is not np.ndarray or value.flags.forc or value.dtype.hasobject:
        return False
    return extent.stop - extent.start <= value.nbytes + _SMALL


class _ObjectBlock:
    """Pickles as an array of objects that exists before its items, which may hold views of it."""

    def __init__(self, whole: Array) -> None:
        self.whole = whole

    def reduce(self) -> tuple[Any, ...]:
        items = self.whole.ravel("K").tolist()
        return np.empty, (len(items), object), items, None, None, Maker("fill objects")


def _block_for(group: list[_Extent]) -> _Extent:
    """The memory of a group, and the object that is saved to hold it."""
    start, stop = group[0].start, max(each.stop for each in group)
    holders = [each.holder for each in group]
    for holder in holders:
        if is_tensor(holder) and (
            type(holder) is not sys.modules["torch"].Tensor
            or holder.device.type != "cpu"
            or holder.is_conj()
            or holder.is_neg()
        ):
            raise UncapturableError(
                f"a {full_name(type(holder))} on {holder.device} that shares memory with another"
            )
    arrays = [holder for holder in holders if isinstance(holder, np.ndarray)]
    if any(each.dtype.hasobject for each in arrays):
        whole = _owner(arrays[0])
        is_plain = isinstance(whole, np.ndarray) and whole.flags.forc
        if not is_plain or any(each.dtype != object for each in (whole, *arrays)):
            raise UncapturableError("arrays of records with objects in them that share memory")
        return _Extent(_address(whole), _address(whole) + whole.nbytes, _ObjectBlock(whole))
    for each in sorted(group, key=lambda each: not isinstance(each.holder, BUFFERS)):
        owns = isinstance(each.holder, BUFFERS) or (
            isinstance(each.holder, np.ndarray) and each.holder.flags.owndata
        )
        is_writable = not isinstance(each.holder, np.ndarray) or each.holder.flags.writeable
        if owns and is_writable and _is_one_block(each.holder) and each[:2] == (start, stop):
            return each
    if any(isinstance(holder, BUFFERS) for holder in holders):
        raise UncapturableError("a buffer that is only a part of the memory of another")
    padding = start % _ALIGNMENT
    memory = bytearray(padding) + bytearray((ctypes.c_char * (stop - start)).from_address(start))
    return _Extent(start - padding, stop, memory)


class Views:
    """Saves an array as a view if it overlaps another, or looks into what is restored in place.

    Any other view is saved as a copy, since a row of a data set should not bring the whole set.
    """

    def __init__(self, simulators: list[Any]) -> None:
        self._simulators = simulators
        self._met: dict[int, _Extent] = {}
        self._in_place: list[_Extent] = []
        self._blocks: list[_Extent] = []
        self._overlaps: list[tuple[int, int]] = []

    @functools.cached_property
    def _simulator_fields(self) -> list[_Extent]:
        return [
            extent._replace(holder=Field(simulator, name))
            for simulator in self._simulators
            for name in dir(simulator)
            if not name.startswith("_")
            and isinstance(field := getattr(simulator, name), np.ndarray)
            and (extent := _extent(field))
        ]

    def note(self, value: Any) -> _Extent | None:
        """Records that the state holds this array, tensor or buffer."""
        if extent := _extent(value):
            self._met[id(value)] = extent
        return extent

    def end_pass(self, met: dict[int, Any], in_place: Iterable[Any]) -> bool:
        """Returns whether another pass is needed.

        Args:
            met: Every object of the pass, by id.
            in_place: The objects outside the env that are restored where they are.
        """
        extents, self._met = self._met.values(), {}
        for extent in extents:
            _refuse_foreign_view(extent.holder, met)
        memory = [v for v in in_place if isinstance(v, (np.ndarray, *BUFFERS)) or is_tensor(v)]
        self._in_place = [extent for extent in map(_extent, memory) if extent]
        groups = [
            group for group in _overlapping(extents) if len(group) > 1 or _keeps_strides(group[0])
        ]
        overlaps = [(group[0].start, max(each.stop for each in group)) for group in groups]
        overlaps += [extent[:2] for extent in self._in_place]
        if overlaps == self._overlaps:
            return False
        self._overlaps = overlaps
        self._blocks = sorted(map(_block_for, groups), key=lambda block: block.start)
        return True

    def reduce(self, value: Any) -> Any:
        """How to pickle an array or a tensor. ``NotImplemented`` leaves that to the value."""
        if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
            # A masked array, for one, is a plain view and some attributes.
            arguments = np.ndarray.view(value, np.ndarray), type(value)
            state = None, attributes_of(value)
            return np.ndarray.view, arguments, state, None, None, Maker("fill")
        extent = _extent(value)
        block = extent and (self._block_in_place(extent) or self._saved_block(extent))
        if not block or block.holder is value:
            return NotImplemented
        offset = _address(value) - block.start
        if is_tensor(value):
            layout = tuple(value.shape), value.stride(), value.dtype, value.requires_grad
            state = None, attributes_of(value)
            return (
                Maker("tensor"),
                (block.holder, offset, *layout),
                state,
                None,
                None,
                Maker("fill"),
            )
        layout = value.shape, value.strides, value.dtype, value.flags.writeable
        return Maker("array"), (block.holder, offset, *layout)

    def _block_in_place(self, extent: _Extent) -> _Extent | None:
        value, blocks = extent.holder, self._in_place
        if is_tensor(value) or not isinstance(_owner(value), (np.ndarray, *BUFFERS, bytes)):
            blocks = blocks + self._simulator_fields
        overlapped = [b for b in blocks if b.start < extent.stop and extent.start < b.stop]
        for block in overlapped:
            is_inside = block.start <= extent.start and extent.stop <= block.stop
            if is_inside and _is_one_block(block.holder):
                return block
        if overlapped:
            raise UncapturableError("an array that shares part of its memory with a global one")
        return None

    def _saved_block(self, extent: _Extent) -> _Extent | None:
        self._met[id(extent.holder)] = extent
        index = bisect.bisect_right(self._blocks, extent.start, key=lambda block: block.start)
        # Padding can make a block start inside the one before it.
        nearby = self._blocks[max(index - _ALIGNMENT, 0) : index]
        return next((block for block in nearby if extent.stop <= block.stop), None)


def _refuse_foreign_view(value: Any, met: dict[int, Any]) -> None:
    """A native object's own pickle would not keep the views of it."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        owner = _owner(value)
        is_known = isinstance(owner, (np.ndarray, *BUFFERS)) or is_tensor(owner)
        if not is_known and id(owner) in met:
            raise UncapturableError(f"an array that is a view of a {full_name(type(owner))}")


def reduce_other(value: Any) -> Any:
    """How to pickle what holds arrays in a way of its own; None for anything else."""
    if type(value) is _ObjectBlock:
        return value.reduce()
    if isinstance(value, np.void) and value.base is not None and value.dtype.names:
        return operator.getitem, (np.asarray(value), ())  # A record is a view of its array.
    if inherits(value, "pandas", "DataFrame", "Series") and _is_lazy_copy(value):
        return value.copy().__reduce_ex__(5)
    return None


def _is_lazy_copy(frame: Any) -> bool:
    """Under copy-on-write, pandas objects share memory only until one of them is changed."""
    pandas = sys.modules["pandas"]
    if int(pandas.__version__.partition(".")[0]) < 3 and (
        getattr(pandas.options.mode, "copy_on_write", False) is not True
    ):
        return False
    return any(block.refs.has_reference() for block in frame._mgr.blocks)


# What rebuilds the views


def _bytes_of(block: Any) -> Array:
    if is_tensor(block):
        block = block.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    if isinstance(block, np.ndarray):
        return np.ndarray.view(block, np.ndarray).ravel("K").view(np.uint8)
    return np.frombuffer(block, np.uint8)


def make_array(
    block: Any,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: np.dtype[Any],
    is_writable: bool,
) -> Array:
    view: Array
    if dtype.hasobject:
        rest = block.ravel("K")[offset // dtype.itemsize :]
        view = np.lib.stride_tricks.as_strided(rest, shape, strides)
    else:
        view = np.ndarray(shape, dtype, _bytes_of(block), offset, strides)
    if not is_writable:
        view.flags.writeable = False
    return view


def make_tensor(
    block: Any, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: Any, grad: bool
) -> Any:
    torch = sys.modules["torch"]  # Loading the dtype has imported it.
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = torch.frombuffer(_bytes_of(block), dtype=dtype, count=count, offset=offset)
    return flat.as_strided(shape, strides).detach().requires_grad_(grad)


def fill_objects(block: Array, items: list[Any]) -> None:
    for index, item in enumerate(items):
        block[index] = item
