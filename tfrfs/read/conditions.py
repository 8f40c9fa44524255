"""The records of a stream that fit a condition."""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from tfrfs.features import Features
from tfrfs.features.leaf import Feature
from tfrfs.format.frames import Block, Offsets
from tfrfs.format.key_values import Mask
from tfrfs.read.dataset_log import Snapshot
from tfrfs.read.listing import Entry
from tfrfs.read.stored_features import features_of_each

Condition: TypeAlias = str | Callable[[bytes], object]
# From a block's URL and a name to the types that its records may have there. None stands for no type.
LeavesAt: TypeAlias = Callable[[str, str], set[Feature | None]]


def leaves_of(entries: Sequence[Entry], snapshots: Sequence[Snapshot]) -> LeavesAt:
    """Features are read only if a condition asks. A view's block has no shard's URL, so it may have any one's types."""

    @functools.cache
    def by_url() -> dict[str, Features | None]:
        urls = (entry.location.url for entry in entries)
        return dict(zip(urls, features_of_each(entries, snapshots, for_edit=True), strict=True))

    @functools.cache
    def leaves_at(url: str, name: str) -> set[Feature | None]:
        return {leaf_in(features, name) for features in ([by_url()[url]] if url in by_url() else by_url().values())}

    return leaves_at


def leaf_in(features: Features | None, name: str) -> Feature | None:
    return next((field.leaf for field in features.fields if field.name == name), None) if features else None


def masks(
    blocks: Iterable[Block], condition: Condition, leaves_at: LeavesAt
) -> Generator[tuple[Block, Mask], None, None]:
    """Each block, and which of its records fit. An expression that does not parse raises at once."""
    if callable(condition):
        return ((block, np.fromiter(map(bool, map(condition, block.records())), bool)) for block in blocks)
    if not isinstance(condition, str):
        raise TypeError(f"expected SQL or a function of a record, not {type(condition).__name__}")
    from tfrfs.arrow.filtering import Expression  # Here, as it needs an extra.

    return Expression(condition, leaves_at).masks(blocks)


def fitting_places(read: Callable[[], Iterable[Block]], condition: Condition, leaves_at: LeavesAt) -> Offsets:
    """Also takes a pyarrow expression, which needs a first pass to learn the features' types."""
    if type(condition).__module__.startswith("pyarrow"):
        from tfrfs.arrow.filtering import mask_by_expression

        return np.flatnonzero(mask_by_expression(read, condition))
    places, first = [np.zeros(0, np.int64)], 0
    for block, fits in masks(read(), condition, leaves_at):
        places.append(first + np.flatnonzero(fits))
        first += len(block)
    return np.concatenate(places)


def fitting_blocks(
    blocks: Generator[Block, None, None], condition: Condition | None, leaves_at: LeavesAt
) -> Generator[Block, None, None]:
    if condition is None:
        return blocks
    return (block.without(np.flatnonzero(~fits)) for block, fits in masks(blocks, condition, leaves_at) if fits.any())
