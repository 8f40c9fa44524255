"""HTTP's byte ranges: asking for one, and checking that the reply is what was asked for."""

import errno
import re
from collections.abc import Mapping

from tfrfs.storage.retry import TransientError

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)", re.IGNORECASE)


def span(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"


def stated_size(headers: Mapping[str, str]) -> int | None:
    """The size of the whole file, if Content-Range gives it."""
    match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    return int(match[3]) if match and match[3] else None


def check_range(status: int, headers: Mapping[str, str], length: int, start: int, stop: int, url: str) -> None:
    """Raise unless a reply with a body of `length` bytes holds just this range."""
    stated = headers.get("Content-Range", "")
    if status == 206 and (match := _CONTENT_RANGE.fullmatch(stated)) and match[1]:
        is_right = (int(match[1]), int(match[2]) + 1) == (start, stop)
    else:
        is_right = status == 200 and start == 0
    if not is_right or length != stop - start:
        reason = f"asked for {span(start, stop)}, and got HTTP {status} with {length:,} bytes as {stated[:80]!r}"
        raise TransientError(errno.EIO, reason, url)
