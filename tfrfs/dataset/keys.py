"""A dataset's key: its metadata names the feature, so that every later commit indexes it."""

from tfrfs.index.keys import UNCATALOGUED
from tfrfs.read.dataset_log import Log, Snapshot
from tfrfs.read.log_entries import Header
from tfrfs.storage.base import after_publishing
from tfrfs.write.catalogs import MANY_KEYS, update_catalogs

KEY = "tfrfs.key"

_CATALOG_EVERY = 8
_BEHIND = "but its key catalog was not updated, so look-ups by key take more requests"


def key_at(log: Log, header: Header) -> str | None:
    name = Snapshot(log, header).metadata.get(KEY) if header.described else None
    return name if isinstance(name, str) else None


def catalog_additions(log: Log, header: Header, shards: int) -> None:
    """After a commit that added this many shards. Small ones take turns, and none reads the list of all shards."""
    if shards > UNCATALOGUED or header.added >= MANY_KEYS or not header.version % _CATALOG_EVERY:
        with after_publishing(log.root, _BEHIND):
            recent = range(max(1, header.rewritten, header.version - 2 * _CATALOG_EVERY), header.version + 1)
            added = (shard for _, body in log.entries(recent) for shard in body.added)
            update_catalogs(log.root.below(shard.path) for shard in added if shard.summary.key)


def catalog_version(log: Log, version: int) -> None:
    """After a rewrite: cover all shards of this version, and leave out those that it has retired."""
    with after_publishing(log.root, _BEHIND):
        shards = {log.root.below(shard.path): shard.summary.key for shard in log.shards(version)}
        update_catalogs(filter(shards.get, shards), live=shards.keys())
