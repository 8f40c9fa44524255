import io
import pickle
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tfrfs
import tfrfs.arrow
from tests.example_wire import RANKING_LISTS
from tfrfs import ExampleError
from tfrfs.arrow import decoding
from tfrfs.format.example import BytesList
from tfrfs.format.frames import Block

PADDING = bytes(1000)
INTS = pa.list_(pa.int64())


def save(path, rows):
    with tfrfs.Writer(path) as writer:
        writer.write_many(row if isinstance(row, bytes) else tfrfs.encode(row) for row in rows)
    return str(path)


def decode(rows, **options):
    return tfrfs.arrow.decode([row if isinstance(row, bytes) else tfrfs.encode(row) for row in rows], **options)


@pytest.fixture
def numbered(tmp_path):
    """Several blocks of records."""
    return save(tmp_path / "numbered", ({"id": number, "pad": PADDING} for number in range(5000)))


@pytest.fixture
def late(tmp_path, monkeypatch):
    """A feature, and another's kind, first appear beyond the sample."""
    monkeypatch.setattr(decoding, "SAMPLE_SIZE", 1)
    return save(tmp_path / "late", [*[{"pad": PADDING, "vague": None}] * 4000, {"new": 1}, {"vague": 0.5}])


def test_columns_are_lists_and_only_missing_kinds_are_null():
    batch = decode([{"b": 1, "a": b"\0", "c": None}, {"b": np.array([], int), "a": BytesList()}, {"b": None}, {}])
    assert batch.schema == pa.schema({"a": pa.list_(pa.binary()), "b": INTS, "c": pa.list_(pa.null())})
    assert batch.to_pydict() == {"a": [[b"\0"], [], None, None], "b": [[1], [], None, None], "c": [None] * 4}


def test_no_records_and_no_features(tmp_path):
    empty = save(tmp_path / "empty", [])
    assert tfrfs.arrow.read_table(empty).shape == decode([]).shape == (0, 0)
    assert tfrfs.arrow.read(empty, schema=pa.schema({"a": INTS})).read_all().shape == (0, 1)
    assert tfrfs.arrow.read_table(empty, columns=["a"]).shape == (0, 1)
    assert decode([{}, b""]).shape == decode([{"a": 1}] * 2, columns=[]).shape == (2, 0)


@pytest.mark.parametrize(
    ("type", "values"),
    [
        (pa.int64(), [1, -2]),
        (pa.int8(), [-128, 127]),
        (pa.uint64(), [0, 2**63 - 1]),
        (pa.bool_(), [True, False]),
        (pa.float16(), [0.5, float("inf")]),
        (pa.float64(), [0.5, -2.0]),
        (pa.string(), ["é", ""]),
        (pa.large_string(), ["é", ""]),
        (pa.string_view(), ["é" * 20, ""]),
        (pa.binary(2), [b"a\0", b"\xff\xff"]),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "b"]),
        (pa.list_(pa.int16()), [[], [1, 2]]),
        (pa.large_list(pa.string()), [["a"], []]),
        (pa.list_view(pa.int64()), [[1], [2, 3]]),
        (pa.list_(pa.float32(), 2), [[1, 2], [3, 4]]),
        (pa.list_(pa.string(), 1), [["a"], ["b"]]),
        (pa.list_(pa.string_view(), 1), [["a"], ["b"]]),
        (pa.list_(pa.list_(pa.int32())), [[[1], None, []], []]),
        (pa.list_(pa.list_(pa.int32(), 2)), [[[1, 2], None], []]),
        (pa.list_(pa.list_(pa.string(), 1), 2), [[["a"], ["b"]], [["c"], None]]),
    ],
    ids=str,
)
@pytest.mark.parametrize("nulls", ["none", "some", "all"])
def test_types_round_trip_through_a_schema(type, values, nulls):
    values = {"none": values, "some": [None, values[0], None, *values] * 3, "all": [None] * 2}[nulls]
    batch = pa.record_batch({"x": pa.array([values[-1], *values], type)}).slice(1)
    decoded = tfrfs.arrow.decode(tfrfs.arrow.encode(batch), schema=batch.schema)
    decoded.validate(full=True)
    assert decoded.schema == batch.schema
    assert decoded["x"].to_pylist() == values


@pytest.mark.parametrize(
    ("column", "good", "bad", "says"),
    [
        (pa.int64(), 1, [1, 2], "has 2 values"),
        (pa.int64(), None, np.array([], int), "has 0 values"),
        (pa.int64(), None, 0.5, "holds float values"),
        (pa.float32(), 0.5, 2**24 + 1, "would become 16777216"),
        (pa.float32(), 0.5, "a", "holds bytes values"),
        (pa.int8(), 1, 128, "128"),
        (pa.uint64(), 1, -1, "-1"),
        (pa.bool_(), 1, 2, "neither 0 nor 1"),
        (pa.float16(), 1.0, 1e6, "float16"),
        (pa.string(), "a", b"\xff", "UTF8"),
        (pa.binary(2), "ab", "abc", "does not fit"),
        (pa.list_(pa.int64(), 2), [1, 2], [1], "has 1 values"),
        (pa.list_(pa.uint8()), [1, 2], [1, 256], "256"),
        (pa.field("x", pa.int64(), nullable=False), 1, None, "not nullable"),
        (pa.field("x", INTS, nullable=False), 1, None, "not nullable"),
    ],
    ids=str,
)
def test_a_record_that_does_not_fit_is_named(tmp_path, column, good, bad, says):
    rows = [{"x": good, "pad": PADDING}] * 2100
    path = save(tmp_path / "data", [*rows, {"x": bad}, *rows[:5], {"x": bad}])
    schema = pa.schema([column if isinstance(column, pa.Field) else ("x", column)])
    with pytest.raises(ExampleError, match=says) as caught:
        tfrfs.arrow.read(path, schema=schema).read_all()
    assert (caught.value.url, caught.value.record, caught.value.feature) == (path, 2100, "x")


def test_feature_lists_are_lists_of_lists():
    records = [
        tfrfs.encode_sequence({"a": 1}, {"a": [[1.0], None], "b": []}),
        tfrfs.encode({"a": 2}),
        tfrfs.encode_sequence({}, {"a": [], "c": [None]}),
    ]
    batch = decode(records)
    assert batch.to_pydict() == {
        "a": [[1], [2], None],
        "a[]": [[[1.0], None], None, []],
        "b": [[], None, None],
        "c": [None, None, [None]],
    }
    assert decode(tfrfs.arrow.encode(batch)) == batch
    assert decode(records, columns=["a[]", "c"]) == batch.select(["a[]", "c"])


def test_a_column_for_the_wrong_section_raises():
    record = tfrfs.encode_sequence({"a": 1}, {"b": [1]})
    with pytest.raises(ExampleError, match="'b': is a feature list"):
        decode([record], schema=pa.schema({"b": INTS}))
    with pytest.raises(ExampleError, match="'a': is not a feature list"):
        decode([record], schema=pa.schema({"a": pa.list_(INTS)}))


def test_mixed_kinds_name_both_records_and_can_be_left_out():
    rows = [{"x": 1, "y": 1}, *[{"pad": PADDING}] * 2000, {"x": "one"}]
    for some in (rows, [rows[0], rows[-1]]):
        with pytest.raises(ExampleError, match=rf"record {len(some) - 1}: feature 'x': .* int64 values in record 0"):
            decode(some)
    assert decode(rows, columns=["y"])["y"][0].as_py() == [1]


def test_ints_among_floats_make_a_float_column():
    rows = [{"x": 1}, {"x": [0.5, 1.5]}, {"x": None}, {"x": [-(2**24), 3]}]
    for gap in ([], [{"pad": PADDING}] * 2000):
        column = decode([*rows[:1], *gap, *rows[1:]])["x"]
        assert column.type == pa.list_(pa.float32())
        assert column.drop_null().to_pylist() == [[1], [0.5, 1.5], [-(2**24), 3]]
    assert decode(rows[:1], schema=pa.schema({"x": pa.float32()}))["x"].to_pylist() == [1]
    steps = [tfrfs.encode_sequence({}, {"x": each}) for each in ([1, 2], [0.5])]
    assert decode(steps)["x"].to_pylist() == [[[1], [2]], [[0.5]]]
    with pytest.raises(ExampleError, match="'x': holds floats, and ints that no float can hold"):
        decode([{"x": 2**53 + 1}, {"x": 0.5}])


def test_columns_choose_and_order(numbered):
    assert tfrfs.arrow.read(numbered, columns=["pad", "id"]).schema.names == ["pad", "id"]
    schema = pa.schema({"id": pa.int32(), "pad": pa.binary()})
    assert tfrfs.arrow.read_table(numbered, schema=schema, columns=["id"]).to_pydict() == {"id": list(range(5000))}
    with pytest.raises(ValueError, match="'idd'"):
        tfrfs.arrow.read(numbered, columns=["idd"])
    with pytest.raises(ValueError, match="'idd'"):
        tfrfs.arrow.read(numbered, columns=["idd"], schema=schema)
    with pytest.raises(TypeError, match="list of names"):
        tfrfs.arrow.read(numbered, columns="id")
    with pytest.raises(TypeError, match="column 'when'"):
        tfrfs.arrow.read(numbered, schema=pa.schema({"when": pa.date32()}))
    with pytest.raises(ValueError, match="batch_size"):
        tfrfs.arrow.read(numbered, batch_size=0)


def test_a_name_in_the_schema_that_no_record_has_is_refused(numbered):
    schema = pa.schema({"id": pa.int64(), "idd": pa.int64()})
    says = r"none of the 5,000 records .*numbered.* has the feature 'idd'.*allow_missing"
    for src in (numbered, tfrfs.Reader(numbered)):
        with pytest.raises(ValueError, match=says):
            tfrfs.arrow.read_table(src, schema=schema)
        with pytest.raises(ValueError, match=says):
            tfrfs.arrow.read(src, schema=schema).read_next_batch()
    assert tfrfs.arrow.read_table(numbered, schema=schema, columns=["id"]).shape == (5000, 1)
    assert tfrfs.arrow.read_table(numbered, schema=schema, allow_missing=["idd"])["idd"].null_count == 5000
    assert decode([{"id": 1}], schema=schema).to_pylist() == [{"id": 1, "idd": None}]


def test_past_the_sample_a_missing_name_is_known_only_at_the_end(late):
    table = tfrfs.arrow.read(late, schema=pa.schema({"new": pa.int64()})).read_all()
    assert table["new"].drop_null().to_pylist() == [1]
    reader = tfrfs.arrow.read(late, schema=pa.schema({"knew": pa.int64()}))
    assert len(reader.read_next_batch()) < 4002
    with pytest.raises(ValueError, match=r"4,002 records .* 'knew'"):
        reader.read_all()


def test_dense_arrays_suspect_the_name_of_a_column_of_nulls():
    with pytest.raises(ValueError, match="column 'idd': no record has it: check its name"):
        tfrfs.arrow.to_numpy(decode([{"id": 1}], schema=pa.schema({"idd": pa.int64()})))


@pytest.mark.parametrize("record", RANKING_LISTS)
@pytest.mark.parametrize("schema", [None, pa.schema({"doc": pa.string()})])
def test_a_list_of_examples_is_refused_as_rows_refuse_it(record, schema):
    with pytest.raises(ExampleError, match=r"record 1: .*ExampleListWithContext"):
        decode([{"doc": "a"}, record], schema=schema)


@pytest.mark.parametrize("size", [7, 1000, 3333, 10**6])
def test_batches_have_the_size_asked_across_shards(numbered, size):
    batches = list(tfrfs.arrow.read([numbered, numbered], batch_size=size, schema=pa.schema({"id": pa.int64()})))
    assert [len(batch) for batch in batches] == [min(size, 10_000 - start) for start in range(0, 10_000, size)]
    assert pa.Table.from_batches(batches)["id"].to_pylist() == list(range(5000)) * 2


def test_a_late_feature_is_never_dropped(late):
    with pytest.raises(ExampleError, match=r"record 4000: feature 'new': .*infer_schema"):
        tfrfs.arrow.read(tfrfs.Reader(late)[:4001]).read_all()
    with pytest.raises(ExampleError, match=r"record 4001: feature 'vague': .*infer_schema"):
        tfrfs.arrow.read(late, columns=["vague"]).read_all()
    table = tfrfs.arrow.read_table(late)
    assert table.select(["new", "vague"])[-3:].to_pydict() == {"new": [None, [1], None], "vague": [None, None, [0.5]]}
    assert tfrfs.arrow.read(late, schema=tfrfs.arrow.infer_schema(late)).read_all() == table
    assert tfrfs.arrow.infer_schema(late, sample=4000).names == ["pad", "vague"]


def test_scalars_are_inferred_only_on_request(tmp_path):
    path = save(tmp_path / "data", [{"one": 1, "some": 1}, {"some": [1, 2]}, {"one": None}])
    assert tfrfs.arrow.infer_schema(path).types == [INTS, INTS]
    assert tfrfs.arrow.infer_schema(path, scalars=True).types == [pa.int64(), INTS]


def test_surveys_of_shards_merge_and_a_strict_schema_refuses_more():
    shards = [[Block.from_records([tfrfs.encode(row)])] for row in ({"a": 1, "b": 1}, {"b": [1, 2], "c": 0.5})]
    first, second = (pickle.loads(pickle.dumps(decoding.survey_blocks(blocks))) for blocks in shards)
    with pytest.raises(ExampleError, match="'c': has no column"):
        list(decoding.decode_blocks(shards[1], first.schema(columns=["b"]), strict=True))
    assert first.merge(second).schema(scalars=True) == pa.schema({"a": pa.int64(), "b": INTS, "c": pa.float32()})


def test_streams_and_readers_are_sources(numbered):
    class Pipe:
        def __init__(self):
            with open(numbered, "rb") as file:
                self.read = io.BytesIO(file.read()).read

    table = tfrfs.arrow.read_table(numbered)
    assert tfrfs.arrow.read(Pipe()).read_all() == tfrfs.arrow.read_table(Pipe()) == table
    with tfrfs.Reader(numbered) as reader:
        assert tfrfs.arrow.read_table(reader[10:4000]) == table[10:4000]
        for option in ({"index": False}, {"max_record_size": 0}, {"on_corrupt": print}):
            with pytest.raises(TypeError, match="already has its options"):
                tfrfs.arrow.read(reader, **option)
    for function in (tfrfs.arrow.read, tfrfs.arrow.read_table, tfrfs.arrow.infer_schema):
        with pytest.raises(tfrfs.TFRecordError, match="max_record_size"):
            function(numbered, max_record_size=10)


def test_other_records_and_damage_are_named(tmp_path):
    path = save(tmp_path / "data", [{"a": 1}, b"\x09" + bytes(8)])
    with pytest.raises(ExampleError, match="data: record 1: not an Example"):
        tfrfs.arrow.read_table(path)
    (tmp_path / "cut").write_bytes((tmp_path / "data").read_bytes()[:-1])
    with pytest.raises(tfrfs.CorruptError):
        tfrfs.arrow.read_table(tmp_path / "cut")
    errors = []
    assert len(tfrfs.arrow.read_table(tmp_path / "cut", on_corrupt=errors.append)) == len(errors) == 1


@pytest.mark.parametrize(
    "count",
    [
        lambda reader: len(reader.read_pandas()),
        lambda reader: len(pd.DataFrame.from_arrow(reader)),
        lambda reader: len(pl.DataFrame(reader)),
        lambda reader: len(duckdb.from_arrow(reader).fetchall()),
    ],
    ids=["read_pandas", "pandas", "polars", "duckdb"],
)
def test_other_libraries_take_the_reader_and_its_errors(numbered, late, count):
    assert count(tfrfs.arrow.read(numbered)) == 5000
    with pytest.raises(Exception, match="infer_schema"):
        count(tfrfs.arrow.read(late))


def test_dense_arrays():
    table = pa.Table.from_batches([decode([{"a": [1, 2], "b": b"x\0"}])] * 2).append_column("c", [[0.5, 1.5]])
    arrays = tfrfs.arrow.to_numpy(table)
    assert {name: array.tolist() for name, array in arrays.items()} == table.to_pydict()
    assert [array.dtype for array in arrays.values()] == [np.int64, object, np.float64]


def test_dense_arrays_pad_only_on_request():
    columns = {"n": [2**62 + 1, None], "ragged": [[1], [2, 3]], "steps": [[[1, 2], [3]], None], "s": [["a"], []]}
    for name, values in columns.items():
        with pytest.raises(ValueError, match=f"column '{name}': .*(fill|missing)="):
            tfrfs.arrow.to_numpy(pa.table({name: values}))
    assert {
        name: array.tolist()
        for name, array in tfrfs.arrow.to_numpy(pa.record_batch(columns), fill=-1, missing=-2).items()
    } == {
        "n": [2**62 + 1, -2],
        "ragged": [[1, -1], [2, 3]],
        "steps": [[[1, 2], [3, -1]], [[-2, -2], [-2, -2]]],
        "s": [["a"], [""]],
    }
    with pytest.raises(ValueError, match="would become"):
        tfrfs.arrow.to_numpy(pa.table({"x": pa.array([0.5, None], pa.float32())}), missing=123456789)
    with pytest.raises(ValueError, match="does not fit"):
        tfrfs.arrow.to_numpy(pa.table(columns), fill=float("nan"), missing=0)


def test_padding_and_missing_values_are_chosen_apart_and_by_column():
    table = pa.table({"label": [3, None], "tokens": [[1], [2, 3]], "name": [None, b"a"], "text": ["a", None]})
    with pytest.raises(ValueError, match="'label': some records lack it"):
        tfrfs.arrow.to_numpy(table, fill=0)
    missing = {"label": -1, "name": b"?\0", "text": "none"}
    with pytest.raises(ValueError, match="'tokens': its lists"):
        tfrfs.arrow.to_numpy(table, fill={"label": 0}, missing=missing)
    arrays = tfrfs.arrow.to_numpy(table, fill={"tokens": 0}, missing=missing)
    assert [array.tolist() for array in arrays.values()] == [[3, -1], [[1, 0], [2, 3]], [b"?\0", b"a"], ["a", "none"]]
    for wrong in ({"label": "0"}, {"name": "text"}):
        with pytest.raises(ValueError, match="does not fit"):
            tfrfs.arrow.to_numpy(table, fill=0, missing=missing | wrong)


@pytest.mark.parametrize("missing", ["pyarrow", "numba"])
def test_numba_loads_late_and_a_missing_extra_is_named(missing):
    code = f"import sys; sys.modules[{missing!r}] = None; import tfrfs.arrow; print('imported'); tfrfs.arrow.decode([])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "tfrfs[arrow]" in result.stderr
    assert ("imported" in result.stdout) == (missing == "numba")
