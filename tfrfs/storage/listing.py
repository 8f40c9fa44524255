"""From a name, folder, glob, `name@N` spec or list of those to the shards that it means."""

import errno
import glob
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from tfrfs.parallel import ordered_map
from tfrfs.storage.base import SIDE_FOLDER, FileInfo, Location
from tfrfs.storage.fileobject import FileObjectStore
from tfrfs.storage.resolve import Resolver, Target

Sources: TypeAlias = Target | Iterable[Target]

_NOT_DATA = (".idx", ".index", ".tfindex", ".crc", "_$folder$")
_SPEC = re.compile(r"(.*)@(\d{1,7})(\.[^/@]*)?", re.DOTALL)
_MEMBER = re.compile(r"(.*)-(\d{5,7})-of-(\d{5,7})([^/]*)", re.DOTALL)
_MOST_NAMED = 16


class Entry(NamedTuple):
    """A shard. `name` is its path below the folder or pattern that found it, and None if it was named outright."""

    location: Location
    info: FileInfo | None
    name: str | None = None

    def is_stream(self) -> bool:
        """Whether it can be read only once, from its start."""
        store = self.location.store
        info = store.stat(self.location) if isinstance(store, FileObjectStore) else self.info
        return info is not None and info.size is None


def expand(src: Sources, resolver: Resolver) -> list[Entry]:
    """The shards of `src`. A list keeps its order, and each folder or pattern is sorted naturally."""
    is_one = isinstance(src, str | bytes | bytearray | memoryview) or hasattr(src, "read")
    if hasattr(src, "take") and hasattr(src, "blocks"):
        raise TypeError("expected files, not a Reader: pass what it was opened on, or give it to Writer.write_many")
    targets = list(src) if isinstance(src, Iterable) and not is_one else [src]
    locations = [resolver.locate(target) for target in targets]  # type: ignore[arg-type]
    if not locations:
        raise ValueError("the list of sources is empty")
    threads = max(location.store.concurrency for location in locations)
    return list(itertools.chain.from_iterable(ordered_map(_expand_one, locations, threads)))


def natural_order(path: str) -> tuple[list[list[str | int]], str]:
    """A sort key under which part-2 comes before part-10."""
    parts = (re.split(r"([0-9]+)", part) for part in path.split("/"))
    return [[int(run) if place % 2 else run for place, run in enumerate(runs)] for runs in parts], path


def every_file(location: Location) -> list[Entry]:
    """The file, or all files in the folder or matching the pattern, with no thought of which hold records."""
    if entry := _as_file(location):
        return [entry]
    root, found = _search(location)
    return _entries(location, root, [path for path in found if f"/{SIDE_FOLDER}/" not in path], found)


def _expand_one(location: Location) -> list[Entry]:
    if entry := _as_file(location):
        return [entry]
    spec = _SPEC.fullmatch(location.path)
    if spec and int(spec[2]) and not location.store.is_folder(location.path):
        return _expand_spec(location, spec[1], int(spec[2]), spec[3] or "")
    root, found = _search(location)
    pattern = location.path[len(root) :].strip("/").split("/")
    paths = [path for path in found if _is_data(path[len(root) :].strip("/").split("/"), pattern)]
    if not paths:
        raise FileNotFoundError(errno.ENOENT, _no_data(location, root, found), location.url)
    _check_sets(location, paths, must_be_whole=root == location.path)
    return _entries(location, root, paths, found)


def _as_file(location: Location) -> Entry | None:
    if isinstance(location.store, FileObjectStore):
        return Entry(location, None)
    try:
        return Entry(location, location.store.stat(location))
    except (FileNotFoundError, IsADirectoryError):
        return None
    except PermissionError:
        if not glob.has_magic(location.path) or "?" in location.path:  # A bucket policy may not cover a pattern's name.
            raise
        return None


def _search(location: Location) -> tuple[str, dict[str, FileInfo | None]]:
    """The folder where the search starts, and the files that it finds."""
    store, path = location.store, location.path
    if not glob.has_magic(path) or store.is_folder(path):
        if not (found := store.files_under(path)) and not store.is_folder(path):
            raise FileNotFoundError(errno.ENOENT, "no such file or folder", location.url)
        return path, found
    root = posixpath.dirname(path)
    while glob.has_magic(root) and not store.is_folder(root):  # A folder that exists is not a pattern.
        root = posixpath.dirname(root)
    matches = store.glob(glob.escape(root) + path[len(root) :])
    found = {match: info for match, info in matches.items() if not match.endswith("/")}
    if "**" not in path[len(root) :]:
        for match in matches:
            if match.endswith("/") and not _is_hidden(posixpath.basename(match[:-1])):
                found |= store.files_under(match[:-1])
    return root, found


def _entries(location: Location, root: str, paths: list[str], found: dict[str, FileInfo | None]) -> list[Entry]:
    ordered = sorted(paths, key=natural_order)
    return [Entry(location.at(path), found[path], path[len(root) :].lstrip("/")) for path in ordered]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)  # _key=value is a partition.


def _is_data(parts: list[str], pattern: list[str]) -> bool:
    """Hidden names and index files are skipped, unless the pattern spells them out."""
    asked = {part[:1] for part in pattern}
    if SIDE_FOLDER in parts or any(_is_hidden(part) and part[0] not in asked for part in parts):
        return False
    return not any(parts[-1].endswith(suffix) and not pattern[-1].endswith(suffix) for suffix in _NOT_DATA)


def _no_data(location: Location, root: str, found: Collection[str]) -> str:
    near = found or location.store.glob(f"{glob.escape(root)}/*")
    names = sorted((path[len(root) :].lstrip("/") for path in near), key=natural_order)
    if not names:
        return "no data: the folder is empty" if root == location.path else "no data: nothing matches"
    reason = f"no data, only {_some(names)}" if found else f"no data: nothing matches among {_some(names)}"
    if "_SUCCESS" in map(posixpath.basename, names) and (found or all(map(_is_hidden, names))):
        reason += "; _SUCCESS alone marks a job that wrote no data, as when its executors write to their own disks"
    return reason


def _expand_spec(location: Location, stem: str, count: int, suffix: str) -> list[Entry]:
    found = location.store.glob(f"{glob.escape(stem)}-*-of-{count:05d}{glob.escape(suffix)}")
    paths = [f"{stem}-{number:05d}-of-{count:05d}{suffix}" for number in range(count)]
    if not found and location.at(paths[0]).find():  # This store has no listings.
        infos = ordered_map(lambda path: location.at(path).find(), paths, location.store.concurrency)
        found = {path: info for path, info in zip(paths, infos, strict=True) if info}
    _require(location, paths, set(found))
    return _entries(location, posixpath.dirname(stem), paths, found)


def _check_sets(location: Location, paths: list[str], must_be_whole: bool) -> None:
    """A glob may pick some members of a set. Two whole sets of one name are two runs, and never one dataset."""
    sets = defaultdict(set)
    for path in paths:
        if member := _MEMBER.fullmatch(path):
            sets[member[1], member[3], member[4]].add(int(member[2]))
    for (stem, total, suffix), numbers in sets.items() if must_be_whole else ():
        first = int(0 not in numbers and int(total) in numbers)  # Some tools count from 1.
        name = {n: f"{stem}-{n:0{len(total)}d}-of-{total}{suffix}" for n in range(first, first + int(total))}
        _require(location, list(name.values()), {name.get(number, "") for number in numbers})
    whole = [key for key, numbers in sets.items() if len(numbers) >= int(key[1])]
    for (stem, _), runs in itertools.groupby(sorted(whole, key=itemgetter(0, 2)), itemgetter(0, 2)):
        if len(totals := sorted(f"-of-{total}" for _, total, _ in runs)) > 1:
            name_of_set = posixpath.basename(stem)
            raise ValueError(f"{location.url}: {name_of_set} is there as {' and '.join(totals)}: open one, as name@N")


def _require(location: Location, paths: list[str], present: set[str]) -> None:
    if missing := [posixpath.basename(path) for path in paths if path not in present]:
        reason = f"{len(missing):,} of {len(paths):,} shards are missing ({_some(missing)})"
        raise FileNotFoundError(errno.ENOENT, reason, location.url)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
