"""Only sources and an earlier run's shards are deleted, an index replaces only an index, and losses are reported."""

import gzip
import io
import os
import shutil
from pathlib import Path

import pytest

import tfrfs
from tests.reference import framed, noise, run_python, write
from tests.storage.s3_stub import error, s3_stub
from tests.write.set_changes import NEW, NUMBERED, OLD, litter, write_set
from tfrfs.format.detect import UNFINISHED_MARK
from tfrfs.storage import write_ids

GOLDEN = Path(__file__).parents[1] / "golden"


def test_a_file_that_arrives_during_a_write_is_kept(place):
    with tfrfs.ShardedWriter(place / "events-{shard}", max_records=2, **place.kw) as writer:
        writer.write_many(NEW)
        write(place / "events-20270102", OLD, **place.kw)
    assert list(tfrfs.read(place / "events-20270102", **place.kw)) == OLD


@pytest.mark.parametrize("after_a_run", [False, True])
@pytest.mark.parametrize("number", [0, 2])
def test_a_file_of_another_kind_is_refused_by_name(place, after_a_run, number):
    write_set(place / NUMBERED, OLD, index=after_a_run, **place.kw)
    place.put(f"t-0000{number}", b"notes, and no records")
    before = place.names()
    with pytest.raises(ValueError, match=f"t-0000{number} fits the pattern, but is not a TFRecord file"):
        write_set(place / NUMBERED, NEW[:2], **place.kw)
    assert place.names() == before


def test_shards_of_unknown_origin_are_replaced_but_never_deleted(place):
    for number in range(3):
        write(place / f"t-0000{number}", [OLD[number]], **place.kw)
    with pytest.raises(ValueError, match="t-00002 fits the pattern, but is not known to be from an earlier run"):
        write_set(place / NUMBERED, NEW[:4], **place.kw)
    assert list(tfrfs.read(place.root, **place.kw)) == OLD[:3] and not litter(place.names())
    write_set(place / NUMBERED, NEW, **place.kw)
    assert list(tfrfs.read(place.root, **place.kw)) == NEW


def test_a_run_of_0_1_0_is_known_by_its_indexes(tmp_path):
    (tmp_path / ".tfrfs").mkdir()
    for number in range(3):
        shutil.copy(GOLDEN / "v1/plain", tmp_path / f"t-0000{number}")
        shutil.copy(GOLDEN / "v1/.tfrfs/plain.idx", tmp_path / f".tfrfs/t-0000{number}.idx")
    write_set(tmp_path / NUMBERED, NEW[:2])
    assert list(tfrfs.read(tmp_path)) == NEW[:2] and tfrfs.verify(tmp_path) == []


def test_a_run_whose_indexes_lie_elsewhere_is_known_by_them(tmp_path):
    for records in (OLD, NEW[:2]):
        write_set(tmp_path / "data" / NUMBERED, records, index=tmp_path / "indexes")
    assert os.listdir(tmp_path / "data") == ["t-00000"] and os.listdir(tmp_path / "indexes") == ["t-00000.idx"]


@pytest.mark.parametrize("arrival", ["before", "during", "with the set"])
def test_cutting_some_shards_anew_deletes_no_other(local, arrival):
    urls = write_set(local / NUMBERED, OLD + NEW[:2] * (arrival == "with the set"))[:3]

    def arrive(size=0):
        if not os.path.exists(local / "t-00003"):
            write(local / "t-00003", NEW[:2])

    if arrival == "before":
        arrive()
    with pytest.raises((ValueError, tfrfs.ConflictError), match="t-00003"):
        tfrfs.split(urls, local / NUMBERED, shards=2, progress=arrive)
    assert list(tfrfs.read(local.root)) == OLD + NEW[:2] and not litter(local.names())


@pytest.mark.parametrize("content", [framed(OLD), b"id,label\n", b"0 36\n"], ids=["shard", "table", "DALI"])
def test_an_index_replaces_no_other_kind_of_file(place, content):
    src, kw = write(place / "a", OLD, **place.kw), {"index": place / "precious.idx", **place.kw}
    place.put("precious.idx", content)
    for attempt in (
        lambda: write(place / "b", NEW, **kw),
        lambda: write(src, NEW, "a", **kw),
        lambda: tfrfs.convert(src, place / "b", **kw),
        lambda: tfrfs.concat(src, place / "b", **kw),
        lambda: tfrfs.build_index(src, **kw),
    ):
        with pytest.raises(FileExistsError, match="is not an index"):
            attempt()
    assert place.get("precious.idx") == content and "b" not in place.names()


def test_an_index_replaces_only_that_of_the_same_shard(place):
    kw = {"index": place / "indexes/", **place.kw}
    for _ in range(2):
        src = write(place / "in/a", OLD, **kw)
    with pytest.raises(FileExistsError, match="index of another shard"):
        tfrfs.remove(src, [0], dst=place / "out/", **kw)
    assert tfrfs.info(src, **kw)[0].indexed


def test_a_dali_index_replaces_no_shard(local):
    src, other = write(local / "a", OLD), write(local / "b", NEW)
    with pytest.raises(ValueError, match="not a DALI index"):
        tfrfs.export_dali_index(src, other)
    with pytest.raises(ValueError, match="mode"):
        tfrfs.export_dali_index(src, local / "a.index", mode="a")
    assert list(tfrfs.read(other)) == NEW


def test_unknown_keywords_are_refused(local):
    src = write(local / "a", OLD)
    for attempt in (lambda: tfrfs.repair(src, bogus=1), lambda: tfrfs.concat(src, local / "b", in_place=True)):
        with pytest.raises(TypeError, match="unexpected keyword"):
            attempt()


def test_joining_a_stream_to_a_shard_keeps_its_codec(local):
    class Pipe:
        read = io.BytesIO(framed(NEW)).read

    path = write(local / "part-0", OLD, compression="gzip")
    assert tfrfs.concat([path, Pipe()], path) == len(OLD + NEW)
    assert gzip.decompress(local.get("part-0")) == framed(OLD + NEW)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_lost_shard_is_reported_until_its_loss_is_accepted(place, lost):
    write_set(place / NUMBERED, OLD, **place.kw)
    place.fs.rm_file(place.path(f"t-0000{lost}"))
    for src in (place.root, place / "t-*"):
        with pytest.raises(tfrfs.MissingShardError, match=f"t-0000{lost}.*--forget-missing"):
            tfrfs.read(src, **place.kw)
        assert [f"t-0000{lost}" in str(problem) for problem in tfrfs.verify(src, **place.kw)] == [True]
    assert len(tfrfs.Reader(place / f"t-0000[!{lost}]", **place.kw)) == 4
    assert [f"t-0000{lost}" in str(error) for error in tfrfs.repair(place.root, **place.kw)] == [True]
    assert tfrfs.repair(place.root, forget_missing=True, **place.kw) == tfrfs.verify(place.root, **place.kw) == []
    assert len(tfrfs.Reader(place.root, **place.kw)) == 4


def test_an_index_with_no_shard_is_reported(local):
    write(local / "a", OLD)
    os.unlink(write(local / "b", NEW))
    assert [problem.url for problem in tfrfs.verify(local.root)] == [local / "b"]


def test_a_set_that_was_deleted_whole_is_not_missed(local):
    for url in write_set(local / NUMBERED, OLD):
        os.unlink(url)
    assert list(tfrfs.read(os.path.dirname(write(local / "a", NEW)))) == NEW


def kill_a_writer(pattern):
    code = """
        import os, sys, tfrfs
        writer = tfrfs.ShardedWriter(sys.argv[1], max_records=2)
        writer.write_many([b"secret" * 100_000] * 20)
        os._exit(0)
    """
    run_python(code, pattern)


@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["on this machine", "on another"])
def test_remove_erases_what_a_dead_writer_staged(local, monkeypatch, is_elsewhere):
    kill_a_writer(local / NUMBERED)
    write_set(local / NUMBERED, [b"secret", *OLD])
    assert [type(problem) for problem in tfrfs.verify(local.root)] == [tfrfs.LeftoverError]
    if is_elsewhere:
        monkeypatch.setattr(write_ids, "_machine", lambda: "ffffff")
    tfrfs.remove(local.root, [0])
    assert not [name for name in local.names() if b"secret" in local.get(name)]


def test_a_running_writer_is_left_alone(place):
    write(place / "a", OLD, **place.kw)
    with tfrfs.ShardedWriter(place / NUMBERED, max_records=2, **place.kw) as writer:
        writer.write_many(records := noise(5, 1 << 20))
        assert litter(place.names())
        assert tfrfs.verify(place.root, **place.kw) == tfrfs.repair(place.root, **place.kw) == []
        tfrfs.remove(place.root, [0], **place.kw)
    assert list(tfrfs.read(place / "t-*", **place.kw)) == records


def test_leftovers_of_0_1_0_are_cleared(local):
    write(local / "a", OLD)
    for name in (f"{'a1' * 16}.tmp", f"job-{'b2' * 16}/{'c3' * 16}", "notes.tmp"):
        local.put(f".tfrfs/{name}", b"staged")
    assert len(tfrfs.verify(local.root)) == 2 and tfrfs.repair(local.root) == []
    assert local.names() == [".tfrfs/a.idx", ".tfrfs/notes.tmp", "a"]


@pytest.mark.parametrize("shards", [2, 4])
def test_cutting_one_shard_of_a_set_replaces_no_other(local, shards):
    first, *_ = write_set(local / NUMBERED, OLD)
    with pytest.raises(ValueError, match="t-00001 fits the pattern, but is not one of the sources"):
        tfrfs.split(first, local / NUMBERED, shards=shards)
    assert list(tfrfs.read(local.root)) == OLD


def test_a_mark_of_0_1_0_excuses_only_the_shards_below_it(local):
    for name in ("t-00000", "t-00002", "t-20240101"):
        local.put(name, framed(OLD))
    local.put("t-00003", UNFINISHED_MARK)
    with pytest.raises(ValueError, match="t-20240101"):
        write_set(local / NUMBERED, NEW[:2])
    os.unlink(local / "t-20240101")
    write_set(local / NUMBERED, NEW[:2])
    assert list(tfrfs.read(local.root)) == NEW[:2]


def test_removing_into_a_folder_again_leaves_nothing_of_the_earlier_run(place):
    for records in (NEW, OLD):
        write_set(place / f"in/{NUMBERED}", records, **place.kw)
        tfrfs.remove(place / "in", [0], dst=place / "out/", **place.kw)
    assert list(tfrfs.read(place / "out", **place.kw)) == OLD[1:]
    tfrfs.split(place / "out", place / f"out/{NUMBERED}", shards=2, **place.kw)
    assert list(tfrfs.read(place / "out", **place.kw)) == OLD[1:] and tfrfs.verify(place.root, **place.kw) == []


@pytest.mark.parametrize("backend", ["local", "s3"])
@pytest.mark.parametrize("pattern", ["d//t-{shard}", "d/t-{shard:x}", "d/t-{shard:_>3}"])
def test_a_set_with_an_odd_pattern_can_be_written_again(request, backend, pattern):
    place = request.getfixturevalue(backend)
    for records in (NEW + OLD, OLD):
        write_set(place / pattern, records, per_shard=1, **place.kw)
    assert list(tfrfs.read(place / "d", **place.kw)) == OLD and tfrfs.verify(place / "d", **place.kw) == []


def test_a_rerun_clears_the_indexes_of_shards_that_were_deleted_by_hand(local):
    for url in write_set(local / NUMBERED, NEW):
        os.unlink(url)
    write_set(local / NUMBERED, OLD)
    assert tfrfs.verify(local.root) == []


def test_a_set_needs_no_preconditions_but_the_right_to_delete():
    with s3_stub() as stub:
        stub.allows = lambda permission, name: permission != "DeleteObject"
        with pytest.raises(PermissionError):
            write_set(f"s3://bkt/d/{NUMBERED}", OLD, **stub.kw)
        assert not stub.objects
        stub.allows = lambda permission, name: True
        stub.fault = lambda request: (
            (request.headers["If-Match"] or request.headers["If-None-Match"])
            and request.method != "GET"
            and error("NotImplemented")
        )
        for records in (NEW, OLD):
            write_set(f"s3://bkt/d/{NUMBERED}", records, **stub.kw)
        assert list(tfrfs.read("s3://bkt/d", **stub.kw)) == OLD and not litter(stub.objects)
