"""One worker's part of an epoch under each kind of shuffle: which records it has, and how best to read them."""

import abc
import contextlib
import itertools
import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfrfs.format.frames import Block, Offsets
from tfrfs.parallel import ordered_map, usable_cores
from tfrfs.read.reader import Reader
from tfrfs.training.permutation import Permutation, draw

_STREAMS = 8  # Forward-only shards open at once. Each holds a decompressor and some blocks.
_MOST_THREADS = 8
_LISTED = 1024  # Records listed at a time: few enough to be still in the cache when they are used.


class Workload(NamedTuple):
    """An epoch keeps `kept` records, from number `first` on and wrapping round. A share has `places` of its order."""

    reader: Reader
    places: range
    kept: int
    first: int
    key: str
    window: int  # Records held at a time.
    is_remote: bool
    concurrency: int


class Share:
    """One worker's records in one epoch. `start` passes over that many, to resume. This base does not shuffle."""

    def __init__(self, work: Workload) -> None:
        self._work = work

    def __len__(self) -> int:
        return len(self._work.places)

    def __iter__(self) -> Iterator[bytes]:
        return self.records()

    def records(self, start: int = 0) -> Iterator[bytes]:
        """The records, in order, fetched ahead."""
        return itertools.chain.from_iterable(self._records(self._checked(start)))

    def numbers(self, start: int = 0) -> Iterator[Offsets]:
        """The numbers of the same records in the reader, an array at a time. Reads nothing."""
        return self._numbers(self._checked(start))

    def _records(self, start: int) -> Iterator[Sequence[bytes]]:
        for run in self._in_reader([self._work.places[start:]]):
            yield from map(Block.records, self._work.reader[run.start : run.stop].blocks())

    def _numbers(self, start: int) -> Iterator[Offsets]:
        for run in self._in_reader([self._work.places[start:]]):
            for first in run[:: self._work.window]:
                yield np.arange(first, min(first + self._work.window, run.stop))

    def _in_reader(self, runs: Iterable[range]) -> list[range]:
        return _rotated(runs, self._work.first, len(self._work.reader))

    def _checked(self, start: int) -> int:
        if not 0 <= operator.index(start) <= len(self):
            raise ValueError(f"cannot start at record {start:,} of a share of {len(self):,}")
        return start


class GlobalShare(Share):
    """A stretch of one permutation of the whole epoch."""

    def _records(self, start: int) -> Iterator[Sequence[bytes]]:
        return ordered_map(self._work.reader.take, self._numbers(start), min(2, self._work.concurrency), ahead=2)

    def _numbers(self, start: int) -> Iterator[Offsets]:
        work = self._work
        permutation = Permutation(work.kept, work.key)
        for first in work.places[start :: work.window]:
            numbers = permutation.between(first, min(first + work.window, work.places.stop))
            yield (numbers + work.first) % len(work.reader)


class _Buffer(NamedTuple):
    """Runs of records that are shuffled together. `place` is where they start in the share."""

    place: int
    runs: list[range]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))


class _WindowedShare(Share, abc.ABC):
    @abc.abstractmethod
    def _windows(self, start: int) -> Iterator[_Buffer]:
        """The window that holds place `start`, and those after it."""

    def _numbers(self, start: int) -> Iterator[Offsets]:
        for window in self._windows(start):
            yield np.concatenate([np.arange(run.start, run.stop) for run in window.runs])[self._mix(window, start)]

    def _mix(self, window: _Buffer, start: int) -> Offsets:
        key = f"{self._work.key} window {self._work.places.start + window.place}"
        return Permutation(window.size, key).between(max(0, start - window.place), window.size)

    def _mixed(self, window: _Buffer, parts: Iterable[Iterable[bytes]], start: int) -> Iterator[Sequence[bytes]]:
        mix = self._mix(window, start)
        records = np.fromiter(itertools.chain.from_iterable(parts), object, window.size)
        for first in range(0, len(mix), _LISTED):
            yield records.take(mix[first : first + _LISTED]).tolist()


class ChunkShare(_WindowedShare):
    """The epoch is cut into runs of `run` records, the runs are permuted, and each window of them is shuffled."""

    def __init__(self, work: Workload, run: int, workers: int) -> None:
        super().__init__(work)
        self._run, self._workers = run, workers

    def _windows(self, start: int) -> Iterator[_Buffer]:
        work, run, whole_runs = self._work, self._run, self._work.kept // self._run
        permutation = Permutation(whole_runs, work.key)
        turn = draw(f"{work.key} turn", 1, work.kept).item()  # So that neighbours are not in one run every epoch.
        size = -(-len(self) // -(-len(self) // work.window))  # Even, since a small last window would mix poorly.
        for place in range(start - start % size, len(self), size) if start < len(self) else ():
            places = work.places[place : place + size]
            slots = range(places.start // run, -(-places.stop // run))
            chosen = [*permutation.between(slots.start, slots.stop).tolist(), whole_runs]  # A short run comes last.
            runs = (
                range(source * run, (source + 1) * run)[max(0, places.start - slot * run) : places.stop - slot * run]
                for slot, source in zip(slots, chosen, strict=False)
            )
            yield _Buffer(place, self._in_reader(_rotated(runs, turn, work.kept)))

    def _records(self, start: int) -> Iterator[Sequence[bytes]]:
        work, opening = self._work, next(self._windows(start), None)
        threads = max(work.concurrency, 2, min(usable_cores() // self._workers, _MOST_THREADS))
        if opening and opening.place < start:
            yield self._rest_of(opening, start, threads)
            start = opening.place + opening.size
        ahead = -(-work.window // self._run)
        with contextlib.closing(ordered_map(self._read, self._runs(start), threads, ahead)) as fetched:
            for window in self._windows(start):
                blocks = itertools.chain.from_iterable(itertools.islice(fetched, len(window.runs)))
                yield from self._mixed(window, map(Block.records, blocks), start)

    def _rest_of(self, window: _Buffer, start: int, threads: int) -> list[bytes]:
        """What is left of a window that was begun. Run by run, or else near ranges would be fetched with their gaps."""
        reader, starts = self._work.reader, sorted(run.start for run in window.runs)
        ascending, places = np.unique(next(self._numbers(start)), return_inverse=True)
        reader.load_indexes(starts if self._work.is_remote else ())
        parts = ordered_map(reader.take, np.split(ascending, ascending.searchsorted(starts)), threads)
        records = list(itertools.chain.from_iterable(parts))
        return [records[place] for place in places.tolist()]

    def _runs(self, start: int) -> Iterator[range]:
        for window in self._windows(start):
            if self._work.is_remote:
                self._work.reader.load_indexes(run.start for run in window.runs)
            yield from window.runs

    def _read(self, run: range) -> list[Block]:
        return list(self._work.reader[run.start : run.stop].blocks())


class StreamShare(_WindowedShare):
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

    def _windows(self, start: int) -> Iterator[_Buffer]:
        place = 0
        for group in self._groups():
            count = -(-sum(map(len, group)) // self._work.window)
            for step in range(count):
                runs = (piece[len(piece) * step // count : len(piece) * (step + 1) // count] for piece in group)
                window = _Buffer(place, [run for run in runs if run])
                place += window.size
                if window.runs and place > start:
                    yield window

    def _records(self, start: int) -> Iterator[Sequence[bytes]]:
        streams: dict[range, Iterator[bytes]] = {}
        ascending = sorted(self._pieces, key=lambda piece: piece.start)

        def read(run: range) -> Iterable[bytes]:
            piece = ascending[bisect_right(ascending, run.start, key=lambda piece: piece.start) - 1]
            stream = streams.pop(piece, None) or iter(self._work.reader[run.start : piece.stop])
            if run.stop < piece.stop:
                streams[piece] = stream
            return list(itertools.islice(stream, len(run)))

        for window in self._windows(start):
            parts = ordered_map(read, window.runs, min(_STREAMS, max(usable_cores(), self._work.concurrency)))
            yield from self._mixed(window, list(parts), start)


def _rotated(runs: Iterable[range], turn: int, size: int) -> list[range]:
    """Move runs by `turn` round a circle of `size`. One that crosses the end becomes two."""
    moved = ((run.start + turn, run.stop + turn) for run in runs)
    halves = ((range(start, min(stop, size)), range(max(start, size) - size, stop - size)) for start, stop in moved)
    return [half for pair in halves for half in pair if half]
