import contextlib
import gzip
import itertools
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import tfrfs
from tfrfs.storage.resolve import Resolver

NOW = timedelta(0)


def add(dataset, records, mode="a", **options):
    with dataset.writer(mode, **options) as writer:
        writer.write_many(records)
    return writer


def batch(name, count=3):
    return [f"<{name} {number}>".encode() for number in range(count)]


def stored_files(place):
    """Every file below a place, hidden ones too, with its bytes."""
    root = Resolver(place.options).locate(place.root)
    paths = root.store.glob(f"{root.path}/**/*") | root.store.glob(f"{root.path}/**/.tfrfs/**/*")
    return {path[len(root.path) + 1 :]: root.at(path).get() for path in paths if not path.endswith("/")}


def holders(place, record):
    """The files that hold a record, packed or not."""

    def unpacked(data):
        for decompress in (gzip.decompress, zlib.decompress):
            with contextlib.suppress(OSError, EOFError, zlib.error):
                return decompress(data)
        return data

    return [name for name, data in stored_files(place).items() if record in unpacked(data)]


def shard_files(place):
    return [name for name in stored_files(place) if ".shard" in name and not name.endswith(".idx")]


def life_cycle(place, single_writer=False, has_soft_delete=False, **packing):
    """Every call in turn, for any store."""
    url, kw = place / "set", place.kw
    dataset = tfrfs.Dataset(url, single_writer=single_writer, **kw)
    assert (dataset.version, dataset.history(), dataset.metadata) == (0, [], {})
    a, b, c = batch("a"), batch("b", 5), batch("c")
    assert add(dataset, a, metadata={"key": "id"}, **packing).version == 1
    assert add(dataset, b, id="upload", max_records=2).version == 2
    again = add(dataset, b, id="upload")
    assert (again.version, again.is_duplicate, dataset.version, len(dataset.files())) == (2, True, 2, 4)
    assert list(tfrfs.read(url, **kw)) == list(tfrfs.read(dataset.files(), **kw)) == a + b
    before = tfrfs.Reader(url, **kw)

    assert dataset.remove([1, 4]) == 2
    kept = [a[0], a[2], b[0], *b[2:]]
    assert dataset.compact() == 3
    assert add(dataset, c).version == 5
    assert (len(dataset.files()), dataset.metadata) == (2, {"key": "id"})
    assert list(tfrfs.Reader(dataset)) == kept + c
    assert before[4] == b[1] and list(before) == list(tfrfs.Reader(url, version=2, **kw)) == a + b
    assert dataset.restore(1) == 6 and list(tfrfs.read(dataset)) == a
    assert dataset.restore(5) == 7

    report = dataset.vacuum()
    assert (report.deleted, len(report.retained), report.is_erased, dataset.version) == ([], 6, False, 7)
    report = dataset.vacuum(NOW)
    assert len(report.deleted) == 6 and report.is_erased != has_soft_delete, report
    assert holders(place, a[1]) == holders(place, b[1]) == [] and len(holders(place, a[0])) == 1
    assert [(version, list(records)) for version, records in dataset.follow(timeout=0)] == [
        (1, kept[:2]),
        (2, kept[2:]),
        (5, c),
    ]
    assert [(each.operation, each.records, each.added, each.removed) for each in dataset.history()] == [
        *(("append", 3, 3, 0), ("append", 8, 5, 0), ("remove", 6, 0, 2), ("compact", 6, 0, 0), ("append", 9, 3, 0)),
        *(("restore", 3, 3, 9), ("restore", 9, 9, 3), ("vacuum", 9, 0, 0)),
    ]
    urls = dataset.export(place / "out/part-{shard}-of-{shards}")
    assert list(tfrfs.read(urls, **kw)) == list(tfrfs.Reader(place / "out", **kw)) == kept + c
    assert tfrfs.verify(url, **kw) == tfrfs.verify(place / "out", **kw) == []
    assert all(shard.indexed for shard in tfrfs.info(place / "out", **kw))


def race(place, writers=4, commits=4):
    """Threads upload, each twice, while one compacts and vacuums and another follows."""
    dataset = tfrfs.Dataset(place / "raced", **place.kw)
    uploads = {
        f"{writer}-{number}": batch(f"{writer}-{number}") for writer in range(writers) for number in range(commits)
    }

    def follow():
        commits = itertools.islice(dataset.follow(timeout=60), len(uploads))
        return [record for _, records in commits for record in records]

    with ThreadPoolExecutor(writers + 1) as pool:
        followed = pool.submit(follow)
        done = [pool.submit(add, dataset, uploads[name], id=name) for name in uploads for _ in range(2)]
        for upload in done[::8]:
            upload.result()
            dataset.compact()
            dataset.vacuum(NOW)
    assert sum(upload.result().is_duplicate for upload in done) == len(uploads)
    order = [each.id for each in dataset.history() if each.operation == "append"]
    assert sorted(order) == sorted(uploads)
    assert list(tfrfs.read(dataset)) == followed.result() == [record for name in order for record in uploads[name]]
