"""Filesystems that tfrfs has no code of its own for, and that misbehave as real ones do."""

import contextlib
import errno
import io
import multiprocessing
import os
import tarfile
import threading
import zipfile

import pytest
from aiobotocore.session import AioSession
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

import tfrfs
from tests.reference import framed, make_records, write
from tests.storage.races import *  # noqa: F403
from tests.storage.races import locate
from tfrfs.storage.base import Traits

RECORDS = make_records(300)
OLD = [b"old"] * 3


@pytest.fixture(params=["other", "memory"])
def place(request):
    return request.getfixturevalue(request.param)


class Plain(LocalFileSystem):
    """tfrfs takes a subclass for an unknown filesystem."""

    cachable = False


class Refusing(Plain):
    """As SMB and DBFS do."""

    def mv(self, path, target):
        if self.exists(target):
            raise FileExistsError(target)
        super().mv(path, target)


class Silent(Plain):
    """As WebHDFS does."""

    def mv(self, path, target):
        if not self.exists(target):
            super().mv(path, target)


class Copying(Plain):
    mv = AbstractFileSystem.mv


class Streaming(Copying):
    cp_file = AbstractFileSystem.cp_file


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", [Refusing, Silent, Copying, Streaming])
def test_overwrites_and_edits_need_no_replacing_rename(tmp_path, kind):
    url, fs = write(tmp_path / "a[1]", OLD), kind()
    write(url, RECORDS, filesystem=fs)
    write(url, [b"more"], "a", filesystem=fs)
    assert list(tfrfs.Reader(url)) == [*RECORDS, b"more"]
    assert sorted(files(tmp_path)) == [".tfrfs/a[1].idx", "a[1]"]


@pytest.mark.filterwarnings("ignore:.*was written, but:RuntimeWarning")
@pytest.mark.parametrize("kind", [Plain, Refusing, Silent, Copying])
@pytest.mark.parametrize("fault", ["once", "lost reply", "for good", "refused"])
def test_each_call_fails_in_turn(tmp_path, kind, fault, monkeypatch):
    monkeypatch.setenv("TFRFS_RETRY_SECONDS", "0.3")
    calls, nested = [], threading.Lock()

    def failing(real, at):
        def call(*args, **kwargs):
            if not nested.acquire(blocking=False):
                return real(*args, **kwargs)
            try:
                calls.append(real)
                if len(calls) < at or (len(calls) > at and fault != "for good"):
                    return real(*args, **kwargs)
                if fault == "lost reply" and real.__name__ != "open":
                    real(*args, **kwargs)
                raise RuntimeError("refused") if fault == "refused" else ConnectionResetError("reset")
            finally:
                nested.release()

        return call

    for at in range(1, 200):
        url, fs, succeeded = write(tmp_path / str(at) / "a", OLD), kind(), False
        calls.clear()
        for name in ("info", "open", "mv", "cp_file", "rm_file", "makedirs"):
            setattr(fs, name, failing(getattr(fs, name), at))
        with contextlib.suppress(OSError):
            succeeded = write(url, [b"more"], "a", filesystem=fs)
        left = files(url.parent)
        if succeeded or fault in ("once", "lost reply"):
            assert succeeded and list(tfrfs.Reader(url)) == [*OLD, b"more"]
        elif "a" in left:
            assert list(tfrfs.Reader(url)) in (OLD, [*OLD, b"more"])
        else:
            assert fault == "for good" and framed(OLD) in [left[name] for name in left if name.endswith(".old")]
        if len(calls) < at:
            break
    assert 20 < at < 199


def test_a_move_that_does_nothing_is_an_error(tmp_path):
    fs = Plain()
    fs.mv = lambda *args: None
    with pytest.raises(OSError, match="did not move"):
        write(tmp_path / "a", RECORDS, filesystem=fs)
    assert files(tmp_path) == {}


def test_a_short_staged_file_replaces_nothing(tmp_path):
    class Lossy(Plain):
        def _open(self, path, mode, **kwargs):
            file = super()._open(path, mode, **kwargs)
            if mode == "wb":
                file.write = lambda data: file.f.write(data[:-1])
            return file

    url = write(tmp_path / "a", OLD)
    before = files(tmp_path)
    with pytest.raises(OSError, match="but the store has"):
        write(url, RECORDS, filesystem=Lossy())
    assert files(tmp_path) == before


def test_a_copy_that_fails_part_way_keeps_the_new_content(tmp_path):
    class Halving(Copying):
        def cp_file(self, path, target):
            self.pipe_file(target, self.cat_file(path)[:99])

    with pytest.raises(OSError, match=r"kept as .*\.tmp"):
        write(write(tmp_path / "a", OLD), RECORDS, filesystem=Halving())
    assert framed(RECORDS) in files(tmp_path).values()


def _die_holding_the_lock(place):
    location = locate(place, "a")
    with location.store.lock(location):
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_lock_of_a_dead_writer_is_broken_at_once(other, waits):
    child = multiprocessing.get_context("fork").Process(target=_die_holding_the_lock, args=(other,))
    child.start()
    child.join()
    assert other.names() == [".tfrfs/a.lock.tmp"]
    write(other / "a", OLD, **other.kw)
    assert (other.names(), waits) == ([".tfrfs/a.idx", "a"], [])


def test_the_lock_of_another_machine_is_waited_for_until_it_is_stale(other, waits, monkeypatch):
    monkeypatch.setattr("tfrfs.storage.lock_file.STALE_AFTER", 0.2)
    other.put(".tfrfs/a.lock.tmp", b"f" * 32)
    write(other / "a", OLD, **other.kw)
    assert other.names() == [".tfrfs/a.idx", "a"] and waits


@pytest.mark.parametrize("src", ["", "**", "*/a"])
@pytest.mark.parametrize("error", [PermissionError, ConnectionResetError])
def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, src, error):
    class Unlisted(Plain):
        def ls(self, path, **kwargs):
            if path.endswith("day=2"):
                raise error("no")
            return super().ls(path, **kwargs)

    for day in (1, 2):
        write(tmp_path / f"day={day}" / "a", OLD)
    with pytest.raises(OSError, match="day=2"):
        tfrfs.Reader(tmp_path / src, filesystem=Unlisted())
    assert list(tfrfs.read(tmp_path / "*1/*", filesystem=Unlisted())) == OLD


def test_a_filesystem_that_never_answers_fails_fast(tmp_path, waits):
    def refuse(path):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")

    fs = Plain()
    fs.info = refuse
    with pytest.raises(ConnectionError, match=r"refused.*shard"):
        tfrfs.Reader(tmp_path / "shard", filesystem=fs)
    assert 0 < sum(waits) < 1


def test_new_files_are_as_private_as_the_old(other, tmp_path):
    url, path = write(other / "a", OLD, **other.kw), tmp_path / "data/a"
    path.chmod(0o600)
    with tfrfs.Writer(url, "a", **other.kw) as writer:
        writer.write_many([bytes(1 << 20)] * 9)
        assert [staged.stat().st_mode & 0o777 for staged in tmp_path.rglob("*.tmp")] == [0o600]
    shard = locate(other, "a")
    shard.beside("index").put([b"index"], traits=Traits(like=shard))
    assert [file.stat().st_mode & 0o777 for file in (path, path.with_name("index"))] == [0o600] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_rebuilds_a_filesystem_whose_options_cannot_be_pickled(tmp_path):
    class OfOneProcess(Plain):
        def __init__(self, session):
            super().__init__()
            self.pid = os.getpid()

        def info(self, path, **kwargs):
            assert self.pid == os.getpid()
            return super().info(path, **kwargs)

    reader = tfrfs.Reader(write(tmp_path / "a", RECORDS), filesystem=OfOneProcess(session=threading.Lock()))
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(reader[200] != RECORDS[200]))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_with_a_session_among_the_options(s3):
    url = write(s3 / "a", RECORDS, **s3.kw)
    reader = tfrfs.Reader(url, storage_options=s3.options | {"session": AioSession()})
    assert reader[0] == RECORDS[0]
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(reader[200] != RECORDS[200]))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("prefixes", [("./", "./"), ("", ""), ("", "./")], ids=str)
def test_archive_members_may_start_with_a_dot(tmp_path, kind, prefixes):
    path = tmp_path / f"data.{kind}"
    with tarfile.open(path, "w") if kind == "tar" else zipfile.ZipFile(path, "w") as archive:
        for name, records in ((f"{prefixes[0]}a.tfrecord", OLD), (f"{prefixes[1]}in/b.tfrecord", RECORDS)):
            if kind == "zip":
                archive.writestr(name, framed(records))
            else:
                member = tarfile.TarInfo(name)
                member.size = len(framed(records))
                archive.addfile(member, io.BytesIO(framed(records)))
    expected = {"**/*.tfrecord": OLD + RECORDS, "*": OLD + RECORDS, "in": RECORDS, "in/b.tfrecord": RECORDS}
    for name, records in (expected | ({"./in/*": RECORDS} if prefixes[1] else {})).items():
        assert list(tfrfs.Reader(f"{kind}://{name}::{path}")) == records


def test_memory_keeps_labels_and_moves_the_very_object(memory):
    staged = locate(memory, "staged")
    staged.put([b"data"], traits=Traits(label="mine"))
    file, target = memory.fs.store[staged.path], staged.beside("a")
    staged.store.move(staged, target, "absent")
    assert memory.fs.store[target.path] is file and target.find().label == "mine"
    target.put([b"data"])
    assert target.find().label is None
