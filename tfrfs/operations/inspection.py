"""What a shard is, and how best to read it."""

import contextlib
from typing import Any, NamedTuple

from tfrfs.format.codecs import Anatomy
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE
from tfrfs.format.index import Layout, Summary
from tfrfs.index.building import wants_restart_points
from tfrfs.index.scan import Progress, record_limit, scan
from tfrfs.index.sidecar import IndexOption, sidecars_for
from tfrfs.read.shard import Shards
from tfrfs.storage.fileobject import open_for_one_pass
from tfrfs.storage.listing import Entry, Sources, expand
from tfrfs.storage.resolve import Resolver, StorageOptions

_COMPRESSION_TYPES = {None: "", "gzip": "GZIP", "zlib": "ZLIB"}


class ShardInfo(NamedTuple):
    """`compression_type` is what TensorFlow must be given, and None if it cannot read the codec.

    `size` is None for a pipe. `seekable` says that a random read inflates only a small part of the file.
    """

    url: str
    records: int
    size: int | None
    uncompressed_size: int
    compression: str | None
    compression_type: str | None
    indexed: bool
    seekable: bool
    advice: str | None


def info(
    src: Sources,
    *,
    index: IndexOption = True,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> list[ShardInfo]:
    """Describe each shard of `src`: from its index where it has one, and otherwise by reading it through."""
    resolver, limit = Resolver(storage_options, filesystem), record_limit(max_record_size)
    entries = expand(src, resolver)
    sidecars = sidecars_for(entries, index, resolver)
    files = [place for place, entry in enumerate(entries) if not entry.is_stream()]
    opened = Shards([entries[place] for place in files], [sidecars[place] for place in files], limit, progress)
    known = {
        place: describe(shard.url, shard.summary, indexed=not shard.scanned)
        for place, shard in zip(files, opened.all, strict=True)
    }
    return [known.get(place) or _describe_stream(entry, limit, progress) for place, entry in enumerate(entries)]


def describe(url: str, summary: Summary, indexed: bool) -> ShardInfo:
    compression_type = _COMPRESSION_TYPES.get(summary.codec)
    seekable = summary.layout is not Layout.SEQUENTIAL or not summary.records
    advice = None
    if compression_type is None:
        advice = f"{summary.codec} cannot seek, and TensorFlow cannot read it: run `tfrfs convert`"
    elif wants_restart_points(summary):
        advice = "for fast random reads, run `tfrfs index` with the extra `seek` installed, or `tfrfs convert`"
    elif not indexed:
        advice = "run `tfrfs index`, so that opening it needs no scan"
    sizes = summary.records, summary.fingerprint.size, summary.raw_size
    return ShardInfo(url, *sizes, summary.codec, compression_type, indexed, seekable, advice)


def _describe_stream(entry: Entry, max_record_size: int, progress: Progress) -> ShardInfo:
    anatomy, records, raw_size = Anatomy(), 0, 0
    source = open_for_one_pass(entry.location, entry.info)
    with contextlib.closing(source):
        for block in scan(source, max_record_size, anatomy=anatomy):
            records, raw_size = records + len(block), raw_size + len(block.data)
            if progress:
                progress(len(block.data))
    compression_type = _COMPRESSION_TYPES.get(anatomy.codec)
    return ShardInfo(entry.location.url, records, None, raw_size, anatomy.codec, compression_type, False, False, None)
