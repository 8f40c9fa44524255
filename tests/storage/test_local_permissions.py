"""Side files are as private as their shard, the side folder is as open as its parent, and edits keep both."""

import contextlib
import os
import shutil
import stat
import struct
import tempfile
from pathlib import Path

import pytest

import tfrfs
from tests.reference import parsed, write
from tests.storage.test_crashes import in_child
from tests.storage.test_local import STORE, at, needs_attributes, staged, tree
from tfrfs.storage import journal
from tfrfs.storage.base import Traits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as several users")

ANN, BO, CY, TEAM = 60001, 60002, 60003, 60010
ACL = "system.posix_acl_access"
EDITS = {
    "overwrite": lambda path: write(path, [b"new"]),
    "append": lambda path: write(path, [b"new"], "a"),
    "remove": lambda path: tfrfs.remove(path, [0]),
}


@pytest.fixture
def folder():
    """One that other users can reach, as pytest's own is not."""
    path = Path(tempfile.mkdtemp())
    path.chmod(0o777)
    write(path / "warm/up.gz", [b"Other users may be unable to import."])
    tfrfs.remove(path / "warm/up.gz", [0])
    shutil.rmtree(path / "warm")
    yield path
    shutil.rmtree(path)


def run_as(user, action, groups=(), umask=0o022):
    """As an ordinary user, which is ourselves unless we are root."""

    def act():
        os.umask(umask)
        if os.geteuid() == 0:
            os.setgroups(groups)
            os.setgid(user)
            os.setuid(user)
        action()

    assert os.waitpid(in_child(act), 0)[1] == 0


def access(path):
    status = os.stat(path)
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def grant(path, user, rights, name=ACL):
    """An ACL for the owner and one more user."""
    entries = [(1, rights, -1), (2, rights, user), (4, 0, -1), (16, rights, -1), (32, 0, -1)]
    try:
        os.setxattr(path, name, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries))
    except OSError:
        pytest.skip("the temporary folder has no ACLs")


def test_no_side_file_is_for_a_moment_more_open_than_its_shard(tmp_path, monkeypatch):
    path, seen, real = write(tmp_path / "a", [b"1", b"2"], index=False), {}, os.open
    path.chmod(0o600)

    def spy(name, flags, *args):
        descriptor = real(name, flags, *args)
        if flags & os.O_CREAT and not name.endswith(".lock"):
            seen[name] = access(name)[2]
        return descriptor

    monkeypatch.setattr(os, "open", spy)
    for _ in range(2):
        write(path, [b"1", b"2"], index=False)
        with contextlib.closing(at(path).open()) as source:
            stage = STORE.append(source)
        stage.write(b"more" * 9)
        stage.finish()
        stage.publish()
    at(tmp_path / ".tfrfs/a.idx").put([b"index"], traits=Traits(like=at(path)))
    assert set(seen.values()) == {0o600} and {name.rpartition(".")[2] for name in seen} == {"tmp", "journal"}
    assert access(tmp_path / ".tfrfs/a.idx") == access(path)


@as_root
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["a", "a.zz"])
def test_an_edit_keeps_owner_group_mode_and_attributes(tmp_path, edit, name):
    needs_attributes(tmp_path)
    path = write(tmp_path / name, [b"1", b"2"])
    os.chown(path, ANN, TEAM)
    os.setxattr(path, "user.origin", b"lab")
    grant(path, BO, 6)
    before = access(path), os.getxattr(path, ACL), b"lab"
    (tmp_path / f"link-{name}").symlink_to(name)
    EDITS[edit](tmp_path / f"link-{name}")
    assert (access(path), os.getxattr(path, ACL), os.getxattr(path, "user.origin")) == before


def test_an_edit_does_not_take_up_the_folders_default_acl(tmp_path):
    path = write(tmp_path / "a", [b"1"], index=False)
    path.chmod(0o640)
    grant(tmp_path, BO, 7, "system.posix_acl_default")
    assert ACL not in os.listxattr(write(path, [b"2"])) and access(path)[2] == 0o640


@as_root
@pytest.mark.parametrize(("groups", "expected"), [([TEAM], (BO, TEAM, 0o662)), ([], (BO, BO, 0o622))])
def test_a_group_that_cannot_be_kept_gains_nothing(folder, groups, expected):
    path = write(folder / "a", [b"1"])
    os.chown(path, ANN, TEAM)
    path.chmod(0o662)
    run_as(BO, lambda: write(path, [b"2"]), groups)
    assert access(path) == expected


@as_root
def test_users_who_share_through_an_acl_keep_their_access(folder):
    (folder / "a").touch()
    for path, rights in ((folder, 7), (folder / "a", 6)):
        os.chown(path, ANN, ANN)
        grant(path, BO, rights)
    for user in (BO, ANN, BO):
        run_as(user, lambda: write(folder / "a", [b"1"]))
    os.removexattr(folder, ACL)
    folder.chmod(0o775)

    def pry():
        assert not os.access(folder / "a", os.R_OK) and os.access(folder / "a", os.F_OK)

    run_as(CY, pry, [BO, ANN])


@pytest.mark.parametrize("edit", EDITS)
def test_a_write_protected_shard_is_refused_before_anything_changes(folder, edit):
    def act():
        path = write(folder / "a", [b"1", b"2"])
        path.chmod(0o444)
        with pytest.raises(PermissionError, match=str(path)):
            EDITS[edit](path)
        with pytest.raises(PermissionError, match=str(path)):
            staged(at(path), like=at(path))
        assert tree(folder) == [".tfrfs", ".tfrfs/a.idx", "a"]
        with pytest.raises(PermissionError, match=str(path)):
            STORE.move(staged(at(path)), at(path), "anything")

    run_as(ANN, act)
    assert parsed((folder / "a").read_bytes()) == [b"1", b"2"]


@pytest.mark.parametrize("name", [".tfrfs/a.idx", "elsewhere/a.index"])
def test_a_write_protected_shard_can_be_indexed_again_and_again(folder, name):
    def act():
        index = (write(folder / "a", [b"1"]).parent / ".tfrfs/a.idx").read_bytes()
        (folder / "a").chmod(0o400)
        for _ in range(2):
            at(folder / name).put([index], traits=Traits(like=at(folder / "a")))
            assert access(folder / name)[2] == 0o400

    run_as(ANN, act)


@as_root
@pytest.mark.parametrize("mode", [0o1777, 0o2770, 0o700])
def test_side_folders_are_as_open_as_their_parent(tmp_path, mode):
    os.chown(tmp_path, ANN, TEAM)
    tmp_path.chmod(mode)
    at(tmp_path / ".tfrfs/sets/s").put([b""])
    assert access(tmp_path / ".tfrfs") == access(tmp_path / ".tfrfs/sets") == (ANN, TEAM, mode)


@as_root
@pytest.mark.parametrize("mode", [0o1777, 0o770])
def test_a_dead_writer_locks_nobody_out(folder, mode):
    def die_locking():
        write(folder / "own", [b"1"])
        with STORE.lock(at(folder / "a")):
            os._exit(0)

    os.chown(folder, 0, TEAM)
    folder.chmod(mode)
    run_as(ANN, die_locking, [TEAM], umask=0o077)
    run_as(BO, lambda: write(write(folder / "a", [b"1"]), [b"2"], "a"), [TEAM])
    assert list(tfrfs.Reader(folder / "a")) == [b"1", b"2"]


@as_root
@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_another_users_journal_neither_cuts_a_shard_nor_blocks_it(folder, mode):
    def plant():
        with open(folder / "a", "rb") as file:
            digest = journal._digest(file, 17)
        (folder / ".tfrfs/a.journal").write_text(f"17 0 {digest}\n")
        (folder / ".tfrfs/a.journal").chmod(mode)

    folder.chmod(0o1777)
    write(folder / "first", [])
    run_as(ANN, lambda: write(folder / "a", [b"1", b"2"]))
    run_as(BO, plant)
    run_as(ANN, lambda: write(folder / "a", [b"3"], "a"))
    assert list(tfrfs.read(folder / "a")) == [b"1", b"2", b"3"]


@pytest.mark.parametrize("name", ["a.idx", "a.journal", "lock"])
def test_a_link_in_the_side_folder_is_not_written_through(tmp_path, name):
    path, victim = write(tmp_path / "a", [b"1"], index=False), tmp_path / "victim"
    victim.write_bytes(b"precious")
    victim.chmod(0o600)
    with STORE.lock(at(path)):
        (lock,) = tmp_path.glob(".tfrfs/*.lock")
    lock.parent.mkdir()
    (lock if name == "lock" else lock.parent / name).symlink_to(victim)
    with pytest.raises(OSError, match=lock.name) if name == "lock" else contextlib.nullcontext():
        at(tmp_path / ".tfrfs/a.idx").put([b"index"] * (name == "a.idx"))
        write(path, [b"2"], "a")
    assert (victim.read_bytes(), access(victim)[2]) == (b"precious", 0o600)


@as_root
def test_a_side_folder_may_be_a_link_unless_it_is_another_users(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / ".tfrfs").symlink_to("elsewhere")
    write(tmp_path / "a", [b"1"])
    os.lchown(tmp_path / ".tfrfs", BO, BO)
    with pytest.raises(PermissionError, match="another user's symbolic link"):
        write(tmp_path / "b", [b"1"])
    assert tree(tmp_path / "elsewhere") == ["a.idx"]


def test_a_closed_side_folder_is_named_in_the_error(folder):
    def act():
        (folder / ".tfrfs").mkdir(0o555)
        with pytest.raises(PermissionError) as raised:
            write(folder / "a", [b"1"])
        assert raised.value.filename == str(folder / ".tfrfs")

    run_as(ANN, act)


@as_root
def test_users_race_to_make_and_remove_the_side_folder(folder):
    def churn(user):
        run_as(user, lambda: [write(folder / str(user), [b"%d" % n], "a", index=False) for n in range(40)], umask=0o077)

    folder.chmod(0o1777)
    children = [in_child(lambda user=user: churn(user)) for user in (ANN, BO, CY)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
    assert [len(parsed((folder / str(user)).read_bytes())) for user in (ANN, BO, CY)] == [40, 40, 40]
