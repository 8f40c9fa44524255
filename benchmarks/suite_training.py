"""Shuffled epochs: through `DataLoader` against the tfrecord package, against reading in order, and their mixing."""

import functools
import itertools
import time
from collections import deque

import numpy as np
import pyarrow as pa
import torch
from tfrecord.torch.dataset import TFRecordDataset
from torch.utils.data import DataLoader

import tfrfs
import tfrfs.arrow
import tfrfs.torch
from benchmarks.harness import peak_growth
from tests import servers
from tfrfs.parallel import usable_cores
from tfrfs.training.order import DEFAULT_BUFFER_SIZE, Order

BATCH = 256
PEER_BUFFER = 1024
SHARDS = 16


def tables(bench, rng):
    rows = bench.size(50_000)
    columns = {f"int_{i}": rng.integers(0, 10 ** (i + 1), rows) for i in range(10)}
    yield "20 scalars", pa.table(columns | {f"float_{i}": rng.random(rows, np.float32) for i in range(10)})
    for name, values in (
        ("512 tokens", rng.integers(0, 32_000, rows * 512)),
        ("256 floats", rng.random(rows * 256, np.float32)),
    ):
        lists = pa.FixedSizeListArray.from_arrays(values, len(values) // rows)
        yield name, pa.table({"label": rng.integers(0, 1000, rows), "values": lists})


def loader_of(dataset, workers, batch_size):
    kind = tfrfs.torch.DataLoader if isinstance(dataset, tfrfs.torch.Dataset) else DataLoader
    return kind(dataset, batch_size, num_workers=workers, persistent_workers=workers > 0)


def epoch(loader, table):
    """Both sides must deliver every record as tensors."""
    name, rows, total = table.schema.names[0], 0, 0
    for batch in loader:
        assert len(batch) == table.num_columns
        rows, total = rows + len(batch[name]), total + batch[name].sum().item()
    assert (rows, total) == (len(table), table[name].to_numpy().sum())


def fastest(loaders, table):
    """An epoch of the loader whose number of workers is best. The first epoch starts the workers."""

    def seconds(loader):
        epoch(loader, table)
        start = time.perf_counter()
        epoch(loader, table)
        return time.perf_counter() - start

    return functools.partial(epoch, min(loaders, key=seconds), table)


def through_loaders(bench, name, table):
    path, index = bench.folder / "examples", bench.folder / "examples.index"
    tfrfs.arrow.write(path, table)
    tfrfs.export_dali_index(path, index)
    ours = tfrfs.torch.Dataset(path, batch_size=BATCH, batch_transform=tfrfs.torch.Decoder(table.schema))
    by_record = tfrfs.torch.Dataset(path, transform=tfrfs.decode)
    peer = TFRecordDataset(str(path), str(index), shuffle_queue_size=PEER_BUFFER)
    counts = sorted({0, 1, min(usable_cores(), 8)})
    bench.race(
        f"shuffled, decoded epoch, {name}",
        fastest((loader_of(ours, count, None) for count in counts), table),
        {"tfrecord": fastest((loader_of(peer, count, BATCH) for count in counts), table)},
        shown={"tfrfs by record": fastest([loader_of(by_record, counts[-1], BATCH)], table)},
        amount=len(table) / 1e3,
        unit="k records/s",
        target=3,
        rounds=3,
    )


def write_text(url, size, low, high, rng, chunk_size=None, **options):
    """About `size` bytes of text-like records, in `SHARDS` shards."""
    words = [bytes(rng.integers(97, 123, length, np.uint8)) for length in rng.integers(2, 10, 5000)]
    text = b" ".join(words[number % len(words)] for number in rng.zipf(1.2, 1_000_000).tolist())
    lengths = rng.integers(low, high, 2 * size // (low + high))
    starts = rng.integers(0, len(text) - high, len(lengths))
    with tfrfs.ShardedWriter(url, max_records=-(-len(lengths) // SHARDS), chunk_size=chunk_size, **options) as writer:
        writer.write_many(text[start : start + length] for start, length in zip(starts, lengths, strict=True))
    return tfrfs.Reader(url.replace("{shard:02d}", "*"), **options)


def against_sequential(bench, job, url, **options):
    reader = tfrfs.Reader(url, **options)
    order, epochs = Order(reader, shuffle="chunks"), itertools.count()
    bench.race(
        f"chunk order, {job}",
        lambda: deque(order.share(next(epochs)), maxlen=0),
        {
            "Reader in order": lambda: deque(reader, maxlen=0),
            "read": lambda: deque(tfrfs.read(url, **options), maxlen=0),
        },
        amount=len(reader) / 1e3,
        unit="k records/s",
        target=0.5,
        rounds=3,
    )


def mixed_and_resumed(bench, job, url, **options):
    """Each gives every record once, as the plain epoch does."""
    reader = tfrfs.Reader(url, **options)
    order, half = Order(reader), len(reader) // 2
    mixed, size = Order(tfrfs.mix([reader[:half], reader[half:]])), sum(map(len, reader))

    def read(*shares):
        assert sum(map(len, itertools.chain(*shares))) == size

    def resumed():
        first = order.plan(world_size=2, batch_size=BATCH)
        steps = first.steps() // 2
        rest = order.resume(first.state_dict(steps), batch_size=BATCH)
        read(*(itertools.islice(first.share(rank), steps * BATCH) for rank in range(2)), rest.share())

    for name, ours in (
        ("a mix of two halves", lambda: read(mixed.plan().share())),
        ("resumed on 1 of 2 ranks", resumed),
    ):
        peers = {"one plain epoch": lambda: read(order.plan().share())}
        bench.race(f"{name}, {job}", ours, peers, amount=len(reader) / 1e3, unit="k records/s", target=0.5, rounds=3)


def buffered(count, size, rng):
    """The order that a shuffle buffer gives."""
    held = list(range(size))
    for number, place in zip(range(size, count), rng.integers(0, size, count).tolist(), strict=False):
        yield held[place]
        held[place] = number
    yield from rng.permutation(held).tolist()


def mixing(bench, rng):
    """Distinct labels in a batch, as a part of what a perfect shuffle gives. Quick mode shrinks every size alike."""
    size, chunk_size, low, high = map(bench.size, (DEFAULT_BUFFER_SIZE, 24 << 10, 1000, 4000))
    reader, plain = (
        write_text(f"{bench.folder}/{name}", 16 * size, low, high, np.random.default_rng(1), chunk_size)
        for name in ("sorted-{shard:02d}.gz", "plain-{shard:02d}")
    )
    count = len(reader)
    orders = {
        "global order": np.concatenate([*Order(reader, shuffle="global").share().numbers()]),
        "chunk order, gzip": np.concatenate([*Order(reader, shuffle="chunks", buffer_size=size).share().numbers()]),
        "chunk order, plain": np.concatenate([*Order(plain, shuffle="chunks", buffer_size=size).share().numbers()]),
        "shuffle buffer of equal size": np.fromiter(buffered(count, 2 * size // (low + high), rng), np.int64),
    }

    def labels_in_a_batch(numbers, labels):
        batches = np.sort((numbers[: count - count % BATCH] * labels // count).reshape(-1, BATCH))
        return 1 + (np.diff(batches) > 0).sum(axis=1).mean()

    for labels, (name, numbers) in itertools.product((10, 100, 1000), orders.items()):
        found, ideal = labels_in_a_batch(numbers, labels), labels_in_a_batch(rng.permutation(count), labels)
        bench.figure(f"mixing, {labels} labels, {name}", found / ideal, f"of ideal: {found:.1f} in a batch of {BATCH}")
    with peak_growth() as growth:
        deque(Order(reader).share(), maxlen=0)
    bench.figure("memory of the chunk order", growth[0], "MiB")


def run(bench):
    rng = np.random.default_rng(0)
    torch.set_num_threads(1)
    mixing(bench, rng)
    for name, table in tables(bench, rng):
        through_loaders(bench, name, table)
    for name, low, high in (("small", 60, 140), ("medium", 1000, 4000)):
        write_text(f"{bench.folder}/{name}-{{shard:02d}}.gz", bench.size(512 << 20), low, high, rng)
        against_sequential(bench, f"gzip, {name}", f"{bench.folder}/{name}-*.gz")
    mixed_and_resumed(bench, "gzip, medium", f"{bench.folder}/medium-*.gz")
    with servers.seaweedfs(bench.folder) as direct, servers.slowed(direct) as slow:
        for name, suffix in (("plain", "tfrecord"), ("gzip", "gz")):
            root = f"s3://{servers.BUCKET}/{name}"
            write_text(f"{root}/{{shard:02d}}.{suffix}", bench.size(512 << 20), 1000, 4000, rng, storage_options=direct)
            against_sequential(bench, f"slow S3, {name}, medium", root, storage_options=slow)
