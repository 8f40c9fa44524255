"""The only module that knows the deflate libraries. `make bench ARGS=libraries` shows why there are three.

libdeflate compresses fastest for a size, and inflates one whole member fastest. ISA-L inflates in bulk without the GIL.
Only zlib-ng can stop part way, copy its state, start from a saved window and flush in the middle of a stream.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from gzip import BadGzipFile
from types import SimpleNamespace
from typing import Any

import deflate
import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from tfrfs.format.frames import BLOCK_SIZE, Buffer

WINDOW = 32 << 10
TRAILER_SIZES = {"gzip": 8, "zlib": 4}
ERRORS = (deflate.DeflateError, isal_zlib.error, zlib_ng.error)
GZIP_ERRORS = (*ERRORS, BadGzipFile, EOFError)
CHECKSUMS = {"gzip": zlib_ng.crc32, "zlib": zlib_ng.adler32}

_WBITS = {"gzip": 31, "zlib": 15, "raw": -15}

compress_member = deflate.gzip_compress
inflate_member = deflate.gzip_decompress
_inflate = type(zlib_ng.decompressobj()).decompress


def compress_flushed(data: Buffer, level: int) -> bytearray:
    """Raw deflate that ends in a full flush."""
    compressor = zlib_ng.compressobj(level, wbits=-15)
    packed = bytearray(compressor.compress(data))
    packed += compressor.flush(zlib_ng.Z_FULL_FLUSH)
    return packed


def compress_raw(data: Buffer) -> bytes:
    return bytes(zlib_ng.compress(data, 6, -15))


def estimate_size(data: Buffer) -> int:
    """What the data compresses to at the fastest level."""
    return len(deflate.deflate_compress(data, 1))


def rough_size(data: Buffer) -> int:
    """The same, several times faster. It hurries through what looks random, and so can miss repeats of that."""
    return len(isal_zlib.compress(data, 1, -15))


def inflater(wrapper: str) -> Any:
    """An object like zlib's `decompressobj`, for "gzip", "zlib" or "raw"."""
    return zlib_ng.decompressobj(_WBITS[wrapper])


def inflate_members(data: Buffer, raw_size: int) -> Buffer | None:
    """Exactly `raw_size` bytes, or None. One call takes all the members, so that threads seldom need the GIL."""
    raw = np.empty(raw_size + 1, np.uint8).data
    try:  # The class is private, but the public reader around it takes the GIL for each member.
        return raw[:raw_size] if isal_zlib._GzipReader(data).readinto(raw) == raw_size else None
    except (*ERRORS, OSError, EOFError):
        return None


def inflate_gzip(fill: Callable[[memoryview], int]) -> Iterator[memoryview]:
    """All the members that `fill` gives, a MiB at a time and without the GIL. Damage costs the piece that it is in."""
    reader = isal_zlib._GzipReader(SimpleNamespace(readinto=fill, read=None), BLOCK_SIZE)  # `read` marks a file.
    while size := reader.readinto(piece := np.empty(BLOCK_SIZE, np.uint8).data):
        yield piece[:size]


def inflate_prefixes(wrapper: str, packed: Iterable[Buffer], sizes: Iterable[int]) -> Iterator[bytes]:
    """The first bytes of each stream, or fewer if it is short. No Python code runs between them, to hold the GIL."""
    return map(_inflate, map(zlib_ng.decompressobj, itertools.repeat(_WBITS[wrapper])), packed, sizes)


def inflate_from(codec: str, packed: Buffer, bit: int, window: bytes | None, size: int) -> bytes:
    """Inflate `size` bytes from the block that starts `bit` bits into `packed`, or from a header if no window."""
    if window is None:
        state = inflater(codec)
    else:
        state = zlib_ng.decompressobj(-15, zdict=window)
        state.decompress(_lead_in(bit, packed[0]))
        packed = packed[1:]
    pieces = [state.decompress(packed, size)]
    trailer = 0 if window is None else TRAILER_SIZES[codec]
    while (size := size - len(pieces[-1])) and state.eof:
        rest, trailer = state.unused_data[trailer:].lstrip(b"\0"), 0
        state = inflater(codec)
        pieces.append(state.decompress(rest, size))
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
