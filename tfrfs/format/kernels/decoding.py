"""Compiled loops that turn a block of Examples into Arrow buffers: `locate`, then `measure`, then `fill`.

No message starts at 0 in a block, so a span with that start marks an absent one.
"""

from typing import Any

from numpy import uint64

from tfrfs.format.frames import FOOTER, HEADER
from tfrfs.format.kernels.fields import (
    BAD,
    Array,
    copy_bytes,
    entry_at,
    feature_at,
    field_at,
    item_at,
    piece_at,
    read_varints,
)
from tfrfs.format.kernels.jit import inlined, kernel
from tfrfs.format.kernels.wire import (
    BYTES,
    DONE,
    FIELD_1,
    FIELD_2,
    FLOAT,
    FULL,
    INT64,
    IRREGULAR,
    KINDLESS,
    KINDS,
    LONGEST,
    NO_KIND,
    PRESENT,
    SHORTEST,
    SIZE,
    VALUES,
)


@kernel
def _is_regular(data: Array, position: int, end: int, is_list: bool) -> bool:
    """Check a Feature or FeatureList that a repeated key has replaced, since `measure` will not see it."""
    while position < end:
        tag, start, position = field_at(data, position, end) if is_list else (FIELD_1, position, end)
        if tag != FIELD_1 or feature_at(data, start, position)[0] == BAD:
            return False
    return True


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
    while index < stop - start and item_at(data, start + index) == item_at(names, first + index):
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
            tag, position, section_end = field_at(data, position, end)
            if tag != FIELD_1 and tag != FIELD_2:
                return IRREGULAR, strange, has_lists
            is_list = tag == FIELD_2
            has_lists |= is_list
            while position < section_end:
                tag, start, position = field_at(data, position, section_end)
                key, key_stop, value, value_stop = entry_at(data, start, position)
                if tag != FIELD_1 or key == BAD:
                    return IRREGULAR, strange, has_lists
                slot = _first_slot(data, key, key_stop, slots, salts)
                name = slots[uint64(slot)]
                while name >= 0 and not _is_name(data, key, key_stop, names, bounds, name):
                    slot = (slot + 1) & len(slots) - 1
                    name = slots[uint64(slot)]
                if name >= 0:
                    span = spans[uint64(is_list), uint64(name), uint64(record)]
                    if span[0] and not _is_regular(data, item_at(span, 0), item_at(span, 1), is_list):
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
        position, end, before = item_at(spans[cell], 0), item_at(spans[cell], 1), total
        while position < end:
            tag, start, position = field_at(data, position, end)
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
                kind, span[0], count, size = feature_at(data, item_at(span, 0), item_at(span, 1))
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
            position, end = item_at(spans[uint64(cell)], 0), item_at(spans[uint64(cell)], 1)
            while position < end:
                start, position = piece_at(data, kind, position, end)
                if kind == INT64:
                    int_count = read_varints(data, start, position, ints, int_count)
                elif kind == FLOAT:
                    float_size = copy_bytes(data, start, position, floats, float_size)
                else:
                    string_size = copy_bytes(data, start, position, strings, string_size)
                    ends[uint64(end_count)] = string_size - base
                    end_count += 1
