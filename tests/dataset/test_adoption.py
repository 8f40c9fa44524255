"""Folders that become datasets, and what the rest of tfrfs may then do in them."""

import bz2
import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfrfs
import tfrfs.arrow
from tests.dataset.support import NOW, add, batch, holders, stored_files
from tests.reference import framed, noise, write
from tfrfs.storage.resolve import Resolver
from tfrfs.write.parts import PartsJob

A, B, C = batch("a"), batch("b"), batch("c")


@pytest.fixture
def adopted(store):
    write(store / "set/t-2.gz", A, **store.kw)
    write(store / "set/more/t-10.gz", B, index=False, **store.kw)
    dataset = tfrfs.Dataset(store / "set", **store.kw)
    assert dataset.adopt() == dataset.adopt() == 1
    return dataset


def test_the_first_commit_adopts_with_no_rewrite(local, tmp_path):
    local.put("t-1.gz", gzip.compress(framed(A)))
    local.put("t-2.gz", b"")
    local.put("README.md", b"# Mine")
    write(local / "t-10.gz", B)
    files = sorted(tmp_path.glob("t-*"))
    before = [(file.stat().st_ino, file.stat().st_mtime_ns) for file in files]
    dataset = tfrfs.Dataset(tmp_path)
    with pytest.raises(FileExistsError):
        dataset.writer("x")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: add(dataset, C, id="c").version, range(4))) == {2}
    assert [(file.stat().st_ino, file.stat().st_mtime_ns) for file in files] == before
    assert dataset.files(1) == [local / name for name in ("t-1.gz", "t-2.gz", "t-10.gz")]
    assert list(tfrfs.Reader(tmp_path)) == A + B + C and tfrfs.verify(tmp_path) == []
    assert [(version, list(records)) for version, records in dataset.follow(timeout=0)] == [(1, A + B), (2, C)]
    assert dataset.remove([0]) == 1 and dataset.compact() == 3 and dataset.vacuum(NOW).is_erased
    assert holders(local, A[0]) == [] and [path.name for path in tmp_path.glob("[!.]*")] == ["README.md"]
    assert list(tfrfs.read(tmp_path)) == A[1:] + B + C


@pytest.mark.parametrize(
    "files, kind, reason",
    [
        ({"a-1": framed(A), "a-2": gzip.compress(framed(B))}, ValueError, "a-1 is plain and a-2 is gzip"),
        ({"a-1": bz2.compress(framed(A))}, ValueError, "bz2"),
        ({"a-1": framed(A)[:-3]}, tfrfs.CorruptError, "a-1"),
        ({"a-00000-of-00002": framed(A)}, tfrfs.MissingShardError, "1 of 2"),
    ],
)
def test_a_folder_that_cannot_be_adopted(local, files, kind, reason):
    for name, data in files.items():
        local.put(name, data)
    dataset = tfrfs.Dataset(local.root)
    with pytest.raises(kind, match=reason):
        dataset.writer("w")
    assert dataset.version == 0


def test_partitions_last_through_rewrites(local, tmp_path_factory):
    for day, name in ((1, "a"), (1, "b"), (2, "a")):
        write(local / f"day={day}/{name}-0", [tfrfs.encode({"n": number}) for number in range(2)])
    dataset = tfrfs.Dataset(local.root)
    assert dataset.remove([0, 5]) == 2 and dataset.compact() == 1
    assert [str(day) for day in tfrfs.arrow.read_table(dataset)["day"].to_pylist()] == list("1112")
    with pytest.raises(ValueError, match="partition"):
        dataset.export(tmp_path_factory.mktemp("out") / "{shard}")


def test_edits_and_plain_writers_are_refused(adopted, store):
    add(adopted, C)
    kw, url, outside = store.kw, adopted.url, store / "outside.gz"
    write(outside, C, **kw)
    before = stored_files(store)
    for shard in [*adopted.files(), f"{url}/new.gz"]:
        calls = [
            *(lambda mode=mode: tfrfs.Writer(shard, mode, **kw) for mode in "wa"),  # noqa: B023
            lambda: tfrfs.concat([outside], shard, **kw),  # noqa: B023
            lambda: tfrfs.convert(outside, shard, **kw),  # noqa: B023
            lambda: tfrfs.repair(outside, shard, **kw),  # noqa: B023
        ]
        for call in calls:
            with pytest.raises(ValueError, match="belongs to the dataset"):
                call()
    for call in (
        *(lambda src=src: tfrfs.remove(src, [0], **kw) for src in [url, *adopted.files()]),
        lambda: tfrfs.ShardedWriter(f"{url}/t-{{shard}}.gz", **kw),
        lambda: tfrfs.split(url, f"{url}/more/t-{{shard}}.gz", shards=2, **kw),
        lambda: tfrfs.remove(outside, [0], dst=f"{url}/", **kw),
        lambda: PartsJob(Resolver(store.options).locate(url)).check_destination([]),
    ):
        with pytest.raises(ValueError, match="belongs to the dataset"):
            call()
    with pytest.raises(ValueError, match="dataset"):
        PartsJob(Resolver(store.options).locate(store.root)).check_destination([""])
    with pytest.raises((ValueError, IsADirectoryError)):
        write(url, C, "a", **kw)
    assert stored_files(store) == before


def test_no_search_reads_a_mix_of_versions(adopted, store):
    adopted.remove([0, 3])
    for src in ("set/*.gz", "set/*", "set/more", "set/more/t-*", "set/**/*.gz", "se?", ""):
        with pytest.raises(ValueError, match="reaches into the dataset"):
            tfrfs.read(store / src, **store.kw)
    with pytest.raises(ValueError, match="dataset"):
        tfrfs.Dataset(store / "set/more", **store.kw).adopt()


def test_a_link_to_a_shard_is_no_way_in(local, tmp_path):
    dataset = tfrfs.Dataset(local / "set")
    add(dataset, A)
    (tmp_path / "link").symlink_to(dataset.files()[0])
    with pytest.raises(ValueError, match="belongs to the dataset"):
        tfrfs.remove(tmp_path / "link", [0])


def test_a_change_that_keeps_the_size_and_ends_is_noticed(local):
    records = noise(9, 1000)
    write(local / "a", records)
    dataset = tfrfs.Dataset(local.root)
    dataset.adopt()
    local.put("a", framed([*records[:4], bytes(1000), *records[5:]]))
    for read in (tfrfs.read, tfrfs.Reader):
        with pytest.raises((tfrfs.CorruptError, tfrfs.BadIndexError)):
            list(read(dataset))


@pytest.mark.parametrize("keeps_index", [True, False])
def test_a_shard_that_another_program_changes_is_noticed(local, tmp_path, keeps_index):
    write(local / "a", A)
    write(local / "b", B)
    dataset = tfrfs.Dataset(local.root)
    dataset.adopt()
    if not keeps_index:
        (tmp_path / ".tfrfs/a.idx").unlink()
        assert tfrfs.Reader(dataset)[1] == A[1]
    for content in (framed(C), framed(A + C), framed(A[:2])):
        local.put("a", content)
        for read in (tfrfs.read, tfrfs.Reader):
            with pytest.raises((tfrfs.CorruptError, tfrfs.BadIndexError)):
                list(read(dataset))
        assert tfrfs.verify(dataset)
    (tmp_path / "a").unlink()
    assert [type(problem) for problem in tfrfs.verify(dataset)] == [tfrfs.MissingShardError]
    with pytest.raises(tfrfs.MissingShardError):
        dataset.restore(1)
