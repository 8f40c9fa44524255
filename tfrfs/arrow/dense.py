"""Arrow columns as dense NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfrfs.arrow.columns import lengths_of, value_type
from tfrfs.arrow.survey import is_list_type
from tfrfs.format.floats import narrow_floats


def to_numpy(data: pa.Table | pa.RecordBatch, *, fill: float | None = None) -> dict[str, NDArray[Any]]:
    """Give each column as an array with a row for each record, and one more axis for each level of lists.

    Nulls and lists of unequal lengths raise, unless `fill` gives the number to pad with. Strings and bytes become
    object arrays, and are padded with empty ones. An array may share Arrow's memory, and is then read-only.
    """
    arrays = {}
    for name, column in zip(data.schema.names, data.columns, strict=True):
        try:
            arrays[name] = _dense(column, fill)
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}") from None
    return arrays


def _dense(column: pa.Array | pa.ChunkedArray, fill: float | None) -> NDArray[Any]:
    if column.null_count and fill is None:
        cause = "it has nulls:" if column.null_count < len(column) else "no record has it: check its name, or"
        raise ValueError(f"{cause} pass fill= to replace the nulls")
    if not is_list_type(column.type):
        values: NDArray[Any] = (column.drop_null() if column.null_count else column).to_numpy(zero_copy_only=False)
        if not column.null_count:
            return values
        return _padded(values, column.is_valid().to_numpy(zero_copy_only=False), column.type, fill)
    lengths, values = lengths_of(column), _dense(pc.list_flatten(column), fill)
    width = column.type.list_size if pa.types.is_fixed_size_list(column.type) else int(lengths.max(initial=0))
    if (lengths == width).all():
        return values.reshape(len(column), width, *values.shape[1:])
    if fill is None:
        raise ValueError(f"its lists have {lengths.min()} to {width} items: pass fill= to pad them")
    return _padded(values, np.arange(width) < lengths[:, None], column.type, fill)


def _padded(values: NDArray[Any], places: NDArray[np.bool_], type: pa.DataType, fill: float | None) -> NDArray[Any]:
    type = value_type(type)
    padding: object = fill
    if type in (pa.string(), pa.large_string(), pa.string_view()):
        padding = ""
    elif values.dtype == object and not pa.types.is_null(type):
        padding = b""
    elif values.dtype.kind in "biu":
        with np.errstate(all="ignore"):
            if np.array(fill).astype(values.dtype) != fill:
                raise ValueError(f"fill={fill} does not fit {type}")
    elif values.dtype == np.float32:
        padding = narrow_floats(np.array([fill], float))
    padded = np.full(places.shape + values.shape[1:], padding, values.dtype)
    padded[places] = values
    return padded
