"""The local side folder: as open as its parent, made on demand, and removed once empty.

Other users may be able to write in it, so no symbolic link in it is written through.
"""

import contextlib
import errno
import os
import stat
import sys
import time

from tfrfs.storage import permissions
from tfrfs.storage.base import DATASET_FOLDER, SIDE_FOLDER

BINARY = getattr(os, "O_BINARY", 0)
# For a name that another user may have made a symbolic link, or a pipe on which `open` would wait.
UNTRUSTED = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | BINARY

_MOST_TRIES = 50


def holds(path: str) -> bool:
    """Whether `path` is in a side folder, at any depth."""
    return f"/{SIDE_FOLDER}/" in path


def path_for(path: str, name: str) -> str:
    """Where the side file `name` of the file at `path` is."""
    folder = path.rpartition("/")[0]
    return f"{folder}/{name}" if holds(path) else f"{folder}/{SIDE_FOLDER}/{name}"


def create(path: str, mode: int) -> int:
    """Make a new side file, and open it to read and write. Another writer may remove its empty folder at any moment."""
    tries = 0
    while True:
        try:
            make_folder(os.path.dirname(path))
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | BINARY, mode)
        except (FileNotFoundError, PermissionError) as error:
            # The folder has just gone, or another user is between making it and opening it to us.
            if (tries := tries + 1) == _MOST_TRIES or not permissions.is_writable(_data_folder(path)):
                error.filename = os.path.dirname(path) if error.filename == path else error.filename
                raise
            time.sleep(0.0005 * tries)
        except OSError:
            remove_empty(os.path.dirname(path))
            raise


def make_folder(folder: str) -> None:
    """Make any folder, with its parents, unless it is there."""
    parent, is_side = os.path.dirname(folder), holds(f"{folder}/") or f"/{DATASET_FOLDER}/" in f"{folder}/"
    if holds(folder):
        make_folder(parent)
    try:
        status = os.lstat(folder)
    except FileNotFoundError:
        if parent != folder and not holds(folder):
            make_folder(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700 if is_side and sys.platform != "win32" else 0o777)
            if is_side:
                _open_like_parent(folder)
            if os.path.basename(folder) != SIDE_FOLDER:
                sync_folder_of(folder)
        return
    if is_side and stat.S_ISLNK(status.st_mode) and not is_trusted(status, os.stat(parent)):
        raise PermissionError(errno.EACCES, "the side folder is another user's symbolic link", folder)


def is_trusted(side: os.stat_result, subject: os.stat_result) -> bool:
    """Whether a side file belongs to root, to us, or to the owner of what it is for."""
    return sys.platform == "win32" or side.st_uid in (0, os.geteuid(), subject.st_uid)


def discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    remove_empty(os.path.dirname(path))


def remove_empty(folder: str) -> None:
    """Remove a side folder, or a folder in one and then those above it, as far as they are empty."""
    with contextlib.suppress(OSError):
        while holds(f"{folder}/"):
            os.rmdir(folder)
            folder = os.path.dirname(folder)


def sync_folder_of(path: str) -> None:
    try:
        descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC):  # Others mean that this system cannot sync a folder.
            raise


def _data_folder(path: str) -> str:
    return path.partition(f"/{SIDE_FOLDER}/")[0] or "/"


def _open_like_parent(folder: str) -> None:
    if sys.platform == "win32":
        return
    parent = os.path.dirname(folder)
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | UNTRUSTED)
        try:
            status = os.stat(parent)
            permissions.copy_access(descriptor, parent, status, stat.S_IMODE(status.st_mode) | 0o700)
        finally:
            os.close(descriptor)
    except FileNotFoundError:  # Another writer found it empty, and removed it.
        pass
    except BaseException:
        remove_empty(folder)  # It would lock other users out.
        raise
