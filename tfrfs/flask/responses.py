"""From shards, records and stored files to streamed responses."""

import contextlib
import itertools
import re
from collections.abc import Generator, Iterable
from typing import Any
from urllib.parse import quote

from flask import Response
from werkzeug.exceptions import NotFound

from tfrfs.format.chunks import codec_named_by
from tfrfs.storage.base import FileInfo, Location
from tfrfs.storage.resolve import Name, Resolver, StorageOptions
from tfrfs.uploads import PART_SIZE, FileStream, shard_pieces

_BINARY = "application/octet-stream"


def send_shard(
    src: Name, *, download_name: str | None = None, storage_options: StorageOptions = None, filesystem: Any = None
) -> Response:
    """Send one shard's bytes as they are stored, or a 404 if there is none. `src` is a literal name, never a glob."""
    location = Resolver(storage_options, filesystem).locate(src)
    if (info := location.find()) is None:
        raise NotFound("there is no such shard")
    response = _download(_stored_bytes(location, info), download_name or location.name, _BINARY)
    if info.size is not None:
        response.content_length = info.size
    return response


def send_records(records: Iterable[Any], *, download_name: str = "", compression: str | None = "infer") -> Response:
    """Send any iterable of records, such as a slice of a `Reader`, as a shard.

    `compression` is as for `tfrfs.Writer`, and is inferred from `download_name`.
    """
    codec = codec_named_by(download_name) if compression and compression.lower() == "infer" else compression
    return _download(shard_pieces(records, codec), download_name, _BINARY)


def send_stored(file: FileStream) -> Response:
    """Send a file from `stored_files` as a download, under the name and type that it was uploaded with."""
    fits_header = re.fullmatch(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", file.content_type, re.ASCII)
    pieces = (piece for piece in iter(lambda: file.read(PART_SIZE), b""))
    return _download(pieces, file.filename, file.content_type if fits_header else _BINARY)


def _stored_bytes(location: Location, info: FileInfo) -> Generator[bytes, None, None]:
    with contextlib.closing(location.open(info)) as source:
        yield from map(bytes, source.pieces())


def _download(pieces: Generator[bytes, None, None], name: str, content_type: str) -> Response:
    # The first piece is made now, while a failure can still change the status.
    response = Response(itertools.chain([next(pieces, b"")], pieces), content_type=content_type)
    response.call_on_close(pieces.close)
    # Whatever a client uploaded must not run as a page of this site.
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Content-Disposition"] = "attachment"
    if name:
        plain = re.sub(r"[^\w .-]", "_", name, flags=re.ASCII)
        response.headers["Content-Disposition"] += f"; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
    return response
