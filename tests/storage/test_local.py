"""The local store's own operations: labels, moves, removals, locks, listings and versions."""

import errno
import gc
import itertools
import os
import pickle
import shutil
import threading
import warnings

import numpy as np
import pytest

import tfrfs
from tests.reference import make_records, run_python, write
from tests.storage.test_crashes import in_child
from tfrfs.storage import locks
from tfrfs.storage.base import Traits
from tfrfs.storage.resolve import Resolver
from tfrfs.storage.write_ids import WriteId

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def at(path):
    return Resolver().locate(path)


STORE = at("any").store


def staged(target, data=b"new", **traits):
    location = target.temporary(WriteId.new())
    location.put([data], traits=Traits(**traits))
    return location


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def failing(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


def needs_attributes(folder):
    try:
        os.setxattr(folder, "user.test", b"1")
        os.removexattr(folder, "user.test")
    except (OSError, AttributeError):
        pytest.skip("the temporary folder has no extended attributes")


def test_a_label_belongs_to_one_version_of_an_index(tmp_path):
    needs_attributes(tmp_path)
    index = at(tmp_path / ".tfrfs/a.idx")
    index.put([b"1"], traits=Traits(label="first"))
    assert index.find().label == "first"
    index.put([b"2"])
    assert index.find().label is None


def test_a_filesystem_without_attributes_has_no_labels(tmp_path, monkeypatch):
    for name in ("setxattr", "getxattr", "listxattr", "removexattr"):
        monkeypatch.setattr(os, name, failing(errno.ENOTSUP))
    index = at(tmp_path / "a.idx")
    for data in (b"1", b"2"):
        index.put([data], traits=Traits(label="first"))
        assert (index.get(), index.find().label) == (data, None)


def test_the_stat_of_a_shard_takes_two_calls(tmp_path, monkeypatch):
    os.utime(write(tmp_path / "a", [b"x"]), (1, 1))
    location, calls = at(tmp_path / "a"), []
    for name in ("stat", "lstat", "access", "open", "getxattr"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, real=real, **kw: calls.append(real) or real(*args, **kw))
    assert (location.find().size, len(calls)) == (17, 2)


def test_a_move_checks_its_precondition(tmp_path):
    target = at(tmp_path / "a")
    first = STORE.move(staged(target, b"1"), target, "absent")
    old, waiting = target.find(), staged(target, b"3")
    assert first == old.version
    with pytest.raises(FileExistsError):
        STORE.move(waiting, target, "absent")
    STORE.move(staged(target, b"2"), target, old)
    with pytest.raises(tfrfs.ConflictError):
        STORE.move(waiting, target, old)
    assert (target.get(), waiting.get()) == (b"2", b"3")
    STORE.move(waiting, target, "anything")
    assert target.get() == b"3" and tree(tmp_path) == ["a"]


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_processes_that_make_one_move_one_succeeds(tmp_path, exists):
    for number in range(15):
        target = at(tmp_path / str(number))
        if exists:
            target.put([b"old"])
        expect, waiting = target.find() or "absent", staged(target)

        def move():
            try:
                STORE.move(waiting, target, expect)  # noqa: B023
            except FileNotFoundError:
                os._exit(7)

        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in [in_child(move), in_child(move)]]
        assert sorted(codes) == [0, 7] and target.get() == b"new"


def test_a_move_that_died_after_linking_can_be_finished(tmp_path):
    target = at(tmp_path / "a")
    waiting = staged(target)
    os.link(waiting.path, target.path)
    assert STORE.move(waiting, target, "absent") == target.find().version and tree(tmp_path) == ["a"]


def test_a_move_writes_through_a_link_into_a_new_folder(tmp_path):
    (tmp_path / "link").symlink_to("far/away/a")
    target = at(tmp_path / "link")
    STORE.move(staged(target), target, "absent")
    assert tree(tmp_path) == ["far", "far/away", "far/away/a", "link"] and target.get() == b"new"


@pytest.mark.parametrize("expect", ["absent", "anything"])
def test_a_move_crosses_devices(tmp_path, monkeypatch, expect):
    (tmp_path / "model").touch(0o600)
    waiting = staged(at(tmp_path / "here/a"), like=at(tmp_path / "model"))
    for name in ("link", "replace"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda old, new, real=real: (failing(errno.EXDEV) if old == waiting.path else real)(old, new)
        )
    target = at(tmp_path / "there/a")
    assert STORE.move(waiting, target, expect) == target.find().version and target.get() == b"new"
    assert os.stat(target.path).st_mode & 0o777 == 0o600 and tree(tmp_path) == ["here", "model", "there", "there/a"]


def test_a_staged_shard_costs_two_syncs_from_data_to_name(tmp_path, monkeypatch):
    target, synced = at(tmp_path / "a"), []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, bool(target.find())))
    )
    STORE.move(staged(target), target, "absent")
    assert synced == [(os.stat(target.path).st_ino, False), (tmp_path.stat().st_ino, True)]


def test_remove_takes_only_the_version_given_and_empty_side_folders(tmp_path):
    for location in (at(tmp_path / ".tfrfs/sets/s"), at(tmp_path / "a")):
        location.put([b"1"])
        old = location.find()
        location.put([b"2"])
        STORE.remove(location, old)
        assert location.get() == b"2"
        STORE.remove(location, location.find())
        assert tree(tmp_path) == []
    STORE.remove(at(tmp_path / "missing/a"), old)
    assert tree(tmp_path) == []


def test_a_lock_is_reentrant_only_within_a_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LONGEST_WAIT", 0.05)
    location, refusals = at(tmp_path / "a"), []

    def contend():
        with pytest.raises(tfrfs.ConflictError) as raised, STORE.lock(location):
            pass
        refusals.append(raised.value)

    with STORE.lock(location):
        with STORE.lock(location):
            pass
        thread = threading.Thread(target=contend)
        thread.start()
        thread.join()
        assert len(refusals) == 1 and os.waitpid(in_child(contend), 0)[1] == 0
    assert tree(tmp_path) == []


def test_listings_do_not_go_round_a_cycle_of_links(tmp_path):
    write(tmp_path / "data/sub/a.gz", [b"1"])
    write(tmp_path / "other/b.gz", [b"2"])
    (tmp_path / "data/sub/up").symlink_to("..")
    (tmp_path / "data/out").symlink_to("../other")
    expected = [f"{tmp_path}/data/out/b.gz", f"{tmp_path}/data/sub/a.gz"]
    assert sorted(STORE.files_under(f"{tmp_path}/data")) == sorted(STORE.glob(f"{tmp_path}/data/**/*.gz")) == expected
    assert list(STORE.files_under(f"{tmp_path}/other/.tfrfs")) == [f"{tmp_path}/other/.tfrfs/b.gz.idx"]


@pytest.mark.parametrize("change", ["delete", "longer in place", "append", "replace"])
def test_an_earlier_stat_opens_only_its_own_version(tmp_path, change):
    records = make_records(100, 50)
    path = write(tmp_path / "a", records)
    old = at(path).find()
    {
        "delete": path.unlink,
        "longer in place": lambda: path.write_bytes(write(tmp_path / "b", records[::-1] * 2).read_bytes()),
        "append": lambda: write(path, [b"more"], "a"),
        "replace": lambda: write(path, records[::-1]),
    }[change]()
    with pytest.raises(tfrfs.ConflictError):
        at(path).open(old)


def test_a_pickled_reader_ignores_the_inode_but_notices_a_replacement(tmp_path):
    records = make_records(100, 50, 50)
    path = write(tmp_path / "a", records)
    reader = tfrfs.Reader(path)
    assert reader[0] == records[0]
    pickled, shown = pickle.dumps(reader), repr(at(path).find().version)
    os.replace(shutil.copy2(path, tmp_path / "copy"), path)  # As another mount shows it: only the inode differs.
    assert list(pickle.loads(pickled)) == records and repr(at(path).find().version) == shown
    with pytest.raises(tfrfs.ConflictError):
        reader[1]
    for replacement in ([*records[:50], bytes(50), *records[51:]], [*records[:50], bytes(50), *records[51:], b""]):
        write(path, replacement)
        with pytest.raises(tfrfs.ConflictError):
            pickle.loads(pickled)[50]


def ranges(count, longest, size, seed=0):
    rng = np.random.default_rng(seed)
    bounds = np.sort(rng.choice(size, 2 * count, replace=False))
    return bounds[::2], np.minimum(bounds[1::2], bounds[::2] + longest)


@pytest.mark.parametrize("missing", [(), ("memfd_create",), ("memfd_create", "preadv")])
@pytest.mark.parametrize(("count", "longest"), [(0, 1), (1, 10), (3, 1 << 22), (40, 1 << 22), (5000, 30), (900, 9000)])
def test_gather(tmp_path, monkeypatch, missing, count, longest):
    (tmp_path / "a").write_bytes(data := os.urandom(6 << 20))
    for name in missing:
        monkeypatch.delattr(os, name)
    starts, stops = ranges(count, longest, len(data))
    got = at(tmp_path / "a").open().gather(starts, stops)
    assert type(got) is bytearray and got == b"".join(map(data.__getitem__, map(slice, starts, stops)))


def test_gather_takes_small_ranges_in_batches(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(bytes(1 << 20))
    source, calls, real = at(tmp_path / "a").open(), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: calls.append(1) or real(*args))
    source.gather(*ranges(3000, 50, 1 << 20))
    assert len(calls) == 3


def test_threads_and_forks_gather_at_once(tmp_path):
    (tmp_path / "a").write_bytes(data := os.urandom(1 << 20))
    source, agreed = at(tmp_path / "a").open(), []

    def check(seed, times=300):
        starts, stops = ranges(200, 2000, len(data), seed)
        expected = b"".join(map(data.__getitem__, map(slice, starts, stops)))
        assert all(source.gather(starts, stops) == expected for _ in range(times))
        agreed.append(seed)

    check(0, 1)
    child = in_child(lambda: check(1))
    threads = [threading.Thread(target=check, args=[seed]) for seed in (2, 3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert os.waitpid(child, 0)[1] == 0 and sorted(agreed) == [0, 2, 3]


@pytest.mark.parametrize("left", [0, 5000, 99_950])
def test_a_file_that_is_cut_during_a_gather_is_a_conflict(tmp_path, left):
    code = """
        import os, sys, numpy as np, tfrfs
        source = tfrfs.storage.resolve.Resolver().locate(sys.argv[1]).open()
        real = os.pwritev
        os.pwritev = lambda *args: os.truncate(sys.argv[1], int(sys.argv[2])) or real(*args)
        source.gather(np.arange(0, 100_000, 100), np.arange(90, 100_000, 100))
    """
    (tmp_path / "a").write_bytes(os.urandom(100_000))
    result = run_python(code, tmp_path / "a", left)
    assert result.returncode == 1 and "ConflictError" in result.stderr


@pytest.mark.parametrize("operation", ["put", "absent", "staged", "append"])
def test_no_failing_call_leaks_a_descriptor_or_a_file(tmp_path, monkeypatch, operation):
    names = "open stat lstat fstat mkdir fchmod listxattr removexattr write pread ftruncate utime fsync link replace"
    for failing_call in itertools.count():
        path = tmp_path / str(failing_call) / "a"
        path.parent.mkdir()
        if operation != "absent":
            path.write_bytes(b"old")
        target, calls, error = at(path), itertools.count(), None
        source = target.open() if operation == "append" else None
        gc.collect(0)
        before = len(os.listdir("/proc/self/fd"))

        def guarded(real):
            return lambda *args, **kw: (failing(errno.EIO) if next(calls) == failing_call else real)(*args, **kw)  # noqa: B023

        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            for name in names.split():
                patch.setattr(os, name, guarded(getattr(os, name)))
            stage = None
            try:
                if source:
                    stage = STORE.append(source)
                else:
                    location = target.temporary(WriteId.new()) if operation == "staged" else target
                    expect = target.find() if operation == "put" else "absent"
                    stage = STORE.stage(location, expect, Traits(like=target))
                stage.write(b"new" * 100)
                stage.finish()
                stage.publish()
            except OSError as raised:
                error = raised.errno
                if stage:
                    stage.abort()
        assert len(os.listdir("/proc/self/fd")) <= before, f"call {failing_call}"
        files = {file.name: file.read_bytes() for file in path.parent.rglob("*") if file.is_file()}
        files = {name: data for name, data in files.items() if not name.endswith(".lock")}
        if error:
            assert files == ({} if operation == "absent" else {"a": b"old"}), f"call {failing_call}"
        elif operation != "staged":
            assert files == {"a": b"old" * (operation == "append") + b"new" * 100}, f"call {failing_call}"
        if next(calls) <= failing_call:
            assert failing_call > 10 and not error
            break
