"""Filesystems that wrap another. They would hide its preconditions, so tfrfs goes to the inner one's own store."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from tfrfs.storage.base import Expect, FileInfo, Location, Source, Stage, Store, Traits


class WrapperStore(Store):
    """Passes every call to `inner`, whose paths it shares. Its sources and stages are those of `inner`."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner
        self.concurrency, self.is_remote = inner.concurrency, inner.is_remote
        self.has_locks, self.has_buckets = inner.has_locks, inner.has_buckets
        self.creates_exclusively = inner.creates_exclusively

    def unwrap(self, location: Location) -> Location:
        return dataclasses.replace(location, store=self.inner) if location.store is self else location

    def stat(self, location: Location) -> FileInfo:
        return self.inner.stat(self.unwrap(location))

    def stat_without_data(self, location: Location) -> FileInfo:
        return self.inner.stat_without_data(self.unwrap(location))

    def peek(self, location: Location, size: int, at: FileInfo | None = None) -> bytes | None:
        return self.inner.peek(self.unwrap(location), size, at)

    def lasting_version(self, location: Location, info: FileInfo) -> Hashable:
        return self.inner.lasting_version(self.unwrap(location), info)

    def discard_cached(self, location: Location) -> None:
        self.inner.discard_cached(self.unwrap(location))

    def open(self, location: Location, info: FileInfo) -> Source:
        return self.inner.open(self.unwrap(location), info)

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        like = traits.like and self.unwrap(traits.like)
        return self.inner.stage(self.unwrap(location), expect, traits._replace(like=like))

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        self.inner.remove(self.unwrap(location), only)

    def move(self, location: Location, target: Location, expect: Expect) -> Hashable:
        return self.inner.move(self.unwrap(location), self.unwrap(target), expect)

    def link(self, location: Location, target: Location) -> bool:
        return self.inner.link(self.unwrap(location), self.unwrap(target))

    def lock(self, location: Location) -> contextlib.AbstractContextManager[object]:
        return self.inner.lock(self.unwrap(location))

    def append(self, source: Source) -> Stage | None:
        return self.inner.append(source)

    def files_under(self, folder: str) -> dict[str, FileInfo | None]:
        return self.inner.files_under(folder)

    def first_files(self, folder: str) -> dict[str, FileInfo | None] | None:
        return self.inner.first_files(folder)

    def old_versions(self, folder: str) -> list[tuple[str, str]]:
        return self.inner.old_versions(folder)

    def glob(self, pattern: str) -> dict[str, FileInfo | None]:
        return self.inner.glob(pattern)

    def is_folder(self, path: str) -> bool:
        return self.inner.is_folder(path)

    def remove_empty_folders(self, folder: str, root: str) -> None:
        self.inner.remove_empty_folders(folder, root)

    def abort_uploads(self, folder: Location, is_abandoned: Callable[[str], bool] | None = None) -> list[str]:
        return self.inner.abort_uploads(self.unwrap(folder), is_abandoned)

    def has_sidecar(self, location: Location) -> bool:
        return self.inner.has_sidecar(self.unwrap(location))

    def link_target(self, location: Location) -> Location:
        link = self.unwrap(location)
        target = self.inner.link_target(link)
        return location if target is link else location.at(target.path)

    def url_of(self, path: str) -> str:
        return self.inner.url_of(path)

    def audience(self, location: Location) -> Hashable:
        return self.inner.audience(self.unwrap(location))

    def identity(self, path: str) -> Hashable:
        return self.inner.identity(path)


class DirStore(WrapperStore):
    """`dir://`. Its URLs are relative to `root`, so that they can be opened with the options that made them."""

    def __init__(self, inner: Store, root: str) -> None:
        super().__init__(inner)
        self._prefix = f"{root.rstrip('/')}/" if root else ""

    def url_of(self, path: str) -> str:
        if f"{path}/".startswith(self._prefix):
            return f"dir://{path[len(self._prefix) :]}"
        return super().url_of(path)


def inner_path(fs: Any, path: str) -> str:
    """A path of a DirFileSystem on the filesystem that it wraps. Raises ValueError if it leads out of a local root."""
    return str(fs._join(path.lstrip("/")))
