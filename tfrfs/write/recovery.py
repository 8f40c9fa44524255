"""Clearing up after other writers: their unfinished commits, and the files that they staged."""

import contextlib
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from tfrfs.errors import ConflictError, UnfinishedError
from tfrfs.format.frames import LARGEST_RECORD
from tfrfs.format.key_table import KeyTableBuilder
from tfrfs.format.key_values import KeyRule
from tfrfs.index.building import index_by_scan
from tfrfs.index.keys import with_keys
from tfrfs.index.sidecar import Sidecar
from tfrfs.read.commit_records import CommitRecords, Intent, State, Step, folder_of
from tfrfs.storage import retry, write_ids
from tfrfs.storage.base import SIDE_FOLDER, FileInfo, Location
from tfrfs.storage.resolve import Resolver
from tfrfs.write.commit import Change, Commit
from tfrfs.write.publishing import put_index

_GRACE = 60  # Seconds.
# The last two forms are those of 0.1.0.
_STAGED = re.compile(rf"(?:.*[-./])?({write_ids.PATTERN})\.tmp|job-({write_ids.PATTERN})/.*", re.DOTALL)


def recover(intent: Intent, resolver: Resolver) -> bool:
    """Finish a commit if it was decided, and otherwise undo it. Return whether it was finished.

    One whose writer is known to run is not undone. A writer that runs elsewhere fails with `ConflictError`.
    """
    first = Intent.read(_follow(intent.folder, intent.folders[0], resolver), intent.id)
    if first and first.state != State.COMMITTED and write_ids.is_running(intent.owner):
        raise UnfinishedError(intent.folder.url, "another writer is changing these shards right now", intent.owner)
    if not (first := first and first.settle()):  # It has just ended, or was undone before this intent was put.
        first = Intent(intent.folder, intent.id, ["."], intent.steps, aborted=True)
    others = (Intent.read(_follow(first.folder, way, resolver), intent.id) for way in first.folders[1:])
    commit = Commit(first.folder, intent.id)
    commit.intents = [first, *filter(None, others)]
    commit.marks = [each.folder.below(each.mark) for each in commit.intents if each.mark]
    commit.success = first.folder.below(first.success) if first.success else None
    steps = [(each.folder, step) for each in commit.intents for step in each.steps]
    commit.changes = [
        _change(folder, step, resolver)._replace(key=step.indexed if isinstance(step.indexed, str) else None)
        for folder, step in steps
    ]
    if first.state != State.COMMITTED:
        commit.undo(added=first.state == State.CHECKED)
        return False

    # If the user has deleted a new shard, nothing can be done for it, and its manifest reports the loss.
    commit.changes = [each for each in commit.changes if not each.staged or each.target.find() or each.staged.find()]

    def index_anew() -> None:
        """The writer had the new indexes in its memory."""
        for folder, step in steps:
            sidecar = Sidecar.default(folder.below(step.name))
            if step.indexed and not sidecar.find() and sidecar.shard.find():
                keys = KeyTableBuilder(KeyRule(step.indexed, "all")) if isinstance(step.indexed, str) else None
                with contextlib.closing(sidecar.shard.open()) as source:
                    index = index_by_scan(source, LARGEST_RECORD, keys=keys)
                put_index(sidecar, with_keys([index], keys), source.info.version)

    try:
        commit.finish(index_anew)
    except (ConflictError, FileExistsError) as error:
        url = error.url if isinstance(error, ConflictError) else error.filename
        reason = "it was changed or lost while a commit to it was unfinished"
        advice = f"move it elsewhere and run `tfrfs repair` again; the commit is described in {first.location.url}"
        raise ConflictError(url, f"{reason} ({error}): {advice}") from None
    return True


def make_way(files: Iterable[Location], resolver: Resolver) -> bool:
    """Recover the commits that touch these files. Return whether there were any."""
    names = defaultdict(set)
    for file in files:
        folder = folder_of(file)
        names[folder].add(folder.way_to(file))
    return clear_way((intent for folder in names for intent in CommitRecords(folder).intents(names[folder])), resolver)


def clear_way(intents: Iterable[Intent], resolver: Resolver) -> bool:
    """Recover these commits for a new writer. One that may be running on another machine first gets time to end."""
    distinct = {intent.id: intent for intent in intents}
    for intent in distinct.values():
        seconds = min(_GRACE, intent.time + _GRACE - time.time()) if write_ids.is_running(intent.owner) is None else 0
        for _ in range(int(seconds)):
            if not intent.location.find():
                break
            retry.sleep(1)
        recover(intent, resolver)
    return bool(distinct)


class SideFolder:
    """What lies in a folder's `.tfrfs`: the names that have an index, and the staged files of each write."""

    def __init__(self, folder: Location) -> None:
        self.folder, side = folder, folder.below(SIDE_FOLDER)
        self.indexed: list[str] = []
        self.set_aside: list[Location] = []  # Old content that only its owner can judge.
        self.has_intents = False
        self.staged: dict[str, list[Location]] = defaultdict(list)
        with contextlib.suppress(PermissionError):
            for path in side.store.files_under(side.path):
                name = path[len(side.path) :].lstrip("/")
                if match := _STAGED.fullmatch(name):
                    self.staged[match[1] or match[2]].append(side.at(path))
                elif name.endswith((".old", ".tail")):
                    self.set_aside.append(side.at(path))
                elif name.endswith(".intent"):
                    self.has_intents = True
                elif name.endswith(".idx") and "/" not in name:
                    self.indexed.append(name.removesuffix(".idx"))

    def abandoned(self) -> list[str]:
        """The writes that have staged files and are not known to run."""
        return [write_id for write_id in self.staged if not write_ids.is_running(write_id)]

    def stages_any(self, write_id: str, names: Collection[str]) -> bool:
        """Whether the write was for one of these files. 0.1.0 did not say, so its writes may have been."""
        targets = {file.name.rsplit(".", 2)[0] for file in self.staged[write_id]}
        return write_id in targets or not targets.isdisjoint(names)

    def clear(self, write_id: str) -> bool:
        """Delete a write's staged files, unless it has announced a commit. An aborted intent keeps it from that."""
        try:
            fence = Intent(self.folder, write_id, ["."], [], aborted=True).put()
        except FileExistsError:
            return False
        for file in self.staged[write_id]:
            file.store.remove(file)
            file.store.remove_empty_folders(posixpath.dirname(file.path), self.folder.path)
        self.folder.store.remove(fence.location)
        return True


def _change(folder: Location, step: Step, resolver: Resolver) -> Change:
    target = folder.below(step.name)
    staged = _follow(folder, step.staged, resolver) if step.staged else None
    if step.before is None:
        return Change(target, None, staged, step.digest)
    found = target.find()
    if found is None and staged:  # The user has moved a file that was in the way.
        return Change(target, FileInfo(0, None), staged, step.digest)
    return Change(
        target, found if found and repr(found.version) == step.before else FileInfo(0, step.before), staged, step.digest
    )


def _follow(folder: Location, way: str, resolver: Resolver) -> Location:
    if "://" in way or way.startswith("/"):
        return resolver.locate(way)
    return folder.at(posixpath.normpath(posixpath.join(folder.path, way)))
