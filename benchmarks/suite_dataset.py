"""A versioned dataset at 100 and at 10,000 versions, each of which has added a shard that is still there."""

import os
import statistics
import time

import tfrfs
from tests.storage.s3_stub import s3_stub

RECORDS = [b"%100d" % number for number in range(10)]
COMMITS = 64  # Four checkpoints' worth, so that their cost counts.
OPENS = 200


def commit(dataset):
    with dataset.writer(id=os.urandom(8).hex()) as writer:
        writer.write_many(RECORDS)


def count(dataset):
    return len(tfrfs.Reader(dataset.url))


def first_record(dataset):
    assert tfrfs.Reader(dataset.url)[0] == RECORDS[0]


def run(bench):
    short, long = (tfrfs.Dataset(bench.folder / name) for name in ("short", "long"))
    sizes = 100, bench.size(10_000)
    for dataset, versions in zip((short, long), sizes, strict=True):
        for _ in range(versions):
            commit(dataset)
        assert count(dataset) == versions * len(RECORDS)
        requests(bench, dataset)
    label = f"{sizes[1]:,} versions over {sizes[0]}"
    compare(bench, f"open and len, {label}", count, short, long, OPENS, at_most=2)
    compare(bench, f"first record, {label}, as many shards", first_record, short, long, 5)
    compare(bench, f"commit, {label}", commit, short, long, COMMITS, at_most=2)
    for dataset in (short, long):
        dataset.compact(max_bytes=1 << 20)
    compare(bench, f"first record, {label}, compacted", first_record, short, long, OPENS, at_most=2)


def compare(bench, job, call, short, long, times, at_most=None):
    seconds = {short: [], long: []}
    for _ in range(times):
        for dataset, taken in seconds.items():
            start = time.perf_counter()
            call(dataset)
            taken.append(time.perf_counter() - start)
    few, many = (statistics.mean(taken) * 1000 for taken in seconds.values())
    bench.figure(job, many / few, f"times: {many:.2f} and {few:.2f} ms", at_most=at_most)


def requests(bench, dataset):
    """On a copy in an S3 server that counts them."""
    with s3_stub() as server:
        for folder, _, names in os.walk(dataset.url):
            for path in (os.path.join(folder, name) for name in names):
                with open(path, "rb") as file:
                    server.put(f"set/{os.path.relpath(path, dataset.url)}", file.read())
        assert len(tfrfs.Reader("s3://bkt/set", **server.kw)) == count(dataset)
        bench.figure(f"len on S3, {dataset.version:,} versions", len(server.actions()), "requests", at_most=8)
        remote = tfrfs.Dataset("s3://bkt/set", **server.kw)
        commit(remote)  # The first in a new place also tests its preconditions.
        server.actions()
        for _ in range(16):
            commit(remote)
        bench.figure(f"commit on S3, {dataset.version:,} versions", len(server.actions()) / 16, "requests")
