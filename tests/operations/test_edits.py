import bz2
import gzip
import io
import os
import pickle

import pytest
from hypothesis import settings

import tfrfs
from tests.edit_machine import EditMachine
from tests.reference import SUFFIXES, framed, make_records, members, noise, parsed, write
from tfrfs.storage.local import LocalStore

RECORDS = make_records(900, 8, 200)


class TestEdits(EditMachine.TestCase):
    settings = settings(max_examples=25, stateful_step_count=15)


def dataset(folder, suffix=".gz"):
    with tfrfs.ShardedWriter(folder / f"t-{{shard}}{suffix}", max_records=300, chunk_size=2000) as writer:
        writer.write_many(RECORDS)
    return folder / "t-*"


def test_only_members_at_a_cut_are_packed_anew(tmp_path):
    path = write(tmp_path / "a.gz", RECORDS, chunk_size=2000, level=9)
    before = [member for member, _, _ in members(path.read_bytes())]
    tfrfs.remove(path, [450], level=0)
    after = [member for member, _, _ in members(path.read_bytes())]
    assert len(set(before) - set(after)) == len(set(after) - set(before)) == 1
    tfrfs.concat([path, path], tmp_path / "b.gz", level=0)
    assert (tmp_path / "b.gz").read_bytes() == path.read_bytes() * 2


def test_remove_rewrites_only_the_shards_affected(tmp_path):
    src = dataset(tmp_path)
    inodes = [(tmp_path / f"t-{number}.gz").stat().st_ino for number in range(3)]
    assert tfrfs.remove(src, lambda record: record.startswith((b"7:", b"899:"))) == 2
    assert [(tmp_path / f"t-{n}.gz").stat().st_ino == inodes[n] for n in range(3)] == [False, True, False]
    assert list(tfrfs.Reader(src)) == RECORDS[:7] + RECORDS[8:899]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_dense_removal(tmp_path, suffix):
    records = make_records(30_000)
    path = write(tmp_path / f"a{suffix}", records)
    assert tfrfs.remove(path, slice(None, 20_000, 2)) == 10_000
    assert list(tfrfs.Reader(path)) == records[1:20_000:2] + records[20_000:]


@pytest.mark.parametrize(("dst", "files"), [("out/one.zz", 1), ("out/", 3), ("out/n{shard}", 3)])
def test_remove_can_write_elsewhere(tmp_path, dst, files):
    src = dataset(tmp_path)
    tfrfs.remove(src, [0, 0, -900, 500], dst=f"{tmp_path}/{dst}")
    assert list(tfrfs.Reader(tmp_path / "out")) == RECORDS[1:500] + RECORDS[501:]
    assert len(tfrfs.info(tmp_path / "out")) == files and list(tfrfs.Reader(src)) == RECORDS


def test_everything_is_checked_before_anything_changes(tmp_path):
    src = dataset(tmp_path)
    with pytest.raises(IndexError):
        tfrfs.remove(src, [0, 900])
    with pytest.raises(TypeError):
        tfrfs.remove(src, [True, False])
    with pytest.raises(ValueError, match="twice"):
        tfrfs.remove([tmp_path / "t-0.gz"] * 2, [0])
    (tmp_path / "t-3").write_bytes(bz2.compress(framed(RECORDS)))
    with pytest.raises(ValueError, match="convert"):
        tfrfs.remove(src, [0, 1000])
    assert list(tfrfs.Reader(src)) == RECORDS * 2


def test_a_rival_during_an_edit_changes_no_shard(tmp_path):
    src = dataset(tmp_path)

    def rival(size):
        if len(tfrfs.Reader(src)) == 900:
            write(tmp_path / "t-2.gz", [b"rival"], "a")

    with pytest.raises(tfrfs.ConflictError):
        tfrfs.remove(src, [0, 899], progress=rival)
    assert list(tfrfs.Reader(src)) == [*RECORDS, b"rival"]


def test_a_failure_part_way_says_how_to_finish(tmp_path, monkeypatch):
    src, real = dataset(tmp_path), LocalStore.move
    monkeypatch.setattr(LocalStore, "move", lambda *args: 1 / (args[2].name != "t-1.gz") and real(*args))
    with pytest.raises(tfrfs.PartialWriteError, match="tfrfs repair") as caught:
        tfrfs.remove(src, [1, 2, 400, 800])
    monkeypatch.undo()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.changed, len(error.unchanged)) == ([f"{tmp_path}/t-0.gz"], 2)
    with pytest.raises(tfrfs.UnfinishedError):
        tfrfs.remove(src, [1, 2, 400, 800])
    assert tfrfs.repair(src) == []
    assert list(tfrfs.Reader(src)) == [record for n, record in enumerate(RECORDS) if n not in (1, 2, 400, 800)]


def test_a_damaged_record_can_be_removed(tmp_path):
    path = write(tmp_path / "a", RECORDS)
    path.write_bytes(path.read_bytes().replace(RECORDS[450], bytes(len(RECORDS[450]))))
    tfrfs.remove(path, [450])
    assert list(tfrfs.read(path)) == RECORDS[:450] + RECORDS[451:]


def test_split_by_records_and_bytes(tmp_path):
    src = dataset(tmp_path)
    urls = tfrfs.split(src, tmp_path / "r-{shard:05d}-of-{shards:05d}", max_records=400)
    assert [len(tfrfs.Reader(url)) for url in urls] == [400, 400, 100] and urls[0].endswith("r-00000-of-00003")
    urls = tfrfs.split(src, tmp_path / "b-{shard}", max_bytes=10_000)
    assert all(9_700 < os.path.getsize(url) <= 10_000 for url in urls[:-1]) and list(tfrfs.Reader(urls)) == RECORDS
    for options in ({}, {"shards": 0}, {"shards": 2, "max_bytes": 5}):
        with pytest.raises(ValueError):
            tfrfs.split(src, tmp_path / "x-{shard}", **options)
    with pytest.raises(FileExistsError):
        tfrfs.split(src, tmp_path / "b-{shard}", shards=2, mode="x")


@pytest.mark.parametrize("edit", [lambda path: write(path, [b"a"], "a"), lambda path: tfrfs.remove(path, [0])])
def test_an_edit_keeps_the_codec_and_drops_hadoops_checksum(tmp_path, edit):
    (tmp_path / "part-0").write_bytes(gzip.compress(framed(RECORDS)))
    (tmp_path / ".part-0.crc").write_bytes(b"crc\0")
    for _ in range(2):
        edit(tmp_path / "part-0")
        assert members((tmp_path / "part-0").read_bytes()) and not (tmp_path / ".part-0.crc").exists()
        (tmp_path / ".part-0.crc").write_bytes(b"crc\0")
    with pytest.raises(ValueError, match="keeps"):
        tfrfs.Writer(tmp_path / "part-0", "a", compression="zlib")


def test_a_single_member_stays_single(tmp_path):
    path = write(write(tmp_path / "a.gz", RECORDS, single_member=True), [b"more"], "a")
    assert path.read_bytes()[3] == 0 and parsed(path.read_bytes()) == [*RECORDS, b"more"]


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_file_objects_can_be_edited(compression):
    file = write(io.BytesIO(), [], compression=compression)
    for start in (0, 450):
        write(file, RECORDS[start : start + 450], "a")
    tfrfs.remove(file, [3])
    joined = io.BytesIO()
    tfrfs.concat([file, file], joined)
    assert parsed(file.getvalue()) * 2 == parsed(joined.getvalue()) == (RECORDS[:3] + RECORDS[4:]) * 2


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_local_append_is_in_place_and_hidden_until_it_closes(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", RECORDS)
    before, inode = path.read_bytes(), path.stat().st_ino
    with pytest.raises(ZeroDivisionError), tfrfs.Writer(path, "a") as writer:
        writer.write_many(noise(9, 1 << 20))
        assert path.read_bytes() == before
        during = tfrfs.Reader(path)
        assert list(tfrfs.read(path)) == list(during) == RECORDS
        raise ZeroDivisionError
    assert path.read_bytes() == before and list(during) == RECORDS
    assert os.listdir(tmp_path / ".tfrfs") == [f"a{suffix}.idx"]
    write(path, [b"more"], "a")
    assert path.read_bytes().startswith(before) and path.stat().st_ino == inode


def test_appending_leaves_a_hard_linked_snapshot_alone(tmp_path):
    os.link(write(tmp_path / "a", RECORDS), tmp_path / "snapshot")
    write(tmp_path / "a", [b"more"], "a")
    assert list(tfrfs.read(tmp_path / "snapshot")) == RECORDS


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("tear", [lambda data: data[:-9], lambda data: data + data[:25]], ids=["cut", "half added"])
def test_appending_refuses_a_tail_that_something_else_tore(tmp_path, suffix, tear):
    path = write(tmp_path / f"a{suffix}", RECORDS)
    path.write_bytes(torn := tear(path.read_bytes()))
    with pytest.raises(tfrfs.CorruptError, match="tfrfs repair"):
        tfrfs.Writer(path, "a")
    assert tfrfs.repair(path) and path.read_bytes() == torn


def test_appending_after_another_tool_did(tmp_path):
    path = write(tmp_path / "a", RECORDS)
    path.write_bytes(framed([*RECORDS, b"theirs"]))
    assert list(tfrfs.Reader(write(path, [b"ours"], "a"))) == [*RECORDS, b"theirs", b"ours"]
