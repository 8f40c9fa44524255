"""Whatever fails, and whenever the process dies, the old or the new content survives whole."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import time
import traceback
import warnings

import pytest

import tfrfs
from tests.reference import make_records, noise, parsed, write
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
        if isinstance(error, tfrfs.PartialWriteError):
            assert tfrfs.repair(place / "a0.gz", **place.kw) == []
            error = None
        changed = assert_whole(place, operation, completed=error is None)
        # An error must never hide a change, or a retry would make it twice.
        assert not (error and changed), f"call {failing}"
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
        if operation == "split":
            assert tfrfs.repair(local.root) == []
        assert_whole(local, operation, completed)
        before = list(tfrfs.read(local / "a0.gz"))
        if fatal % 2:
            assert tfrfs.repair(local / "a0.gz") == []
        else:
            write(local / "a0.gz", [], "a")
        assert parsed(local.get("a0.gz")) == before
        assert all(fatal % 2 == 0 and type(left) is tfrfs.LeftoverError for left in tfrfs.verify(local / "a0.gz"))
        if completed:
            assert fatal > 10
            break


@pytest.mark.parametrize("backend", ["local", "s3"])
def test_kill_9_at_random_moments(request, backend):
    place, rng = request.getfixturevalue(backend), random.Random(0)
    code = f"""if True:
        import io, sys, tfrfs
        from tests.storage.test_crashes import OPERATIONS, OLD, write
        url, options = {place / "a0.gz"!r}, {place.kw!r}
        while True:
            if sys.argv[1] == "split":
                tfrfs.split(write(io.BytesIO(), OLD), url.replace("a0.gz", "a{{shard}}.gz"), shards=1, **options)
            else:
                write(url, OLD, chunk_size=2000, **options)
            print(flush=True)
            OPERATIONS[sys.argv[1]][0](url, **options)
    """
    for operation in [*OPERATIONS] * (2 if backend == "local" else 1):
        with subprocess.Popen([sys.executable, "-c", code, operation], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            time.sleep(rng.random() * 0.2)
            child.send_signal(signal.SIGKILL)
        if operation == "split":
            assert tfrfs.repair(place.root, **place.kw) == []
        assert_whole(place, operation, completed=False)
