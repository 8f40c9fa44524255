"""The driver's side of a write: check what the tasks staged, and make it the folder's content. Needs no Spark."""

import contextlib
import errno
import glob
import posixpath
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfrfs.errors import ConflictError
from tfrfs.format.detect import UNFINISHED_MARK
from tfrfs.index.sidecar import default_location
from tfrfs.parallel import ordered_map
from tfrfs.spark.folders import below, for_each, names_in, refuse_links, remove_all
from tfrfs.storage.base import SIDE_FOLDER, Location

SUCCESS = "_SUCCESS"
MARK_PREFIX = "part-unfinished-"  # It fits "part-*", so TensorFlow too stops at a half-committed folder.


class Part(NamedTuple):
    """A file that a task staged. `staged` and `name` are its paths below the output folder, now and once published."""

    staged: str
    name: str
    size: int
    host: str


@dataclass(frozen=True)
class Commit:
    """One job's write to `folder`. Nothing that readers see changes until `publish`."""

    folder: Location
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def staging(self) -> str:
        """The folder, below the output, where tasks write."""
        return f"{SIDE_FOLDER}/job-{self.id}"

    def check_destination(self, overwrite: bool) -> None:
        """Fail before any work if the folder is no place for this job."""
        folder = self.folder
        with contextlib.suppress(IsADirectoryError, PermissionError):
            if folder.find():
                raise NotADirectoryError(errno.ENOTDIR, "is a file, and Spark writes a folder of parts", folder.url)
        if overwrite and (folder.path == "/" or (folder.store.concurrency > 1 and "/" not in folder.path)):
            raise ValueError(f"{folder.url}: overwriting would delete a whole bucket or disk: name a folder in it")

    def publish(self, parts: Sequence[Part], replaced: Collection[str]) -> None:
        """Add the parts, and delete all else below the `replaced` folders, of which "" is the whole output.

        Old data goes only once all the new is in place. Until both are done, marks keep readers from taking the mix
        for a dataset.
        """
        folder = self.folder
        self._check_visible(parts)
        places = {"", *(posixpath.dirname(part.name) for part in parts)}
        if replaced:
            refuse_links(folder, places)
        marks = [posixpath.join(place, MARK_PREFIX + self.id) for place in places]
        new = [name for part in parts for name in (part.name, self._index_of(part.name))]
        success = below(folder, SUCCESS)
        was_complete = success.find() is not None
        try:
            for_each(folder, lambda mark: below(folder, mark).put([UNFINISHED_MARK]), marks)
            folder.store.remove(success)
            for_each(folder, self._move, parts)
        except BaseException as error:
            try:
                remove_all(folder, new)
                remove_all(folder, marks)
                if was_complete:
                    success.put([])
            except Exception as failure:
                error.add_note(f"Undoing failed too ({failure}): delete the files with {self.id} in their names.")
            raise
        try:
            if replaced:
                # Listed after our parts are in, so that of two overwrites at once, at least one sees the other's.
                self._remove_old(set(replaced), {*new, *marks})
            for_each(folder, self._check_published, parts)
            self.discard()
            remove_all(folder, marks)
        except BaseException as error:
            error.add_note(f"{folder.url} may hold old and new parts, and is marked as unfinished: overwrite it.")
            raise
        if not folder.store.glob(
            f"{glob.escape(folder.path)}/{MARK_PREFIX}*"
        ):  # Else that is for the other job to say.
            success.put([])

    def discard(self) -> None:
        """Delete what this job's tasks staged, with what failed and speculative attempts left."""
        names = names_in(below(self.folder, self.staging))
        # The last name is no file. It has the folders removed even if they are empty already.
        remove_all(self.folder, [f"{self.staging}/{name}" for name in [*names, f"{SIDE_FOLDER}/{self.id}"]])

    def _check_visible(self, parts: Sequence[Part]) -> None:
        def fault(part: Part) -> str | None:
            staged = below(self.folder, part.staged)
            if (found := staged.find()) is None:
                return f"{part.name}, written on {part.host}, is not there"
            if found.size != part.size:
                return f"{part.name}, written on {part.host}, has {found.size:,} of its {part.size:,} bytes"
            return None if default_location(staged).find() else f"the index of {part.name} is not there"

        if faults := list(filter(None, ordered_map(fault, parts, self.folder.store.concurrency))):
            raise OSError(
                f"{self.folder.url}: the driver cannot see {len(faults):,} of the {len(parts):,} parts that tasks "
                f"wrote ({faults[0]}), so nothing was committed. Most likely the executors wrote to their own local "
                "disks: use storage that every machine shares, such as s3a://, gs:// or a network mount. "
                "If it is shared, another job may have cleared the folder."
            )

    def _move(self, part: Part) -> None:
        staged, target = below(self.folder, part.staged), below(self.folder, part.name)
        self.folder.store.move(staged, target, "anything")
        self.folder.store.move(default_location(staged), default_location(target), "anything")

    def _check_published(self, part: Part) -> None:
        found = below(self.folder, part.name).find()
        if found is None or found.size != part.size:
            raise ConflictError(self.folder.url, f"someone else changed {part.name} while this job was committing")

    def _remove_old(self, replaced: set[str], kept: set[str]) -> None:
        def is_replaced(name: str) -> bool:
            folders = name.split("/")[:-1]
            return any("/".join(folders[:depth]) in replaced for depth in range(len(folders) + 1))

        remove_all(self.folder, [name for name in names_in(self.folder) if name not in kept and is_replaced(name)])

    def _index_of(self, name: str) -> str:
        return default_location(below(self.folder, name)).path[len(self.folder.path) :].lstrip("/")
