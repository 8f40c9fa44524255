"""Streaming: every record in order, with no need for an index or for seeking."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrfs.errors import BadIndexError, ConflictError
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE, Block
from tfrfs.format.index import SUMMARY_SIZE, Index, Summary
from tfrfs.format.parser import Hints
from tfrfs.index.scan import OnCorrupt, record_limit, scan
from tfrfs.index.sidecar import IndexOption, Sidecar, sidecars_for, truncation
from tfrfs.parallel import ordered_map
from tfrfs.storage.base import Source
from tfrfs.storage.fileobject import open_for_one_pass
from tfrfs.storage.listing import Entry, Sources, expand
from tfrfs.storage.local import LocalStore
from tfrfs.storage.resolve import Resolver, StorageOptions

_WORTH_HINTS = 2000
_SHARDS_AHEAD = 16


def read(
    src: Sources,
    *,
    on_corrupt: OnCorrupt = None,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    index: IndexOption = True,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> Iterator[bytes]:
    """Stream the records of `src`: a URL, path, folder, glob, `name@N` spec, list of those, or binary file object.

    Every sound record before any damage is yielded, and then `CorruptError` is raised. With `on_corrupt`, the error is
    passed to it instead, and reading resumes at the next sound record. An index, if there is one, serves only to
    go faster, to notice truncation and to step over damage exactly.
    """
    blocks = read_blocks(
        src,
        on_corrupt=on_corrupt,
        max_record_size=max_record_size,
        index=index,
        storage_options=storage_options,
        filesystem=filesystem,
    )
    return Records.of(blocks)


def read_blocks(
    src: Sources,
    *,
    on_corrupt: OnCorrupt = None,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    index: IndexOption = True,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> Generator[Block, None, None]:
    """`read`, a block at a time. No block is empty or spans two shards."""
    if on_corrupt is not None and not callable(on_corrupt):
        raise TypeError(f"on_corrupt must be a function of one CorruptError, not {on_corrupt!r}")
    resolver = Resolver(storage_options, filesystem)
    entries = expand(src, resolver)
    return stream_entries(entries, sidecars_for(entries, index, resolver), record_limit(max_record_size), on_corrupt)


def stream_entries(
    entries: list[Entry], sidecars: list[Sidecar | None], max_record_size: int, on_corrupt: OnCorrupt = None
) -> Generator[Block, None, None]:
    threads = min(_SHARDS_AHEAD, max(entry.location.store.concurrency for entry in entries))
    opened = ordered_map(lambda pair: Stream.open(*pair), zip(entries, sidecars, strict=True), threads, threads)
    with contextlib.closing(opened):
        for stream in opened:
            with contextlib.closing(stream.source):
                index, hints = (stream.guide(), None) if on_corrupt else (None, stream.hints())
                yield from scan(
                    stream.source, max_record_size, on_corrupt, index=index, known_cut=stream.cut, hints=hints
                )


class Records(itertools.chain[bytes]):
    """The records of some blocks. A generator would cost a small record more than all its checks do."""

    _blocks: Generator[Block, None, None]

    @classmethod
    def of(cls, blocks: Generator[Block, None, None]) -> "Records":
        records = cls.from_iterable(map(Block.records, blocks))
        assert isinstance(records, Records)
        records._blocks = blocks
        return records

    def close(self) -> None:
        """Stop early, and release the file and any threads now."""
        self._blocks.close()
        for _ in self:
            pass


class Stream(NamedTuple):
    """A shard opened for one pass, with what its index says if it has a readable one."""

    source: Source
    sidecar: Sidecar | None
    summary: Summary | None
    cut: str | None

    @classmethod
    def open(cls, entry: Entry, sidecar: Sidecar | None) -> "Stream":
        location = entry.location
        try:
            # To compare a file object with its index, its size is needed.
            source = open_for_one_pass(location, entry.info or (location.find() if sidecar else None))
            source.prefetch()
        except ConflictError:  # It changed since it was listed, and none of it has been used yet.
            source = open_for_one_pass(location, None)
        summary = cut = None
        with contextlib.suppress(BadIndexError, ConflictError):
            if sidecar and (found := sidecar.summary(location)):
                summary = found[0]
                cut = truncation(summary, source)
        if cut and (now := location.find()) and now.version != source.info.version:
            summary = cut = None  # The index is that of a later version.
        return cls(source, sidecar, summary, cut)

    def hints(self) -> Hints | None:
        """Record lengths straight from a local index, a block's worth at a time. That saves searching for frames."""
        summary, sidecar = self.summary, self.sidecar
        is_local = sidecar and isinstance(sidecar.location.store, LocalStore)
        if not (summary and sidecar and is_local and summary.records > _WORTH_HINTS):
            return None
        index = functools.cache(sidecar.location.open)

        def lengths(first: int, size: int) -> NDArray[np.unsignedinteger]:
            stop = min(summary.records, first + 16 + size * summary.records * 9 // (8 * summary.raw_size))
            data = b""
            with contextlib.suppress(OSError, ConflictError):  # The stream does as well without.
                data = index().read(*(SUMMARY_SIZE + summary.width * n for n in (first, stop))) if first < stop else b""
            return np.frombuffer(data, f"<u{summary.width}")

        return lengths

    def guide(self) -> Index | None:
        """The index, if it fits. Damage may have changed the fingerprint, so the size has to do."""
        if self.sidecar and self.summary and (self.cut or self.summary.fingerprint.size == self.source.size):
            with contextlib.suppress(BadIndexError, ConflictError, FileNotFoundError):
                return self.sidecar.decode(self.source.location, self.sidecar.location.get())
        return None
