"""Mend what writers that died have left, and salvage the records of damaged shards."""

import contextlib
import glob
import posixpath
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfrfs.errors import CorruptError, LeftoverError, MissingShardError, TFRecordError
from tfrfs.format.frames import LARGEST_RECORD
from tfrfs.format.scan import Progress
from tfrfs.index.sidecar import IndexOption, Sidecar
from tfrfs.operations.convert import rewrite, salvaged
from tfrfs.read.commit_records import CommitRecords, encode_manifest
from tfrfs.read.listing import Listing, Sources
from tfrfs.read.shard_names import JoinedSplitsError
from tfrfs.read.stream import stream
from tfrfs.storage.base import SIDE_FOLDER, Location
from tfrfs.storage.resolve import Resolver, StorageOptions, Target
from tfrfs.write.catalogs import outdated_members, update_catalogs
from tfrfs.write.options import WriteOptions
from tfrfs.write.recovery import SideFolder, recover


class Scope(NamedTuple):
    """A folder to look after, and the files in it that were named outright. With None, all of it is meant."""

    folder: Location
    names: list[str] | None


def repair(
    src: Sources,
    dst: Target | None = None,
    *,
    reframe: bool = False,
    forget_missing: bool = False,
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
) -> list[CorruptError]:
    """Finish or undo what crashed writers began in `src`, and copy every valid record to the new file `dst`, if given.

    Return an error for each damaged stretch, with what it cost, and for missing shards. `forget_missing` accepts their
    loss, so that the rest of the set reads again. `reframe` accepts records whose writer left zeros in place of their
    checksums. The other options are those of `convert`.
    """
    resolver = Resolver(storage_options, filesystem)
    options = WriteOptions(resolver, mode, compression, level, chunk_size, single_member, index)
    limit = LARGEST_RECORD if max_record_size is None else max_record_size
    listing = Listing(src, options.resolver, True, limit, to_change=True, lenient=True)
    return salvage(listing, dst, options, progress, reframe, was_tidied=bool(tidy(listing, forget_missing)))


def tidy(listing: Listing, forget_missing: bool) -> list[tuple[str, str]]:
    """Mend a lenient listing's folders, and list them again. Return each URL that was mended, and how."""
    done = []
    for folder, names in scopes_of(listing):
        for intent in CommitRecords(folder).intents(names):
            outcome = "finished" if recover(intent, listing.resolver) else "undid"
            done.append((folder.url, f"{outcome} an unfinished change of several shards"))
    if done:
        listing.refresh()
    for entry in listing.entries:
        if entry.info and entry.info.uncommitted:
            with entry.location.store.lock(entry.location):
                done.append((entry.location.url, "rolled back an unfinished append"))
    for root, pattern, _ in listing.searches:
        done += [(url, "aborted its unfinished upload") for url in ([] if pattern else root.store.abort_uploads(root))]
    for side, _, abandoned, orphans in _leftovers(listing):
        with contextlib.suppress(PermissionError):  # Salvage from a read-only folder goes on.
            done += [
                (side.staged[each][0].url, _staged(side, each, "cleared")) for each in abandoned if side.clear(each)
            ]
        for shard in orphans if forget_missing else ():
            shard.store.remove(Sidecar.default(shard).location)
            done.append((shard.url, "forgot the index of this missing shard"))
    for folder, _ in scopes_of(listing):
        if outdated := outdated_members(folder):
            update_catalogs([], erased=outdated)
            done.append((folder.url, "renewed its key catalog"))
    for manifest, lost, shards in list(listing.lost_shards()) if forget_missing else ():
        manifest.put([encode_manifest("", (name for name in shards if name not in lost))])
        done.append((manifest.url, f"forgot {len(lost):,} missing shards"))
    if done:
        listing.refresh()
    if forget_missing:  # Names such as -of-N still show the loss, and such a set is read through a glob.
        listing.problems = [problem for problem in listing.problems if not isinstance(problem, MissingShardError)]
    return done


def salvage(
    listing: Listing, dst: Target | None, options: WriteOptions, progress: Progress, reframe: bool, was_tidied: bool
) -> list[CorruptError]:
    skipped: list[CorruptError] = []
    for problem in listing.problems:
        if isinstance(problem, MissingShardError):
            skipped.append(CorruptError(problem.url, 0, 0, problem.reason))
        elif dst is None and isinstance(problem, JoinedSplitsError):  # Nothing is copied, so nothing is joined.
            continue
        elif dst is not None or not (
            was_tidied and isinstance(problem, FileNotFoundError)
        ):  # A first write was undone.
            raise problem

    def note(error: CorruptError) -> None:
        limit = listing.entries[0].max_record_size or 0
        if "max_record_size" in error.reason and (error.skipped is None or error.skipped > limit):
            raise error  # The file really holds that much, so it is no damage.
        skipped.append(error)

    if dst is None:
        deque(stream(listing, note, progress, reframe), maxlen=0)
    else:
        rewrite(listing, dst, options, salvaged(listing, note, progress, reframe), in_place=False)
    return skipped


def leftovers(listing: Listing) -> Iterator[TFRecordError]:
    """What `tidy` would mend, beyond the listing's own problems."""
    named = " ".join(map(str, listing.problems))
    for side, names, abandoned, orphans in _leftovers(listing):
        intents = CommitRecords(side.folder).intents(names) if side.has_intents else []
        yield from (intent.error() for intent in intents)
        for write_id in set(abandoned) - {intent.id for intent in intents}:
            reason = f"{_staged(side, write_id, 'left')}: if its writer has died, run `tfrfs repair`"
            yield LeftoverError(side.staged[write_id][0].url, reason)
        for file in side.set_aside:
            if names is None or file.name.rsplit(".", 2)[0] in names:
                yield LeftoverError(file.url, "a write set these old bytes aside: take what you need, and delete it")
        for shard in orphans:
            if shard.name not in named:
                advice = "put it back, or accept its loss with `tfrfs repair --forget-missing`"
                yield MissingShardError(shard.url, f"the shard is missing, and its index is still there: {advice}")


def scopes_of(listing: Listing) -> list[Scope]:
    scopes: dict[Location, list[str] | None] = dict(listing.folders(with_link_targets=True))
    for root, pattern, files in listing.searches:
        scopes |= {folder: None for folder in scopes if f"{folder.path}/".startswith(f"{root.path.rstrip('/')}/")}
        if not pattern:  # A writer that died may have left a folder with no shard, or no file of this name.
            with contextlib.suppress(PermissionError):
                side_files = root.store.glob(f"{glob.escape(root.path)}/**/{SIDE_FOLDER}/*")
                scopes |= {root.at(posixpath.dirname(posixpath.dirname(path.rstrip("/")))): None for path in side_files}
            if not files and posixpath.dirname(root.path):
                scopes.setdefault(root.beside(), [root.name])
    return [Scope(*scope) for scope in scopes.items()]


def _leftovers(listing: Listing) -> Iterator[tuple[SideFolder, list[str] | None, list[str], list[Location]]]:
    """For each side folder, its scope, the abandoned writes, and the shards that are gone but have indexes."""
    listed = {posixpath.split(entry.location.path) for entry in listing.entries}
    for folder, names in scopes_of(listing):
        side = SideFolder(folder)
        abandoned = [each for each in side.abandoned() if names is None or side.stages_any(each, names)]
        unlisted = (
            shard
            for shard in map(folder.below, side.indexed)
            if names is None and posixpath.split(shard.path) not in listed
        )
        sought = (shard for shard in unlisted if any(search.covers(shard) for search in listing.searches))
        yield side, names, abandoned, [shard for shard in sought if not shard.find()]


def _staged(side: SideFolder, write_id: str, verb: str) -> str:
    count = len(side.staged[write_id])
    return f"{verb} {'this staged file' if count == 1 else f'this and {count - 1:,} more staged files'}"
