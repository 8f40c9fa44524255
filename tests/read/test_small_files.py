"""The short way through small local files must notice all that the usual way does."""

import os

import pytest

import tfrfs
from tests.reference import framed, make_records, write
from tfrfs.storage.local_source import LocalSource

RECORDS = make_records(10, 5, 100)


@pytest.mark.parametrize("name", ["a", "a.gz"])
@pytest.mark.parametrize("index", [True, False])
def test_neither_the_file_nor_its_index_is_held_open(tmp_path, monkeypatch, name, index):
    write(tmp_path / name, RECORDS, index=index)
    monkeypatch.setattr(LocalSource, "_open", None)
    assert list(tfrfs.read(tmp_path / name)) == RECORDS


def test_a_cut_between_records_is_noticed_by_the_index(tmp_path):
    write(tmp_path / "a", RECORDS)
    os.truncate(tmp_path / "a", len(framed(RECORDS[:7])))
    with pytest.raises(tfrfs.CorruptError, match=r"record 7 .*truncated"):
        list(tfrfs.read(tmp_path / "a"))


def test_every_damaged_byte_is_noticed(tmp_path):
    data = framed(RECORDS[:3])
    for place in range(len(data)):
        (tmp_path / "a").write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        with pytest.raises(tfrfs.CorruptError):
            list(tfrfs.read(tmp_path / "a"))


def test_the_limit_on_a_record_holds(tmp_path):
    write(tmp_path / "a", [b"12345"])
    with pytest.raises(tfrfs.CorruptError, match="max_record_size"):
        list(tfrfs.read(tmp_path / "a", max_record_size=4))


def test_two_states_of_a_folder_are_not_mixed(tmp_path):
    for name in "12":
        write(tmp_path / f"part-{name}", [b"old"])
    records = tfrfs.read(tmp_path)
    assert next(records) == b"old"
    for name in "12":
        write(tmp_path / f"part-{name}", [b"new"])
    with pytest.raises(tfrfs.ConflictError):
        next(records)
