"""Spark's rows to records and back. Decimals and ML vectors, which `tfrfs.arrow` does not know, travel as floats."""

import inspect
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

from tfrfs.arrow.columns import kind_of, lengths_of, value_type
from tfrfs.arrow.decoding import decode_blocks
from tfrfs.arrow.encoding import encode_batches
from tfrfs.arrow.survey import Key, is_list_type
from tfrfs.format.floats import may_be_id, require_exact
from tfrfs.format.frames import Block, offsets_of
from tfrfs.spark.options import BYTE_ARRAY, EXAMPLE

_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_DENSE = 1


def arrow_schema(schema: StructType) -> pa.Schema:
    """The schema of the batches that Spark exchanges for these columns."""
    takes_zone = "timezone" in inspect.signature(to_arrow_schema).parameters  # Older versions assume UTC.
    return to_arrow_schema(schema, timezone="UTC") if takes_zone else to_arrow_schema(schema)


def check_columns(schema: pa.Schema, record_type: str | None) -> None:
    """Raise unless records of this type can hold the columns."""
    if record_type == BYTE_ARRAY:
        if len(schema) != 1 or schema.types[0] not in (pa.binary(), pa.large_binary()):
            found = ", ".join(f"{column.name}: {column.type}" for column in schema)
            raise TypeError(f"recordType ByteArray takes exactly one binary column, not ({found})")
        return
    for column in _stored_schema(schema):
        kind_of(column)
        if record_type == EXAMPLE and Key.of(column).is_list:
            raise TypeError(f"column {column.name!r} is an array of arrays, which needs recordType SequenceExample")


def to_blocks(batch: pa.RecordBatch, record_type: str | None, threads: int) -> Iterable[Block]:
    """A record for each row."""
    if record_type == BYTE_ARRAY:
        if batch.column(0).null_count:
            raise ValueError(f"column {batch.schema.names[0]!r} holds a null, which no record can stand for")
        return [Block.from_records(batch.column(0).to_numpy(zero_copy_only=False).tolist())]
    stored = _stored_schema(batch.schema)
    if stored != batch.schema:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            _check_decimals(name, column)
        columns = (_densified(column) if _is_vector(column.type) else column for column in batch.columns)
        batch = pa.record_batch([column.cast(type) for column, type in zip(columns, stored.types, strict=True)], stored)
    return encode_batches([batch], stored, threads=threads)


def to_batches(
    blocks: Iterable[Block], schema: pa.Schema, record_type: str | None, threads: int
) -> Iterator[pa.RecordBatch]:
    """A row for each record, in batches of exactly `schema`."""
    if record_type == BYTE_ARRAY:
        return (pa.record_batch([pa.array(block.records(), schema.types[0])], schema=schema) for block in blocks)
    stored = _stored_schema(schema)
    batches = decode_blocks(blocks, stored, threads=threads)
    if stored == schema:
        return batches
    return (pa.record_batch(list(map(_restored, batch.columns, schema)), schema=schema) for batch in batches)


def _check_decimals(name: str, values: pa.Array) -> None:
    """The encoder sees decimals as float64, by when the last digits of a large one may be gone."""
    if not pa.types.is_decimal(value_type(values.type)):
        return
    while is_list_type(values.type):
        values = values.flatten()
    large = values.filter(may_be_id(values.cast(pa.float64()).to_numpy(zero_copy_only=False)))
    try:
        require_exact(number.as_py() for number in large)
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from None


def _stored_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(column.with_type(_stored_type(column.type)) for column in schema)


def _stored_type(type: pa.DataType) -> pa.DataType:
    if _is_vector(type):
        return pa.list_(pa.float64())
    if not pa.types.is_decimal(value_type(type)):
        return type
    return pa.list_(type.value_field.with_type(_stored_type(type.value_type))) if is_list_type(type) else pa.float64()


def _restored(array: pa.Array, column: pa.Field) -> pa.Array:
    if _is_vector(column.type):
        _, size, indices, values = column.type
        rows = len(array)
        parts = np.full(rows, _DENSE, np.int8), pa.nulls(rows, size.type), pa.nulls(rows, indices.type)
        return pa.StructArray.from_arrays(
            [*parts, array.cast(values.type)], fields=list(column.type), mask=array.is_null()
        )
    try:
        return array.cast(column.type)
    except pa.ArrowInvalid as error:
        raise ValueError(f"feature {column.name!r} does not fit {column.type}: {error}") from None


def _is_vector(type: pa.DataType) -> bool:
    return pa.types.is_struct(type) and [part.name for part in type] == _VECTOR_FIELDS


def _densified(vectors: pa.Array) -> pa.Array:
    """Dense and sparse vectors as lists of all their values."""
    kinds, sizes, indices, values = vectors.flatten()
    sparse = kinds.fill_null(_DENSE).to_numpy() != _DENSE
    if not sparse.any():
        return values
    counts = lengths_of(values)
    offsets = offsets_of(np.where(sparse, sizes.fill_null(0).to_numpy(), counts))
    places = np.arange(counts.sum()) - offsets_of(counts)[:-1].repeat(counts)
    places[sparse.repeat(counts)] = indices.filter(sparse).flatten().to_numpy()
    dense = np.zeros(offsets[-1])
    dense[places + offsets[:-1].repeat(counts)] = values.flatten().to_numpy()
    return pa.ListArray.from_arrays(offsets, dense, mask=vectors.is_null())
