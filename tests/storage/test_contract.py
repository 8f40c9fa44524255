"""The contract that every back end keeps."""

import gc
import multiprocessing
import pickle
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfrfs
from tests.reference import SUFFIXES, assert_member_rules, framed, make_records, noise, parsed, write

RECORDS = make_records(600)
OLD = [b"old"] * 3


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("records", [RECORDS, [], [b""]], ids=["many", "none", "one empty"])
def test_round_trip(place, suffix, records):
    url = write(place / f"a{suffix}", records, chunk_size=2000, **place.kw)
    assert place.names() == [f".tfrfs/a{suffix}.idx", f"a{suffix}"]
    assert parsed(place.get(f"a{suffix}")) == records
    assert list(tfrfs.read(url, **place.kw)) == records
    with tfrfs.Reader(url, **place.kw) as reader:
        assert list(reader) == records
        picks = random.Random(0).choices(range(len(records)), k=40) if records else []
        assert reader.take(picks) == [records[n] for n in picks]
        assert [reader[n] for n in picks[:5]] == [records[n] for n in picks[:5]]
    assert tfrfs.verify(url, **place.kw) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_lost_index_is_rebuilt_exactly(place, suffix):
    url = write(place / f"a{suffix}", [*RECORDS, b"\0\0\xff\xff" * 99], chunk_size=2000, level=0, **place.kw)
    written = place.get(f".tfrfs/a{suffix}.idx")
    place.fs.rm_file(place.path(f".tfrfs/a{suffix}.idx"))
    assert tfrfs.Reader(url, **place.kw)[77] == RECORDS[77]
    assert place.names() == [f"a{suffix}"]
    tfrfs.build_index(url, **place.kw)
    assert place.get(f".tfrfs/a{suffix}.idx") == written


def test_shard_of_several_parts(place):
    records = noise(19, 1_100_000)
    url = write(place / "big", records, **place.kw)
    assert place.get("big") == framed(records)
    assert list(tfrfs.read(url, **place.kw)) == list(tfrfs.Reader(url, **place.kw)) == records
    assert place.pending_uploads() == []


@pytest.mark.parametrize("size", [10, 1 << 20], ids=["small", "multipart"])
@pytest.mark.parametrize("ending", ["exception", "interrupt", "abort", "dropped"])
def test_unfinished_write_leaves_the_old_shard(place, size, ending):
    url = write(place / "a", OLD, **place.kw)
    before = place.names()
    writer = tfrfs.Writer(url, **place.kw)
    writer.write_many(noise(11, size))
    assert list(tfrfs.read(url, **place.kw)) == OLD
    if ending == "abort":
        writer.abort()
    elif ending == "dropped":
        with pytest.warns(RuntimeWarning, match="never closed"):
            del writer
            gc.collect()
    else:
        error = KeyboardInterrupt if ending == "interrupt" else ZeroDivisionError
        with pytest.raises(error), writer:
            raise error
    assert list(tfrfs.Reader(url, **place.kw)) == OLD
    assert (place.names(), place.pending_uploads()) == (before, [])


@pytest.mark.parametrize("records", [RECORDS, []], ids=["some", "empty"])
def test_mode_x_loses_to_an_earlier_close(place, records):
    loser = tfrfs.Writer(place / "a", "x", **place.kw)
    loser.write_many(records)
    write(place / "a", OLD, "x", **place.kw)
    with pytest.raises(FileExistsError):
        loser.close()
    with pytest.raises(FileExistsError):
        tfrfs.Writer(place / "a", "x", **place.kw)
    assert tfrfs.info(place / "a", **place.kw)[0].indexed
    assert list(tfrfs.Reader(place / "a", **place.kw)) == OLD
    assert place.names() == [".tfrfs/a.idx", "a"]


def test_writing_without_an_index_drops_the_old_one(place):
    write(place / "a", OLD, **place.kw)
    write(place / "a", RECORDS, index=False, **place.kw)
    assert place.names() == ["a"]


@pytest.mark.parametrize("name", ["a[1]", "a*", "d::e", "d[1]/a", "a@2", "q?versionId=1", "é 漢#%41.gz", "{x}"])
def test_odd_names_are_literal(place, name):
    write(place / "a1", OLD, **place.kw)
    for _ in range(2):
        write(place / name, RECORDS, **place.kw)
    assert list(tfrfs.Reader(place / name, **place.kw)) == list(tfrfs.read(place / name, **place.kw)) == RECORDS
    assert list(tfrfs.Reader(place / "a1", **place.kw)) == OLD
    assert name in place.names()


def test_folders_globs_and_specs_are_in_natural_order(place):
    for number in (10, 2, 1):
        write(place / f"run[1]/part-{number}", [b"%d" % number], **place.kw)
    for number in range(2):
        write(place / f"set/t-{number:05d}-of-00002.gz", [b"s%d" % number], **place.kw)
    for src in ("run[1]", "run[1]/", "run[1]/part-*", "r*"):
        assert list(tfrfs.Reader(place / src, **place.kw)) == [b"1", b"2", b"10"]
    listed = [place / "set/t@2.gz", place / "run[1]/part-2"]
    assert list(tfrfs.read(listed, **place.kw)) == [b"s0", b"s1", b"2"]
    with pytest.raises(FileNotFoundError, match="nothing"):
        tfrfs.read(place / "nothing", **place.kw)


def test_changes_behind_a_cached_listing_are_seen(place):
    write(place / "a", OLD, **place.kw)
    assert len(tfrfs.Reader(place.root, **place.kw)) == 3
    other = type(place)(place.root, place.options | {"skip_instance_cache": True})
    other.put("a", framed(RECORDS))
    other.put("b", zlib.compress(framed(OLD)))
    assert list(tfrfs.read(place.root, **place.kw)) == RECORDS + OLD
    with pytest.raises(tfrfs.BadIndexError, match="tfrfs index"):
        tfrfs.Reader(place / "a", **place.kw)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_replaced_shard_is_never_mixed_in(place, suffix):
    # The GCS emulator ignores generations, so there the size has to differ. test_gcs_protocol.py covers the rest.
    replacement = noise(300 + place.root.startswith("gs"), 100, seed=1)
    url = write(place / f"a{suffix}", noise(300, 100), chunk_size=1000, **place.kw)
    reader = tfrfs.Reader(url, **place.kw)
    assert reader[0] == noise(1, 100)[0]
    write(url, replacement, chunk_size=1000, **place.kw)
    for attempt in (lambda: reader[150], lambda: reader.take(range(100, 200)), lambda: list(reader[100:])):
        with pytest.raises(tfrfs.ConflictError):
            attempt()


def _read_in_child(reader, results):
    results.put((reader[5], reader.take(range(0, 600, 9))))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_reader_survives_threads_pickle_and_fork(place):
    reader = tfrfs.Reader(write(place / "a.gz", RECORDS, chunk_size=500, **place.kw), **place.kw)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reader.__getitem__, range(0, 600, 5))) == RECORDS[::5]
    copy = pickle.loads(pickle.dumps(reader))
    assert (copy[-1], repr(copy)) == (RECORDS[-1], repr(reader))
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=_read_in_child, args=(reader, results))
    child.start()
    assert results.get(timeout=60) == (RECORDS[5], RECORDS[::9])
    child.join()
    assert reader[6] == RECORDS[6]


def test_filesystem_object_with_bare_paths(place):
    write(place.path("a.gz"), RECORDS, filesystem=place.fs)
    assert tfrfs.Reader(place.path("*.gz"), filesystem=place.fs)[3] == RECORDS[3]


def test_sharded_writer_replaces_an_earlier_longer_run(place):
    def run(records):
        with tfrfs.ShardedWriter(place / "t-{shard:02d}.gz", max_records=100, **place.kw) as writer:
            writer.write_many(records)
        return writer

    assert len(run(RECORDS).urls) == 6
    before = place.names()
    with pytest.raises(ZeroDivisionError):
        run(b"%d" % (1 // (20_000 - n)) * 5000 for n in range(19_550, 20_001))
    assert (place.names(), place.pending_uploads()) == (before, [])
    assert list(tfrfs.read(place / "t-*", **place.kw)) == RECORDS
    run(RECORDS[-150:])
    manifest, *names = place.names()
    assert manifest.startswith(".tfrfs/sets/")
    assert names == [".tfrfs/t-00.gz.idx", ".tfrfs/t-01.gz.idx", "t-00.gz", "t-01.gz"]
    assert list(tfrfs.Reader(place / "t-*", **place.kw)) == RECORDS[-150:]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_edit(place, suffix):
    options = {"chunk_size": 1500, **place.kw}
    url = write(place / f"a{suffix}", RECORDS[:400], "a", **options)
    write(url, RECORDS[400:], "a", **options)
    assert tfrfs.remove(url, [0, 300, -1], **options) == 3
    kept = RECORDS[1:300] + RECORDS[301:-1]
    parts = tfrfs.split(url, place / f"p-{{shard:05d}}-of-{{shards:05d}}{suffix}", shards=3, **options)
    assert [len(tfrfs.Reader(part, **place.kw)) for part in parts] == [199] * 3
    assert tfrfs.concat([place / f"p@3{suffix}", url], url, **options) == 2 * len(kept)
    assert parsed(place.get(f"a{suffix}")) == list(tfrfs.Reader(url, **place.kw)) == kept * 2
    assert all(shard.indexed for shard in tfrfs.info(place.root, **place.kw))
    assert tfrfs.verify(place.root, **place.kw) == []
    assert (len(place.names()), place.pending_uploads()) == (9, [])
    for name in place.names()[5:] if suffix == ".gz" else []:
        assert_member_rules(place.get(name))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_edit_that_loses_a_race_says_so(place, suffix):
    url = write(place / f"a{suffix}", OLD, **place.kw)
    loser = tfrfs.Writer(url, "a", **place.kw)
    loser.write(b"lost")
    write(url, [b"won"], "a", **place.kw)
    with pytest.raises(tfrfs.ConflictError):
        loser.close()
    assert list(tfrfs.Reader(url, **place.kw)) == [*OLD, b"won"]
    assert (place.names(), place.pending_uploads()) == ([f".tfrfs/a{suffix}.idx", f"a{suffix}"], [])
