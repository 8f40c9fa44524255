"""Where a shard's index lives, and whether the one found there belongs to the shard."""

import contextlib
import errno
import os
import posixpath
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tfrfs.errors import BadIndexError
from tfrfs.format.index import Fingerprint, Index, MalformedIndex, Summary
from tfrfs.storage.base import SIDE_FOLDER, FileInfo, Location, Source
from tfrfs.storage.listing import Entry
from tfrfs.storage.resolve import Resolver, Target

IndexOption: TypeAlias = bool | Target


class Sidecar(NamedTuple):
    """The place of one shard's index. One that the user `named` has to exist; any other may be missing."""

    location: Location
    named: bool = False

    def find(self) -> FileInfo | None:
        try:
            info = self.location.find()
        except PermissionError:  # Without the right to list, stores answer so for a missing name too.
            if self.named:
                raise
            return None
        if info is None and self.named:
            raise FileNotFoundError(errno.ENOENT, "no such index", self.location.url)
        return info

    def summary(self, shard: Location) -> tuple[Summary, bytes | None] | None:
        """The index's header from one small read, and the whole index if that read held it."""
        if (info := self.find()) is None:
            return None
        try:
            with contextlib.closing(self.location.open(info)) as source:
                if info.size is None:
                    whole = b"".join(source.pieces())
                    return Summary.decode(whole, len(whole)), whole
                return Summary.decode(source.head, info.size), source.head if len(source.head) == info.size else None
        except MalformedIndex as error:
            raise self.error(shard, str(error)) from None
        except FileNotFoundError:  # A writer has just dropped it.
            return None

    def decode(self, shard: Location, data: bytes) -> Index:
        try:
            return Index.decode(data)
        except MalformedIndex as error:
            raise self.error(shard, str(error)) from None

    def error(self, shard: Location, what: str, record: int | None = None, offset: int | None = None) -> BadIndexError:
        command = f"tfrfs index {shlex.quote(shard.url)}"
        if not self.location.same_as(default_location(shard)):
            command += f" --index {shlex.quote(self.location.url)}"
        return BadIndexError(shard.url, f"its index {self.location.url} {what}; rebuild it: {command}", record, offset)


def default_location(shard: Location) -> Location:
    """A symbolic link shares its target's index, unless it has one of its own, as in a download cache."""
    own, target = shard.beside(SIDE_FOLDER, f"{shard.name}.idx"), shard.store.link_target(shard)
    return own if target is shard or own.find() else default_location(target)


def sidecars_for(entries: Sequence[Entry], index: IndexOption, resolver: Resolver) -> list[Sidecar | None]:
    """Resolve the `index` option for each shard."""
    if index is False or index is None:
        return [None] * len(entries)
    if index is True:
        shards = (entry.location for entry in entries)
        return [Sidecar(default_location(shard)) if shard.store.has_sidecar(shard) else None for shard in shards]
    place = resolver.locate(index)
    if not place.path or not _is_folder(place, index):
        if len(entries) != 1:
            raise ValueError(f"{place.url} can hold the index of one shard, not of {len(entries):,}: name a folder")
        if place.same_as(entries[0].location):
            raise ValueError(f"{place.url} cannot be both the shard and its index")
        return [Sidecar(place, named=True)]
    names = [entry.name or entry.location.name for entry in entries]
    distinct = {(name, entry.location.path) for name, entry in zip(names, entries, strict=True)}
    for name, count in Counter(name for name, _ in distinct).items():
        if count > 1 or not name:
            raise ValueError(
                f"{place.url} cannot hold an index for each shard named {name!r}: open their common folder"
            )
    return [Sidecar(place.at(posixpath.join(place.path, f"{name}.idx"))) for name in names]


def fingerprint_of(source: Source) -> Fingerprint:
    return Fingerprint.of(source.size, source.head, source.tail)


def truncation(summary: Summary, source: Source) -> str | None:
    """The reason to give if the shard begins as its index says, but is shorter."""
    expected = summary.fingerprint
    if source.info.size is None or source.size >= expected.size or not expected.is_cut_to(source.size, source.head):
        return None
    return (
        f"truncated: the file has {source.size:,} of the {expected.size:,} bytes that its index gives for "
        f"{summary.records:,} records (if it is meant to be shorter, run `tfrfs index` on it)"
    )


def _is_folder(place: Location, given: object) -> bool:
    if isinstance(given, str) and given.endswith(("/", os.sep)):
        return True
    if "." in place.name.lstrip("."):
        return not place.name.endswith(".idx") and place.store.is_folder(place.path)
    try:
        return place.find() is None
    except IsADirectoryError:
        return True
