"""Stored files back out of their records: all of them in turn, or any range of one."""

import functools
import io
import os
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from fastcrc.crc32 import iscsi as crc32c

from tfrfs.errors import ConflictError
from tfrfs.format.frames import Block
from tfrfs.read.listing import Sources
from tfrfs.read.reader import Reader
from tfrfs.read.stream import read_blocks
from tfrfs.storage.resolve import StorageOptions
from tfrfs.uploads.stored import PART_SIZE, StoredRecord, name_bytes, records_in
from tfrfs.uploads.streams import FileStream


class StoredFile:
    """One file, known by its `last` record, which is at `position` in `reader`.

    Every other part is full, so a part's place follows from its number. A file of one record needs no reader.
    """

    def __init__(self, last: StoredRecord, position: int = 0, reader: Reader | None = None) -> None:
        self.filename, self.content_type = last.filename, last.content_type
        self._last, self._reader, self._full_parts = last, reader, last.part or 0
        self.first = position - self._full_parts
        if last.part is not None and not last.only("last_part", int):
            raise last.lacks(self.filename, last.part + 1)
        if not 0 <= self.first <= position:
            raise last.lacks(self.filename, 0)
        self._tail: bytes = last.only("data" if last.part is None else "part_data", bytes)
        self.size = self._full_parts * PART_SIZE + len(self._tail)
        self._latest = -1, 0  # A part's number and running CRC, so that reads which follow on are checked as one.

    @classmethod
    def ending_at(cls, reader: Reader, position: int) -> "StoredFile":
        return cls(record_at(reader, position), position, reader)

    @classmethod
    def named(cls, reader: Reader, filename: str) -> "StoredFile | None":
        """The last file that was stored under exactly this name."""
        if (found := reader.by("filename").last(name_bytes(filename))) is None:
            return None
        position, record = found
        return cls(StoredRecord.parse(record, repr(reader), position), position, reader)

    @property
    def checksum(self) -> int:
        """The CRC-32C of the content."""
        return crc32c(self._tail) if self._last.part is None else int(self._last.only("crc32c", int))

    def pieces(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        """A range of the content. Only the parts that hold it are fetched."""
        stop = self.size if stop is None else min(stop, self.size)
        if self._last.part is None:
            yield self._tail[start:stop]
        elif start < stop:
            for number, record in enumerate(self._parts(start // PART_SIZE, -(-stop // PART_SIZE)), start // PART_SIZE):
                offset = number * PART_SIZE
                yield self._checked(record, number)[max(0, start - offset) : stop - offset]

    def _parts(self, start: int, stop: int) -> Iterator[StoredRecord]:
        if start < self._full_parts:
            assert self._reader is not None
            yield from records_in(self._reader[self.first + start : self.first + min(stop, self._full_parts)].blocks())
        if stop > self._full_parts:
            yield self._last

    def _checked(self, record: StoredRecord, number: int) -> bytes:
        latest, crc = self._latest if number else (-1, 0)
        data, crc = record.part_of(self.filename, number, crc if latest == number - 1 else None)
        if len(data) > PART_SIZE or (len(data) < PART_SIZE and record is not self._last):
            raise record.error(f"part {number} of {self.filename!r} has {len(data):,} bytes, and not {PART_SIZE:,}")
        self._latest = number, crc
        return data


class RetrievedStream(FileStream):
    """A file from `stored_files`. `locate` gives it for random access, or None if its source can be read only once."""

    def __init__(self, first: StoredRecord, pieces: Iterator[bytes], locate: Callable[[], StoredFile | None]) -> None:
        super().__init__(pieces, first.filename, first.content_type)
        self.locate = locate


def stored_files(
    src: Sources | Reader, *, storage_options: StorageOptions = None, filesystem: Any = None
) -> Iterator[FileStream]:
    """Each file that `ingest` or `tfrfs pack` stored in `src`, as a stream. Taking one closes the one before.

    `src` is anything that `tfrfs.read` takes, or a `Reader` or a slice of one. A part that is missing, out of order or
    from another file raises `ExampleError`.
    """
    if isinstance(src, Reader):
        return _files_in(src.blocks(), lambda: src)
    blocks = read_blocks(src, storage_options=storage_options, filesystem=filesystem)
    names = src if isinstance(src, list | tuple) else [src]
    if all(isinstance(name, str | os.PathLike) for name in names):
        return _files_in(blocks, lambda: Reader(src, storage_options=storage_options, filesystem=filesystem))
    return _files_in(blocks, None)


def record_at(reader: Reader, position: int) -> StoredRecord:
    return StoredRecord.parse(reader[position], repr(reader), position)


def _files_in(blocks: Iterable[Block], open_reader: Callable[[], Reader] | None) -> Iterator[FileStream]:
    records = enumerate(records_in(blocks))
    for position, record in records:
        pieces = iter([record.only("data", bytes)]) if record.part is None else _parts_from(record, records)
        file = RetrievedStream(record, pieces, functools.partial(_starting_at, record, position, open_reader))
        yield file
        file.skip()


def _parts_from(record: StoredRecord, following: Iterator[tuple[int, StoredRecord]]) -> Iterator[bytes]:
    filename, number, crc = record.filename, 0, 0
    while True:
        data, crc = record.part_of(filename, number, crc)
        yield data
        if record.only("last_part", int):
            return
        number += 1
        if (upcoming := next(following, None)) is None:
            raise record.lacks(filename, number)
        record = upcoming[1]


def _starting_at(first: StoredRecord, position: int, open_reader: Callable[[], Reader] | None) -> StoredFile | None:
    """A first part does not say how many follow, so the last is found by doubling steps and then by halving them."""
    if first.part is None:
        return StoredFile(first)
    try:
        reader = open_reader and open_reader()
    except io.UnsupportedOperation:  # A named pipe, or a web server that has no ranges.
        return None
    if reader is None:
        return None
    expected = first.part_of(first.filename, 0, 0)
    if position >= len(reader) or record_at(reader, position).part_of(first.filename, 0, 0) != expected:
        raise ConflictError(first.url, "the file was replaced while it was being read: open it again")

    def is_past_end(part: int) -> bool:
        return position + part >= len(reader) or record_at(reader, position + part).part != part

    bound = 1
    while not is_past_end(bound):
        bound *= 2
    count = bisect_left(range(bound), True, lo=bound // 2 + 1, key=is_past_end)
    last = record_at(reader, position + count - 1)
    last.part_of(first.filename, count - 1, None)
    return StoredFile(last, position + count - 1, reader)
