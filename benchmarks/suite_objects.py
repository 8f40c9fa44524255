"""S3 (SeaweedFS) through a proxy that adds 30 ms to each request and caps each connection at 25 MB/s.

fsspec gets as many connections as tfrfs. It only fetches bytes, which tfrfs also checks and cuts into records.
"""

import re
import statistics
import time
import zlib

import numpy as np
import s3fs

import tfrfs
from benchmarks.workloads import MB, MIB, consume, records, repeated, write
from tests import servers
from tests.proxy import proxying
from tests.reference import parsed

ROUNDS = 3


def run(bench):
    with servers.seaweedfs(bench.folder) as direct, servers.slowed(direct) as slow:
        fs = s3fs.S3FileSystem(**slow, config_kwargs={"max_pool_connections": 64})
        one_shard(bench, fs, slow)
        edits(bench, direct)
        small_shards(bench, fs, direct, slow, "1 MiB", bench.size(200), MIB)
        small_shards(bench, fs, direct, slow, "50 kB", bench.size(1000), 50_000)
        opening(bench, "s3://bkt/50000", direct, slow)
        scattered(bench, fs, "1 MiB shards", f"s3://bkt/{MIB}", direct, slow)
        # SeaweedFS reads a whole stored part to serve any range of it, so here its own CPU time is the limit.
        url = write("s3://bkt/medium", repeated("medium", bench.size(300 * MIB)), storage_options=direct)
        scattered(bench, fs, "one shard", url, direct, slow)
        client_cpu(bench, direct)


def one_shard(bench, fs, slow):
    """The peer moves the very bytes of the shard. At 25 MB/s, its three rounds of 1 GiB would take five minutes."""
    total = bench.size(512 << 20)
    source = list(repeated("large", total))
    stored = memoryview(write(bench.folder / "big.gz", source).read_bytes())

    def peer_write():
        with fs.open("bkt/peer", "wb") as file:
            for start in range(0, len(stored), MIB):
                file.write(stored[start : start + MIB])

    def peer_read():
        with fs.open("bkt/big.gz") as file:
            consume(iter(lambda: file.read(MIB), b""))

    write("s3://bkt/first", [], storage_options=slow)  # Both sides start with a client.
    fs.ls("bkt")
    size = {"amount": total / MB, "unit": "MB/s", "target": 3, "rounds": ROUNDS}
    ours = lambda: write("s3://bkt/big.gz", source, storage_options=slow)  # noqa: E731
    bench.race("S3: write one shard", ours, {"s3fs": peer_write}, **size)
    for url in ("s3://bkt/big.gz", "s3://bkt/peer"):
        assert _digest(tfrfs.read(url, storage_options=slow)) == _digest(source)
    fs.invalidate_cache()
    read = lambda: consume(tfrfs.read("s3://bkt/big.gz", storage_options=slow))  # noqa: E731
    bench.race("S3: stream one shard", read, {"s3fs": peer_read}, **size)


def edits(bench, direct):
    with proxying(direct["endpoint_url"]) as proxy:
        options, url = {"storage_options": direct | {"endpoint_url": proxy.url}}, "s3://bkt/big.gz"
        tfrfs.concat([url, url], url, storage_options=direct)
        jobs = {
            "append 1 MiB to 1 GiB": lambda: write(url, records("large", MIB), mode="a", **options),
            "join two such shards": lambda: tfrfs.concat([url, url], "s3://bkt/joined.gz", **options),
        }
        for job, edit in jobs.items():
            proxy.log.clear()
            edit()
            moved = sum(request.sent + request.received for request in proxy.log)
            bench.figure(f"S3: {job}", moved / MIB, "MiB through the client, with indexes", at_most=16)


def scattered(bench, fs, name, src, direct, slow):
    reader = tfrfs.Reader(src, storage_options=slow)
    numbers = np.random.default_rng(0).integers(0, len(reader), 256).tolist()
    urls, starts, stops = map(list, zip(*(_range_of(reader, number) for number in numbers), strict=True))
    peer = lambda: fs.cat_ranges(urls, starts, stops, on_error="raise")  # noqa: E731
    assert reader.take(numbers) == parsed(b"".join(peer()))
    size = {"amount": 256, "unit": "records/s", "target": 1.5, "rounds": ROUNDS}
    bench.race(f"S3: take of 256 scattered, {name}", lambda: reader.take(numbers), {"cat_ranges": peer}, **size)
    with proxying(direct["endpoint_url"]) as proxy:
        reader = tfrfs.Reader(src, storage_options=direct | {"endpoint_url": proxy.url})
        reader.take(numbers[:32]), proxy.log.clear()
        consume(map(reader.__getitem__, numbers[:32]))
        bench.figure(f"S3: reader[i], {name}", len(proxy.log) / 32, "requests", at_most=1, at_least=1)


def small_shards(bench, fs, direct, slow, name, count, size):
    folder = f"s3://bkt/{size}"
    with tfrfs.ShardedWriter(folder + "/{shard:05d}", max_bytes=size, storage_options=direct) as writer:
        writer.write_many(repeated("medium", count * size * 96 // 100))

    def cat_of_a_list():
        paths = [path for path in fs.ls(folder, refresh=True) if not path.endswith(".tfrfs")]
        return fs.cat(paths)

    def cat_ranges():
        """It saves the look-ups that `cat` makes of each name."""
        paths = [path for path in fs.ls(folder, refresh=True) if not path.endswith(".tfrfs")]
        return dict(zip(paths, fs.cat_ranges(paths, 0, size * 2, on_error="raise"), strict=True))

    ours, peers = lambda: tfrfs.read(folder, storage_options=slow), {"cat": cat_of_a_list, "cat_ranges": cat_ranges}
    for peer in peers.values():
        assert _digest(ours()) == _digest(record for _, data in sorted(peer().items()) for record in parsed(data))
    amount = {"amount": len(writer.urls), "unit": "shards/s", "target": 1.5, "rounds": ROUNDS}
    bench.race(f"S3: stream shards of {name}", lambda: consume(ours()), peers, **amount)


def opening(bench, folder, direct, slow):
    with proxying(direct["endpoint_url"]) as proxy:
        count = len(tfrfs.Reader(folder, storage_options=direct | {"endpoint_url": proxy.url}).extents)
        reads = sum(
            bool(re.search(r"/\d{5}(\.idx)?$", request.target.removeprefix(folder[4:]))) for request in proxy.log
        )
        bench.figure(f"S3: len of {count:,} shards", reads / count, "requests a shard, past the listing", at_most=3)
    job = lambda: len(tfrfs.Reader(folder, storage_options=slow))  # noqa: E731
    bench.race(f"S3: len of {count:,} shards, time", job, {}, amount=count, unit="shards/s", rounds=ROUNDS)


def client_cpu(bench, direct):
    """This process's CPU time, on all its threads, for `reader[i]` and for obstore's read of the same bytes.

    It comes last, as a process that has used obstore cannot fork.
    """
    from obstore.store import S3Store

    reader = tfrfs.Reader(write("s3://bkt/cpu", records("medium", MIB), storage_options=direct), storage_options=direct)
    keys = {"access_key_id": direct["key"], "secret_access_key": direct["secret"], "region": "us-east-1"}
    store = S3Store(servers.BUCKET, endpoint=direct["endpoint_url"], client_options={"allow_http": True}, **keys)
    numbers = np.random.default_rng(0).integers(0, len(reader), bench.size(1000)).tolist()
    ranges = [_range_of(reader, number)[1:] for number in numbers]
    contenders = {
        "tfrfs": lambda: [reader[number] for number in numbers],
        "obstore": lambda: [store.get_range("cpu", start=start, end=stop) for start, stop in ranges],
    }
    assert contenders["tfrfs"]() == parsed(b"".join(contenders["obstore"]()))
    spent = {name: [] for name in contenders}
    for turn in range(2 * ROUNDS):
        for name in sorted(contenders, reverse=turn % 2):
            start = time.process_time()
            contenders[name]()
            spent[name].append((time.process_time() - start) / len(numbers) * 1e6)
    ours, theirs = map(statistics.median, spent.values())
    unit = f"of obstore's reads per CPU second: tfrfs {ours:.0f}, obstore {theirs:.0f} µs a read"
    bench.figure("S3: client CPU for a small read", theirs / ours, unit, at_least=0.5)


def _range_of(reader, number):
    ((shard, record, _),) = reader._shards.runs(number, number + 1)
    return shard.url, *reader._shards.seeker(shard).index.offsets[record : record + 2].tolist()


def _digest(found):
    return [zlib.crc32(record) for record in found]
