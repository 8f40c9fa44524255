"""Any fsspec filesystem, through its public interface alone. Object stores and memory refine this."""

import contextlib
import errno
import glob
import os
import pickle
import posixpath
import shutil
import threading
from collections.abc import Hashable
from typing import Any

from fsspec import AbstractFileSystem

from tfrfs.storage.base import (
    Buffer,
    Expect,
    FileInfo,
    Location,
    Source,
    Stage,
    Store,
    Traits,
    after_publishing,
    redact,
)
from tfrfs.storage.retry import retrying

_VERSION_KEYS = ("size", "etag", "ETag", "generation", "ino", "mtime", "modify", "last_modified", "LastModified", "CRC")


class FsspecStore(Store):
    def __init__(self, fs: AbstractFileSystem) -> None:
        self._fs, self._pid = fs, os.getpid()
        self._lock = threading.RLock()
        if fs.async_impl and getattr(fs, "fs", fs).async_impl:
            self.concurrency, self.is_remote = 64, True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._fs,)

    @property
    def fs(self) -> Any:
        if self._pid != os.getpid():  # Connections and event loops do not survive a fork.
            self._fs, self._lock = pickle.loads(pickle.dumps(self._fs)), threading.RLock()
            self._pid = os.getpid()
        return self._fs

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """A filesystem that is not asynchronous may have one connection, which threads must take turns on."""
        function = getattr(self.fs, method)
        with self._lock if self.concurrency == 1 else contextlib.nullcontext():
            return function(*args, **kwargs)

    def stat(self, location: Location) -> FileInfo:
        self.forget(location.path)
        details = self.call("info", location.path)
        if details["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        return FileInfo(details["size"], tuple(str(details.get(key)) for key in _VERSION_KEYS))

    def open(self, location: Location, info: FileInfo) -> Source:
        return _Source(location, info)

    def read(self, source: Source, start: int, stop: int) -> bytes:
        """One range. With no way to ask for a version, look afterwards whether it is still the same."""
        location = source.location
        data: bytes = retrying(self.call, "cat_file", location.path, start=start, end=stop)
        if self.stat(location).version != source.info.version:
            raise source.changed()
        return data

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        return _TemporaryFileStage(self, location, expect)

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.call("rm_file", location.path)  # Unlike rm, it never takes the name for a pattern.
        self.forget(location.path)

    def move(self, location: Location, target: Location, expect: Expect) -> Hashable:
        target.require(expect)
        self.call("makedirs", posixpath.dirname(target.path), exist_ok=True)
        self.rename(location.path, target.path)
        self.remove(location)
        return self.stat(target).version

    def rename(self, path: str, target: str) -> None:
        """Move a file, or where that cannot be done, copy it."""
        try:
            self.call("cp_file" if glob.has_magic(path + target) else "mv", path, target)  # mv expands patterns.
        except NotImplementedError:
            with self.call("open", path, "rb") as old, self.call("open", target, "wb") as new:
                shutil.copyfileobj(old, new)

    def files_under(self, folder: str) -> dict[str, FileInfo | None]:
        self.fs.invalidate_cache()
        found = self.call("find", folder, detail=True)
        return {path: self.listed(details) for path, details in found.items() if not path.endswith("/")}

    def glob(self, pattern: str) -> dict[str, FileInfo | None]:
        self.fs.invalidate_cache()
        found = self.call("glob", pattern, detail=True)
        return {
            path.rstrip("/") + "/" * (details["type"] == "directory" or path.endswith("/")): self.listed(details)
            for path, details in found.items()
        }

    def listed(self, details: dict[str, Any]) -> FileInfo | None:
        """What a listing says of a file, if that is as good as `stat`."""
        return None

    def is_folder(self, path: str) -> bool:
        self.forget(path)
        return bool(self.call("isdir", path))

    def forget(self, path: str) -> None:
        """Listings are cached for ever and shared with the user's own code, so drop those that may be stale."""
        self.fs.invalidate_cache(path)
        self.fs.invalidate_cache(posixpath.dirname(path))

    def url_of(self, path: str) -> str:
        return redact(self._fs.unstrip_protocol(path))

    def identity(self, path: str) -> Hashable:
        return type(self._fs).__qualname__, repr(self._fs.storage_args), repr(self._fs.storage_options), path


class _Source(Source):
    def read(self, start: int, stop: int) -> bytes:
        store = self.location.store
        assert isinstance(store, FsspecStore)
        try:
            data = store.read(self, start, stop)
        except FileNotFoundError:
            raise self.changed() from None
        if len(data) != stop - start:
            raise OSError(errno.EIO, f"asked for {stop - start:,} bytes and got {len(data):,}", self.location.url)
        return data


class _TemporaryFileStage(Stage):
    """Writes under another name and moves the file, since closing an fsspec file publishes it even after an error."""

    def __init__(self, store: FsspecStore, location: Location, expect: Expect) -> None:
        super().__init__(location, expect)
        if store.is_folder(location.path):
            raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        self._store = store
        self._temporary = location.temporary(self.write_id)
        self._file: Any = None

    def write(self, data: Buffer) -> None:
        if self._file is None:
            self._store.call("makedirs", posixpath.dirname(self._temporary.path), exist_ok=True)
            self._file = self._store.call("open", self._temporary.path, "wb")
        self._file.write(bytes(data))

    def finish(self) -> None:
        self.write(b"")
        self._file.close()

    def publish(self) -> None:
        store = self._store
        self.location.require(self.expect)
        store.rename(self._temporary.path, self.location.path)
        with after_publishing(self.location):
            self.version = store.stat(self.location).version
            self.abort()

    def abort(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            try:
                file.close()
            finally:
                if self._temporary.find():
                    self._store.remove(self._temporary)
