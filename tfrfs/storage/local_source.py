"""Reading a local file by position, with a bounded number of files open in the process."""

import contextlib
import functools
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrfs.format.index import EDGE
from tfrfs.parallel import lazy_property
from tfrfs.storage.base import FileInfo, Location, Source
from tfrfs.storage.gather import gather_ranges
from tfrfs.storage.side_folder import BINARY

# Checking whether the file changed costs as much as a small read, so reads that follow each other within this many
# seconds share one check. Replacing a file takes longer.
_CHECK_INTERVAL = 20e-6

if sys.platform == "win32":
    _SEEKING = threading.Lock()

    def _pread(descriptor: int, size: int, position: int, /) -> bytes:
        with _SEEKING:
            os.lseek(descriptor, position, os.SEEK_SET)
            return os.read(descriptor, size)

    def _most_open() -> int:
        return 256
else:
    import resource
    from os import pread as _pread

    def _most_open() -> int:
        """A quarter of what the process may open, as a mapped file takes two descriptors."""
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return max(1, min(256, allowed // 8)) if allowed > 0 else 256


@dataclass(frozen=True, eq=False)
class Version:
    """A version of a local file. Its inode counts only in the process that saw it, as FUSE mounts number their own."""

    size: int
    mtime_ns: int
    inode: int = field(repr=False)
    was_pickled: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Version) or (self.size, self.mtime_ns) != (other.size, other.mtime_ns):
            return False
        return self.inode == other.inode or self.was_pickled or other.was_pickled

    def __hash__(self) -> int:
        return hash((self.size, self.mtime_ns))

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.size, self.mtime_ns, self.inode, True)


class _Handle:
    """Closes when the last thread that uses it lets go, so that no read can meet a reused descriptor."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | BINARY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # At exit, the module's names may be gone.
        if self.descriptor >= 0:
            close(self.descriptor)

    @lazy_property
    def map(self) -> mmap.mmap | None:
        try:
            return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # An empty file, no room in the address space, or a filesystem that cannot map.
            return None


class LocalSource(Source):
    """Opens only the version it is given. After that the file may grow, as an append leaves the old bytes as they are.

    Its descriptor may be closed at any time, and is opened again on demand.
    """

    _opened: deque["weakref.ref[LocalSource]"] = deque()  # noqa: RUF012  (The bound is for the whole process.)

    def __init__(self, location: Location, info: FileInfo) -> None:
        super().__init__(location, info)
        self._handle: _Handle | None = None
        self._accepted: tuple[int, int, int] | None = None  # The inode, size and time when it last passed the check.
        self._next_check = 0.0
        self._edges: tuple[bytes, bytes] | None = None
        self._open()

    @classmethod
    def close_all(cls, path: str) -> None:
        """Close this process's descriptors of a file."""
        for reference in list(cls._opened):
            if (source := reference()) and os.path.realpath(source.location.path) == os.path.realpath(path):
                source.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handle": None, "_accepted": None, "_next_check": 0.0}

    def read(self, start: int, stop: int) -> bytes:
        handle = self._handle or self._open()
        data = _pread(handle.descriptor, stop - start, start)
        if perf_counter() > self._next_check:
            self._check(handle)
        if len(data) == stop - start:
            return data
        if not data:
            raise self.changed()
        return data + self.read(start + len(data), stop)  # One call moves just under 2 GiB at most.

    def gather(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> bytearray:
        """The bytes of ascending, disjoint ranges, back to back."""
        handle = self._handle or self._open()
        data = gather_ranges(lambda: handle.map, functools.partial(self._read_into, handle), starts, stops)
        self._check(handle)
        return data

    def prefetch(self) -> None:
        pass

    def filler(self) -> Callable[[memoryview], int] | None:
        position = 0

        def fill(space: memoryview) -> int:
            nonlocal position
            space = space[: self.size - position]
            if space:
                handle = self._handle or self._open()
                self._read_into(handle, space, position)
                self._check(handle)
            position += len(space)
            return len(space)

        return fill if hasattr(os, "preadv") else None

    def send_to(self, descriptor: int, start: int, stop: int) -> int:
        """Copy a range inside the kernel, as far as it will. Return where that stopped."""
        handle = self._handle or self._open()
        start = copy_in_kernel(handle.descriptor, descriptor, start, stop)
        self._check(handle)
        return start

    def close(self) -> None:
        self._handle = None

    def _open(self) -> _Handle:
        try:
            handle = _Handle(self.location.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self.changed() from None
        edges = self._read_edges(handle)
        self._check(handle)
        if self._edges is None:
            self._edges = self.head, self.tail = edges
        if edges != self._edges:
            raise self.changed()
        self._handle = handle
        self._opened.append(weakref.ref(self))
        with contextlib.suppress(IndexError):  # Another thread was trimming too.
            while len(self._opened) > _most_open():
                if (oldest := self._opened.popleft()()) and oldest is not self:
                    oldest.close()
        return handle

    def _read_edges(self, handle: _Handle) -> tuple[bytes, bytes]:
        size = min(self.size, EDGE)
        return _pread(handle.descriptor, size, 0), _pread(handle.descriptor, size, self.size - size)

    def _read_into(self, handle: _Handle, space: memoryview, start: int) -> None:
        while space:
            if not (filled := _pread_into(handle.descriptor, space, start)):
                raise self.changed()
            space, start = space[filled:], start + filled

    def _check(self, handle: _Handle) -> None:
        """Raise if the bytes that this source covers may have changed."""
        status = os.fstat(handle.descriptor)
        if not status.st_nlink and self._is_replaced(status):
            raise self.changed()
        if (state := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._accepted:
            if not self._is_valid(handle, status):
                raise self.changed()
            self._accepted = state
        self._next_check = perf_counter() + _CHECK_INTERVAL

    def _is_replaced(self, status: os.stat_result) -> bool:
        """A file with no name can still be read, unless another has taken the name. /dev/fd/N still leads to it."""
        try:
            return not os.path.samestat(status, os.stat(self.location.path))
        except OSError:
            return False

    def _is_valid(self, handle: _Handle, status: os.stat_result) -> bool:
        version = self.info.version
        assert isinstance(version, Version)
        if version == Version.of(status):
            return True
        if status.st_size < self.size or not (status.st_ino == version.inode or version.was_pickled):
            return False
        if (found := self.location.find()) and found.version == version:  # It leaves out an uncommitted tail.
            return True
        # Only edges that were read from this very version can tell an append from a longer file written in place.
        has_grown = status.st_ino == version.inode and os.fstat(handle.descriptor).st_size > self.size
        return has_grown and self._read_edges(handle) == self._edges


def copy_in_kernel(source: int, destination: int, start: int, stop: int) -> int:
    """Copy a range to where `destination` stands, as far as the kernel will. Return where that stopped."""
    with contextlib.suppress(OSError, AttributeError):  # Whatever is really wrong shows in the ordinary copy.
        while start < stop and (sent := os.copy_file_range(source, destination, stop - start, start)):
            start += sent
    return start


def _pread_into(descriptor: int, space: memoryview, position: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [space], position)
    data = _pread(descriptor, len(space), position)
    space[: len(data)] = data
    return len(data)
