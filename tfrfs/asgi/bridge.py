"""Between the event loop and the threads in which tfrfs blocks."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.from_thread
import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tfrfs.uploads.body import Misuse

R = TypeVar("R")


async def in_thread(work: Callable[[], R], abandon_on_cancel: bool = False) -> R:
    """Outside anyio's default limit of 40 threads, which slow clients would use up, stalling the rest of the app."""
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=abandon_on_cancel, limiter=anyio.CapacityLimiter(1))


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

    async def feed(self, work: Callable[[], R]) -> R:
        """Run `work`, which reads this body. A thread cannot be cancelled, so cancelling makes its next read fail."""
        running = threading.Lock()

        def holding(action: Callable[[], Any]) -> Any:
            with running:
                return action()

        try:
            result: R = await in_thread(lambda: holding(work), abandon_on_cancel=True)
            return result
        except anyio.get_cancelled_exc_class():
            self._is_abandoned = True
            if self._waiting:
                self._waiting.cancel()
            with anyio.CancelScope(shield=True):  # Until it has cleaned up, its writer may hold part of a file.
                await in_thread(lambda: holding(lambda: None))
            raise

    async def _receive(self) -> bytes:
        with anyio.CancelScope() as self._waiting:
            piece = b"" if self._is_abandoned else await anext(self._pieces, b"")
        if self._is_abandoned:
            raise ClientDisconnect
        return piece
