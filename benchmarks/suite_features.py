"""A decoded epoch of a TFDS folder, as NumPy arrays, against TFDS's own `as_dataset`."""

import itertools
from collections import deque

import numpy as np
import PIL.Image
import tensorflow as tf

import tfrfs
from tests.features.support import image_file
from tests.real_tfds import in_order, tfds
from tfrfs.features import ClassLabel, Dataset, Features, Image, Tensor, Text

SHARDS = 4
JPEG_TOLERANCE = 2  # In the mean: `as_dataset` uses JPEG's fast inverse DCT, and Pillow the exact one.


def tensors(bench, rng, encoding):
    features = {"x": Tensor((16, 48), "float32", encoding=encoding), "ids": Tensor((64,), "int32", encoding=encoding)}
    rows = [
        {"x": rng.random((16, 48), np.float32), "ids": rng.integers(0, 32_000, 64, np.int32), "label": n % 10}
        for n in range(1000)
    ]
    return features | {"label": ClassLabel(num_classes=10)}, rows * bench.size(20)


def episodes(bench, rng):
    """As in Open X, with the cameras left out."""
    sizes = {"state": 14, "joints": 7, "action": 7, "embedding": 64}
    step = {name: Tensor((size,), "float32", encoding="none") for name, size in sizes.items()}
    step |= {"reward": Tensor((), "float32"), "is_last": Tensor((), "bool"), "instruction": Text()}

    def episode(count):
        steps = {name: rng.random((count, size), np.float32) for name, size in sizes.items()}
        rest = {"reward": rng.random(count, np.float32), "is_last": np.arange(count) == count - 1}
        return {"steps": steps | rest | {"instruction": ["put the cup on the shelf"] * count}}

    return {"steps": Dataset(step)}, [episode(count) for count in rng.integers(50, 200, 100)] * bench.size(20)


def images(rng, count, side, format):
    def photo():
        smooth = PIL.Image.fromarray(rng.integers(0, 256, (side // 8, side // 8, 3), np.uint8)).resize((side, side))
        return image_file(np.clip(smooth + rng.normal(0, 4, (side, side, 3)), 0, 255).astype(np.uint8), format)

    rows = [{"image": photo(), "label": n % 10} for n in range(100)]
    return {"image": Image((side, side, 3)), "label": ClassLabel(num_classes=10)}, rows * -(-count // 100)


def write(bench, name, features, rows):
    """With no indexes, as TFDS leaves a folder."""
    folder = bench.folder / name.replace(" ", "_")
    tfrfs.write_tfds(folder, {"train": rows}, Features(features), max_records=-(-len(rows) // SHARDS), index=False)
    return folder


def as_dataset(folder, **options):
    """At its fastest: in any order, and with no cache, so that each epoch reads the files."""
    order = tf.data.Options()
    order.deterministic = False
    config = tfds.ReadConfig(try_autocache=False, options=order)
    return tfds.builder_from_directory(folder).as_dataset("train", read_config=config, **options)


def epoch(dataset):
    dataset = dataset.prefetch(tf.data.AUTOTUNE)
    return lambda: deque(dataset.as_numpy_iterator(), maxlen=0)


def require_same_rows(ours, theirs, tolerance=0):
    for pair in zip(itertools.islice(ours, 50), theirs.take(50).as_numpy_iterator(), strict=True):
        for mine, other in zip(*map(tf.nest.flatten, pair), strict=True):
            if mine.dtype == object:
                assert [text.encode() for text in mine] == other.tolist()
            else:
                assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
                assert np.abs(mine.astype(float) - other).mean() <= tolerance


def race_batches(bench, name, workload, size, target, tolerance=0):
    """TFDS is faster in batches, as a row at a time through Python costs it more than decoding does."""
    folder, count = write(bench, name, *workload), len(workload[1])

    def decoded():
        return tfrfs.Reader(folder, split="train").decoded()

    require_same_rows(decoded(), in_order(folder), tolerance)
    require_same_rows(decoded().batches(size), in_order(folder).batch(size), tolerance)
    peers = {f"TFDS by {batch}": epoch(as_dataset(folder).batch(batch)) for batch in (size, 4 * size)}
    shown = {"tfrfs rows": lambda: deque(decoded(), maxlen=0), "TFDS rows": epoch(as_dataset(folder))}
    bench.race(
        f"decoded epoch: {name}",
        lambda: deque(decoded().batches(size), maxlen=0),
        peers,
        amount=count,
        unit="rows/s",
        target=target,
        shown=shown,
        rounds=3,
    )


def race_episodes(bench, features, rows):
    folder = write(bench, "episodes", features, rows)

    def ours():
        return tfrfs.Reader(folder, split="train").decoded()

    # Skipping the nested dataset gives each episode's arrays, which is several times faster than going by steps.
    whole = {"steps": tfds.decode.SkipDecoding()}
    require_same_rows(ours(), in_order(folder, decoders=whole))
    arrays = as_dataset(folder, decoders=whole)
    joined = arrays.ragged_batch(32).map(
        lambda batch: {name: each.flat_values for name, each in batch["steps"].items()}
    )
    bench.race(
        "decoded epoch: RLDS states",
        lambda: deque(ours(), maxlen=0),
        {"TFDS episodes": epoch(arrays), "TFDS 32 episodes joined": epoch(joined)},
        amount=sum(len(row["steps"]["reward"]) for row in rows),
        unit="steps/s",
        target=2,
        rounds=5,
    )


def run(bench):
    rng = np.random.default_rng(0)
    race_batches(bench, "tensors, as lists", tensors(bench, rng, "none"), 256, 2)
    race_batches(bench, "tensors, as bytes", tensors(bench, rng, "bytes"), 256, 2)
    race_episodes(bench, *episodes(bench, rng))
    race_batches(bench, "JPEG of 256 pixels", images(rng, bench.size(2000), 256, "jpeg"), 16, 1, JPEG_TOLERANCE)
    race_batches(bench, "PNG of 128 pixels", images(rng, bench.size(2000), 128, "png"), 16, 1)
    race_batches(bench, "PNG of 32 pixels", images(rng, bench.size(10_000), 32, "png"), 128, 1)
