"""Decompressing on another thread, so that shards which are one compressed stream each can use every core."""

import contextlib
import os
import queue
import threading
from collections.abc import Sequence

from tfrfs.format.codecs import Events
from tfrfs.format.frames import Buffer
from tfrfs.format.window import Fault
from tfrfs.parallel import Workers, require_same_process


class EventsAhead:
    """Runs until `limit` bytes wait to be taken. Parsing stays with the consumer, as threads would fight for the GIL.

    The thread never waits for the consumer: at the limit its task ends, and taking a piece starts another. So an
    iterator that is dropped half way cannot hold up the exit.
    """

    def __init__(self, events: Events, limit: int) -> None:
        self._events, self._limit = events, limit
        self._ready: queue.SimpleQueue[Sequence[Buffer] | Fault | BaseException] = queue.SimpleQueue()
        self._lock, self._held, self._is_paused, self._is_closed = threading.Lock(), 0, False, False
        self._worker, self._owner = Workers(1), os.getpid()
        self._worker.submit(self._run)

    def __iter__(self) -> "EventsAhead":
        return self

    def __next__(self) -> Sequence[Buffer] | Fault:
        require_same_process(self._owner)
        if isinstance(event := self._ready.get(), BaseException):
            self._ready.put(StopIteration())
            raise event
        with self._lock:
            self._held -= _size_of(event)
            if resumes := self._is_paused and self._held <= self._limit * 3 // 4:
                self._is_paused = False
        if resumes:
            self._worker.submit(self._run)
        return event

    def close(self) -> None:
        """Does not wait for the thread, as the collector may call this on any."""
        if os.getpid() == self._owner:
            self._is_closed = True
            self._worker.shutdown(wait=False)
            with contextlib.suppress(ValueError):  # The thread is inside it, and closes it after this piece.
                self._events.close()

    def _run(self) -> None:
        try:
            pauses = False
            while not pauses:
                event = next(self._events)
                with self._lock:
                    self._held += _size_of(event)
                    pauses = self._is_paused = self._held >= self._limit
                self._ready.put(event)
                if self._is_closed:
                    self.close()
        except BaseException as error:  # StopIteration too.
            self._ready.put(error)


def _size_of(event: Sequence[Buffer] | Fault) -> int:
    return 1 << 10 if isinstance(event, Fault) else sum(map(len, event))
