"""A dataset's key: its metadata names the feature, so that every later commit indexes it."""

from tfrfs.index.keys import UNCATALOGUED
from tfrfs.read.dataset_log import Log, Snapshot
from tfrfs.read.log_entries import Header
from tfrfs.storage.base import after_publishing
from tfrfs.write.catalogs import MANY_KEYS, update_catalogs

KEY = "tfrfs.key"

_CATALOG_EVERY = 8


def key_at(log: Log, header: Header) -> str | None:
    name = Snapshot(log, header).metadata.get(KEY) if header.described else None
    return name if isinstance(name, str) else None


def is_catalog_due(header: Header, shards: int) -> bool:
    """A catalog needs the list of all shards, which most small appends are spared."""
    return shards > UNCATALOGUED or header.added >= MANY_KEYS or not header.version % _CATALOG_EVERY


def catalog_version(log: Log, version: int) -> None:
    """Have a catalog cover the shards of this version that none does."""
    with after_publishing(log.root, "but its key catalog was not updated, so look-ups by key take more requests"):
        shards = {log.root.below(shard.path): shard.summary.key for shard in log.shards(version)}
        update_catalogs(filter(shards.get, shards), live=shards.keys())
