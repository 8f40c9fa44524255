"""Join, cut up and remove records, copying stored bytes wherever they can stay as they are."""

import itertools
import operator
import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from tfrfs.errors import PartialWriteError
from tfrfs.format.chunks import DEFAULT_CHUNK_SIZE, Packing
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE, Offsets
from tfrfs.index.scan import Progress, record_limit
from tfrfs.index.sidecar import IndexOption, sidecars_for
from tfrfs.operations.convert import convert
from tfrfs.operations.plan import Piece, Plan, Product
from tfrfs.parallel import lazy_property
from tfrfs.read.reader import positions_in
from tfrfs.read.shard import Shards
from tfrfs.storage.base import Location
from tfrfs.storage.listing import Entry, Sources, expand
from tfrfs.storage.resolve import Name, Resolver, StorageOptions, Target
from tfrfs.write.copying import NOTHING
from tfrfs.write.shard_set import ShardSet
from tfrfs.write.sharded_writer import ShardLimits

Selection: TypeAlias = Iterable[SupportsIndex] | slice | Callable[[bytes], object]


def concat(srcs: Sources, dst: Target, *, progress: Progress = None, **options: Any) -> int:
    """Write the records of `srcs`, in order, to `dst`, which may be one of them. Return how many there are.

    `options` are `mode` ("w" or "x"), `compression`, `level`, `chunk_size`, `single_member`, `index`,
    `max_record_size`, `storage_options` and `filesystem`, as for `Writer`. `progress` is called with counts of
    uncompressed bytes done.
    """
    editor = Editor(srcs, progress=progress, **options)
    if editor.has_streams:
        return convert(editor.locations, dst, progress=progress, **options)
    plan = editor.concat(dst)
    plan.run(progress)
    return plan.products[0].records


def split(
    src: Sources,
    pattern: Name,
    *,
    shards: int | None = None,
    max_records: int | None = None,
    max_bytes: int | None = None,
    progress: Progress = None,
    **options: Any,
) -> list[str]:
    """Cut `src`, in order, into `shards` even parts, or into parts within `max_records` and `max_bytes`.

    `pattern` holds `{shard}` and may hold `{shards}`, as in "train-{shard:05d}-of-{shards:05d}.gz". Further files that
    fit it are removed, as by `ShardedWriter`. Return the URLs written. `options` are as for `concat`.
    """
    plan = Editor(src, progress=progress, **options).split(pattern, shards, max_records, max_bytes)
    plan.run(progress)
    return [product.location.url for product in plan.products]


def remove(
    src: Sources, indices: Selection, *, dst: Target | None = None, progress: Progress = None, **options: Any
) -> int:
    """Remove the records at these positions of the whole dataset, or those for which a function returns true.

    Only the shards affected are rewritten, each in its own codec. With `dst`, the source stays and the result goes to
    one file, to a folder (one that exists, or a name that ends in "/"), or to a `{shard}` pattern. Return how many
    records were removed. `options` are as for `concat`.
    """
    editor = Editor(src, progress=progress, in_place=dst is None, **options)
    doomed = editor.select(indices)
    editor.run_removal(editor.remove(doomed, dst), doomed)
    return len(doomed)


@dataclass
class Editor:
    """Opens the sources of an edit and plans it."""

    src: Sources
    mode: str = "w"
    compression: str | None = "infer"
    level: int | None = None
    chunk_size: int = DEFAULT_CHUNK_SIZE
    single_member: bool = False
    index: IndexOption = True
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE
    storage_options: StorageOptions = None
    filesystem: Any = None
    progress: Progress = None
    in_place: bool = False

    def __post_init__(self) -> None:
        self._packing("")  # A bad option should fail before a long scan.
        self._resolver = Resolver(self.storage_options, self.filesystem)
        self._entries = expand(self.src, self._resolver)

    @lazy_property
    def shards(self) -> Shards:
        sidecars = sidecars_for(self._entries, self.index if self.in_place else True, self._resolver)
        return Shards(self._entries, sidecars, record_limit(self.max_record_size), self.progress)

    @property
    def records(self) -> int:
        return self.shards.ends[-1]

    @property
    def locations(self) -> list[Location]:
        return [entry.location for entry in self._entries]

    @property
    def has_streams(self) -> bool:
        """Whether a source cannot seek, and so can only be converted."""
        return any(entry.is_stream() for entry in self._entries)

    def concat(self, dst: Target) -> Plan:
        return self._into_file(dst, self._pieces(NOTHING))

    def split(self, pattern: Name, count: int | None, max_records: int | None, max_bytes: int | None) -> Plan:
        if (count is None) == (max_records is None and max_bytes is None):
            raise ValueError("give either shards, or max_records or max_bytes")
        if count is not None and operator.index(count) < 1:
            raise ValueError(f"shards must be at least 1, not {count}")
        if count is None:
            cuts = self._cuts_within(ShardLimits(max_records, max_bytes))
        else:
            size, larger = divmod(self.records, count)
            cuts = [number * size + min(number, larger) for number in range(count + 1)]
        groups = [[Piece(*run) for run in self.shards.runs(*bounds)] for bounds in itertools.pairwise(cuts)]
        return self._into_set(pattern, groups)

    def select(self, indices: Selection) -> Offsets:
        """The positions meant, ascending and distinct."""
        if callable(indices):
            records = itertools.chain.from_iterable(block.records() for block in self.shards.blocks(0, self.records))
            return np.fromiter((number for number, record in enumerate(records) if indices(record)), np.int64)
        given = np.arange(*indices.indices(self.records)) if isinstance(indices, slice) else indices
        return np.unique(positions_in(given, self.records))

    def remove(self, doomed: Offsets, dst: Target | None) -> Plan:
        pieces = self._pieces(doomed)
        if dst is None:
            return self._in_place([piece for piece in pieces if len(piece.drop)])
        name = os.fspath(dst) if isinstance(dst, str | os.PathLike) else ""
        if "{shard" in name:
            return self._into_set(name, [[piece] for piece in pieces])
        place = self._resolver.locate(dst)
        if not (name.endswith("/") or (name and place.store.is_folder(place.path))):
            return self._into_file(place, pieces)
        names = [entry.name or entry.location.name for entry in self._entries]
        entries = [Entry(place.at(posixpath.join(place.path, name)), None, name) for name in names]
        sidecars = sidecars_for(entries, self.index, self._resolver)
        products = [
            Product(entry.location, self._packing(entry.location.name), sidecar, [piece])
            for entry, sidecar, piece in zip(entries, sidecars, pieces, strict=True)
        ]
        return Plan(self.shards.all, products, self.mode)

    def run_removal(self, plan: Plan, doomed: Offsets) -> None:
        try:
            plan.run(self.progress)
        except PartialWriteError as error:
            edited = [
                piece
                for product in plan.products
                for piece in product.pieces
                if product.location.url in error.changed and product.location.same_as(piece.shard.source.location)
            ]
            if not edited:
                raise
            gone = np.concatenate([piece.drop + piece.shard.first for piece in edited])
            left = np.setdiff1d(doomed, gone)
            remaining = (left - gone.searchsorted(left)).tolist()
            raise PartialWriteError(error.changed, error.unchanged, error.cause, remaining) from error.__cause__

    def _pieces(self, doomed: Offsets) -> list[Piece]:
        drops = np.split(doomed, doomed.searchsorted(self.shards.ends[:-1]))
        pairs = zip(self.shards.all, drops, strict=True)
        return [Piece(shard, 0, shard.summary.records, drop - shard.first) for shard, drop in pairs]

    def _cuts_within(self, limits: ShardLimits) -> list[int]:
        cuts, size = [0], 0
        for shard in self.shards.all:
            offsets, start = shard.load(for_seeking=False).index.offsets, 0
            while start < shard.summary.records:
                fitting = limits.fitting(offsets[start:], shard.first + start - cuts[-1], size)
                size += offsets.item(start + fitting) - offsets.item(start)
                start += fitting
                if not fitting:
                    cuts.append(shard.first + start)
                    size = 0
        return [*cuts, self.records]

    def _in_place(self, pieces: list[Piece]) -> Plan:
        if len({entry.location.identity for entry in self._entries}) < len(self._entries):
            raise ValueError("a shard is listed twice, so positions in it are ambiguous")
        products = []
        for piece in pieces:
            shard, location = piece.shard, piece.shard.source.location
            packing = self._packing("").like(shard.summary.codec, shard.summary.layout, shard.url, self.compression)
            products.append(Product(location, packing, shard.sidecar, [piece]))
        return Plan(self.shards.all, products, self.mode)

    def _into_file(self, dst: Target, pieces: list[Piece]) -> Plan:
        location = self._resolver.locate_shard(dst)
        (sidecar,) = sidecars_for([Entry(location, None)], self.index, self._resolver)
        return Plan(self.shards.all, [Product(location, self._packing_at(location), sidecar, pieces)], self.mode)

    def _into_set(self, pattern: Name, groups: list[list[Piece]]) -> Plan:
        shard_set = ShardSet(pattern, self._resolver, self.index, len(groups))
        places = map(shard_set.location, range(len(groups)))
        products = [
            Product(place, self._packing(place.name), shard_set.sidecar(place), pieces)
            for place, pieces in zip(places, groups, strict=True)
        ]
        return Plan(self.shards.all, products, self.mode, shard_set)

    def _packing_at(self, location: Location) -> Packing:
        """By the name, unless the file is a source: that is an edit in place, and keeps its codec."""
        for shard in self.shards.all:
            if (
                str(self.compression).lower() == "infer"
                and shard.source.size
                and location.same_as(shard.source.location)
            ):
                return self._packing("").like(shard.summary.codec, shard.summary.layout, shard.url, self.compression)
        return self._packing(location.name)

    def _packing(self, name: str) -> Packing:
        return Packing.choose(name, self.compression, self.level, self.chunk_size, self.single_member)
