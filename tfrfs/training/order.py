"""The order of a training epoch, and its split over ranks and workers. No framework is known here."""

import operator
from collections.abc import Mapping
from typing import Literal, SupportsIndex, TypeAlias

from tfrfs.read.reader import Reader, fingerprint_of
from tfrfs.training.shares import ChunkShare, GlobalShare, Share, StreamShare, Workload

Shuffle: TypeAlias = bool | Literal["global", "chunks"]

DEFAULT_BUFFER_SIZE = 64 << 20

_OBJECT_SIZE = 48  # What a buffered record takes beyond its frame's size.
_MOST_GLOBAL = 100_000_000  # Past this a reader drops indexes, and scattered reads would keep loading them again.
_RUNS_IN_WINDOW = 128
_PLAIN_RUNS_IN_WINDOW = 48  # Plain shards take this order when remote, where a request should bring over 1 MiB.
_LEAST_RUNS_IN_WINDOW = 16
_CHUNKS_IN_RUN = 8  # A run shares a chunk with each neighbour, so this many cost an eighth more than reading in order.
_GLOBAL_WINDOW = 4096
_GLOBAL_WINDOW_SIZE = 8 << 20


class Order:
    """Seeded epochs over `reader`, in which no record comes twice.

    `shuffle` is "global" (a true permutation), "chunks" (random runs of records, mixed in windows of `buffer_size`
    bytes), True (whichever suits the source) or False. Each rank gets `len(reader) // world_size` records, and those
    left over change with the epoch. With `exact`, none is left over, and ranks may differ by one record.
    """

    def __init__(
        self,
        reader: Reader,
        *,
        shuffle: Shuffle = True,
        seed: int = 0,
        exact: bool = False,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
    ) -> None:
        if not isinstance(reader, Reader):
            raise TypeError(f"expected a tfrfs.Reader, not {type(reader).__name__}")
        if shuffle not in (True, False, "global", "chunks"):
            raise ValueError(f"shuffle must be True, False, 'global' or 'chunks', not {shuffle!r}")
        self.reader, self.exact = reader, bool(exact)
        self.seed, self.buffer_size = integer("seed", seed), integer("buffer_size", buffer_size, least=1)
        self._extents = extents = reader.extents
        self._frame_size = max(1, sum(each.records * each.frame_size for each in extents) // max(1, len(reader)))
        self._chunk_size = sum(each.records * each.chunk_size for each in extents) // max(1, len(reader))
        self._forward_only = any(each.forward_only for each in extents)
        self._concurrency = max((each.concurrency for each in extents), default=1)
        self._is_remote = any(each.is_remote for each in extents)
        if shuffle and not isinstance(shuffle, str):
            costly = self._chunk_size or self._forward_only or self._is_remote or len(reader) > _MOST_GLOBAL
            shuffle = "chunks" if costly else "global"
        self.shuffle: Shuffle = shuffle or False

    @property
    def settings(self) -> dict[str, str | int]:
        """All that decides the order, as JSON values. A position is only good under equal settings."""
        settings: dict[str, str | int] = {"fingerprint": self.reader.fingerprint, "exact": self.exact}
        settings["shuffle"] = self.shuffle
        if self.shuffle:
            settings["seed"] = self.seed
        if self.shuffle == "chunks":
            settings["buffer_size"] = self.buffer_size
            settings["layout"] = "forward only" if self._forward_only else f"chunks of {self._chunk_size} bytes"
        return settings

    def check(self, settings: Mapping[str, object]) -> None:
        """Raise `ValueError` unless a position that was saved with these `settings` is good under this order."""
        if settings.get("fingerprint") not in (
            self.reader.fingerprint,
            fingerprint_of(self.reader, with_content=False),
        ):
            raise ValueError(f"cannot resume: {self.reader!r} has changed since the state was saved")
        require_equal(settings, {name: value for name, value in self.settings.items() if name != "fingerprint"})

    def span(self, rank: int = 0, world_size: int = 1) -> range:
        """The places in an epoch that fall to `rank`."""
        rank, world_size = member("rank", rank, "world_size", world_size)
        return _part(range(self._kept(world_size)), rank, world_size)

    def share(
        self,
        epoch: int = 0,
        *,
        rank: int = 0,
        world_size: int = 1,
        worker: int = 0,
        workers: int = 1,
        batch_size: int = 1,
    ) -> Share:
        """One worker's part of an epoch. All but one of a rank's workers get a multiple of `batch_size` records."""
        epoch, batch_size = integer("epoch", epoch, least=0), integer("batch_size", batch_size, least=1)
        worker, workers = member("worker", worker, "workers", workers)
        span, kept = self.span(rank, world_size), self._kept(world_size)
        batches = _part(range(-(-len(span) // batch_size)), worker, workers)
        work = Workload(
            reader=self.reader,
            places=span[batches.start * batch_size : batches.stop * batch_size],
            kept=kept,
            first=epoch * (len(self.reader) - kept) % max(1, len(self.reader)),
            key=f"{self.seed} {epoch}",
            window=max(1, self.buffer_size // (self._frame_size + _OBJECT_SIZE)),
            is_remote=self._is_remote,
            concurrency=self._concurrency,
        )
        if not self.shuffle or not work.places:
            return Share(work)
        if self.shuffle == "global":
            # A window of a forward-only shard costs a pass over it, so those get the largest allowed.
            few = max(1, min(work.window, _GLOBAL_WINDOW, _GLOBAL_WINDOW_SIZE // self._frame_size))
            return GlobalShare(work if self._forward_only else work._replace(window=few))
        if self._forward_only:
            return StreamShare(work, [extent.records for extent in self._extents])
        window = min(work.window, kept // (world_size * workers))  # The same for all, as all must cut the same runs.
        thrifty = min(_CHUNKS_IN_RUN * self._chunk_size // self._frame_size, window // _LEAST_RUNS_IN_WINDOW)
        runs = _RUNS_IN_WINDOW if self._chunk_size else _PLAIN_RUNS_IN_WINDOW
        return ChunkShare(work, max(1, window // runs, thrifty), workers)

    def _kept(self, world_size: int) -> int:
        count = len(self.reader)
        if self.exact:
            return count
        if 0 < count < world_size:
            raise ValueError(f"{count} records are too few for {world_size} ranks: each would get none")
        return count - count % world_size


def require_equal(saved: Mapping[str, object], now: Mapping[str, object]) -> None:
    for name, value in now.items():
        if saved.get(name) != value:
            raise ValueError(f"cannot resume: {name} was {saved.get(name)!r}, and is now {value!r}")


def integer(name: str, value: SupportsIndex, least: int | None = None) -> int:
    """An argument as a plain int, or an error that names it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def member(name: str, number: int, count_name: str, count: int) -> tuple[int, int]:
    """Check that `number` is one of `count`."""
    number, count = integer(name, number, least=0), integer(count_name, count, least=1)
    if number >= count:
        raise ValueError(f"{name} must be less than {count_name}, which is {count}, not {number}")
    return number, count


def _part(whole: range, number: int, count: int) -> range:
    return whole[-(-len(whole) * number // count) : -(-len(whole) * (number + 1) // count)]
