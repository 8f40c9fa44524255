"""The numbered shards that a pattern names, and which of the files already there a new set may replace or delete."""

import contextlib
import dataclasses
import glob
import os
import posixpath
import re
import string
import uuid
from collections.abc import Sequence

from tfrfs.errors import BadIndexError
from tfrfs.format.chunks import Packing
from tfrfs.index.sidecar import Sidecar
from tfrfs.parallel import ordered_map
from tfrfs.read.commit_records import manifest_at, read_manifest
from tfrfs.read.dataset_folders import refuse_datasets
from tfrfs.read.listing import Entry
from tfrfs.read.shard_names import holds_records
from tfrfs.storage.base import FileInfo, Location, after_publishing
from tfrfs.storage.resolve import Name
from tfrfs.write.catalogs import update_catalogs
from tfrfs.write.commit import Change, Commit, is_mark
from tfrfs.write.options import WriteOptions
from tfrfs.write.recovery import make_way


class ShardPattern:
    """The files that `pattern` names. It holds `{shard}`, and `{shards}` too where the total is known."""

    def __init__(self, pattern: Name, options: WriteOptions, total: int | None = None) -> None:
        pattern, self.total = os.fspath(pattern), total
        if not isinstance(options.index, bool | str | os.PathLike):
            raise TypeError("several shards need a folder for their indexes, not a file object")
        index = options.index if isinstance(options.index, bool) else os.fspath(options.index).rstrip("/") + "/"
        self.options = dataclasses.replace(options, index=index)
        fields = {field for _, field, _, _ in string.Formatter().parse(pattern) if field is not None}
        if "shard" not in fields or fields - {"shard", "shards" if total else "shard"}:
            allowed = "{shard}, and may hold {shards}" if total else "{shard} and no other field"
            raise ValueError(f"the pattern must hold {allowed}, as in 'train-{{shard:05d}}.gz'")
        # Resolved now, so that a later change of the working folder moves no shard.
        self._token = uuid.uuid4().hex
        self._specs: list[str] = []
        self._template = options.resolver.locate(pattern.format(shard=self, shards=total))
        self._literals = self._template.path.split(self._token)
        root, prefix = posixpath.split(self._literals[0])
        self.root = self._template.at(root)
        refuse_datasets([self.location(0), self.location(1)])
        self.manifest = manifest_at(self.root, prefix, self.name_of(self.location(0)))

    def __format__(self, spec: str) -> str:
        self._specs.append(spec)
        return self._token

    def location(self, number: int) -> Location:
        numbered = (format(number, spec) + after for spec, after in zip(self._specs, self._literals[1:], strict=True))
        return self._template.at(self._literals[0] + "".join(numbered))

    def name_of(self, location: Location) -> str:
        return self.root.way_to(location)

    def existing(self) -> dict[int, Location]:
        paths = self.root.store.glob("*".join(map(glob.escape, self._literals)))
        # Any digits in a name may be its number. A format such as {shard:x} is known by counting.
        digits = (run for path in paths for run in re.findall("[0-9]{1,18}", path[len(self._literals[0]) :]))
        numbers = {*range(len(paths)), *map(int, digits)}
        found = {number: path for number in numbers if (path := self.location(number).path) in paths}
        return {number: self.root.at(found[number]) for number in sorted(found)}


class Succession:
    """A new set in place of what fits its pattern now. The commit fails if any of that changes meanwhile.

    Only `sources`, at the versions that are read, and an earlier run's shards are deleted.
    Anything else that fits is refused by name: on starting if that can be known then, and always before any change.
    """

    def __init__(self, pattern: ShardPattern, sources: Sequence[Entry], recover: bool = True) -> None:
        self.pattern, self._options = pattern, pattern.options
        self._existing = pattern.existing()
        if recover and make_way(
            [pattern.manifest, pattern.location(0), *self._existing.values()], self._options.resolver
        ):
            self._existing = pattern.existing()
        self._manifest = pattern.manifest.find()
        read = {entry.location.identity: entry.info for entry in sources if entry.info}
        self._sources = {number for number, file in self._existing.items() if read and file.identity in read}
        others = [number for number in self._existing if number not in self._sources]
        if others and self._options.mode == "x":
            raise self._existing[others[0]].refusal("absent")
        found = ordered_map(self._inspect, others, pattern.root.store.concurrency)
        self._versions = dict(zip(others, found, strict=True))
        self._marks = {number for number, info in self._versions.items() if is_mark(self._existing[number], info)}
        self._versions |= {number: read[self._existing[number].identity] for number in self._sources}
        listed = set(read_manifest(pattern.manifest, self._manifest) if self._manifest else ())
        self._listed = {number for number, file in self._existing.items() if pattern.name_of(file) in listed}
        self._deleted = listed - {pattern.name_of(file) for file in self._existing.values()}
        for place, number in enumerate(self._existing):
            # With no manifest, as after another program's run, files that are numbered on from 0 may be replaced. A
            # crash of 0.1.0 could leave gaps below its mark.
            in_run = number == place or number < (pattern.total or 0) or number <= max(self._marks, default=-1)
            if self._sources and number not in self._sources:  # The set is cut anew, and this shard would be lost.
                raise self._refusal(number, "is not one of the sources")
            if not (number in self._listed or (in_run and (number in self._sources or not self._listed))):
                raise self._refusal(number)

    def target(self, number: int) -> tuple[Location, FileInfo | None, Packing, Sidecar | None]:
        """The place of a new shard, what it replaces, how it is packed, and the place of its index."""
        location = self.pattern.location(number)
        sidecar = self._options.sidecar(location, self.pattern.name_of(location))
        return location, self._versions.get(number), self._options.packing(location.name), sidecar

    def surplus(self, count: int) -> list[Change]:
        """The deletions that a new set of `count` shards needs."""
        numbers = [number for number in self._existing if number >= count]
        known = ordered_map(self._may_delete, numbers, self.pattern.root.store.concurrency)
        for number, is_known in zip(numbers, known, strict=True):
            if not is_known:
                raise self._refusal(number)
        return [Change(location, before, sidecar=sidecar) for location, before, _, sidecar in map(self.target, numbers)]

    def publish(self, commit: Commit) -> None:
        """Complete a commit that holds the new shards, and publish it."""
        pattern, count = self.pattern, len(commit.changes)
        commit.delete(pattern.root, self.surplus(count), but=pattern.manifest)
        if len(commit.changes) > 1:
            commit.marks = [pattern.location(max([count - 1, *self._existing]) + 1)]
        if self._options.index is True or self._manifest:  # Without sidecars, the folder is to stay free of `.tfrfs`.
            names = (pattern.name_of(pattern.location(number)) for number in range(count))
            commit.add_manifest(pattern.manifest, self._manifest, names)
        commit.is_exclusive = self._options.mode == "x"
        commit.publish()
        with after_publishing(pattern.root):  # The user has deleted these shards, but not their indexes.
            for shard in map(pattern.root.below, self._deleted):
                if not shard.find():
                    shard.store.remove(Sidecar.default(shard).location)
        update_catalogs([], erased=map(pattern.root.below, self._deleted))

    def _inspect(self, number: int) -> FileInfo:
        file = self._existing[number]
        info = file.store.stat(file)
        if info.size is None or (info.size and not holds_records(file, info) and not is_mark(file, info)):
            raise self._refusal(number, "is not a TFRecord file")
        return info

    def _may_delete(self, number: int) -> bool:
        if self._marks or number in self._listed or number in self._sources:
            return True
        location, info, _, sidecar = self.target(number)
        with contextlib.suppress(BadIndexError), contextlib.closing(location.open(info)) as source:
            # Sets have no manifest if 0.1.0 wrote them, or if their indexes are kept elsewhere.
            stored = sidecar and sidecar.open()
            return bool(
                stored and (stored.summary.version == 1 or not stored.sidecar.is_default) and stored.fits(source)
            )
        return False

    def _refusal(self, number: int, what: str = "is not known to be from an earlier run") -> ValueError:
        advice = "move or delete it, or choose another pattern"
        return ValueError(
            f"{self._existing[number].url} fits the pattern, but {what}, so nothing was changed: {advice}"
        )
