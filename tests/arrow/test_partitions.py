"""The values of key=value folders in Arrow, Parquet, JSON and text."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tfrfs
import tfrfs.arrow
from tests.reference import framed
from tfrfs.arrow import decoding
from tfrfs.cli import cli

NULL = "__HIVE_DEFAULT_PARTITION__"
FOLDERS = {"day=007/zone=a%2Fb": [{"x": 1}, {"x": 2}], f"day=8/zone={NULL}": [{"x": 3}], "day=9": [{"x": 4}]}
COLUMNS = {"x": [[1], [2], [3], [4]], "day": ["007", "007", "8", "9"], "zone": ["a/b", "a/b", None, None]}


def fill(place, folders=FOLDERS):
    for folder, rows in folders.items():
        place.put(f"in/{folder}/part-0", framed([row if type(row) is bytes else tfrfs.encode(row) for row in rows]))
    return place / "in"


def run(*arguments, code=0):
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == code, result.output
    return result


def rows_of(src, *arguments):
    return list(map(json.loads, run("cat", src, *arguments).stdout.splitlines()))


def test_keys_are_string_columns_after_the_features_on_every_back_end(place):
    src, storage = fill(place), ("-O", json.dumps(place.options))
    table = tfrfs.arrow.read_table(src, **place.kw)
    assert table.to_pydict() == COLUMNS and table.schema.names == list(COLUMNS)
    assert tfrfs.arrow.read(src, batch_size=3, **place.kw).read_all() == table
    assert tfrfs.arrow.infer_schema(src, **place.kw) == table.schema
    run("convert", src, place / "out.parquet", *storage)
    assert pq.read_table(pa.BufferReader(place.get("out.parquet"))).to_pydict() == COLUMNS
    assert rows_of(src, *storage)[1:] == [
        {"x": [2], "day": "007", "zone": "a/b"},
        {"x": [3], "day": "8", "zone": None},
        {"x": [4], "day": "9"},
    ]


@pytest.mark.parametrize("part", [slice(None), slice(1, 3), slice(None, None, 2), slice(None, None, -1)], ids=str)
def test_a_reader_keeps_them(local, part):
    table = tfrfs.arrow.read_table(tfrfs.Reader(fill(local))[part])
    assert table.to_pydict() == {name: values[part] for name, values in COLUMNS.items()}


def test_columns_choose_among_them(local):
    src = fill(local)
    assert tfrfs.arrow.read_table(src, columns=["zone"]).to_pydict() == {"zone": COLUMNS["zone"]}
    assert tfrfs.arrow.read(src, columns=["day", "x"]).schema.names == ["day", "x"]
    assert tfrfs.arrow.read_table(src, schema=pa.schema({"x": pa.int8()})).schema.names == ["x"]
    assert tfrfs.arrow.read_table(f"{src}/day=9").schema.names == ["x"]


@pytest.mark.parametrize(
    ("text", "type", "value"),
    [
        ("007", pa.int16(), 7),
        ("007", pa.list_(pa.int64()), [7]),
        ("007", pa.list_(pa.binary(), 1), [b"007"]),
        ("007", pa.dictionary(pa.int8(), pa.string()), "007"),
        ("007", pa.string_view(), "007"),
        ("true", pa.bool_(), True),
        ("0.5", pa.float32(), 0.5),
        ("2024-02-29", pa.date32(), datetime.date(2024, 2, 29)),
    ],
    ids=str,
)
def test_a_schema_casts_them(local, text, type, value):
    src, schema = fill(local, {f"k={text}": [{}, {}], f"k={NULL}": [{}]}), pa.schema({"k": type})
    table = tfrfs.arrow.read_table(src, schema=schema)
    table.validate(full=True)
    assert table.schema == schema and sorted(table["k"].to_pylist(), key=lambda v: v is None) == [value, value, None]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("a", pa.field("k", pa.int64())),
        ("300", pa.field("k", pa.int8())),
        ("123456789", pa.field("k", pa.float32())),
        (NULL, pa.field("k", pa.string(), nullable=False)),
    ],
    ids=str,
)
def test_a_value_that_a_cast_would_change_is_refused(local, text, column):
    with pytest.raises(ValueError, match=r"part-0: the folder value .* does not fit column 'k'"):
        tfrfs.arrow.read_table(fill(local, {f"k={text}": [{}]}), schema=pa.schema([column]))


def test_a_key_that_first_appears_after_the_sample_is_not_dropped(local, monkeypatch):
    monkeypatch.setattr(decoding, "SAMPLE_SIZE", 1)
    src = fill(local, {"a=1": [{}], "a=2/b=3": [{}]})
    with pytest.raises(tfrfs.ExampleError, match=r"'b'.*infer_schema"):
        tfrfs.arrow.read(src).read_all()
    assert tfrfs.arrow.read_table(src).to_pydict() == {"a": ["1", "2"], "b": [None, "3"]}


@pytest.mark.parametrize(("text", "value"), [("007", 7), ("007", b"007"), ("true", 1), ("0.5", 0.5)])
def test_a_feature_that_agrees_with_its_folder_keeps_its_type(local, text, value):
    src = fill(local, {f"k={text}": [{"k": value}, {}]})
    assert tfrfs.arrow.read_table(src).to_pydict() == {"k": [[value], [value]]}
    assert tfrfs.arrow.read_table(src, schema=pa.schema({"k": pa.string()})).to_pydict() == {"k": [text, text]}
    assert rows_of(src) == [{"k": [value.decode() if type(value) is bytes else value]}, {"k": text}]


@pytest.mark.parametrize("value", [4, [3, 3], "03", 3.5], ids=str)
def test_a_feature_that_differs_from_its_folder_is_refused(local, value):
    src = fill(local, {"k=3": [{"x": 1}, {"x": 1}, {"k": value, "x": 1}]})
    says = r"part-0: record 2: feature 'k': is .* but '3' in the name of its folder: list the files"
    for schema in (None, pa.schema({"k": pa.string()})):
        with pytest.raises(tfrfs.ExampleError, match=says):
            tfrfs.arrow.read_table(src, schema=schema)
    assert "record 2: feature 'k'" in run("cat", src, code=1).stderr
    assert "record 2: feature 'k'" in run("convert", src, local / "out.parquet", code=1).stderr
    assert "folder '3'" in run("cat", "--text", src).stdout
    assert tfrfs.arrow.read_table([f"{src}/k=3/part-0"])["k"].null_count == 2
    assert len(tfrfs.arrow.read_table(src, columns=["x"])) == 3


def test_sequences_and_other_records_keep_them(local):
    src = fill(local, {"k=3": [tfrfs.encode_sequence({}, {"k": [1]})]})
    assert tfrfs.arrow.read_table(src).to_pydict() == {"k[]": [[[1]]], "k": ["3"]}
    assert tfrfs.arrow.read_table(src, schema=pa.schema({"k": pa.int8()})).to_pydict() == {"k": [3]}
    fill(local, {"k=4": [b"words"]})
    assert rows_of(src) == [
        {"context": {"k": "3"}, "feature_lists": {"k": [[1]]}},
        {"text": "words", "partition": {"k": "4"}},
    ]
    assert "k  folder '4'" in run("cat", "--text", src).stdout


def test_text_and_schema_show_them_inertly(local):
    src = fill(local, {"k%1B=%1B[2J": [{"x": 1}], "other=1": [{"x": 2}]})
    text, table = run("head", "--text", src).stdout, run("schema", src).stdout
    assert "\x1b" not in text + table and r"k\x1b  folder '\x1b[2J'" in text
    assert "other folder 1 - 1 (50%) 0" in " ".join(table.split())
    assert json.loads(run("schema", "--json", src).stdout)["partitions"] == [
        {"name": "k\x1b", "present": 1},
        {"name": "other", "present": 1},
    ]
