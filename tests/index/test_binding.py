"""An index is bound to the content that it was made for."""

import gzip
import os
import random
import shutil
import zlib

import pytest

import tfrfs
from tests.reference import SUFFIXES, framed, write

RECORDS = [b"%084d" % number for number in range(1000)]
MERGED = [*RECORDS[:500], b"m" * 184, *RECORDS[502:]]  # The same size and ends, and every later record moves up.
RELABELLED = [*RECORDS[:500], b"x" * 84, *RECORDS[501:]]


def drop_label(path):
    index = path.parent / f".tfrfs/{path.name}.idx"
    os.replace(shutil.copyfile(index, path.parent / "copy"), index)


@pytest.mark.parametrize("records", [MERGED, RELABELLED], ids=["merged", "relabelled"])
@pytest.mark.parametrize("backend", ["local", "memory", "s3", "gcs"])
def test_a_shard_that_another_program_rewrote_is_noticed_on_opening(request, backend, records):
    place = request.getfixturevalue(backend)
    url = write(place / "a", RECORDS, **place.kw)
    place.put("a", framed(records))
    for attempt in (lambda: tfrfs.Reader(url, **place.kw), lambda: tfrfs.remove(url, [700], **place.kw)):
        with pytest.raises(tfrfs.BadIndexError, match="tfrfs index"):
            attempt()
    assert list(tfrfs.Reader(write(url, [b"more"], "a", **place.kw), **place.kw)) == [*records, b"more"]


def test_a_shard_that_was_only_touched_still_opens(tmp_path):
    os.utime(path := write(tmp_path / "a", RECORDS), (1, 1))
    with pytest.warns(RuntimeWarning, match="tfrfs index"):
        assert tfrfs.Reader(path)[700] == RECORDS[700]


def test_with_no_label_each_read_checks_its_record(tmp_path):
    (path := write(tmp_path / "a", RECORDS)).write_bytes(framed(RELABELLED))
    drop_label(path)
    reader = tfrfs.Reader(path)
    for attempt in (lambda: reader[500], lambda: reader.take(range(0, 1000, 10)), lambda: list(reader)):
        with pytest.raises(tfrfs.BadIndexError, match="another record") as caught:
            attempt()
        assert caught.value.record == 500
    assert [type(problem) for problem in tfrfs.verify(path)] == [tfrfs.BadIndexError]


def test_with_no_label_a_removal_checks_the_whole_shard(tmp_path):
    (path := write(tmp_path / "a", RECORDS)).write_bytes(framed(MERGED))
    drop_label(path)
    with pytest.raises(tfrfs.BadIndexError):
        tfrfs.remove(path, [700])
    assert list(tfrfs.read(path)) == MERGED


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("index", [True, False])
def test_the_fingerprint_changes_with_any_record(tmp_path, suffix, index):
    def fingerprint(records):
        return tfrfs.Reader(write(tmp_path / f"a{suffix}", records, index=index, chunk_size=999, level=0)).fingerprint

    variants = [[*RECORDS[:number], b"x" * 84, *RECORDS[number + 1 :]] for number in range(100, 900, 40)]
    swapped = [*RECORDS[:500], RECORDS[501], RECORDS[500], *RECORDS[502:]]
    assert len({fingerprint(records) for records in [RECORDS, swapped, *variants, RECORDS]}) == 2 + len(variants)


@pytest.mark.parametrize("step", [64, 1 << 20])
def test_an_edit_that_copies_unread_gives_the_index_that_a_scan_gives(tmp_path, monkeypatch, step):
    monkeypatch.setattr("tfrfs.format.index._STEP", step)
    path = write(write(tmp_path / "a", RECORDS[:600]), RECORDS[600:], "a")
    tfrfs.remove(path, [3, 700])
    tfrfs.concat([path, path], path)
    edited = (tmp_path / ".tfrfs/a.idx").read_bytes()
    tfrfs.build_index(path)
    assert (tmp_path / ".tfrfs/a.idx").read_bytes() == edited


def test_an_index_that_is_kept_elsewhere_holds_no_readable_record(tmp_path):
    rng = random.Random(0)
    records = [b"secret " + rng.randbytes(40).hex().encode() for _ in range(50_000)]
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(framed(records), 1))
    scanned = tfrfs.Reader(path).fingerprint

    def first_window(index):
        data = index.read_bytes()
        try:
            return zlib.decompressobj(-15).decompress(data[len(data) - int.from_bytes(data[48:56], "little") :])
        except zlib.error:
            return b""

    for index, stored in ((True, ".tfrfs/a.gz.idx"), (tmp_path / "apart.idx", "apart.idx")):
        tfrfs.build_index(path, index=index)
        reader = tfrfs.Reader(path, index=index)
        assert reader.take(range(0, 50_000, 999)) == records[::999] and reader.fingerprint == scanned
        assert (b"secret" in first_window(tmp_path / stored)) == (index is True)


@pytest.mark.parametrize("place", [0, 9, 50_000, 100_013, None], ids=["length", "header", "payload", "footer", "other"])
def test_every_part_of_a_large_record_is_checked(tmp_path, place):
    records = [bytes([number]) * 100_000 for number in range(3)]
    path, content = write(tmp_path / "a", records), bytearray(framed(records))
    if place is None:
        content = framed([records[0], records[0], records[2]])
    else:
        content[100_016 + place] ^= 1
    path.write_bytes(content)
    drop_label(path)
    reader = tfrfs.Reader(path)
    assert reader.take([0, 2]) == records[::2]
    with pytest.raises(tfrfs.BadIndexError if place is None else tfrfs.CorruptError, match="record 1"):
        reader[1]
