"""A whole compressed file as a stream of uncompressed pieces, with a `Fault` wherever something is missing."""

import contextlib
import re
from array import array
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from tfrfs.format import deflating, members
from tfrfs.format.chunks import FLUSH_MARK, LARGEST_CHUNK_SIZE, STREAM_HEADERS
from tfrfs.format.decompressors import (
    LONGEST_MAGIC,
    MAGICS,
    Damaged,
    Decompressor,
    Inflater,
    Truncated,
    decompressor_for,
    rescue,
)
from tfrfs.format.deflating import TRAILER_SIZES
from tfrfs.format.flushed import marked_chunks
from tfrfs.format.frames import BLOCK_SIZE, Buffer, Offsets
from tfrfs.format.index import MOST_INFLATION, Layout
from tfrfs.format.members import MEMBER_HEADER, Member
from tfrfs.format.window import Fault, Window
from tfrfs.parallel import ordered_map, usable_cores

Events: TypeAlias = Generator[Sequence[Buffer] | Fault, None, None]

_LARGEST_WHOLE = 2 * LARGEST_CHUNK_SIZE  # Members up to this size are inflated in one call, and larger ones in steps.
_MOST_THREADS = 8
_LEAST_AHEAD = 8  # With fewer batches, the threads run dry while the consumer waits for a core.
_NONZERO = re.compile(rb"[^\0]")
_DEFLATE_RESUMES = {"gzip": re.compile(rb"\x1f\x8b\x08|\0\0\xff\xff"), "zlib": re.compile(rb"\0\0\xff\xff")}


@dataclass
class Anatomy:
    """What a pass over a file showed of its build."""

    codec: str | None = None
    chunks: "array[int]" = field(default_factory=lambda: array("q"))
    flushed_streams: int = 0
    other_streams: int = 0
    has_members: bool = False
    padded: bool = False

    def columns(self) -> Offsets:
        """Of our own members, or flushed chunks: the starts, sizes, record counts, raw sizes and CRCs."""
        return np.array(self.chunks, np.int64).reshape(-1, 5).T

    @property
    def streams(self) -> int:
        """Those that are not our members."""
        return self.flushed_streams + self.other_streams

    @property
    def layout(self) -> Layout:
        """MEMBERS only if the file keeps every member rule."""
        _, sizes, records, _, _ = self.columns()
        if self.codec is None:
            return Layout.PLAIN
        if self.other_streams or self.padded:
            return Layout.SEQUENTIAL
        if self.flushed_streams:
            return Layout.FLUSHED if self.flushed_streams == 1 and not self.has_members else Layout.SEQUENTIAL
        is_tidy = not (sizes % members.ALIGNMENT).any() and (len(records) == 1 or records.all())
        return Layout.MEMBERS if is_tidy else Layout.SEQUENTIAL


class _Batch(NamedTuple):
    """Members that lie back to back, from byte `start` of the file."""

    start: int
    data: memoryview
    members: list[Member]
    raw_sizes: list[int]


class Decompression:
    """Iterate over `events()`. After a fault it goes on at the next place where the codec can start afresh.

    With `chunk_limit`, the largest record to hold, our single streams are taken chunk by chunk, which is slower.
    Without `read_ahead`, output never waits for input that it does not need.
    """

    def __init__(
        self,
        window: Window,
        codec: str,
        anatomy: Anatomy | None = None,
        chunk_limit: int | None = None,
        read_ahead: bool = True,
    ) -> None:
        self._window, self._codec, self._anatomy, self._chunk_limit = window, codec, anatomy, chunk_limit
        self._may_end, self._most_threads = True, _MOST_THREADS if read_ahead else 1

    def events(self) -> Events:
        window, codec = self._window, self._codec
        while window.need(1):
            header = window.peek(MEMBER_HEADER)
            if codec == "gzip" and (member := members.parse_member(header)):
                yield from self._own_members(member)
            elif self._chunk_limit is not None and bytes(header).startswith(STREAM_HEADERS.get(codec, ())):
                yield from self._flushed_stream(self._chunk_limit)
            elif codec not in MAGICS or MAGICS[codec].match(header):
                if codec == "gzip" and members.has_damaged_fields(header):
                    yield Fault(f"the gzip member header at byte {window.position:,} fails its checksum", 0, 0)
                yield from self._other_stream()
            else:
                yield from self._between_streams(bytes(header))
        if not self._may_end:
            yield Fault(f"truncated between gzip members: the one that ends at byte {window.position:,} is not last")

    def _own_members(self, first: Member) -> Events:
        window, start = self._window, self._window.position
        if self._anatomy:
            self._anatomy.has_members = True
        # Stored members are only copied, which one core does faster than two can hand them over.
        opening = window.peek(min(first.size, _LARGEST_WHOLE))
        threads = min(usable_cores(), self._most_threads) if members.stated_raw_size(opening) > first.size else 1
        inflated = ordered_map(self._inflate_batch, self._batches(), threads, max(_LEAST_AHEAD, 2 * threads))
        with contextlib.closing(inflated) as results:
            for events, seen in results:
                if self._anatomy:
                    self._anatomy.chunks.extend(seen)
                yield from events
        if window.position > start:
            return
        # The first member is too large to hold, or is cut short.
        inflater = Inflater("gzip")
        raw_size = yield from self._decode(inflater)
        stop = start + first.size
        if raw_size is not None and window.position != stop:
            yield Fault(f"the gzip member at byte {start:,} is not of the size that its header states")
        elif raw_size is not None and self._anatomy:
            self._anatomy.chunks.extend([start, first.size, first.records, raw_size, inflater.crc])
        window.skip(stop - window.position)
        self._may_end = first.may_end or raw_size is None

    def _batches(self) -> Iterator[_Batch]:
        window = self._window
        while True:
            found: list[Member] = []
            raw_sizes: list[int] = []
            data, size, work = window.data, 0, 0
            while work < BLOCK_SIZE:
                if len(data) < size + MEMBER_HEADER and not found:
                    data = window.peek(MEMBER_HEADER)
                if not (member := members.parse_member(data, size)) or member.size > _LARGEST_WHOLE:
                    break
                if len(data) < size + member.size and (found or len(data := window.peek(member.size)) < member.size):
                    break
                raw_size = members.stated_raw_size(data[: size + member.size])
                if _LARGEST_WHOLE < raw_size <= MOST_INFLATION * member.size:
                    break
                found.append(member)
                raw_sizes.append(raw_size)
                size, work = size + member.size, work + max(raw_size, member.size)
                data = data if len(found) > 1 else window.data
            if not found:
                return
            self._may_end = found[-1].may_end
            window.advance(size)
            yield _Batch(window.position - size, data[:size], found, raw_sizes)

    def _inflate_batch(self, batch: _Batch) -> tuple[list[Sequence[Buffer] | Fault], list[int]]:
        whole = _inflate_members(batch.data, sum(batch.raw_sizes)) if all(m.is_intact for m in batch.members) else None
        events: list[Sequence[Buffer] | Fault] = [] if whole is None else [[whole]]
        seen, offset = [], 0
        for member, raw_size in zip(batch.members, batch.raw_sizes, strict=True) if not events or self._anatomy else ():
            start, data = batch.start + offset, batch.data[offset : offset + member.size]
            offset += member.size
            seen += [start, member.size, member.records, raw_size, crc32c(data)]
            if whole is None and member.is_intact and (raw := _inflate_members(data, raw_size)) is not None:
                events.append([raw])
            elif whole is None:
                rescued, fault = rescue(data, "gzip", start, raw_size, member.records)
                events += [[rescued], fault]
        return events, seen

    def _flushed_stream(self, limit: int) -> Events:
        anatomy, self._may_end = self._anatomy, True
        if anatomy:
            anatomy.flushed_streams += 1
        yield from marked_chunks(self._window, self._codec, limit, anatomy.chunks.extend if anatomy else lambda _: None)

    def _other_stream(self) -> Events:
        if self._anatomy:
            self._anatomy.other_streams += 1
        self._may_end = True
        if (yield from self._decode(decompressor_for(self._codec))) is None:
            yield from self._resynchronise()

    def _between_streams(self, header: bytes) -> Events:
        window, start = self._window, self._window.position
        if not header[0]:
            # Tape blocking and xz both pad with zeros, and gzip itself accepts them.
            window.seek_pattern(_NONZERO, 1)
            if self._anatomy:
                self._anatomy.padded = True
            if not len(window) or MAGICS[self._codec].match(window.peek(LONGEST_MAGIC)):
                return
        if len(header) < 3 and (b"\x1f\x8b".startswith(header) or header == b"\x78"):
            yield Fault(f"truncated in the {self._codec} header at byte {start:,}")
        else:
            yield Fault(f"trailing bytes after the {self._codec} data, from byte {start:,} of the file")
        self._may_end = True
        window.skip(1)
        yield from self._resynchronise()

    def _resynchronise(self) -> Events:
        window, codec = self._window, self._codec
        if codec not in MAGICS:  # Nothing marks the start of Hadoop's or TensorFlow's blocks.
            window.skip(1 << 62)
            return
        while window.seek_pattern(_DEFLATE_RESUMES.get(codec, MAGICS[codec]), LONGEST_MAGIC):
            if window.data[:4] != FLUSH_MARK:
                return
            window.advance(len(FLUSH_MARK))
            if (yield from self._decode(Inflater("raw"))) is not None:
                window.skip(TRAILER_SIZES[codec])
                return

    def _decode(self, decompressor: Decompressor) -> Generator[Sequence[Buffer] | Fault, None, int | None]:
        """Yield one stream. Return its uncompressed size, or None after a fault."""
        window, start, size = self._window, self._window.position, 0
        try:
            while not decompressor.finished:
                output = decompressor.step(window)
                size += len(output)
                yield [output]
        except Truncated:
            yield Fault(f"truncated: the file ends at byte {window.position:,}, inside its {self._codec} data")
        except Damaged as damage:
            yield [damage.rescued]
            yield Fault(f"damaged {self._codec} data near byte {window.position:,} of the file ({_plainly(damage)})")
            window.skip(start + 1 - window.position)
        else:
            return size
        return None


def _inflate_members(data: Buffer, raw_size: int) -> Buffer | None:
    return None if raw_size > BLOCK_SIZE + _LARGEST_WHOLE else deflating.inflate_members(data, raw_size)


def _plainly(damage: Damaged) -> str:
    return str(damage).replace("incorrect data check", "its checksum is wrong")
