"""What the cache fetches, and what it then serves."""

import functools
import itertools
import os
import pickle
import tarfile
from http.server import SimpleHTTPRequestHandler

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrfs
from tests import servers
from tests.cache.support import bytes_asked, downloads, in_processes, make, segments
from tfrfs.storage.cache.folder import Cache
from tfrfs.storage.resolve import Resolver


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_every_store_reads_the_same_and_notices_a_replacement(place, cache, name):
    for seed in range(2):
        records = make(place / name, 50, seed=seed, **place.kw)
        for _ in range(2):
            assert list(tfrfs.read(place / name, cache=cache, **place.kw)) == records
            reader = tfrfs.Reader(place / name, cache=cache, **place.kw)
            assert (reader[7], reader.take([40, 3, 4]), list(reader)) == (
                records[7],
                [records[40], *records[3:5]],
                records,
            )
    assert segments(cache)


def test_it_is_off_unless_asked_for(s3, watched):
    make(s3 / "a", **s3.kw)
    proxy, seen = watched(s3)
    reader = tfrfs.Reader(seen / "a", **seen.kw)
    for _ in range(2):
        list(reader)
        assert bytes_asked(downloads(proxy)) > 1_200_000


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("opener", [tfrfs.read, tfrfs.Reader])
def test_a_second_job_downloads_nothing(s3, watched, cache, opener, suffix):
    records = make(s3 / f"part-{{shard}}{suffix}", 1500, per_shard=800, **s3.kw)
    proxy, seen = watched(s3)
    assert list(opener(seen.root, cache=cache, **seen.kw)) == records
    assert any(".idx" in request.target for request in downloads(proxy))
    assert list(opener(seen.root, cache=cache, **seen.kw)) == records
    assert list(opener(seen / f"part-1{suffix}", cache=cache, **seen.kw)) == records[800:]
    assert not downloads(proxy)


def test_new_workers_of_an_open_reader_make_no_request_at_all(s3, watched, cache):
    records = make(s3 / "part-{shard}", 1000, per_shard=500, **s3.kw)
    proxy, seen = watched(s3)
    reader = tfrfs.Reader(seen.root, cache=cache, **seen.kw)

    def epoch(reader):
        assert reader.take(range(999, -1, -1)) == records[::-1]

    in_processes(lambda: epoch(reader))
    assert downloads(proxy)
    in_processes(lambda: epoch(reader), lambda: epoch(pickle.loads(pickle.dumps(reader))))
    assert not proxy.log


def test_a_versioned_dataset_is_cached_however_it_is_named(s3, watched, cache):
    proxy, seen = watched(s3)
    dataset, records = tfrfs.Dataset(seen.root, **seen.kw), [b"%04d" % number * 500 for number in range(500)]
    with dataset.writer() as writer:
        writer.write_many(records)
    assert list(tfrfs.Reader(dataset, cache=cache)) == records
    downloads(proxy)
    assert list(tfrfs.Reader(dataset, cache=cache)) == list(tfrfs.read(seen.root, cache=cache, **seen.kw)) == records
    assert bytes_asked(downloads(proxy)) < 5000  # Only the log is read again.


def test_only_what_is_read_is_fetched(s3, watched, cache):
    records = make(s3 / "a", 2000, **s3.kw)
    proxy, seen = watched(s3)
    reader = tfrfs.Reader(seen / "a", cache=cache, **seen.kw)
    assert reader[1000] == records[1000]
    assert bytes_asked(downloads(proxy)) < 40_000
    assert reader[1500] == records[1500]
    assert len(downloads(proxy)) == 1
    assert list(reader[1400:1600]) == records[1400:1600]
    assert bytes_asked(downloads(proxy)) < 615_000
    assert list(reader[1400:1700]) == records[1400:1700]
    assert bytes_asked(downloads(proxy)) < 310_000
    assert reader[1720] == records[1720]
    downloads(proxy)
    assert reader.take([1690, 1720]) == [records[1690], records[1720]]  # With no need for the gap.
    assert not downloads(proxy)


def test_any_ranges_in_any_order(tmp_path, tmp_path_factory):
    (path := tmp_path / "file").write_bytes(content := os.urandom((5 << 20) + 17))
    edges = st.builds(int.__add__, st.sampled_from([0, 4096, 2 << 20, 4 << 20, 5 << 20]), st.integers(-9000, 9000))
    places = (edges | st.integers(0, len(content))).map(lambda place: min(max(place, 0), len(content)))

    @settings(max_examples=25)
    @given(st.lists(st.sets(places, min_size=2, max_size=2).map(sorted), max_size=8), st.sampled_from([None, 3 << 20]))
    def check(ranges, size):
        source = Resolver(cache=Cache.named(tmp_path_factory.mktemp("cache"), size)).locate(path).open()
        for start, stop in ranges * 2:
            assert source.read(start, stop) == content[start:stop]
        source.location.discard_cached()

    check()


def test_a_reader_never_mixes_versions(s3, cache):
    old = make(s3 / "a", **s3.kw)
    reader = tfrfs.Reader(s3 / "a", cache=cache, **s3.kw)
    assert reader[10] == old[10]
    new = make(s3 / "a", seed=1, **s3.kw)
    assert list(tfrfs.Reader(s3 / "a", cache=cache, **s3.kw)) == new
    assert reader[10] == old[10]
    with pytest.raises(tfrfs.ConflictError):
        reader[200]


def test_a_local_file_that_keeps_its_size_and_time_is_still_another(tmp_path, cache):
    old, new = make(tmp_path / "a", index=False), make(tmp_path / "b", seed=1)
    before = (tmp_path / "a").stat()
    assert list(tfrfs.read(tmp_path / "a", cache=cache)) == old
    while (tmp_path / "a").stat().st_ctime_ns == before.st_ctime_ns:
        (tmp_path / "a").write_bytes((tmp_path / "b").read_bytes())
        os.utime(tmp_path / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(tfrfs.read(tmp_path / "a", cache=cache)) == new


@pytest.mark.parametrize("opener", [tfrfs.read, tfrfs.Reader, functools.partial(tfrfs.Reader, index=False)])
@pytest.mark.parametrize("victim", ["a", "a.idx"])
def test_bytes_that_were_damaged_on_their_way_are_not_kept(memory, cache, monkeypatch, opener, victim):
    records = make(memory / "a")
    store = type(Resolver().locate(memory.root).store)
    read, flips = store.read, itertools.count()

    def flipping(self, source, start, stop):
        data, place = bytearray(read(self, source, start, stop)), source.size // 2
        if source.location.name == victim and start <= place < stop and not next(flips):
            data[place - start] ^= 1
        return bytes(data)

    with monkeypatch.context() as patch:
        patch.setattr(store, "read", flipping)
        if victim == "a" or opener is tfrfs.Reader:
            with pytest.raises(tfrfs.TFRecordError):
                list(opener(memory / "a", cache=cache))
    assert list(opener(memory / "a", cache=cache)) == records


class _Plain(SimpleHTTPRequestHandler):
    """Python's own server, which ignores ranges."""

    def log_message(self, *_):
        self.server.log.append(self.path)

    def send_header(self, name, value):
        if name != "Last-Modified" or self.server.states_time:
            super().send_header(name, value)


def test_a_server_with_no_ranges_is_read_once(tmp_path, cache):
    records = make(tmp_path / "a", 4000)
    with servers.serving(functools.partial(_Plain, directory=tmp_path), states_time=True) as server:
        for requests in (2, 1):  # One only asks for the version.
            server.log.clear()
            assert list(tfrfs.read(f"{server.url}/a", index=False, cache=cache)) == records
            assert len(server.log) == requests


def test_what_has_no_version_is_not_kept(tmp_path, cache):
    records = make(tmp_path / "a")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "a", "a")
    with servers.serving(functools.partial(_Plain, directory=tmp_path), states_time=False) as server:
        for url in (f"{server.url}/a", f"tar://a::{tmp_path}/a.tar"):
            with pytest.warns(RuntimeWarning, match="is not cached"):
                assert list(tfrfs.read(url, cache=cache)) == records
    with open(tmp_path / "a", "rb") as file:
        assert list(tfrfs.Reader(file, cache=cache)) == records
    assert not segments(cache)


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"cache": True}, TypeError, "local folder"),
        ({"cache": ""}, ValueError, "local folder"),
        ({"cache": "s3://bucket/cache"}, ValueError, "local folder"),
        ({"cache": "a"}, OSError, "/a"),
        ({"cache_size": 100}, ValueError, "needs a folder"),
        ({"cache": "cache", "cache_size": 0}, ValueError, "at least"),
        ({"cache": "cache", "cache_size": 0.9}, ValueError, "at least"),
        ({"cache": "cache", "cache_size": "10GB"}, TypeError, "number of bytes"),
    ],
)
def test_bad_options_raise_at_once(tmp_path, monkeypatch, options, error, says):
    monkeypatch.chdir(tmp_path)
    make("a", 1)
    for opener in (tfrfs.read, tfrfs.Reader):
        with pytest.raises(error, match=says):
            opener("a", **options)
