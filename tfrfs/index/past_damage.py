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
    damage: list[CorruptError] = []

    def add_damaged(size: int) -> None:
        builder.add_block(Block(np.zeros(size, np.uint8), np.array([0, size])))

    for block in scan(source, max_record_size, damage.append):
        _refuse_other_files(damage)
        gap = sum(end if error.skipped is None else error.skipped for error in damage)
        if builder.raw_size + gap >= end:
            break
        if 0 < gap < OVERHEAD:  # Too short to list by itself, so it takes the next record with it.
            gap, block = gap + block.offsets.item(1), block.cut(1, len(block))
        if gap:
            add_damaged(gap)
        damage.clear()
        builder.add_block(block.cut(0, max(0, int(block.offsets.searchsorted(end - builder.raw_size, "right")) - 1)))
    _refuse_other_files(damage)
    rest = end - builder.raw_size
    if not is_whole or 0 < rest < OVERHEAD:
        warn(f"{source.url} is damaged after {builder.records:,} records, and the rest is left out: run `tfrfs repair`")
    if rest >= OVERHEAD or not is_whole:
        add_damaged(max(rest, OVERHEAD))
    fingerprint = fingerprint_of(source)
    return builder.encode(fingerprint if codec else fingerprint._replace(size=builder.raw_size))


def _decompressed(source: Source, codec: str) -> tuple[int, bool]:
    """How many bytes come out before any fault, and whether there is none."""
    window = PieceWindow(Decompression(window_on(source), codec).events())
    window.skip(sys.maxsize)
    return window.position, window.fault is None


def _refuse_other_files(damage: list[CorruptError]) -> None:
    if damage and isinstance(damage[0], NotTFRecordError):
        raise damage[0]
