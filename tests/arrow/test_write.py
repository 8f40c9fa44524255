import decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

import tfrfs
import tfrfs.arrow
from tfrfs.arrow import encoding
from tfrfs.cli import cli

ROWS = [{"n": 1, "s": "a" * 20, "v": [0.5, 1.5], "w": ["x"]}, {"n": 2, "v": [2.0], "w": ["y", "z"]}]
RECORDS = [tfrfs.encode(row) for row in ROWS]
TABLE = pa.Table.from_pylist(ROWS)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TABLE,
        lambda: TABLE.to_batches()[0],
        lambda: TABLE.to_reader(1),
        lambda: pd.DataFrame(ROWS),
        lambda: pd.DataFrame(ROWS).astype({"s": "category"}),
        lambda: pl.DataFrame(ROWS),
        lambda: pl.DataFrame(ROWS).cast({"s": pl.Categorical, "w": pl.List(pl.Categorical)}),
        lambda: duckdb.from_arrow(TABLE),
    ],
)
def test_any_arrow_stream_is_written(tmp_path, make):
    assert tfrfs.arrow.write(tmp_path / "data", make()) == 2
    assert list(tfrfs.read(tmp_path / "data")) == RECORDS


def test_every_back_end(place):
    tfrfs.arrow.write(place / "data.gz", TABLE, **place.kw)
    tfrfs.arrow.write(place / "data.gz", TABLE, "a", **place.kw)
    assert place.get("data.gz").startswith(b"\x1f\x8b")
    assert (
        tfrfs.arrow.read_table(place / "data.gz", schema=TABLE.schema, **place.kw).to_pylist() == TABLE.to_pylist() * 2
    )


def test_an_open_writer_is_left_open(tmp_path):
    with tfrfs.ShardedWriter(f"{tmp_path}/part-{{shard}}", max_records=3) as writer:
        assert [tfrfs.arrow.write(writer, TABLE) for _ in range(2)] == [2, 2]
        with pytest.raises(TypeError, match="already has"):
            tfrfs.arrow.write(writer, TABLE, compression="gzip")
    assert [list(tfrfs.read(tmp_path / f"part-{shard}")) for shard in (0, 1)] == [(RECORDS * 2)[:3], RECORDS[1:]]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([0], pa.timestamp("s")),
        pa.array([decimal.Decimal(1)]),
        pa.array([[[[decimal.Decimal(1)]]]]),
    ],
    ids=lambda values: str(values.type),
)
def test_a_type_that_example_cannot_hold_is_refused_by_name(local, values):
    with pytest.raises(TypeError, match="column 'bad'"):
        tfrfs.arrow.write(local / "data", pa.table({"good": [1], "bad": values}))
    assert local.names() == []


@pytest.mark.parametrize(
    ("type", "good", "bad", "says"),
    [
        (pa.uint64(), 1, 2**63, "9223372036854775808"),
        (pa.float64(), float("inf"), 1e39, "float32"),
        (pa.list_(pa.float64()), None, [0, -1e300], "float32"),
        (pa.float64(), 2.0**24 - 0.5, 2.0**24 + 1, "would become"),
        (pa.list_(pa.list_(pa.float64())), [[1e19]], [[0.5], [-1798871935.0]], "would become"),
        (pa.list_(pa.int64()), [1], [1, None], "null"),
        (pa.list_(pa.null()), [], [None], "null"),
        (pa.list_(pa.list_(pa.string())), [None], [["a", None]], "null"),
    ],
    ids=str,
)
def test_a_value_that_example_cannot_hold_is_refused_by_row(local, monkeypatch, type, good, bad, says):
    monkeypatch.setattr(encoding, "_PIECE_SIZE", 1)
    table = pa.table({"bad": pa.array([*[good] * 5000, bad, good, bad], type)})
    with pytest.raises(ValueError, match=f"column 'bad', row 5000: .*{says}"):
        tfrfs.arrow.write(local / "data", table.to_reader(3000))
    assert local.names() == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"id": [None, 123456789]}),
        lambda: pd.DataFrame({"id": [0.5, 123456789]}, dtype="category"),
        lambda: pd.DataFrame({"id": [[0.5], [1, 123456789]]}),
        lambda: pl.DataFrame({"id": [None, 123456789.0]}),
        lambda: duckdb.sql("select unnest([1, 123456789])::double as id"),
    ],
)
def test_ids_held_as_floats_are_refused(local, make):
    with pytest.raises(ValueError, match=r"column 'id', row 1: 123456789.0 would become 123456792.0"):
        tfrfs.arrow.write(local / "data", make())
    assert local.names() == []


def test_the_advice_for_ids_held_as_floats_works():
    frame = pd.DataFrame({"id": [None, 123456789]})
    assert tfrfs.arrow.encode(frame.astype("Int64")) == [tfrfs.encode({}), tfrfs.encode({"id": 123456789})]
    assert tfrfs.arrow.encode(frame.astype("float32"))[1] == tfrfs.encode({"id": 123456792.0})


def test_repeated_column_names_are_refused():
    with pytest.raises(ValueError, match="'a'"):
        tfrfs.arrow.encode(pa.table([[1], [2]], names=["a", "a"]))


def test_nulls_are_absent_whatever_lies_under_them():
    mask = pa.array([False, True, False])
    columns = {
        "list": pa.ListArray.from_arrays([0, 1, 3, 4], [1, None, 9, 2], mask=mask),
        "fixed": pa.FixedSizeListArray.from_arrays(pa.array([1.0, 1e300, 2.0]), 1, mask=mask),
        "big": pa.array(np.array([1, 2**63, 2], np.uint64), mask=np.array(mask)),
        "coded": pa.DictionaryArray.from_arrays([1, 0, 1], [None, "a"]),
        "nothing": pa.nulls(3),
    }
    assert tfrfs.arrow.encode(pa.table(columns)) == [
        tfrfs.encode({"list": 1, "fixed": 1.0, "big": 1, "coded": "a"}),
        tfrfs.encode({}),
        tfrfs.encode({"list": 2, "fixed": 2.0, "big": 2, "coded": "a"}),
    ]


def test_untyped_empty_lists_get_no_kind():
    assert tfrfs.arrow.encode(pa.table({"x": [[], None]})) == [tfrfs.encode({"x": []}), tfrfs.encode({})]


def test_blocks_stay_small_even_when_a_dictionary_hides_the_size():
    table = pa.table({"image": pa.DictionaryArray.from_arrays(np.zeros(400, np.int8), [bytes(100_000)])})
    sizes = [len(block.data) for block in encoding.encode_batches(table.to_batches(), table.schema)]
    assert sum(sizes) > 40_000_000 and max(sizes) < 5_000_000


def test_an_error_in_the_source_keeps_its_type_and_publishes_nothing(local):
    def batches():
        yield from TABLE.to_batches()
        raise tfrfs.CorruptError("source", 2, 0, "cut")

    with pytest.raises(tfrfs.CorruptError):
        tfrfs.arrow.write(local / "data", pa.RecordBatchReader.from_batches(TABLE.schema, batches()))
    assert local.names() == []


def test_a_named_index_of_consecutive_numbers_is_kept(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3]}, index=pd.RangeIndex(101, 107, 2, name="user"))
    tfrfs.arrow.write(tmp_path / "a", frame)
    frame.to_parquet(tmp_path / "b.parquet")
    assert CliRunner().invoke(cli, ["convert", f"{tmp_path}/b.parquet", f"{tmp_path}/b"]).exit_code == 0
    for name in "ab":
        assert tfrfs.arrow.read_table(tmp_path / name)["user"].to_pylist() == [[101], [103], [105]]
