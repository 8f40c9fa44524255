"""Planning a read: which files there are, and how they are cut and grouped into one split for each task."""

import contextlib
import itertools
import math
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeAlias

from tfrfs.errors import BadIndexError, ConflictError, NotTFRecordError
from tfrfs.format.frames import Block
from tfrfs.format.index import Layout, Summary
from tfrfs.index.scan import record_limit
from tfrfs.index.sidecar import sidecars_for
from tfrfs.parallel import ordered_map
from tfrfs.read.shard import Shard, Shards
from tfrfs.read.stream import stream_entries
from tfrfs.spark.commit import MARK_PREFIX
from tfrfs.spark.options import Options
from tfrfs.spark.partitioning import Values, values_in
from tfrfs.spark.session import Session
from tfrfs.storage.base import Location
from tfrfs.storage.listing import Entry, expand
from tfrfs.storage.resolve import Resolver

_FILE_COST = 1 << 20  # Opening a file takes about as long as reading this much. No split is smaller.
_SLACK = 0.1  # A split may be this much over its share, rather than leave a sliver for one more task.
_ALTERNATIVES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Piece(NamedTuple):
    """A file, or `records` of one as its index (`summary`) counts them. `values` come from its folders."""

    location: Location
    size: int
    values: Values
    records: range | None = None
    summary: Summary | None = None


Split: TypeAlias = list[Piece]


def list_files(options: Options, session: Session) -> list[Piece]:
    """Every file to read, whole. All have the same folder keys."""
    paths = [options.path, *options.paths] if options.path else options.paths
    entries = [entry for path in paths for entry in _expand(path, options, session)]
    base = session.locate(options.base_path, options.storage_options) if options.base_path else None

    def describe(entry: Entry) -> Piece:
        location, name = entry.location, entry.name or ""
        if location.name.startswith(MARK_PREFIX):
            raise NotTFRecordError(location.url, 0, 0, "it marks a write that is still committing, or died doing so")
        if base:
            if not location.path.startswith(base.path.rstrip("/") + "/"):
                raise ValueError(f"option basePath: {location.url} is not below {base.url}")
            name = location.path[len(base.path) :]
        return Piece(location, (entry.info or location.store.stat(location)).size or 0, values_in(name))

    files = list(ordered_map(describe, entries, _threads(entry.location for entry in entries)))
    deepest = max(files, key=lambda file: len(file.values))
    for file in files:
        # The empty part of a job with no rows lies outside any key=value folder.
        if file.values.keys() != deepest.values.keys() and not _is_empty(file):
            raise ValueError(
                f"{file.location.url} has the folder keys {list(file.values)}, but {deepest.location.url} has "
                f"{list(deepest.values)}: load them separately"
            )
    return [file for file in files if file.values.keys() == deepest.values.keys()]


def plan_splits(files: list[Piece], parallelism: int, largest: int) -> list[Split]:
    """Splits of about equal stored size, in the order of the records: `parallelism` of them if the data allows."""
    total = sum(file.size + _FILE_COST for file in files)
    share = min(largest, max(_FILE_COST, total // max(1, parallelism)))
    cut = ordered_map(lambda file: _cut(file, share), files, _threads(file.location for file in files))
    splits: list[Split] = []
    room = 0.0
    for piece in itertools.chain.from_iterable(cut):
        if piece.size + _FILE_COST > room:
            splits.append([])
            room = share * (1 + _SLACK)
        splits[-1].append(piece)
        room -= piece.size + _FILE_COST
    return splits


def runs_of(split: Split, max_record_size: int) -> Iterator[tuple[Piece, Generator[Block, None, None]]]:
    """The split's records, in runs that share their folder values, each with its first piece."""
    limit = record_limit(max_record_size)
    for _, group in itertools.groupby(split, lambda piece: (piece.values, piece.records and id(piece))):
        pieces = list(group)
        entries = [Entry(piece.location, None) for piece in pieces]
        sidecars = sidecars_for(entries, True, Resolver())
        if pieces[0].records is None:
            blocks = stream_entries(entries, sidecars, limit)
        else:
            blocks = _stream_range(pieces[0], Shards(entries, sidecars, limit))
        with contextlib.closing(blocks):
            yield pieces[0], blocks


def _stream_range(piece: Piece, shards: Shards) -> Generator[Block, None, None]:
    assert piece.records is not None and piece.summary is not None
    with contextlib.closing(shards):
        found = shards.all[0].summary
        # Tasks that read ranges of different versions would lose and repeat records.
        if (found.fingerprint, found.records) != (piece.summary.fingerprint, piece.summary.records):
            raise ConflictError(piece.location.url, "the file changed after Spark planned to read it: load it again")
        yield from shards.blocks(piece.records.start, piece.records.stop)


def _expand(path: str, options: Options, session: Session) -> list[Entry]:
    """As `tfrfs.read` would, but with Hadoop's {a,b} too."""
    try:
        return expand(session.locate(path, options.storage_options), Resolver())
    except FileNotFoundError:
        if not (match := _ALTERNATIVES.search(path)):
            raise
    choices = (path[: match.start()] + choice + path[match.end() :] for choice in match[1].split(","))
    found = {entry.location.path: entry for choice in choices for entry in _expand(choice, options, session)}
    return list(found.values())


def _cut(file: Piece, share: int) -> list[Piece]:
    count = math.ceil(file.size / share - _SLACK)
    summary = _summary(file) if count > 1 else None
    if summary is None or summary.layout is Layout.SEQUENTIAL or summary.records < 2:
        return [file]
    count = min(count, summary.records)
    bounds = [summary.records * number // count for number in range(count + 1)]
    return [
        file._replace(size=file.size // count, records=range(*run), summary=summary)
        for run in itertools.pairwise(bounds)
    ]


def _summary(file: Piece) -> Summary | None:
    """What the file's index says, if it has one that fits. Streaming needs none."""
    entry = Entry(file.location, None)
    (sidecar,) = sidecars_for([entry], True, Resolver())
    try:
        shard = Shard.open(entry, sidecar, 0)
    except BadIndexError:
        return None
    shard.source.close()
    return shard.found


def _is_empty(file: Piece) -> bool:
    summary = _summary(file)
    return not file.size or (summary is not None and not summary.records)


def _threads(locations: Iterator[Location]) -> int:
    return max(location.store.concurrency for location in locations)
