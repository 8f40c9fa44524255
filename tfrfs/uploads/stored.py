"""Files as Examples: one record for a file that fits, and a run of numbered parts for a larger one."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fastcrc.crc32 import iscsi as crc32c

from tfrfs.errors import ExampleError
from tfrfs.format.example import Features, decode, encode
from tfrfs.format.frames import Block
from tfrfs.read.listing import Sources
from tfrfs.read.reader import Reader
from tfrfs.read.stream import read_blocks
from tfrfs.storage.resolve import StorageOptions
from tfrfs.uploads.streams import FileStream
from tfrfs.write.sink import Sink

LARGEST_WHOLE_FILE = 16 << 20
PART_SIZE = 256 << 10  # Several copies of a part exist at once, and should stay in the CPU's cache.

# Threads that share a writer take turns, since a file's parts must lie together.
_turns: "weakref.WeakKeyDictionary[Sink, threading.Lock]" = weakref.WeakKeyDictionary()


def write_file(writer: Sink, file: FileStream) -> None:
    """Add `file` to `writer` as one Example, or as parts if it is over `LARGEST_WHOLE_FILE`.

    A failure aborts the writer, which may hold some of the parts, and makes its `close` raise.
    """
    names = {"filename": file.filename, "content_type": file.content_type}
    try:
        held: deque[bytes] = deque()
        while len(held) < LARGEST_WHOLE_FILE // PART_SIZE and (piece := file.read(PART_SIZE)):
            held.append(piece)
        whole = not file.peek()
        with _turns.setdefault(writer, threading.Lock()):
            if whole:
                writer.write(encode(names | {"data": b"".join(held.popleft() for _ in range(len(held)))}))
                return
            number, crc, last = 0, 0, False
            while not last:
                data = held.popleft() if held else file.read(PART_SIZE)
                crc, last = crc32c(data, crc), not file.peek()
                writer.write(encode(names | {"part": number, "last_part": last, "crc32c": crc, "part_data": data}))
                number += 1
    except BaseException as error:
        writer.__exit__(type(error), error, error.__traceback__)
        raise


def stored_files(
    src: Sources | Reader, *, storage_options: StorageOptions = None, filesystem: Any = None
) -> Iterator[FileStream]:
    """Each file that `ingest` or `tfrfs pack` stored in `src`, as a stream. Taking one closes the one before.

    `src` is anything that `tfrfs.read` takes, or a `Reader` or a slice of one. A part that is missing, out of order or
    from another file raises `ExampleError`.
    """
    if isinstance(src, Reader):
        return _files_in(_records_in(src.blocks()))
    return _files_in(_records_in(read_blocks(src, storage_options=storage_options, filesystem=filesystem)))


class _Record(NamedTuple):
    features: Features
    url: str
    number: int

    def only(self, name: str, kind: type) -> Any:
        """The single value, bytes or int, of a feature."""
        values = self.features.get(name)
        found = [] if values is None else values if isinstance(values, list) else values.tolist()
        if len(found) != 1 or not isinstance(found[0], kind):
            raise self.error(f"not a stored file: expected one value of type {kind.__name__}", name)
        return found[0]

    def text(self, name: str) -> str:
        try:
            return str(self.only(name, bytes), "utf-8")
        except UnicodeDecodeError:
            raise self.error("not a stored file: expected UTF-8 text", name) from None

    def error(self, reason: str, feature: str | None = None) -> ExampleError:
        return ExampleError(reason, self.url, self.number, feature)


def _records_in(blocks: Iterable[Block]) -> Iterator[_Record]:
    for block in blocks:
        for number, record in enumerate(block.records(), block.first):
            try:
                features = decode(record)
            except ExampleError as error:
                raise ExampleError(error.reason, block.url, number) from None
            yield _Record(features, block.url, number)


def _files_in(records: Iterator[_Record]) -> Iterator[FileStream]:
    for record in records:
        pieces = _parts_from(record, records) if "part" in record.features else iter([record.only("data", bytes)])
        content_type = record.text("content_type") if "content_type" in record.features else ""
        file = FileStream(pieces, record.text("filename"), content_type)
        yield file
        file.skip()


def _parts_from(record: _Record, following: Iterator[_Record]) -> Iterator[bytes]:
    filename, number, crc = record.text("filename"), 0, 0
    while "part" in record.features and record.only("part", int) == number:
        data = record.only("part_data", bytes)
        crc = crc32c(data, crc)
        if record.only("crc32c", int) != crc or record.text("filename") != filename:
            raise record.error(f"part {number} belongs to another file than the {filename!r} before it")
        yield data
        if record.only("last_part", int):
            return
        number += 1
        if (upcoming := next(following, None)) is None:
            break
        record = upcoming
    raise record.error(f"part {number} of {filename!r} is missing or out of order")
