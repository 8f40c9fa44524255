"""What S3, GCS and HTTP share: coroutines on fsspec's loop, ranged replies, and writes whose reply may be lost."""

import abc
import contextlib
import errno
import secrets
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Any, TypeVar

import aiohttp
from fsspec.asyn import get_loop, sync

from tfrfs.parallel import Workers, lazy_property
from tfrfs.storage.base import Expect, Location, Stage, Store, redact
from tfrfs.storage.generic import FsspecStore

R = TypeVar("R")

WRITE_IDS = "tfrfs-write"  # The metadata key by which a writer knows its own object, and later edits of it.
_KEPT_IDS = 32


class PreconditionFailed(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBUSY, "the object is not the version that was asked for")


class AsyncStore(FsspecStore):
    is_remote = has_buckets = True
    move = Store.move  # Objects have no rename.

    def run(self, coroutine: Callable[..., Awaitable[R]], *args: Any, **kwargs: Any) -> R:
        try:
            result: R = sync(self.fs.loop, coroutine, *args, **kwargs)
        except Exception as error:
            if "interpreter shutdown" not in f"{error} {error.__cause__}" and "after shutdown" not in str(error):
                raise
            # In an exit handler, the loop's own pool refuses work, and host names are looked up there.
            get_loop().set_default_executor(Workers(1))
            result = sync(self.fs.loop, coroutine, *args, **kwargs)
        return result


class ObjectStage(Stage):
    def __init__(self, store: FsspecStore, location: Location, expect: Expect) -> None:
        super().__init__(location, expect)
        if location.path.endswith("/") or "/" not in location.path:
            raise IsADirectoryError(errno.EISDIR, "is a bucket or a folder", location.url)
        self._write_id = secrets.token_hex(8)
        self._forget = store.forget

    @lazy_property
    def metadata(self) -> dict[str, str]:
        """This write's id and, in an edit, those of the writes that it builds on."""
        earlier: list[str] = []
        if not isinstance(self.expect, str):
            with contextlib.suppress(FileNotFoundError):  # Publishing reports the conflict.
                earlier = self._published()[0].split()
        return {WRITE_IDS: " ".join([self._write_id, *earlier][:_KEPT_IDS])}

    def publish(self) -> None:
        try:
            self.version = self._publish()
        except Exception as error:
            # The request may have worked though its reply was lost. A retry then fails against our own object.
            if self._was_applied():
                return
            vanished = isinstance(error, FileNotFoundError) and not isinstance(self.expect, str)
            if isinstance(error, PreconditionFailed) or vanished:
                raise self.location.refusal(self.expect) from None
            raise
        finally:
            self._forget(self.location.path)

    def _was_applied(self) -> bool:
        """Whether the object that is there now is this write, or was edited from it."""
        with contextlib.suppress(Exception):
            write_ids, version = self._published()
            if self._write_id in write_ids:
                self.version = version if write_ids.startswith(self._write_id) else None
                return True
        return False

    def _pinned(self, send: Callable[[Expect], R]) -> R:
        """Publish by a request that names the version it replaces, even in a plain overwrite.

        A try that timed out may still land, after its retry and after later edits, which it would undo.
        """
        if self.expect == "anything":
            try:
                return send(self.location.find() or "absent")
            except OSError as error:
                # Otherwise a rival came between, or the server or the credentials allow no look or no condition.
                if isinstance(error, ConnectionError) or self._was_applied():
                    raise
        return send(self.expect)

    @abc.abstractmethod
    def _publish(self) -> Hashable: ...

    @abc.abstractmethod
    def _published(self) -> tuple[str, Hashable]:
        """The write ids and the version of the object that is there now."""


@contextlib.contextmanager
def restating_errors(url: str) -> Iterator[None]:
    """aiohttp's errors are not OSErrors, and quote the URL with its query, which may be a credential."""
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConnectionError(errno.EIO, redact(f"{type(error).__name__}: {error}"), url) from None


def total_size(content_range: str) -> int | None:
    total = content_range.rpartition("/")[2]
    return int(total) if total.isdigit() else None
