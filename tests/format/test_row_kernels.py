"""Rows with the compiled kernels, against rows with protobuf alone, as in a bare install."""

import contextlib
import gc
import random
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.example_wire import FEATURE_LISTS, FEATURES, RANKING_LISTS, Speller, entry, field, plain, plain_lists, varint
from tests.reference import run_python
from tfrfs import ExampleError, decode, decode_sequence, encode, encode_sequence
from tfrfs.format import example, example_encoding
from tfrfs.format.example_messages import sequence_example_class
from tfrfs.format.kernels import deferred, rows

FILL, PACK = rows.row_filler(example.BytesList), rows.varint_packer()
ROW = {"id": 7, "big": np.arange(300), "x": [0.5, 1.5], "text": ["a", "bc" * 200], "none": None}


@contextlib.contextmanager
def kernels(are_used):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deferred, "CALLS_BEFORE_LOADING", 0)
        patch.setattr(example._filler, "loaded", FILL if are_used else None)
        patch.setattr(example_encoding._varints, "loaded", PACK if are_used else None)
        yield patch


def outcome(function, record):
    """Lists, since the order of the names must agree too."""
    try:
        found = function(record)
    except ExampleError as error:
        return str(error)
    features, lists = found if function is decode_sequence else (found, {})
    return list(plain(features).items()), list(plain_lists(lists).items())


def outcomes(records, are_used):
    with kernels(are_used):
        return [outcome(function, record) for record in records for function in (decode, decode_sequence)]


@pytest.mark.parametrize("make", [Speller.record, Speller.mutated])
def test_kernels_give_the_results_and_errors_of_protobuf(make):
    speller = Speller(random.Random(5), odd=True)
    records = [make(speller) for _ in range(4000)] + RANKING_LISTS + [b"", field(1, entry(b"\xed\xa0\x80", b""))]
    assert outcomes(records, True) == outcomes(records, False)


def test_kernels_take_every_regular_row_by_themselves():
    speller = Speller(random.Random(6))
    records = [speller.record() for _ in range(1000)]
    with kernels(False):
        expected = [outcome(decode_sequence, record) for record in records]
    with kernels(True) as patch:
        patch.setattr(example, "_parse", None)
        assert [outcome(decode_sequence, record) for record in records] == expected


@settings(deadline=None, derandomize=True)
@given(FEATURES, FEATURE_LISTS)
def test_kernels_encode_what_protobuf_would(context, lists):
    with kernels(True):
        record = encode_sequence(context, lists)
    with kernels(False):
        assert encode_sequence(context, lists) == record
    assert sequence_example_class().FromString(record).SerializeToString() == record


@pytest.mark.parametrize("are_used", [True, False])
@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.sampled_from([1, 3, 40]), st.sampled_from([list, tuple, np.array]))
def test_kernels_and_lists_spell_every_size_of_varint(are_used, count, container):
    edges = [sign * (1 << bits) + step for bits in range(64) for sign in (1, -1) for step in (-1, 0)]
    with kernels(are_used):
        for number in (edge for edge in edges if -(2**63) <= edge < 2**63):
            expected = field(1, entry(b"n", field(3, field(1, varint(number) * count))))
            assert encode({"n": container([number] * count)}) == expected


@pytest.mark.parametrize("are_used", [True, False])
def test_decoded_values_are_the_callers_own(are_used):
    record = encode(ROW)
    with kernels(are_used):
        first, second = decode(record), decode(memoryview(record))
    for name in ("id", "big", "x"):
        assert first[name].flags.owndata
        first[name][:] = 0
    first["text"].clear()
    assert encode(second) == record == encode(ROW)


def test_no_reference_is_leaked_or_dropped():
    good = encode_sequence(ROW, {"steps": [None, [1], [2, 3]]})
    bad_name = good + field(1, entry(b"\xff", field(3, field(1, b"\1"))))
    bad_step = good + field(2, entry(b"s", field(1, field(1, field(1, b"text"))) + b"\x12\0"))

    def counts():
        for record in (good, bad_name, bad_step) * 1000:
            features, lists = {}, {}
            assert FILL(id(record), id(features), id(lists)) == (record is good)
        gc.collect()
        shared = None, example.BytesList, np.dtype("int64"), np.dtype("float32"), np.empty, 1, 2, good
        return np.array([tracemalloc.get_traced_memory()[0] // 16, *map(sys.getrefcount, shared)])

    tracemalloc.start()
    try:
        counts()
        change = counts() - counts()
    finally:
        tracemalloc.stop()
    assert abs(change).max() < 200


@pytest.mark.parametrize(("setup", "loads"), [("", True), ("sys.modules['numba'] = None", False)])
def test_numba_loads_only_for_many_rows_and_is_optional(setup, loads):
    result = run_python(f"""
import sys, tfrfs
{setup}
def rows(count):
    for number in range(count):
        assert tfrfs.decode(tfrfs.encode({{"n": range(number, number + 20)}}))["n"][0] == number
    return "tfrfs.format.kernels.rows" in sys.modules
assert not rows(10)
assert rows({deferred.CALLS_BEFORE_LOADING}) == {loads} and "pyarrow" not in sys.modules
""")
    assert result.returncode == 0, result.stderr
