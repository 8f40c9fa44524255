"""fsspec's memory filesystem, which publishes a file on opening it and hands every reader the same object."""

import contextlib
import errno
import io
import os
import threading
from collections.abc import Hashable
from typing import Any

from tfrfs.format.frames import Buffer
from tfrfs.storage.base import Expect, FileInfo, Location, Source, Stage, Traits
from tfrfs.storage.generic import FsspecStore

_publishing = threading.RLock()


def _renew_lock() -> None:
    global _publishing
    _publishing = threading.RLock()  # The thread that held it is not in the child.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class MemoryStore(FsspecStore):
    """Every change is one assignment under one lock. A file's write id and label are attributes of its object."""

    has_locks = creates_exclusively = True

    @property
    def fs(self) -> Any:
        return self._handle.latest  # It survives a fork, and a new one might not have the files.

    def exclusively(self) -> contextlib.AbstractContextManager[object]:
        return _publishing

    def stat(self, location: Location) -> FileInfo:
        with _publishing:
            file = self._file(location)
            version = getattr(file, "tfrfs_write", None), file.created.isoformat(), file.size
            return FileInfo(file.size, version, label=getattr(file, "tfrfs_label", None))

    def read(self, source: Source, start: int, stop: int) -> bytes:
        with _publishing:
            if self.stat(source.location).version != source.info.version:
                raise source.changed()
            return bytes(self._file(source.location).getbuffer()[start:stop])

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        return _Stage(self, location, expect, traits.label)

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with _publishing:
            if (found := location.find()) and found.version == (only or found).version:
                del self.fs.store[location.path]

    def move(self, location: Location, target: Location, expect: Expect) -> Hashable:
        with _publishing:
            file = self._file(location)
            target.require(expect)
            file.path = target.path
            self.fs.store[target.path] = self.fs.store.pop(location.path)
            return self.stat(target).version

    def lock(self, location: Location) -> contextlib.AbstractContextManager[object]:
        return _publishing

    def identity(self, path: str) -> Hashable:
        return MemoryStore, id(self.fs.store), path

    def _file(self, location: Location) -> Any:
        if (file := self.fs.store.get(location.path)) is not None:
            return file
        if location.path in self.fs.pseudo_dirs:
            raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        raise FileNotFoundError(errno.ENOENT, "no such file", location.url)


class _Stage(Stage):
    def __init__(self, store: MemoryStore, location: Location, expect: Expect, label: str | None) -> None:
        super().__init__(location, expect)
        self._store, self._label = store, label
        self._buffer = io.BytesIO()

    def write(self, data: Buffer) -> None:
        self._buffer.write(data)

    def publish(self) -> None:
        fs, path = self._store.fs, self.location.path
        with _publishing:
            self.location.require(self.expect)
            data = self._buffer.getvalue()
            self._buffer.close()  # The file then owns the bytes alone, and need not copy them.
            fs.pipe_file(path, data)
            del data
            vars(fs.store[path]).update(tfrfs_write=str(self.write_id), tfrfs_label=self._label)
            self.version = self._store.stat(self.location).version

    def abort(self) -> None:
        self._buffer.close()
