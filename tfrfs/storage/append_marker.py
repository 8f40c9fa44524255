"""What stands in place of an append's first header until the append is committed.

The marker makes the whole tail one damaged record, or one damaged gzip member. A reader that has no journal stops at
it with an error, and one that salvages steps over all of the tail. Zeros would not do, as gzip readers skip them.
"""

import os
import struct

from fastcrc.crc32 import iscsi as crc32c

LONGEST = 40

_MEMBER_START = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff"


def marker_for(head: bytes, size: int) -> bytes:
    """For a tail of `size` bytes that begins with `head`. Its random end makes it unique."""
    if head.startswith(_MEMBER_START) and head[12:14] == b"TR":
        fields = struct.pack("<BBII", 1, 0, min(size, 2**32 - 32), 0)
        reserved_block = b"\x07"  # No inflater gets past it.
        header = _MEMBER_START + struct.pack("<H2sH10sIc", 18, b"TR", 14, fields, crc32c(fields), reserved_block)
    else:
        length = struct.pack("<Q", max(0, size - 16))
        crc = crc32c(length)
        header = length + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
    return (header + os.urandom(LONGEST - len(header)))[:size]
