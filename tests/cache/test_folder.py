"""The cache's folder under pressure: bounds, other processes, kills, damage and a full disk."""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import random
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest

import tfrfs
from tests.cache.support import FORK, bytes_asked, downloads, in_processes, make, segments, space_taken, start
from tfrfs.storage.cache import folder
from tfrfs.storage.cache.pages import Pages
from tfrfs.storage.local_source import LocalSource

MIB = 1 << 20


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """12 MB in a local shard."""
    path = tmp_path_factory.mktemp("data") / "a"
    return path, make(path, 4000)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each read that reaches the source."""
    sizes, read = [], LocalSource.read
    monkeypatch.setattr(LocalSource, "read", lambda *call: (sizes.append(call[2] - call[1]), read(*call))[1])
    return sizes


def read_at_random(data, cache, size, seed, times=60):
    reader, rng = tfrfs.Reader(data[0], cache=cache, cache_size=size), random.Random(seed)
    for _ in range(times):
        first = rng.randrange(4000)
        run = slice(first, first + rng.choice([1, 20, 300]))
        assert list(reader[run]) == data[1][run]


def assert_works(data, cache, fetched):
    """It gives the right records, and then holds them all."""
    for _ in range(3):  # A damaged segment is dropped whole, with any pages that an earlier read had added.
        fetched.clear()
        assert list(tfrfs.Reader(data[0], cache=cache, cache_size=14 * MIB)) == data[1]
    assert not fetched


@pytest.mark.parametrize("size", [1000, 100_000, 3 * MIB])
def test_processes_together_keep_within_the_size(data, tmp_path, size):
    workers = [start(read_at_random, data, tmp_path, size, seed) for seed in range(4)]
    most = 0
    while any(worker.is_alive() for worker in workers):
        with contextlib.suppress(FileNotFoundError), open(tmp_path / f"tfrfs-cache-1-{os.geteuid()}/ledger") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_SH)  # Or the sum could count a file and its successor.
            most = max(most, space_taken(tmp_path))
        workers[0].join(0.01)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert size * (size > 1000) / 3 <= max(most, space_taken(tmp_path)) <= max(size, 8192)


def test_by_default_it_leaves_half_of_the_disk_free(data, tmp_path, monkeypatch):
    def small_disk(descriptor):
        free = (10 * MIB - space_taken(tmp_path)) // 4096
        return os.statvfs_result((4096, 4096, 2560, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "fstatvfs", small_disk)
    assert list(tfrfs.read(data[0], cache=tmp_path)) == data[1]
    assert MIB < space_taken(tmp_path) <= 5 * MIB


def test_what_was_used_longest_ago_is_evicted(tmp_path, fetched):
    def misses(name):
        for number, path in enumerate(sorted(segments(tmp_path / "cache"), key=os.path.getmtime)):
            os.utime(path, (number, number))  # Time passes.
        fetched.clear()
        list(tfrfs.read(tmp_path / name, index=False, cache=tmp_path / "cache", cache_size=4.2e6))
        return bool(fetched)

    for name in "abcd":
        make(tmp_path / name)
    assert [misses(name) for name in "abcadacb"] == [True, True, True, False, True, False, False, True]


def test_processes_that_want_the_same_bytes_download_them_once(s3, watched, tmp_path):
    records = make(s3 / "a", 2000, **s3.kw)
    proxy, seen = watched(s3)
    reader, ready = tfrfs.Reader(seen / "a", cache=tmp_path, **seen.kw), FORK.Barrier(3)
    proxy.delay = 0.2

    def job():
        ready.wait()
        assert list(reader) == records

    in_processes(job, job, job)
    assert 6e6 < bytes_asked(downloads(proxy)) < 6.2e6


@pytest.mark.parametrize("call", ["write", "pwrite", "unlink", "ftruncate"])
def test_a_process_may_be_killed_at_any_step(data, tmp_path, fetched, call):
    def die_at(step):
        calls, real = itertools.count(), getattr(os, call)

        def dying(*arguments, **keywords):
            if next(calls) == step:
                if call == "pwrite":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2 + 1], arguments[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(os, call, dying)
        read_at_random(data, tmp_path, 2 * MIB, step, 1000)

    for step in range(4):
        (process := start(die_at, step)).join()
        assert process.exitcode == -signal.SIGKILL
        read_at_random(data, tmp_path, 2 * MIB, step, 10)
        assert space_taken(tmp_path) <= 2 * MIB
    assert_works(data, tmp_path, fetched)


def test_a_stopped_process_holds_up_nobody_for_long(data, tmp_path, monkeypatch):
    def stop_while_evicting():
        os.ftruncate = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        list(tfrfs.read(data[0], cache=tmp_path))

    process = start(stop_while_evicting)
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        monkeypatch.setattr(folder, "_LONGEST_WAIT", 0.05)
        with pytest.warns(RuntimeWarning, match="held a lock"):
            assert list(tfrfs.read(data[0], cache=tmp_path)) == data[1]
    finally:
        process.kill()


def _flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


DAMAGE = {
    "a bit of a page": lambda content, _: _flipped(content, 5000),
    "a bit of a slot": lambda content, _: _flipped(content, 1),
    "a bit of a checksum": lambda content, _: _flipped(content, 5),
    "cut": lambda content, _: content[: len(content) // 2 + 1],
    "emptied": lambda content, _: b"",
    "zeroed pages": lambda content, _: content[:4096] + bytes(len(content) - 4096),
    "noise": lambda content, _: random.Random(0).randbytes(len(content)),
    "another's content": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_noticed_and_mended(data, tmp_path, fetched, damage):
    assert_works(data, tmp_path, fetched)
    contents = [path.read_bytes() for path in segments(tmp_path)]
    for path, content, other in zip(segments(tmp_path), contents, contents[1:] + contents[:1], strict=True):
        path.write_bytes(DAMAGE[damage](content, other))
    assert list(tfrfs.read(data[0], cache=tmp_path)) == data[1]
    assert sum(fetched) > 6e6
    assert_works(data, tmp_path, fetched)


def test_it_may_be_deleted_under_a_reader(data, tmp_path, fetched):
    reader = tfrfs.Reader(data[0], cache=tmp_path / "cache")
    assert list(reader) == data[1]
    shutil.rmtree(tmp_path / "cache")
    assert list(reader) == data[1]
    assert_works(data, tmp_path / "cache", fetched)


@pytest.mark.parametrize("room", [0, 100, 300_000])
def test_a_full_disk_only_warns(data, tmp_path, fetched, room):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.warns(RuntimeWarning, match="cannot grow"):
            read_at_random(data, tmp_path, None, 0)
            assert list(tfrfs.read(data[0], cache=tmp_path)) == data[1]

    in_processes(job)
    assert_works(data, tmp_path, fetched)


def test_a_disk_too_full_for_the_folder_only_warns(data, tmp_path, monkeypatch):
    def refuse(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert list(tfrfs.Reader(data[0], cache=tmp_path / "cache")) == data[1]


def test_other_files_are_left_alone(data, tmp_path):
    read_at_random(data, tmp_path, 2 * MIB, 0, 1)
    (own,) = tmp_path.iterdir()
    theirs = [tmp_path / "ledger", tmp_path / f"{'a' * 32}.0", own / "notes.txt"]
    for path in theirs:
        path.write_bytes(bytes(3 * MIB))
        os.utime(path, (0, 0))
    tmp_path.chmod(0o755)
    read_at_random(data, tmp_path, 2 * MIB, 1)
    assert all(path.read_bytes() == bytes(3 * MIB) for path in theirs)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_it_is_private_whatever_the_umask(data, tmp_path):
    job = functools.partial(read_at_random, data, tmp_path / "cache", None, 0, 5)
    in_processes(lambda: (os.umask(0), job()))
    (own,) = (tmp_path / "cache").iterdir()
    own.chmod(0o777)
    job()
    assert segments(tmp_path / "cache")
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_folder_that_someone_else_has_planted_is_refused(data, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / f"tfrfs-cache-1-{os.geteuid()}").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="tfrfs-cache"):
        tfrfs.Reader(data[0], cache=tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(PermissionError, match="another user"):
        tfrfs.Reader(data[0], cache=tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_the_golden_segment(tmp_path):
    (golden,) = (Path(__file__).parents[1] / "golden/cache/v1").iterdir()
    content, pages = bytes(range(251)) * 20, Pages(folder.Cache(str(tmp_path), None), "golden", 5020)
    pages.put(1, content[4096:])
    pages.put(0, content)
    assert [(path.name, path.read_bytes()) for path in segments(tmp_path)] == [(golden.name, golden.read_bytes())]
    assert b"".join(pages.get(range(2))) == content.ljust(8192, b"\0")
