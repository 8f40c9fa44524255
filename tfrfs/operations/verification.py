"""Check all of a dataset: every record, every index, and what TensorFlow would make of each file."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfrfs.errors import BadIndexError, CorruptError, IncompatibleError, NotTFRecordError, TFRecordError
from tfrfs.format.codecs import Anatomy
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE
from tfrfs.format.index import Index, Layout
from tfrfs.format.tensorflow import gzip_bytes_delivered
from tfrfs.index.scan import Progress, record_limit, scan, scan_threads, window_on
from tfrfs.index.sidecar import IndexOption, Sidecar, sidecars_for
from tfrfs.parallel import ordered_map
from tfrfs.read.seeker import Seeker
from tfrfs.read.shard import Shard, blocks_of
from tfrfs.read.stream import Stream
from tfrfs.storage.listing import Entry, Sources, expand
from tfrfs.storage.resolve import Resolver, StorageOptions

_MOST_PROBLEMS = 100  # For each shard.


def verify(
    src: Sources,
    *,
    index: IndexOption = True,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> list[TFRecordError]:
    """Read every byte of every shard and index, in parallel, and return the problems: none if all is sound.

    Each is a `CorruptError`, a `BadIndexError` or an `IncompatibleError`. A shard is given up after 100 of them. A
    missing index is not a problem.
    """
    resolver = Resolver(storage_options, filesystem)
    entries, limit = expand(src, resolver), record_limit(max_record_size)
    jobs = zip(entries, sidecars_for(entries, index, resolver), strict=True)
    found = ordered_map(lambda job: _verify_shard(*job, limit, progress), jobs, scan_threads(entries))
    return list(itertools.chain.from_iterable(found))


def _verify_shard(entry: Entry, sidecar: Sidecar | None, limit: int, progress: Progress) -> list[TFRecordError]:
    problems: list[TFRecordError] = []

    def note(error: CorruptError) -> None:
        if isinstance(error, NotTFRecordError) or len(problems) + 1 == _MOST_PROBLEMS:
            raise error
        problems.append(error)

    anatomy, raw_size = Anatomy(), 0
    entry = entry._replace(info=entry.info or entry.location.store.stat(entry.location))
    stream = Stream.open(entry, sidecar)
    with contextlib.closing(stream.source) as source:
        guide = stream.guide()
        agrees = guide is not None
        try:
            for block in scan(source, limit, note, index=guide, known_cut=stream.cut, anatomy=anatomy):
                if guide and agrees:
                    listed = guide.offsets[block.first : block.first + len(block) + 1]
                    agrees = np.array_equal(listed, block.offsets + raw_size)
                raw_size += len(block.data)
                if progress:
                    progress(len(block.data))
        except CorruptError as error:
            problems.append(error)
        if problems:  # An index cannot be judged against damaged data.
            return problems
        if sidecar and not entry.is_stream():
            try:
                _check_index(
                    entry, sidecar, limit, anatomy, bool(guide and agrees and guide.summary.raw_size == raw_size)
                )
            except (BadIndexError, CorruptError) as error:
                problems.append(error)
        reasons = _tensorflow_troubles(entry, anatomy, raw_size)
        return problems + [IncompatibleError(source.location.url, reason) for reason in reasons]


def _check_index(entry: Entry, sidecar: Sidecar, limit: int, anatomy: Anatomy, lengths_agree: bool) -> None:
    shard = Shard.open(entry, sidecar, limit)
    if shard.found is None:
        return
    seeker = shard.load(for_seeking=False)
    if not lengths_agree or shard.summary.codec != anatomy.codec:
        raise sidecar.error(entry.location, "lists other records than the shard holds")
    if seeker.layout is Layout.RESTARTS:
        _read_through(seeker)
    elif seeker.index.summary.chunks and not _chunks_agree(seeker.index, anatomy):
        raise sidecar.error(entry.location, "lists other chunks than the shard holds")


def _chunks_agree(index: Index, anatomy: Anatomy) -> bool:
    starts, _, _, raw_sizes, crcs = anatomy.columns()
    listed = index.chunk_starts[:-1], np.diff(index.chunk_offsets), index.chunk_crcs
    return index.summary.layout is anatomy.layout and all(map(np.array_equal, listed, (starts, raw_sizes, crcs)))


def _read_through(seeker: Seeker) -> None:
    deque(blocks_of([(seeker, 0, seeker.index.summary.records)], seeker.remote), maxlen=0)


def _tensorflow_troubles(entry: Entry, anatomy: Anatomy, raw_size: int) -> Iterator[str]:
    location = entry.location
    if entry.info and entry.info.uncommitted:
        yield "an append is unfinished, and TensorFlow would read its tail: run `tfrfs repair` if its writer has died"
    if anatomy.codec == "zlib" and anatomy.streams > 1:
        yield f"TensorFlow would read only the first of its {anatomy.streams:,} zlib streams: run `tfrfs convert`"
    is_one_stream = anatomy.streams == 1 and not (anatomy.has_members or anatomy.padded)
    if anatomy.codec != "gzip" or anatomy.layout is Layout.MEMBERS or is_one_stream:
        return
    if entry.is_stream():  # It cannot be read a second time.
        yield "TensorFlow may stop early on gzip members that are not padded: verify it as a file, or convert it"
        return
    delivered, fails = gzip_bytes_delivered(window_on(location.open(entry.info)))
    if fails:
        yield "TensorFlow would raise DataLossError at the zeros after a gzip member: run `tfrfs convert`"
    elif delivered < raw_size:
        lost = f"{raw_size - delivered:,} of its {raw_size:,} bytes"
        yield f"TensorFlow would silently stop at a gzip member's end, and miss {lost}: run `tfrfs convert`"
