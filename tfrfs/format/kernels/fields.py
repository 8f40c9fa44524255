"""Walking the fields of an Example: the one scan that rows and columns share. A span is a field's start and stop.

It takes any order of keys, repeated keys, and packed or unpacked numbers. It reports anything else as irregular, and
the caller lets protobuf judge it. Indices are cast to unsigned, which spares Numba's test for negative ones and lets
it vectorize.
"""

from typing import Any, TypeAlias

from numpy import int64, uint8, uint64
from numpy.typing import NDArray

from tfrfs.format.kernels.jit import inlined
from tfrfs.format.kernels.wire import BYTES, FIELD_1, FIELD_2, FIELD_3, FLOAT, INT64, LONE_FLOAT, LONE_INT64, NO_KIND

Array: TypeAlias = NDArray[Any]

BAD = -1
_LONGEST_VARINT = 10


@inlined
def item_at(data: Array, position: int) -> Any:
    return int64(data[uint64(position)])


@inlined
def field_at(data: Array, position: int, end: int) -> tuple[int, int, int]:
    """The tag and span of the length-delimited field at `position`. The tag is BAD if the field overruns `end`."""
    tag, length = item_at(data, position), 0
    position += 1
    for shift in (0, 7, 14, 21, 28):
        if position >= end:
            break
        byte = item_at(data, position)
        position += 1
        length |= (byte & 0x7F) << shift
        if byte < 0x80:
            if position + length > end:
                break
            return tag, position, position + length
    return BAD, end, end


@inlined
def _count_varints(data: Array, start: int, stop: int) -> int:
    """How many varints fill a span, or BAD if one is cut short or too long."""
    if start < stop and item_at(data, stop - 1) >= 0x80:
        return BAD
    continued = 0
    for position in range(start, stop):
        continued += item_at(data, position) >> 7
    overlong = uint8(0)
    for position in range(start, stop - _LONGEST_VARINT):
        run = uint8(0x80)
        for ahead in range(_LONGEST_VARINT):
            run = uint8(run & data[uint64(position + ahead)])
        overlong = uint8(overlong | run)
    return BAD if overlong else stop - start - continued


@inlined
def piece_at(data: Array, kind: int, position: int, end: int) -> tuple[int, int]:
    """The span of the next string, lone number or run of packed numbers in a list. It starts at BAD if irregular."""
    tag = item_at(data, position)
    if tag == FIELD_1:
        tag, start, stop = field_at(data, position, end)
        return BAD if tag == BAD else start, stop
    if tag == LONE_FLOAT and kind == FLOAT and position + 5 <= end:
        return position + 1, position + 5
    if tag == LONE_INT64 and kind == INT64:
        for last in range(position + 1, end):
            if item_at(data, last) < 0x80:
                return position + 1, last + 1
    return BAD, end


@inlined
def feature_at(data: Array, position: int, end: int) -> tuple[int, int, int, int]:
    """A Feature's kind or BAD, where its list starts, its number of values, and their size if they are strings."""
    if position == end:
        return NO_KIND, end, 0, 0
    tag, first, stop = field_at(data, position, end)
    if stop != end or (tag != FIELD_1 and tag != FIELD_2 and tag != FIELD_3):
        return BAD, end, 0, 0
    kind, count, size, position = tag >> 3, 0, 0, first
    while position < end:
        start, position = piece_at(data, kind, position, end)
        if start == BAD:
            return BAD, end, 0, 0
        if kind == BYTES:
            found = 1
            size += position - start
        elif kind == FLOAT:
            found = BAD if (position - start) & 3 else (position - start) >> 2
        else:
            found = _count_varints(data, start, position)
        if found == BAD:
            return BAD, end, 0, 0
        count += found
    return kind, first, count, size


@inlined
def entry_at(data: Array, position: int, end: int) -> tuple[int, int, int, int]:
    """The spans of a map entry's key and value, which are empty if left out. The key starts at BAD if irregular."""
    key, key_stop, value, value_stop, seen = end, end, end, end, 0
    while position < end:
        tag, start, position = field_at(data, position, end)
        if tag == FIELD_1 and not seen & 1:
            key, key_stop, seen = start, position, seen | 1
        elif tag == FIELD_2 and not seen & 2:
            value, value_stop, seen = start, position, seen | 2
        else:
            return BAD, end, end, end
    if seen == 1 and key < key_stop and item_at(data, key) == FIELD_1:  # This "name" is an entry of a nested Example.
        return BAD, end, end, end
    return key, key_stop, value, value_stop


@inlined
def copy_bytes(data: Array, start: int, stop: int, out: Array, filled: int) -> int:
    for index in range(stop - start):
        out[uint64(filled + index)] = data[uint64(start + index)]
    return filled + stop - start


@inlined
def read_varints(data: Array, start: int, stop: int, out: Array, filled: int) -> int:
    # No branch depends on the data: the lengths of token ids are too random to predict.
    value, shift = 0, 0
    for position in range(start, stop):
        byte = item_at(data, position)
        value |= (byte & 0x7F) << shift
        out[uint64(filled)] = value
        goes_on = -(byte >> 7)
        filled += 1 + goes_on
        value &= goes_on
        shift = (shift + 7) & goes_on
    return filled
