"""Chunks: runs of frames that are compressed on their own, so that each can be read on its own."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import deflate
from isal import isal_zlib
from zlib_ng import zlib_ng

from tfrfs.format import members
from tfrfs.format.frames import Buffer
from tfrfs.format.index import Index, Layout

DEFAULT_CHUNK_SIZE = 48 << 10
DEFAULT_LEVEL = 1
# Deflate looks back only 32 KiB, so a larger chunk would cost memory and gain nothing.
LARGEST_CHUNK_SIZE = 8 << 20
WINDOW = 32 << 10
FLUSH_MARK = b"\0\0\xff\xff"
FINAL_BLOCK = b"\x03\x00"
# Two empty blocks, which no ordinary writer emits, show that a stream has a full flush after each chunk.
_SIGNATURE = (b"\0" + FLUSH_MARK) * 2
STREAM_HEADERS = {"gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff" + _SIGNATURE, "zlib": b"\x78\x9c" + _SIGNATURE}
TRAILER_SIZES = {"gzip": 8, "zlib": 4}
WBITS = {"gzip": 31, "zlib": 15, "raw": -15}
INFLATE_ERRORS = (deflate.DeflateError, isal_zlib.error, zlib_ng.error)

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
        layout = Layout.MEMBERS if codec == "gzip" and not single_member else Layout.FLUSHED if codec else Layout.PLAIN
        level = DEFAULT_LEVEL if level is None else int(level)
        return cls(codec or None, layout, level, max(1, int(min(chunk_size, LARGEST_CHUNK_SIZE))))

    def like(self, codec: str | None, layout: Layout, url: str, asked: str | None) -> "Packing":
        """The same settings, for an edit that keeps an existing shard's codec."""
        if codec not in (None, "gzip", "zlib"):
            raise ValueError(f"{url}: tfrfs does not write {codec}, so cannot edit it in place: run `tfrfs convert`")
        if str(asked).lower() != "infer" and codec != self.codec:
            raise ValueError(f"{url} is {codec or 'plain'}, and an edit in place keeps that: run `tfrfs convert`")
        single = codec == "zlib" or layout is Layout.FLUSHED
        return replace(
            self, codec=codec, layout=Layout.FLUSHED if single else Layout.MEMBERS if codec else Layout.PLAIN
        )

    def can_copy(self, layout: Layout) -> bool:
        """Whether stored bytes of this layout can be taken over as they are."""
        return layout is self.layout and layout is not Layout.FLUSHED

    def pack(self, chunks: Sequence[Chunk]) -> list[bytearray]:
        """Compress each chunk. The GIL is released meanwhile."""
        first = memoryview(chunks[0].frames if chunks else b"")
        packed, doubtful = [], _will_not_shrink(first[len(first) // 2 :][:_SAMPLE])
        for frames, records in chunks:
            level = 0 if doubtful and _will_not_shrink(frames) else self.level
            if self.layout is Layout.MEMBERS:
                packed.append(members.make_member(deflate.gzip_compress(frames, level), records))
            else:
                compressor = zlib_ng.compressobj(level, wbits=-15)
                packed.append(bytearray(compressor.compress(frames)))
                packed[-1] += compressor.flush(zlib_ng.Z_FULL_FLUSH)
            doubtful = len(packed[-1]) > _WORTHWHILE * len(frames)  # Chunks resemble their neighbours.
        return packed


class Envelope:
    """The header and trailer around the chunks of a single stream."""

    def __init__(self, codec: str) -> None:
        self.header = STREAM_HEADERS[codec]
        self._is_gzip = codec == "gzip"
        self._spoiled = False
        self._checksum, self._size = (0 if self._is_gzip else 1), 0

    def add(self, frames: Buffer) -> None:
        self._checksum = (zlib_ng.crc32 if self._is_gzip else zlib_ng.adler32)(frames, self._checksum)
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


def _will_not_shrink(frames: Buffer) -> bool:
    """ISA-L finds that out ten times faster than a real attempt does."""
    view = memoryview(frames)
    pieces = (view[start : start + _PROBE] for start in range(0, len(view), _PROBE))
    return len(view) > 1000 and all(
        len(isal_zlib.compress(piece, 1, -15)) > _WORTHWHILE * len(piece) for piece in pieces
    )


def codec_named_by(name: str) -> str | None:
    match = re.search(r"\.(\w+)(-\d+-of-\d+)?$", name.lower())
    suffix = match[1] if match else ""
    if suffix in _READ_ONLY_SUFFIXES:
        raise ValueError(f"{name}: tfrfs reads .{suffix} but does not write it, as TensorFlow cannot read it: use .gz")
    if suffix == "parquet":
        raise ValueError(f"{name}: this writes TFRecords; the command `tfrfs convert` writes Parquet")
    return _SUFFIXES.get(suffix)


def unpack(index: Index, chunk: int, packed: Buffer, size: int) -> Buffer:
    """The first `size` bytes of a chunk, or fewer if it is short. Raises one of INFLATE_ERRORS."""
    layout = index.summary.layout
    if layout is Layout.RESTARTS:
        saved = index.windows[index.window_offsets[chunk] : index.window_offsets[chunk + 1]]
        window = zlib_ng.decompressobj(-15).decompress(saved, WINDOW) if chunk else None
        return inflate_from(str(index.summary.codec), packed, index.restart_bits[chunk], window, size)
    if layout is Layout.MEMBERS:
        if size == members.stated_raw_size(packed):
            return deflate.gzip_decompress(packed, size)
        packed = packed[members.deflate_start(packed) :] if len(packed) > members.MEMBER_HEADER else b""
    # ISA-L inflates up to 64 KiB past any limit on its output, so it is given only about the input that is needed.
    inflater = isal_zlib.decompressobj(-15)
    whole = index.chunk_offsets.item(chunk + 1) - index.chunk_offsets.item(chunk)
    step = len(packed) // 16 + 1
    fed = len(packed) * size // max(1, whole) + step
    pieces = [inflater.decompress(packed[:fed], size)]
    while (size := size - len(pieces[-1])) and fed < len(packed):
        pieces.append(inflater.decompress(packed[fed : fed + step], size))
        fed += step
    return b"".join(pieces)


def inflate_from(codec: str, packed: Buffer, bit: int, window: bytes | None, size: int) -> bytes:
    """Inflate `size` bytes from the block that starts `bit` bits into `packed`, or from a header if no window."""
    if window is None:
        inflater = zlib_ng.decompressobj(WBITS[codec])
    else:
        inflater = zlib_ng.decompressobj(-15, zdict=window)
        inflater.decompress(_lead_in(bit, packed[0]))
        packed = packed[1:]
    pieces = [inflater.decompress(packed, size)]
    trailer = 0 if window is None else TRAILER_SIZES[codec]
    while (size := size - len(pieces[-1])) and inflater.eof:
        rest, trailer = inflater.unused_data[trailer:].lstrip(b"\0"), 0
        inflater = zlib_ng.decompressobj(WBITS[codec])
        pieces.append(inflater.decompress(rest, size))
    return b"".join(pieces)


def _lead_in(bit: int, first_byte: int) -> bytes:
    """`first_byte`, with empty deflate blocks before it that run on into its low `bit` bits.

    Python's zlib cannot start inside a byte, and shifting the data would misalign its stored blocks.
    """
    fields: list[tuple[int, int]] = []  # Each is a value and its width in bits.
    if bit % 2:
        # A dynamic block of 93 bits. Its 19 code-length codes give one bit each to "a run of zeros" and to "1".
        fields += [(0b100, 3), (0, 5), (0, 5), (15, 4), *((int(place in (2, 17)), 3) for place in range(19))]
        # 138 + 118 unused literals, a one-bit end code, a one-bit distance code, and the end.
        fields += [(1, 1), (127, 7), (1, 1), (107, 7), (0, 1), (0, 1), (0, 1)]
    while sum(width for _, width in fields) % 8 != bit:
        fields += [(0b010, 3), (0, 7)]  # A fixed block that ends at once.
    value = length = 0
    for field, width in [*fields, (first_byte >> bit, 8 - bit)]:
        value, length = value | field << length, length + width
    return value.to_bytes(length // 8, "little")
