"""An iterable dataset that splits each epoch over ranks and workers, and resumes exactly."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from tfrfs.read.listing import Sources
from tfrfs.read.mapped import Mapped
from tfrfs.read.reader import Reader
from tfrfs.training.order import DEFAULT_BUFFER_SIZE, Order, Shuffle, integer, member, require_equal
from tfrfs.training.shares import Share

_STATE_VERSION = 1  # Raise it whenever equal settings would give another order.

# What a dataset shares with its copies in workers, which outlive an epoch if they are persistent.
_CHOSEN_EPOCH, _LOADED_EPOCH, _IN_WORKERS = range(3)
_UNSET = -1


@dataclass
class _Progress:
    """How many records of an epoch one worker has given. `workers` is 0 outside a worker process."""

    epoch: int
    worker: int
    workers: int
    position: int = 0


class Dataset(IterableDataset[Any]):
    """The records of `src`, shuffled anew by `set_epoch`, and split so that none comes twice in an epoch.

    `src` is a `Reader`, or what opens one together with `options`, such as `storage_options`. `transform` is applied
    to each record. With `batch_size`, items are lists, or what `batch_transform` makes of them, and `drop_last` drops
    a rank's one short batch: give the loader `batch_size=None`.

    `shuffle` is "global", "chunks", True (whichever suits the source) or False. `rank` and `world_size` come from
    `torch.distributed` unless given. Each rank gets `N // world_size` records, or with `exact` its part of all `N`.
    `buffer_size` is the bytes that each worker mixes at a time in the "chunks" order.
    """

    def __init__(
        self,
        src: Sources | Reader,
        *,
        transform: Callable[[bytes], Any] | None = None,
        shuffle: Shuffle = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        exact: bool = False,
        batch_size: int | None = None,
        batch_transform: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        **options: Any,
    ) -> None:
        if isinstance(src, Mapped):
            raise TypeError("pass the Reader itself, and its transform as transform= or batch_transform=")
        if isinstance(src, Reader) and options:
            raise TypeError(f"an open Reader already has its options, so {', '.join(options)} would have no effect")
        for name, function in (("transform", transform), ("batch_transform", batch_transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, not {type(function).__name__}")
        if batch_size is None and (batch_transform is not None or drop_last):
            raise ValueError("batch_transform and drop_last need a batch_size")
        if exact and drop_last:
            raise ValueError("exact gives every record, so it cannot go with drop_last")
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        self._given = None if rank is None or world_size is None else member("rank", rank, "world_size", world_size)
        self._found: tuple[int, int] | None = None
        self._transform, self._batch_transform, self._drop_last = transform, batch_transform, drop_last
        self._batch_size = None if batch_size is None else integer("batch_size", batch_size, least=1)
        reader = src if isinstance(src, Reader) else Reader(src, **options)
        self.order = Order(reader, shuffle=shuffle, seed=seed, exact=exact, buffer_size=buffer_size)
        self._settings = self.order.settings | {"batch_size": self._batch_size}
        self._shared = torch.tensor([_UNSET, 0, False], device="cpu")
        self._shared.share_memory_()  # type: ignore[no-untyped-call]
        self._progress: _Progress | None = None
        self._loaded: _Progress | None = None

    @property
    def epoch(self) -> int:
        """The epoch given to `set_epoch`, or else that of a loaded state, or else 0."""
        shared: list[int] = self._shared.tolist()
        return shared[_LOADED_EPOCH] if shared[_CHOSEN_EPOCH] == _UNSET else shared[_CHOSEN_EPOCH]

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes that start from now on, in persistent workers too."""
        self._shared[_CHOSEN_EPOCH] = integer("epoch", epoch, least=0)

    def __len__(self) -> int:
        """The items that this rank gets in an epoch, over all its workers."""
        batches, rest = divmod(len(self.order.span(*self._ranks())), self._batch_size or 1)
        return batches + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        progress = self._next_pass()
        rank, world_size = self._ranks()
        share = self.order.share(
            progress.epoch,
            rank=rank,
            world_size=world_size,
            worker=progress.worker,
            workers=max(1, progress.workers),
            batch_size=self._batch_size or 1,
        )
        self._progress, self._loaded = progress, None
        self._shared[_IN_WORKERS] = progress.workers > 0
        if self._batch_size is None:
            return _Pass(share, progress, self._transform)
        return _BatchedPass(share, progress, self._finish_batch, self._batch_size, self._drop_last)

    def state_dict(self) -> dict[str, Any]:
        """Where this process stands in its epoch, as a few JSON values."""
        if get_worker_info() is None and self._shared[_IN_WORKERS] and not self._loaded:
            raise RuntimeError("only the workers know how far they are: save the state of a StatefulDataLoader instead")
        progress = self._progress
        # In a worker, the epoch may have been set for the next pass while this one is still being saved.
        if self._loaded or progress is None or (progress.epoch != self.epoch and not progress.workers):
            progress = self._next_pass()
        return self._identity() | vars(progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. Raises `ValueError` if the data or the settings have changed."""
        if not isinstance(state, Mapping) or not state.keys() >= {"version", *_Progress.__annotations__}:
            raise ValueError("this is not the state of a tfrfs.torch.Dataset")
        self.order.check(state)
        require_equal(state, self._identity() | {"fingerprint": state["fingerprint"]})
        self._loaded = _Progress(*(integer(name, state[name], least=0) for name in _Progress.__annotations__))
        self._shared[_LOADED_EPOCH] = self._loaded.epoch

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it has to be told.
        return self.__dict__ | {"_found": _distributed() or self._found}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._shared.share_memory_()  # type: ignore[no-untyped-call]  # A plain pickle or a deep copy is not shared.

    def _next_pass(self) -> _Progress:
        info, loaded = get_worker_info(), self._loaded
        progress = _Progress(self.epoch, *((info.id, info.num_workers) if info else (0, 0)))
        if loaded is None or loaded.epoch < progress.epoch:
            return progress
        if loaded.epoch > progress.epoch:
            raise ValueError(
                f"cannot resume: the state is from epoch {loaded.epoch}, but the epoch is {progress.epoch}"
            )
        if loaded.position and (loaded.worker, loaded.workers) != (progress.worker, progress.workers):
            raise ValueError(
                f"cannot resume: the state is of worker {loaded.worker} with num_workers={loaded.workers}, "
                f"and this is worker {progress.worker} with num_workers={progress.workers}"
            )
        progress.position = loaded.position
        return progress

    def _identity(self) -> dict[str, Any]:
        rank, world_size = self._ranks()
        identity = {"version": _STATE_VERSION, **self._settings, "world_size": world_size}
        # Equal ranks stand at equal positions, so one rank's state serves for all.
        return identity | {"rank": rank} if self.order.exact else identity

    def _ranks(self) -> tuple[int, int]:
        """Found as late as possible, since a dataset is often made before the process group."""
        if ranks := self._given or _distributed() or self._found:
            return ranks
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise RuntimeError(
                "WORLD_SIZE is set but torch.distributed is not initialized, so every rank would get the same "
                "records: call init_process_group first, or pass rank and world_size"
            )
        return 0, 1

    def _finish_batch(self, records: list[bytes]) -> Any:
        items = records if self._transform is None else [self._transform(record) for record in records]
        return items if self._batch_transform is None else self._batch_transform(items)


class _Pass(Iterator[Any]):
    """Not a generator: that would take an error for the end of the epoch, if its caller caught it and went on."""

    def __init__(self, share: Share, progress: _Progress, transform: Callable[[Any], Any] | None) -> None:
        self._share, self._progress, self._transform = share, progress, transform
        self._records = share.records(progress.position)

    def __next__(self) -> Any:
        try:
            item = self._read()
        except StopIteration:
            raise
        except BaseException:
            self._records = self._share.records(self._progress.position)
            raise
        try:
            return item if self._transform is None else self._transform(item)
        except StopIteration as error:
            raise RuntimeError("the transform raised StopIteration") from error

    def _read(self) -> Any:
        record = next(self._records)
        self._progress.position += 1
        return record


class _BatchedPass(_Pass):
    def __init__(
        self, share: Share, progress: _Progress, transform: Callable[[Any], Any], size: int, drop_last: bool
    ) -> None:
        super().__init__(share, progress, transform)
        self._size, self._least = size, size if drop_last else 1

    def _read(self) -> Any:
        records = list(itertools.islice(self._records, self._size))
        if len(records) < self._least:
            raise StopIteration
        self._progress.position += len(records)
        return records


def _distributed() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None
