"""S3 through s3fs's client. s3fs's own files publish on errors, upload serially and ignore conditions when empty."""

import asyncio
import contextlib
import errno
import io
import weakref
from collections.abc import Awaitable, Hashable
from concurrent.futures import Future
from typing import Any

import aiohttp
import botocore.exceptions
from s3fs.errors import translate_boto_error

from tfrfs.errors import ConflictError
from tfrfs.parallel import Pipeline, Workers
from tfrfs.storage.base import EDGE, Buffer, Expect, FileInfo, Location, Source, Stage, Traits
from tfrfs.storage.objects import WRITE_IDS, AsyncStore, ObjectStage, PreconditionFailed, total_size
from tfrfs.storage.retry import retrying, status_error

MIB = 1 << 20
SMALLEST_PART = 5 * MIB
LARGEST_PART = 5 << 30
COPIED_PART = 1 << 30

_BYTES_IN_FLIGHT = 32 * MIB  # Shared by the uploads of a process, though each may always have two parts.
_BROKEN_REPLY = aiohttp.ClientError, botocore.exceptions.HTTPClientError, botocore.exceptions.IncompleteReadError

_uploading: "weakref.WeakSet[_Upload]" = weakref.WeakSet()


def part_size(number: int) -> int:
    """The least that part `number` holds. Parts stay small for the first 100 GiB, and 10,000 hold over 5 TiB."""
    if number <= 1000:
        return SMALLEST_PART
    return min(LARGEST_PART, 16 * MIB << max(0, (number - 7001) // 200))


class S3Store(AsyncStore):
    def request(self, method: str, path: str, **parameters: Any) -> Any:
        """One call, with any body read. Each try sends a stream of its own."""
        bucket, key = self.split(path)

        async def call() -> Any:
            upload = {"Body": io.BytesIO(parameters["Body"])} if "Body" in parameters else {}
            answer = self._call_once(method, Bucket=bucket, Key=key, **parameters | upload)
            try:
                reply = await (self._unless_stalled(answer, upload["Body"], path) if upload else answer)
            except OSError as error:
                status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                if status >= 500 or _code(error) == "RequestTimeout":  # The client gives up after three tries.
                    raise status_error(max(status, 500), str(error), self.url_of(path)) from error
                raise
            except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError) as error:
                raise ConnectionError(errno.EIO, str(error), self.url_of(path)) from error
            if "Body" in reply:
                try:
                    with contextlib.closing(reply["Body"]) as body:
                        reply["Body"] = await body.read()
                except (*_BROKEN_REPLY, TimeoutError) as error:
                    raise ConnectionError(
                        errno.ECONNRESET, f"the reply broke off ({error})", self.url_of(path)
                    ) from error
            return reply

        try:
            return retrying(self.run, call)
        except OSError as error:
            if _code(error) in ("PreconditionFailed", "412", "ConditionalRequestConflict"):
                raise PreconditionFailed from None
            if type(error) in (FileNotFoundError, PermissionError) and error.filename is None:
                number = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EACCES
                raise type(error)(number, str(error), self.url_of(path)) from error
            raise

    async def _call_once(self, method: str, **parameters: Any) -> Any:
        """Not through s3fs's own retries, which send a body again from where the last try stopped reading it."""
        await self.fs.set_session()
        function = getattr(await self.fs.get_s3(parameters["Bucket"]), method)
        try:
            return await function(**self.fs._get_s3_method_kwargs(function, **parameters))
        except botocore.exceptions.ClientError as error:
            raise translate_boto_error(error) from error

    async def _unless_stalled(self, answer: Awaitable[Any], body: io.BytesIO, path: str) -> Any:
        """The client's read timeout starts only once a body is sent, so a server that takes none would hang it."""
        patience = 2 * (self.fs.config_kwargs.get("read_timeout") or self.fs.read_timeout)
        task, position = asyncio.ensure_future(answer), None
        while not (await asyncio.wait([task], timeout=patience))[0]:
            if body.tell() == position:
                task.cancel()
                raise ConnectionError(errno.ETIMEDOUT, "the upload makes no progress", self.url_of(path))
            position = body.tell()
        return task.result()

    def split(self, path: str) -> tuple[str, str]:
        bucket, key = self.fs._find_bucket_key(path)  # split_path would cut a key at "?versionId=".
        return bucket, key

    def stat(self, location: Location) -> FileInfo:
        if not self.split(location.path)[1]:
            raise IsADirectoryError(errno.EISDIR, "is a bucket", location.url)
        try:  # A small GET costs what a HEAD does, and brings the bytes that are wanted next.
            reply = self.request("get_object", location.path, Range=f"bytes=0-{EDGE - 1}")
        except OSError as error:
            if _code(error) not in ("InvalidRange", "416"):  # An empty object has no first byte.
                raise
            reply = self.request("head_object", location.path)
        size = total_size(reply.get("ContentRange", "")) or reply["ContentLength"]
        return FileInfo(size, reply["ETag"].strip('"'), reply.get("Body"))

    def listed(self, details: dict[str, Any]) -> FileInfo | None:
        return FileInfo(details["size"], details["ETag"].strip('"')) if details.get("ETag") else None

    def read(self, source: Source, start: int, stop: int) -> bytes:
        span = f"bytes={start}-{stop - 1}"
        try:
            reply = self.request("get_object", source.location.path, Range=span, IfMatch=_etag(source.info))
        except OSError as error:
            if isinstance(error, PreconditionFailed) or _code(error) in ("InvalidRange", "416"):
                raise source.changed() from None
            raise
        if reply["ETag"].strip('"') != source.info.version:  # Not every S3 server honours the condition.
            raise source.changed()
        data: bytes = reply["Body"]
        return data

    def stage(self, location: Location, expect: Expect, traits: Traits) -> Stage:
        return _Upload(self, location, expect)

    def remove(self, location: Location, only: FileInfo | None = None) -> None:
        with contextlib.suppress(FileNotFoundError, PreconditionFailed):
            self.request("delete_object", location.path, **_condition(only or "anything"))
        self.forget(location.path)

    def identity(self, path: str) -> Hashable:
        return S3Store, self.fs.endpoint_url or self.fs.client_kwargs.get("endpoint_url"), path


class _Upload(ObjectStage):
    """One PUT for a small object, and otherwise a multipart upload whose parts go up, or are copied, concurrently."""

    def __init__(self, store: S3Store, location: Location, expect: Expect) -> None:
        super().__init__(store, location, expect)
        self._store = store
        self._buffer: list[memoryview] = []
        self._buffered = 0
        self._creation: Future[Any] | None = None
        self._transfers: Pipeline[dict[str, Any]] = Pipeline(_BYTES_IN_FLIGHT // SMALLEST_PART)
        self._parts: list[dict[str, Any]] = []
        self._next_part = 1

    def write(self, data: Buffer) -> None:
        view = memoryview(data)
        while view:
            room = part_size(self._next_part) - self._buffered
            self._buffer.append(view[:room])
            self._buffered += len(self._buffer[-1])
            view = view[room:]
            if self._buffered == part_size(self._next_part):
                self._send_buffer()

    def copy(self, source: Source, start: int, stop: int) -> None:
        # Only the last part may be small, so bytes already waiting are made up to a whole part first.
        top_up = part_size(self._next_part) - self._buffered if self._buffered else 0
        if source.location.store.identity("") != self._store.identity("") or not self._may_read(source):
            top_up = stop - start
        super().copy(source, start, min(stop, start + top_up))
        start += top_up
        while stop - start >= (least := part_size(self._next_part)):
            size = max(least, COPIED_PART)
            size = size if stop - start - size >= least else min(stop - start, LARGEST_PART)
            self._push(self._copy_part, source, start, start + size)
            start += size
        super().copy(source, start, stop)

    def finish(self) -> None:
        if self._creation:
            if self._buffered:
                self._send_buffer()
            self._parts += self._transfers.drain()
            self._transfers.close()
            _uploading.discard(self)

    def abort(self) -> None:
        self._transfers.close()  # A part that landed after the abort would be kept, and billed.
        _uploading.discard(self)
        creation, self._creation, self._buffer = self._creation, None, []
        if creation and not creation.exception():
            with contextlib.suppress(FileNotFoundError):
                self._request("abort_multipart_upload", UploadId=creation.result()["UploadId"])

    def _publish(self) -> Hashable:
        if self._creation:  # An upload completes only once, so it needs no pin.
            upload = {"UploadId": self._creation.result()["UploadId"], "MultipartUpload": {"Parts": self._parts}}
            reply = self._request("complete_multipart_upload", **upload, **_condition(self.expect))
        else:
            content = {"Body": b"".join(self._buffer), "Metadata": self._metadata()}
            reply = self._pinned(lambda expect: self._request("put_object", **content, **_condition(expect)))
        self._creation, self._buffer = None, []
        return str(reply["ETag"].strip('"'))

    def _published(self) -> tuple[str, Hashable]:
        reply = self._request("head_object")
        metadata = {key.lower(): value for key, value in reply["Metadata"].items()}
        return metadata.get(WRITE_IDS, ""), reply["ETag"].strip('"')

    def _may_read(self, source: Source) -> bool:
        """The server copies with our credentials, so they must be those that opened the source."""
        store = source.location.store
        return isinstance(store, S3Store) and store.fs.storage_options == self._store.fs.storage_options

    def _send_buffer(self) -> None:
        body, self._buffer, self._buffered = b"".join(self._buffer), [], 0
        self._push(self._upload_part, body)

    def _push(self, transfer: Any, *arguments: Any) -> None:
        if self._creation is None:
            # On a thread, where Ctrl-C cannot come between the request and our learning the upload's id.
            creator = Workers(1)
            self._creation = creator.submit(self._request, "create_multipart_upload", Metadata=self._metadata())
            creator.shutdown(wait=False)
        self._transfers.push(transfer, self._creation, self._next_part, *arguments)
        _uploading.add(self)
        allowed = max(2, _BYTES_IN_FLIGHT // len(_uploading) // part_size(self._next_part))
        self._next_part += 1
        self._parts += self._transfers.drain(keep=allowed)

    def _upload_part(self, creation: Future[Any], number: int, body: bytes) -> dict[str, Any]:
        upload = creation.result()
        reply = self._request("upload_part", UploadId=upload["UploadId"], PartNumber=number, Body=body)
        return _part(upload, number, reply)

    def _copy_part(self, creation: Future[Any], number: int, source: Source, start: int, stop: int) -> dict[str, Any]:
        upload, (bucket, key) = creation.result(), self._store.split(source.location.path)
        # S3 takes a range only from a source above 5 MB, and a whole source needs none.
        span = {} if stop - start == source.size else {"CopySourceRange": f"bytes={start}-{stop - 1}"}
        part = {
            "UploadId": upload["UploadId"],
            "PartNumber": number,
            "CopySource": {"Bucket": bucket, "Key": key},
            **span,
        }
        try:
            reply = self._request("upload_part_copy", **part, CopySourceIfMatch=_etag(source.info))
        except PreconditionFailed:
            # SeaweedFS also refuses the right ETag of an object that was made by copying, so look for ourselves.
            _require_unchanged(source)
            reply = self._request("upload_part_copy", **part)
            _require_unchanged(source)
        return _part(upload, number, reply["CopyPartResult"])

    def _metadata(self) -> dict[str, str]:
        return {**self._store.fs.s3_additional_kwargs.get("Metadata", {}), **self.metadata}

    def _request(self, method: str, **parameters: Any) -> Any:
        return self._store.request(method, self.location.path, **parameters)


def _require_unchanged(source: Source) -> None:
    if not (found := source.location.find()) or found.version != source.info.version:
        raise ConflictError(source.location.url, "someone else changed the file while it was copied") from None


def _part(upload: dict[str, Any], number: int, reply: dict[str, Any]) -> dict[str, Any]:
    """A part as the completion lists it, with its checksum if the user asked for one."""
    checksum = f"Checksum{upload.get('ChecksumAlgorithm')}"
    return {"PartNumber": number, **{key: reply[key] for key in ("ETag", checksum) if key in reply}}


def _condition(expect: Expect) -> dict[str, str]:
    return {} if expect == "anything" else {"IfNoneMatch": "*"} if expect == "absent" else {"IfMatch": _etag(expect)}


def _etag(info: FileInfo) -> str:
    return f'"{info.version}"'


def _code(error: BaseException) -> str | None:
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code
