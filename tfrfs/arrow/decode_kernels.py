"""Compiled loops that turn a block of Examples into Arrow buffers: `locate`, then `measure`, then `fill`.

A span is the start and stop of a message in the block. No message starts at 0, so that start marks an absent one.

The loops take any order of keys, repeated keys, and packed or unpacked numbers. They report anything else as
irregular, and the caller lets protobuf judge it. Indices are cast to unsigned, which spares Numba's test for
negative ones and lets it vectorize.
"""

from typing import Any, TypeAlias

from numpy import int64, uint8, uint64
from numpy.typing import NDArray

from tfrfs.arrow.jit import inlined, kernel
from tfrfs.arrow.wire import (
    BYTES,
    DONE,
    FIELD_1,
    FIELD_2,
    FIELD_3,
    FLOAT,
    FULL,
    INT64,
    IRREGULAR,
    KINDLESS,
    KINDS,
    LONE_FLOAT,
    LONE_INT64,
    LONGEST,
    NO_KIND,
    PRESENT,
    SHORTEST,
    SIZE,
    VALUES,
)
from tfrfs.format.frames import FOOTER, HEADER

Array: TypeAlias = NDArray[Any]

BAD = -1
_LONGEST_VARINT = 10


@inlined
def _at(data: Array, position: int) -> Any:
    return int64(data[uint64(position)])


@inlined
def _field(data: Array, position: int, end: int) -> tuple[int, int, int]:
    """The tag and span of the length-delimited field at `position`. The tag is BAD if the field overruns `end`."""
    tag, length = _at(data, position), 0
    position += 1
    for shift in (0, 7, 14, 21, 28):
        if position >= end:
            break
        byte = _at(data, position)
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
    if start < stop and _at(data, stop - 1) >= 0x80:
        return BAD
    continued = 0
    for position in range(start, stop):
        continued += _at(data, position) >> 7
    overlong = uint8(0)
    for position in range(start, stop - _LONGEST_VARINT):
        run = uint8(0x80)
        for ahead in range(_LONGEST_VARINT):
            run = uint8(run & data[uint64(position + ahead)])
        overlong = uint8(overlong | run)
    return BAD if overlong else stop - start - continued


@inlined
def _piece(data: Array, kind: int, position: int, end: int) -> tuple[int, int]:
    """The span of the next string, lone number or run of packed numbers in a list. It starts at BAD if irregular."""
    tag = _at(data, position)
    if tag == FIELD_1:
        tag, start, stop = _field(data, position, end)
        return BAD if tag == BAD else start, stop
    if tag == LONE_FLOAT and kind == FLOAT and position + 5 <= end:
        return position + 1, position + 5
    if tag == LONE_INT64 and kind == INT64:
        for last in range(position + 1, end):
            if _at(data, last) < 0x80:
                return position + 1, last + 1
    return BAD, end


@inlined
def _feature(data: Array, position: int, end: int) -> tuple[int, int, int, int]:
    """A Feature's kind or BAD, where its list starts, its number of values, and their size if they are strings."""
    if position == end:
        return NO_KIND, end, 0, 0
    tag, first, stop = _field(data, position, end)
    if stop != end or (tag != FIELD_1 and tag != FIELD_2 and tag != FIELD_3):
        return BAD, end, 0, 0
    kind, count, size, position = tag >> 3, 0, 0, first
    while position < end:
        start, position = _piece(data, kind, position, end)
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


@kernel
def _is_regular(data: Array, position: int, end: int, is_list: bool) -> bool:
    """Check a Feature or FeatureList that a repeated key has replaced, since `measure` will not see it."""
    while position < end:
        tag, start, position = _field(data, position, end) if is_list else (FIELD_1, position, end)
        if tag != FIELD_1 or _feature(data, start, position)[0] == BAD:
            return False
    return True


@inlined
def _entry(data: Array, position: int, end: int) -> tuple[int, int, int, int]:
    """The spans of a map entry's key and value, which are empty if left out. The key starts at BAD if irregular."""
    key, key_stop, value, value_stop, seen = end, end, end, end, 0
    while position < end:
        tag, start, position = _field(data, position, end)
        if tag == FIELD_1 and not seen & 1:
            key, key_stop, seen = start, position, seen | 1
        elif tag == FIELD_2 and not seen & 2:
            value, value_stop, seen = start, position, seen | 2
        else:
            return BAD, end, end, end
    if seen == 1 and key < key_stop and _at(data, key) == FIELD_1:  # This "name" is an entry of a nested Example.
        return BAD, end, end, end
    return key, key_stop, value, value_stop


@inlined
def _first_slot(data: Array, start: int, stop: int, slots: Array, salts: Array) -> Any:
    digest = 0
    for position in range(start, stop):
        digest = digest * 33 + salts[data[uint64(position)]]
    return (digest * 0x2545F4914F6CDD1D >> 40) & len(slots) - 1


@inlined
def _is_name(data: Array, start: int, stop: int, names: Array, bounds: Array, number: int) -> bool:
    first = bounds[uint64(number)]
    if bounds[uint64(number + 1)] - first != stop - start:
        return False
    index = 0
    while index < stop - start and _at(data, start + index) == _at(names, first + index):
        index += 1
    return index == stop - start


@kernel
def hash_names(names: Array, bounds: Array, slots: Array, salts: Array) -> None:
    """Enter each name's number in `slots`, an open hash table that is full of -1 and has a power of two for a size.

    `salts` has a random number for each value of a byte, so that a file cannot be made of names that collide.
    """
    for number in range(len(bounds) - 1):
        slot = _first_slot(names, bounds[number], bounds[number + 1], slots, salts)
        while slots[slot] >= 0:
            slot = (slot + 1) & len(slots) - 1
        slots[slot] = number


@kernel
def locate(
    data: Array, offsets: Array, names: Array, bounds: Array, slots: Array, salts: Array, spans: Array, strangers: Array
) -> tuple[int, int, bool]:
    """Set `spans[section, name, record]` to each value. Section 0 is the features, and section 1 the feature lists.

    The spans of other keys go to `strangers`, if that has any room. Returns how the pass ended, the number of
    strangers, and whether any record has a section of feature lists.
    """
    strange, has_lists = 0, False
    for record in range(len(offsets) - 1):
        position, end = offsets[record] + HEADER, offsets[record + 1] - FOOTER
        while position < end:
            tag, position, section_end = _field(data, position, end)
            if tag != FIELD_1 and tag != FIELD_2:
                return IRREGULAR, strange, has_lists
            is_list = tag == FIELD_2
            has_lists |= is_list
            while position < section_end:
                tag, start, position = _field(data, position, section_end)
                key, key_stop, value, value_stop = _entry(data, start, position)
                if tag != FIELD_1 or key == BAD:
                    return IRREGULAR, strange, has_lists
                slot = _first_slot(data, key, key_stop, slots, salts)
                name = slots[uint64(slot)]
                while name >= 0 and not _is_name(data, key, key_stop, names, bounds, name):
                    slot = (slot + 1) & len(slots) - 1
                    name = slots[uint64(slot)]
                if name >= 0:
                    span = spans[uint64(is_list), uint64(name), uint64(record)]
                    if span[0] and not _is_regular(data, _at(span, 0), _at(span, 1), is_list):
                        return IRREGULAR, strange, has_lists
                    span[0], span[1] = value, value_stop
                elif len(strangers):
                    strangers[strange, 0], strangers[strange, 1] = key, key_stop
                    strange += 1
                    if strange == len(strangers):
                        return FULL, strange, has_lists
    return DONE, strange, has_lists


@kernel
def split_steps(data: Array, spans: Array, counts: Array, steps: Array) -> int:
    """Count the steps of each FeatureList in `spans`, and put their spans in `steps`, as far as that has room."""
    total = 0
    for cell in range(len(spans)):
        position, end, before = _at(spans[cell], 0), _at(spans[cell], 1), total
        while position < end:
            tag, start, position = _field(data, position, end)
            if tag != FIELD_1:
                return IRREGULAR
            if total < len(steps):
                steps[total, 0], steps[total, 1] = start, position
            total += 1
        counts[cell] = total - before
    return DONE


@kernel
def measure(data: Array, spans: Array, bounds: Array, kinds: Array, offsets: Array, measures: Array) -> int:
    """Check the Features of each column, `spans[bounds[column]:bounds[column + 1]]`, and narrow them to their lists.

    Sets the kind of each, the column's row of `measures`, and its Arrow list offsets, which start at
    `offsets[bounds[column] + column]`.
    """
    for column in range(len(bounds) - 1):
        seen, present, kindless, shortest, longest, values, total_size = 0, 0, 0, len(data), 0, 0, 0
        offsets[bounds[column] + column] = 0
        for cell in range(bounds[column], bounds[column + 1]):
            span, kind = spans[uint64(cell)], NO_KIND
            if span[0]:
                kind, span[0], count, size = _feature(data, _at(span, 0), _at(span, 1))
                if kind == BAD:
                    return IRREGULAR
                present += 1
                if kind == NO_KIND:
                    kindless += 1
                else:
                    seen |= 1 << kind
                    shortest, longest = min(shortest, count), max(longest, count)
                    values += count
                    total_size += size
            kinds[uint64(cell)] = kind
            offsets[uint64(cell + column + 1)] = values
        row = measures[column]
        row[KINDS], row[PRESENT], row[KINDLESS], row[VALUES], row[SIZE] = seen, present, kindless, values, total_size
        row[SHORTEST], row[LONGEST] = min(shortest, longest), longest
    return DONE


@inlined
def _copy(data: Array, start: int, stop: int, out: Array, filled: int) -> int:
    for index in range(stop - start):
        out[uint64(filled + index)] = data[uint64(start + index)]
    return filled + stop - start


@inlined
def _read_varints(data: Array, start: int, stop: int, out: Array, filled: int) -> int:
    # No branch depends on the data: the lengths of token ids are too random to predict.
    value, shift = 0, 0
    for position in range(start, stop):
        byte = _at(data, position)
        value |= (byte & 0x7F) << shift
        out[uint64(filled)] = value
        goes_on = -(byte >> 7)
        filled += 1 + goes_on
        value &= goes_on
        shift = (shift + 7) & goes_on
    return filled


@kernel
def fill(
    data: Array, spans: Array, bounds: Array, measures: Array, ints: Array, floats: Array, strings: Array, ends: Array
) -> None:
    """Copy out the values of each measured column of one kind, one column after another.

    `floats` is a byte array. `ends` takes each bytes column's Arrow offsets into its own part of `strings`.
    """
    int_count, float_size, string_size, end_count = 0, 0, 0, 0
    for column in range(len(bounds) - 1):
        seen, base = measures[column, KINDS], string_size
        if seen == 0 or seen & seen - 1:
            continue
        kind = BYTES if seen == 1 << BYTES else FLOAT if seen == 1 << FLOAT else INT64
        if kind == BYTES:
            ends[end_count] = 0
            end_count += 1
        for cell in range(bounds[column], bounds[column + 1]):
            position, end = _at(spans[uint64(cell)], 0), _at(spans[uint64(cell)], 1)
            while position < end:
                start, position = _piece(data, kind, position, end)
                if kind == INT64:
                    int_count = _read_varints(data, start, position, ints, int_count)
                elif kind == FLOAT:
                    float_size = _copy(data, start, position, floats, float_size)
                else:
                    string_size = _copy(data, start, position, strings, string_size)
                    ends[uint64(end_count)] = string_size - base
                    end_count += 1
