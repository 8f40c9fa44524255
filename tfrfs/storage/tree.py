"""Reading any fsspec filesystem as a tree of folders, through its public interface alone."""

import contextlib
import errno
import glob
import itertools
import posixpath
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from fsspec.caching import BaseCache
from fsspec.utils import glob_translate

from tfrfs.storage.base import FileInfo, Location, Source
from tfrfs.storage.filesystems import as_os_error
from tfrfs.storage.generic import FsspecStore
from tfrfs.storage.retry import TransientError, retrying

R = TypeVar("R")

_VERSION_KEYS = (
    *("size", "etag", "ETag", "generation", "CRC", "sha", "xet_hash", "ino", "fileId"),
    *("mtime", "modify", "modified", "modificationTime", "last_modified", "LastModified"),
)


class TreeStore(FsspecStore):
    """Needs only `info`, `ls` and `open`. With no way to ask for a version, it stats a file after each read.

    fsspec's own `find`, `glob` and `isdir` take any error for an empty folder, which would drop shards in silence.
    """

    _has_answered = False

    @contextlib.contextmanager
    def restating_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = as_os_error(error, url, self._has_answered)
            self._has_answered |= not isinstance(failure, ConnectionError)
            raise failure from None  # The original may quote a secret.
        self._has_answered = True

    def attempt(self, url: str, action: Callable[..., R], *args: Any, **kwargs: Any) -> R:
        """One try of something that uses the filesystem."""
        with self.restating_errors(url), self.exclusively():
            return action(*args, **kwargs)

    def request(self, url: str, action: Callable[..., R], *args: Any, **kwargs: Any) -> R:
        return retrying(self.attempt, url, action, *args, **kwargs)

    def describe(self, path: str) -> dict[str, Any]:
        self.forget(path)
        details: dict[str, Any] = self.fs.info(path)
        return details

    def list_folder(self, path: str) -> list[dict[str, Any]]:
        self.forget(path)
        return [entry for entry in self.fs.ls(path, detail=True) if entry["name"].strip("/") != path.strip("/")]

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        if self._is_async:
            return bytes(self.fs.cat_file(path, start=start, end=stop))
        with self.fs.open(path, "rb") as file:  # pyarrow's cat_file cannot seek, or ignores the range.
            if fetcher := getattr(getattr(file, "cache", None), "fetcher", None):
                file.cache = BaseCache(0, fetcher, file.size)  # No read-ahead. Not every `open` takes cache_type.
            file.seek(start)
            return bytes(file.read(stop - start))

    def info_from(self, details: dict[str, Any]) -> FileInfo:
        return FileInfo(details["size"], tuple(str(details[key]) for key in _VERSION_KEYS if key in details))

    def stat(self, location: Location) -> FileInfo:
        details = self.request(location.url, self.describe, location.path)
        if details["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
        return self.info_from(details)

    def lasting_version(self, location: Location, info: FileInfo) -> Hashable:
        return None if info.version == (str(info.size),) else info.version

    def read(self, source: Source, start: int, stop: int) -> bytes:
        path, url = source.location.path, source.location.url

        def fetch() -> bytes:
            try:
                data = self.attempt(url, self.read_range, path, start, stop)
            finally:  # A read may also fail because the file was cut.
                if self.info_from(self.attempt(url, self.describe, path)).version != source.info.version:
                    raise source.changed()
            if len(data) != stop - start:
                raise TransientError(errno.EIO, f"asked for {stop - start:,} bytes and got {len(data):,}", url)
            return data

        return retrying(fetch)

    def is_folder(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(self.request(self.url_of(path), self.describe, path)["type"] == "directory")
        return False

    def files_under(self, folder: str) -> dict[str, FileInfo | None]:
        return {path: info for path, info in self._walk(folder, lambda _: True) if not path.endswith("/")}

    def glob(self, pattern: str) -> dict[str, FileInfo | None]:
        parts = pattern.split("/")
        root = "/".join(itertools.takewhile(lambda part: not glob.has_magic(part), parts[:-1]))

        def matches(path: str, depth: int) -> bool:
            return bool(re.match(glob_translate("/".join(parts[:depth])), path))

        def may_hold_matches(folder: str) -> bool:
            depth = folder.count("/") + 1
            return "**" in parts[:depth] or (depth < len(parts) and matches(folder, depth))

        found = self._walk(root or "/" * pattern.startswith("/"), may_hold_matches)
        return {path: info for path, info in found if matches(path.rstrip("/"), len(parts))}

    def url_of(self, path: str) -> str:
        fs = self._handle.latest
        if type(fs).__name__ == "ArrowFSWrapper":  # Its protocol is the name of a class, which no URL can have.
            return path
        host, port = fs.storage_options.get("host"), fs.storage_options.get("port")
        return super().url_of(f"{host}{f':{port}' if port else ''}{path}" if host and path.startswith("/") else path)

    def _walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo | None]]:
        """Files and folders by path. Those of folders end in a slash."""
        try:
            entries = self.request(self.url_of(folder), self.list_folder, folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in entries:
            path = posixpath.join(folder, posixpath.basename(entry["name"].rstrip("/")))
            if entry["type"] == "directory" or (entry["type"] == "link" and self.is_folder(path)):
                yield f"{path}/", None
                yield from self._walk(path, enter) if enter(path) else ()
            else:
                yield path, self.listed(entry)
