"""Chunks: runs of frames that are compressed on their own, so that each can be read on its own."""

import itertools
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tfrfs.format import deflating, members
from tfrfs.format.frames import BLOCK_SIZE, Block, Buffer
from tfrfs.format.index import Layout

USUAL_LEVEL = 6
# Deflate looks back only 32 KiB, so a larger chunk would cost memory and gain nothing.
LARGEST_CHUNK_SIZE = 8 << 20
FLUSH_MARK = b"\0\0\xff\xff"
FINAL_BLOCK = b"\x03\x00"
# Two empty blocks, which no ordinary writer emits, show that a stream has a full flush after each chunk.
_SIGNATURE = (b"\0" + FLUSH_MARK) * 2
STREAM_HEADERS = {"gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff" + _SIGNATURE, "zlib": b"\x78\x9c" + _SIGNATURE}

_SUFFIXES = {"gz": "gzip", "gzip": "gzip", "zz": "zlib", "zlib": "zlib", "deflate": "zlib"}
_READ_ONLY_SUFFIXES = {"zst", "zstd", "bz2", "xz", "snappy", "sz", "lz4"}
_PROBE = 256 << 10
_WORTHWHILE = 0.98  # A chunk that stays above this share of its size is stored.
_RESTART_SHARE = 0.12  # Of a fitted chunk's compressed size, the most that may go on starting afresh.
_LEAST_PACKED = 6 << 10  # Below this compressed size, a read's fixed costs outweigh its inflating.
_CHEAP_TO_INFLATE = 128 << 10
_REPETITIVE = 0.15  # Data that shrinks to under this share needs level 7 to be searched as far as zlib's 6 does.


class Chunk(NamedTuple):
    frames: Buffer
    records: int
    usual_level: int = USUAL_LEVEL


@dataclass(frozen=True)
class Packing:
    """How a shard is written."""

    codec: str | None
    layout: Layout
    level: int | None = None  # For both, None is fitted to the data.
    chunk_size: int | None = None

    @classmethod
    def choose(
        cls, name: str, compression: str | None, level: int | None, chunk_size: float | None, single_member: bool
    ) -> Self:
        """Check a writer's options, and settle the codec for a file called `name`."""
        codec = compression.lower() if isinstance(compression, str) else compression
        if codec == "infer":
            codec = codec_named_by(name)
        if codec not in (None, "", "gzip", "zlib"):
            raise ValueError(f"compression must be 'infer', None, 'gzip' or 'zlib', not {compression!r}")
        if level is not None and level not in range(10):
            raise ValueError(f"level must be from 0 to 9, not {level!r}")
        if chunk_size is not None and not chunk_size > 0:
            raise ValueError(f"chunk_size must be positive, not {chunk_size!r}")
        level = None if level is None else int(level)
        size = None if chunk_size is None else max(1, int(min(chunk_size, LARGEST_CHUNK_SIZE)))
        return cls(codec or None, _layout_for(codec, single_member), level, size)

    def like(self, codec: str | None, layout: Layout, url: str, asked: str | None) -> "Packing":
        """The same settings, for an edit that keeps an existing shard's codec."""
        if codec not in (None, "gzip", "zlib"):
            raise ValueError(f"{url}: tfrfs does not write {codec}, so cannot edit it in place: run `tfrfs convert`")
        if str(asked).lower() != "infer" and codec != self.codec:
            raise ValueError(f"{url} is {codec or 'plain'}, and an edit in place keeps that: run `tfrfs convert`")
        return replace(self, codec=codec, layout=_layout_for(codec, layout is Layout.FLUSHED))

    def can_copy(self, layout: Layout) -> bool:
        """Whether stored bytes of this layout can be taken over as they are."""
        return layout is self.layout and layout.is_copyable

    @property
    def run_size(self) -> int:
        """A run of frames closes with the first one that brings it to this size."""
        return self.chunk_size or BLOCK_SIZE

    def cut(self, run: Block) -> list[Chunk]:
        """The chunks of a run. They depend on nothing but its bytes, so threads give the same file every time."""
        frames = run.data.data
        if self.chunk_size or len(run) == 1 or len(frames) < 2 * _LEAST_PACKED:
            return [Chunk(frames, len(run))]
        size, level = _fitting(frames)
        count = max(1, round(len(frames) / size))
        firsts = np.unique(run.offsets.searchsorted(np.arange(count + 1) * len(frames) // count))
        bounds = itertools.pairwise(run.offsets[firsts].tolist())
        return [
            Chunk(frames[start:stop], records, level)
            for (start, stop), records in zip(bounds, np.diff(firsts).tolist(), strict=True)
        ]

    def pack(self, chunks: Sequence[Chunk]) -> list[bytearray]:
        """Compress each chunk. The GIL is released meanwhile."""
        sample = memoryview(chunks[0].frames if chunks else b"")[: deflating.WINDOW]
        packed, doubtful = [], _will_not_shrink(sample) and deflating.estimate_size(sample) > _WORTHWHILE * len(sample)
        for frames, records, usual in chunks:
            level = 0 if doubtful and _will_not_shrink(frames) else usual if self.level is None else self.level
            if self.layout is Layout.MEMBERS:
                packed.append(members.make_member(deflating.compress_member(frames, level), records))
            else:
                packed.append(deflating.compress_flushed(frames, level))
            doubtful = len(packed[-1]) > _WORTHWHILE * len(frames)  # Chunks resemble their neighbours.
        return packed


class Envelope:
    """The header and trailer around the chunks of a single stream."""

    def __init__(self, codec: str) -> None:
        self.header = STREAM_HEADERS[codec]
        self._is_gzip = codec == "gzip"
        self._update, self._spoiled = deflating.CHECKSUMS[codec], False
        self._checksum, self._size = (0 if self._is_gzip else 1), 0

    def add(self, frames: Buffer) -> None:
        self._checksum = self._update(frames, self._checksum)
        self._size += len(frames)

    def spoil(self) -> None:
        """Note that data is missing, so that the checksum says nothing more."""
        self._spoiled = True

    def accepts(self, trailer: Buffer) -> bool:
        return self._spoiled or trailer == self.trailer()

    def trailer(self) -> bytes:
        if self._is_gzip:
            return FINAL_BLOCK + struct.pack("<II", self._checksum, self._size & 0xFFFFFFFF)
        return FINAL_BLOCK + struct.pack(">I", self._checksum)


def _layout_for(codec: str | None, single_member: bool) -> Layout:
    return Layout.MEMBERS if codec == "gzip" and not single_member else Layout.FLUSHED if codec else Layout.PLAIN


def _fitting(frames: memoryview) -> tuple[float, int]:
    """The shortest chunk that keeps the file small, as a read's time goes by a chunk's compressed size; and a level.

    A chunk cannot refer to the one before, and so repeats its feature names and common values. That cost shows as the
    difference between compressing two neighbouring samples apart and together.
    """
    half = min(deflating.WINDOW, len(frames) // 2)
    if (first := deflating.estimate_size(frames[:half])) > _WORTHWHILE * deflating.WINDOW:
        return _LEAST_PACKED, USUAL_LEVEL
    second, both = map(deflating.estimate_size, (frames[half : 2 * half], frames[: 2 * half]))
    restart, ratio = first + second - both, max(1, both - first) / half
    size = max(restart / _RESTART_SHARE / ratio, min(_LEAST_PACKED / ratio, _CHEAP_TO_INFLATE))
    return size, USUAL_LEVEL + (ratio < _REPETITIVE)


def _will_not_shrink(frames: Buffer) -> bool:
    view = memoryview(frames)
    pieces = (view[start : start + _PROBE] for start in range(0, len(view), _PROBE))
    return len(view) > 1000 and all(deflating.rough_size(piece) > _WORTHWHILE * len(piece) for piece in pieces)


def codec_named_by(name: str) -> str | None:
    match = re.search(r"\.(\w+)(-\d+-of-\d+)?$", name.lower())
    suffix = match[1] if match else ""
    if suffix in _READ_ONLY_SUFFIXES:
        raise ValueError(f"{name}: tfrfs reads .{suffix} but does not write it, as TensorFlow cannot read it: use .gz")
    if suffix == "parquet":
        raise ValueError(f"{name}: this writes TFRecords; the command `tfrfs convert` writes Parquet")
    return _SUFFIXES.get(suffix)
