"""Whatever fails, and whenever the process dies, the old or the new content survives whole."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import traceback
import warnings

import pytest

import tfrfs
from tests.reference import make_records, noise, parsed, run_python, write
from tfrfs.storage.gcs import GcsStore
from tfrfs.storage.s3 import S3Store

OLD, MORE = make_records(300, 8, 200), noise(3, 200_000)
OPERATIONS = {
    "write": (lambda url, **kw: write(url, MORE, **kw), MORE),
    "append": (lambda url, **kw: write(url, MORE, "a", **kw), OLD + MORE),
    "remove": (lambda url, **kw: tfrfs.remove(url, [150], **kw), OLD[:150] + OLD[151:]),
    "concat": (lambda url, **kw: tfrfs.concat([url, url], url, **kw), OLD * 2),
    "split": (lambda url, **kw: tfrfs.split(url, url.replace("a0.gz", "a{shard}.gz"), shards=2, **kw), OLD[:150]),
}
LOCAL_CALLS = [(os, name) for name in ("open", "write", "fsync", "replace", "unlink", "copy_file_range", "pread")]
CALLS = {"local": LOCAL_CALLS, "s3": [(S3Store, "request")], "gcs": [(GcsStore, "request_once")]}


def assert_whole(place, operation, completed):
    """Return whether the new content is there."""
    got = list(tfrfs.Reader(place / "a0.gz", **place.kw))
    assert got == list(tfrfs.read(place / "a0.gz", **place.kw))
    assert got == OPERATIONS[operation][1] or (got == OLD and not completed)
    if operation == "split" and got != OLD:
        assert list(tfrfs.Reader(place / "a1.gz", **place.kw)) == OLD[150:]
    return got != OLD


def reset(place):
    for name in place.names():
        place.fs.rm_file(place.path(name))
    write(place / "a0.gz", OLD, chunk_size=2000, **place.kw)


@pytest.mark.parametrize("backend", CALLS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_storage_call_fails_in_turn(request, monkeypatch, backend, operation):
    place = request.getfixturevalue(backend)
    for failing in itertools.count():
        reset(place)
        calls, error = itertools.count(), None

        def guarded(real):
            def call(*args, **kwargs):
                if next(calls) == failing:  # noqa: B023
                    raise OSError(errno.EIO, "injected")
                return real(*args, **kwargs)

            return call

        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            for owner, name in CALLS[backend]:
                patch.setattr(owner, name, guarded(getattr(owner, name)))
            try:
                OPERATIONS[operation][0](place / "a0.gz", **place.kw)
            except (OSError, tfrfs.PartialWriteError) as raised:
                error = raised
        changed = assert_whole(place, operation, completed=error is None)
        # An error must never hide a change, or a retry would make it twice.
        assert not (error and changed) or place / "a0.gz" in error.changed, f"call {failing}"
        assert parsed(place.get("a0.gz")) == list(tfrfs.read(place / "a0.gz", **place.kw))
        assert place.pending_uploads() == []
        assert not error or not [name for name in place.names() if name.endswith((".tmp", ".journal"))]
        if next(calls) <= failing:
            assert failing > 2
            break


def in_child(action):
    if pid := os.fork():
        return pid
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_process_dies_at_each_local_call(local, operation):
    for fatal in itertools.count():
        reset(local)

        def act():
            calls = itertools.count()
            for _, name in LOCAL_CALLS:
                real = getattr(os, name)
                setattr(os, name, lambda *args, real=real: os._exit(9) if next(calls) == fatal else real(*args))  # noqa: B023
            OPERATIONS[operation][0](local / "a0.gz")

        completed = os.waitpid(in_child(act), 0)[1] == 0
        assert_whole(local, operation, completed)
        before = list(tfrfs.read(local / "a0.gz"))
        if fatal % 2:
            assert tfrfs.repair(local / "a0.gz") == []
        else:
            write(local / "a0.gz", [], "a")
        assert parsed(local.get("a0.gz")) == before and tfrfs.verify(local / "a0.gz") == []
        if completed:
            assert fatal > 10
            break


@pytest.mark.parametrize("backend", ["local", "s3"])
def test_kill_9_at_random_moments(request, backend):
    place, rng = request.getfixturevalue(backend), random.Random(0)
    code = f"""if True:
        import sys
        from tests.storage.test_crashes import OPERATIONS, OLD, write
        url, options = {place / "a0.gz"!r}, {place.kw!r}
        while True:
            write(url, OLD, chunk_size=2000, **options)
            print(flush=True)
            OPERATIONS[sys.argv[1]][0](url, **options)
    """
    for operation in [*OPERATIONS] * (2 if backend == "local" else 1):
        with subprocess.Popen([sys.executable, "-c", code, operation], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            time.sleep(rng.random() * 0.2)
            child.send_signal(signal.SIGKILL)
        assert_whole(place, operation, completed=False)


def crashed_append(path):
    code = """
        import os, sys, tfrfs
        writer = tfrfs.Writer(sys.argv[1], "a")
        writer.write_many([os.urandom(1 << 20)] * 9)
        tfrfs.storage.journal.end = lambda path: os._exit(1)
        writer.close()
    """
    size = write(path, OLD).stat().st_size
    run_python(code, path)
    assert path.stat().st_size > size
    return path


def test_a_crashed_append_is_reported_and_survives_a_copy(tmp_path):
    crashed_append(tmp_path / "here/a")
    path = shutil.copytree(tmp_path / "here", tmp_path / "there") / "a"
    assert list(tfrfs.Reader(path)) == OLD
    assert ["tfrfs repair" in str(problem) for problem in tfrfs.verify(path)] == [True]
    tfrfs.remove(path, [0])
    assert parsed(path.read_bytes()) == OLD[1:] and not list(path.parent.glob(".tfrfs/*.journal"))


def test_a_journal_never_cuts_another_file(tmp_path):
    path = crashed_append(tmp_path / "a")
    path.write_bytes(write(tmp_path / "b", MORE).read_bytes())
    tfrfs.repair(path)
    assert parsed(write(path, [b"more"], "a").read_bytes()) == [*MORE, b"more"]


@pytest.mark.parametrize("mode", "wa")
def test_running_out_of_space(tmp_path, mode):
    code = """
        import os, resource, sys, tfrfs
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
        with tfrfs.Writer(sys.argv[1], sys.argv[2]) as writer:
            writer.write_many([os.urandom(1 << 20)] * 4)
    """
    path = write(tmp_path / "a", OLD)
    assert f"File too large: '{path}'" in run_python(code, path, mode).stderr
    assert parsed(path.read_bytes()) == OLD and os.listdir(tmp_path / ".tfrfs") == ["a.idx"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("suffix", [".gz", ".zz"])
def test_racing_processes_lose_no_append(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [b"start"])

    def append_all(worker):
        for number in range(15):
            while True:
                try:
                    write(path, [b"%d %d" % (worker, number)], "a")
                    break
                except tfrfs.ConflictError:
                    time.sleep(0.001)

    children = {in_child(lambda: append_all(worker)) for worker in range(3)}  # noqa: B023
    while children := {pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]}:
        try:
            assert next(tfrfs.read(path)) == tfrfs.Reader(path)[0] == b"start"
        except tfrfs.ConflictError:
            assert suffix == ".zz"  # Only a rewrite replaces the file under a reader.
    assert sorted(tfrfs.Reader(path)) == sorted([b"start", *(b"%d %d" % (w, n) for w in range(3) for n in range(15))])
    assert tfrfs.verify(path) == []
