"""An append to a local file is all or nothing, to every reader."""

import errno
import hashlib
import importlib.util
import itertools
import os
import shutil
import time
import zlib

import pytest

import tfrfs
from tests.reference import framed, make_records, noise, parsed, run_python, write
from tests.storage.test_crashes import in_child
from tests.storage.test_local import at

OLD, MORE = make_records(300, 8, 200), noise(3, 200_000)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
TAILS = {
    "empty record": [b""],
    "one": [b"new"],
    "many": make_records(5000, 10, 200, seed=1),
    "large": noise(9, 1 << 20),
}


def crashed_append(path, tail=TAILS["large"], syncs=2):
    """The process dies when it is about to sync the shard for that many times: 2 is just before the commit."""

    def append():
        counter, real = itertools.count(1), os.fsync
        os.fsync = lambda fd: os._exit(0) if os.path.samefile(fd, path) and next(counter) == syncs else real(fd)
        write(path, tail, "a")

    size = write(path, OLD).stat().st_size
    assert os.waitpid(in_child(append), 0)[1] == 0 and path.stat().st_size > size
    return path


def old_journal(path, size):
    """As 0.1.0 wrote it, for the first `size` bytes."""
    old = path.read_bytes()[:size]
    digest = hashlib.blake2b(b"%d %b%b" % (size, old[:1024], old[-1024:]), digest_size=16).hexdigest()
    (path.parent / ".tfrfs").mkdir(exist_ok=True)
    (path.parent / f".tfrfs/{path.name}.journal").write_text(f"{size} {10**18} {digest}\n")


@pytest.mark.parametrize("syncs", [1, 2])
@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_an_uncommitted_tail_is_never_records(tmp_path, name, tail, syncs):
    path = crashed_append(tmp_path / name, TAILS[tail], syncs)
    assert list(tfrfs.read(path)) == list(tfrfs.Reader(path)) == OLD
    copy, errors = shutil.copy(path, tmp_path / "copy"), []
    with pytest.raises(tfrfs.CorruptError):
        list(tfrfs.read(copy))
    assert list(tfrfs.read(copy, on_corrupt=errors.append)) == OLD and errors
    assert tfrfs.repair(copy, tmp_path / "saved") and parsed((tmp_path / "saved").read_bytes()) == OLD
    with pytest.raises((AssertionError, zlib.error)):
        parsed(path.read_bytes())
    assert parsed(write(path, [b"next"], "a").read_bytes()) == [*OLD, b"next"]


def test_tensorflow_raises_at_an_uncommitted_tail(tmp_path):
    code = """
        import sys, tensorflow as tf
        for path in sys.argv[1:]:
            count = 0
            try:
                for _ in tf.data.TFRecordDataset(path, "GZIP" * path.endswith(".gz")):
                    count += 1
            except tf.errors.DataLossError:
                print(count)
    """
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    cases = itertools.product(TAILS, ["", ".gz"], [1, 2])
    paths = [crashed_append(tmp_path / f"{tail}{syncs}{suffix}", TAILS[tail], syncs) for tail, suffix, syncs in cases]
    counts = list(map(int, run_python(code, *paths).stdout.split()))
    assert len(counts) == len(paths) and max(counts) <= len(OLD)


@pytest.mark.parametrize("syncs", [1, 2])
@pytest.mark.parametrize("how", ["replaced", "appended to"])
@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_a_journal_leaves_another_programs_records_alone(tmp_path, name, how, syncs):
    path = crashed_append(tmp_path / name, MORE, syncs)
    start = write(tmp_path / f"old-{name}", OLD) if how == "replaced" else path
    path.write_bytes(theirs := start.read_bytes() + write(tmp_path / f"more-{name}", MORE).read_bytes())
    errors = tfrfs.repair(path)
    assert path.read_bytes() == theirs and bool(errors) == (how == "appended to")
    if how == "replaced" or syncs == 2:
        assert list(tfrfs.read(path, on_corrupt=errors.append, index=False)) == OLD + MORE


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_a_marker_that_a_power_failure_zeroed_is_rolled_back(tmp_path, name):
    path = crashed_append(tmp_path / name, MORE, syncs=1)
    old = write(tmp_path / f"old-{name}", OLD).read_bytes()
    path.write_bytes(old.ljust(path.stat().st_size, b"\0"))
    assert tfrfs.repair(path) == [] and path.read_bytes() == old


def test_each_step_of_an_append_is_synced_before_the_next(tmp_path, monkeypatch):
    path, states = write(tmp_path / "a", OLD, index=False), []
    old, tail, journal = path.read_bytes(), framed(MORE), tmp_path / ".tfrfs/a.journal"
    monkeypatch.setattr(os, "fsync", lambda fd: states.append((os.fstat(fd).st_ino, path.read_bytes()[len(old) :])))
    monkeypatch.setattr("tfrfs.storage.journal.end", lambda path: None)
    write(path, MORE, "a", index=False)
    marker = bytes.fromhex(journal.read_text().split()[-1])
    folder, side, noted, shard = (file.stat().st_ino for file in (tmp_path, journal.parent, journal, path))
    assert states == [
        *((folder, b""), (noted, b""), (side, b"")),
        *((shard, marker), (shard, marker + tail[len(marker) :]), (shard, tail)),
    ]
    assert list(tfrfs.read(path)) == OLD + MORE  # The journal that stayed no longer fits.


def test_an_open_reader_outlasts_appends_that_work_and_that_fail(tmp_path, monkeypatch):
    path, real = write(tmp_path / "a", OLD), os.fsync
    reader = tfrfs.Reader(path)

    def fsync(descriptor):
        assert reader[7] == OLD[7]
        if os.path.samefile(descriptor, path) and next(syncs) == 2:
            raise OSError(errno.EIO, "injected")
        real(descriptor)

    syncs = itertools.count(1)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="injected"):
        write(path, MORE, "a")
    assert list(reader) == OLD == parsed(path.read_bytes())
    assert parsed(write(path, MORE, "a").read_bytes()) == OLD + MORE and list(reader) == OLD


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_a_journal_of_the_first_release_is_obeyed_and_its_tail_kept(tmp_path, caplog, name):
    path = write(tmp_path / name, OLD, index=False)
    size = path.stat().st_size
    write(path, MORE, "a", index=False).chmod(0o600)
    old_journal(path, size)
    assert list(tfrfs.read(path)) == list(tfrfs.Reader(path)) == OLD and caplog.text.count("leaving out") == 1
    assert parsed(write(path, [b"next"], "a").read_bytes()) == [*OLD, b"next"]
    (kept,) = tmp_path.glob(".tfrfs/*.tail")
    assert parsed(kept.read_bytes()) == MORE and kept.stat().st_mode & 0o777 == 0o600 and str(kept) in caplog.text


def test_removing_a_shard_removes_its_journal(tmp_path):
    location = at(crashed_append(tmp_path / "a", MORE))
    assert (tmp_path / ".tfrfs/a.journal").exists()
    location.store.remove(location)
    assert not list(tmp_path.glob(".tfrfs/*.journal"))


def test_a_crashed_append_is_reported_and_survives_a_copy(tmp_path):
    crashed_append(tmp_path / "here/a")
    path = shutil.copytree(tmp_path / "here", tmp_path / "there") / "a"
    assert list(tfrfs.Reader(path)) == OLD
    assert [(type(problem), "tfrfs repair" in str(problem)) for problem in tfrfs.verify(path)] == [
        (tfrfs.IncompatibleError, True),
        (tfrfs.LeftoverError, True),
    ]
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
