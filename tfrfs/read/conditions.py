"""The records of a stream that fit a condition."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias

import numpy as np

from tfrfs.format.frames import Block, Offsets
from tfrfs.format.key_values import Mask

Condition: TypeAlias = str | Callable[[bytes], object]


def masks(blocks: Iterable[Block], condition: Condition) -> Generator[tuple[Block, Mask], None, None]:
    """Each block, and which of its records fit. An expression that does not parse raises at once."""
    if callable(condition):
        return ((block, np.fromiter(map(bool, map(condition, block.records())), bool)) for block in blocks)
    if not isinstance(condition, str):
        raise TypeError(f"expected SQL or a function of a record, not {type(condition).__name__}")
    from tfrfs.arrow.filtering import Expression  # Here, as it needs an extra.

    return Expression(condition).masks(blocks)


def fitting_places(read: Callable[[], Iterable[Block]], condition: Condition) -> Offsets:
    """Also takes a pyarrow expression, which needs a first pass to learn the features' types."""
    if type(condition).__module__.startswith("pyarrow"):
        from tfrfs.arrow.filtering import mask_by_expression

        return np.flatnonzero(mask_by_expression(read, condition))
    places, first = [np.zeros(0, np.int64)], 0
    for block, fits in masks(read(), condition):
        places.append(first + np.flatnonzero(fits))
        first += len(block)
    return np.concatenate(places)


def fitting_blocks(blocks: Generator[Block, None, None], condition: Condition | None) -> Generator[Block, None, None]:
    if condition is None:
        return blocks
    return (block.without(np.flatnonzero(~fits)) for block, fits in masks(blocks, condition) if fits.any())
