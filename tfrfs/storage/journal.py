"""The journal of a local append, by which readers leave out its uncommitted tail, and the next writer cuts that off."""

import contextlib
import functools
import hashlib
import logging
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from typing import IO, NamedTuple

from tfrfs.format.index import EDGE
from tfrfs.storage import permissions, side_folder

_LONGEST_NAME = 255
_log = logging.getLogger("tfrfs.journal")


class Journal(NamedTuple):
    """A file as it was before an append, and the tail that the append adds.

    It fits only while the old content is followed by its marker and by no more than its tail. The marker is no valid
    record, so a journal that fits covers nothing that was committed, or that another program wrote. Those of 0.1.0 have
    no marker, and fit whatever follows the old content.
    """

    size: int
    mtime_ns: int
    digest: str
    tail_size: int = 0
    marker: bytes = b""

    @classmethod
    def decode(cls, line: bytes) -> "Journal":
        size, mtime_ns, digest, *rest = line.decode().split()
        tail_size, marker = rest or ("0", "")
        if not line.endswith(b"\n") or int(size) <= 0:
            raise ValueError("the journal is torn")
        return cls(int(size), int(mtime_ns), digest, int(tail_size), bytes.fromhex(marker))

    def encode(self) -> bytes:
        return f"{self.size} {self.mtime_ns} {self.digest} {self.tail_size} {self.marker.hex()}\n".encode()

    def fits(self, file: IO[bytes]) -> bool:
        tail_size = file.seek(0, os.SEEK_END) - self.size
        if tail_size < 0 or self.digest != _digest(file, self.size):
            return False
        found = file.read(len(self.marker))
        if tail_size <= len(self.marker):  # After a power failure, a write that was not synced may read as zeros.
            return all(byte in (0, expected) for byte, expected in zip(found, self.marker, strict=False))
        return not self.marker or (found == self.marker and tail_size == self.tail_size)


def path_of(path: str) -> str:
    name = f"{path.rpartition('/')[2]}.journal"
    if len(encoded := os.fsencode(name)) > _LONGEST_NAME:
        name = f"{hashlib.blake2b(encoded, digest_size=16).hexdigest()}.journal"
    return side_folder.path_for(path, name)


def exists(path: str) -> bool:
    return os.access(path_of(path), os.F_OK)


def begin(path: str, file: IO[bytes], tail_size: int, marker: bytes) -> Journal:
    """Durably note the file's present state. The caller holds the lock."""
    status = os.fstat(file.fileno())
    journal = Journal(status.st_size, status.st_mtime_ns, _digest(file, status.st_size), tail_size, marker)
    side_folder.sync_folder_of(path)  # The side folder may be new.
    with _new_side_file(path_of(path), path) as written:
        written.write(journal.encode())
    return journal


def end(path: str) -> None:
    """Remove the journal. That needs no sync, as it no longer fits once the marker is gone."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        os.unlink(path_of(path))


def read(path: str) -> Journal | None:
    """The journal, if there is one that fits the file."""
    with contextlib.suppress(ValueError, FileNotFoundError):
        own, shard = os.lstat(path_of(path)), os.stat(path)
        # A user who may not write the shard must not be able to have it cut.
        if stat.S_ISREG(own.st_mode) and (side_folder.is_trusted(own, shard) or shard.st_mode & 0o022):
            with open(path_of(path), "rb", opener=_open_untrusted) as stored, open(path, "rb", buffering=0) as file:
                journal = Journal.decode(stored.read(256))
                return journal if journal.fits(file) else None
    return None


def visible(path: str) -> Journal | None:
    """The journal for a reader. If it may not be read, an uncommitted tail shows as damage."""
    with contextlib.suppress(PermissionError):
        if exists(path) and (journal := read(path)):
            if not journal.marker:
                _warn_once(path, journal)
            return journal
    return None


def roll_back(path: str) -> None:
    """Cut off what a crashed append has left, if anything. The caller holds the lock."""
    if not exists(path):
        return
    if journal := read(path):
        with open(path, "r+b", buffering=0) as file:
            if not journal.marker and file.seek(0, os.SEEK_END) > journal.size:
                _keep_tail(path, file, journal.size)
            restore(path, file, journal)
    end(path)
    side_folder.sync_folder_of(path_of(path))  # One of 0.1.0 would fit the next append's tail, if it came back.


def restore(path: str, file: IO[bytes], journal: Journal) -> None:
    file.truncate(journal.size)
    with permissions.where_supported():  # The time is part of the version that readers and writers hold.
        os.utime(path, ns=(time.time_ns(), journal.mtime_ns))
    os.fsync(file.fileno())


@functools.cache
def _warn_once(path: str, journal: Journal) -> None:
    _log.warning(
        "%s: leaving out what follows byte %d, as an append by tfrfs 0.1.0 is unfinished. If that has died, run "
        "`tfrfs repair`; if the file has been replaced since, delete %s",
        *(path, journal.size, path_of(path)),
    )


def _keep_tail(path: str, file: IO[bytes], start: int) -> None:
    """Without a marker, the tail may be records that another program wrote after the crash."""
    kept = side_folder.path_for(path, f"{os.path.basename(path)[:60]}.{secrets.token_hex(4)}.tail")
    file.seek(start)
    with _new_side_file(kept, path) as written:
        shutil.copyfileobj(file, written)
    _log.warning("%s: rolled back an unfinished append by tfrfs 0.1.0, and kept what was cut off as %s", path, kept)


@contextlib.contextmanager
def _new_side_file(path: str, shard: str) -> Iterator[IO[bytes]]:
    """Write a durable file that is as private as `shard`."""
    descriptor = side_folder.create(path, 0o600)
    try:
        with open(descriptor, "wb") as file:
            status = os.stat(shard)
            permissions.copy_access(descriptor, shard, status, status.st_mode & 0o666)
            yield file
            file.flush()
            os.fsync(descriptor)
        side_folder.sync_folder_of(path)
    except BaseException:
        side_folder.discard(path)
        raise


def _open_untrusted(path: str, flags: int) -> int:
    return os.open(path, flags | side_folder.UNTRUSTED)


def _digest(file: IO[bytes], size: int) -> str:
    """Of the first `size` bytes, at whose end it leaves the file."""
    file.seek(0)
    head = file.read(min(size, EDGE))
    file.seek(max(0, size - EDGE))
    return hashlib.blake2b(b"%d %b%b" % (size, head, file.read(min(size, EDGE))), digest_size=16).hexdigest()
