"""Random access beside ArrayRecord, with Bagz, which has no checksums, as the ceiling."""

import gzip
import itertools
import shutil
import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import bagz
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

import tfrfs
from benchmarks.harness import require_same
from benchmarks.workloads import MIB, consume, kinds, records, targets, write

TOTALS = {"medium": 400 * MIB, "large": 600 * MIB}
BATCH = 256
CHARTED = "medium", "scalars", "tokens", "taxi"


def run(bench):
    ratios = []
    for kind in kinds():
        data = records(kind, bench.size(TOTALS.get(kind, 150 * MIB)))
        plain(bench, kind, data)
        ratios.append(compressed(bench, kind, data[: len(data) // 2]))
        if kind in ("medium", "tokens"):
            foreign(bench, kind, data[: len(data) // 3])
        if kind in CHARTED:
            size_against_speed(bench, kind, data[: len(data) // 20])
    for job, found in zip(("reader[i]", "take of 256"), zip(*ratios, strict=True), strict=True):
        bench.figure(f"{job}, gzip, geometric mean", statistics.geometric_mean(found), "of ArrayRecord", at_least=1)


def array_record(path, data, options):
    writer = ArrayRecordWriter(str(path), options)
    for record in data:
        writer.write(record)
    writer.close()
    # These are the settings that its own documentation gives for random access.
    return ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=1 << 15)


def picks(data, count):
    numbers = np.random.default_rng(2).integers(0, len(data), count).tolist()
    return numbers, [numbers[start : start + BATCH] for start in range(0, count, BATCH)]


def in_threads(get, numbers):
    with ThreadPoolExecutor(8) as pool:
        consume(pool.map(lambda start: consume(map(get, numbers[start::8])), range(8)))


def races(bench, name, data, reader, peer, count, single=None, batched=None, bag=None):
    """Returns the ratios for single reads and for batches."""
    numbers, batches = picks(data, count)
    require_same(
        [data[number] for number in numbers],
        map(reader.__getitem__, numbers),
        *(itertools.chain.from_iterable(map(take, batches)) for take in (reader.take, peer.read)),
    )

    def one_by_one(source):
        for number in numbers:
            source[number]

    def peer_one_by_one():
        for number in numbers:
            peer.read([number])

    size = {"amount": len(numbers) / 1000, "unit": "k records/s"}
    shown = bag and {"Bagz (unchecked)": lambda: one_by_one(bag)}
    peers = {"ArrayRecord": peer_one_by_one}
    singly = bench.race(f"reader[i], {name}", lambda: one_by_one(reader), peers, shown=shown, target=single, **size)
    shown = bag and {"Bagz (unchecked)": lambda: consume(map(bag.read_indices, batches))}
    peers = {"ArrayRecord": lambda: consume(map(peer.read, batches))}
    together = bench.race(
        f"take of 256, {name}", lambda: consume(map(reader.take, batches)), peers, shown=shown, target=batched, **size
    )
    peers = {"ArrayRecord": lambda: in_threads(lambda number: peer.read([number]), numbers)}
    bench.race(
        f"reader[i], 8 threads, {name}", lambda: in_threads(reader.__getitem__, numbers), peers, rounds=3, **size
    )
    return [rates["tfrfs"] / rates["ArrayRecord"] for rates in (singly, together)]


def plain(bench, kind, data):
    reader = tfrfs.Reader(write(bench.folder / "plain", data))
    peer = array_record(bench.folder / "peer", data, "group_size:1,uncompressed")
    with bagz.Writer(str(bench.folder / "peer.bag")) as writer:
        consume(map(writer.write, data))
    bag = bagz.Reader(str(bench.folder / "peer.bag"), bagz.Reader.Options(max_parallelism=1))
    count, goals = (20 if kind == "large" else 200) * BATCH, (targets(kind, 1.3, 1.3, 2), targets(kind, 4, 2.5, 2))
    races(bench, f"plain, {kind}", data, reader, peer, count, *goals, bag)
    for name in ("plain", "peer", "peer.bag"):
        (bench.folder / name).unlink()


def compressed(bench, kind, data):
    """ArrayRecord gets the smallest group, and so the fastest reads, at which its file is no larger than ours."""
    sample, path = data[: 16 * MIB // len(data[0])], bench.folder / "peer"
    goal, group = write(bench.folder / "a.gz", sample).stat().st_size, 1
    while array_record(path, sample, f"group_size:{group},zstd") and path.stat().st_size > goal and group < 1 << 14:
        group += max(1, group // 3)
    reader, peer = (
        tfrfs.Reader(write(bench.folder / "a.gz", data)),
        array_record(path, data, f"group_size:{group},zstd"),
    )
    ratio = path.stat().st_size / (bench.folder / "a.gz").stat().st_size
    bench.figure(f"ArrayRecord's size at group {group}, {kind}", ratio, "of ours")
    target = 2 if kind in ("medium", "scalars", "taxi") else None
    return races(bench, f"gzip, {kind}", data, reader, peer, 10 * BATCH, target, target)


def size_against_speed(bench, kind, data):
    """Single reads at each chunk or group size. Sizes are against one stream of zlib, as TensorFlow writes."""
    path, (numbers, _) = bench.folder / "curve", picks(data, 1000)
    baseline = len(gzip.compress(write(path, data).read_bytes(), 6))

    def point(line, label, get):
        seconds = statistics.median(timeit.repeat(lambda: consume(map(get, numbers)), number=1, repeat=5))
        bench.point(kind, line, path.stat().st_size / baseline, len(numbers) / seconds / 1000, label)

    for kib in (None, 4, 8, 16, 32, 64, 128, 256):
        reader = tfrfs.Reader(write(path, data, compression="gzip", chunk_size=kib and kib << 10))
        point("tfrfs" if kib else "tfrfs's default", f"{kib}K" if kib else "", reader.__getitem__)
    for group in (4**power for power in range(7) if 4**power * len(data[0]) < MIB // 2):
        peer = array_record(path, data, f"group_size:{group},zstd")
        point("ArrayRecord", str(group), lambda number, peer=peer: peer.read([number]))


def foreign(bench, kind, data):
    path = bench.folder / "foreign.gz"
    with open(write(bench.folder / "plain", data), "rb") as frames, gzip.open(path, "wb", 6) as packed:
        shutil.copyfileobj(frames, packed)
    tfrfs.build_index(path)
    reader, (numbers, _) = tfrfs.Reader(path), picks(data, 500)
    windows = len(reader._shards.seeker(reader._shards.all[0]).index.windows)
    start = time.perf_counter()
    consume(map(reader.__getitem__, numbers))
    bench.figure(f"reader[i], another tool's gzip, {kind}", (time.perf_counter() - start) * 2, "ms", at_most=5)
    bench.figure(f"its restart points, {kind}", 100 * windows / path.stat().st_size, "% of the file", at_most=4)
