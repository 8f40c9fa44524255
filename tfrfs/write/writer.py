"""Writing one shard."""

import contextlib
from typing import Any

from tfrfs.errors import BadIndexError, ConflictError, CorruptError, NotTFRecordError
from tfrfs.format.chunks import DEFAULT_CHUNK_SIZE, Packing
from tfrfs.format.frames import DEFAULT_MAX_RECORD_SIZE, Block
from tfrfs.index.scan import record_limit
from tfrfs.index.sidecar import IndexOption, Sidecar, sidecars_for
from tfrfs.read.shard import Shard
from tfrfs.storage.base import Expect, FileInfo, Location, Traits
from tfrfs.storage.listing import Entry
from tfrfs.storage.resolve import Resolver, StorageOptions, Target
from tfrfs.write.copying import copy_records
from tfrfs.write.output import Output
from tfrfs.write.sink import Sink


class Writer(Sink):
    """Write records to `dst`: a URL, a path or a binary file object. They appear only on a clean close.

    `mode` is "w" (replace), "x" (refuse an existing file) or "a" (append, keeping the file's codec). `compression` is
    "infer" (from the name), None, "gzip" or "zlib", and `level` runs from 0 to 9. `chunk_size` is how many uncompressed
    bytes are packed together: a random read inflates up to that many. `single_member` writes gzip as one member, for
    TensorFlow before 2.5. `index` is True (the sidecar), False, a URL or folder, or a file object. `max_record_size`
    bounds the records read from a file that is appended to.
    """

    def __init__(
        self,
        dst: Target,
        mode: str = "w",
        *,
        compression: str | None = "infer",
        level: int | None = None,
        chunk_size: int = DEFAULT_CHUNK_SIZE,
        single_member: bool = False,
        index: IndexOption = True,
        max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> None:
        if mode not in ("w", "x", "a"):
            raise ValueError(f"mode must be 'w', 'x' or 'a', not {mode!r}")
        resolver = Resolver(storage_options, filesystem)
        location = resolver.locate_shard(dst)
        packing = Packing.choose(location.name, compression, level, chunk_size, single_member)
        (sidecar,) = sidecars_for([Entry(location, None)], index, resolver)
        self._appending = mode == "a"
        existing = location.find() if self._appending else None

        super().__init__(location.url)
        with self._aborting():
            if existing is None:
                expect: Expect = "anything" if mode == "w" else "absent"
                self._outputs.append(Output(location.store.stage(location, expect, Traits()), packing, sidecar))
                with contextlib.suppress(PermissionError):  # Fail before the work. Publishing decides in the end.
                    location.require(expect)
                return
            shard = _open_for_append(location, existing, sidecar, record_limit(max_record_size))
            if shard.source.size:
                packing = packing.like(shard.summary.codec, shard.summary.layout, location.url, compression)
            self._take_over(shard, packing, sidecar)

    def _take_over(self, shard: Shard, packing: Packing, sidecar: Sidecar | None) -> None:
        source, seeker = shard.source, shard.load(for_seeking=False)
        store, records = source.location.store, shard.summary.records
        if records and packing.can_copy(seeker.layout) and (stage := store.append(source)):
            self._outputs.append(Output(stage, packing, sidecar))
            self._outputs[0].extend_in_place(seeker)
        else:
            self._outputs.append(
                Output(store.stage(source.location, source.info, Traits(copies=True)), packing, sidecar)
            )
            copy_records(self._outputs[0], seeker, 0, records)

    def _add(self, block: Block) -> None:
        self._outputs[0].add(block)

    def _publish(self) -> None:
        (output,) = self._outputs
        try:
            output.finish()
            output.publish()
        except FileExistsError:
            if self._appending:
                raise ConflictError(self._url, "someone else created the file first; nothing was appended") from None
            raise
        self._outputs.clear()


def _open_for_append(location: Location, info: FileInfo, sidecar: Sidecar | None, max_record_size: int) -> Shard:
    """The shard with a sound index. Without one it is read through, which shows whether its tail is whole."""
    entry = Entry(location, info)
    # A file object that is to take the new index cannot also give the old one.
    readable = Sidecar(sidecar.location) if sidecar and sidecar.location.path else None
    try:
        try:
            shard = Shard.open(entry, readable, max_record_size)
            if shard.found:
                shard.seeker = shard.load(for_seeking=False)  # Shows any damage in the index's body.
        except BadIndexError:
            shard = Shard.open(entry, None, max_record_size)
        if not shard.found:
            shard.scan()
    except NotTFRecordError:
        raise
    except CorruptError as error:
        reason = f"{error.reason}; appending would bury the damage, so run `tfrfs repair` first"
        raise CorruptError(error.url, error.record, error.offset, reason) from None
    return shard
