"""Shards opened for random access: each one pinned to a version, with an index that is known to be its own."""

import contextlib
import io
import itertools
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from tfrfs.errors import BadIndexError, ConflictError, CorruptError
from tfrfs.format.frames import Block
from tfrfs.format.index import SUMMARY_SIZE, Index, Layout, Summary
from tfrfs.index.building import index_by_scan, with_restart_points
from tfrfs.index.scan import Progress, scan_threads
from tfrfs.index.sidecar import Sidecar, fingerprint_of, truncation
from tfrfs.parallel import ordered_map, usable_cores
from tfrfs.read.frame_access import HELD_WHOLE
from tfrfs.read.seeker import Seeker
from tfrfs.storage import retry
from tfrfs.storage.base import Source
from tfrfs.storage.listing import Entry

_LOADED_BYTES = 1 << 30  # Indexes of about 130 million records.
_LOADED_SEQUENTIAL = 16  # Each may hold a codec's state, threads and inflated data.
_ATTEMPTS = 10
_SPANS_AHEAD = 8


@dataclass(eq=False)
class Shard:
    """`stored` is the encoded index, if it came whole with its header or from a scan."""

    source: Source
    sidecar: Sidecar | None
    max_record_size: int
    found: Summary | None = None
    stored: bytes | None = None
    scanned: bool = False
    first: int = 0
    seeker: Seeker | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"seeker": None}

    @classmethod
    def open(cls, entry: Entry, sidecar: Sidecar | None, max_record_size: int) -> "Shard":
        """Pin the shard and match its index, if it has one. Reads three small ranges at most."""
        location = entry.location
        info = entry.info or location.store.stat(location)
        for attempt in range(_ATTEMPTS):
            if info.size is None:
                raise io.UnsupportedOperation(f"{location.url} cannot seek: stream it with tfrfs.read")
            try:
                shard = cls(location.open(info), sidecar, max_record_size)
                shard._match_index()
                break
            except (BadIndexError, ConflictError, CorruptError, FileNotFoundError) as error:
                # A writer may have published between our look at the shard and our look at its index. Where there
                # are no locks, a slow writer's index may also stand for a moment beside a later writer's shard.
                before, info = info, location.store.stat(location)
                if attempt == _ATTEMPTS - 1:
                    raise
                if info.version == before.version and isinstance(error, BadIndexError | CorruptError):
                    if location.store.concurrency == 1 or attempt >= 3:
                        raise
                    retry.sleep(0.05 * 2**attempt)
        return shard

    @property
    def summary(self) -> Summary:
        assert self.found is not None
        return self.found

    @property
    def url(self) -> str:
        return self.source.location.url

    def scan(self, progress: Progress = None) -> None:
        self._store(index_by_scan(self.source, self.max_record_size, progress))
        self.scanned = True

    def load(self, for_seeking: bool = True) -> Seeker:
        """A seeker. Finding restart points is slow, so that waits until someone is going to seek."""
        if self.seeker:
            return self.seeker
        data = self.stored or self._fetch_index()
        if self.scanned and for_seeking:
            data = self._store(with_restart_points(self.source, data))
        sidecar = None if self.scanned else self.sidecar
        index = sidecar.decode(self.source.location, data) if sidecar else Index.decode(data)
        return Seeker(self.source, index, sidecar, self.max_record_size)

    def _store(self, data: bytes) -> bytes:
        self.stored, self.found = data, Summary.decode(data, len(data))
        return data

    def _fetch_index(self) -> bytes:
        assert self.sidecar is not None
        with contextlib.suppress(FileNotFoundError, ConflictError):
            data = self.sidecar.location.get()
            if data[:SUMMARY_SIZE] == self.summary.encode():
                return data
        # The index went, or changed, after the shard was opened. If the shard changed too, the scan says so.
        opened = self.summary
        self.scan()
        if self.summary.records != opened.records:
            self.found, self.stored, self.scanned = opened, None, False
            raise self.sidecar.error(self.source.location, "gave a wrong number of records")
        assert self.stored is not None
        return self.stored

    def _match_index(self) -> None:
        source, location = self.source, self.source.location
        if not self.sidecar or not (found := self.sidecar.summary(location)):
            return
        self.found, self.stored = found
        if reason := truncation(self.summary, source):
            index = self.sidecar.decode(location, self.stored or self.sidecar.location.get())
            kept = source.size if self.summary.layout is Layout.PLAIN else 0
            if self.summary.chunks:
                kept = index.chunk_offsets.item(max(0, int(index.chunk_starts.searchsorted(source.size, "right")) - 1))
            record = int(index.offsets.searchsorted(kept, "right")) - 1
            raise CorruptError(location.url, record, index.offsets.item(record), reason)
        if source.size != self.summary.fingerprint.size or fingerprint_of(source) != self.summary.fingerprint:
            raise self.sidecar.error(location, "was made for other content: the shard has changed, or is damaged")


class Shards:
    """The shards of a dataset, numbered through. Keeps a bounded amount of their indexes loaded."""

    def __init__(
        self, entries: list[Entry], sidecars: list[Sidecar | None], max_record_size: int, progress: Progress = None
    ) -> None:
        self.concurrency = max((entry.location.store.concurrency for entry in entries), default=1)
        pairs = zip(entries, sidecars, strict=True)
        self.all = list(ordered_map(lambda pair: Shard.open(*pair, max_record_size), pairs, self.concurrency))
        unindexed = [shard for shard in self.all if shard.found is None]
        threads = scan_threads(Entry(shard.source.location, shard.source.info) for shard in unindexed)
        deque(ordered_map(lambda shard: shard.scan(progress), unindexed, threads), maxlen=0)
        self.ends = list(itertools.accumulate(shard.summary.records for shard in self.all))
        for shard, end in zip(self.all, self.ends, strict=True):
            shard.first = end - shard.summary.records
        self.closed = False
        self._loaded: deque[tuple[Shard, int]] = deque()
        self._weight = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": deque(), "_weight": 0}

    def seeker(self, shard: Shard, for_seeking: bool = True) -> Seeker:
        """Takes no lock, which a fork could inherit held. Threads that race here only load an index twice."""
        if seeker := shard.seeker:
            return seeker
        if self.closed:
            raise ValueError("the reader is closed")
        seeker = shard.load(for_seeking)
        if not for_seeking or shard.seeker:
            return seeker
        weight = seeker.index.nbytes
        if seeker.layout is Layout.SEQUENTIAL:
            weight += _LOADED_BYTES // _LOADED_SEQUENTIAL
        elif seeker.layout is not Layout.PLAIN:  # It keeps the last chunk read.
            weight += min(HELD_WHOLE, shard.summary.raw_size // max(1, shard.summary.chunks))
        shard.seeker = seeker
        self._loaded.append((shard, weight))
        self._weight += weight
        with contextlib.suppress(IndexError):
            while self._weight > _LOADED_BYTES and len(self._loaded) > 1:
                oldest, weight = self._loaded.popleft()
                oldest.seeker = None
                self._weight -= weight
        return seeker

    def runs(self, start: int, stop: int) -> list[tuple[Shard, int, int]]:
        """Records `start` to `stop` of the dataset, as a run in each shard that has any of them."""
        shards = self.all[bisect_right(self.ends, start) : bisect_left(self.ends, stop) + 1]
        runs = (
            (shard, max(0, start - shard.first), min(shard.summary.records, stop - shard.first)) for shard in shards
        )
        return [run for run in runs if run[1] < run[2]]

    def blocks(self, start: int, stop: int) -> Generator[Block, None, None]:
        def load(run: tuple[Shard, int, int]) -> tuple[Seeker, int, int]:
            return self.seeker(run[0], for_seeking=run[1] > 0).fresh(), run[1], run[2]

        return blocks_of(ordered_map(load, self.runs(start, stop), min(self.concurrency, 4)), self.concurrency > 1)

    def close(self) -> None:
        self.closed = True
        self._loaded.clear()
        for shard in self.all:
            shard.seeker = None
            shard.source.close()


def blocks_of(runs: Iterable[tuple[Seeker, int, int]], remote: bool) -> Generator[Block, None, None]:
    """Runs of records as blocks, fetched and inflated ahead. Sound records before any damage come out first."""

    def spans() -> Generator[tuple[Seeker, int, int] | Block, None, None]:
        for seeker, start, stop in runs:
            if seeker.layout is Layout.SEQUENTIAL:  # Only one thread, going forward, reads these well.
                yield from itertools.starmap(seeker.block, seeker.spans(start, stop))
            else:
                yield from ((seeker, *span) for span in seeker.spans(start, stop))

    def fetch(span: tuple[Seeker, int, int] | Block) -> tuple[Block | None, Exception | None]:
        if isinstance(span, Block):
            return span, None
        seeker, start, stop = span
        try:
            return seeker.block(start, stop), None
        except (CorruptError, BadIndexError) as error:
            return seeker.block(start, error.record) if error.record and error.record > start else None, error

    threads = _SPANS_AHEAD if remote else min(usable_cores(), _SPANS_AHEAD)
    with contextlib.closing(ordered_map(fetch, spans(), threads, min(2 * threads, _SPANS_AHEAD))) as results:
        for block, error in results:
            if block:
                yield block
            if error:
                raise error
