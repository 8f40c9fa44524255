"""Checksums for frames whose writer left zeros in their place."""

import struct
from collections.abc import Generator, Sequence

from tfrfs.format.frames import BLOCK_SIZE, FOOTER, HEADER, OVERHEAD, Buffer, header_for, masked_crc, stated_length
from tfrfs.format.window import Fault, Window

_HEADER = struct.Struct("<QI")


def reframed(window: Window, max_record_size: int) -> Generator[Sequence[Buffer] | Fault, None, None]:
    """The same stream, with each zero checksum computed. From the first thing that is no frame on, nothing changes.

    Sixteen zero bytes would pass for an empty record, but so does the hole that a crash leaves: those stay as they are.
    """
    frames = bytearray()
    while window.need(OVERHEAD):
        length, crc = _HEADER.unpack_from(window.data)
        if (
            (crc and stated_length(window.data) is None)
            or length > max_record_size
            or not window.need(length + OVERHEAD)
        ):
            break
        frame = window.data[: length + OVERHEAD]
        payload, footer = frame[HEADER:-FOOTER], frame[-FOOTER:]
        if length or crc:
            frames += header_for(length)
            frames += payload
            frames += footer if any(footer) else masked_crc(payload).to_bytes(FOOTER, "little")
        else:
            frames += frame
        window.advance(len(frame))
        if len(frames) >= BLOCK_SIZE:
            yield [frames]
            frames = bytearray()
    yield [frames]
    while window.need(1) or window.fault:
        yield [window.data]
        window.advance(len(window))
        if window.fault:
            yield window.fault
            window.resume()
