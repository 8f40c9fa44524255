"""An epoch of a mix: which source each place goes to, and which of its records."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfrfs.format.frames import Offsets
from tfrfs.training.permutation import draw
from tfrfs.training.sections import Section
from tfrfs.training.sources import Cycle

_OFFSETS = 4093  # Random offsets, used over and over. A prime, so that they fall into step with no batch size.
_WOVEN = 4096  # Places worked out at a time.


class Pattern:
    """Gives source `i` `counts[i]` of the places, evenly spread, in closed form.

    The sources are halved again and again. At each split, the places are cut into as many equal intervals as the
    smaller half has, and it takes one place of each: at random with a `key`, or else a rank whose turn comes as often
    as a source's would never see the others.
    """

    def __init__(self, counts: Sequence[int], key: str | None) -> None:
        self._counts = counts
        self._offsets = np.zeros(_OFFSETS, np.int64) if key is None else draw(key, _OFFSETS, 1 << 62)

    def split(self, places: Offsets) -> Iterator[tuple[int, Offsets, Offsets]]:
        """Each source that has any of `places`: its number, which it has, and how many it had before each."""
        return self._split(range(len(self._counts)), np.arange(len(places)), places, True)

    def before(self, places: Sequence[int]) -> dict[int, list[int]]:
        """How many places each source has before each of these."""
        found = self._split(range(len(self._counts)), np.arange(len(places)), np.array(places), False)
        return {source: counts.tolist() for source, _, counts in found}

    def _split(
        self, sources: range, which: Offsets, places: Offsets, own_only: bool
    ) -> Iterator[tuple[int, Offsets, Offsets]]:
        if len(sources) == 1:
            yield sources[0], which, places
            return
        fewer, more = sorted((sources[: len(sources) // 2], sources[len(sources) // 2 :]), key=self._total)
        if not self._total(fewer):
            yield from self._split(more, which, places, own_only)
            return
        before, is_taken = self._taken(places, self._total(fewer), self._total(sources))
        for half, counts, is_own in ((fewer, before, is_taken), (more, places - before, ~is_taken)):
            if not own_only:
                yield from self._split(half, which, counts, own_only)
            elif is_own.any():
                yield from self._split(half, which[is_own], counts[is_own], own_only)

    def _total(self, sources: range) -> int:
        return sum(self._counts[sources.start : sources.stop])

    def _taken(self, places: Offsets, count: int, total: int) -> tuple[Offsets, np.ndarray[Any, Any]]:
        """Of `count` places taken among `total`: how many come before each of `places`, and whether it is one."""
        exact = places.astype(object) if (total + 1) * count >= 1 << 63 else places
        intervals = exact * count // total
        starts, stops = (np.asarray(-(-ends * total // count), np.int64) for ends in (intervals, intervals + 1))
        intervals = np.asarray(intervals, np.int64)
        taken = starts + self._offsets[(intervals + total) % _OFFSETS] % (stops - starts)
        return intervals + (places > taken), places == taken


class Strand:
    """One source's endless cycles, of which this epoch uses the places from `offset` on."""

    def __init__(self, cycle: Callable[[int], Cycle], size: int, offset: int, first_number: int) -> None:
        self.cycle, self._size, self._offset = functools.lru_cache(2)(cycle), size, offset
        self.first_number = first_number

    def at(self, indices: Offsets) -> Offsets:
        """`indices` ascend."""
        cycles, places = np.divmod(indices + self._offset % self._size, self._size)
        numbers, starts = np.unique(cycles, return_index=True)
        groups = zip(numbers.tolist(), np.split(places, starts[1:]), strict=True)
        return np.concatenate([self.cycle(self._offset // self._size + number).at(each) for number, each in groups])

    def sections(self, whole: range, part: range) -> Iterator[tuple[Section, range]]:
        """`whole` as a section of each cycle that it meets, and what `part` has of each."""
        start, stop = part.start + self._offset, part.stop + self._offset
        for number in range(start // self._size, -(-stop // self._size)) if part else ():
            shift = self._offset - number * self._size
            places = range(max(0, whole.start + shift), min(self._size, whole.stop + shift))
            wanted = range(max(0, part.start + shift), min(self._size, part.stop + shift))
            yield self.cycle(number).section(places), range(wanted.start - places.start, wanted.stop - places.start)


class Weave:
    """An `Arrangement` of several strands. Records are numbered through the sources, as if those were joined."""

    def __init__(self, pattern: Pattern, strands: Sequence[Strand], window: int, threads: int) -> None:
        self.pattern, self.strands, self.window, self.threads = pattern, strands, window, threads

    def section(self, places: range) -> Section:
        return _WovenSection(self, places)

    def at(self, places: Offsets) -> Offsets:
        numbers = np.empty_like(places)
        for source, which, indices in self.pattern.split(places):
            numbers[which] = self.strands[source].at(indices) + self.strands[source].first_number
        return numbers

    def take(self, numbers: Offsets) -> list[bytes]:
        sources = np.searchsorted([strand.first_number for strand in self.strands], numbers, "right") - 1
        woven = np.empty(len(numbers), object)
        for source in np.unique(sources).tolist():
            strand, which = self.strands[source], sources == source
            woven[which] = np.fromiter(strand.cycle(0).take(numbers[which] - strand.first_number), object)
        records: list[bytes] = woven.tolist()
        return records


class _WovenSection:
    """Each source reads its own sections, as it would by itself."""

    def __init__(self, weave: Weave, places: range) -> None:
        self._weave, self._places = weave, places

    def numbers(self, part: range) -> Iterator[Offsets]:
        def read(strand: Strand, section: Section, its_part: range) -> Iterator[list[int]]:
            return ((numbers + strand.first_number).tolist() for numbers in section.numbers(its_part))

        return self._woven(part, read, np.int64)

    def records(self, part: range) -> Iterator[Sequence[bytes]]:
        woven = self._woven(part, lambda _, section, its_part: section.records(its_part), object)
        return map(np.ndarray.tolist, woven)

    def _woven(
        self, part: range, read: Callable[[Strand, Section, range], Iterator[Sequence[Any]]], dtype: type
    ) -> Iterator[np.ndarray[Any, Any]]:
        def lists(strand: Strand, ends: list[int]) -> Iterator[Sequence[Any]]:
            for section, its_part in strand.sections(range(*ends[:2]), range(*ends[2:])):
                yield from read(strand, section, its_part)

        weave, places = self._weave, self._places[part.start : part.stop]
        ends = weave.pattern.before([self._places.start, self._places.stop, places.start, places.stop])
        streams = {number: itertools.chain.from_iterable(lists(weave.strands[number], ends[number])) for number in ends}
        size = min(_WOVEN, weave.window)
        for first in places[::size]:
            woven: np.ndarray[Any, Any] = np.empty(min(size, places.stop - first), dtype)
            for source, which, _ in weave.pattern.split(np.arange(first, first + len(woven))):
                woven[which] = np.fromiter(streams[source], dtype, len(which))
            yield woven
