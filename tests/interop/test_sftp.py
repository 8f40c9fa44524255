"""What SFTP adds to the contract, on OpenSSH's server."""

import os

import pytest

import tfrfs
from tests import servers
from tests.conftest import Place
from tests.reference import make_records, write
from tests.storage.races import *  # noqa: F403
from tests.storage.races import locate
from tfrfs.storage.base import Traits

RECORDS = make_records(300)


@pytest.fixture
def place(sftp):
    return sftp


def test_new_files_are_as_private_as_the_old(sftp, tmp_path):
    url, path = write(sftp / "a", RECORDS, **sftp.kw), tmp_path / "a"
    path.chmod(0o640)
    owner = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    with tfrfs.Writer(url, "a", **sftp.kw) as writer:
        writer.write_many([bytes(1 << 20)] * 9)
        assert [staged.stat().st_mode & 0o777 for staged in tmp_path.rglob("*.tmp")] == [0o640]
    shard = locate(sftp, "a")
    shard.beside("index").put([b"index"], traits=Traits(like=shard))
    for found in (path.stat(), path.with_name("index").stat()):
        assert (found.st_mode & 0o777, found.st_uid, found.st_gid) == (0o640, *owner)


def test_a_lost_connection_is_made_again(sftp):
    reader = tfrfs.Reader(write(sftp / "a", RECORDS, **sftp.kw), **sftp.kw)
    sftp.fs.client.close()
    assert reader[200] == RECORDS[200]
    sftp.fs.client.close()
    write(sftp / "a", [b"more"], "a", **sftp.kw)
    assert list(tfrfs.read(sftp / "a", **sftp.kw)) == [*RECORDS, b"more"]


@pytest.fixture
def plain_server(sftp_server, tmp_path):
    """A server with no rename that replaces, and no way to set a mode or a time."""
    with servers.openssh("-P", "posix-rename,setstat,fsetstat") as (address, options):
        yield Place(f"{address}{tmp_path}", options)


def test_a_server_whose_rename_never_replaces(plain_server, tmp_path):
    url = write(write(plain_server / "a", [b"old"], **plain_server.kw), RECORDS, **plain_server.kw)
    write(url, [b"more"], "a", **plain_server.kw)
    assert list(tfrfs.Reader(tmp_path / "a")) == [*RECORDS, b"more"]
    assert plain_server.names() == [".tfrfs/a.idx", "a"]


def test_a_server_that_cannot_keep_a_file_private_gets_no_data(plain_server, tmp_path):
    write(tmp_path / "a", RECORDS).chmod(0o600)
    with pytest.raises(PermissionError, match="as private as"):
        write(plain_server / "a", [b"secret"], "a", **plain_server.kw)
    assert plain_server.names() == [".tfrfs/a.idx", "a"]
