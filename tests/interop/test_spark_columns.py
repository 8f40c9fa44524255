"""Spark's decimals and vectors on their way to floats. These need pyspark, but no session."""

from decimal import Decimal

import pyarrow as pa
import pytest

import tfrfs
from tfrfs.spark.columns import to_blocks


def encode(values):
    return [record for block in to_blocks(pa.record_batch({"id": values}), None, 1) for record in block.records()]


@pytest.mark.parametrize("number", [123456789, 2**60 + 1, Decimal(2**40) + Decimal("0.000001")])
@pytest.mark.parametrize("nested", [False, True])
def test_a_decimal_that_float32_would_change_is_refused(number, nested):
    values = pa.array([Decimal(1), Decimal(number)], pa.decimal128(38, 6))
    with pytest.raises(ValueError, match=r"column 'id'.* would become"):
        encode(pa.ListArray.from_arrays([0, 2], values) if nested else values)


def test_other_decimals_are_kept_or_rounded():
    numbers = [Decimal("1.1"), Decimal(2**60), Decimal(10**19 + 1)]
    assert encode(pa.array([*numbers, None], pa.decimal128(38, 18))) == [
        *(tfrfs.encode({"id": float(number)}) for number in numbers),
        tfrfs.encode({}),
    ]


def test_a_vector_that_float32_would_change_is_refused():
    with pytest.raises(ValueError, match=r"column 'id'.* would become"):
        empty = {"size": pa.nulls(1, pa.int32()), "indices": pa.nulls(1, pa.list_(pa.int32()))}
        encode(pa.record_batch({"type": [1], **empty, "values": [[123456789.0]]}).to_struct_array())
