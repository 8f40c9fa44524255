"""A task's side of a write: its records, as staged parts that only the driver can publish."""

import contextlib
import itertools
import posixpath
import socket
import uuid
from typing import NamedTuple, Self

from tfrfs.format.frames import Block
from tfrfs.spark.commit import Commit, Part
from tfrfs.spark.folders import below
from tfrfs.spark.options import Options
from tfrfs.write.writer import Writer

_SUFFIXES = {"": "", "gzip": ".gz", "zlib": ".deflate"}  # Hadoop's readers go by these.
_MOST_OPEN = 16


class _OpenPart(NamedTuple):
    writer: Writer
    staged: str
    name: str


class Attempt:
    """One run of one task. Its files have names of their own, so a retry or a speculative twin disturbs nothing."""

    def __init__(self, commit: Commit, task: int, options: Options) -> None:
        self.parts: list[Part] = []
        self._commit, self._task, self._options = commit, task, options
        self._open: dict[str, _OpenPart] = {}
        self._numbers = itertools.count()

    def add(self, folder: str, block: Block) -> None:
        """Add records to a part in `folder`, below the output."""
        limit = self._options.max_records
        while len(block):
            writer = self.writer(folder)
            count = min(len(block), limit - writer.count) if limit else len(block)
            writer.write_block(block.cut(0, count))
            block = block.cut(count, len(block))
            if writer.count == limit:
                self._close(folder)

    def writer(self, folder: str) -> Writer:
        """The open part of `folder`, which is started if there is none."""
        if folder not in self._open:
            if len(self._open) == _MOST_OPEN:
                # Closing the oldest would, with folders that come round in turn, always close the next one needed.
                self._close(next(reversed(self._open)))
            commit, options = self._commit, self._options
            staged = f"{commit.staging}/{uuid.uuid4().hex}"
            suffix = _SUFFIXES[options.codec or ""]
            name = f"part-{self._task:05d}-{commit.id}-c{next(self._numbers):03d}.tfrecord{suffix}"
            writer = Writer(
                below(commit.folder, staged),
                compression=options.codec,
                level=options.level,
                chunk_size=options.chunk_size,
                single_member=options.single_member,
            )
            self._open[folder] = _OpenPart(writer, staged, posixpath.join(folder, name))
        return self._open[folder].writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            while self._open and error is None:
                self._close(next(iter(self._open)))
        finally:
            for part in self._open.values():
                with contextlib.suppress(Exception):  # The driver clears up, and the first error matters more.
                    part.writer.abort()

    def _close(self, folder: str) -> None:
        writer, staged, name = self._open.pop(folder)
        writer.close()
        location = below(self._commit.folder, staged)
        self.parts.append(Part(staged, name, location.store.stat(location).size or 0, socket.gethostname()))
