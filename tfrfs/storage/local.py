"""Local files: synced and renamed into place, or appended to under a journal."""

import contextlib
import errno
import glob
import os
import posixpath
import shutil
import stat
from collections.abc import Hashable, Iterator

from tfrfs.parallel import Pipeline
from tfrfs.storage import journal
from tfrfs.storage.base import (
    SIDE_FOLDER,
    Buffer,
    Expect,
    FileInfo,
    Location,
    Source,
    Stage,
    Store,
    Traits,
    after_publishing,
)
from tfrfs.storage.fileobject import StreamSource, StreamStage
from tfrfs.storage.local_source import LocalSource, version_of

_WORTH_A_THREAD = 256 << 10


class LocalStore(Store):
    has_locks = journal.HAS_LOCKS

    def stat(self, location: Location) -> FileInfo:
        status = _status(location)
        if not stat.S_ISREG(status.st_mode):
            return FileInfo(None, "stream")
        # An append may finish, and take its journal away, between two looks. A file that another program is still
        # writing may never stand still, and is then taken as it was last seen.
        for _ in range(100):
            if old := journal.read(_real(location.path)):
                return FileInfo(
                    old.size, (status.st_ino, old.size, old.mtime_ns), uncommitted=status.st_size - old.size
                )
            before, status = status, _status(location)
            if version_of(before) == version_of(status):
                break
        return FileInfo(status.st_size, version_of(status))

    def open(self, location: Location, info: FileInfo) -> Source:
        if info.size is None:
            return StreamSource(location, open(location.path, "rb"), owned=True)
        return LocalSource(location, info)

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        found = location.find()
        if found and found.size is None:  # A pipe or a device, which a rename would destroy.
            return StreamStage(location, open(location.path, "wb"), owned=True)
        return _RenameStage(location, expect)

    def append(self, source: Source) -> Stage | None:
        # A journal knows its file by content, which an empty one lacks. Other names of a file would miss the journal.
        if not source.size or os.stat(source.location.path).st_nlink > 1:
            return None
        return _AppendStage(source.location, source.info) if self.has_locks else None

    @contextlib.contextmanager
    def lock(self, location: Location) -> Iterator[None]:
        found = location.find()
        if found and found.size is None:
            yield
            return
        with journal.locked(_real(location.path), location.url):
            journal.roll_back(_real(location.path))
            yield

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(location.path)
            journal.sync_folder_of(location.path)

    def move(self, location: Location, target: Location, expect: Expect) -> Hashable:
        target.require(expect)
        os.makedirs(os.path.dirname(target.path), exist_ok=True)
        try:
            os.replace(location.path, target.path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            super().move(location, target, expect)
        journal.sync_folder_of(target.path)
        return self.stat(target).version

    def files_under(self, folder: str) -> dict[str, FileInfo | None]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        found: dict[str, FileInfo | None] = {}
        for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
            folders[:] = [name for name in folders if name != SIDE_FOLDER]
            found.update((posixpath.join(parent.replace(os.sep, "/"), name), None) for name in names)
        return found

    def glob(self, pattern: str) -> dict[str, FileInfo | None]:
        paths = (path.replace(os.sep, "/") for path in glob.iglob(pattern, recursive=True, include_hidden=True))
        return {path.rstrip("/") + "/" * os.path.isdir(path): None for path in paths}

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def has_sidecar(self, location: Location) -> bool:
        is_device = os.path.exists(location.path) and not os.path.isfile(location.path)
        return not is_device and not location.path.startswith(("/dev/std", "/dev/fd/", "/proc/"))

    def link_target(self, location: Location) -> Location:
        return location.at(path) if (path := _real(location.path)) != location.path else location

    def identity(self, path: str) -> Hashable:
        return os.path.realpath(path)


class _FileStage(Stage):
    """Writes to a descriptor from a second thread, so that the kernel's copying overlaps the caller's work."""

    def __init__(self, location: Location, expect: Expect) -> None:
        super().__init__(location, expect)
        self._path = _real(location.path)
        self._descriptor: int | None = None
        self._writes: Pipeline[None] = Pipeline(1)

    def write(self, data: Buffer) -> None:
        if len(data) < _WORTH_A_THREAD:
            self._writes.drain()
            self._write_now(data)
        else:
            self._writes.push(self._write_now, data)
            self._writes.drain(keep=2 if len(data) < 16 * _WORTH_A_THREAD else 0)

    def copy(self, source: Source, start: int, stop: int) -> None:
        if isinstance(source, LocalSource):
            self._writes.drain()
            start = source.send_to(self._opened(), start, stop)
        super().copy(source, start, stop)

    def finish(self) -> None:
        self._writes.drain()
        os.fsync(self._opened())
        self._close()

    def _opened(self) -> int:
        assert self._descriptor is not None
        return self._descriptor

    def _write_now(self, data: Buffer) -> None:
        view = memoryview(data)
        try:
            while view:
                view = view[os.write(self._opened(), view) :]
        except OSError as error:
            error.filename = self.location.url
            raise

    def _close(self) -> None:
        self._writes.close()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class _RenameStage(_FileStage):
    def __init__(self, location: Location, expect: Expect) -> None:
        super().__init__(location, expect)
        self._temporary = location.at(self._path).temporary(self.write_id).path
        self._descriptor = journal.create(self._temporary, os.O_WRONLY | os.O_EXCL)
        with contextlib.suppress(OSError):  # A private file stays private, even while staged.
            os.chmod(self._temporary, stat.S_IMODE(os.stat(self._path).st_mode))

    def publish(self) -> None:
        self.location.require(self.expect)
        if self.expect != "absent" or not self._link():
            os.replace(self._temporary, self._path)
        with after_publishing(self.location):
            self.version = self.location.store.stat(self.location).version
            journal.discard(self._temporary)
            journal.sync_folder_of(self._path)

    def abort(self) -> None:
        try:
            self._close()
        finally:
            journal.discard(self._temporary)

    def _link(self) -> bool:
        """Publish in a way that cannot replace a file, even one from a program that takes no lock."""
        try:
            os.link(self._temporary, self._path)
        except FileExistsError:
            raise self.location.refusal(self.expect) from None
        except OSError:  # This filesystem has no hard links.
            return False
        return True


class _AppendStage(_RenameStage):
    """Stages the new bytes, and copies them to the file's end under a journal. Removing that is what publishes."""

    def publish(self) -> None:
        self.location.require(self.expect)
        try:
            journal.begin(self._path)
            with open(self._temporary, "rb") as tail, open(self._path, "ab") as file:
                shutil.copyfileobj(tail, file)
                file.flush()
                os.fsync(file.fileno())
            journal.end(self._path)
        except BaseException:
            journal.roll_back(self._path)
            raise
        with after_publishing(self.location):
            self.version = self.location.store.stat(self.location).version
            journal.sync_folder_of(journal.side_path(self._path, "journal"))
            journal.discard(self._temporary)


def _status(location: Location) -> os.stat_result:
    try:
        status = os.stat(location.path)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # A long name's index has a longer one.
            raise FileNotFoundError(errno.ENOENT, "the name is too long", location.url) from None
        raise
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "is a folder", location.url)
    return status


def _real(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else path
