"""Checked records by number from one shard whose index is loaded."""

from collections.abc import Iterator

import numpy as np

from tfrfs.errors import BadIndexError, CorruptError, TFRecordError
from tfrfs.format.detect import repaired_length
from tfrfs.format.frames import BLOCK_SIZE, OVERHEAD, Block, Offsets, count_sound, payload_of, pick, stated_length
from tfrfs.format.index import Index, Layout
from tfrfs.format.parser import bad_frame, too_large
from tfrfs.index.sidecar import Sidecar
from tfrfs.parallel import usable_cores
from tfrfs.read.frame_access import Mismatch, access_for
from tfrfs.storage.base import Source

_NEAR = 128 << 10  # Fetching a gap of this size costs less than another request.
_LARGEST_REQUEST = 4 << 20
_FEW = 12  # Up to this many, single reads beat NumPy's cost per call.


class Seeker:
    def __init__(self, source: Source, index: Index, sidecar: Sidecar | None, max_record_size: int) -> None:
        self.source, self.index = source, index
        self.layout = index.summary.layout
        self.remote = source.location.store.concurrency > 1
        self._sidecar, self._max_record_size = sidecar, max_record_size
        self._largest_frame = max_record_size + OVERHEAD
        self._access = access_for(source, index, max_record_size)
        self._offsets = index.offsets.data
        self._read = source.read if self.layout is Layout.PLAIN else lambda *span: bytes(self._access.read(*span))

    def fresh(self, source: Source | None = None) -> "Seeker":
        """Another seeker on the same index, with a reading position of its own."""
        return Seeker(source or self.source, self.index, self._sidecar, self._max_record_size)

    def record(self, number: int) -> bytes:
        start, stop = self._offsets[number], self._offsets[number + 1]
        if stop - start > self._largest_frame:
            raise self._oversized(number)
        try:
            frame = self._read(start, stop)
        except Mismatch as mismatch:
            raise self._explain(mismatch) from None
        payload = payload_of(frame)
        if payload is None:
            raise self._unsound(number, frame)
        return payload

    def plan(self, numbers: Offsets) -> list[Offsets]:
        """Split ascending record numbers into jobs for `take` that can run at once: remotely, one request each."""
        if self.remote:
            offsets = self.index.offsets
            return np.split(numbers, merge_ranges(*self._access.file_ranges(offsets[numbers], offsets[numbers + 1])))
        if self.layout in (Layout.PLAIN, Layout.SEQUENTIAL) or len(numbers) < 4 * _FEW:
            return [numbers]
        return np.array_split(numbers, min(usable_cores(), len(numbers) // (2 * _FEW)))

    def take(self, numbers: Offsets) -> list[bytes]:
        if len(numbers) <= (1 if self.remote else _FEW):
            return [self.record(number) for number in numbers.tolist()]
        starts, stops = self.index.offsets[numbers], self.index.offsets[numbers + 1]
        sizes = stops - starts
        if sizes.max() > self._largest_frame:
            raise self._oversized(numbers.item(sizes.argmax()))
        try:
            with self._access.gather(starts, stops) as (data, places):
                payloads, bad = pick(data, places, places + sizes)
                frame = b"" if bad is None else data[places[bad] : places[bad] + sizes[bad]]
        except Mismatch as mismatch:
            raise self._explain(mismatch) from None
        if bad is not None:
            raise self._unsound(numbers.item(bad), frame)
        return payloads

    def spans(self, start: int, stop: int, size: int | None = None) -> Iterator[tuple[int, int]]:
        """Cut a run of records into runs of about `size` uncompressed bytes, at the ends of chunks."""
        offsets, chunk_offsets = self.index.offsets, self.index.chunk_offsets
        size = size or (_LARGEST_REQUEST if self.remote else BLOCK_SIZE)
        while start < stop:
            goal = self._offsets[start] + size
            if self.index.summary.chunks:
                goal = chunk_offsets.item(min(int(chunk_offsets.searchsorted(goal)), len(chunk_offsets) - 1))
            end = min(stop, int(offsets.searchsorted(goal)))
            yield start, end
            start = end

    def block(self, start: int, stop: int) -> Block:
        offsets = self.index.offsets[start : stop + 1] - self._offsets[start]
        if offsets[-1] > self._largest_frame and (sizes := np.diff(offsets)).max() > self._largest_frame:
            raise self._oversized(start + int((sizes > self._largest_frame).argmax()))
        try:
            frames = self._access.read(self._offsets[start], self._offsets[stop])
        except Mismatch as mismatch:
            raise self._explain(mismatch) from None
        data = np.frombuffer(frames if isinstance(frames, bytearray) else bytearray(frames), np.uint8)
        sound = count_sound(data, offsets)
        if sound < stop - start:
            raise self._unsound(start + sound, data[offsets[sound] : offsets[sound + 1]].tobytes())
        return Block(data, offsets, self.source.location.url, start)

    def _oversized(self, number: int) -> TFRecordError:
        length = self._offsets[number + 1] - self._offsets[number] - OVERHEAD
        return self._explain(Mismatch(self._offsets[number], too_large(length, self._max_record_size)))

    def _unsound(self, number: int, frame: bytes) -> TFRecordError:
        view, expected = memoryview(frame), len(frame) - OVERHEAD
        length = stated_length(view)
        is_damage = expected in (length, repaired_length(view)) or (length is None and not frame[:12].strip(b"\0"))
        if is_damage:
            return self._explain(Mismatch(self._offsets[number], bad_frame(view)))
        found = "no record starts (the shard has changed, or is damaged)" if length is None else f"one has {length:,}"
        return self._explain(
            Mismatch(self._offsets[number], f"gives a record of {expected:,} bytes where {found}", True)
        )

    def _explain(self, mismatch: Mismatch) -> TFRecordError:
        location = self.source.location
        number = int(self.index.offsets.searchsorted(mismatch.offset, "right")) - 1
        if not mismatch.stale:
            return CorruptError(location.url, number, self._offsets[number], mismatch.reason)
        if self._sidecar:
            return self._sidecar.error(location, mismatch.reason, number, self._offsets[number])
        reason = f"the index made on opening it {mismatch.reason}; open it again"
        return BadIndexError(location.url, reason, number, self._offsets[number])


def merge_ranges(starts: Offsets, stops: Offsets) -> list[int]:
    """Where to split ascending ranges so that each group is worth one request."""
    splits, opening, reach = [], starts.item(0), stops.item(0)
    for place, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        if start - reach > _NEAR or (stop > reach and stop - opening > _LARGEST_REQUEST):
            splits.append(place)
            opening = start
        reach = stop
    return splits
