import functools
import pickle

import numpy as np
import pytest

import tfrfs
from tests.reference import run_python, write

RECORDS = [b"%d" % number for number in range(600)]


@pytest.fixture
def reader(tmp_path):
    return tfrfs.Reader(write(tmp_path / "data.gz", RECORDS))


def as_array(records):
    return np.array(list(map(int, records)))


@pytest.mark.parametrize("transform, batched", [(int, False), (as_array, True)])
def test_it_is_a_sequence_that_pickles(reader, transform, batched):
    mapped = pickle.loads(pickle.dumps(reader.map(transform, batched=batched)))
    assert len(mapped) == 600
    assert (mapped[np.int64(7)], mapped[-1]) == (7, 599)
    assert list(mapped) == list(range(600))
    assert list(reversed(mapped[10:50:3])) == list(range(10, 50, 3))[::-1]
    assert mapped.take([5, 2, 5]) == mapped.__getitems__(np.array([5, 2, 5])) == [5, 2, 5]
    assert mapped.take([]) == list(mapped[:0]) == []
    assert mapped.map(str).take([3]) == ["3"]
    with pytest.raises(IndexError, match="out of range"):
        mapped[600]


def test_a_batched_transform_is_called_once_a_batch(reader):
    calls = []
    reader.map(lambda records: calls.append(records) or records, batched=True).take([9, 1])
    assert calls == [[b"9", b"1"]]


def test_a_batched_transform_must_keep_the_records_apart(reader):
    with pytest.raises(ValueError, match="1 items for 2 records"):
        reader.map(lambda records: records[1:], batched=True).take([0, 1])
    with pytest.raises(TypeError, match="collate_fn"):
        reader.map(lambda records: {"a": 1, "b": 2}, batched=True).take([0, 1])
    with pytest.raises(TypeError, match="callable"):
        reader.map("decode")


def test_repr_is_the_same_in_another_process(reader, tmp_path):
    mapped = reader.map(functools.partial(tfrfs.decode)).map(lambda rows: rows, batched=True)
    assert repr(mapped).startswith(f"{reader!r}.map(decode).map(") and "0x" not in repr(mapped)
    code = "import sys, tfrfs; print(repr(tfrfs.Reader(sys.argv[1]).map(tfrfs.decode)[1:]))"
    assert run_python(code, tmp_path / "data.gz").stdout.strip() == repr(reader.map(tfrfs.decode)[1:])
