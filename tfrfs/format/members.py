"""Gzip members that state their own size. docs/format.md gives the layout and the reasons."""

import struct
from typing import NamedTuple

from fastcrc.crc32 import iscsi as crc32c

from tfrfs.format.frames import Buffer

ALIGNMENT = 32
TRAILER = 8

_FIXED = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff"  # Deflate, an extra field, no time, no particular system.
_EXTRA = struct.Struct("<H2sH")  # The extra field's length, then our subfield's name and length.
_FIELDS = struct.Struct("<BBII")
_CHECKED_FIELDS = struct.Struct(f"<{_FIELDS.size}sI")
_FIELDS_START = len(_FIXED) + _EXTRA.size
_FIELDS_STOP = _FIELDS_START + _FIELDS.size
_VERSION = 1
_MAY_END = 1

MEMBER_HEADER = _FIELDS_STOP + 4
MEMBER_START = _FIXED


class Member(NamedTuple):
    size: int
    records: int
    may_end: bool
    is_intact: bool = True  # In its gzip flags. ISA-L ignores the reserved ones, which TensorFlow rejects.


def make_member(packed: bytearray, records: int) -> bytearray:
    """Give an ordinary gzip member our header. It changes in place, as it may hold a huge record."""
    unpadded = MEMBER_HEADER + len(packed) - len(_FIXED)
    padding = -unpadded % ALIGNMENT
    packed[: len(_FIXED)] = header(Member(unpadded + padding, records, may_end=False), padding)
    return packed


def header(member: Member, padding: int = 0) -> bytes:
    subfield = MEMBER_HEADER - _FIELDS_START + padding
    return _FIXED + _EXTRA.pack(subfield + 4, b"TR", subfield) + _fields(member) + bytes(padding)


def parse_member(data: Buffer, start: int = 0) -> Member | None:
    """The fields of the member at `start`, or None if it is not ours.

    Only the fields and their own checksum are read, so a member's size is known even when its magic is damaged.
    """
    if len(data) < start + MEMBER_HEADER:
        return None
    fields, stored = _CHECKED_FIELDS.unpack_from(data, start + _FIELDS_START)
    version, flags, size, records = _FIELDS.unpack(fields)
    if version != _VERSION or stored != crc32c(fields) or size < MEMBER_HEADER + TRAILER:
        return None
    return Member(size, records, flags & _MAY_END != 0, data[start + 3] == _FIXED[3])


def has_damaged_fields(data: Buffer) -> bool:
    """Whether a member that `parse_member` refused still carries our name. A later version is not damage."""
    named = len(data) >= MEMBER_HEADER and data[:4] == _FIXED[:4] and data[12:14] == b"TR"
    stored = int.from_bytes(data[_FIELDS_STOP:MEMBER_HEADER], "little")
    return named and stored != crc32c(data[_FIELDS_START:_FIELDS_STOP])


def flag_as_last(packed: bytearray) -> None:
    """Mark a member as one that the file may end with."""
    member = parse_member(packed)
    if member is None:
        raise ValueError("not a tfrfs gzip member")
    packed[_FIELDS_START:MEMBER_HEADER] = _fields(member._replace(may_end=True))


def stated_raw_size(packed: Buffer) -> int:
    return int.from_bytes(packed[-4:], "little")


def _fields(member: Member) -> bytes:
    fields = _FIELDS.pack(_VERSION, _MAY_END * member.may_end, member.size, member.records)
    return fields + crc32c(fields).to_bytes(4, "little")
