import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import tfrfs
from tests.dataset.support import NOW, add, stored_files
from tests.read.test_keys import check, no_scan, row  # noqa: F401
from tfrfs.index.keys import catalogs_in
from tfrfs.read import key_finder, keys
from tfrfs.storage.resolve import Resolver


def rows(*ids):
    return [row(key, key) for key in range(*ids)]


def rows_from(first):
    return rows(first, first + 5)


@pytest.mark.usefixtures("no_scan")
def test_every_commit_keeps_the_keys(store):
    dataset = tfrfs.Dataset(store / "set", **store.kw)
    add(dataset, [*rows(40), row("secret")], key="id", max_records=10)
    steps = [
        lambda: add(dataset, rows(35, 60), max_records=10),
        lambda: dataset.remove([3, 40]),
        lambda: dataset.remove("note between 50 and 52"),
        lambda: dataset.compact(max_bytes=2500),
        lambda: add(dataset, rows(5), "w"),
        lambda: dataset.restore(5),
        lambda: dataset.vacuum(NOW),
    ]
    for step in steps:
        step()
        check(tfrfs.Reader(dataset))
    assert "secret" not in pickle.loads(pickle.dumps(tfrfs.Reader(dataset).by("id")))
    folder = Resolver(store.options).locate(dataset.files()[0]).beside()
    assert not any(catalog.find(b"\x01secret") for _, catalog in catalogs_in(folder))
    dataset.export(store / "out/{shard}")
    check(tfrfs.Reader(store / "out", **store.kw))
    assert not tfrfs.verify(dataset) and not tfrfs.verify(store / "out", **store.kw)


@pytest.mark.usefixtures("no_scan")
def test_adopted_and_built_shards_have_keys(tmp_path):
    with tfrfs.Writer(tmp_path / "a/0", key="id") as writer:
        writer.write_many(rows(9))
    add(tfrfs.Dataset(tmp_path / "a"), rows(9, 20))
    tfrfs.build(rows_from, [0, 3, 50], tmp_path / "b", workers=1, key="id")
    for name in "ab":
        check(tfrfs.Reader(tmp_path / name))


def test_an_index_that_is_lost_is_scanned_and_one_built_later_is_used(local, monkeypatch):
    dataset = tfrfs.Dataset(local.root)
    add(dataset, rows(50), max_records=10)
    check(tfrfs.Reader(dataset))
    tfrfs.build_index(dataset, key="id")
    dataset.remove([0])
    with monkeypatch.context() as patch:
        patch.setattr(key_finder, "_scanned", None)
        check(tfrfs.Reader(dataset))
    local.fs.rm([local / name for name in stored_files(local) if name.endswith(".idx")])
    check(tfrfs.Reader(dataset))


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_key_costs_two_requests_and_none_for_each_shard(strict_s3, watched, compression):
    dataset = tfrfs.Dataset(strict_s3.root, **strict_s3.kw)
    add(dataset, rows(40_000), key="id", max_records=1000, compression=compression)
    for first in range(40_000, 40_090, 10):
        add(dataset, rows(first, first + 10))
    assert sum(name.endswith(".keys") for name in stored_files(strict_s3)) == 2
    proxy, seen = watched(strict_s3)
    by_id = tfrfs.Reader(seen.root, **seen.kw).by("id")
    assert by_id[7] == row(7, 7) and len(proxy.log) < 30
    for key in range(1500, 40_070, 3857):
        proxy.log.clear()
        assert by_id[key] == row(key, key) and len(proxy.log) == 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_concurrent_commits_and_look_ups(local, monkeypatch):
    monkeypatch.setattr(keys, "_MOST_LOADED", 0)
    dataset = tfrfs.Dataset(local.root)
    add(dataset, rows(3), key="id")

    def work(first):
        add(dataset, rows(first, first + 6), max_records=2)
        assert tfrfs.Reader(dataset).by("id").take([1, first + 5]) == [row(1, 1), row(first + 5, first + 5)]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(10, 250, 10)))
    check(tfrfs.Reader(dataset))


def test_a_vacuum_that_stops_part_way_still_erases_the_catalogs_hashes(tmp_path, monkeypatch):
    dataset = tfrfs.Dataset(tmp_path)
    add(dataset, [*rows(40), row("secret")], key="id", max_records=10)
    dataset.remove([40])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tfrfs.dataset.vacuum.update_catalogs", Mock(side_effect=KeyboardInterrupt))
        dataset.vacuum(NOW)
    assert dataset.vacuum(NOW).is_erased
    folder = Resolver().locate(dataset.files()[0]).beside()
    assert not any(catalog.find(b"\x01secret") for _, catalog in catalogs_in(folder))
