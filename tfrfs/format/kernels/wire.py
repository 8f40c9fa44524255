"""The numbers of the Example wire format that the kernels and their callers share."""

from typing import Any

from numpy.typing import NDArray

# A kind is the number of its field in a Feature message.
NO_KIND, BYTES, FLOAT, INT64 = range(4)
KIND_NAMES = {BYTES: "bytes", FLOAT: "float", INT64: "int64"}

# Tags. Every field of these messages is length-delimited, except for numbers that are not packed.
FIELD_1, FIELD_2, FIELD_3 = 0x0A, 0x12, 0x1A
LONE_INT64, LONE_FLOAT = 0x08, 0x0D

# What `measure` reports for each column. `KINDS` has one bit for each kind.
KINDS, PRESENT, KINDLESS, SHORTEST, LONGEST, VALUES, SIZE = range(7)
MEASURES = 7

# How a pass over a block ended.
DONE, IRREGULAR, FULL = range(3)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view. Numba would otherwise compile once for writable input and again for read-only input."""
    view = array.view()
    view.flags.writeable = False
    return view
