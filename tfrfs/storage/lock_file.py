"""A lock that is a file, for stores that can create a file only if it is absent."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Hashable, Iterator

from tfrfs.errors import ConflictError
from tfrfs.storage import retry
from tfrfs.storage.base import Location
from tfrfs.storage.write_ids import WriteId, is_running

STALE_AFTER = 60  # Seconds. A lock is held only while a staged file is moved.

_MOST_MISSES = 100
_held: set[tuple[int, Hashable]] = set()


@contextlib.contextmanager
def holding(lock: Location, create: Callable[[Location, bytes], bool]) -> Iterator[None]:
    """Hold `lock`, which a thread may do again inside the block. The file names its holder.

    `create` raises FileExistsError if the file is there, and returns False if the store cannot tell.
    """
    key = threading.get_ident(), lock.identity
    if key in _held:
        yield
        return
    holder = WriteId.new()
    try:
        is_locked, since = _acquire(lock, holder, create), time.monotonic()
        try:
            _held.add(key)
            yield
        finally:
            _held.discard(key)
            with contextlib.suppress(OSError):  # The work is done, and the next writer breaks a lock that is left.
                if is_locked and (time.monotonic() - since < STALE_AFTER / 2 or _holder_of(lock) == holder):
                    lock.store.remove(lock)
    finally:
        holder.release()


def _acquire(lock: Location, own_id: str, create: Callable[[Location, bytes], bool]) -> bool:
    holder, since, misses = None, time.monotonic(), 0
    for tries in itertools.count(1):
        try:
            return create(lock, own_id.encode())
        except FileExistsError:
            previous, holder = holder, _holder_of(lock)
            misses = misses + 1 if holder is None else 0
            if misses > _MOST_MISSES:  # SFTP has one code for "it exists" and for most other failures.
                raise OSError(f"{lock.url}: the server refuses to create this file") from None
        if holder == own_id:  # The reply to an earlier try was lost.
            break
        if holder != previous:
            since = time.monotonic()
        is_stale = holder is not None and (is_running(holder) is False or time.monotonic() - since > STALE_AFTER)
        if is_stale and _holder_of(lock) == holder:  # Otherwise it ended by releasing the lock.
            lock.store.remove(lock)
        else:
            retry.sleep(random.SystemRandom().uniform(0, min(0.5, 0.02 * tries)))
    return True


def _holder_of(lock: Location) -> str | None:
    try:
        return lock.get().decode(errors="replace")
    except (FileNotFoundError, ConflictError):
        return None
