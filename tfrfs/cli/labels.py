"""Labelling the files of `tfrfs pack` by the folders that they lie in."""

import posixpath
import re
from collections.abc import Mapping

from tfrfs.cli import console
from tfrfs.features import ClassLabel, Features, Image, Tensor, Text
from tfrfs.read.shard_names import some

_CLUTTER = re.compile(r"(^|/)(\.|__MACOSX/|(Thumbs\.db|desktop\.ini)$)", re.IGNORECASE)
_IMAGE = re.compile(r"\.(jpe?g|png|gif|bmp|webp)$", re.IGNORECASE)


def label_by_folder(names: list[str], root: str) -> tuple[Features, Mapping[str, int]]:
    """The features of the records, and the label of each file that has one. `names` are paths below `root`."""
    folders = {name: posixpath.basename(posixpath.dirname(name)) for name in names if not _CLUTTER.search(name)}
    if any(folders.values()):
        folders = {name: folder for name, folder in folders.items() if folder}
    else:
        folders = dict.fromkeys(folders, posixpath.basename(root))
    if not any(folders.values()):
        raise ValueError("no file lies in a folder that could be its label")
    if left_out := [name for name in names if name not in folders]:
        console.note(f"left out, as they are hidden or in no class's folder: {some(left_out)}")
    # Sorted by code point, the classes get the numbers that torchvision and Keras give them.
    numbers = {folder: number for number, folder in enumerate(sorted(set(folders.values())))}
    is_text = not re.search("[\udc80-\udcff]", "".join(folders))
    features = {
        "filename": Text() if is_text else Tensor((), bytes),
        "data": Image((None, None, None)) if all(map(_IMAGE.search, folders)) else Tensor((), bytes),
        "label": ClassLabel(numbers),
    }
    return Features(features), {name: numbers[folder] for name, folder in folders.items()}
