import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given

from tests.example_wire import FEATURE_LISTS, FEATURES, RANKING_LISTS, entry, field, plain, plain_lists
from tfrfs.errors import ExampleError, TFRecordError
from tfrfs.format.example import BytesList, decode, decode_sequence
from tfrfs.format.example_encoding import encode, encode_sequence


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, ("int64", [7])),
        (True, ("int64", [1])),
        ([True, 2, np.uint8(3), np.False_], ("int64", [1, 2, 3, 0])),
        ((-(2**63), 2**63 - 1), ("int64", [-(2**63), 2**63 - 1])),
        (range(100), ("int64", list(range(100)))),
        (np.array([True, False]), ("int64", [1, 0])),
        (np.arange(6, dtype=">u2").reshape(2, 3).T, ("int64", [0, 3, 1, 4, 2, 5])),
        (np.array([], np.int8), ("int64", [])),
        (0.1, ("float", [float(np.float32(0.1))])),
        ([np.float16(2), float("-inf")], ("float", [2.0, float("-inf")])),
        (3.4028235e38, ("float", [float(np.finfo(np.float32).max)])),
        (np.array([]), ("float", [])),
        ([0, 0.5, True, np.int8(-3), 2**40], ("float", [0.0, 0.5, 1.0, -3.0, 2.0**40])),
        (np.array([1, 0.5], object), ("float", [1.0, 0.5])),
        (2.0**24 - 0.25, ("float", [2.0**24])),
        (2.0**24 + 2, ("float", [2.0**24 + 2])),
        (np.float32(123456789), ("float", [123456792.0])),
        ([1e19, -6.02e23], ("float", np.array([1e19, -6.02e23], np.float32).tolist())),
        ("é", ("bytes", [b"\xc3\xa9"])),
        (b"a\0\0", ("bytes", [b"a\0\0"])),
        (np.bytes_(b"a\0"), ("bytes", [b"a\0"])),
        (["a", b"\0", bytearray(b"c"), memoryview(b"d")], ("bytes", [b"a", b"\0", b"c", b"d"])),
        (np.array(["x", "yz"]), ("bytes", [b"x", b"yz"])),
        (np.array([b"x\0"], object), ("bytes", [b"x\0"])),
        (b"", ("bytes", [b""])),
        (BytesList(), ("bytes", [])),
        ([], None),
        (None, None),
    ],
)
def test_values_keep_their_kind(value, expected):
    assert plain(decode(encode({"x": value}))) == {"x": expected}


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (2**63, ValueError),
        ([0, -(2**63) - 1], ValueError),
        (10**400, ValueError),
        (np.array([2**63], np.uint64), ValueError),
        ([np.uint64(2**63)], ValueError),
        (1e39, ValueError),
        (np.array([0, -1e300]), ValueError),
        ("\ud800", ValueError),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError),
        ([1, 2.5, "a"], TypeError),
        ([10**400, 0.5], ValueError),
        ([1, "a"], TypeError),
        ([1, None], TypeError),
        ([[1], [2]], TypeError),
        ({1, 2}, TypeError),
        ({"a": 1}, TypeError),
        (1j, TypeError),
        ([np.timedelta64(1, "s")], TypeError),
        (np.array(["2020-01-01"], "M8[ns]"), TypeError),
    ],
)
def test_a_value_that_does_not_fit_is_named(value, error):
    with pytest.raises(error, match="feature 'bad'"):
        encode({"good": 1, "bad": value})
    with pytest.raises(error, match="feature 'bad': step 1"):
        encode_sequence({}, {"bad": [None, value]})


@pytest.mark.parametrize(
    "value",
    [
        2.0**24 + 1,
        -1798871935.0,
        1798871936.25,
        2.0**63 - 1024,
        np.float64(123456789),
        [0.5, float("nan"), 123456789.0],
        np.array([[float("inf"), 123456789]]),
        np.array([123456789], ">f8"),
        [0.5, 123456789],
        [0.5, 2**60 + 1],  # As a float64 it would already have lost its last bit.
        [0.5, np.uint64(2**64 - 1)],
    ],
    ids=str,
)
def test_a_large_number_that_float32_would_change_is_refused(value):
    with pytest.raises(ValueError, match=r"feature 'id': .* would become .*int64.*float32"):
        encode({"id": value})
    with pytest.raises(ValueError, match=r"feature 'id': step 1: .* would become"):
        encode_sequence({}, {"id": [0.5, value]})


def test_steps_of_python_ints_become_floats_beside_steps_of_floats():
    _, lists = decode_sequence(encode_sequence({}, {"x": [0, [1, 2], None, 0.5]}))
    assert plain_lists(lists) == {"x": [("float", [0.0]), ("float", [1.0, 2.0]), None, ("float", [0.5])]}
    with pytest.raises(ValueError, match="feature 'x': step 0: 123456789 would become"):
        encode_sequence({}, {"x": [123456789, 0.5]})


def test_a_buffer_of_pointers_is_not_taken_for_a_record():
    for function in (decode, decode_sequence):
        with pytest.raises(TypeError, match="must be bytes"):
            function(np.array(encode({"a": 1}), object))


@pytest.mark.parametrize("record", RANKING_LISTS)
def test_a_list_of_examples_is_not_taken_for_one(record):
    with pytest.raises(ExampleError, match="ExampleListWithContext"):
        decode_sequence(record)
    with pytest.raises(ExampleError):
        decode(record)


def test_a_name_may_start_with_a_new_line():
    assert decode_sequence(encode_sequence({"\na": None}, {"\nb": []})) == ({"\na": None}, {"\nb": []})


def test_names_and_steps_are_checked():
    with pytest.raises(TypeError, match="feature 1: a name must be a str"):
        encode({"a": 1, 1: 2})
    with pytest.raises(TypeError, match="mapping"):
        encode([("a", 1)])
    for steps in ("text", 3, None, {1}):
        with pytest.raises(TypeError, match="feature 'x': a feature list must be"):
            encode_sequence({}, {"x": steps})


@given(FEATURES)
def test_examples_round_trip_in_any_order(features):
    record = encode(features)
    assert plain(decode(record)) == plain(features)
    assert encode(decode(memoryview(record))) == record == encode(dict(reversed(features.items())))


@given(FEATURES, FEATURE_LISTS)
def test_sequences_round_trip(context, lists):
    record = encode_sequence(context, lists)
    decoded = decode_sequence(record)
    assert (plain(decoded[0]), plain_lists(decoded[1])) == (plain(context), plain_lists(lists))
    assert encode_sequence(*decoded) == record


def test_an_array_gives_a_step_for_each_row():
    _, lists = decode_sequence(encode_sequence({}, {"x": np.arange(4).reshape(2, 2)}))
    assert plain_lists(lists) == {"x": [("int64", [0, 1]), ("int64", [2, 3])]}


def test_the_last_of_a_repeated_key_wins():
    assert plain(decode(encode({"a": 1, "b": 2}) + encode({"a": "x"}))) == {"a": ("bytes", [b"x"]), "b": ("int64", [2])}


@pytest.mark.parametrize(
    ("record", "says"),
    [
        (encode_sequence({"a": 1}, {"b": [1]}), "decode_sequence"),
        (b"\x09" + bytes(8) + field(3, b"brain.Event:2"), "event"),
        (encode({"a": 1}) + field(7, b"more"), "unknown fields"),
        (field(1, entry(b"a", field(3, field(2, b"")))), "unknown fields"),
        (field(1, entry(b"\xff", b"")), "do not parse"),
        (encode({"a": 1})[:-1], "do not parse"),
        (b"plain text", "not an Example"),
    ],
)
def test_other_records_raise(record, says):
    with pytest.raises(ExampleError, match=says):
        decode(record)


def test_the_message_classes_outlive_a_garbage_collection():
    record = encode_sequence({"a": 1}, {"b": [0.5]})
    gc.collect()
    assert encode_sequence(*decode_sequence(record)) == record


def test_the_error_pickles():
    error = pickle.loads(pickle.dumps(ExampleError("why", "file", 0, "x")))
    assert isinstance(error, TFRecordError) and isinstance(error, ValueError)
    assert str(error) == "file: record 0: feature 'x': why"


def test_importing_loads_no_protobuf():
    code = "import sys, tfrfs.format.example; print('google.protobuf' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
