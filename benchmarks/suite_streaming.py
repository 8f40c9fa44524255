"""Streaming and writing beside TensorFlow."""

import io
import itertools
import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor

import tfrfs
from benchmarks.harness import require_same
from benchmarks.peers import tensorflow_records, tensorflow_write, tf_data_batches
from benchmarks.workloads import MB, MIB, consume, kinds, records, targets, tfrecord_package_read, write

# The tfrecord package cannot be imported beside TensorFlow.
APART = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
TOTALS = {"medium": 150 * MIB, "large": 300 * MIB}


def run(bench):
    APART.submit(tfrecord_package_read, write(bench.folder / "plain", [b""])).result()  # Starts that process.
    for kind in kinds():
        data = records(kind, bench.size(TOTALS.get(kind, 30 * MIB)))
        reading(bench, kind, data)
        many_shards(bench, kind, data)
        writing(bench, kind, data)
    streams(bench, records("medium", bench.size(TOTALS["medium"])))
    tiny(bench)


def bare_read(path):
    with open(path, "rb", 0) as file:
        buffer = bytearray(MIB)
        while file.readinto(buffer):
            pass


def bare_write(path, size):
    with open(path, "wb", 0) as file:
        consume(map(file.write, [b"x" * MIB] * (size // MIB)))


def reading(bench, kind, data):
    size = {"amount": sum(map(len, data)) / MB, "unit": "MB/s"}
    plain, packed = write(bench.folder / "plain", data), write(bench.folder / "ours.gz", data)
    theirs = tensorflow_write(bench.folder / "theirs.gz", data, "GZIP")
    require_same(data, *map(tfrfs.read, (plain, packed, theirs)), tensorflow_records(plain))
    require_same(data, tensorflow_records(packed, "GZIP"), tensorflow_records(theirs, "GZIP"))
    others = {
        "tfrecord (unchecked)": lambda: APART.submit(tfrecord_package_read, plain).result(),
        "tf.data": lambda: consume(tf_data_batches(plain)),
        "bare read": lambda: bare_read(plain),
    }
    peers = {"TensorFlow": lambda: consume(tensorflow_records(plain))}
    job, target = f"stream plain, indexed, {kind}", targets(kind, 4, 2, 2)
    bench.race(job, lambda: consume(tfrfs.read(plain)), peers, shown=others, target=target, **size)
    (bench.folder / ".tfrfs/plain.idx").unlink()
    job, target = f"stream plain, no index, {kind}", targets(kind, 2, 2, 2)
    bench.race(job, lambda: consume(tfrfs.read(plain)), peers, target=target, **size)

    peer = {"TensorFlow": lambda: consume(tensorflow_records(theirs, "GZIP"))}
    bench.race(f"stream our gzip, {kind}", lambda: consume(tfrfs.read(packed)), peer, target=2.5, **size)
    bench.race(f"stream TensorFlow's gzip, {kind}", lambda: consume(tfrfs.read(theirs)), peer, **size)
    bench.figure(f"gzip size, {kind}", packed.stat().st_size / theirs.stat().st_size, "of TensorFlow's", at_most=1.2)
    for path in (plain, packed, theirs):
        path.unlink()


def many_shards(bench, kind, data):
    step = -(-len(data) // 8)
    paths = [tensorflow_write(bench.folder / f"{n}.gz", data[n * step : (n + 1) * step], "GZIP") for n in range(8)]

    def theirs():
        return itertools.chain.from_iterable(tensorflow_records(path, "GZIP") for path in paths)

    require_same(data, tfrfs.read(paths), theirs())
    bench.race(
        f"stream 8 shards of TensorFlow's gzip, {kind}",
        lambda: consume(tfrfs.read(paths)),
        {"TensorFlow": lambda: consume(theirs())},
        amount=sum(map(len, data)) / MB,
        unit="MB/s",
        target=targets(kind, 2, 3, 2),
        rounds=5,
    )
    for path in paths:
        path.unlink()


def writing(bench, kind, data):
    path = bench.folder / "out"
    size = {"amount": sum(map(len, data)) / MB, "unit": "MB/s", "reset": lambda: path.unlink(missing_ok=True)}

    def one_by_one():
        with tfrfs.Writer(path) as writer:
            for record in data:
                writer.write(record)

    peer = {"TensorFlow": lambda: tensorflow_write(path, data)}
    bare = {"bare write": lambda: bare_write(path, int(size["amount"] * MB))}
    peer, shown = (
        (bare, peer) if kind == "large" else (peer, bare)
    )  # Twice TensorFlow would be past the machine's limit.
    size |= {"target": targets(kind, 2, 2, 0.8)}
    bench.race(f"write plain, write_many, {kind}", lambda: write(path, data), peer, shown=shown, **size)
    bench.race(f"write plain, write, {kind}", one_by_one, peer, **size)

    some = data[: len(data) // 3]  # TensorFlow is slow here.
    size |= {"amount": sum(map(len, some)) / MB, "target": 2, "rounds": 3}
    peer = {"TensorFlow": lambda: tensorflow_write(path, some, "GZIP")}
    bench.race(f"write gzip, {kind}", lambda: write(path, some, compression="gzip"), peer, **size)
    path.unlink()


def streams(bench, data):
    """TensorFlow takes neither BytesIO nor a pipe, so it gets the same bytes as a file."""
    path, size = write(bench.folder / "plain", data), {"amount": sum(map(len, data)) / MB, "unit": "MB/s"}
    content, peer = path.read_bytes(), {"TensorFlow, from a file": lambda: consume(tensorflow_records(path))}

    def through_pipe(read):
        with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as child:
            read(child.stdout)

    bench.race("stream BytesIO, medium", lambda: consume(tfrfs.read(io.BytesIO(content))), peer, **size)
    bare = {"bare pipe": lambda: through_pipe(lambda pipe: consume(iter(lambda: pipe.read1(MIB), b"")))}
    ours = lambda: through_pipe(lambda pipe: consume(tfrfs.read(pipe)))  # noqa: E731
    bench.race("stream a pipe, medium", ours, peer, shown=bare, **size)
    peer = {"TensorFlow, to a file": lambda: tensorflow_write(path, data)}
    bench.race(
        "write BytesIO, medium", lambda: write(io.BytesIO(), data), peer, **size, reset=lambda: path.unlink(True)
    )
    path.unlink()


def tiny(bench):
    data, times = records("small", 1100)[:10], range(300)
    ours, theirs, size = bench.folder / "ours", bench.folder / "theirs", {"amount": len(times), "unit": "files/s"}
    peer = {"TensorFlow": lambda: [tensorflow_write(theirs, data) for _ in times]}
    bench.race("write a 10-record file", lambda: [write(ours, data) for _ in times], peer, **size)

    paths = [write(bench.folder / "tiny" / f"part-{number:05d}", data) for number in range(bench.size(2000))]
    size, peer = {"amount": len(paths), "unit": "files/s", "target": 0.5}, lambda: map(tensorflow_records, paths)
    require_same(data * len(paths), tfrfs.read(paths), itertools.chain.from_iterable(peer()))
    peers = {"TensorFlow": lambda: consume(map(consume, peer()))}
    bench.race("read 10-record files, a folder", lambda: consume(tfrfs.read(paths[0].parent)), peers, **size)
    bench.race("read 10-record files, one by one", lambda: consume(map(consume, map(tfrfs.read, paths))), peers, **size)
