"""A stored file as a seekable binary file object."""

import errno
import io
from collections.abc import Generator
from typing import Any

from tfrfs.uploads.retrieving import StoredFile
from tfrfs.uploads.stored import PART_SIZE


class OpenedFile(io.BufferedReader):
    """`name` is its path. `filename` and `content_type` are as stored. It pickles, with its position."""

    def __init__(self, stored: StoredFile, name: str, position: int = 0) -> None:
        super().__init__(_Cursor(stored, name, position))
        self.filename, self.content_type, self.size = stored.filename, stored.content_type, stored.size
        self._stored = stored

    def locate(self) -> StoredFile:
        """For `send_stored`, which reads ranges of it."""
        return self._stored

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return OpenedFile, (self._stored, self.name, self.tell())


class _Cursor(io.RawIOBase):
    """After a seek it fetches only what is asked for. While reads follow on, it fetches as much again as they took."""

    mode = "rb"

    def __init__(self, stored: StoredFile, name: str, position: int) -> None:
        self.name = name
        self._stored, self._position = stored, position
        self._piece, self._piece_start = memoryview(b""), 0
        self._following: Generator[bytes, None, None] | None = None
        self._run_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._stored.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "cannot seek to before the start", self.name)
        self._position = position
        return position

    def readall(self) -> bytes:
        data = b"".join(self._stored.pieces(self._position))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._stored.size:
            return 0
        if not 0 <= self._position - self._piece_start < len(self._piece):
            self._fetch(len(buffer))
        data = self._piece[self._position - self._piece_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._piece, self._following = memoryview(b""), None
        super().close()

    def _fetch(self, wanted: int) -> None:
        start = self._position - self._position % PART_SIZE
        following, self._following = self._following, None  # After an error it would look ended.
        if start != self._piece_start + len(self._piece):
            following, self._run_start = None, start
        if not (following and (piece := next(following, b""))):
            stop = max(self._position + wanted, 2 * start - self._run_start)
            following = self._stored.pieces(start, stop + -stop % PART_SIZE)
            piece = next(following)
        self._piece, self._piece_start, self._following = memoryview(piece), start, following
