"""Examples one at a time, and columns of images, beside tfx-bsl and rustfrecord, which are C++ and Rust."""

import subprocess
import types
from pathlib import Path

import pyarrow as pa
import rustfrecord
from tfx_bsl.coders import example_coder

import tfrfs
import tfrfs.arrow
from benchmarks.harness import require_same
from benchmarks.workloads import MIB, consume, kinds, records, rows, write
from tfrfs.format.kernels.deferred import CALLS_BEFORE_LOADING

COUNTS = {"scalars": 30_000, "ragged": 50_000, "images": 2_000}
EXAMPLES = "tokens", "taxi"  # The real queries are SequenceExamples.
IMAGES_IN_BATCH = 256
FIRST_RELEASE = "bfcd865"


def run(bench):
    released = released_encode()
    for _ in range(CALLS_BEFORE_LOADING):  # Loads the kernels before anything is timed.
        tfrfs.decode(tfrfs.encode({"n": range(20)}))
    made_up = {kind: rows(kind, bench.size(count)) for kind, count in COUNTS.items()}
    real = {kind: list(map(tfrfs.decode, records(kind, bench.size(8 * MIB)))) for kind in kinds() if kind in EXAMPLES}
    for kind, features in (made_up | real).items():
        data = list(map(released, features))
        size = {"amount": len(data) / 1000, "unit": "k records/s", "rounds": 5}
        require_same(data, map(tfrfs.encode, features))
        race_calls(bench, f"encode, {kind}", features, tfrfs.encode, {"0.1.0": released}, target=3, **size)

        peer = example_coder.ExampleToNumpyDict
        require_same(list(map(plain, map(tfrfs.decode, data))), map(plain, map(peer, data)))
        target = 1 if kind == "images" else 1.5
        race_calls(bench, f"decode, {kind}", data, tfrfs.decode, {"tfx-bsl": peer}, target=target, **size)
        if kind in ("scalars", "images", "tokens"):  # rustfrecord misreads a feature of no or several strings.
            file_to_dicts(bench, kind, data, size)
        if kind == "images":
            image_columns(bench, data, size)


def released_encode():
    command = ["git", "-C", Path(__file__).parent, "show", f"{FIRST_RELEASE}:tfrfs/format/example.py"]
    module = types.ModuleType("released")
    exec(subprocess.check_output(command), vars(module))
    return module.encode


def plain(row):
    """Without the features that have no kind. rustfrecord gives a string as an array of bytes."""
    row = {name: value for name, value in row.items() if value is not None}
    return {name: [bytes(v)] if getattr(v, "dtype", "") == "uint8" else list(v) for name, v in row.items()}


def race_calls(bench, job, items, ours, peers, **options):
    def over(function):
        return lambda: consume(map(function, items))

    bench.race(job, over(ours), {name: over(peer) for name, peer in peers.items()}, **options)


def file_to_dicts(bench, kind, data, size):
    path = write(bench.folder / "rows", data)

    def ours():
        return map(tfrfs.decode, tfrfs.read(path))

    def theirs():
        return rustfrecord.Reader(str(path), compressed=False)

    require_same(list(map(plain, ours())), map(plain, theirs()))
    peers, target = {"rustfrecord (unchecked)": lambda: consume(theirs())}, 1 if kind == "images" else 2
    bench.race(f"file to dicts, {kind}", lambda: consume(ours()), peers, target=target, **size)


def image_columns(bench, data, size):
    lists = [data[start : start + IMAGES_IN_BATCH] for start in range(0, len(data), IMAGES_IN_BATCH)]
    decode, encode = example_coder.ExamplesToRecordBatchDecoder().DecodeBatch, example_coder.RecordBatchToExamples
    batches = list(map(decode, lists))
    require_same(
        [batch.to_pydict() for batch in batches], map(pa.RecordBatch.to_pydict, map(tfrfs.arrow.decode, lists))
    )
    race_calls(bench, "image columns, in", lists, tfrfs.arrow.decode, {"tfx-bsl": decode}, target=1.5, **size)
    require_same(lists, map(tfrfs.arrow.encode, batches))
    require_same(lists[0], map(tfrfs.encode, map(tfrfs.decode, encode(batches[0]))))
    race_calls(bench, "image columns, out", batches, tfrfs.arrow.encode, {"tfx-bsl": encode}, target=1.5, **size)
