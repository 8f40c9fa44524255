"""A shard's stored key table, and the catalogs of a folder."""

import contextlib
import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tfrfs.errors import BadIndexError, ConflictError
from tfrfs.format.frames import Buffer
from tfrfs.format.index import EDGE, KEYS_SEALED, MalformedIndex, Summary
from tfrfs.format.key_catalog import Catalog
from tfrfs.format.key_table import KeyTable, KeyTableBuilder
from tfrfs.format.pages import Pages, Read
from tfrfs.index.sidecar import Sidecar, StoredIndex
from tfrfs.parallel import ordered_map
from tfrfs.storage.base import SIDE_FOLDER, FileInfo, Location

UNCATALOGUED = 2  # So few shards are searched one by one.

_SEAL_STEP = 4096


class StoredCatalog(NamedTuple):
    """`catalog` is None if the file is damaged."""

    location: Location
    catalog: Catalog | None


def with_keys(index: list[Buffer], keys: KeyTableBuilder | None) -> list[Buffer]:
    """An encoded index that has no keys, with these added."""
    if not keys:
        return index
    summary, table = Summary.decode(bytes(index[0][:EDGE]), sum(map(len, index))), keys.encode()
    crc = int.from_bytes(table[-4:], "little")
    header = summary._replace(version=3, key=keys.rule.feature, keys_size=len(table), keys_crc=crc).encode()
    return [header, memoryview(index[0])[summary.size :], *index[1:], table]


def with_sealed_keys(index: Sequence[Buffer], version: Hashable) -> Sequence[Buffer]:
    """No edit knows of an index that is kept elsewhere, so its keys are readable only at this version of the shard."""
    summary = Summary.decode(bytes(index[0][:EDGE]), sum(map(len, index)))
    if not summary.key:
        return index
    data, header = b"".join(index), summary._replace(flags=summary.flags | KEYS_SEALED).encode()
    return [header, data[summary.size : summary.keys_start], _seal(data[summary.keys_start :], 0, version)]


def key_reader(stored: StoredIndex, version: Hashable) -> Read:
    """Reads ranges of the key table, for the shard at this `version`."""
    summary, location = stored.summary, stored.sidecar.location

    def read(start: int, stop: int) -> bytes:
        span = summary.keys_start + start, summary.keys_start + stop
        data = stored.data[slice(*span)] if stored.data else _read(location, stored.info, *span)
        return _seal(data, start, version) if summary.flags & KEYS_SEALED else data

    return read


def key_pages(read: Read, summary: Summary) -> Pages:
    """The header's checksums bind the table to the index, and the index's bind it to each record."""
    pages = Pages(read, summary.keys_size)
    if pages.crc != summary.keys_crc:
        raise MalformedIndex("has the keys of another index")
    return pages


def stored_table(stored: StoredIndex, version: Hashable) -> KeyTable:
    return KeyTable(key_pages(key_reader(stored, version), stored.summary), stored.summary.records)


def key_named_in(sidecar: Sidecar | None) -> str | None:
    """The feature whose keys an index has, even if it is stale."""
    with contextlib.suppress(BadIndexError, ConflictError):
        if stored := sidecar and sidecar.location.path and sidecar._replace(named=False).open():
            return stored.summary.key
    return None


def catalog_at(folder: Location, name: str) -> Location:
    return folder.below(SIDE_FOLDER, "keys", name)


def catalogs_in(folder: Location) -> list[StoredCatalog]:
    """Those that can be seen. A catalog only saves requests, so nothing depends on finding one."""

    def opened(file: tuple[str, FileInfo | None]) -> StoredCatalog | None:
        location = folder.at(file[0])
        try:
            info = file[1] or location.store.stat(location)
            return StoredCatalog(location, Catalog(Pages(functools.partial(_read, location, info), info.size or 0)))
        except MalformedIndex:
            return StoredCatalog(location, None)
        except (FileNotFoundError, PermissionError, ConflictError):
            return None

    files = {}
    with contextlib.suppress(PermissionError):
        files = folder.store.files_under(catalog_at(folder, "").path)
    wanted = [file for file in files.items() if file[0].endswith(".keys")]
    return list(filter(None, ordered_map(opened, wanted, folder.store.concurrency)))


def _read(location: Location, info: FileInfo | None, start: int, stop: int) -> bytes:
    with contextlib.closing(location.open(info)) as source:
        return source.read(start, stop)


def _seal(data: bytes, position: int, version: Hashable) -> bytes:
    """Encrypt or decrypt the bytes that lie at `position` of a table."""
    steps = range(position // _SEAL_STEP, (position + len(data)) // _SEAL_STEP + 1)
    stream = b"".join(hashlib.shake_128(f"{version!a} {step}".encode()).digest(_SEAL_STEP) for step in steps)
    return bytes(np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8, len(data), position % _SEAL_STEP))
