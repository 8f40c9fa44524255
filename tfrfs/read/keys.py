"""Records by key."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from tfrfs.format.frames import Block
from tfrfs.format.key_table import Row
from tfrfs.format.key_values import TEXT, KeyRule, decode_key, encode_key, keys_in
from tfrfs.parallel import lazy_property, ordered_map
from tfrfs.read.key_finder import KeyFinder, unindexed_shards
from tfrfs.read.shard import ShardSequence
from tfrfs.read.subsets import Positions, ViewPlaces

if TYPE_CHECKING:
    from tfrfs.read.reader import Reader

_MOST_LOADED = 5_000_000  # Records. A dict of their keys takes about 110 bytes for each.
_LOADED_PER_SEARCH = 256  # Loading this many keys costs as much as searching for one.


class Keys(Mapping[int | str | bytes, bytes]):
    """What `Reader.by` returns: the records by the value of one feature. Of records with equal keys, the last counts.

    A key is an int, or bytes, for which its UTF-8 text can stand. Iterating gives each once, in sorted order.
    """

    def __init__(self, reader: "Reader", shards: ShardSequence, positions: Positions, feature: str) -> None:
        self.feature, self._reader, self._shards = KeyRule(feature, "absent").feature, reader, shards
        self._positions = positions
        self._places: ViewPlaces | None = None
        unindexed, is_whole = unindexed_shards(shards, feature), positions == range(shards.count)
        if unindexed and not is_whole:
            self._finder = KeyFinder.of_view(shards, feature, reader.blocks())
        else:
            self._finder = KeyFinder.of_shards(shards, feature, unindexed)
            self._places = None if is_whole else ViewPlaces(positions)
        self._loaded: dict[Any, int] = {}
        self._searches = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_loaded": {}, "_searches": 0}

    def __getitem__(self, key: Any) -> bytes:
        try:
            position = self._loaded[key.encode() if type(key) is str else key]
        except (KeyError, TypeError, ValueError):
            if (found := self._find(key, may_read=self._shards.is_remote)) is None:
                raise KeyError(key) from None
            if isinstance(found, bytes):
                return found
            position = found
        return self._reader[position]

    def __contains__(self, key: object) -> bool:
        if isinstance(position := self._find(key), int):
            self._finder.confirm_found(self._positions[position])
        return position is not None

    def __iter__(self) -> Iterator[int | bytes]:
        return (decode_key(key) for key, _ in itertools.groupby(self._rows(b""), itemgetter(0)))

    def __len__(self) -> int:
        return len(self._loaded) or self._count

    def __bool__(self) -> bool:
        return next(self._rows(b""), None) is not None

    def __repr__(self) -> str:
        return f"{self._reader!r}.by({self.feature!r})"

    def take(self, keys: Iterable[Any]) -> list[bytes]:
        """The record of each key, in that order, from batched reads. A missing key raises `KeyError`."""
        if isinstance(keys, str | bytes | bytearray) or not isinstance(keys, Iterable):
            raise TypeError(f"expected keys, as in [7], not {type(keys).__name__}")
        asked = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        found = self._find_all(asked)
        if None in found:
            raise KeyError(asked[found.index(None)])
        records = self._reader.take(positions := [each for each in found if isinstance(each, int)])
        if len(positions) == len(found):
            return records
        unread = iter(records)
        return [each if isinstance(each, bytes) else next(unread) for each in found]

    def positions(self, key: Any) -> list[int]:
        """The positions in the reader of all records with this key, ascending. Reads no record."""
        numbers = self._finder.numbers(encoded) if (encoded := encode_key(key)) else []
        if not numbers:
            self._finder.confirm_missing()
        return sorted(itertools.chain(*map(self._places.of, numbers))) if self._places else numbers

    def last(self, key: Any) -> tuple[int, bytes] | None:
        """The position of the record that counts for this key, and that record."""
        return (position, self._reader[position]) if isinstance(position := self._find(key), int) else None

    def entries(self, prefix: bytes = b"", start: bytes = b"") -> Iterator[Row]:
        """In order, each string key from `start` on that has this prefix, its position, and a stored file's size.

        The size is -1 unless the key is "filename" and the record has one value of "data". Reads no record.
        """
        rows = ((key[1:], position, size) for key, position, size in self._rows(TEXT + max(prefix, start)))
        return itertools.takewhile(lambda row: row[0].startswith(prefix), rows)

    @lazy_property
    def _count(self) -> int:
        return sum(1 for _ in itertools.groupby(self._rows(b""), itemgetter(0)))

    def _rows(self, start: bytes) -> Iterator[Row]:
        rows = self._finder.rows(start)
        if not (places := self._places):
            return rows
        kept = ((key, place, size) for key, number, size in rows for place in places.of(number))
        return (row for _, equal in itertools.groupby(kept, itemgetter(0)) for row in sorted(equal))

    def _find_all(self, keys: list[Any]) -> list[int | bytes | None]:
        if not self._shards.is_remote:
            self._count_searches(len(keys))
            with contextlib.suppress(KeyError, TypeError, ValueError):
                return [self._loaded[key.encode() if type(key) is str else key] for key in keys]
        encoded = list(map(encode_key, keys))
        distinct = sorted(dict(filter(itemgetter(0), zip(encoded, keys, strict=True))).items())

        def search(group: list[tuple[bytes | None, Any]]) -> dict[bytes | None, int | bytes | None]:
            return {name: self._find(key, may_read=self._shards.is_remote) for name, key in group}

        # The first key opens what all need. Neighbours go to one thread, which then reads their page once.
        found, threads = search(distinct[:1]), self._shards.concurrency if self._shards.is_remote else 1
        size = 1 + len(distinct) // (2 * threads)
        for some in ordered_map(search, (distinct[at : at + size] for at in range(1, len(distinct), size)), threads):
            found |= some
        return list(map(found.get, encoded))

    def _find(self, key: Any, may_read: bool = False) -> int | bytes | None:
        """The position of the key's record. Or, if it `may_read`, perhaps the record."""
        if not (encoded := encode_key(key)):
            return None
        self._count_searches(1)
        found: int | bytes | None
        if self._loaded:
            found = self._loaded.get(decode_key(encoded))
        elif self._places:
            found = max(self.positions(key), default=None)
        else:
            found = self._finder.last(encoded, may_read=may_read)
        if found is None:
            self._finder.confirm_missing()
        return found

    def _count_searches(self, more: int) -> None:
        """Load all the keys of a local source once the searches so far have cost as much."""
        if self._loaded or self._shards.is_remote or (records := self._shards.count) > _MOST_LOADED:
            return
        self._searches += more
        if self._searches * _LOADED_PER_SEARCH < records:
            return
        self._searches, loaded = 0, {}
        if self._places:
            loaded = {decode_key(key): position for key, position, _ in self._rows(b"")}
        for rows, first in () if self._places else self._finder.pages():
            loaded.update(zip(map(decode_key, rows.keys), (rows.numbers + first).tolist(), strict=True))
        self._loaded = loaded


def last_in_stream(blocks: Iterable[Block], feature: str, keys: Iterable[Any]) -> dict[Any, tuple[int, bytes]]:
    """For a source that cannot seek: the position and record that count for each of these keys that it has."""
    rule, wanted, found, first = KeyRule(feature, "absent"), {encode_key(key): key for key in keys}, {}, 0
    for block in blocks:
        rows = keys_in(block, rule)
        for key, number in zip(rows.keys, rows.numbers.tolist(), strict=True):
            if key in wanted:
                found[wanted[key]] = first + number, block.cut(number, number + 1).records()[0]
        first += len(block)
    return found
