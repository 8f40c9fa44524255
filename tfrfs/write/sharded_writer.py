"""Writing a run of numbered shards."""

import math
import operator
from collections.abc import Callable
from typing import Any

from tfrfs.features import Features
from tfrfs.features.nesting import as_features
from tfrfs.format.frames import Block, Offsets
from tfrfs.format.key_values import KeyRule
from tfrfs.storage.resolve import Name, Resolver, StorageOptions
from tfrfs.write.commit import Commit
from tfrfs.write.options import WriteOptions
from tfrfs.write.output import Output
from tfrfs.write.pattern import ShardPattern, Succession
from tfrfs.write.sink import Sink


class ShardedWriter(Sink):
    """Write records to shards named by `pattern`, as in "train-{shard:05d}.gz", counted from 0.

    A shard takes up to `max_records` records and `max_bytes` uncompressed bytes, but always at least one record. All
    shards appear on a clean close. Mode "w" then deletes the further shards of an earlier, longer run; mode "x" refuses
    to start if any file fits the pattern. Of two writers that are open on one pattern, the later to close gets
    `ConflictError`. `index` is True, False or a folder. Other options are as for `Writer`.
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
        chunk_size: int | None = None,
        single_member: bool = False,
        index: bool | Name = True,
        key: str | None = None,
        features: Features | None = None,
        storage_options: StorageOptions = None,
        filesystem: Any = None,
    ) -> None:
        resolver, limits = Resolver(storage_options, filesystem), ShardLimits(max_records, max_bytes)
        shards = ShardPattern(
            pattern, WriteOptions(resolver, mode, compression, level, chunk_size, single_member, index, key)
        )
        features = None if features is None else as_features(features)
        self._set = SetWrite(Succession(shards, []), limits, shards.options.key_rule(), features)
        super().__init__(shards.location(0).url, self._set, features)

    @property
    def urls(self) -> list[str]:
        """The shards so far, in order."""
        return list(self._set.urls)


class SetWrite:
    """Numbered shards that are filled one after another, and published by one commit."""

    def __init__(
        self,
        succession: Succession,
        limits: "ShardLimits",
        key: KeyRule | None = None,
        features: Features | None = None,
    ) -> None:
        self._succession, self._limits, self._key, self._features = succession, limits, key, features
        self._commit = Commit(succession.pattern.root)
        self.urls: list[str] = []
        self._start_shard()

    def add(self, block: Block) -> None:
        self._limits.deal(block, lambda: self._output, self._next_shard)

    def publish(self) -> None:
        self._commit.close(self._output)
        self._succession.publish(self._commit)

    def abort(self) -> None:
        self._commit.abort()

    def _next_shard(self) -> None:
        self._commit.close(self._output)
        self._start_shard()

    def _start_shard(self) -> None:
        target = self._succession.target(len(self.urls))
        self._output = self._commit.open(*target)
        self._output.index_keys(self._key)
        self._output.features = self._features
        self.urls.append(target[0].url)


class ShardLimits:
    """The most records, and uncompressed bytes, that a shard may hold."""

    def __init__(self, max_records: int | None, max_bytes: int | None) -> None:
        for name, limit in (("max_records", max_records), ("max_bytes", max_bytes)):
            if limit is not None and not limit >= 1:
                raise ValueError(f"{name} must be at least 1, not {limit!r}")
        self._records = operator.index(max_records) if max_records else math.inf
        self._bytes = int(min(max_bytes or math.inf, 1 << 62))

    def deal(self, block: Block, output: Callable[[], Output], end_shard: Callable[[], None]) -> None:
        """Add a block to the open shard's `output`, and to further ones as each fills."""
        while len(block):
            if fitting := self.fitting(block.offsets, (shard := output()).records, shard.raw_size):
                shard.add(block.cut(0, fitting))
                block = block.cut(fitting, len(block))
            else:
                end_shard()

    def fitting(self, offsets: Offsets, records: int, size: int) -> int:
        """How many of the frames at `offsets` fit a shard that has this many records and bytes already."""
        by_size = int(offsets.searchsorted(offsets[0] + self._bytes - size, "right")) - 1
        return int(max(0 if records else 1, min(by_size, self._records - records)))
