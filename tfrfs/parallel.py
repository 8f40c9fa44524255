"""Threads for work that releases the GIL.

Each job owns its pool, so no thread outlives a call and a fork inherits none that it would wait for.
"""

import contextlib
import functools
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota() or cores)


@functools.cache
def _quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such cgroup, or a quota of "max".
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


class lazy_property(functools.cached_property[T]):
    """Python 3.11 holds one lock for all instances, so threads would take turns at I/O, and a fork could hang on it."""

    lock = property(lambda self: contextlib.nullcontext(), lambda self, _: None)


class Workers(ThreadPoolExecutor):
    """A thread pool that still works in an exit handler, by running tasks in the caller."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="tfrfs")

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError as error:
            if "interpreter shutdown" not in str(error):
                raise
        future: Future[R] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Pipeline(Generic[R]):
    """Tasks that are pushed one by one and finish in the background. Results come back in order."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: Workers | None = None
        self._pending: deque[Future[R]] = deque()

    def push(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._pool = self._pool or Workers(self._threads)
        self._pending.append(self._pool.submit(fn, *args, **kwargs))

    def drain(self, keep: int = 0) -> list[R]:
        """Wait for all but the newest `keep` tasks."""
        return [self._pending.popleft().result() for _ in range(len(self._pending) - keep)]

    def close(self) -> None:
        """Drop the tasks that have not started, and wait for the others."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._pending.clear()


def ordered_map(
    fn: Callable[[T], R], items: Iterable[T], threads: int, ahead: int | None = None
) -> Generator[R, None, None]:
    """Yield `fn(item)` in order, with at most `ahead` results in hand. A lone item starts no thread.

    An error, from `fn` or from `items`, is raised after every result that comes before it.
    """
    if threads <= 1:
        yield from map(fn, items)
        return
    failures: list[Exception] = []
    remaining = until_failure(items, failures)
    opening = deque(itertools.islice(remaining, 2))
    if len(opening) < 2:
        yield from map(fn, opening)
    else:
        pool, owner = Workers(threads), os.getpid()
        pending = deque(pool.submit(fn, opening.popleft()) for _ in range(2))
        is_done = False
        try:
            while pending:
                room = max(0, (ahead or 2 * threads) - len(pending))
                pending.extend(pool.submit(fn, item) for item in itertools.islice(remaining, room))
                yield pending.popleft().result()
                require_same_process(owner)
                if not pending:
                    pending.extend(pool.submit(fn, item) for item in itertools.islice(remaining, 1))
            is_done = True
        finally:
            if os.getpid() == owner:
                # Waiting could deadlock: the collector may close this generator on a thread that a task needs.
                pool.shutdown(wait=is_done, cancel_futures=True)
    if failures:
        raise failures.pop()


def for_each(action: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Act on every item. After an error, no action is still running."""
    if threads <= 1:
        deque(map(action, items), maxlen=0)
        return
    with contextlib.closing(Pipeline[object](threads)) as tasks:
        for item in items:
            tasks.push(action, item)
            tasks.drain(keep=2 * threads)
        tasks.drain()


def require_same_process(owner: int) -> None:
    if os.getpid() != owner:
        raise RuntimeError("this iterator was started before a fork: make a new one in this process")


def until_failure(items: Iterable[T], failures: list[Exception]) -> Generator[T, None, None]:
    """The items that come before an error, which is put in `failures`."""
    try:
        yield from items
    except Exception as error:
        failures.append(error)
