"""One worker's records in one epoch."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from tfrfs.format.frames import Offsets
from tfrfs.parallel import ordered_map
from tfrfs.training.dealing import Deal
from tfrfs.training.sections import Section
from tfrfs.training.sources import Arrangement
from tfrfs.training.stretches import overlaps


class Share:
    """One worker's records in one epoch: its lane of a deal, from position `passed` on.

    `bounds` are where the epoch's sections meet. `start` passes over that many more records.
    """

    def __init__(
        self, arrangement: Arrangement, bounds: Sequence[int], deal: Deal, rank: int, lane: int, passed: int
    ) -> None:
        self._arrangement, self._bounds = arrangement, bounds
        self._deal, self._rank, self._lane, self._passed = deal, rank, lane, passed

    def __len__(self) -> int:
        return self._deal.size(self._rank, self._lane) - self._passed

    def __iter__(self) -> Iterator[bytes]:
        return self.records()

    def records(self, start: int = 0) -> Iterator[bytes]:
        """The records, in order, fetched ahead."""
        lists: Iterator[Sequence[bytes]]
        if self._deal.has_stretches:
            lists = itertools.chain.from_iterable(section.records(part) for section, part in self._parts(start))
        else:
            lists = ordered_map(self._arrangement.take, self.numbers(start), self._arrangement.threads, ahead=2)
        return itertools.chain.from_iterable(lists)

    def numbers(self, start: int = 0) -> Iterator[Offsets]:
        """The numbers of the same records in the reader, an array at a time. Reads nothing."""
        if self._deal.has_stretches:
            return itertools.chain.from_iterable(section.numbers(part) for section, part in self._parts(start))
        places = self._deal.places(self._rank, self._lane, self._position(start), self._arrangement.window)
        return map(self._arrangement.at, places)

    def _parts(self, start: int) -> Iterator[tuple[Section, range]]:
        return (
            (self._arrangement.section(range(*self._bounds[number : number + 2])), part)
            for stretch in self._deal.stretches(self._rank, self._lane, self._position(start))
            for number, part in overlaps(stretch, self._bounds)
        )

    def _position(self, start: int) -> int:
        if not 0 <= operator.index(start) <= len(self):
            raise ValueError(f"cannot start at record {start:,} of a share of {len(self):,}")
        return self._passed + start
