"""From what the user wrote to the shards that it means, as they were at one moment between commits."""

import contextlib
import glob
import itertools
import operator
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tfrfs.errors import ConflictError, MissingShardError, UnfinishedError
from tfrfs.format.detect import UNFINISHED_MARK
from tfrfs.index.sidecar import IndexOption, Sidecar, sidecars_for
from tfrfs.parallel import lazy_property, ordered_map, usable_cores
from tfrfs.read import shard_names
from tfrfs.read.commit_records import CommitRecords, folder_of, read_manifest
from tfrfs.read.dataset_folders import MARKER, marked_root, root_within, search_error
from tfrfs.read.dataset_log import Snapshot, Versioned
from tfrfs.read.log_entries import LoggedShard
from tfrfs.read.partitions import Partition, partition_of
from tfrfs.read.shard_names import PassedOver
from tfrfs.storage import retry
from tfrfs.storage.base import DATASET_FOLDER, FileInfo, Location
from tfrfs.storage.resolve import Resolver, Target
from tfrfs.storage.search import Search, is_listable_folder, search, stat_file
from tfrfs.storage.write_ids import is_running

_SPEC = re.compile(r"(.*)@0*([1-9]\d{0,6})(\.[^/@]*)?", re.DOTALL)
_TRIES = 8  # Between them, a commit that is running gets about 2.5 seconds to end.
_SCAN_MEMORY = 64 << 20
_MEMORY_PER_SCAN = 32 << 20  # The most that a remote file's ranges in flight take.


class Entry(NamedTuple):
    """One version of a shard, and how to read it. Only a file object has no `info`.

    `name` is its path below the folder or pattern that found it, and None if it was named outright.
    `partition` has the values of its `key=value` folders, below the folder that holds all the sources.
    A shard of a dataset is `logged`, and is known by that: its `info` has no version.
    """

    location: Location
    info: FileInfo | None
    name: str | None = None
    sidecar: Sidecar | None = None
    max_record_size: int | None = None
    partition: Partition = {}  # noqa: RUF012  (It is never changed.)
    logged: LoggedShard | None = None

    @property
    def key(self) -> tuple[str, object]:
        """Equal in two listings if the shard has not changed."""
        return self.location.path, self.info.version if self.info else id(self.location.store)

    def is_stream(self) -> bool:
        """Whether it can be read only once, from its start."""
        return (self.info or self.location.store.stat(self.location)).size is None


Sources: TypeAlias = Target | Snapshot | Versioned | Iterable[Target | Snapshot | Versioned | Entry]


@dataclass
class _Found:
    """What one source gave."""

    source: Location
    entries: list[Entry] = field(default_factory=list)
    search: Search | None = None
    passed_over: dict[str, str] = field(default_factory=dict)
    problem: Exception | None = None
    snapshot: Snapshot | None = None


class Listing:
    """The shards of `src`. A list keeps its order, and each folder or pattern is sorted naturally.

    Unless there are `problems`, no commit was part way through these shards after they were listed. So if each is
    still at its listed version when it is opened, together they are one state of the dataset. One file by itself is
    always whole, and is checked for commits only `to_change` it. A `lenient` listing raises none of its problems.

    A dataset stays at the version that was first found. If it is the only source, that is the `snapshot`, and its
    `entries` are fetched only when they are wanted.
    """

    def __init__(
        self,
        src: Sources,
        resolver: Resolver,
        index: IndexOption = True,
        max_record_size: int | None = None,
        *,
        to_change: bool = False,
        lenient: bool = False,
        suffix: str = "",
        version: int | None = None,
    ) -> None:
        if hasattr(src, "take") and hasattr(src, "blocks"):
            raise TypeError("expected files, not a Reader: pass what it was opened on, or give it to Writer.write_many")
        if max_record_size is not None and operator.index(max_record_size) < 0:
            raise ValueError(f"max_record_size cannot be negative, as {max_record_size} is")
        is_one = isinstance(src, str | bytes | bytearray | memoryview) or hasattr(src, "read")
        items = list(src) if isinstance(src, Iterable) and not is_one else [src]
        self._sources = [_source_of(item, resolver, version) for item in items]
        if not self._sources:
            raise ValueError("the list of sources is empty")
        if version is not None and len(items) > 1:
            raise ValueError("version needs a single dataset: for several, list `Dataset.at(version)` of each")
        self.resolver, self._index, self._max_record_size = resolver, index, max_record_size
        self._to_change, self._lenient, self._suffix = to_change, lenient, suffix
        self.concurrency = max(_place_of(source).store.concurrency for source in self._sources)
        self.refresh()

    def refresh(self) -> None:
        """List again. A problem counts once it is seen twice, as a commit may have ended during the first listing."""
        seen = None
        for attempt in range(_TRIES):
            self._list()
            passing = [error for error in self.problems if isinstance(error, ConflictError | MissingShardError)]
            running = any(isinstance(e, UnfinishedError) and is_running(e.writer) is not False for e in passing)
            if not passing or (list(map(str, passing)) == seen and not running):
                break
            seen = list(map(str, passing))
            retry.sleep(0.01 * 2**attempt * running)
        if self.problems and not self._lenient:
            raise self.problems[0]

    @lazy_property
    def entries(self) -> list[Entry]:
        entries = [
            entry
            for found in self._found
            for entry in (entries_of(found.source, found.snapshot.shards) if found.snapshot else found.entries)
        ]
        sidecars = sidecars_for([(entry.location, entry.name) for entry in entries], self._index, self.resolver)
        roots = [
            (found.search.root if found.search else found.source if found.snapshot else found.source.beside()).path
            for found in self._found
        ]
        levels = zip(*(root.split("/") for root in roots), strict=False)
        depth = sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels))
        limit = self._max_record_size
        return [
            Entry(*entry[:3], sidecar, limit, {**_partition(entry.location, depth), **entry.partition}, entry.logged)
            for entry, sidecar in zip(entries, sidecars, strict=True)
        ]

    @property
    def searches(self) -> list[Search]:
        return [found.search for found in self._found if found.search]

    @property
    def passed_over(self) -> list[PassedOver]:
        return [
            PassedOver(found.search.root.below(name).url, reason)
            for found in self._found
            if found.search
            for name, reason in found.passed_over.items()
        ]

    def folders(self, with_link_targets: bool = False) -> dict[Location, list[str]]:
        """Each folder that was searched or holds a shard, with the names of the shards in it."""
        files = [entry.location for entry in self.entries if entry.info and entry.info.size is not None]
        if with_link_targets:
            files += [real for file in files if (real := file.store.link_target(file)) is not file]
        names: dict[tuple[object, str], list[str]] = defaultdict(list)
        places = {(search.root.store, search.root.path): search.root for search in self.searches}
        for file in files:
            folder = posixpath.dirname(file.path)
            names[file.store, folder].append(file.path[len(folder) :].removeprefix("/"))
            if (file.store, folder) not in places and file.store.has_sidecar(file):
                places[file.store, folder] = file.at(folder)
        return {folder: names[key] for key, folder in places.items()}

    def refuse_losing_partitions(self, dst: Location) -> None:
        """The values of `key=value` folders are in no record, so they last only if `dst` lies in such folders too."""
        kept = partition_of(dst.path).items()
        for entry in self.entries:
            if lost := entry.partition.items() - kept:
                raise ValueError(
                    f"{entry.location.url}: {dst.url} would lose the partition column {min(lost)[0]!r}: write each "
                    "partition's folder by itself. To drop the column, `tfrfs append` them one by one"
                )

    def scan_threads(self, entries: Iterable[Entry] | None = None) -> int:
        """How many of these shards to pass over at once."""

        def allowed(entry: Entry) -> int:
            store = entry.location.store
            memory = min(_MEMORY_PER_SCAN, 4 * ((entry.info and entry.info.size) or _MEMORY_PER_SCAN))
            return min(store.concurrency, _SCAN_MEMORY // memory) if store.is_remote else min(usable_cores(), 8)

        return min(map(allowed, self.entries if entries is None else entries), default=1)

    def lost_shards(self) -> Iterator[tuple[Location, list[str], list[str]]]:
        """Each manifest that lists shards which a search should have found and did not: those, and all that it lists.

        A set of which nothing is left has been deleted.
        """
        for found, records in itertools.product(self.searches, self._records):
            root, folder = found.root, records.folder
            if not records.files or folder.store is not root.store or not f"{folder.path}/".startswith(root.path):
                continue
            way = posixpath.join(folder.path[len(root.path) :].lstrip("/"), "")
            names = self._sorted_names[id(found)]
            manifests = [
                location
                for location, prefix in records.manifests().items()
                if "".join(names[(place := bisect_left(names, way + prefix)) : place + 1]).startswith(way + prefix)
            ]
            listed = ordered_map(lambda at: read_manifest(at, records.files[at.name]), manifests, self.concurrency)  # noqa: B023
            for manifest, shards in zip(manifests, listed, strict=True):
                absent = [name for name in shards if way + name not in found.files]
                if len(absent) < len(shards) and (
                    lost := [name for name in absent if found.covers(folder.below(name))]
                ):
                    yield manifest, lost, shards

    def _list(self) -> None:
        self._found = list(ordered_map(lambda source: _find(source, self._suffix), self._sources, self.concurrency))
        self._sources = [found.snapshot or source for found, source in zip(self._found, self._sources, strict=True)]
        self.snapshot = self._found[0].snapshot if len(self._found) == 1 else None
        vars(self).pop("entries", None)
        loose = sum(not entry.logged for found in self._found for entry in found.entries)
        is_checked = not self.snapshot and (self._to_change or self.searches or loose > 1)
        folders = self.folders(with_link_targets=True) if is_checked else {}
        self._records = list(ordered_map(CommitRecords, folders, self.concurrency))
        self.problems: list[Exception] = [*self._searched_datasets()]
        self._sorted_names = {id(found): sorted(found.files) for found in self.searches}
        intents = {
            intent.id: intent for records in self._records for intent in records.intents(folders[records.folder])
        }
        self.problems += [intent.error() for intent in intents.values()]
        problems = [found.problem for found in self._found if found.problem]
        # What a manifest says of lost shards comes first, as no glob gets past it.
        may_be_lost = not intents and all(isinstance(problem, MissingShardError) for problem in problems)
        advice = "put them back, or accept their loss with `tfrfs repair --forget-missing`"
        lost = [
            shard_names.missing_error(folder_of(manifest).url, names, len(names), len(shards), advice)
            for manifest, names, shards in (self.lost_shards() if may_be_lost else ())
        ]
        self.problems += lost or problems

    def _searched_datasets(self) -> Iterator[Exception]:
        """A search sees retired shards, and misses new ones."""
        marked = [records.folder for records in self._records if MARKER in records.files]
        for found in self._found:
            if files := found.search:
                inside = (folder for folder in marked if f"{folder.path}/".startswith(f"{files.root.path}/"))
                reached = (folder for folder in inside if folder == files.root or _has_any(files, folder))
                if root := root_within(files) or next(filter(None, map(marked_root, reached)), None):
                    yield search_error(found.source, root)


def entries_of(root: Location, shards: Iterable[LoggedShard]) -> list[Entry]:
    """A dataset's shards, with no request."""
    entries = []
    for shard in shards:
        name = posixpath.join(shard.partition, shard.path.rpartition("/")[2])
        name = name if shard.path.startswith(DATASET_FOLDER) else shard.path
        partition = partition_of(name) if shard.partition else {}
        entries.append(Entry(root.below(shard.path), FileInfo(shard.size, None), name, None, None, partition, shard))
    return entries


def _source_of(item: Any, resolver: Resolver, version: int | None) -> Location | Entry | Snapshot:
    if isinstance(item, Versioned):
        return item.at(version)
    source = item if isinstance(item, Entry | Snapshot) else resolver.locate(item)
    if version is None:
        return source
    if not (place := _place_of(source)).path or stat_file(place):
        raise ValueError(f"{place.url} is one file, and only a dataset has versions")
    return Snapshot.open(place, version)


def _place_of(source: Location | Entry | Snapshot) -> Location:
    return source.location if isinstance(source, Entry) else source.log.root if isinstance(source, Snapshot) else source


def _has_any(found: Search, folder: Location) -> bool:
    way = f"{found.root.way_to(folder)}/"
    return any(name.startswith(way) for name in found.files)


def _partition(shard: Location, depth: int) -> Partition:
    return partition_of("/".join(shard.path.split("/")[depth:])) if "=" in shard.path else {}


def _find(source: Location | Entry | Snapshot, suffix: str) -> _Found:
    if isinstance(source, Snapshot):
        return _Found(source.log.root, snapshot=source)
    if isinstance(source, Entry):
        if source.logged:
            return _Found(source.location, [source])
        return _Found(
            source.location,
            [source._replace(info=source.location.store.stat(source.location) if source.location.path else None)],
        )
    if not source.path and not source.store.has_sidecar(source):
        return _Found(source, [Entry(source, None)])
    if info := stat_file(source):
        return _Found(source, [Entry(source, info)])
    if not glob.has_magic(source.path) or is_listable_folder(source):
        with contextlib.suppress(PermissionError):  # A search then says what is wrong.
            if snapshot := Snapshot.find(source):
                return _Found(snapshot.log.root, snapshot=snapshot)
    found = _Found(source)
    try:
        spec = _SPEC.fullmatch(source.path)
        if spec and not is_listable_folder(source):
            _find_numbered(found, spec[1], int(spec[2]), spec[3] or "")
        else:
            _find_by_search(found, suffix)
    except (FileNotFoundError, ConflictError, ValueError) as error:
        found.problem = error
    return found


def _find_by_search(found: _Found, suffix: str) -> None:
    found.search = files = search(found.source)
    with _while_listing(found.source):
        shards, found.passed_over = shard_names.sort_out(files, suffix)
        found.entries = _entries(files, shards)
    shard_names.check_whole(found.source.url, files, shards, found.passed_over)
    if not shards:
        raise shard_names.no_data_error(found.source, files)


def _find_numbered(found: _Found, stem: str, count: int, suffix: str) -> None:
    root, stem = found.source.at(posixpath.dirname(stem)), posixpath.basename(stem)

    def name(number: int) -> str:
        return f"{stem}-{number:05d}-of-{count:05d}{suffix}"

    pattern, files = f"{glob.escape(stem)}-*-of-{count:05d}{glob.escape(suffix)}", {}
    with contextlib.suppress(PermissionError):
        listed = root.store.glob(posixpath.join(glob.escape(root.path), pattern))
        files = {posixpath.basename(path): info for path, info in listed.items()}
    if not files:  # The store may have no listings, or refuse them.
        with contextlib.closing(
            ordered_map(lambda n: _stat(root.below(name(n))), range(count + 1), root.store.concurrency)
        ) as infos:
            files = {name(number): info for number, info in enumerate(itertools.takewhile(bool, infos))}
        if (mark := files.get(name(count))) and root.below(name(count)).get(mark) == UNFINISHED_MARK:
            raise UnfinishedError(found.source.url, "a change of its shards has not finished: run `tfrfs repair`", "")
    numbers = (int(match[1]) for each in files if (match := re.match(r"-([0-9]{5,7})-", each[len(stem) :])))
    present = {number for number in numbers if number < count and name(number) in files}
    found.search = Search(root, pattern, files)
    with _while_listing(found.source):
        found.entries = _entries(found.search, list(map(name, sorted(present))))
    if len(present) < count:
        missing = (name(number) for number in range(count) if number not in present)
        advice = f"fetch them, or read the rest through a glob, as {root.below(pattern).url}"
        raise shard_names.missing_error(found.source.url, missing, count - len(present), count, advice)


def _entries(found: Search, names: list[str]) -> list[Entry]:
    def entry(name: str) -> Entry:
        location = found.root.below(name)
        return Entry(location, found.files[name] or location.store.stat(location), name)

    return list(ordered_map(entry, names, 1 if all(found.files.values()) else found.root.store.concurrency))


@contextlib.contextmanager
def _while_listing(source: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MissingShardError(source.url, f"{error.filename} is listed, but is gone or is a broken link") from None


def _stat(location: Location) -> FileInfo | None:
    with contextlib.suppress(PermissionError):  # Without the right to list, stores answer so for a missing name.
        return location.find()
    return None
