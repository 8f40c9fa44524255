"""An index from a shard's own bytes."""

import importlib.util
import io

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from tfrfs.format import chunks, deflating
from tfrfs.format.codecs import Anatomy
from tfrfs.format.index import Index, IndexBuilder, Layout, Summary, seal
from tfrfs.format.key_table import KeyTableBuilder
from tfrfs.format.scan import Progress, scan, window_on
from tfrfs.index.sidecar import fingerprint_of
from tfrfs.storage.base import Source
from tfrfs.storage.cache.store import checking
from tfrfs.storage.fileobject import SourceFile

LONGEST_RESTART_SPAN = 32 << 20

_SHORT_ENOUGH = 2 << 20  # This much inflates in under 5 ms, and needs no restart point.
_LEAST_RESTART_SPAN = 512 << 10
_WINDOW_SHARE = 0.035  # Of the compressed bytes since the last restart point.


def index_by_scan(
    source: Source, max_record_size: int | None, progress: Progress = None, keys: KeyTableBuilder | None = None
) -> bytes:
    """Check every record and list it. Another tool's long gzip or zlib is left for `with_restart_points`."""
    anatomy, builder = Anatomy(), IndexBuilder(None, Layout.PLAIN)
    with checking(source):
        for block in scan(source, max_record_size, anatomy=anatomy):
            builder.add_block(block)
            if keys:
                keys.add_block(block)
            if progress:
                progress(len(block.data))
    if anatomy.codec:
        builder.codec, builder.layout = anatomy.codec, Layout.SEQUENTIAL
    fingerprint = fingerprint_of(source)
    encoded = builder.encode(fingerprint)
    if anatomy.codec not in chunks.STREAM_HEADERS:
        return encoded
    index = Index.decode(encoded)
    chunked = _own_chunks(index, anatomy)
    if not chunked and 0 < builder.raw_size <= _SHORT_ENOUGH:
        chunked = _restart_chunks(source, index, [])
    return chunked.encode(fingerprint) if chunked else encoded


def wants_restart_points(summary: Summary) -> bool:
    is_deflate = summary.codec in chunks.STREAM_HEADERS
    return summary.layout.is_forward_only and is_deflate and summary.raw_size > _SHORT_ENOUGH


def can_find_restart_points() -> bool:
    return importlib.util.find_spec("rapidgzip") is not None


def with_restart_points(source: Source, encoded: bytes, sealed: bool = False) -> bytes:
    """The index with restart points added, if the shard needs and allows them."""
    index = Index.decode(encoded)
    summary = index.summary
    if not (wants_restart_points(summary) and can_find_restart_points()):
        return encoded
    builder = _restart_chunks(source, index, _block_starts(source, summary.raw_size), sealed)
    return builder.encode(summary.fingerprint, sealed) if builder else encoded


def _own_chunks(index: Index, anatomy: Anatomy) -> IndexBuilder | None:
    """The chunks that we wrote, if they are all that the file holds, and are what their headers say."""
    starts, sizes, records, raw_sizes, crcs = anatomy.columns()
    if not anatomy.layout.has_own_chunks or records.sum() != index.summary.records:
        return None
    if not np.array_equal(index.offsets[records.cumsum()], raw_sizes.cumsum()):
        return None
    builder = IndexBuilder.from_records_of(index, anatomy.layout)
    if builder.records:
        builder.add_chunks(starts, int(starts[-1] + sizes[-1]), raw_sizes, crcs)
    return builder


def _restart_chunks(
    source: Source, index: Index, candidates: list[tuple[int, int]], sealed: bool = False
) -> IndexBuilder | None:
    """Inflate from each candidate (bit position, raw offset) to the next, and keep those worth their window."""
    codec, end = str(index.summary.codec), (8 * source.size, index.summary.raw_size)
    builder, file = IndexBuilder.from_records_of(index, Layout.RESTARTS), window_on(source)
    kept, kept_window = (0, 0), b""
    at, history = kept, None
    for point in [*candidates, end]:
        size = (point[0] + 7) // 8 - file.position
        if max(point[1] - kept[1], size) > LONGEST_RESTART_SPAN:
            return None
        packed = file.peek(size)
        try:
            raw = deflating.inflate_from(
                codec, packed[at[0] // 8 - file.position :], at[0] % 8, history, point[1] - at[1]
            )
        except deflating.ERRORS:
            return None
        if len(raw) != point[1] - at[1]:
            return None
        at, history = point, ((history or b"") + raw[-deflating.WINDOW :])[-deflating.WINDOW :]
        if point != end and point[1] - kept[1] < _LEAST_RESTART_SPAN:
            continue
        saved = deflating.compress_raw(history)
        if point == end or len(saved) <= _WINDOW_SHARE * size:
            builder.add_chunks([file.position], point[0] // 8, [point[1] - kept[1]], [crc32c(packed)])
            builder.add_restart(kept[0] % 8, seal(kept_window, packed) if sealed else kept_window)
            file.advance(point[0] // 8 - file.position)
            kept, kept_window = point, saved
    return builder


def _block_starts(source: Source, raw_size: int) -> list[tuple[int, int]]:
    """Starts of deflate blocks, a few for each restart point wanted. Python's zlib cannot tell them."""
    import rapidgzip

    spacing = max(32 << 10, (256 << 10) * source.size // raw_size)
    file = io.BufferedReader(SourceFile(source), 4 << 20)
    try:
        with rapidgzip.RapidgzipFile(file, parallelization=1, chunk_size=spacing) as inflater:
            found = inflater.block_offsets()
    except (RuntimeError, ValueError):  # It refuses some files that zlib reads. They stay sequential.
        return []
    by_offset = {offset: bit for bit, offset in sorted(found.items()) if 0 < offset < raw_size}
    return [(bit, offset) for offset, bit in by_offset.items()]
