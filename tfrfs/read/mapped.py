"""A reader with a transform attached."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, SupportsIndex

if TYPE_CHECKING:
    from tfrfs.read.reader import Reader

_BATCH = 256


class Mapped(Sequence[Any]):
    """What `Reader.map` returns: a sequence that transforms records as they are read. A slice is a view.

    It pickles if its transform does, and its `repr` is the same in every process.
    """

    def __init__(self, source: "Reader | Mapped", transform: Callable[[Any], Any], batched: bool = False) -> None:
        if not callable(transform):
            raise TypeError(f"the transform must be callable, not {type(transform).__name__}")
        self._source, self._transform, self._batched = source, transform, batched

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        if isinstance(key, slice):
            return Mapped(self._source[key], self._transform, self._batched)
        record = self._source[key]
        return self._apply([record])[0] if self._batched else self._transform(record)

    def take(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """The items at `indices`, in that order, from one batched read."""
        return self._apply(self._source.take(indices))

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """`take`, under the name by which PyTorch asks for a batch."""
        return self.take(indices)

    def __iter__(self) -> Iterator[Any]:
        batch = []
        for record in self._source:
            batch.append(record)
            if not self._batched or len(batch) == _BATCH:
                yield from self._apply(batch)
                batch = []
        yield from self._apply(batch)

    def __reversed__(self) -> Iterator[Any]:
        return iter(Mapped(self._source[::-1], self._transform, self._batched))

    def map(self, transform: Callable[[Any], Any], *, batched: bool = False) -> "Mapped":
        """Add another transform after this one."""
        return Mapped(self, transform, batched)

    def __repr__(self) -> str:
        return f"{self._source!r}.map({_name_of(self._transform)}{', batched=True' * self._batched})"

    def _apply(self, records: list[Any]) -> list[Any]:
        if not self._batched or not records:
            return [self._transform(record) for record in records]
        count, items = len(records), self._transform(records)
        if isinstance(items, Mapping | str | bytes) or not isinstance(items, Sized) or not isinstance(items, Iterable):
            raise TypeError(
                f"a batched transform must return an item for each record, not a {type(items).__name__}: "
                "one that collates belongs in the loader's collate_fn"
            )
        if len(items) != count:
            raise ValueError(f"the batched transform returned {len(items):,} items for {count:,} records")
        return list(items)


def _name_of(transform: Any) -> str:
    """A name with no address in it, and no module, since a spawned process renames the main one."""
    while isinstance(transform, functools.partial):
        transform = transform.func
    return str(getattr(transform, "__qualname__", type(transform).__qualname__))
