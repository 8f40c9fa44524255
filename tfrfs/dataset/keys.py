"""A dataset's key: its metadata names the feature, so that every later commit indexes it."""

from tfrfs.read.dataset_log import Log, Snapshot
from tfrfs.read.log_entries import Header
from tfrfs.storage.base import after_publishing
from tfrfs.write.catalogs import update_catalogs

KEY = "tfrfs.key"


def key_at(log: Log, header: Header) -> str | None:
    name = Snapshot(log, header).metadata.get(KEY) if header.described else None
    return name if isinstance(name, str) else None


def catalog_version(log: Log, version: int) -> None:
    """Have a catalog cover the shards that this version's commit added."""
    with after_publishing(log.root, "but its key catalog was not updated, so look-ups by key take more requests"):
        shards = {log.root.below(shard.path): shard.summary.key for shard in log.shards(version)}
        update_catalogs(filter(shards.get, shards), live=shards.keys())
