"""Compiled loops that turn Arrow columns into Examples: `measure` every column, then `write` every column.

The bytes equal those of the row functions. Indices are cast to unsigned, which spares Numba's test for negative ones
and lets it vectorize.
"""

from typing import Any, NamedTuple, TypeAlias

from numpy import int64, uint64
from numpy.typing import NDArray

from tfrfs.format.kernels.jit import inlined, kernel
from tfrfs.format.kernels.wire import BYTES, FIELD_1, FIELD_2, FLOAT, INT64

Array: TypeAlias = NDArray[Any]

LONG_STRING = 16 << 10


class Column(NamedTuple):
    """A column as flat arrays. Record `records[i]` has the Features from `steps[i]` to `steps[i + 1]`."""

    key: Array
    kind: int
    is_list: bool
    records: Array  # Those that are not null.
    steps: Array
    has_kind: Array  # For each Feature.
    offsets: Array  # Where each Feature's values start.
    numbers: Array  # The integers, or else where each string starts in `content`.
    content: Array  # The bytes of the floats or strings.


@inlined
def _at(array: Array, index: int) -> Any:
    return array[uint64(index)]


@inlined
def _varint_size(number: int) -> Any:
    size = int64(1)
    for shift in range(7, 64, 7):
        size += uint64(number) >> uint64(shift) != 0
    return size


@inlined
def _field_size(length: int) -> Any:
    return length + 2 if length < 0x80 else length + 1 + _varint_size(length)


@inlined
def _list_size(kind: int, values_size: int) -> Any:
    return values_size if kind == BYTES or values_size == 0 else _field_size(values_size)


@inlined
def _feature_size(column: Column, step: int, values_size: int) -> Any:
    return _field_size(_list_size(column.kind, values_size)) if _at(column.has_kind, step) else 0


@inlined
def _values_size(column: Column, first: int, last: int) -> Any:
    size, numbers = 0, column.numbers
    if column.kind == FLOAT:
        size = 4 * (last - first)
    elif column.kind == INT64:
        bits = 0
        for index in range(first, last):  # Enough for long lists of small numbers, such as token ids.
            number = _at(numbers, index)
            size += 1 + (number >= 1 << 7) + (number >= 1 << 14)
            bits |= number
        if bits >> 21:
            size = 0
            for index in range(first, last):
                size += _varint_size(_at(numbers, index))
    elif column.kind == BYTES:
        for index in range(first, last):
            size += _field_size(_at(numbers, index + 1) - _at(numbers, index))
    return size


@kernel
def measure(column: Column, values_sizes: Array, message_sizes: Array, section_sizes: Array) -> None:
    """Set the size of each Feature's values and each record's Feature or FeatureList, and add up its section's."""
    for item, record in enumerate(column.records):
        size = 0
        for step in range(_at(column.steps, item), _at(column.steps, item + 1)):
            values_size = _values_size(column, _at(column.offsets, step), _at(column.offsets, step + 1))
            values_sizes[uint64(step)] = values_size
            feature_size = _feature_size(column, step, values_size)
            size += _field_size(feature_size) if column.is_list else feature_size
        message_sizes[item] = size
        section_sizes[record] += _field_size(_field_size(len(column.key)) + _field_size(size))


@inlined
def _put_varint(out: Array, position: int, number: int) -> int:
    rest = uint64(number)
    while rest >= uint64(0x80):
        out[uint64(position)] = rest | uint64(0x80)
        rest >>= uint64(7)
        position += 1
    out[uint64(position)] = rest
    return position + 1


@inlined
def _put_header(out: Array, position: int, tag: int, length: int) -> int:
    out[uint64(position)] = tag
    return _put_varint(out, position + 1, length)


@inlined
def _put_bytes(out: Array, position: int, source: Array, start: int, stop: int) -> int:
    for index in range(stop - start):
        out[uint64(position + index)] = _at(source, start + index)
    return position + stop - start


@inlined
def put_varints(out: Array, position: int, numbers: Array, first: int, last: int) -> int:
    for index in range(first, last):
        number = _at(numbers, index)
        if number >> 21:
            position = _put_varint(out, position, number)
            continue
        # Token ids have random lengths, so write three bytes with no branch. What comes next, be it only the
        # record's checksum, overwrites the spare ones.
        second, third = int64(number >= 1 << 7), int64(number >= 1 << 14)
        out[uint64(position)] = number | second << 7
        out[uint64(position + 1)] = number >> 7 | third << 7
        out[uint64(position + 2)] = number >> 14
        position += 1 + second + third  # type: ignore[assignment]
    return position


@kernel
def add_field_sizes(lengths: Array, sizes: Array) -> None:
    """Add to each record's size that of a field with this length."""
    for record in range(len(lengths)):
        sizes[record] += _field_size(lengths[record])


@kernel
def write_headers(tag: int, lengths: Array, out: Array, positions: Array) -> None:
    """Start a field in each record, at its position, and move that on."""
    for record in range(len(lengths)):
        positions[record] = _put_header(out, positions[record], tag, lengths[record])


@kernel
def write(column: Column, values_sizes: Array, message_sizes: Array, out: Array, positions: Array, gaps: Array) -> int:
    """Write a measured column's map entry in each record, at its position, and move that on.

    While `gaps` has room, a long string is left out, and its position, start and stop go there. Returns their number.
    """
    key, kind, numbers, gap = column.key, column.kind, column.numbers, 0
    for item, record in enumerate(column.records):
        size = message_sizes[item]
        position = _put_header(out, positions[record], FIELD_1, _field_size(len(key)) + _field_size(size))
        position = _put_header(out, position, FIELD_1, len(key))
        position = _put_bytes(out, position, key, 0, len(key))
        position = _put_header(out, position, FIELD_2, size)
        for step in range(_at(column.steps, item), _at(column.steps, item + 1)):
            values_size, first, last = _at(values_sizes, step), _at(column.offsets, step), _at(column.offsets, step + 1)
            if column.is_list:
                position = _put_header(out, position, FIELD_1, _feature_size(column, step, values_size))
            if not _at(column.has_kind, step):
                continue
            position = _put_header(out, position, kind << 3 | 2, _list_size(kind, values_size))
            if kind == BYTES:
                for index in range(first, last):
                    start, stop = _at(numbers, index), _at(numbers, index + 1)
                    position = _put_header(out, position, FIELD_1, stop - start)
                    if stop - start >= LONG_STRING and gap < len(gaps):
                        gaps[gap, 0], gaps[gap, 1], gaps[gap, 2] = position, start, stop
                        gap, position = gap + 1, position + stop - start
                    else:
                        position = _put_bytes(out, position, column.content, start, stop)
            elif values_size:
                position = _put_header(out, position, FIELD_1, values_size)
                if kind == FLOAT:
                    position = _put_bytes(out, position, column.content, 4 * first, 4 * last)
                else:
                    position = put_varints(out, position, numbers, first, last)
        positions[record] = position
    return gap
