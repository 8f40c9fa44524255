"""From shards, records and stored files to streamed responses."""

from collections.abc import Iterable
from typing import Any

from flask import Response, has_request_context, request

from tfrfs.flask.receiving import refusal
from tfrfs.storage.resolve import Name, Resolver, StorageOptions
from tfrfs.uploads.downloads import Download, Sendable, records_download, shard_download, stored_download
from tfrfs.uploads.replies import reply_with


def send_shard(
    src: Name, *, download_name: str | None = None, storage_options: StorageOptions = None, filesystem: Any = None
) -> Response:
    """Send one shard's bytes as they are stored, or a 404 if there is none. `src` is a literal name, never a glob.

    It honours the request's `Range`, `If-Range`, `If-Match` and `If-None-Match`.
    """
    return _send(shard_download(src, download_name, Resolver(storage_options, filesystem), refusal))


def send_records(records: Iterable[Any], *, download_name: str = "", compression: str | None = "infer") -> Response:
    """Send any iterable of records, such as a slice of a `Reader`, as a shard.

    `compression` is as for `tfrfs.Writer`, and is inferred from `download_name`.
    """
    return _send(records_download(records, download_name, compression))


def send_stored(
    file: Sendable, filename: str | None = None, *, storage_options: StorageOptions = None, filesystem: Any = None
) -> Response:
    """Send a stored file under the name and type that it was uploaded with, honouring ranges as `send_shard` does.

    `file` comes from `stored_files` or the `tfrfs://` filesystem. With a `filename`, it is a source or a `Reader` in
    which to look that name up, and a name or source that is not there is a 404.
    """
    return _send(stored_download(file, filename, storage_options, filesystem, refusal))


def _send(download: Download) -> Response:
    method, header = (request.method, request.headers.get) if has_request_context() else ("GET", lambda name: None)
    reply = reply_with(download, method, header)
    return Response(reply.body, reply.status, reply.headers)
