"""Bytes of a shard's uncompressed stream by offset, in each way that a shard can be laid out."""

import contextlib
import itertools
import mmap
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from tfrfs.format import chunks, members
from tfrfs.format.codecs import Decompression
from tfrfs.format.frames import OVERHEAD, Buffer, Offsets, count_sound, find_frames, offsets_of
from tfrfs.format.index import Index, Layout
from tfrfs.format.window import PieceWindow, Window
from tfrfs.index.building import LONGEST_RESTART_SPAN
from tfrfs.index.scan import window_on
from tfrfs.storage.base import Source

HELD_WHOLE = 8 << 20  # A sequential shard up to this size stays inflated, so that any order of reads is quick.


class Mismatch(Exception):
    """The stream cannot be had from `offset` on. `stale` if the index is to blame, rather than the shard."""

    def __init__(self, offset: int, reason: str, stale: bool = False) -> None:
        self.offset, self.reason, self.stale = offset, reason, stale


class PlainAccess:
    """Also the interface of the others. Ranges are ascending and do not overlap."""

    def __init__(self, source: Source, index: Index, max_record_size: int) -> None:
        self.source, self.index = source, index
        self._max_record_size = max_record_size
        self._remote = source.location.store.concurrency > 1

    def read(self, start: int, stop: int) -> Buffer:
        return self.source.read(start, stop)

    def file_ranges(self, starts: Offsets, stops: Offsets) -> tuple[Offsets, Offsets]:
        """The bytes of the file that each range needs."""
        return starts, stops

    @contextlib.contextmanager
    def gather(self, starts: Offsets, stops: Offsets) -> Iterator[tuple[bytes | mmap.mmap, Offsets]]:
        """A buffer that holds all the ranges, and where each starts in it. A remote store gets one request."""
        with self.source.mapped() as mapped:
            if mapped is not None:
                yield mapped, starts
            elif self._remote:
                yield self.source.read(starts.item(0), stops.item(-1)), starts - starts[0]
            else:
                yield b"".join(map(self.read, starts.tolist(), stops.tolist())), offsets_of(stops - starts)[:-1]


class ChunkAccess(PlainAccess):
    def __init__(self, source: Source, index: Index, max_record_size: int) -> None:
        super().__init__(source, index, max_record_size)
        self._offsets = index.chunk_offsets.data  # Indexing a memoryview is twice as fast as indexing an array.
        self._last: tuple[int, int, Buffer] = (-1, 0, b"")

    def read(self, start: int, stop: int) -> Buffer:
        chunk = bisect_right(self._offsets, start) - 1
        base, end = self._offsets[chunk], self._offsets[chunk + 1]
        if stop > end:
            return bytearray().join(self._pieces([start], [stop], one_read=True))
        packed = self.source.read(*self.index.chunk_range(chunk))
        last, last_stop, raw = self._last
        if last != chunk or len(raw) < stop - base:
            # Inflating stops at the record's end, unless reads go in order and will want the rest.
            raw = self._inflate(chunk, packed, (end if last == chunk or last_stop == start else stop) - base, start)
        else:
            self._check(chunk, packed, start)
        self._last = chunk, stop, raw if len(raw) <= HELD_WHOLE else b""
        return memoryview(raw)[start - base : stop - base]

    def file_ranges(self, starts: Offsets, stops: Offsets) -> tuple[Offsets, Offsets]:
        offsets, positions = self.index.chunk_offsets, self.index.chunk_starts
        return positions[offsets.searchsorted(starts, "right") - 1], positions[offsets.searchsorted(stops)]

    @contextlib.contextmanager
    def gather(self, starts: Offsets, stops: Offsets) -> Iterator[tuple[bytes | mmap.mmap, Offsets]]:
        yield b"".join(self._pieces(starts.tolist(), stops.tolist(), self._remote)), offsets_of(stops - starts)[:-1]

    def _pieces(self, starts: list[int], stops: list[int], one_read: bool) -> Iterator[Buffer]:
        offsets, cuts = self._offsets, []
        for start, stop in zip(starts, stops, strict=True):
            chunk = bisect_right(offsets, start) - 1
            while start < stop:
                end = min(stop, offsets[chunk + 1])
                cuts.append((chunk, start - offsets[chunk], end - offsets[chunk]))
                start, chunk = end, chunk + 1
        base = self.index.chunk_range(cuts[0][0])[0]
        fetched = memoryview(self.source.read(base, self.index.chunk_range(cuts[-1][0])[1])) if one_read else None
        for chunk, group in itertools.groupby(cuts, itemgetter(0)):
            wanted, (start, stop) = list(group), self.index.chunk_range(chunk)
            packed = fetched[start - base : stop - base] if fetched else self.source.read(start, stop)
            raw = self._inflate(chunk, packed, wanted[-1][2], offsets[chunk] + wanted[0][1])
            for _, start, stop in wanted:
                yield raw[start:stop]  # A copy, or else each small record would keep a whole chunk alive.

    def _inflate(self, chunk: int, packed: Buffer, size: int, offset: int) -> Buffer:
        self._check(chunk, packed, offset)
        if size > self._max_record_size + OVERHEAD + LONGEST_RESTART_SPAN:
            raise Mismatch(offset, f"claims a chunk of {size:,} bytes, which max_record_size does not allow", True)
        try:
            raw = chunks.unpack(self.index, chunk, packed, size)
        except (*chunks.INFLATE_ERRORS, ValueError):
            raw = b""
        if len(raw) != size:
            raise Mismatch(offset, "gives a chunk that does not inflate to its stated size", stale=True)
        return raw

    def _check(self, chunk: int, packed: Buffer, offset: int) -> None:
        if crc32c(packed) == self.index.chunk_crcs.item(chunk):
            return
        if self._looks_replaced(chunk, packed):
            raise Mismatch(offset, "gives another checksum for the chunk, so the shard has changed", stale=True)
        start, stop = self.index.chunk_range(chunk)
        raise Mismatch(offset, f"the compressed chunk at bytes {start:,} to {stop:,} of the file fails its checksum")

    def _looks_replaced(self, chunk: int, packed: Buffer) -> bool:
        """Whether the bytes are other sound data, rather than this chunk with damage."""
        if self.index.summary.layout is Layout.MEMBERS:
            member = members.parse_member(packed)
            if member.size != len(packed) if member else packed[:2] != b"\x1f\x8b":
                return True
        size = min(self._offsets[chunk + 1] - self._offsets[chunk], LONGEST_RESTART_SPAN)
        try:
            raw = np.frombuffer(bytearray(chunks.unpack(self.index, chunk, packed, size)), np.uint8)
        except (*chunks.INFLATE_ERRORS, ValueError):
            return False
        offsets = find_frames(raw)
        return offsets.item(count_sound(raw, offsets)) == size


class SequentialAccess(ChunkAccess):
    """Decompresses forward, and starts again to go back."""

    _window: Window | None

    def __init__(self, source: Source, index: Index, max_record_size: int) -> None:
        super().__init__(source, index, max_record_size)
        self._reset()

    def read(self, start: int, stop: int) -> Buffer:
        return next(self._pieces([start], [stop], one_read=True))

    def file_ranges(self, starts: Offsets, stops: Offsets) -> tuple[Offsets, Offsets]:
        return np.zeros_like(starts), np.zeros_like(stops)

    def _pieces(self, starts: list[int], stops: list[int], one_read: bool) -> Iterator[Buffer]:
        if self._pid != os.getpid():
            self._reset()
        pieces = []
        with self._lock:
            window, self._window = self._window, None  # After an error it could stand anywhere.
            if window is None or window.position > starts[0]:
                window = PieceWindow(Decompression(window_on(self.source), str(self.index.summary.codec)).events())
                if self.index.summary.raw_size <= HELD_WHOLE:
                    window.need(self.index.summary.raw_size)
            for start, stop in zip(starts, stops, strict=True):
                if self.index.summary.raw_size > HELD_WHOLE:
                    window.skip(start - window.position)
                if not window.need(stop - window.position):
                    fault = window.fault
                    raise Mismatch(start, fault.reason if fault else "lists more than the shard holds", not fault)
                pieces.append(bytes(window.data[start - window.position : stop - window.position]))
            self._window = window
        return iter(pieces)

    def _reset(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._window = None


def access_for(source: Source, index: Index, max_record_size: int) -> PlainAccess:
    kinds = {Layout.PLAIN: PlainAccess, Layout.SEQUENTIAL: SequentialAccess}
    return kinds.get(index.summary.layout, ChunkAccess)(source, index, max_record_size)
