"""Sets of places in an epoch, kept as ranges."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfrfs.format.frames import Offsets


class Stretches:
    """The places in some ranges, as one ascending sequence. `ranges` neither overlap nor touch."""

    def __init__(self, ranges: Iterable[range] = ()) -> None:
        self.ranges: list[range] = []
        for stretch in sorted(filter(None, ranges), key=lambda stretch: stretch.start):
            if self.ranges and stretch.start <= self.ranges[-1].stop:
                self.ranges[-1] = range(self.ranges[-1].start, max(self.ranges[-1].stop, stretch.stop))
            else:
                self.ranges.append(stretch)
        self._bounds = list(itertools.accumulate(map(len, self.ranges), initial=0))
        self._firsts = np.array(self._bounds[:-1], np.int64)
        self._shifts = np.array([stretch.start for stretch in self.ranges], np.int64) - self._firsts

    def __len__(self) -> int:
        return self._bounds[-1]

    def at(self, indices: Offsets) -> Offsets:
        places: Offsets = indices + self._shifts[self._firsts.searchsorted(indices, "right") - 1]
        return places

    def between(self, indices: range) -> list[range]:
        return [self.ranges[number][part.start : part.stop] for number, part in overlaps(indices, self._bounds)]

    def complement(self, size: int) -> "Stretches":
        """The other places below `size`."""
        edges = [0, *(edge for stretch in self.ranges for edge in (stretch.start, stretch.stop)), size]
        return Stretches(map(range, edges[::2], edges[1::2]))


def overlaps(places: range, bounds: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Each interval between ascending `bounds` that has any of `places`: its number, and those, from its start."""
    for number in range(bisect_right(bounds, places.start) - 1, len(bounds) - 1):
        start, stop = bounds[number], bounds[number + 1]
        if start >= places.stop:
            return
        if part := range(max(start, places.start) - start, min(stop, places.stop) - start):
            yield number, part


def part_of(whole: range, number: int, count: int) -> range:
    """One of `count` parts whose lengths differ by one at most."""
    return whole[-(-len(whole) * number // count) : -(-len(whole) * (number + 1) // count)]


def rotated(runs: Iterable[range], turn: int, size: int) -> list[range]:
    """Move runs by `turn` round a circle of `size`. One that crosses the end becomes two."""
    moved = ((run.start + turn, run.stop + turn) for run in runs)
    halves = ((range(start, min(stop, size)), range(max(start, size) - size, stop - size)) for start, stop in moved)
    return [half for pair in halves for half in pair if half]
