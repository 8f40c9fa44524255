"""Rewrite records from anything readable, in one pass: to change the codec, or to leave damage behind."""

import contextlib
from collections import deque
from typing import Any

from tfrfs.errors import CorruptError, NotTFRecordError
from tfrfs.format.chunks import DEFAULT_CHUNK_SIZE, Packing
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE
from tfrfs.index.scan import OnCorrupt, Progress, record_limit
from tfrfs.index.sidecar import IndexOption, sidecars_for
from tfrfs.operations.plan import check_mode
from tfrfs.read.stream import stream_entries
from tfrfs.storage.base import Expect, Traits
from tfrfs.storage.listing import Entry, Sources, expand
from tfrfs.storage.resolve import Resolver, StorageOptions, Target
from tfrfs.write.output import Output
from tfrfs.write.sink import abort_after


def convert(
    src: Sources,
    dst: Target,
    *,
    mode: str = "w",
    compression: str | None = "infer",
    level: int | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    single_member: bool = False,
    index: IndexOption = True,
    on_corrupt: OnCorrupt = None,
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> int:
    """Check every record of `src` and pack it anew into `dst`, an indexed, seekable shard. Return how many there are.

    `dst` may be one of the sources, and sources may be pipes. The options are those of `Writer` and `read`.
    """
    check_mode(mode)
    resolver = Resolver(storage_options, filesystem)
    entries, location = expand(src, resolver), resolver.locate_shard(dst)
    packing = Packing.choose(location.name, compression, level, chunk_size, single_member)
    (sidecar,) = sidecars_for([Entry(location, None)], index, resolver)
    expect: Expect = "anything" if mode == "w" else "absent"
    if any(location.same_as(entry.location) for entry in entries):
        if on_corrupt:
            raise ValueError(f"{location.url}: salvage into a new file, so that the damaged one is kept")
        expect = location.store.stat(location)
    strangers: list[CorruptError] = []

    def note(error: CorruptError) -> None:
        strangers.extend([error] * isinstance(error, NotTFRecordError))
        assert on_corrupt is not None
        on_corrupt(error)

    sidecars = sidecars_for(entries, True, resolver)
    blocks = stream_entries(entries, sidecars, record_limit(max_record_size), on_corrupt and note)
    output = Output(location.store.stage(location, expect, Traits()), packing, sidecar)
    try:
        location.require(expect)
        with contextlib.closing(blocks):
            for block in blocks:
                output.add(block)
                if progress:
                    progress(len(block.data))
        if strangers and not output.records:  # An empty shard would pass for a repaired one.
            raise strangers[0]
        output.finish()
        output.publish()
    except BaseException as error:
        abort_after(error, [output])
        raise
    return output.records


def repair(src: Sources, dst: Target | None = None, **options: Any) -> list[CorruptError]:
    """Roll back any append to `src` that crashed, and copy every sound record to the new file `dst`, if one is given.

    Return an error for each damaged stretch, with what it cost. The options are those of `convert`.
    """
    resolver = Resolver(options.get("storage_options"), options.get("filesystem"))
    entries = expand(src, resolver)
    for entry in entries:
        if (found := entry.location.find()) and found.uncommitted:
            with entry.location.store.lock(entry.location):
                pass
    skipped: list[CorruptError] = []
    if dst is None:
        limit = record_limit(options.get("max_record_size", DEFAULT_MAX_RECORD_SIZE))
        deque(stream_entries(entries, sidecars_for(entries, True, resolver), limit, skipped.append), maxlen=0)
    else:
        convert([entry.location for entry in entries], dst, on_corrupt=skipped.append, **options)
    return skipped
