"""A write's keywords, checked once at the edge of the API."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tfrfs.format.chunks import Packing
from tfrfs.format.index import Summary
from tfrfs.format.key_values import KeyRule
from tfrfs.index.sidecar import IndexOption, Sidecar, sidecars_for
from tfrfs.storage.base import Expect, Location, Source
from tfrfs.storage.resolve import Resolver


class DefaultKey(str):
    """A `key` that the user did not ask for, and that gives way to one that is indexed already."""


@dataclass(frozen=True)
class WriteOptions:
    resolver: Resolver
    mode: str
    compression: str | None
    level: int | None
    chunk_size: int | None
    single_member: bool
    index: IndexOption
    key: str | None = None

    def __post_init__(self) -> None:
        check_mode(self.mode)
        self.packing("")  # A bad option should fail before a long scan.
        if self.key is not None and self.key_rule() and self.index in (False, None):
            raise ValueError("keys are kept in the index, so key= cannot go with index=False")

    @property
    def expect(self) -> Expect:
        """The precondition for a file that is not a source."""
        return "anything" if self.mode == "w" else "absent"

    def key_rule(self, inherited: Iterable[str | None] = ()) -> KeyRule | None:
        """Each record must have a key that was asked for. Otherwise the first key of the sources' indexes is kept."""
        if self.key is not None and not isinstance(self.key, DefaultKey):
            return KeyRule(self.key, "none")
        kept = next(filter(None, inherited), None) if self.index is not False else None
        if self.key is not None and kept in (None, self.key):
            return KeyRule(str(self.key), "none")
        return KeyRule(kept, "all") if kept else None

    def packing(self, name: str) -> Packing:
        return Packing.choose(name, self.compression, self.level, self.chunk_size, self.single_member)

    def packing_like(self, shard: Summary, url: str) -> Packing:
        """For an edit in place, which keeps the shard's codec."""
        return self.packing("").like(shard.codec, shard.layout, url, self.compression)

    def sidecar(self, shard: Location, name: str | None = None, sources: Sequence[Source] = ()) -> Sidecar | None:
        (sidecar,) = sidecars_for([(shard, name)], self.index, self.resolver)
        if sidecar and self.index is not True:
            sidecar.refuse_other_content(sources)
        return sidecar


def check_mode(mode: str) -> None:
    if mode not in ("w", "x"):
        raise ValueError(f"mode must be 'w' or 'x', not {mode!r}")
