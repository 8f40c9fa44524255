"""GCS's JSON API, with gcsfs's session and credentials. gcsfs's own files publish on errors and mix generations."""

import base64
import contextlib
import errno
import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from fastcrc.crc32 import iscsi as crc32c

from tfrfs.parallel import Pipeline
from tfrfs.storage.base import EDGE, Buffer, Expect, FileInfo, Location, Source, Stage, Traits, after_publishing
from tfrfs.storage.objects import (
    WRITE_IDS,
    AsyncStore,
    ObjectStage,
    PreconditionFailed,
    restating_errors,
    total_size,
)
from tfrfs.storage.retry import retrying, status_error
from tfrfs.storage.write_ids import WriteId

MOST_COMPOSED = 32

_CHUNK = 8 << 20  # A multiple of 256 KiB, as resumable uploads require.
_BINARY = "application/octet-stream"
_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=30, sock_read=120)


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsStore(AsyncStore):
    def request(self, method: str, url: str, about: Location, **options: Any) -> Reply:
        return retrying(self.request_once, method, url, about, **options)

    def request_once(
        self, method: str, url: str, about: Location, headers: Any = None, query: Any = None, **body: Any
    ) -> Reply:
        async def call() -> Reply:
            await self.fs._set_session()
            async with self.fs.session.request(
                method,
                url,
                params=self.fs._get_params(query or {}),
                headers=self.fs._get_headers(headers),
                timeout=self.fs.requests_timeout or _TIMEOUT,
                allow_redirects=False,  # 308 means "send the next chunk".
                auto_decompress=False,
                **body,
            ) as response:
                return Reply(response.status, response.headers, await response.read())

        with restating_errors(about.url):
            reply = self.run(call)
        if reply.status == 412:
            raise PreconditionFailed
        if reply.status >= 400 and reply.status != 416:
            raise status_error(reply.status, " ".join(reply.body[:500].decode(errors="replace").split()), about.url)
        return reply

    def object_url(self, path: str, service: str = "") -> str:
        bucket, _, key = path.partition("/")
        return f"{self.fs._location}{service}/storage/v1/b/{quote(bucket, safe='')}/o/{quote(key, safe='')}"

    def describe(self, location: Location) -> Any:
        return json.loads(self.request("GET", self.object_url(location.path), location).body)

    def stat(self, location: Location) -> FileInfo:
        if "/" not in location.path:
            raise IsADirectoryError(errno.EISDIR, "is a bucket", location.url)
        reply = self._download(location, 0, EDGE, None)
        size, generation = total_size(reply.headers.get("Content-Range", "")), reply.headers.get("x-goog-generation")
        if reply.status == 206 and size and generation:
            return FileInfo(size, generation, reply.body)
        details = self.describe(location)
        return FileInfo(int(details["size"]), details["generation"])

    def listed(self, details: dict[str, Any]) -> FileInfo | None:
        return FileInfo(details["size"], details["generation"]) if details.get("generation") else None

    def read(self, source: Source, start: int, stop: int) -> bytes:
        try:
            reply = self._download(source.location, start, stop, source.info.version)
        except PreconditionFailed:
            raise source.changed() from None
        if reply.status == 416 or total_size(reply.headers.get("Content-Range", "")) not in (None, source.size):
            raise source.changed()
        return reply.body

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        return _ComposeStage(self, location, expect) if traits.copies else _Upload(self, location, expect)

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with contextlib.suppress(FileNotFoundError, PreconditionFailed):
            self.request("DELETE", self.object_url(location.path), location, query=_condition(only or "anything"))
        self.forget(location.path)

    def identity(self, path: str) -> Hashable:
        return GcsStore, self.fs._location, path

    def _download(self, location: Location, start: int, stop: int, generation: Hashable) -> Reply:
        # Accepting gzip stops GCS from inflating an object that has that Content-Encoding, and ignoring the range.
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "gzip"}
        query = {"alt": "media", "ifGenerationMatch": generation}
        return self.request("GET", self.object_url(location.path, "/download"), location, headers=headers, query=query)


class _GcsStage(ObjectStage):
    def __init__(self, store: GcsStore, location: Location, expect: Expect) -> None:
        super().__init__(store, location, expect)
        self._store = store

    @property
    def _resource(self) -> dict[str, Any]:
        return {"contentType": _BINARY, "metadata": self.metadata}

    def _published(self) -> tuple[str, Hashable]:
        details = self._store.describe(self.location)
        return details.get("metadata", {}).get(WRITE_IDS, ""), details["generation"]


class _Upload(_GcsStage):
    """A resumable upload. The object appears with the last chunk, if the server finds the checksum that we did."""

    def __init__(self, store: GcsStore, location: Location, expect: Expect) -> None:
        super().__init__(store, location, expect)
        self._buffer = bytearray()
        self._session: str | None = None
        self._sent = self._crc = 0
        self._chunks: Pipeline[Reply] = Pipeline(1)

    def write(self, data: Buffer) -> None:
        view = memoryview(data)
        while view:
            if len(self._buffer) == _CHUNK:
                self._drain()
                self._chunks.push(self._send, self._buffer, last=False)
                self._buffer = bytearray()
            room = _CHUNK - len(self._buffer)
            self._buffer += view[:room]
            view = view[room:]

    def finish(self) -> None:
        self._drain()
        self._chunks.close()

    def abort(self) -> None:
        self._chunks.close()
        session, self._session, self._buffer = self._session, None, bytearray()
        if session:
            # One try is enough: an unfinished session stores no object, costs nothing and expires in a week.
            with contextlib.suppress(Exception):
                self._store.request_once("DELETE", session, self.location)

    def _drain(self) -> None:
        try:
            self._chunks.drain()
        except PreconditionFailed:
            raise self.location.refusal(self.expect) from None

    def _publish(self) -> Hashable:
        reply = self._send(self._buffer, last=True)
        self._session, self._buffer = None, bytearray()
        return str(json.loads(reply.body)["generation"])

    def _send(self, chunk: bytearray, last: bool) -> Reply:
        self._session = self._session or self._begin()
        start, stop = self._sent, self._sent + len(chunk)
        self._crc = crc32c(chunk, self._crc)
        headers = {"Content-Type": _BINARY}
        if last:
            headers["X-Goog-Hash"] = f"crc32c={base64.b64encode(self._crc.to_bytes(4)).decode()}"
        for _ in range(6):  # The server may keep less than it was sent, and says how much.
            span = f"{self._sent}-{stop - 1}" if self._sent < stop else "*"
            headers["Content-Range"] = f"bytes {span}/{stop if last else '*'}"
            rest = memoryview(chunk)[self._sent - start :]
            reply = self._store.request("PUT", self._session, self.location, headers=headers, data=rest)
            if reply.status != 308:
                return reply
            self._sent = max(start, int(reply.headers.get("Range", "").rpartition("-")[2] or -1) + 1)
            if self._sent == stop and not last:
                return reply
        raise OSError(errno.EIO, f"GCS keeps no more than {self._sent:,} bytes of the upload", self.location.url)

    def _begin(self) -> str:
        bucket, _, key = self.location.path.partition("/")
        url = self._store.object_url(bucket, "/upload").rstrip("/")
        query = {"uploadType": "resumable", "name": key, **_condition(self.expect)}
        headers = {"X-Upload-Content-Type": _BINARY}
        reply = self._store.request("POST", url, self.location, headers=headers, query=query, json=self._resource)
        return reply.headers["Location"]


class _ComposeStage(_GcsStage):
    """Joins whole objects of one bucket on the server. New bytes go up as temporary objects first."""

    def __init__(self, store: GcsStore, location: Location, expect: Expect) -> None:
        super().__init__(store, location, expect)
        self._components: list[tuple[Location, Hashable]] = []
        self._temporaries: list[Location] = []
        self._upload: _Upload | None = None

    def write(self, data: Buffer) -> None:
        self._upload = self._upload or _Upload(self._store, self._new_temporary(), "anything")
        self._upload.write(data)

    def copy(self, source: Source, start: int, stop: int) -> None:
        def bucket(location: Location) -> Hashable:
            return location.store.identity(location.path.partition("/")[0])

        if stop - start < source.size or bucket(source.location) != bucket(self.location):
            super().copy(source, start, stop)
        else:
            self._close_upload()
            self._components.append((source.location, source.info.version))

    def finish(self) -> None:
        if not self._components:
            self.write(b"")
        self._close_upload()
        while len(self._components) > MOST_COMPOSED:
            groups = [
                self._components[at : at + MOST_COMPOSED] for at in range(0, len(self._components), MOST_COMPOSED)
            ]
            self._components = []
            for group in groups:
                joined = self._new_temporary()
                try:
                    self._components.append((joined, self._compose(group, joined, "anything")))
                except PreconditionFailed:
                    raise self.location.refusal(self.expect) from None

    def publish(self) -> None:
        super().publish()
        with after_publishing(self.location):
            self.abort()

    def abort(self) -> None:
        if self._upload:
            self._upload.abort()
        while self._temporaries:
            self._store.remove(self._temporaries[-1])
            self._temporaries.pop()

    def _publish(self) -> Hashable:
        return self._pinned(lambda expect: self._compose(self._components, self.location, expect))

    def _new_temporary(self) -> Location:
        self._temporaries.append(self.location.temporary(WriteId.new()))
        return self._temporaries[-1]

    def _close_upload(self) -> None:
        if self._upload:
            self._upload.finish()
            self._upload.publish()
            self._components.append((self._upload.location, self._upload.version))
            self._upload = None

    def _compose(self, components: list[tuple[Location, Hashable]], target: Location, expect: Expect) -> str:
        sources = [
            {"name": location.path.partition("/")[2], "objectPreconditions": {"ifGenerationMatch": generation}}
            for location, generation in components
        ]
        url = f"{self._store.object_url(target.path)}/compose"
        body = {"sourceObjects": sources, "destination": self._resource}
        return str(
            json.loads(self._store.request("POST", url, target, query=_condition(expect), json=body).body)["generation"]
        )


def _condition(expect: Expect) -> dict[str, Hashable]:
    return {} if expect == "anything" else {"ifGenerationMatch": "0" if expect == "absent" else expect.version}
