"""Build indexes for shards that exist, and exchange them with DALI's text format."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfrfs.errors import BadIndexError
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE, Offsets
from tfrfs.format.index import Index, Summary
from tfrfs.index.building import can_find_restart_points, index_by_scan, wants_restart_points, with_restart_points
from tfrfs.index.scan import Progress, record_limit, scan_threads
from tfrfs.index.sidecar import IndexOption, Sidecar, sidecars_for
from tfrfs.operations.inspection import ShardInfo, describe
from tfrfs.parallel import ordered_map
from tfrfs.read.shard import Shard, Shards
from tfrfs.storage.base import Location
from tfrfs.storage.listing import Entry, Sources, expand
from tfrfs.storage.resolve import Resolver, StorageOptions, Target

_LINES_AT_ONCE = 1 << 16


def build_index(
    src: Sources,
    *,
    index: IndexOption = True,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> list[ShardInfo]:
    """Check every record of each shard and write its index, replacing any that is there. No shard is changed.

    `index` is True (the sidecar), a URL or folder, or a file object. Other tools' gzip and zlib get restart points,
    which needs the extra `seek`.
    """
    resolver = Resolver(storage_options, filesystem)
    entries, limit = expand(src, resolver), record_limit(max_record_size)
    jobs = zip(entries, sidecars_for(entries, index, resolver), strict=True)
    return list(ordered_map(lambda job: _build(*job, limit, progress), jobs, scan_threads(entries)))


def import_dali_index(
    src: Target,
    text: Target,
    *,
    index: IndexOption = True,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> ShardInfo:
    """Check a DALI or `tfrecord` text index against every record of the shard `src`, and store it as its index."""
    resolver = Resolver(storage_options, filesystem)
    entries, location = _one_shard(src, resolver), resolver.locate(text)
    claimed = _parse_dali(location)
    (sidecar,) = sidecars_for(entries, index, resolver)

    def compare(offsets: Offsets) -> None:
        actual = np.stack([offsets[:-1], np.diff(offsets)], axis=1)
        shared = min(len(actual), len(claimed))
        if len(wrong := np.flatnonzero((actual[:shared] != claimed[:shared]).any(axis=1))):
            record = int(wrong[0])
            says, has = (" ".join(map(str, rows[record])) for rows in (claimed, actual))
            reason = f"{location.url} gives offset and size {says} where the shard has {has}"
            raise BadIndexError(entries[0].location.url, reason, record, offsets.item(record))
        if len(actual) != len(claimed):
            reason = f"{location.url} lists {len(claimed):,} records, and the shard has {len(actual):,}"
            raise BadIndexError(entries[0].location.url, reason)

    return _build(entries[0], sidecar, record_limit(max_record_size), None, compare)


def export_dali_index(
    src: Target,
    dst: Target,
    *,
    mode: str = "w",
    index: IndexOption = True,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> None:
    """Write the text index that DALI and the `tfrecord` package use. They seek only in plain shards."""
    resolver = Resolver(storage_options, filesystem)
    entries, location = _one_shard(src, resolver), resolver.locate(dst)
    (shard,) = Shards(entries, sidecars_for(entries, index, resolver), record_limit(max_record_size)).all
    if shard.summary.codec:
        raise ValueError(f"{shard.url} is {shard.summary.codec}, and a DALI index can describe only a plain shard")
    if location.same_as(shard.source.location):
        raise ValueError(f"{location.url} cannot be both the shard and its index")
    offsets = shard.load().index.offsets

    def lines() -> Iterator[bytes]:
        for start in range(0, len(offsets) - 1, _LINES_AT_ONCE):
            part = offsets[start : start + _LINES_AT_ONCE + 1]
            yield b"%d %d\n" * (len(part) - 1) % tuple(np.stack([part[:-1], np.diff(part)], axis=1).ravel().tolist())

    location.put(lines(), "absent" if mode == "x" else "anything")


def _build(
    entry: Entry,
    sidecar: Sidecar | None,
    max_record_size: int,
    progress: Progress,
    check: Callable[[Offsets], None] | None = None,
) -> ShardInfo:
    location = entry.location
    if sidecar is None:
        raise ValueError(f"{location.url} has no place for an index: name one with index=")
    source = Shard.open(entry, None, max_record_size).source
    with contextlib.closing(source):
        encoded = index_by_scan(source, max_record_size, progress)
        if check:
            check(Index.decode(encoded).offsets)
        encoded = with_restart_points(source, encoded)
    summary = Summary.decode(encoded, len(encoded))
    if wants_restart_points(summary) and not can_find_restart_points():
        warnings.warn(f"{location.url} will seek slowly: install tfrfs[seek] and index it again", stacklevel=2)
    if location.store.stat(location).version != source.info.version:  # Its new writer made the right index.
        raise source.changed()
    if sidecar.named and sidecar.location.path and (found := sidecar.location.find()) and found.size:
        _refuse_foreign(sidecar.location, sidecar.location.open(found).head)
    sidecar.location.put([encoded])
    return describe(location.url, summary, indexed=True)


def _refuse_foreign(location: Location, head: bytes) -> None:
    """A slip in the argument order must not replace a shard with an index."""
    if not location.name.endswith(".idx") and not head.startswith(b"TFRFSIDX"):
        raise FileExistsError(f"{location.url} exists and is not an index, so it will not be replaced")


def _one_shard(src: Target, resolver: Resolver) -> list[Entry]:
    entries = expand(src, resolver)
    if len(entries) != 1:
        raise ValueError(f"a DALI index describes one shard, and there are {len(entries):,}")
    return entries


def _parse_dali(location: Location) -> Offsets:
    try:
        text = location.get().decode("utf-8-sig")
        rows = np.loadtxt(io.StringIO(text, None), np.int64, ndmin=2) if text.strip() else np.zeros((0, 2), np.int64)
    except ValueError as error:
        raise BadIndexError(location.url, f"is not a DALI index: {error}") from None
    if rows.shape[1] != 2:
        raise BadIndexError(location.url, "is not a DALI index: each line must hold an offset and a size")
    return rows
