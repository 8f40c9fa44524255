"""Struct columns as one column for each of their leaves, named `outer/inner` as typed features are."""

from collections.abc import Iterator

import pyarrow as pa

from tfrfs.arrow.columns import lengths_of
from tfrfs.arrow.survey import is_list_type
from tfrfs.format.frames import offsets_of


def leaves(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A list of structs gives a list for each field."""
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(f"{name}/{field.name}", child)
    elif is_list_type(array.type) and pa.types.is_nested(array.type.value_type):
        yield from ((leaf, relisted(array, values)) for leaf, values in leaves(name, array.flatten()))
    else:
        yield name, array


def relisted(lists: pa.Array, values: pa.Array) -> pa.Array:
    """The same lists, with `values` in place of their flattened ones."""
    nulls = lists.is_null() if lists.null_count else None
    return pa.LargeListArray.from_arrays(offsets_of(lengths_of(lists)), values, mask=nulls)
