"""Random access to the records of a whole dataset."""

import copy
import hashlib
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, SupportsIndex, overload

import numpy as np

from tfrfs.format.frames import Block, Offsets
from tfrfs.index.sidecar import IndexOption
from tfrfs.parallel import ordered_map, usable_cores
from tfrfs.read.listing import Listing, Sources
from tfrfs.read.mapped import Mapped
from tfrfs.read.seeker import Seeker
from tfrfs.read.shard import Shard, ShardSequence
from tfrfs.read.stream import Records
from tfrfs.storage.resolve import Resolver, StorageOptions

_STRIDED_BATCH = 256


class Extent(NamedTuple):
    """One shard's part of a reader, and what it costs to read out of order. Sizes are means, in uncompressed bytes."""

    records: int
    frame_size: int
    chunk_size: int  # 0 if the shard is plain or forward only.
    forward_only: bool
    is_remote: bool
    concurrency: int


class Reader(Sequence[bytes]):
    """The records of `src` as a sequence, numbered through all its shards. A slice is a view.

    `index` is True (the sidecar), False, a URL or folder, or a file object. A shard with no index is scanned once, in
    memory. A reader can be shared by threads, pickled, and used after a fork. It reads each shard as it was on
    opening, and raises `ConflictError` if one is replaced. A dataset is read at `version`, by default the latest.
    """

    def __init__(
        self,
        src: Sources,
        *,
        version: int | None = None,
        index: IndexOption = True,
        max_record_size: int | None = None,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> None:
        resolver = Resolver(storage_options, filesystem)
        self._shards = ShardSequence(Listing(src, resolver, index, max_record_size, version=version))
        self._positions = range(self._shards.count)
        self._is_view = False

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, key: SupportsIndex) -> bytes: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: SupportsIndex | slice) -> bytes | Self:
        try:
            position = self._positions[key]
        except IndexError:
            raise IndexError(f"record {key} is out of range: there are {len(self):,}") from None
        except TypeError:
            raise TypeError(f"expected an integer or a slice, not {type(key).__name__}; take() reads many") from None
        if type(position) is int:
            shards = self._shards
            shard = shards.all[bisect_right(shards.ends, position)]
            return (shard.seeker or shards.seeker(shard)).record(position - shard.first)
        assert isinstance(position, range)
        view = copy.copy(self)
        view._positions, view._is_view = position, True
        return view

    def take(self, indices: Iterable[SupportsIndex]) -> list[bytes]:
        """The records at `indices`, in that order. Near ranges are merged and far ones fetched concurrently."""
        numbers = positions_in(indices, len(self))
        if not len(numbers):
            return []
        wanted, places = np.unique(numbers * self._positions.step + self._positions.start, return_inverse=True)
        shards, jobs = self._shards, self._plan(wanted)
        inflating = any(seeker.index.summary.codec for seeker, _ in jobs) and len(wanted) >= 4 * len(jobs)
        threads = shards.concurrency if shards.is_remote else usable_cores() if inflating else 1
        records = list(itertools.chain.from_iterable(ordered_map(lambda job: job[0].take(job[1]), jobs, threads)))
        return [records[place] for place in places.tolist()]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[bytes]:
        """`take`, under the name by which PyTorch asks for a batch."""
        return self.take(indices)

    def map(self, transform: Callable[[Any], Any], *, batched: bool = False) -> Mapped:
        """A view that gives `transform(record)`. A `batched` one gets a list and returns an item for each record."""
        return Mapped(self, transform, batched)

    def load_indexes(self, indices: Iterable[SupportsIndex]) -> None:
        """Load the indexes that these records need, so that threads which go on to read them do not each do so."""
        if len(numbers := positions_in(indices, len(self))):
            self._plan(np.unique(numbers * self._positions.step + self._positions.start))

    def __iter__(self) -> Iterator[bytes]:
        return Records.of(self.blocks())

    def __reversed__(self) -> Iterator[bytes]:
        return iter(self[::-1])

    def blocks(self) -> Generator[Block, None, None]:
        """The records in order, a block at a time, fetched ahead."""
        positions = self._positions
        if positions.step == 1:
            yield from self._shards.blocks(positions.start, positions.stop)
            return
        mean = sum(shard.summary.raw_size for shard in self._shards.all) // max(1, self._shards.ends[-1])
        size = max(1, min(_STRIDED_BATCH, (8 << 20) // max(1, mean)))
        first = 0
        for shard, records in self._shares():
            for start in range(first, first + records, size):
                block = Block.from_records(self.take(range(start, min(start + size, first + records))))
                block.url, block.first, block.partition = repr(self), start, shard.entry.partition
                yield block
            first += records

    @property
    def version(self) -> int | None:
        """The version of the dataset that it reads, and None for any other source."""
        return self._shards.snapshot.header.version if self._shards.snapshot else None

    @property
    def fingerprint(self) -> str:
        """A digest of which records these are. It survives a copy of the files, and changes when they do."""
        return fingerprint_of(self, with_content=True)

    @property
    def extents(self) -> list[Extent]:
        """The shards that hold these records, in order. Needs no I/O, and does not change as the reader is used."""
        extents = []
        for shard, records in self._shares():
            found, store = shard.summary, shard.entry.location.store
            # A scanned shard gains its restart points only once someone seeks in it.
            gains_points = found.chunks and not (found.layout.has_own_chunks or shard.entry.logged or shard.stored)
            forward = found.layout.is_forward_only or bool(gains_points)
            chunk_size = found.raw_size // found.chunks if found.chunks and not forward else 0
            sizes = found.raw_size // found.records, chunk_size
            extents.append(Extent(records, *sizes, forward, store.is_remote, store.concurrency))
        return extents

    def close(self) -> None:
        """Release files and indexes. Views close with the reader that they came from, and not by themselves."""
        if not self._is_view:
            self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shards, positions = self._shards.all, self._positions
        more = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
        view = f"[{positions.start}:{positions.stop}:{positions.step}]" if self._is_view else ""
        snapshot = self._shards.snapshot
        name = f"{snapshot.log.root.url!r} at version {self.version}" if snapshot else f"{shards[0].url!r}{more}"
        return f"<tfrfs.Reader {name}, {self._shards.ends[-1]} records>{view}"

    def _shares(self) -> list[tuple[Shard, int]]:
        """The shards that hold any of these records, in the records' order, and how many."""
        direction = 1 if self._positions.step > 0 else -1
        ascending, shards = self._positions[::direction], zip(self._shards.all, self._shards.ends, strict=True)
        counts = [(shard, bisect_left(ascending, end) - bisect_left(ascending, shard.first)) for shard, end in shards]
        return [(shard, count) for shard, count in counts[::direction] if count]

    def _plan(self, wanted: Offsets) -> list[tuple[Seeker, Offsets]]:
        shards = self._shards
        first, last = bisect_right(shards.ends, wanted.item(0)), bisect_right(shards.ends, wanted.item(-1))
        bounds = [0, *wanted.searchsorted(shards.ends[first:last]).tolist(), len(wanted)]
        groups = [
            (shard, wanted[start:stop] - shard.first)
            for shard, start, stop in zip(shards.all[first:], bounds, bounds[1:], strict=False)
            if start < stop
        ]
        unloaded = sum(shard.seeker is None for shard, _ in groups)
        seekers = ordered_map(shards.seeker, (shard for shard, _ in groups), min(shards.concurrency, unloaded))
        return [(seeker, job) for seeker, group in zip(seekers, groups, strict=True) for job in seeker.plan(group[1])]


def fingerprint_of(reader: Reader, with_content: bool) -> str:
    """Without the checksums of the content, it is the fingerprint that version 1 indexes give, and 0.1.0 saved."""
    digest = hashlib.blake2b(repr(reader._positions).encode(), digest_size=16)
    for summary in (shard.summary for shard in reader._shards.all):
        digest.update(b"%d %b" % (summary.records, summary.fingerprint.encode()))
        if with_content and summary.content is not None:
            digest.update(b"%d " % summary.content)
    return digest.hexdigest()


def positions_in(indices: Iterable[SupportsIndex], count: int) -> Offsets:
    """Indices as positions from 0, checked as a list would check them."""
    if isinstance(indices, str | bytes | bytearray) or not isinstance(indices, Iterable):
        raise TypeError(f"expected positions, as in [3], not {type(indices).__name__}")
    given: Any = indices if hasattr(indices, "__array__") or isinstance(indices, list) else list(indices)
    numbers = np.asarray(given)
    if not numbers.size:
        return np.zeros(0, np.int64)
    if numbers.dtype == object:  # Integers past 64 bits, or other types with __index__.
        if any(isinstance(number, bool) for number in numbers.flat):  # pandas makes such masks, and True is also 1.
            raise TypeError("expected positions, not a mask of bools: numpy.flatnonzero gives them")
        numbers = np.array([range(count)[number] for number in numbers])
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise TypeError(f"expected a flat sequence of integers, not {numbers.ndim} dimensions of {numbers.dtype}")
    least, most = int(numbers.min()), int(numbers.max())
    if least < -count or most >= count:
        raise IndexError(f"record {most if most >= count else least} is out of range: there are {count:,}")
    numbers = numbers.astype(np.int64, copy=False)
    return numbers % count if least < 0 else numbers
