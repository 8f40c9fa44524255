"""Time this checkout against another, in turns, so that the machine's noise falls on both alike.

Usage: python -m benchmarks.compare OTHER_CHECKOUT [TEXT]. Only jobs whose names hold TEXT run. The best round counts.
"""

import collections
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parents[1]
ROUNDS = 9
IMPORT = "import sys; sys.path.insert(0, sys.argv[1]); import tfrfs; del sys.path[0]"


def jobs(folder, direct, slow):
    """Each job's name, and a function that prepares it and gives the call to time."""
    import numpy as np

    import tfrfs
    from benchmarks.workloads import MIB, consume, records, write

    def shard(kind, suffix, **options):
        return write(folder / f"a{suffix}", records(kind, 40 * MIB), **options)

    def shards(url, count, **options):
        with tfrfs.ShardedWriter(f"{url}/t-{{shard:05d}}", max_records=100, **options) as writer:
            writer.write_many([b"x" * 100] * (100 * count))
        return url

    def writing(kind, suffix):
        data = records(kind, 40 * MIB)
        return lambda: write(folder / f"a{suffix}", data)

    def reading(kind, suffix, how):
        reader = tfrfs.Reader(shard(kind, suffix))
        numbers = np.random.default_rng(0).integers(0, len(reader), (4 if suffix else 40, 256))
        if how == "take":
            return lambda: [reader.take(batch) for batch in numbers]
        return lambda: consume(map(reader.__getitem__, numbers.ravel().tolist()))

    def on(prepare, act):
        def job():
            prepared = prepare()
            return lambda: act(prepared)

        return job

    def stream(src, **options):
        consume(tfrfs.read(src, **options))

    found = {}
    for kind in ("small", "medium", "large"):
        for suffix, codec in (("", "plain"), (".gz", "gzip")):
            case, made = (kind, suffix), lambda case=(kind, suffix): shard(*case)
            found[f"write, {codec}, {kind}"] = lambda case=case: writing(*case)
            found[f"stream, {codec}, {kind}"] = on(made, stream)
            found[f"reader[i], {codec}, {kind}"] = lambda case=case: reading(*case, "one")
            found[f"take, {codec}, {kind}"] = lambda case=case: reading(*case, "take")
            if kind != "large":
                out = folder / f"out{suffix}"
                found[f"verify, {codec}, {kind}"] = on(made, tfrfs.verify)
                found[f"build_index, {codec}, {kind}"] = on(made, tfrfs.build_index)
                found[f"concat, {codec}, {kind}"] = on(made, lambda src, out=out: tfrfs.concat([src, src], out))
                found[f"remove 100, {codec}, {kind}"] = on(made, lambda src: tfrfs.remove(src, range(7, 10_000, 100)))

    def tiny():
        return [write(folder / f"tiny{number}", [b"x" * 100] * 10) for number in range(200)]

    def local_set():
        return shards(folder / "set", 1000)

    def s3_set():
        return shards(f"s3://bkt/{folder.name}", 100, storage_options=direct)

    def s3_shard():
        return write(f"s3://bkt/{folder.name}-a", records("large", 60 * MIB), storage_options=direct)

    def s3_reader():
        return tfrfs.Reader(s3_set(), storage_options=slow)

    remote = {"storage_options": slow}
    return found | {
        "write 200 files of 10 records": lambda: tiny,
        "read 200 files of 10 records": on(tiny, lambda paths: consume(map(stream, paths))),
        "append to 200 files": on(tiny, lambda paths: [write(path, [b"x"], mode="a") for path in paths]),
        "write a new set of 1,000 shards": lambda: lambda: shards(tempfile.mkdtemp(dir=folder), 1000),
        "rewrite a set of 1,000 shards": lambda: local_set,
        "stream 1,000 shards": on(local_set, stream),
        "open 1,000 shards": on(local_set, tfrfs.Reader),
        "S3: write a set of 100 shards": lambda: lambda: shards(f"s3://bkt/{time.time_ns()}", 100, **remote),
        "S3: stream 100 shards": on(s3_set, lambda src: stream(src, **remote)),
        "S3: open 100 shards": on(s3_set, lambda src: tfrfs.Reader(src, **remote)),
        "S3: take of 256": on(s3_reader, lambda reader: reader.take(range(0, 10_000, 39))),
        "S3: write 60 MiB": on(lambda: records("large", 60 * MIB), lambda data: write("s3://bkt/w", data, **remote)),
        "S3: stream 60 MiB": on(s3_shard, lambda src: stream(src, **remote)),
        "S3: append": on(s3_shard, lambda src: write(src, [b"x"], mode="a", **remote)),
    }


def serve():
    """Time each job that standard input names."""
    folder, prepared = Path(sys.argv[2]), {}
    known = jobs(folder, *json.loads(sys.argv[3]))
    print(json.dumps(list(known)), flush=True)
    for name in map(str.strip, sys.stdin):
        if name not in prepared:
            prepared.clear()
            shutil.rmtree(folder)
            folder.mkdir()
            prepared[name] = known[name]()
            prepared[name]()
        start = time.perf_counter()
        prepared[name]()
        print(time.perf_counter() - start, flush=True)


def main(other, text=""):
    from tests import servers

    with contextlib.ExitStack() as stack:
        direct = stack.enter_context(servers.seaweedfs("/dev/shm")) if text in "S3: " or "S3" in text else {}
        slow = stack.enter_context(servers.slowed(direct)) if direct else {}
        workers = []
        for checkout in (other, HERE):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            command = [
                sys.executable,
                "-c",
                f"{IMPORT}; import benchmarks.compare as c; c.serve()",
                checkout,
                folder,
                json.dumps([direct, slow]),
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": HERE}
            workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            names = json.loads(workers[-1].stdout.readline())
        for name in (name for name in names if text in name):
            seconds = collections.defaultdict(list)
            for round_ in range(3 if "S3" in name else ROUNDS):
                for worker in workers[:: 1 if round_ % 2 else -1]:
                    print(name, file=worker.stdin, flush=True)
                    seconds[worker].append(float(worker.stdout.readline()))
            theirs, ours = (1000 * min(seconds[worker]) for worker in workers)
            print(f"{name:<36}{theirs / ours:6.2f} times as fast  {ours:9.1f} ms, against {theirs:9.1f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
