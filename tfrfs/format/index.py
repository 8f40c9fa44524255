"""The bytes of the index sidecar. docs/format.md specifies them."""

import enum
import hashlib
import struct
from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from fastcrc.crc32 import iscsi as crc32c
from numpy.typing import ArrayLike, NDArray

from tfrfs.format.frames import OVERHEAD, Buffer, Offsets, Words, offsets_of

CODECS = (
    *(None, "gzip", "zlib", "bz2", "xz", "zstd", "hadoop-snappy", "hadoop-lz4"),
    *("lz4-frame", "snappy-frame", "tensorflow-snappy"),
)
EDGE = 1024  # The bytes at each end of a shard that its fingerprint covers.

_MAGIC = b"TFRFSIDX"
_VERSION = 1
_PREFIXES = (16, 64, 256, EDGE)  # Several, so that a shard cut to a few bytes is still known by its start.
_DIGEST = 8
_FINGERPRINT = struct.Struct(f"<Q{_DIGEST * len(_PREFIXES)}s{_DIGEST}s")
_HEADER = struct.Struct(f"<8sBBBBI5Q{_FINGERPRINT.size}s")
_STEP = 1 << 20  # Records at a time, to keep temporary arrays small.
MOST_INFLATION = 1032  # Deflate cannot do better.

SUMMARY_SIZE = _HEADER.size + 4


class MalformedIndex(Exception):
    """The bytes are not a sound index. The caller knows which file they came from."""


class Layout(enum.IntEnum):
    """How a record's bytes can be reached."""

    PLAIN = 0
    MEMBERS = 1  # Gzip members of whole records.
    FLUSHED = 2  # One deflate stream, fully flushed after each chunk of whole records.
    RESTARTS = 3  # Another tool's deflate stream, entered with a saved window.
    SEQUENTIAL = 4  # Only by decompressing from the start.


class Fingerprint(NamedTuple):
    """What tells a shard from others, and survives a copy."""

    size: int
    head: bytes
    tail: bytes

    @classmethod
    def of(cls, size: int, head: bytes, tail: bytes) -> Self:
        return cls(size, b"".join(_digest(head[:length]) for length in _PREFIXES), _digest(tail[-EDGE:]))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*_FINGERPRINT.unpack(data))

    def encode(self) -> bytes:
        return _FINGERPRINT.pack(*self)

    def is_cut_to(self, size: int, head: bytes) -> bool:
        """Whether a file of this size and head is shorter than the shard, yet begins as it does."""
        comparable = _DIGEST * sum(length <= size for length in _PREFIXES)
        return size < self.size and self.of(size, head, b"").head[:comparable] == self.head[:comparable]


class Summary(NamedTuple):
    """The index's header: all that opening a shard needs."""

    codec: str | None
    layout: Layout
    width: int
    body_crc: int
    records: int
    raw_size: int
    chunks: int
    chunks_end: int
    windows_size: int
    fingerprint: Fingerprint

    @classmethod
    def decode(cls, head: bytes, index_size: int) -> Self:
        if not head.startswith(_MAGIC[: len(head)]):
            is_text = head[:1].isdigit()
            raise MalformedIndex("is a DALI text index, to be imported with --from-dali" if is_text else "is no index")
        if len(head) < SUMMARY_SIZE:
            raise MalformedIndex("is truncated")
        _, version, codec, layout, width, *numbers, fingerprint = _HEADER.unpack_from(head)
        if version != _VERSION:
            raise MalformedIndex(f"has format version {version}, and this tfrfs reads version {_VERSION}")
        if crc32c(head[: _HEADER.size]) != int.from_bytes(head[_HEADER.size : SUMMARY_SIZE], "little"):
            raise MalformedIndex("fails its header checksum")
        if codec >= len(CODECS) or layout >= len(Layout) or width not in (1, 2, 4):
            raise MalformedIndex("has an impossible header")
        summary = cls._make([CODECS[codec], Layout(layout), width, *numbers, Fingerprint.decode(fingerprint)])
        if not summary._is_possible():
            raise MalformedIndex("has an impossible header")
        if index_size != summary.index_size:
            raise MalformedIndex(f"has {index_size:,} bytes where its header promises {summary.index_size:,}")
        return summary

    def encode(self) -> bytes:
        fields = _MAGIC, _VERSION, CODECS.index(self.codec), *self[1:-1], self.fingerprint.encode()
        header = _HEADER.pack(*fields)
        return header + crc32c(header).to_bytes(4, "little")

    @property
    def columns(self) -> list[tuple[str, int]]:
        """The type and length of each array in the body."""
        restarts = self.chunks * (self.layout is Layout.RESTARTS)
        return [
            (f"<u{self.width}", self.records),
            *((kind, self.chunks) for kind in ("<i8", "<i8", "<u4")),
            *((kind, restarts) for kind in ("<u1", "<u4")),
            ("<u1", self.windows_size),
        ]

    @property
    def index_size(self) -> int:
        return SUMMARY_SIZE + sum(int(kind[-1]) * length for kind, length in self.columns)

    def _is_possible(self) -> bool:
        size = self.fingerprint.size
        if not self.records * OVERHEAD <= self.raw_size <= self.records * (OVERHEAD + 256**self.width) < 1 << 62:
            return False
        if self.layout is Layout.PLAIN:
            return self.codec is None and self.raw_size == size and not self.chunks
        if self.layout is Layout.SEQUENTIAL:
            return self.codec is not None and not self.chunks
        return (
            self.codec in ("gzip", "zlib")
            and self.raw_size <= size * MOST_INFLATION
            and bool(self.records) <= self.chunks <= self.chunks_end <= size
        )


@dataclass(slots=True)
class Index:
    """A loaded index. Chunk `c` lies at `chunk_starts[c]` in the file and at `chunk_offsets[c]` once inflated.

    Those two arrays, like `offsets` and `window_offsets`, close with the end of the last item.
    """

    summary: Summary
    offsets: Offsets
    chunk_starts: Offsets
    chunk_offsets: Offsets
    chunk_crcs: Words
    restart_bits: bytes
    window_offsets: Offsets
    windows: bytes

    @classmethod
    def decode(cls, data: bytes) -> Self:
        summary = Summary.decode(data[:SUMMARY_SIZE], len(data))
        if crc32c(memoryview(data)[SUMMARY_SIZE:]) != summary.body_crc:
            raise MalformedIndex("fails its checksum")
        columns, position = [], SUMMARY_SIZE
        for kind, length in summary.columns:
            columns.append(np.frombuffer(data, kind, length, position))
            position += columns[-1].nbytes
        lengths, starts, raw_starts, crcs, bits, window_sizes, windows = columns

        offsets = np.zeros(len(lengths) + 1, np.int64)  # Built in place: it is the one large array.
        np.add(lengths, OVERHEAD, out=offsets[1:], dtype=np.int64)
        np.cumsum(offsets, out=offsets)
        index = cls(
            summary,
            offsets,
            np.append(starts, summary.chunks_end),
            np.append(raw_starts, summary.raw_size),
            crcs.astype(np.uint32),
            bits.tobytes(),
            offsets_of(window_sizes),
            windows.tobytes(),
        )
        if not index._is_consistent():
            raise MalformedIndex("contradicts itself")
        return index

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + 29 * self.summary.chunks + len(self.windows)

    def chunk_range(self, chunk: int) -> tuple[int, int]:
        """The chunk's bytes in the file. A restart point can lie inside a byte, which both chunks then need."""
        shared = chunk + 1 < len(self.restart_bits) and self.restart_bits[chunk + 1] > 0
        return self.chunk_starts.item(chunk), self.chunk_starts.item(chunk + 1) + shared

    def chunk_records(self) -> Offsets:
        """The first record that starts in or after each chunk, and then the number of records."""
        return np.searchsorted(self.offsets, self.chunk_offsets)

    def _is_consistent(self) -> bool:
        summary, starts, raw_starts = self.summary, self.chunk_starts, self.chunk_offsets
        if self.offsets[-1] != summary.raw_size or self.window_offsets[-1] != len(self.windows):
            return False
        if not summary.chunks:
            return True
        if starts[0] < 0 or raw_starts[0] or (starts[1:] <= starts[:-1]).any():
            return False
        if (raw_starts[1:] <= raw_starts[:-1]).any():
            return False
        if summary.layout is Layout.RESTARTS:
            return max(self.restart_bits) < 8
        return np.array_equal(self.offsets[self.chunk_records()], raw_starts)


class IndexBuilder:
    """Collects record lengths and chunks in file order."""

    def __init__(self, codec: str | None, layout: Layout) -> None:
        self.codec = codec
        self.layout = layout
        self.records = 0
        self.raw_size = 0
        self._lengths: list[NDArray[Any]] = [np.zeros(0, np.uint8)]
        self._starts, self._raw_starts, self._crcs = array("q"), array("q"), array("I")
        self._bits, self._window_sizes, self._windows = array("B"), array("I"), bytearray()
        self._end = self._raw_end = 0

    @classmethod
    def from_records_of(cls, index: Index, layout: Layout) -> Self:
        builder = cls(index.summary.codec, layout)
        builder.add_offsets(index.offsets)
        return builder

    def add_offsets(self, offsets: Offsets) -> None:
        for start in range(0, len(offsets), _STEP):
            self.add_records(np.diff(offsets[start : start + _STEP + 1]) - OVERHEAD)

    def add_records(self, lengths: Offsets) -> None:
        if len(lengths):
            self._lengths.append(lengths.astype(np.min_scalar_type(lengths.max())))
            self.records += len(lengths)
            self.raw_size += int(lengths.sum()) + OVERHEAD * len(lengths)

    def add_chunks(self, starts: ArrayLike, stop: int, raw_sizes: ArrayLike, crcs: ArrayLike) -> None:
        """Add chunks that follow one another in the file, the last of which ends at `stop`."""
        raw_offsets = self._raw_end + offsets_of(np.asarray(raw_sizes, np.int64))
        self._starts.frombytes(np.asarray(starts, np.int64).tobytes())
        self._raw_starts.frombytes(raw_offsets[:-1].tobytes())
        self._crcs.frombytes(np.asarray(crcs, np.uint32).tobytes())
        self._end, self._raw_end = stop, int(raw_offsets[-1])

    def add_restart(self, bit: int, window: Buffer) -> None:
        """Say how to enter the chunk just added."""
        self._bits.append(bit)
        self._window_sizes.append(len(window))
        self._windows += window

    def encode(self, fingerprint: Fingerprint) -> bytes:
        lengths = np.concatenate(self._lengths)
        counts = self.records, self.raw_size, len(self._starts), self._end, len(self._windows)
        summary = Summary(self.codec, self.layout, lengths.itemsize, 0, *counts, fingerprint)
        arrays = lengths, self._starts, self._raw_starts, self._crcs, self._bits, self._window_sizes, self._windows
        body = [np.asarray(values, kind).data for values, (kind, _) in zip(arrays, summary.columns, strict=True)]
        crc = 0
        for column in body:
            crc = crc32c(column, crc)
        return b"".join([summary._replace(body_crc=crc).encode(), *body])


def _digest(data: bytes) -> bytes:
    # Not a CRC: the CRC of bytes that end in their own CRC, as a gzip member does, is the same for all of them.
    return hashlib.blake2b(data, digest_size=_DIGEST).digest()
