"""Replacing one shard and its index, in an order in which no crash pairs a shard with another's index."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

from tfrfs.errors import ConflictError
from tfrfs.format.chunks import Packing
from tfrfs.format.frames import Block, Buffer
from tfrfs.format.key_values import KeyRule
from tfrfs.index.keys import with_sealed_keys
from tfrfs.index.sidecar import Sidecar, index_beside
from tfrfs.storage.base import Expect, FileInfo, Location, Stage, Traits, after_publishing
from tfrfs.write.catalogs import update_catalogs
from tfrfs.write.descriptions import Content, put_features
from tfrfs.write.output import output_to

_INDEX_TRIES = 6


class ShardWrite:
    """One shard by itself: readers see the old file until `publish`, and the new one afterwards."""

    def __init__(
        self, stage: Stage, packing: Packing, sidecar: Sidecar | None, key: KeyRule | None = None, erases: bool = True
    ) -> None:
        """Unless it `erases`, all records of the old file are kept."""
        self.output, self._sidecar, self._erases = output_to(stage, packing), sidecar, erases
        self.output.index_keys(key if sidecar else None)

    def add(self, block: Block) -> None:
        self.output.add(block)

    def publish(self) -> None:
        stage = self.output.stage

        def publish() -> Hashable:
            stage.publish()
            return stage.version

        self.output.finish()
        index = self.output.encode_index() if self._sidecar else None
        if self.output.features is not None:
            require_early(stage.location, stage.expect)
            put_features(stage.location, Content.of(self.output))
        if publish_shard(stage.location, stage.expect, publish, self._sidecar, index) and self._erases:
            update_catalogs([], erased=[stage.location])

    def abort(self) -> None:
        self.output.abort()


def publish_shard(
    shard: Location,
    expect: Expect,
    publish: Callable[[], Hashable],
    sidecar: Sidecar | None,
    index: Sequence[Buffer] | None,
) -> bool:
    """Drop the old index, call `publish`, which gives the shard's new version if it has one, and put the new index.

    Return whether there was an old index.
    """
    with shard.store.lock(shard):
        # Found before the check, so that a concurrent writer who passes it first keeps its own index.
        outdated = _companions(shard, expect, sidecar)
        require_early(shard, expect)
        for location, info in outdated:
            with contextlib.suppress(PermissionError) if info is None else contextlib.nullcontext():
                location.store.remove(location, None if expect == "anything" else info)
        version = publish()
        if sidecar and index and (version or not shard.store.is_remote):
            with after_publishing(shard, "but not its index, which `tfrfs index` can make"):
                put_index(sidecar, index, version)
    return any(info for _, info in outdated)


def put_index(sidecar: Sidecar, index: Sequence[Buffer], version: Hashable) -> None:
    """Where there are no locks, an index is replaced only if it was seen while the shard was still at `version`."""
    shard, location = sidecar.shard, sidecar.location
    index = index if sidecar.is_default else with_sealed_keys(index, version)
    traits = Traits(like=shard if shard.path else None, label=sidecar.label(version))
    expect: Expect = "absent" if shard.store.is_remote and location.path else "anything"
    for _ in range(_INDEX_TRIES):
        try:
            return location.put(index, expect, traits)
        except (FileExistsError, ConflictError):
            expect = sidecar._replace(named=False).find() or "anything"
        except OSError as error:
            if expect == "anything" or isinstance(error, ConnectionError):
                raise
            expect = "anything"  # Some S3 servers refuse every condition.
        with contextlib.suppress(PermissionError):
            if shard.store.stat(shard).version != version:
                break
    return None


def require_early(location: Location, expect: Expect) -> None:
    """Fail before the work, if the credentials allow a stat. Publishing decides in the end."""
    with contextlib.suppress(PermissionError):
        # A stream is written to whatever it holds.
        if expect != "absent" or (location.path and (found := location.find()) and found.size is not None):
            location.require(expect)


def _companions(shard: Location, expect: Expect, sidecar: Sidecar | None) -> list[tuple[Location, FileInfo | None]]:
    """The files that describe the old content, and would be wrong about the new. None if one may be there unseen."""
    places: list[Location] = []
    if shard.store.has_sidecar(shard):
        places += {index_beside(file) for file in {shard, shard.store.link_target(shard)}}
        if not shard.store.is_remote or isinstance(expect, FileInfo):
            places.append(shard.beside(f".{shard.name}.crc"))
    if sidecar and sidecar.location.path and sidecar.location not in places:
        sidecar.refuse_other_content()
        places.append(sidecar.location)
    found: list[tuple[Location, FileInfo | None]] = []
    for place in places:
        try:
            if (info := place.find()) and info.size is not None:
                found.append((place, info))
        except PermissionError:
            found += [(place, None)] * (expect == "anything")
    return found
