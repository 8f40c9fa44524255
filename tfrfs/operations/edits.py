"""Join, cut up and remove records, copying stored bytes wherever they can stay as they are."""

from typing import Any

from tfrfs.format.scan import Progress
from tfrfs.index.sidecar import IndexOption
from tfrfs.operations.editor import Editor, Selection
from tfrfs.read.listing import Sources
from tfrfs.storage.resolve import Name, Resolver, StorageOptions, Target
from tfrfs.write.options import WriteOptions


def concat(
    srcs: Sources,
    dst: Target,
    *,
    mode: str = "w",
    compression: str | None = "infer",
    level: int | None = None,
    chunk_size: int | None = None,
    single_member: bool = False,
    index: IndexOption = True,
    max_record_size: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> int:
    """Write the records of `srcs`, in order, to `dst`, which may be one of them. Return how many there are.

    `mode` is "w" or "x", and the other options are as for `Writer`. `progress` is called with counts of uncompressed
    bytes done.
    """
    resolver = Resolver(storage_options, filesystem)
    options = WriteOptions(resolver, mode, compression, level, chunk_size, single_member, index)
    return sum(Editor(srcs, options, max_record_size, progress).concat(dst).written.values())


def split(
    src: Sources,
    pattern: Name,
    *,
    shards: int | None = None,
    max_records: int | None = None,
    max_bytes: int | None = None,
    mode: str = "w",
    compression: str | None = "infer",
    level: int | None = None,
    chunk_size: int | None = None,
    single_member: bool = False,
    index: IndexOption = True,
    max_record_size: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> list[str]:
    """Cut `src`, in order, into `shards` even parts, or into parts within `max_records` and `max_bytes`.

    `pattern` holds `{shard}` and may hold `{shards}`, as in "train-{shard:05d}-of-{shards:05d}.gz". An earlier run's
    further shards are deleted, as by `ShardedWriter`. Return the URLs written. The options are as for `concat`.
    """
    resolver = Resolver(storage_options, filesystem)
    options = WriteOptions(resolver, mode, compression, level, chunk_size, single_member, index)
    return list(Editor(src, options, max_record_size, progress).split(pattern, shards, max_records, max_bytes).written)


def remove(
    src: Sources,
    indices: Selection,
    *,
    dst: Target | None = None,
    mode: str = "w",
    compression: str | None = "infer",
    level: int | None = None,
    chunk_size: int | None = None,
    single_member: bool = False,
    index: IndexOption = True,
    max_record_size: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    filesystem: Any = None,
) -> int:
    """Remove the records at these positions of the whole dataset, or those that fit an SQL condition or a function.

    Only the shards affected are rewritten, each in its own codec. With `dst`, the source stays and the result goes to
    one file, to a folder (one that exists, or a name that ends in "/"), or to a `{shard}` pattern. Return how many
    records were removed. The options are as for `concat`.
    """
    resolver = Resolver(storage_options, filesystem)
    options = WriteOptions(resolver, mode, compression, level, chunk_size, single_member, index)
    editor = Editor(src, options, max_record_size, progress, in_place=dst is None)
    doomed = editor.select(indices)
    editor.remove(doomed, dst)
    return len(doomed)
