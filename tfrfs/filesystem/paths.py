"""From stored names, which can be any text, to a tree of paths that stay inside any folder they are joined to."""

import posixpath
from collections import Counter
from collections.abc import Collection

from tfrfs.uploads.stored import name_bytes

_LONGEST_STEP = 255  # Bytes, as on most disks.
_LONGEST_PATH = 2048  # Bytes. It leaves the target folder half of Linux's limit.
_DEEPEST = 200
_CUT_TO = 200  # Bytes. It leaves room for an extension and a number.
_LONGEST_EXTENSION = 8  # Characters.


class Tree:
    """Gives each of `names` a path of its own in `paths`. `folders` has the paths that lie directly in each folder.

    A plain name that is a path here is always the path of that very file, so that a look-up by name needs no tree.
    For that reason a file keeps a name that a folder also has, and the folder gets a number.
    """

    def __init__(self, names: Collection[str]) -> None:
        safe = {name: safe_path(name) for name in names}
        self._files = {name for name, path in safe.items() if name == path}
        self.folders: dict[str, list[str]] = {"": []}
        self._placed = {"": ""}  # Where each folder of a safe path went.
        self._wanted_folders = _ancestors(safe.values())
        self._numbers: Counter[str] = Counter()
        self.paths = {name: self._add(name, path) for name, path in safe.items()}

    def free_path(self, path: str) -> str:
        """Take `a~1.jpg` for `a.jpg`, or the next number that nothing else has."""
        folder, name = posixpath.split(path)
        stem, extension = _shortened(name)
        base, free = posixpath.join(folder, stem), path
        while self._is_taken(free):
            self._numbers[base + extension] += 1
            free = f"{base}~{self._numbers[base + extension]}{extension}"
        self._files.add(free)
        return free

    def _is_taken(self, path: str) -> bool:
        return path in self._files or path in self._wanted_folders or path in self.folders

    def _add(self, name: str, path: str) -> str:
        wanted, _, last = path.rpartition("/")
        folder = self._folder(wanted)
        if name != path or folder != wanted:
            path = self.free_path(posixpath.join(folder, last))
        self.folders[folder].append(path)
        return path

    def _folder(self, wanted: str) -> str:
        if (path := self._placed.get(wanted)) is None:
            above, _, last = wanted.rpartition("/")
            parent = self._folder(above)
            path = posixpath.join(parent, last)
            self._placed[wanted] = path = self.free_path(path) if path in self._files else path
            self.folders[parent].append(path)
            self.folders[path] = []
        return path


def safe_path(name: str) -> str:
    """A plain name as it is. Otherwise with no empty step or `.`, with `__` for `..`, and short enough for a disk."""
    steps = ["__" if step == ".." else step for step in name.replace("\0", "_").split("/") if step not in ("", ".")]
    size = len(name_bytes(name))
    if size > _LONGEST_PATH or len(steps) > _DEEPEST:
        steps = steps[-1:]
    if size > _LONGEST_STEP:
        steps = ["".join(_shortened(step)) if len(name_bytes(step)) > _LONGEST_STEP else step for step in steps]
    return "/".join(steps) or "unnamed"


def _shortened(step: str) -> tuple[str, str]:
    """Its stem, cut short if need be, and its extension."""
    stem, extension = posixpath.splitext(step)
    if len(extension) > _LONGEST_EXTENSION:
        stem, extension = step, ""
    stem = stem[:_CUT_TO]
    while len(name_bytes(stem)) > _CUT_TO:
        stem = stem[:-1]
    return stem, extension


def _ancestors(paths: Collection[str]) -> set[str]:
    found = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in found:
            found.add(path)
    return found
