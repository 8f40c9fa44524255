"""Tar and zip archives, whose members' names start with `./` when they were made from inside a folder."""

import contextlib
from collections.abc import Hashable
from typing import Any

from tfrfs.storage.base import FileInfo, Location
from tfrfs.storage.renaming import RenamingStore


class ArchiveStore(RenamingStore):
    def describe(self, path: str) -> dict[str, Any]:
        return super().describe(self._member(path))

    def lasting_version(self, location: Location, info: FileInfo) -> Hashable:
        return None  # A new archive may give a member its old size and time.

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        return super().read_range(self._member(path), start, stop)

    def list_folder(self, path: str) -> list[dict[str, Any]]:
        entries = []
        for name in (path, _dotted(path)):
            with contextlib.suppress(FileNotFoundError):
                entries += super().list_folder(name)
        return [entry for entry in entries if entry["name"].rstrip("/") != "."]

    def _member(self, path: str) -> str:
        return path if self.fs.exists(path) else _dotted(path)


def _dotted(path: str) -> str:
    return f"./{path}".rstrip("/")
