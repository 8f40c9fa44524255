import multiprocessing
import random

import tfrfs

FORK = multiprocessing.get_context("fork")


def make(url, count=400, size=3000, seed=0, per_shard=None, **options):
    """Write records that do not compress, and return them."""
    rng = random.Random(seed)
    records = [rng.randbytes(size) for _ in range(count)]
    with (
        tfrfs.ShardedWriter(url, max_records=per_shard, **options) if per_shard else tfrfs.Writer(url, **options)
    ) as out:
        out.write_many(records)
    return records


def downloads(proxy):
    """The requests for any bytes of any object since the last call."""
    log, proxy.log[:] = proxy.log[:], []
    return [request for request in log if request.method == "GET" and "list-type" not in request.target]


def bytes_asked(requests):
    ranges = (request.headers["range"].removeprefix("bytes=").split("-") for request in requests)
    return sum(int(last) + 1 - int(first) for first, last in ranges)


def segments(folder):
    return sorted(folder.glob("tfrfs-cache-*/*.*"))


def space_taken(folder):
    """By the files' lengths or by their blocks, whichever is more."""
    found = [path.lstat() for path in folder.rglob("*")]
    return sum(max(status.st_size, status.st_blocks * 512) for status in found)


def start(function, *arguments):
    process = FORK.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def in_processes(*functions):
    processes = [start(function) for function in functions]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * len(functions)
