"""Rows and columns against TensorFlow's own messages and parsers."""

import json
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given

import tfrfs
import tfrfs.arrow
from tests.example_wire import FEATURE_LISTS, FEATURES, KINDS, Speller, plain, plain_lists, plain_rows, tagged

TF_TYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}


def corpus(shared, *payloads):
    manifest = json.loads((shared / "corpus/manifest.json").read_text())
    files = [(shared / "corpus" / file["path"], file) for file in manifest if file["payload"] in payloads]
    assert files
    return files


def feature_of(feature):
    kind = feature.WhichOneof("kind")
    return kind and tagged(kind.removesuffix("_list"), getattr(feature, kind).value)


def by_tensorflow(record):
    message = tf.train.SequenceExample.FromString(record)
    context = {name: feature_of(feature) for name, feature in message.context.feature.items()}
    lists = message.feature_lists.feature_list
    return context, {name: list(map(feature_of, steps.feature)) for name, steps in lists.items()}


def by_rows(record):
    context, lists = tfrfs.decode_sequence(record)
    return plain(context), plain_lists(lists)


def assert_same_lists(ragged, column):
    for lengths in ragged.nested_row_lengths():
        assert lengths.numpy().tolist() == column.value_lengths().fill_null(0).to_pylist()
        column = column.flatten()
    np.testing.assert_array_equal(ragged.flat_values.numpy(), column.to_numpy(zero_copy_only=False))


def assert_parsed_alike(records, table):
    """TensorFlow's compiled parser, which shares no code with protobuf's, finds the table's values."""
    context, lists = {}, {}
    for column in table.schema:
        is_list = pa.types.is_list(column.type.value_type)
        kind = KINDS.get(column.type.value_type.value_type if is_list else column.type.value_type, "int64")
        (lists if is_list else context)[column.name] = tf.io.RaggedFeature(TF_TYPES[kind])
    if lists:
        parsed, parsed_lists, _ = tf.io.parse_sequence_example(records, context, lists)
        for name, values in parsed_lists.items():
            assert_same_lists(values, table[name].combine_chunks())
    else:
        parsed = tf.io.parse_example(records, context)
    assert parsed.keys() == context.keys()
    for name, values in parsed.items():
        assert_same_lists(values, table[name].combine_chunks())


def test_the_corpus_decodes_as_in_tensorflow_and_encodes_back(shared):
    for path, file in corpus(shared, "Example", "SequenceExample"):
        records = list(tfrfs.read(path))
        expected = list(map(by_tensorflow, records))
        assert len(records) == file["records"]
        assert list(map(by_rows, records)) == expected, path
        if file["payload"] == "Example":
            assert [plain(tfrfs.decode(record)) for record in records] == [context for context, _ in expected]
            by_row = [tfrfs.encode(tfrfs.decode(record)) for record in records]
        else:
            with pytest.raises(tfrfs.ExampleError, match="SequenceExample"):
                tfrfs.decode(records[0])
            by_row = [tfrfs.encode_sequence(*tfrfs.decode_sequence(record)) for record in records]
        assert list(map(by_tensorflow, by_row)) == expected, path

        table = tfrfs.arrow.read_table(path)
        assert tfrfs.arrow.read(path).schema == tfrfs.arrow.infer_schema(path) == table.schema
        typed = [({name: value for name, value in context.items() if value}, lists) for context, lists in expected]
        assert plain_rows(table) == typed, path
        by_column = tfrfs.arrow.encode(table)
        assert list(map(by_tensorflow, by_column)) == typed, path
        for encoded in (records, by_row, by_column):
            assert_parsed_alike(encoded, table)


def test_no_other_message_in_the_corpus_passes_for_an_example(shared):
    for path, _ in corpus(shared, "other"):
        for record in tfrfs.read(path):
            with pytest.raises(tfrfs.ExampleError):
                tfrfs.decode(record)
        with pytest.raises(tfrfs.ExampleError, match="record 0"):
            tfrfs.arrow.read_table(path)


@given(FEATURES, FEATURE_LISTS)
def test_tensorflow_reads_what_rows_encode(context, lists):
    assert by_tensorflow(tfrfs.encode(context)) == (plain(context), {})
    assert by_tensorflow(tfrfs.encode_sequence(context, lists)) == (plain(context), plain_lists(lists))


def test_tensorflow_parses_empty_names_lists_and_records(tmp_path):
    table = pa.table({"": [[1], [], None], "f": pa.array([[], [0.5], None], pa.list_(pa.float32()))})
    table = table.append_column("s", [[[b""], [], None]])
    tfrfs.arrow.write(tmp_path / "data.gz", table)
    records = [record.numpy() for record in tf.data.TFRecordDataset(str(tmp_path / "data.gz"), "GZIP")]
    assert tf.io.parse_example(records, {"": tf.io.VarLenFeature(tf.int64)})[""].values.numpy().tolist() == [1]
    assert_parsed_alike(records, table.drop_columns(""))


def test_a_tensor_is_refused_with_the_way_to_its_bytes():
    tensor = tf.constant(tfrfs.encode({"a": 1}))
    for attempt in (tfrfs.decode, tfrfs.decode_sequence, lambda tensor: tfrfs.arrow.decode(tf.stack([tensor] * 2))):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            attempt(tensor)
    assert tfrfs.arrow.decode(tf.stack([tensor] * 2).numpy()).to_pydict() == {"a": [[1], [1]]}


def test_rows_agree_with_tensorflows_messages_on_odd_and_mutated_bytes():
    speller, accepted = Speller(random.Random(5), odd=True), 0
    for _ in range(3000):
        record = speller.record()
        assert by_rows(record) == by_tensorflow(record)
        record = speller.mutated()
        try:
            decoded = by_rows(record)
        except tfrfs.ExampleError:
            continue
        assert decoded == by_tensorflow(record)
        accepted += 1
    assert accepted > 100


@pytest.mark.parametrize("other", ["tensorflow", "tfrecord"])
@pytest.mark.parametrize("code", ["import {0}; {1}", "{1}; import {0}; {1}"], ids=["after", "before"])
def test_import_order_does_not_matter(other, code):
    use = "import tfrfs; assert tfrfs.decode(tfrfs.encode({'a': 1}))['a'][0] == 1"
    result = subprocess.run([sys.executable, "-c", code.format(other, use)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
