"""One file's part in a commit, and how to tell from the file how far it has got."""

import contextlib
import functools
from typing import NamedTuple

from fastcrc.crc32 import iscsi as crc32c

from tfrfs.errors import ConflictError
from tfrfs.format.frames import Buffer
from tfrfs.index.sidecar import Sidecar, fingerprint_of
from tfrfs.storage.base import Expect, FileInfo, Location
from tfrfs.write.descriptions import Content


class Change(NamedTuple):
    """`target` gets the `staged` file, or with none is deleted. `before` is None for an addition.

    A `before` with no version stands for a file that was to be replaced, and has been moved away.
    """

    target: Location
    before: FileInfo | None
    staged: Location | None = None
    digest: str | None = None
    sidecar: Sidecar | None = None
    new_index: list[Buffer] | Location | None = None
    key: str | None = None  # The feature whose keys the new index has.
    content: Content | None = None

    @property
    def expect(self) -> Expect:
        return self.before if self.before and self.before.version else "absent"

    def is_done(self) -> bool:
        found = self.target.find()
        return self.digest == (found and digest_of(self.target, found))

    def is_untouched(self) -> bool:
        found = self.target.find()
        return bool(found and self.before and found.version == self.before.version)


def digest_of(location: Location, info: FileInfo | None = None) -> str:
    with contextlib.closing(location.open(info)) as source:
        return fingerprint_of(source).encode().hex()


def is_gone_or_equal(staged: Location, target: Location) -> bool:
    """A digest covers only a file's ends, in which the old and the new content may agree."""

    def checksum(file: Location) -> int:
        with contextlib.closing(file.open()) as source:
            return functools.reduce(lambda crc, piece: crc32c(piece, crc), source.pieces(), 0)

    try:
        return checksum(staged) == checksum(target)
    except (FileNotFoundError, ConflictError):
        return not staged.find()
