"""A section of an epoch under each kind of shuffle: which record is at each place, and how best to read them.

A section is what one worker was to read when the epoch began. After a resume, others may each read a `part` of it.
"""

import abc
import contextlib
import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfrfs.format.frames import Offsets
from tfrfs.parallel import ordered_map, usable_cores
from tfrfs.training.fetching import Fetched, Fetcher, records_in
from tfrfs.training.permutation import Permutation, draw
from tfrfs.training.stretches import rotated

_LISTED = 1024  # Records listed at a time: few enough to be still in the cache when they are used.
_STREAMS = 8  # Forward-only shards open at once. Each holds a decompressor and some blocks.
_MOST_THREADS = 8


class Section(Protocol):
    """`part` counts from the section's start, and is never empty."""

    def numbers(self, part: range) -> Iterator[Offsets]: ...
    def records(self, part: range) -> Iterator[Sequence[bytes]]: ...


class Workload(NamedTuple):
    """An epoch keeps `kept` records, from number `first` on and wrapping round. A section has `places` of its order."""

    fetcher: Fetcher
    places: range
    kept: int
    first: int
    key: str
    window: int  # Records held at a time.
    is_remote: bool
    concurrency: int
    workers: int  # That share this machine's cores.


class _BaseSection:
    def __init__(self, work: Workload) -> None:
        self._work = work

    def __len__(self) -> int:
        return len(self._work.places)

    def _in_reader(self, runs: Iterable[range]) -> list[range]:
        return rotated(runs, self._work.first, len(self._work.fetcher.reader))


class FileSection(_BaseSection):
    """Records in the order of their files."""

    def numbers(self, part: range) -> Iterator[Offsets]:
        for run in self._runs(part):
            for first in run[:: self._work.window]:
                yield np.arange(first, min(first + self._work.window, run.stop))

    def records(self, part: range) -> Iterator[Sequence[bytes]]:
        for run in self._runs(part):
            yield from map(records_in, self._work.fetcher.run(run))

    def _runs(self, part: range) -> list[range]:
        return self._in_reader([self._work.places[part.start : part.stop]])


class GlobalSection(_BaseSection):
    """A stretch of one permutation of the whole epoch."""

    def __init__(self, work: Workload, permutation: Permutation) -> None:
        super().__init__(work)
        self._permutation = permutation

    def numbers(self, part: range) -> Iterator[Offsets]:
        work, places = self._work, self._work.places[part.start : part.stop]
        for first in places[:: work.window]:
            numbers = self._permutation.between(first, min(first + work.window, places.stop))
            yield (numbers + work.first) % len(work.fetcher.reader)

    def records(self, part: range) -> Iterator[Sequence[bytes]]:
        return ordered_map(self._work.fetcher.take, self.numbers(part), min(2, self._work.concurrency), ahead=2)


class Window(NamedTuple):
    """Runs of records that are shuffled together. `place` is where they start in the section."""

    place: int
    runs: list[range]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def is_within(self, part: range) -> bool:
        return part.start <= self.place and self.place + self.size <= part.stop


class _WindowedSection(_BaseSection, abc.ABC):
    @abc.abstractmethod
    def _windows(self, start: int) -> Iterator[Window]:
        """The window that holds place `start`, and those after it."""

    def numbers(self, part: range) -> Iterator[Offsets]:
        return (self._numbers(window, part) for window in self._windows_of(part))

    def _windows_of(self, part: range) -> Iterator[Window]:
        return itertools.takewhile(lambda window: window.place < part.stop, self._windows(part.start))

    def _numbers(self, window: Window, part: range) -> Offsets:
        return np.concatenate([np.arange(run.start, run.stop) for run in window.runs])[self._mix(window, part)]

    def _mix(self, window: Window, part: range) -> Offsets:
        key = f"{self._work.key} window {self._work.places.start + window.place}"
        return Permutation(window.size, key).between(max(0, part.start - window.place), part.stop - window.place)

    def _mixed(self, window: Window, runs: Iterable[Iterable[bytes]], part: range) -> Iterator[Sequence[bytes]]:
        mix = self._mix(window, part)
        records = np.fromiter(itertools.chain.from_iterable(runs), object, window.size)
        for first in range(0, len(mix), _LISTED):
            yield records.take(mix[first : first + _LISTED]).tolist()


class ChunkSection(_WindowedSection):
    """The epoch is cut into runs of `run` records, the runs are permuted, and each window of them is shuffled."""

    def __init__(self, work: Workload, run: int) -> None:
        super().__init__(work)
        self._run = run
        self._threads = max(work.concurrency, 2, min(usable_cores() // work.workers, _MOST_THREADS))

    def _windows(self, start: int) -> Iterator[Window]:
        count = -(-len(self) // self._work.window)
        return self._cut(start, -(-len(self) // count))  # Evenly, since a small last window would mix poorly.

    def _cut(self, start: int, size: int) -> Iterator[Window]:
        """The section's runs, `size` records at a time, from those that hold place `start` on."""
        work, run, whole_runs = self._work, self._run, self._work.kept // self._run
        permutation = Permutation(whole_runs, work.key)
        turn = draw(f"{work.key} turn", 1, work.kept).item()  # So that neighbours are not in one run every epoch.
        for place in range(start - start % size, len(self), size) if start < len(self) else ():
            places = work.places[place : place + size]
            slots = range(places.start // run, -(-places.stop // run))
            chosen = [*permutation.between(slots.start, slots.stop).tolist(), whole_runs]  # A short run comes last.
            runs = (
                range(source * run, (source + 1) * run)[max(0, places.start - slot * run) : places.stop - slot * run]
                for slot, source in zip(slots, chosen, strict=False)
            )
            yield Window(place, self._in_reader(rotated(runs, turn, work.kept)))

    def records(self, part: range) -> Iterator[Sequence[bytes]]:
        ahead = -(-self._work.window // self._run)
        with contextlib.closing(ordered_map(self._read, self._runs(part), self._threads, ahead)) as fetched:
            for window in self._windows_of(part):
                if window.is_within(part):
                    blocks = itertools.chain.from_iterable(itertools.islice(fetched, len(window.runs)))
                    yield from self._mixed(window, map(records_in, blocks), part)
                else:
                    yield self._some_of(window, part)

    def _some_of(self, window: Window, part: range) -> list[bytes]:
        """What `part` has of a window. Run by run, or else near ranges would be fetched with their gaps."""
        fetcher, starts = self._work.fetcher, sorted(run.start for run in window.runs)
        ascending, places = np.unique(self._numbers(window, part), return_inverse=True)
        fetcher.reader.load_indexes(starts if self._work.is_remote else ())
        runs = ordered_map(fetcher.take, np.split(ascending, ascending.searchsorted(starts)), self._threads)
        records: list[bytes] = np.fromiter(itertools.chain.from_iterable(runs), object).take(places).tolist()
        return records

    def _runs(self, part: range) -> Iterator[range]:
        """Those of the windows that are read whole."""
        for window in self._windows_of(part):
            if window.is_within(part):
                if self._work.is_remote:
                    self._work.fetcher.reader.load_indexes(run.start for run in window.runs)
                yield from window.runs

    def _read(self, run: range) -> list[Fetched]:
        return list(self._work.fetcher.run(run))


class StreamSection(_WindowedSection):
    """For shards that only read forward: they are permuted, several stream at once, and each window is shuffled."""

    def __init__(self, work: Workload, counts: list[int]) -> None:
        super().__init__(work)
        shards = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        kept = self._in_reader([range(work.kept)])
        pieces = [range(max(shard.start, run.start), min(shard.stop, run.stop)) for shard in shards for run in kept]
        self._pieces, place = [], 0
        for number in Permutation(len(pieces), work.key).between(0, len(pieces)).tolist():
            if piece := pieces[number][max(0, work.places.start - place) : max(0, work.places.stop - place)]:
                self._pieces.append(piece)
            place += len(pieces[number])

    def _groups(self) -> Generator[list[range], None, None]:
        """Pieces that are read side by side: a few, or as many as fit one window."""
        pieces = deque(self._pieces)
        while pieces:
            few = -(-len(pieces) // -(-len(pieces) // _STREAMS))  # Even, so that no shard is left by itself.
            group = [pieces.popleft() for _ in range(few)]
            size = sum(map(len, group))
            while pieces and (size := size + len(pieces[0])) <= self._work.window:
                group.append(pieces.popleft())
            yield group

    def _windows(self, start: int) -> Iterator[Window]:
        place = 0
        for group in self._groups():
            count = -(-sum(map(len, group)) // self._work.window)
            for step in range(count):
                runs = (piece[len(piece) * step // count : len(piece) * (step + 1) // count] for piece in group)
                window = Window(place, [run for run in runs if run])
                place += window.size
                if window.runs and place > start:
                    yield window

    def records(self, part: range) -> Iterator[Sequence[bytes]]:
        streams: dict[range, Iterator[bytes]] = {}
        ascending = sorted(self._pieces, key=lambda piece: piece.start)

        def read(run: range) -> Iterable[bytes]:
            piece = ascending[bisect_right(ascending, run.start, key=lambda piece: piece.start) - 1]
            stream = streams.pop(piece, None) or itertools.chain.from_iterable(
                map(records_in, self._work.fetcher.run(range(run.start, piece.stop)))
            )
            if run.stop < piece.stop:
                streams[piece] = stream
            return list(itertools.islice(stream, len(run)))

        for window in self._windows_of(part):
            runs = ordered_map(read, window.runs, min(_STREAMS, max(usable_cores(), self._work.concurrency)))
            yield from self._mixed(window, list(runs), part)
