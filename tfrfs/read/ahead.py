"""Producing a shard's blocks on another thread, so that shards which are one compressed stream each use every core."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Generator
from typing import TypeAlias

from tfrfs.errors import CorruptError
from tfrfs.format.frames import Block
from tfrfs.format.scan import OnCorrupt
from tfrfs.parallel import Workers, require_same_process

Produce: TypeAlias = Callable[[OnCorrupt], Generator[Block, None, None]]


class BlocksAhead:
    """Runs until `limit` bytes wait to be taken. Blocks, damage and errors reach the consumer in the order they came.

    The thread never waits for the consumer: at the limit its task ends, and taking a block starts another. So an
    iterator that is dropped half way cannot hold up the exit.
    """

    def __init__(self, produce: Produce, on_corrupt: OnCorrupt, limit: int) -> None:
        # Damage that was stepped over comes in a list, and an error that ends the shard by itself. None is the end.
        self._events: queue.SimpleQueue[Block | list[CorruptError] | BaseException | None] = queue.SimpleQueue()
        self._blocks = produce(None if on_corrupt is None else lambda damage: self._events.put([damage]))
        self._on_corrupt, self._limit = on_corrupt, limit
        self._lock, self._held, self._is_paused, self._is_closed = threading.Lock(), 0, False, False
        self._worker, self._owner = Workers(1), os.getpid()
        self._worker.submit(self._run)

    def __iter__(self) -> "BlocksAhead":
        return self

    def __next__(self) -> Block:
        require_same_process(self._owner)
        while isinstance(event := self._events.get(), list):
            assert self._on_corrupt is not None
            self._on_corrupt(*event)
        if not isinstance(event, Block):
            raise event or StopIteration
        with self._lock:
            self._held -= len(event.data)
            if resumes := self._is_paused and self._held < self._limit:
                self._is_paused = False
        if resumes:
            self._worker.submit(self._run)
        return event

    def close(self) -> None:
        """Does not wait for the thread, as the collector may call this on any."""
        if os.getpid() == self._owner:
            self._is_closed = True
            self._worker.shutdown(wait=False)
            with contextlib.suppress(ValueError):  # The thread is inside it, and closes it after this block.
                self._blocks.close()

    def _run(self) -> None:
        try:
            for block in self._blocks:
                with self._lock:
                    self._held += len(block.data)
                    pauses = self._is_paused = self._held >= self._limit
                self._events.put(block)
                if self._is_closed:
                    self.close()
                if pauses:
                    return
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)
