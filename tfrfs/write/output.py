"""One shard being made, from new blocks and from ranges of other shards. Every write and edit goes through here."""

from bisect import bisect_left
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from tfrfs.errors import ConflictError
from tfrfs.format import members
from tfrfs.format.chunks import Chunk, Envelope, Packing
from tfrfs.format.frames import BLOCK_SIZE, Block, Buffer, offsets_of
from tfrfs.format.index import EDGE, Fingerprint, IndexBuilder, Layout
from tfrfs.index.sidecar import Sidecar, default_location
from tfrfs.parallel import Pipeline, usable_cores
from tfrfs.read.seeker import Seeker
from tfrfs.storage.base import Expect, FileInfo, Location, Source, Stage, after_publishing

_BATCH = BLOCK_SIZE // 2
_HUGE = 8 * BLOCK_SIZE
_MOST_THREADS = 16


class _Packed(NamedTuple):
    data: bytearray
    raw_size: int


class _Members(NamedTuple):
    """Chunks `start` to `stop` of another shard."""

    seeker: Seeker
    start: int
    stop: int


class Output:
    """`add` and `add_stored` in any order, then `finish` and `publish`. After any error, `abort`."""

    def __init__(self, stage: Stage, packing: Packing, sidecar: Sidecar | None) -> None:
        self.stage, self.location = stage, stage.location
        self.published = False
        self.packing, self._sidecar = packing, sidecar
        self._index = IndexBuilder(packing.codec, packing.layout)
        self._encoded_index = b""
        self._size, self._head, self._tail = 0, b"", b""
        self._already_there = 0

        self._open_chunk: list[memoryview] = []
        self._open_size = self._open_records = 0
        self._batch: list[Chunk] = []
        self._batch_size = 0
        self._threads = min(usable_cores(), _MOST_THREADS)
        self._packer: Pipeline[list[_Packed]] = Pipeline(self._threads)
        # The newest members wait here until it is known whether they end the file.
        self._waiting: _Packed | _Members | None = None
        self._envelope = Envelope(packing.codec) if packing.codec and packing.layout is Layout.FLUSHED else None
        if self._envelope:
            self._write(self._envelope.header)

    @property
    def records(self) -> int:
        return self._index.records

    @property
    def raw_size(self) -> int:
        return self._index.raw_size

    def add(self, block: Block) -> None:
        self._index.add_records(block.lengths)
        data = block.data.data
        if self.packing.layout is Layout.PLAIN:
            self._write(data)
            return
        if self._envelope:
            self._envelope.add(data)
        offsets, start = block.offsets.data, 0
        while start < len(block):
            goal = offsets[start] + self.packing.chunk_size - self._open_size
            stop = bisect_left(offsets, goal, start + 1, len(block))
            if offsets[stop] - offsets[stop - 1] >= _HUGE:  # It gets a chunk to itself, so that it is never copied.
                if stop - start > 1:
                    stop, goal = stop - 1, 0
                else:
                    self._pack_everything()
                    self._release(ends_file=False)
                    self._emit(self._pack([Chunk(data[offsets[start] : offsets[stop]], 1)]))
                    start = stop
                    continue
            self._open_chunk.append(data[offsets[start] : offsets[stop]])
            self._open_size += offsets[stop] - offsets[start]
            self._open_records += stop - start
            if offsets[stop] >= goal:
                self._close_chunk()
            start = stop

    def add_stored(self, seeker: Seeker, start: int, stop: int) -> None:
        """Add records of another shard as they are stored there. They must be whole chunks of the same layout."""
        index = seeker.index
        # Copied bytes keep their checksums, but a stale index could put a cut inside a record.
        for number in {start, stop - 1} - {0, index.summary.records - 1}:
            seeker.record(number)
        self._index.add_offsets(index.offsets[start : stop + 1])
        if seeker.layout is Layout.PLAIN:
            self._copy_bytes(seeker.source, index.offsets.item(start), index.offsets.item(stop))
        else:
            self._pack_everything()
            self._release(ends_file=False)
            self._waiting = _Members(seeker, *index.chunk_offsets.searchsorted(index.offsets[[start, stop]]).tolist())

    def extend_in_place(self, seeker: Seeker) -> None:
        """Take a whole shard as the start, when the stage appends to that very file."""
        self._already_there = seeker.source.size
        self.add_stored(seeker, 0, seeker.index.summary.records)

    def finish(self) -> None:
        self._pack_everything()
        self._packer.close()
        if self._envelope:
            self._write(self._envelope.trailer())
        elif self.packing.layout is Layout.MEMBERS and not self.records:
            (empty,) = self.packing.pack([Chunk(b"", 0)])
            members.flag_as_last(empty)
            self._write(empty)
        self._release(ends_file=True)
        self.stage.finish()
        if self._sidecar:
            self._encoded_index = self._index.encode(Fingerprint.of(self._size, self._head, self._tail))

    def publish(self) -> None:
        """Drop the old index, publish the data, publish the index: no crash pairs a shard with another's index."""
        stage = self.stage
        with self.location.store.lock(self.location):
            # Seen before the check, so that a rival who passes it first keeps its own index.
            outdated = self._companions()
            self.location.require(stage.expect)
            for location, info in outdated:
                location.store.remove(location, None if stage.expect == "anything" else info)
            stage.publish()
            self.published = True
            if self._sidecar and (stage.version or not self.location.store.is_remote):
                with after_publishing(self.location, "but not its index, which `tfrfs index` can make"):
                    self._publish_index(self._sidecar.location, stage.version)

    def abort(self) -> None:
        self._packer.close()
        self.stage.abort()

    def _companions(self) -> list[tuple[Location, FileInfo]]:
        """The files that describe the old content, and would be wrong about the new."""
        shard = self.location
        places: list[Location] = []
        if shard.store.has_sidecar(shard):
            places += {default_location(shard), default_location(shard.store.link_target(shard))}
            if shard.store.concurrency == 1 or not isinstance(self.stage.expect, str):
                places.append(shard.beside(f".{shard.name}.crc"))
        if self._sidecar and self._sidecar.location.path and self._sidecar.location not in places:
            places.append(self._sidecar.location)
        return [(place, info) for place in places if (info := Sidecar(place).find()) and info.size is not None]

    def _publish_index(self, location: Location, version: Hashable) -> None:
        """Remote stores have no lock, so there we replace only an index that we saw while the shard was still ours."""
        expect: Expect = "absent" if self.location.store.concurrency > 1 and location.path else "anything"
        for _ in range(6):
            try:
                return location.put([self._encoded_index], expect)
            except (FileExistsError, ConflictError):
                expect = location.find() or "absent"
            except OSError:
                if expect == "anything":
                    raise
                expect = "anything"  # Some S3 servers refuse every condition.
            if self.location.store.stat(self.location).version != version:
                break
        return None

    def _close_chunk(self) -> None:
        pieces = self._open_chunk
        self._batch.append(Chunk(pieces[0] if len(pieces) == 1 else b"".join(pieces), self._open_records))
        self._batch_size += self._open_size
        self._open_chunk, self._open_size, self._open_records = [], 0, 0
        if self._batch_size >= _BATCH:
            keep = min(2 * self._threads, 32 * _BATCH // self._batch_size)  # Fewer, when records are huge.
            self._packer.push(self._pack, self._batch)
            self._batch, self._batch_size = [], 0
            for packed in self._packer.drain(keep):
                self._emit(packed)

    def _pack(self, batch: list[Chunk]) -> list[_Packed]:
        return [
            _Packed(packed, len(chunk.frames)) for packed, chunk in zip(self.packing.pack(batch), batch, strict=True)
        ]

    def _pack_everything(self) -> None:
        if self._open_chunk:
            self._close_chunk()
        last, self._batch, self._batch_size = self._pack(self._batch), [], 0
        for packed in [*self._packer.drain(), last]:
            self._emit(packed)

    def _emit(self, packed: list[_Packed]) -> None:
        if packed and self.packing.layout is Layout.MEMBERS:
            self._release(ends_file=False)
            self._waiting = packed.pop()
        self._write_chunks(packed)

    def _release(self, ends_file: bool) -> None:
        waiting, self._waiting = self._waiting, None
        if isinstance(waiting, _Members):
            (seeker, start, stop), waiting = waiting, None
            index, source = seeker.index, seeker.source
            if ends_file and stop < index.summary.chunks:  # A shard's own last member has the flag already.
                stop -= 1
                seeker.record(int(index.offsets.searchsorted(index.chunk_offsets[stop])))  # Checks the chunk.
                raw_size = index.chunk_offsets.item(stop + 1) - index.chunk_offsets.item(stop)
                waiting = _Packed(bytearray(source.read(*index.chunk_range(stop))), raw_size)
            starts = index.chunk_starts[start : stop + 1]
            placed = starts - starts[0] + self._size
            raw_sizes = np.diff(index.chunk_offsets[start : stop + 1])
            self._index.add_chunks(placed[:-1], placed.item(-1), raw_sizes, index.chunk_crcs[start:stop])
            self._copy_bytes(source, starts.item(0), starts.item(-1))
        if waiting:
            if ends_file:
                members.flag_as_last(waiting.data)
            self._write_chunks([waiting])

    def _write_chunks(self, chunks: list[_Packed]) -> None:
        if chunks:
            packed, raw_sizes = zip(*chunks, strict=True)
            placed = self._size + offsets_of(np.array([len(chunk) for chunk in packed]))
            self._index.add_chunks(placed[:-1], placed.item(-1), raw_sizes, [crc32c(chunk) for chunk in packed])
            self._write(packed[0] if len(packed) == 1 else b"".join(packed))

    def _write(self, data: Buffer) -> None:
        self.stage.write(data)
        self._note(len(data), bytes(data[:EDGE]), bytes(data[-EDGE:]))

    def _copy_bytes(self, source: Source, start: int, stop: int) -> None:
        if start == stop:
            return
        if self._size >= self._already_there:
            self.stage.copy(source, start, stop)
        edge = min(EDGE, stop - start)
        head = b"" if self._size >= EDGE else source.read(start, start + edge) if start else source.head[:edge]
        tail = source.tail[-edge:] if stop == source.size else source.read(stop - edge, stop)
        self._note(stop - start, head, tail)

    def _note(self, size: int, head: bytes, tail: bytes) -> None:
        self._size += size
        self._head = (self._head + head)[:EDGE]
        self._tail = (self._tail + tail)[-EDGE:]
