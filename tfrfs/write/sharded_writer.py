"""Writing a run of numbered shards."""

import math
import operator
from typing import Any

from tfrfs.format.chunks import DEFAULT_CHUNK_SIZE, Packing
from tfrfs.format.frames import Block, Offsets
from tfrfs.storage.base import Traits
from tfrfs.storage.resolve import Name, Resolver, StorageOptions
from tfrfs.write.output import Output
from tfrfs.write.shard_set import ShardSet
from tfrfs.write.sink import Sink


class ShardedWriter(Sink):
    """Write records to shards named by `pattern`, as in "train-{shard:05d}.gz", counted from 0.

    A shard takes up to `max_records` records and `max_bytes` uncompressed bytes, but always at least one record. All
    shards appear on a clean close. Mode "w" then removes the further shards of an earlier, longer run; mode "x" refuses
    to start if any file fits the pattern. `index` is True, False or a folder. Other options are as for `Writer`.
    """

    def __init__(
        self,
        pattern: Name,
        mode: str = "w",
        *,
        max_records: int | None = None,
        max_bytes: int | None = None,
        compression: str | None = "infer",
        level: int | None = None,
        chunk_size: int = DEFAULT_CHUNK_SIZE,
        single_member: bool = False,
        index: bool | Name = True,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> None:
        if mode not in ("w", "x"):
            raise ValueError(f"mode must be 'w' or 'x', not {mode!r}")
        self._limits = ShardLimits(max_records, max_bytes)
        self._set = ShardSet(pattern, Resolver(storage_options, filesystem), index)
        self._packing = Packing.choose(self._set.location(0).name, compression, level, chunk_size, single_member)
        self._exclusive = mode == "x"
        if self._exclusive:
            self._set.refuse_existing()
        self._set.refuse_strays()
        super().__init__(self._set.location(0).url)
        with self._aborting():
            self._start_shard()

    @property
    def urls(self) -> list[str]:
        """The shards so far, in order."""
        return [output.location.url for output in self._outputs]

    def _start_shard(self) -> None:
        location = self._set.location(len(self._outputs))
        sidecar = self._set.sidecar(location)
        stage = location.store.stage(location, "absent" if self._exclusive else "anything", Traits(copies=True))
        self._outputs.append(Output(stage, self._packing, sidecar))

    def _add(self, block: Block) -> None:
        while len(block):
            output = self._outputs[-1]
            if fitting := self._limits.fitting(block.offsets, output.records, output.raw_size):
                output.add(block.cut(0, fitting))
                block = block.cut(fitting, len(block))
            else:
                output.finish()
                self._start_shard()

    def _publish(self) -> None:
        self._outputs[-1].finish()
        if self._exclusive:
            self._set.refuse_existing()
        self._set.publish(self._outputs)


class ShardLimits:
    """The most records, and uncompressed bytes, that a shard may hold."""

    def __init__(self, max_records: int | None, max_bytes: int | None) -> None:
        for name, limit in (("max_records", max_records), ("max_bytes", max_bytes)):
            if limit is not None and not limit >= 1:
                raise ValueError(f"{name} must be at least 1, not {limit!r}")
        self._records = operator.index(max_records) if max_records else math.inf
        self._bytes = int(min(max_bytes or math.inf, 1 << 62))

    def fitting(self, offsets: Offsets, records: int, size: int) -> int:
        """How many of the frames at `offsets` fit a shard that has this many records and bytes already."""
        by_size = int(offsets.searchsorted(offsets[0] + self._bytes - size, "right")) - 1
        return int(max(0 if records else 1, min(by_size, self._records - records)))
