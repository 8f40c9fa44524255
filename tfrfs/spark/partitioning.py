"""`key=value` folders: rows to the folder that they belong in."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfrfs.read.partitions import folder_of


def find_column(schema: pa.Schema, name: str) -> str | None:
    """The column that Spark would take `name` for, which may differ from it in letter case."""
    matches = [column for column in schema.names if column.lower() == name.lower()]
    return name if name in matches else next(iter(matches), None)


def key_columns(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    """The columns that the option `partitionBy` means, if they can name folders."""
    keys: list[str] = []
    for name in names:
        key = find_column(schema, name)
        if key is None or key in keys:
            raise ValueError(f"option partitionBy: {name!r} is named twice, or is not among the columns {schema.names}")
        type = schema.field(key).type
        if pa.types.is_nested(type) or type in (pa.binary(), pa.large_binary()):
            raise TypeError(f"option partitionBy: column {key!r} is {type}, which cannot name a folder")
        keys.append(key)
    if keys and len(keys) == len(schema):
        raise ValueError("option partitionBy takes every column, and leaves none for the records")
    return keys


def by_folder(table: pa.Table, keys: Sequence[str]) -> Iterator[tuple[str, pa.Table]]:
    """The rows of each folder, in their order, without the key columns."""
    names = [f"key{number}" for number in range(len(keys))]
    texts = {name: table[key].cast(pa.string()) for name, key in zip(names, keys, strict=True)}
    groups = pa.table(texts | {"row": np.arange(len(table))}).group_by(names, use_threads=False)
    found = groups.aggregate([("row", "list")])
    rest = table.drop_columns(list(keys)).combine_chunks()
    for values, rows in zip(found.select(names).to_pylist(), found["row_list"], strict=True):
        yield folder_of(dict(zip(keys, values.values(), strict=True))), rest.take(rows.values)
