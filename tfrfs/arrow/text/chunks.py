"""A text file on any back end, compressed or not, as chunks of whole rows that threads can parse apart."""

import codecs
import contextlib
import re
import tempfile
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import numpy as np

from tfrfs.format.codecs import Decompression
from tfrfs.format.detect import detect_codec
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE, Buffer
from tfrfs.format.scan import window_on
from tfrfs.format.window import Fault, PieceWindow, Window
from tfrfs.read.listing import Entry
from tfrfs.storage.fileobject import locate_file_object

CHUNK_SIZE = 1 << 20

_LINES = re.compile(rb".*(?:\n|\r(?=[^\n]))", re.DOTALL)  # A carriage return at the very end may be half of a line end.


class Line(NamedTuple):
    url: str
    number: int

    def __str__(self) -> str:
        return f"{self.url}: line {self.number}"


class Chunk(NamedTuple):
    """Whole rows in UTF-8, each with its line end."""

    start: Line
    data: bytes

    def line(self, offset: int) -> Line:
        """The line that is `offset` below the first."""
        return Line(self.start.url, self.start.number + offset)

    def after(self, size: int) -> "Chunk":
        """All but the first `size` bytes."""
        return Chunk(self.line(count_lines(self.data[:size])), self.data[size:])

    def require_utf8(self) -> None:
        try:
            self.data.decode()
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{self.after(error.start).start}: it is not UTF-8: pass --encoding, such as cp1252 or utf-16"
            ) from None


@contextlib.contextmanager
def rereadable(entry: Entry) -> Generator[Entry, None, None]:
    """The same file, at one version. What can be read only once is kept in a temporary file."""
    if not entry.is_stream():
        yield entry
        return
    with tempfile.TemporaryFile() as copy, contextlib.closing(entry.location.open(entry.info)) as source:
        copy.writelines(source.pieces())
        copy.seek(0)
        location = locate_file_object(copy)
        yield entry._replace(location=type(location)(location.store, "", entry.location.url), info=None)


def read_chunks(entry: Entry, encoding: str, rows_end: Callable[[Chunk], int]) -> Generator[Chunk, None, None]:
    """`rows_end` gives the size of the whole rows that some lines start with."""
    url, limit = entry.location.url, entry.max_record_size or DEFAULT_MAX_RECORD_SIZE
    with contextlib.closing(entry.location.open(entry.info)) as source:
        window = window_on(source)
        # Some headings, such as "HKD", start as zlib does.
        if (codec := detect_codec(window)) and not (codec == "zlib" and bytes(window.peek(32)).isascii()):
            window = PieceWindow(Decompression(window, codec).events())
        if codecs.lookup(encoding).name != "utf-8":
            window = PieceWindow(_transcoded(window, encoding))
        if bytes(window.peek(3)) == codecs.BOM_UTF8:
            window.advance(3)
        start, size = Line(url, 1), CHUNK_SIZE
        while (data := window.peek(size)) or window.fault:
            if window.fault:
                raise ValueError(f"{Line(url, start.number + count_lines(bytes(data)))}: {window.fault.reason}")
            is_last = len(data) < size
            if is_last:
                lines = bytes(data) + b"\n" * (data[-1] != ord("\n"))
            else:
                lines = bytes(data[: match.end() if (match := _LINES.match(data)) else 0])
            if end := rows_end(Chunk(start, lines)):
                yield Chunk(start, rows := lines[:end])
                window.advance(min(end, len(data)))
                start, size = Line(url, start.number + count_lines(rows)), CHUNK_SIZE
            elif is_last:
                raise ValueError(f"{start}: a quote is never closed: if quotes are plain text, pass --no-quotes")
            elif size > limit:
                raise ValueError(f"{start}: the row does not end within {limit:,} bytes: see --max-record-size")
            else:
                size = min(4 * size, limit + 1)


def count_lines(data: bytes) -> int:
    feeds = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # Far quicker than `count`.
    return feeds + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _transcoded(window: Window, encoding: str) -> Generator[list[Buffer] | Fault, None, None]:
    def pieces() -> Iterable[bytes]:
        while piece := bytes(window.peek(CHUNK_SIZE)):
            window.advance(len(piece))
            yield piece

    try:
        for text in codecs.iterdecode(pieces(), encoding):
            yield [text.encode()]
    except UnicodeDecodeError as error:
        yield [error.object[: error.start].decode(error.encoding, "replace").encode()]
        yield Fault(f"it is not {encoding}: {error.reason}")
    if window.fault:
        yield window.fault
