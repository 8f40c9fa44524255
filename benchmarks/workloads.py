"""Records to measure with: made-up ones of three sizes, made-up Examples, and real ones from the corpus."""

import functools
import itertools
import os
from pathlib import Path

import numpy as np

import tfrfs

MB = 1e6
MIB = 1 << 20
SIZES = {"small": (60, 140), "medium": (1000, 4000), "large": (60_000, 160_000)}
REAL = {
    "tokens": "lingvo/translate_ende_wmt32k-train-00511-of-00512",
    "queries": "ml4ir/ranking-file_0.tfrecord",
    "taxi": "tfx/data_tfrecord-00001-of-00002.gz",
}
# Examples take the targets of the size that is nearest to theirs by ratio.
NEAREST_SIZE = {"scalars": "small", "tokens": "small", "queries": "small", "taxi": "medium"}


@functools.cache
def _text():
    """Made-up words with Zipf's frequencies, which zlib shrinks about as it does English."""
    rng = np.random.default_rng(0)
    words = [rng.integers(97, 123, rng.integers(2, 10), np.uint8).tobytes() for _ in range(5000)]
    weights = 1 / np.arange(1, 5001)
    return b" ".join(words[n] for n in rng.choice(5000, 3_000_000, p=weights / weights.sum()).tolist())


def rows(kind, count):
    """Made-up features, as a user would pass them to `encode`: "scalars", "ragged" or "images"."""
    rng = np.random.default_rng(3)
    if kind == "scalars":
        columns = {f"int_{i}": rng.integers(0, 10 ** (i + 1), count).tolist() for i in range(8)}
        columns |= {f"float_{i}": rng.random(count).tolist() for i in range(8)}
        columns |= {f"text_{i}": rng.integers(0, 10**9, count).astype(str).tolist() for i in range(4)}
    elif kind == "ragged":
        lengths = rng.geometric(1 / 40, (3, count)).tolist()
        columns = {
            "clicks": [rng.zipf(1.2, length) for length in lengths[0]],
            "weights": [rng.random(length, np.float32) for length in lengths[1]],
            "words": [rng.integers(0, 50_000, 1 + length // 4).astype(str).tolist() for length in lengths[2]],
        }
    else:
        images = [rng.bytes(size) for size in rng.integers(*SIZES["large"], count)]
        columns = {"image": images, "label": rng.integers(0, 1000, count).tolist()}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def records(kind, total):
    """About `total` bytes of records. Small and medium ones are text, and large ones do not compress."""
    if kind in REAL:
        # Each file is far longer than deflate's window, so repeating it does not flatter compression.
        found = list(tfrfs.read(Path(os.environ["TFRFS_TEST_DATA"], "corpus", REAL[kind])))
        return [bytes(bytearray(record)) for record in found * -(-total // sum(map(len, found)))]
    if kind == "scalars":
        return list(map(tfrfs.encode, rows(kind, total // 410)))
    low, high = SIZES[kind]
    rng = np.random.default_rng(1)
    source = rng.bytes(32 * MIB) if kind == "large" else _text()
    sizes = rng.integers(low, high, max(1, 2 * total // (low + high)))
    starts = np.cumsum(sizes) % (len(source) - high)
    return [source[start : start + size] for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)]


def kinds():
    return [*SIZES, "scalars", *(REAL if "TFRFS_TEST_DATA" in os.environ else [])]


def targets(kind, *by_size):
    """This kind's target, of those for small, medium and large records."""
    return dict(zip(SIZES, by_size, strict=True))[NEAREST_SIZE.get(kind, kind)]


def write(dst, source, **options):
    with tfrfs.Writer(dst, **options) as writer:
        writer.write_many(source)
    return dst


def repeated(kind, total):
    """An iterator over about `total` bytes, which holds only a little of them."""
    some = records(kind, min(total, 16 * MIB))
    return itertools.islice(itertools.cycle(some), total * len(some) // sum(map(len, some)))


def consume(iterable):
    """As a user's loop would, one item at a time."""
    for _ in iterable:
        pass


def tfrecord_package_read(path):
    from tfrecord.reader import tfrecord_iterator

    consume(map(bytes, tfrecord_iterator(str(path))))
