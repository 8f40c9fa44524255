"""An edit as a list of shards to make, so that it can be checked, or shown, before anything changes."""

import errno
import graphlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfrfs.errors import ConflictError
from tfrfs.format.chunks import Packing
from tfrfs.format.frames import Offsets
from tfrfs.index.scan import Progress
from tfrfs.index.sidecar import Sidecar
from tfrfs.parallel import lazy_property, ordered_map
from tfrfs.read.seeker import Seeker
from tfrfs.read.shard import Shard
from tfrfs.storage.base import Expect, Location, Traits
from tfrfs.write.copying import NOTHING, copy_records
from tfrfs.write.output import Output
from tfrfs.write.shard_set import ShardSet, publish_together
from tfrfs.write.sink import abort_after

_INDEXES_AHEAD = 8


class Piece(NamedTuple):
    """Records `start` to `stop` of a shard, but for those in `drop`."""

    shard: Shard
    start: int
    stop: int
    drop: Offsets = NOTHING


class Product(NamedTuple):
    """One shard to make."""

    location: Location
    packing: Packing
    sidecar: Sidecar | None
    pieces: Sequence[Piece]

    @property
    def records(self) -> int:
        return sum(piece.stop - piece.start - len(piece.drop) for piece in self.pieces)


@dataclass
class Plan:
    """A product replaces a source of the same name only if that is unchanged, and another file only in mode "w"."""

    sources: Sequence[Shard]
    products: Sequence[Product]
    mode: str
    shard_set: ShardSet | None = None
    _by_identity: dict[Hashable, Shard] = field(init=False)

    def __post_init__(self) -> None:
        check_mode(self.mode)
        self._by_identity = {shard.source.location.identity: shard for shard in self.sources}
        if len({product.location.identity for product in self.products}) < len(self.products):
            raise ValueError("this edit would write one file twice: is a source listed twice, or under two names?")
        self._waves = self._safe_order()
        if self.mode == "x":
            others = [place for place in self._places() if place.path and not self._source_at(place)]
            for place, found in zip(others, ordered_map(Location.find, others, _threads(others)), strict=True):
                if found and found.size is not None:
                    raise FileExistsError(errno.EEXIST, "the file exists", place.url)
        if self.shard_set:
            self.shard_set.refuse_strays()

    @lazy_property
    def surplus(self) -> list[Location]:
        """Files that fit the pattern but are not made anew, and so will be removed."""
        existing = self.shard_set.existing() if self.shard_set else {}
        return [location for number, location in existing.items() if number >= len(self.products)]

    def run(self, progress: Progress = None) -> None:
        outputs: list[Output] = []
        loaded: dict[Shard, Seeker] = {}  # The last one, so that cutting up a sequential shard reads it once.

        def load(piece: Piece) -> tuple[Piece, Seeker]:
            return piece, loaded.get(piece.shard) or piece.shard.load(for_seeking=False)

        try:
            for location, packing, sidecar, pieces in self.products:
                stage = location.store.stage(location, self._expect(location), Traits(copies=True))
                outputs.append(Output(stage, packing, sidecar))
                threads = min(_INDEXES_AHEAD, _threads(piece.shard.source.location for piece in pieces))
                for piece, seeker in ordered_map(load, pieces, threads, threads):
                    copy_records(outputs[-1], seeker, *piece[1:], progress)
                    loaded = {piece.shard: seeker}
                outputs[-1].finish()
            for location in self.surplus:
                shard, now = self._source_at(location), location.find()
                if shard and now and now.version != shard.source.info.version:
                    raise ConflictError(location.url, "someone else changed the file during this edit")
            for shard in self.sources:
                shard.source.close()
            publish = self.shard_set.publish if self.shard_set else publish_together
            publish(*([outputs[number] for number in wave] for wave in self._waves))
        except BaseException as error:
            abort_after(error, outputs)
            raise

    def _places(self) -> list[Location]:
        return [*(product.location for product in self.products), *self.surplus]

    def _source_at(self, location: Location) -> Shard | None:
        return self._by_identity.get(location.identity)

    def _expect(self, location: Location) -> Expect:
        shard = self._source_at(location)
        return shard.source.info if shard else "absent" if self.mode == "x" else "anything"

    def _safe_order(self) -> list[list[int]]:
        """Waves of products such that a source is replaced only once all its records are published elsewhere."""
        takers: dict[Hashable, set[int]] = {}
        for number, product in enumerate(self.products):
            for piece in product.pieces:
                takers.setdefault(piece.shard.source.location.identity, set()).add(number)
        order = graphlib.TopologicalSorter(
            {
                number: takers.get(product.location.identity, set()) - {number}
                for number, product in enumerate(self.products)
            }
        )
        try:
            order.prepare()
        except graphlib.CycleError:
            raise ValueError("the outputs would overwrite each other's sources: write under other names") from None
        waves = []
        while order.is_active():
            waves.append(sorted(order.get_ready()))
            order.done(*waves[-1])
        return waves


def check_mode(mode: str) -> None:
    if mode not in ("w", "x"):
        raise ValueError(f"mode must be 'w' or 'x', not {mode!r}")


def _threads(locations: Iterable[Location]) -> int:
    return max((location.store.concurrency for location in locations), default=1)
