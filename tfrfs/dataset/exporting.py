"""One version as a plain folder of shards, with no byte read that the store can link or copy."""

import contextlib

from tfrfs.format.chunks import codec_named_by
from tfrfs.format.scan import Progress
from tfrfs.read.dataset_log import Snapshot
from tfrfs.read.listing import Listing
from tfrfs.read.shard import ShardSequence
from tfrfs.read.stored_features import features_at
from tfrfs.storage.base import Traits, after_publishing, cleaning_up
from tfrfs.storage.resolve import Name
from tfrfs.write.commit import Change, Commit
from tfrfs.write.descriptions import Content
from tfrfs.write.options import WriteOptions
from tfrfs.write.pattern import ShardPattern, Succession


def export(snapshot: Snapshot, pattern: Name, options: WriteOptions, progress: Progress) -> list[str]:
    listing, codec = Listing(snapshot, options.resolver), snapshot.header.codec
    shards = ShardSequence(listing).all
    shards = [shard for shard in shards if shard.summary.records] or shards[:1]
    names = ShardPattern(pattern, options, len(shards))
    listing.refuse_losing_partitions(first := names.location(0))
    if codec_named_by(first.name) not in (None, codec):
        raise ValueError(f"{first.url} would be misnamed, as the dataset is {codec or 'plain'}: `tfrfs split` converts")
    features = features_at(snapshot)
    succession, commit, urls = Succession(names, []), Commit(names.root), []
    try:
        for number, shard in enumerate(shards):
            target, before, _, sidecar = succession.target(number)
            target = target.store.link_target(target)
            staged, digest = commit.staging_place(target), shard.summary.fingerprint.encode().hex()
            index = shard.stored.sidecar.location if shard.stored and sidecar else None
            key = shard.stored.summary.key if shard.stored else None
            content = Content(shard.records, shard.summary.fingerprint, codec is None, features)
            commit.changes.append(
                Change(target, before, staged, digest, sidecar, index and [index.get()], key, content)
            )
            with contextlib.closing(shard.source) as source:
                if not staged.store.link(source.location, staged):
                    with staged.staging(traits=Traits(like=source.location, copies=True)) as stage:
                        stage.copy(source, 0, source.size)
            urls.append(target.url)
            if progress:
                progress(shard.summary.raw_size)
        succession.publish(commit)
    except BaseException as error:
        with cleaning_up(error):
            commit.abort()
        raise
    with after_publishing(names.root):  # Renaming a link onto another link of the same file leaves both.
        for change in commit.changes:
            if change.before and change.staged:
                change.staged.store.remove(change.staged)
    return urls
