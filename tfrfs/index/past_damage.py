"""An index, kept only in memory, of a damaged shard that has none."""

import sys

import numpy as np

from tfrfs.errors import CorruptError, NotTFRecordError, warn
from tfrfs.format.codecs import Decompression
from tfrfs.format.detect import detect_codec
from tfrfs.format.frames import OVERHEAD, Block
from tfrfs.format.index import IndexBuilder, Layout
from tfrfs.format.scan import scan, window_on
from tfrfs.format.window import PieceWindow
from tfrfs.index.sidecar import fingerprint_of
from tfrfs.storage.base import Source


def index_past_damage(source: Source, max_record_size: int | None) -> bytes:
    """Each damaged stretch is listed as one record, which fails its checks when it is read.

    A compressed shard is listed only as far as it decompresses, since nothing says where to start again.
    """
    codec = detect_codec(window_on(source))
    builder = IndexBuilder(codec, Layout.SEQUENTIAL if codec else Layout.PLAIN)
    end, is_whole = _decompressed(source, codec) if codec else (source.size, True)
    carried = 0  # Damaged bytes that are too few to list by themselves, and go with what follows.

    def add_damaged(size: int) -> None:
        nonlocal carried
        carried += size
        if carried >= OVERHEAD and builder.raw_size + carried <= end:
            builder.add_block(_damaged(carried))
            carried = 0

    def on_corrupt(error: CorruptError) -> None:
        if isinstance(error, NotTFRecordError):
            raise error
        add_damaged(end + 1 if error.skipped is None else error.skipped)

    for block in scan(source, max_record_size, on_corrupt):
        if carried:
            add_damaged(block.offsets.item(1))
            block = block.cut(1, len(block))
        if carried or builder.raw_size + block.offsets[-1] > end:
            room = 0 if carried else end - builder.raw_size
            builder.add_block(block.cut(0, int(block.offsets.searchsorted(room, "right")) - 1))
            break
        builder.add_block(block)
    rest = end - builder.raw_size
    if not is_whole or 0 < rest < OVERHEAD:
        warn(f"{source.url} is damaged after {builder.records:,} records, and the rest is left out: run `tfrfs repair`")
    if rest >= OVERHEAD or not is_whole:
        builder.add_block(_damaged(max(rest, OVERHEAD)))
    fingerprint = fingerprint_of(source)
    return builder.encode(fingerprint if codec else fingerprint._replace(size=builder.raw_size))


def _decompressed(source: Source, codec: str) -> tuple[int, bool]:
    """How many bytes come out before any fault, and whether there is none."""
    window = PieceWindow(Decompression(window_on(source), codec).events())
    window.skip(sys.maxsize)
    return window.position, window.fault is None


def _damaged(size: int) -> Block:
    return Block(np.zeros(size, np.uint8), np.array([0, size]))
