"""What stands in place of an append's first header until the append is committed.

The marker makes the whole tail one damaged record, or one damaged gzip member. A reader that has no journal stops at
it with an error, and one that salvages steps over all of the tail. Zeros would not do, as gzip readers skip them.
"""

import os

from tfrfs.format import members
from tfrfs.format.frames import OVERHEAD, header_for

LONGEST = 40

_RESERVED_BLOCK = b"\x07"  # No inflater gets past it.


def marker_for(head: bytes, size: int) -> bytes:
    """For a tail of `size` bytes that begins with `head`. Its random end makes it unique."""
    if members.parse_member(head):
        header = members.header(members.Member(min(size, 2**32 - members.ALIGNMENT), 0, False)) + _RESERVED_BLOCK
    else:
        header = header_for(max(0, size - OVERHEAD))
    return (header + os.urandom(LONGEST - len(header)))[:size]
