"""Between the event loop and the threads in which tfrfs blocks."""

from collections.abc import Callable
from typing import TypeVar

import anyio.from_thread
import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tfrfs.uploads.body import Misuse

R = TypeVar("R")


async def in_thread(work: Callable[[], R]) -> R:
    """Outside anyio's default limit of 40 threads, which slow clients would use up, stalling the rest of the app."""
    return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))


def refusal(status: int, reason: str) -> Exception:
    return HTTPException(status, reason)


class Inbox:
    """A request's body for a worker thread. The loop receives a piece only when the thread asks for one."""

    def __init__(self, request: Request) -> None:
        self._pieces = request.stream()
        self._waiting: anyio.CancelScope | None = None
        self._is_abandoned = False

    def read(self, size: int, /) -> bytes:
        """The next piece, at whatever size the server gives it."""
        try:
            return anyio.from_thread.run(self._receive)
        except RuntimeError as error:
            raise Misuse(
                f"the request's body cannot be read ({error}). It can be read only once, so declare no Form, File or "
                "UploadFile parameter; and call files, records and body from a def endpoint or run_in_threadpool"
            ) from error

    def abandon(self) -> None:
        """Make the thread's read fail. Cancelling a task does not stop its thread, which would go on to publish."""
        self._is_abandoned = True
        if self._waiting:
            self._waiting.cancel()

    async def _receive(self) -> bytes:
        with anyio.CancelScope() as self._waiting:
            if not self._is_abandoned:
                return await anext(self._pieces, b"")
        raise ClientDisconnect
