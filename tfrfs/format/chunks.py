"""Chunks: runs of frames that are compressed on their own, so that each can be read on its own."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tfrfs.format import deflating, members
from tfrfs.format.frames import Buffer
from tfrfs.format.index import Layout

DEFAULT_CHUNK_SIZE = 48 << 10
DEFAULT_LEVEL = 1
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
_SAMPLE = 4 << 10
_WORTHWHILE = 0.98  # A chunk that stays above this share of its size is stored.


class Chunk(NamedTuple):
    frames: Buffer
    records: int


@dataclass(frozen=True)
class Packing:
    """How a shard is written."""

    codec: str | None
    layout: Layout
    level: int = DEFAULT_LEVEL
    chunk_size: int = DEFAULT_CHUNK_SIZE

    @classmethod
    def choose(
        cls, name: str, compression: str | None, level: int | None, chunk_size: float, single_member: bool
    ) -> Self:
        """Check a writer's options, and settle the codec for a file called `name`."""
        codec = compression.lower() if isinstance(compression, str) else compression
        if codec == "infer":
            codec = codec_named_by(name)
        if codec not in (None, "", "gzip", "zlib"):
            raise ValueError(f"compression must be 'infer', None, 'gzip' or 'zlib', not {compression!r}")
        if level is not None and level not in range(10):
            raise ValueError(f"level must be from 0 to 9, not {level!r}")
        if not chunk_size > 0:
            raise ValueError(f"chunk_size must be positive, not {chunk_size!r}")
        level = DEFAULT_LEVEL if level is None else int(level)
        return cls(
            codec or None, _layout_for(codec, single_member), level, max(1, int(min(chunk_size, LARGEST_CHUNK_SIZE)))
        )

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

    def pack(self, chunks: Sequence[Chunk]) -> list[bytearray]:
        """Compress each chunk. The GIL is released meanwhile."""
        first = memoryview(chunks[0].frames if chunks else b"")
        packed, doubtful = [], _will_not_shrink(first[len(first) // 2 :][:_SAMPLE])
        for frames, records in chunks:
            level = 0 if doubtful and _will_not_shrink(frames) else self.level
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


def _will_not_shrink(frames: Buffer) -> bool:
    view = memoryview(frames)
    pieces = (view[start : start + _PROBE] for start in range(0, len(view), _PROBE))
    return len(view) > 1000 and all(deflating.estimate_size(piece) > _WORTHWHILE * len(piece) for piece in pieces)


def codec_named_by(name: str) -> str | None:
    match = re.search(r"\.(\w+)(-\d+-of-\d+)?$", name.lower())
    suffix = match[1] if match else ""
    if suffix in _READ_ONLY_SUFFIXES:
        raise ValueError(f"{name}: tfrfs reads .{suffix} but does not write it, as TensorFlow cannot read it: use .gz")
    if suffix == "parquet":
        raise ValueError(f"{name}: this writes TFRecords; the command `tfrfs convert` writes Parquet")
    return _SUFFIXES.get(suffix)
