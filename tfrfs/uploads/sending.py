"""Records as the bytes of a shard, made as fast as a client takes them."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from tfrfs.read.reader import Reader
from tfrfs.write.writer import Writer


class _Outbox(deque[bytes]):
    def write(self, data: bytes, /) -> None:
        self.append(data)

    def emptied(self) -> Generator[bytes, None, None]:
        while self:
            yield self.popleft()


def shard_pieces(records: Iterable[Any], compression: str | None = None) -> Generator[bytes, None, None]:
    """The bytes of a shard of `records`. If those fail part way, what came before does not end as a shard does."""
    outbox = _Outbox()
    with Writer(outbox, compression=compression, index=False) as writer:
        add = writer.write_block if isinstance(records, Reader) else writer.write
        for item in records.blocks() if isinstance(records, Reader) else records:
            add(item)
            if outbox:
                yield from outbox.emptied()
    yield from outbox.emptied()
