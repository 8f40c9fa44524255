"""The reply to a request for a download: ranges and preconditions as in RFC 9110, and headers that are safe."""

import contextlib
import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias
from urllib.parse import quote

from tfrfs.uploads.downloads import Download
from tfrfs.uploads.stored import name_bytes

Header: TypeAlias = Callable[[str], str | None]

_STEP = 1 << 20
_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(;[ -~]*)?", re.ASCII)


class Reply(NamedTuple):
    """Closing `body` releases all that the download holds."""

    status: int
    headers: dict[str, str]
    body: Generator[bytes, None, None]


def reply_with(download: Download, method: str, header: Header) -> Reply:
    """`header` gives one of the request's by name. The first piece is fetched now, while a failure can still raise."""
    status, span = _status_and_range(download, method, header)
    headers = {"ETag": etag} if (etag := download.etag) else {}
    if status in (200, 206):
        headers |= _describing(download)
    if status == 206 and span:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{download.size}"
    if status == 416:
        headers["Content-Range"] = f"bytes */{download.size}"
    if span is not None and status != 304:
        headers["Content-Length"] = str(len(span))
    body = _body(download, range(0) if method == "HEAD" else span)
    next(body)
    return Reply(status, headers, body)


def _status_and_range(download: Download, method: str, header: Header) -> tuple[int, range | None]:
    """There is no time of modification, so conditions on dates are ignored, and a date in If-Range never matches."""
    etag, size = download.etag, download.size
    if (wanted := header("If-Match")) and not _lists(wanted, etag):
        return 412, range(0)
    if (held := header("If-None-Match")) and _lists(held.replace("W/", ""), etag):
        return 304 if method in ("GET", "HEAD") else 412, range(0)
    if size is None:
        return 200, None
    asked = _RANGE.fullmatch(header("Range") or "")  # A server may answer several ranges with the whole content.
    if method != "GET" or not asked or not any(asked.groups()) or header("If-Range") not in (None, etag):
        return 200, range(size)
    first, last = (int(number) if number else None for number in asked.groups())
    if first is None:
        span = range(max(0, size - (last or 0)), size)
    else:
        span = range(first, size if last is None else min(size, last + 1))
    return (206, span) if span else (416, range(0))


def _lists(tags: str, etag: str | None) -> bool:
    return not {"*", etag}.isdisjoint(map(str.strip, tags.split(",")))


def _describing(download: Download) -> dict[str, str]:
    """Whatever a client uploaded must not run as a page of this site, nor add a header."""
    disposition, kind = "attachment", download.content_type
    if name := download.name:
        plain = re.sub(r"[^\w .-]", "_", name, flags=re.ASCII)
        exact = quote(name_bytes(name).decode(errors="replace"), safe="")
        disposition += f"; filename=\"{plain}\"; filename*=UTF-8''{exact}"
    return {
        "Content-Type": kind.strip() if _MEDIA_TYPE.fullmatch(kind) else "application/octet-stream",
        "Content-Disposition": disposition,
        "X-Content-Type-Options": "nosniff",
        "Accept-Ranges": "none" if download.size is None else "bytes",
    }


def _body(download: Download, span: range | None) -> Generator[bytes, None, None]:
    """It pauses once it has the first piece, with an empty one: only a generator that has started cleans up."""
    with contextlib.ExitStack() as stack:
        stack.callback(download.close)
        if span is not None and not span:
            yield b""
            return
        pieces = download.pieces(span.start, span.stop) if span else download.pieces(0, None)
        piece = next(stack.enter_context(contextlib.closing(pieces)), None)
        yield b""
        while piece is not None:
            # A server copies all that it is given into its own buffer.
            yield from (piece[at : at + _STEP] for at in range(0, len(piece), _STEP))
            piece = next(pieces, None)
