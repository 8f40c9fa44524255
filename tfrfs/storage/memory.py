"""fsspec's memory filesystem, which publishes a file on opening it and hands every reader the same object."""

import contextlib
import errno
import io
import threading
from collections.abc import Hashable

from tfrfs.storage.base import Buffer, Expect, FileInfo, Location, Stage, Traits
from tfrfs.storage.generic import FsspecStore

_PUBLISHING = threading.RLock()


class MemoryStore(FsspecStore):
    has_locks = True

    def stat(self, location: Location) -> FileInfo:
        file = self.fs.store.get(location.path)
        if file is None:
            if location.path in self.fs.pseudo_dirs:
                raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
            raise FileNotFoundError(errno.ENOENT, "no such file", location.url)
        return FileInfo(file.size, (id(file), file.created, file.size))

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        return _Stage(self, location, expect)

    def lock(self, location: Location) -> contextlib.AbstractContextManager[object]:
        return _PUBLISHING

    def identity(self, path: str) -> Hashable:
        return MemoryStore, id(self.fs.store), path


class _Stage(Stage):
    def __init__(self, store: MemoryStore, location: Location, expect: Expect) -> None:
        super().__init__(location, expect)
        self._store = store
        self._buffer = io.BytesIO()

    def write(self, data: Buffer) -> None:
        self._buffer.write(data)

    def publish(self) -> None:
        with _PUBLISHING:
            self.location.require(self.expect)
            data = self._buffer.getvalue()
            self._buffer.close()  # The file then owns the bytes alone, and need not copy them.
            self._store.fs.pipe_file(self.location.path, data)
            self.version = self._store.stat(self.location).version

    def abort(self) -> None:
        self._buffer.close()
