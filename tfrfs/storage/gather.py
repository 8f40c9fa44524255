"""Many small ranges of a local file in a few system calls, with no way to crash.

Touching a mapping past the end of a file that another program has cut ends the process with SIGBUS. So only the kernel
reads the mapping: `pwritev` copies slices of it to a file in memory, and on a missing page it merely stops.
"""

import contextlib
import mmap
import os
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_MOST_RANGES = 1024  # Linux's IOV_MAX.
_MOST_BYTES = 1 << 20
_FEW = 4
_LARGE = 16 << 10  # From this size, the second copy costs more than a call for each range.

_idle_buffers: list[int] = []  # Files in memory, kept for their pages. Each serves one thread at a time.


def gather_ranges(
    mapping: Callable[[], mmap.mmap | None],
    read_into: Callable[[memoryview, int], None],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
) -> bytearray:
    """The ranges back to back. `read_into` fills a space from a position, and serves wherever the mapping does not."""
    ends = np.cumsum(stops - starts)
    data = bytearray(ends.item(-1) if len(ends) else 0)
    first = position = 0
    while first < len(ends):
        fitting = int(ends.searchsorted(position + _MOST_BYTES, "right"))
        last = max(first + 1, min(first + _MOST_RANGES, fitting))
        space = memoryview(data)[position : ends.item(last - 1)]
        ranges = starts[first:last].tolist(), stops[first:last].tolist()
        are_small = last - first > _FEW and len(space) < _LARGE * (last - first)
        if not (are_small and _copy_mapped(mapping, space, *ranges)):
            for start, stop in zip(*ranges, strict=True):
                read_into(space[: stop - start], start)
                space = space[stop - start :]
        first, position = last, ends.item(last - 1)
    return data


def _copy_mapped(
    mapping: Callable[[], mmap.mmap | None], space: memoryview, starts: list[int], stops: list[int]
) -> bool:
    if not hasattr(os, "memfd_create") or (mapped := mapping()) is None:
        return False
    view = memoryview(mapped)
    slices = [view[start:stop] for start, stop in zip(starts, stops, strict=True)]
    with contextlib.suppress(OSError):  # Whatever is really wrong shows in the ordinary reads.
        try:
            buffer = _idle_buffers.pop()
        except IndexError:
            buffer = os.memfd_create("tfrfs-gather")
        try:
            return os.pwritev(buffer, slices, 0) == len(space) == os.preadv(buffer, [space], 0)
        finally:
            _idle_buffers.append(buffer)
    return False


def _close_inherited() -> None:
    """A forked process would share the buffers' content with its parent."""
    while _idle_buffers:
        with contextlib.suppress(OSError):
            os.close(_idle_buffers.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited)
