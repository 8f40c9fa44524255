"""A writer dies at each storage call of each change: readers get the old set, the new set, or an error."""

import contextlib
import itertools
import os
import shutil

import pytest

import tfrfs
from tests.storage.s3_stub import s3_stub
from tests.storage.test_crashes import in_child
from tests.write.set_changes import CHANGES, NEW, NUMBERED, OLD, litter, outcome, source, write_set
from tfrfs.storage import retry
from tfrfs.storage.local import LocalStore

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

# Between two of these, nothing changes that another process could see.
CHANGING_CALLS = ("open", "replace", "rename", "link", "unlink", "mkdir", "rmdir")


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(retry, "sleep", lambda seconds: None)


def check_and_repair(change, root, turn, names_now, **kw):
    """Return whether readers were refused, and whether the change is there after the repair."""
    openers = itertools.cycle([tfrfs.read, tfrfs.Reader][:: 1 if turn % 2 else -1])
    seen = [outcome(source(root, name), opener, **kw) for name, opener in zip(change.names, openers, strict=False)]
    refused = any(isinstance(got, tfrfs.UnfinishedError) for got in seen)
    assert all(got in (change.old, change.new) or isinstance(got, tfrfs.UnfinishedError) for got in seen)
    if litter(names_now()):
        assert tfrfs.verify(root, **kw)
    if refused or litter(names_now()):
        assert tfrfs.repair(source(root, change.names[turn % len(change.names)] if refused else ""), **kw) == []
        with contextlib.suppress(FileNotFoundError):  # What was staged for other folders shows from the top.
            assert tfrfs.repair(root, **kw) == []
    after = outcome(root, tfrfs.Reader, **kw)
    assert after in (change.old, change.new) and not litter(names_now())
    assert refused or after == seen[0]
    if after:
        assert tfrfs.verify(root, **kw) == []
        assert len({shard.indexed for shard in tfrfs.info(root, **kw)}) == 1
    return refused, after == change.new


def die_at(fatal, action):
    """Return whether the action ended first."""

    def act():
        calls = itertools.count()

        def mortal(real):
            def call(*args, **options):
                is_read = real.__name__ == "open" and not args[1] & os.O_CREAT
                return real(*args, **options) if is_read or next(calls) != fatal else os._exit(9)

            return call

        for name in CHANGING_CALLS:
            setattr(os, name, mortal(getattr(os, name)))
        action()

    status = os.waitstatus_to_exitcode(os.waitpid(in_child(act), 0)[1])
    assert status in (0, 9)
    return status == 0


@pytest.mark.parametrize("name", CHANGES)
def test_on_a_local_disk(local, name):
    change, results = CHANGES[name], set()
    for fatal in itertools.count():
        shutil.rmtree(local.root)
        os.mkdir(local.root)
        change.prepare(local.root)
        completed = die_at(fatal, lambda: change.act(local.root))
        results.add(result := check_and_repair(change, local.root, fatal, local.names))
        if completed:
            break
    assert result == (False, True) and (True, True) in results


@pytest.mark.parametrize("name", CHANGES)
def test_on_s3(name):
    change, root, states = CHANGES[name], "s3://bkt/d", []
    with s3_stub() as stub:
        change.prepare(root, **stub.kw)

        def note_state(request=None):
            with stub.lock:
                if dict(stub.objects) not in states[-1:]:
                    states.append(dict(stub.objects))

        stub.fault = note_state
        change.act(root, **stub.kw)
        note_state()
        stub.fault, results = None, []
        for turn, stub.objects in enumerate(states):
            results.append(check_and_repair(change, root, turn, lambda: list(stub.objects), **stub.kw))
    assert len(states) > 10 and results[-1] == (False, True) and (True, True) in results


@pytest.mark.parametrize("name", ["longer run", "parts overwritten"])
def test_a_repair_that_dies_can_be_run_again(local, name):
    change = CHANGES[name]
    for writer_dies in range(20, 1000, 17):
        for repair_dies in itertools.count(0, 3):
            shutil.rmtree(local.root)
            change.prepare(local.root)
            if die_at(writer_dies, lambda: change.act(local.root)):
                assert writer_dies > 60
                return
            repaired = die_at(repair_dies, lambda: tfrfs.repair(local.root))
            check_and_repair(change, local.root, 0, local.names)
            if repaired:
                break


def test_writing_the_set_again_clears_the_way(local):
    for fatal in itertools.count(0, 5):
        write_set(local / NUMBERED, OLD)
        completed = die_at(fatal, lambda: write_set(local / NUMBERED, NEW))
        write_set(local / NUMBERED, OLD[:4])
        assert list(tfrfs.read(local.root)) == OLD[:4]
        if completed:
            break


def crash_after_replacing_one_shard(folder, old=OLD, new=NEW[:6], **options):
    write_set(f"{folder}/{NUMBERED}", old, **options)
    first = folder / "t-00000"

    def act():
        inode, replace = first.stat().st_ino, os.replace
        os.replace = lambda *names: replace(*names) if first.stat().st_ino == inode else os._exit(0)
        write_set(f"{folder}/{NUMBERED}", new, **options)

    os.waitpid(in_child(act), 0)


def test_other_programs_are_stopped_by_a_file_that_fits_the_pattern(tmp_path):
    crash_after_replacing_one_shard(tmp_path)
    with pytest.raises(tfrfs.NotTFRecordError, match="has not finished"):
        list(tfrfs.read(tmp_path / "t-00003"))


def test_other_sets_in_the_folder_go_on(tmp_path):
    crash_after_replacing_one_shard(tmp_path)
    write_set(tmp_path / "val-{shard}", NEW)
    assert list(tfrfs.read(tmp_path / "val-*")) == NEW


def test_a_shard_that_changed_after_the_crash_is_not_lost(tmp_path):
    crash_after_replacing_one_shard(tmp_path)
    for edit in (lambda path: tfrfs.Writer(path, "a"), lambda path: tfrfs.remove(path, [0])):
        with pytest.raises(tfrfs.UnfinishedError):
            edit(tmp_path / "t-00002")
    with tfrfs.Writer(tmp_path / "t-00002") as writer:
        writer.write(b"precious")
    with pytest.raises(tfrfs.ConflictError, match=r"t-00002.*move it elsewhere"):
        tfrfs.repair(tmp_path)
    os.rename(tmp_path / "t-00002", tmp_path / ".kept")
    assert tfrfs.repair(tmp_path) == []
    assert (list(tfrfs.Reader(tmp_path)), list(tfrfs.read(tmp_path / ".kept"))) == (NEW[:6], [b"precious"])


def test_an_intent_cannot_make_repair_delete_outside_its_folder(tmp_path):
    crash_after_replacing_one_shard(tmp_path / "d")
    (intent,) = (tmp_path / "d/.tfrfs/sets").glob("*.intent")
    intent.write_text(intent.read_text().replace('"name": "t-00002"', '"name": "../victim"'))
    with pytest.raises(tfrfs.TFRecordError, match="outside its folder"):
        tfrfs.repair(tmp_path / "d")


def test_an_old_shard_with_the_new_ones_ends_does_not_pass_for_it(tmp_path):
    old, new = ([bytes(2000) + label + bytes(2000)] * 6 for label in (b"old", b"new"))
    crash_after_replacing_one_shard(tmp_path, old, new)
    os.utime(tmp_path / "t-00002", (1, 1))
    with pytest.raises(tfrfs.ConflictError, match="t-00002"):
        tfrfs.repair(tmp_path)


def test_links_to_the_shards_are_refused_too(tmp_path):
    crash_after_replacing_one_shard(tmp_path / "real")
    (tmp_path / "links").mkdir()
    for number in range(3):
        (tmp_path / f"links/{number}").symlink_to(f"../real/t-0000{number}")
    with pytest.raises(tfrfs.UnfinishedError):
        tfrfs.read(tmp_path / "links")
    assert tfrfs.repair(tmp_path / "links") == [] and list(tfrfs.read(tmp_path / "links")) == NEW[:6]


def test_the_set_can_be_written_again_after_its_shards_were_deleted(tmp_path):
    crash_after_replacing_one_shard(tmp_path)
    for path in tmp_path.glob("t-*"):
        path.unlink()
    write_set(tmp_path / NUMBERED, OLD)
    assert list(tfrfs.read(tmp_path)) == OLD


def test_indexes_that_lie_elsewhere_are_not_left_stale(tmp_path):
    crash_after_replacing_one_shard(tmp_path / "d", index=tmp_path / "indexes")
    tfrfs.repair(tmp_path / "d")
    assert list(tfrfs.Reader(tmp_path / "d", index=f"{tmp_path}/indexes/")) == NEW[:6]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_after_the_decision_lets_the_commit_end(tmp_path, monkeypatch, kind):
    write_set(tmp_path / NUMBERED, OLD)

    def move(*arguments):
        monkeypatch.undo()
        raise kind

    monkeypatch.setattr(LocalStore, "move", move)
    with pytest.raises(kind, match="do not repeat it"):
        tfrfs.remove(tmp_path, [0, 2])
    assert list(tfrfs.read(tmp_path)) == [OLD[1], *OLD[3:]]
