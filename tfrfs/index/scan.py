"""One pass over one shard, from its bytes to checked blocks."""

import operator
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias

from tfrfs.errors import CorruptError
from tfrfs.format.codecs import Anatomy, Decompression
from tfrfs.format.detect import detect_codec
from tfrfs.format.flushed import indexed_chunks
from tfrfs.format.frames import LARGEST_RECORD, Block
from tfrfs.format.index import Index, Layout
from tfrfs.format.parser import FrameParser, Hints
from tfrfs.format.window import PieceWindow, Window
from tfrfs.parallel import usable_cores
from tfrfs.storage.base import Source
from tfrfs.storage.listing import Entry

OnCorrupt: TypeAlias = Callable[[CorruptError], object] | None
Progress: TypeAlias = Callable[[int], object] | None

_SCAN_MEMORY = 64 << 20
_MEMORY_PER_SCAN = 32 << 20  # The most that a remote file's ranges in flight take.


def scan(
    source: Source,
    max_record_size: int,
    on_corrupt: OnCorrupt = None,
    *,
    index: Index | None = None,
    known_cut: str | None = None,
    anatomy: Anatomy | None = None,
    hints: Hints | None = None,
) -> Generator[Block, None, None]:
    """`index` only guides the way past damage. `anatomy` is filled in as the pass goes."""
    window = window_on(source)
    codec = index.summary.codec if index else detect_codec(window)
    if anatomy:
        anatomy.codec = codec
    if index and index.summary.layout is Layout.FLUSHED and not (known_cut or anatomy):
        window = PieceWindow(indexed_chunks(window, index))
    elif codec:
        events = Decompression(window, codec, anatomy, max_record_size if on_corrupt or anatomy else None).events()
        window = PieceWindow(events)
    offsets = index.offsets if index else None
    url = source.location.url
    return FrameParser(window, url, codec, max_record_size, on_corrupt, offsets, known_cut, hints).blocks()


def window_on(source: Source) -> Window:
    fill = source.filler()
    return Window(fill) if fill else PieceWindow([piece] for piece in source.pieces())


def record_limit(max_record_size: int) -> int:
    if operator.index(max_record_size) < 0:
        raise ValueError(f"max_record_size cannot be negative, as {max_record_size} is")
    return min(max_record_size, LARGEST_RECORD)


def scan_threads(entries: Iterable[Entry]) -> int:
    """How many of these shards to pass over at once."""

    def allowed(entry: Entry) -> int:
        concurrency = entry.location.store.concurrency
        memory = min(_MEMORY_PER_SCAN, 4 * ((entry.info and entry.info.size) or _MEMORY_PER_SCAN))
        return min(concurrency, _SCAN_MEMORY // memory) if concurrency > 1 else min(usable_cores(), 8)

    return min(map(allowed, entries), default=1)
