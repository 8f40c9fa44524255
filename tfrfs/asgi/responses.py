"""From shards, records and stored files to responses, which do their I/O in threads once they are sent."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import anyio
from starlette.datastructures import Headers
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from tfrfs.asgi.bridge import in_thread, refusal
from tfrfs.storage.resolve import Name, Resolver, StorageOptions
from tfrfs.uploads.downloads import Download, Sendable, records_download, shard_download, stored_download
from tfrfs.uploads.replies import reply_with


def send_shard(
    src: Name, *, download_name: str | None = None, storage_options: StorageOptions = None, filesystem: Any = None
) -> Response:
    """Send one shard's bytes as they are stored, or a 404, honouring `Range` and conditions on its ETag."""
    return _DownloadResponse(lambda: shard_download(src, download_name, Resolver(storage_options, filesystem), refusal))


def send_records(records: Iterable[Any], *, download_name: str = "", compression: str | None = "infer") -> Response:
    """Send any iterable of records as a shard, compressed as `download_name` implies. It is iterated in threads."""
    return _DownloadResponse(lambda: records_download(records, download_name, compression))


def send_stored(
    file: Sendable, filename: str | None = None, *, storage_options: StorageOptions = None, filesystem: Any = None
) -> Response:
    """Send a stored file, or the one called `filename` in a source or `Reader`, as `tfrfs.flask.send_stored` does."""
    return _DownloadResponse(lambda: stored_download(file, filename, storage_options, filesystem, refusal))


class _DownloadResponse(Response):
    """Headers that the app sets on it are sent too, and replace those of the same name."""

    def __init__(self, open_download: Callable[[], Download]) -> None:
        super().__init__()
        del self.headers["Content-Length"]
        self._open_download = open_download

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = Headers(scope=scope)

        def header(name: str) -> str | None:
            return ",".join(asked.getlist(name)) or None

        reply = await in_thread(lambda: reply_with(self._open_download(), scope["method"], header))
        try:
            headers = {name: value for name, value in reply.headers.items() if name not in self.headers}
            response = StreamingResponse(_pulled(reply.body), reply.status, headers, background=self.background)
            response.raw_headers += self.raw_headers
            await response(scope, receive, send)
        finally:
            # A thread that asyncio's cancellation left running still has the generator, which closes when it lets go.
            with anyio.CancelScope(shield=True), contextlib.suppress(ValueError):
                await in_thread(reply.body.close)


async def _pulled(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await in_thread(lambda: next(pieces, None))) is not None:
        yield piece
