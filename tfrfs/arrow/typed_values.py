"""What a condition sees of a typed feature: a tensor's numbers in place of its raw bytes, and a label's names."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrfs.features import ClassLabel, Tensor, dtypes
from tfrfs.features.leaf import Feature
from tfrfs.format.frames import Offsets, offsets_of


def typed_lists(lists: pa.Array, name: str, leaves: set[Feature | None]) -> pa.Array:
    """`lists`, which are stored under `name`, as their type means them. Pass numbers only to get a label's names."""
    leaf, *others = {each if _is_coded(each) else None for each in leaves}
    if others:
        raise pa.ArrowTypeError(f"the shards of this subset differ in the type of {name!r}: apply it before choosing")
    if isinstance(leaf, ClassLabel) and leaf.names and lists.type.value_type == pa.int64():
        numbers = lists.flatten()
        values = pa.array(leaf.names, pa.binary()).take(pc.if_else(pc.less(numbers, 0), None, numbers))
        return _regrouped(lists, values, np.arange(len(values) + 1))
    if not isinstance(leaf, Tensor) or leaf.encoding == "none" or lists.type.value_type != pa.binary():
        return lists
    is_float = dtypes.is_float(leaf.dtype)
    if leaf.encoding != "bytes" or not (is_float or leaf.dtype.kind in "biumM"):
        raise pa.ArrowTypeError(f"the values of {name!r}, a {leaf!r}, are seen only by a function of the record")
    raw = lists.flatten()
    counts, rests = np.divmod(pc.binary_length(raw).to_numpy(), leaf.dtype.itemsize)
    if rests.any():
        raise pa.ArrowInvalid(f"the bytes of {name!r} do not make a {leaf!r}")
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(raw)], raw), b"")[0].as_buffer()
    flat = np.frombuffer(joined, leaf.dtype)
    if is_float:
        values = pa.array(flat.astype(np.float64 if flat.itemsize > 4 else np.float32))
    else:  # A time is a count of its unit.
        values = pa.array(flat.astype(np.int64) if flat.dtype.kind in "mM" else flat).cast(pa.int64())
    return _regrouped(lists, values, offsets_of(counts))


def _is_coded(leaf: Feature | None) -> bool:
    return isinstance(leaf, ClassLabel) or (isinstance(leaf, Tensor) and leaf.encoding != "none")


def _regrouped(lists: pa.Array, values: pa.Array, starts: Offsets) -> pa.Array:
    """Each item of `lists` is replaced by the `values` from its start to the next one's."""
    items = offsets_of(pc.list_value_length(lists).fill_null(0).to_numpy())
    return pa.LargeListArray.from_arrays(starts[items], values)
