"""Compiled loops for one record at a time. They make its Python objects themselves, which is most of the work.

A function that returns an object gives a new reference, or 0 if the record is irregular or memory has run out.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numpy import int64, uint8
from numpy.typing import NDArray

from tfrfs.format.kernels import cpython
from tfrfs.format.kernels.encoding import put_varints
from tfrfs.format.kernels.fields import BAD, Array, copy_bytes, entry_at, feature_at, field_at, piece_at, read_varints
from tfrfs.format.kernels.jit import compiled_for, inlined
from tfrfs.format.kernels.wire import BYTES, FIELD_1, FIELD_2, INT64, NO_KIND

Makers = tuple[int, ...]  # For each kind, None, a class or a dtype, and then `np.empty`.

_EMPTY = 4
_LONGEST_VARINT = 10


@inlined
def _append(items: int, item: int) -> int:
    """The list with the item at its end. It takes over both references."""
    has_failed = not item or cpython.append(items, item) < 0
    cpython.release(item)
    if has_failed:
        cpython.release(items)
    return 0 if has_failed else items


@inlined
def _strings(data: Array, position: int, end: int, makers: Makers) -> int:
    strings: int = cpython.call(makers[BYTES])
    while strings and position < end:
        start, position = piece_at(data, BYTES, position, end)
        strings = _append(strings, cpython.new_bytes(cpython.address(data, start), position - start))
    return strings


@inlined
def _numbers(data: Array, kind: int, count: int, position: int, end: int, makers: Makers) -> int:
    size = cpython.new_int(count)
    array: int = cpython.call_with(makers[_EMPTY], cpython.pair(size, makers[kind]), 2, 0) if size else 0
    cpython.release(size)
    filled = 0
    while array and position < end:
        start, position = piece_at(data, kind, position, end)
        if kind == INT64:
            filled = read_varints(data, start, position, cpython.array_data(array, int64), filled)
        else:
            filled = copy_bytes(data, start, position, cpython.array_data(array, uint8), filled)
    return array


@inlined
def _feature(data: Array, position: int, end: int, makers: Makers) -> int:
    kind, first, count, _ = feature_at(data, position, end)
    if kind == NO_KIND:
        cpython.retain(makers[NO_KIND])
        return makers[NO_KIND]
    if kind == BYTES:
        return _strings(data, first, end, makers)
    return _numbers(data, kind, count, first, end, makers) if kind != BAD else 0


@inlined
def _steps(data: Array, position: int, end: int, makers: Makers) -> int:
    steps: int = cpython.new_list(0)
    while steps and position < end:
        tag, start, position = field_at(data, position, end)
        steps = _append(steps, _feature(data, start, position, makers) if tag == FIELD_1 else 0)
    return steps


def _fill(makers: Makers, record: int, features: int, lists: int) -> bool:
    data, position, size = cpython.bytes_data(record), 0, cpython.bytes_size(record)
    while position < size:
        section, position, end = field_at(data, position, size)
        row = features if section == FIELD_1 else lists if section == FIELD_2 else 0
        if not row:
            return False
        while position < end:
            tag, start, position = field_at(data, position, end)
            key, key_stop, start, stop = entry_at(data, start, position)
            if tag != FIELD_1 or key == BAD:
                return False
            value = _feature(data, start, stop, makers) if section == FIELD_1 else _steps(data, start, stop, makers)
            name = cpython.new_str(cpython.address(data, key), key_stop - key) if value else 0
            has_failed = not name or cpython.set_item(row, name, value) < 0
            cpython.release(name)
            cpython.release(value)
            if has_failed:
                cpython.clear_error()
                return False
    return True


def row_filler(bytes_list: type[list[bytes]]) -> Callable[[int, int, int], bool]:
    """A function of three `id`s: a record's bytes, a dict for its features, and one for its feature lists or else 0.

    It returns False, with the dicts in any state, for what only protobuf can judge. It checks no argument's type.
    """
    makers = None, bytes_list, np.dtype(np.float32), np.dtype(int64), np.empty  # None of these is ever freed.
    fill = compiled_for(_fill, types.UniTuple(types.intp, len(makers)), types.intp, types.intp, types.intp)
    return functools.partial(fill, tuple(map(id, makers)))


def _write_varints(numbers: int, count: int, out: int) -> int:
    return put_varints(cpython.bytearray_data(out), 0, cpython.array_data(numbers, int64), 0, count)


def varint_packer() -> Callable[[NDArray[int64]], bytearray]:
    """A function that gives the varints of a flat, contiguous int64 array."""
    write = compiled_for(_write_varints, types.intp, types.intp, types.intp)

    def pack(numbers: NDArray[Any]) -> bytearray:
        out = bytearray(_LONGEST_VARINT * len(numbers))
        del out[write(id(numbers), len(numbers), id(out)) :]
        return out

    return pack
