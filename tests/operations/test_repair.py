"""Records that are large, or that lack checksums, are not damage."""

import gzip
import struct

import pytest

import tfrfs
from tests.reference import framed, header, make_records, masked, write
from tfrfs.format import scan

RECORDS = make_records(3000, 1, 900)
LARGE = [b"a", bytes(5000), b"z"]


@pytest.fixture
def low_default(monkeypatch):
    monkeypatch.setattr(scan, "DEFAULT_MAX_RECORD_SIZE", 1000)


@pytest.mark.parametrize("index", [True, False])
def test_a_plain_file_may_hold_a_record_of_any_size(tmp_path, low_default, index):
    path = write(tmp_path / "a", LARGE, index=index)
    assert list(tfrfs.read(path)) == list(tfrfs.Reader(path)) == tfrfs.Reader(path).take(range(3)) == LARGE
    assert tfrfs.verify(path) == []
    with pytest.raises(tfrfs.CorruptError, match="max_record_size"):
        list(tfrfs.read(write(tmp_path / "a.gz", LARGE, index=index)))


@pytest.mark.parametrize("name", ["a", "a.gz", "a.zz"])
def test_repair_never_drops_a_record_for_its_size(tmp_path, low_default, name):
    path = write(tmp_path / name, LARGE)
    with pytest.raises(tfrfs.CorruptError, match="max_record_size"):
        tfrfs.repair(path, tmp_path / "out", max_record_size=1000)
    assert not (tmp_path / "out").exists()
    assert tfrfs.repair(path, tmp_path / "out") == [] and list(tfrfs.read(tmp_path / "out")) == LARGE


def unchecked(record, zeros):
    start = struct.pack("<QI", len(record), 0) if "length" in zeros else header(len(record))
    return start + record + (bytes(4) if "payload" in zeros else masked(record))


@pytest.mark.parametrize("codec", [bytes, gzip.compress])
@pytest.mark.parametrize("zeros", ["length", "payload", "length and payload"])
def test_records_with_zero_checksums_are_framed_anew_when_asked(tmp_path, codec, zeros):
    (path := tmp_path / "a").write_bytes(codec(b"".join(unchecked(record, zeros) for record in RECORDS)))
    with pytest.raises(tfrfs.CorruptError, match="tfrfs repair --reframe"):
        list(tfrfs.read(path))
    assert tfrfs.repair(path, tmp_path / "out", reframe=True) == []
    assert (tmp_path / "out").read_bytes() == framed(RECORDS)


def test_reframing_invents_no_record_and_excuses_no_wrong_checksum(tmp_path):
    wrong = framed([b"wrong"])[:-1] + b"\1"
    (tmp_path / "a").write_bytes(unchecked(b"a", "payload") + wrong + unchecked(b"b", "length") + bytes(160))
    assert len(tfrfs.repair(tmp_path / "a", tmp_path / "out", reframe=True)) == 2
    assert list(tfrfs.read(tmp_path / "out")) == [b"a", b"b"]
