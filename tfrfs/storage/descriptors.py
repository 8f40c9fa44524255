"""Names such as /dev/stdout and /dev/fd/3. They stand for a descriptor of this process, not for the file behind it."""

import contextlib
import os
import re
import stat
import sys
from typing import IO

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"/dev/(stdin|stdout|stderr)|(?:/dev|/proc/(self|thread-self|[0-9]+))/fd/([0-9]+)")
_MOST_LINKS = 40


def named_by(path: str) -> int | None:
    """The descriptor that `path` names, itself or through symbolic links."""
    for _ in range(_MOST_LINKS):
        if (match := _NAME.fullmatch(os.path.normpath(path))) and sys.platform != "win32":
            if match[1]:
                return ("stdin", "stdout", "stderr").index(match[1])
            return int(match[3]) if match[2] in (None, "self", "thread-self", str(os.getpid())) else None
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


def is_stdout(path: str) -> bool:
    """Whether `path` names standard output, or another descriptor that leads to the same place."""
    with contextlib.suppress(OSError):
        return (descriptor := named_by(path)) is not None and os.path.sameopenfile(descriptor, 1)
    return False


def is_write_only(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY


def open_to_write(descriptor: int, url: str, append: bool = False) -> IO[bytes]:
    """A file object that writes on from where the descriptor stands. Closing it leaves the descriptor open."""
    try:
        flags, status = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            if append or flags & os.O_APPEND:
                os.lseek(descriptor, 0, os.SEEK_END)
            elif (position := os.lseek(descriptor, 0, os.SEEK_CUR)) < status.st_size:
                os.ftruncate(descriptor, position)  # Old records must not follow the new.
        return open(os.dup(descriptor), "wb")
    except OSError as error:
        error.filename = url
        raise
