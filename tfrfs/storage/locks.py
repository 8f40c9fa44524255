"""The lock that writers of one local file share. The system frees the lock of a process that dies."""

import contextlib
import errno
import hashlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from tfrfs.errors import ConflictError
from tfrfs.storage import permissions, side_folder

if sys.platform != "win32":
    import fcntl

HAS_LOCKS = sys.platform != "win32"

_LONGEST_WAIT = 60  # Seconds. A writer holds the lock only while it publishes.
_held: set[tuple[int, int, str]] = set()  # The process, the thread and the lock file.


@contextlib.contextmanager
def locked(path: str, url: str) -> Iterator[bool]:
    """Hold the file's lock, where there are locks. Give False if this thread was holding it already."""
    name = hashlib.blake2b(os.fsencode(os.path.basename(path)), digest_size=8).hexdigest()
    lock, process = side_folder.path_for(path, f"{name}.lock"), os.getpid()
    holder = process, threading.get_ident(), lock
    if holder in _held or not HAS_LOCKS:
        yield holder not in _held
        return
    descriptor = _acquire(lock, url)
    try:
        _held.add(holder)
        yield True
    finally:
        _held.discard(holder)
        with contextlib.suppress(OSError):  # A lock file that stays does no harm.
            if os.getpid() == process:
                side_folder.discard(lock)
        os.close(descriptor)


def are_supported(descriptor: int) -> bool:
    """Whether the filesystem of an open file has locks. Some cluster filesystems are mounted without."""
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _acquire(lock: str, url: str) -> int:
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        with contextlib.ExitStack() as closing:
            if (descriptor := _open(lock)) is not None:
                closing.callback(os.close, descriptor)
                if _try_lock(descriptor, lock):
                    closing.pop_all()
                    return descriptor
        time.sleep(0.002)
    raise ConflictError(url, f"a concurrent writer has held the lock {lock} for {_LONGEST_WAIT} seconds")


def _open(lock: str) -> int | None:
    """None if the lock file has just gone, or its maker has not yet opened it to us."""
    try:
        descriptor = side_folder.create(lock, 0o666)
    except FileExistsError:
        # With O_CREAT, Linux would refuse another user's file in a sticky folder. Only NFS needs write access.
        for access in (os.O_RDWR, os.O_RDONLY):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return os.open(lock, access | side_folder.UNTRUSTED)
        return None
    try:
        with permissions.where_supported():
            os.fchmod(descriptor, 0o666)  # It is empty, and whoever may write the shard needs it, whatever our umask.
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _try_lock(descriptor: int, lock: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), os.lstat(lock))  # Its last holder may have removed it.
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL):
            return True  # There are no locks here, and only the precondition stops a concurrent writer.
        if error.errno == errno.ESTALE:  # On NFS, its last holder has removed it.
            return False
        raise
