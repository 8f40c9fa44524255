"""Reading over HTTP, from servers that may ignore ranges, state no size, or drop the connection."""

import contextlib
import errno
import io
from collections.abc import Generator, Iterator
from typing import Any

import aiohttp

from tfrfs.storage.base import EDGE, Expect, FileInfo, Location, Source, Stage, Store, Traits
from tfrfs.storage.objects import AsyncStore, restating_errors, total_size
from tfrfs.storage.retry import Backoff, retrying, status_error

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
_STEP = 1 << 20


class HttpStore(AsyncStore):
    has_buckets = False
    # A web server has no listings.
    files_under, glob, is_folder = Store.files_under, Store.glob, Store.is_folder

    def stat(self, location: Location) -> FileInfo:
        def ask() -> FileInfo:
            with self.get(location, f"0-{EDGE - 1}") as response:
                head = self.run(response.read) if response.status == 206 else None
                return _described(response)._replace(head=head)

        return retrying(ask)

    def open(self, location: Location, info: FileInfo) -> Source:
        return super().open(location, info) if info.head else _UnrangedSource(location, info)

    def read(self, source: Source, start: int, stop: int) -> bytes:
        def ask() -> bytes:
            with self.get(source.location, f"{start}-{stop - 1}") as response:
                if response.status == 416 or _described(response)[:2] != source.info[:2]:
                    raise source.changed()
                if response.status != 206 and stop - start < source.size:
                    raise ConnectionError(errno.EIO, "the server no longer honours ranges", source.location.url)
                data: bytes = self.run(response.read)
                return data

        return retrying(ask)

    @contextlib.contextmanager
    def get(self, location: Location, span: str | None) -> Iterator[Any]:
        async def call() -> Any:
            options = {"timeout": _TIMEOUT, **self.fs.kwargs, "auto_decompress": False}
            options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
            options["headers"] |= {"Range": f"bytes={span}"} if span else {}
            return await (await self.fs.set_session()).get(self.fs.encode_url(location.path), **options)

        with restating_errors(location.url):
            response = self.run(call)
            try:
                if response.status >= 400 and response.status != 416:
                    raise status_error(response.status, response.reason, location.url)
                yield response
            finally:
                self.fs.loop.call_soon_threadsafe(response.release)

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        raise io.UnsupportedOperation(f"{location.url}: HTTP is only for reading")

    def has_sidecar(self, location: Location) -> bool:
        return "?" not in location.path  # A signature is good for one name only.


class _UnrangedSource(Source):
    """Every read starts at the file's first byte."""

    def read(self, start: int, stop: int) -> bytes:
        return b"".join(self.pieces(start, stop))

    def prefetch(self) -> None:
        pass

    def pieces(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        store = self.location.store
        assert isinstance(store, HttpStore)
        if self.info.size == 0:
            return
        backoff = Backoff()
        while True:
            try:
                with store.get(self.location, None) as response:
                    if _described(response)[:2] != self.info[:2]:
                        raise self.changed()
                    position = 0
                    while (stop is None or start < stop) and (piece := store.run(response.content.read, _STEP)):
                        wanted = piece[start - position : None if stop is None else stop - position]
                        position, start = position + len(piece), start + len(wanted)
                        if wanted:
                            yield wanted
                return
            except ConnectionError as error:
                unversioned = start and self.info[:2] == (None, (None, None))  # It could resume in another file.
                if unversioned:
                    raise
                backoff.wait(error)


def _described(response: Any) -> FileInfo:
    headers = response.headers
    size = total_size(headers.get("Content-Range", "")) if response.status == 206 else response.content_length
    if response.status == 416:  # Only an empty file has no first byte.
        size = 0
    etag = headers.get("ETag")
    return FileInfo(size, (etag, None if etag else headers.get("Last-Modified")))
