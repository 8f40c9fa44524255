"""Tables of any library as streams of Arrow batches, with their typed features."""

import functools
import itertools
import sys
from collections.abc import Generator, Sized
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tfrfs.arrow.decoding import rebatch
from tfrfs.arrow.encoding import encode_batches, with_range_index
from tfrfs.arrow.inference import MayBeNull, Path, infer_features
from tfrfs.arrow.typed import no_rows, rows_of, stored_form
from tfrfs.features import Features
from tfrfs.format.frames import Block

_BATCH_SIZE = 4 << 20
_MOST_ROWS, _ROWS_OF_UNKNOWN_SIZE = 8192, 64


class TypedTable(NamedTuple):
    """`features` is None for a table that plain Examples hold."""

    reader: pa.RecordBatchReader
    features: Features | None

    @classmethod
    def of(cls, data: Any) -> "TypedTable":
        datasets = sys.modules.get("datasets")
        if hasattr(datasets, "IterableDataset") and hasattr(data, "with_format"):
            return _from_hugging_face(datasets, data)
        # A reader is used as it is, since the stream interface would turn its exceptions into text.
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        if reader.schema.pandas_metadata and isinstance(data, Sized):
            reader = with_range_index(reader, len(data))
        table = data if isinstance(data, pa.Table | pa.RecordBatch) else None
        return cls.inferred(reader, functools.partial(_may_be_null, table))

    @classmethod
    def inferred(cls, reader: pa.RecordBatchReader, may_be_null: MayBeNull, always: bool = False) -> "TypedTable":
        sample = no_rows(reader.schema)
        if b'"Image"' in (reader.schema.metadata or {}).get(b"huggingface", b""):
            first = list(itertools.islice(reader, 1))
            sample = [*first, sample][0].replace_schema_metadata(reader.schema.metadata)
            reader = pa.RecordBatchReader.from_batches(reader.schema, itertools.chain(first, reader))
        return cls(reader, infer_features(sample, may_be_null, always))

    def stored(self) -> pa.RecordBatchReader:
        """Columns that an Example holds."""
        return self.reader if self.features is None else stored_form(self.reader, self.features)

    def blocks(self, features: Features | None = None) -> Generator[Block, None, None]:
        """The rows as records. Other `features` than the table's own take them one by one."""
        if features is None or features == self.features:
            stored = self.stored()
            return encode_batches(stored, stored.schema)
        pieces = rebatch(self.reader, _ROWS_OF_UNKNOWN_SIZE)
        return (Block.from_records(list(map(features.encode, rows_of(piece, self.features)))) for piece in pieces)


def _may_be_null(table: pa.Table | pa.RecordBatch | None, path: Path) -> bool:
    if table is None or path[0] not in table.schema.names:
        return True
    column = table[path[0]]
    for name in path[1:]:
        if not pa.types.is_struct(column.type):
            return True
        column = pc.struct_field(column, [name])
    return bool(column.null_count)


def _from_hugging_face(datasets: Any, data: Any) -> TypedTable:
    """Its own table has every row, in the stored order. Only iterating applies `select`, `filter` and `shuffle`."""
    if isinstance(data, dict):
        raise TypeError(f"a {type(data).__name__} holds the splits {list(map(str, data))}: write one of them")
    table, rows = None, _ROWS_OF_UNKNOWN_SIZE
    if isinstance(data, datasets.Dataset):
        if data.format["type"] == "custom":
            raise ValueError("the dataset has a transform, which would be left out: apply it with its map method")
        if not data.format["output_all_columns"]:
            data = data.select_columns(data.format["columns"])
        table = data.data.table
        if not any(map(datasets.features.features.require_storage_embed, data.features.values())):
            rows = min(_MOST_ROWS, 1 + _BATCH_SIZE * len(table) // max(1, table.nbytes))
    tables = iter(data.with_format("arrow").iter(rows))
    first = list(itertools.islice(tables, 1))
    # A streamed dataset may not know its features.
    schema = data.features.arrow_schema if data.features else first[0].schema if first else pa.schema([])

    def batches() -> Generator[pa.RecordBatch, None, None]:
        for each in itertools.chain(first, tables):
            each = datasets.table.table_cast(each, schema)
            # This reads the images and sounds that are known only by their paths.
            yield from datasets.table.embed_table_storage(each).combine_chunks().to_batches()

    reader = pa.RecordBatchReader.from_batches(schema, batches())
    return TypedTable.inferred(reader, functools.partial(_may_be_null, table), always=True)
