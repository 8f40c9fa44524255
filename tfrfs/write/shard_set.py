"""Numbered shards that are staged one by one and published together."""

import errno
import functools
import glob
import os
import re
import string
import uuid
from collections.abc import Callable, Sequence

from tfrfs.errors import PartialWriteError
from tfrfs.format.detect import UNFINISHED_MARK
from tfrfs.index.sidecar import IndexOption, Sidecar, default_location, sidecars_for
from tfrfs.parallel import Pipeline
from tfrfs.storage.base import Location
from tfrfs.storage.listing import Entry
from tfrfs.storage.resolve import Name, Resolver
from tfrfs.write.output import Output

_PUBLISHED_AT_ONCE = 16


class ShardSet:
    """The files that `pattern` names. It holds `{shard}`, and `{shards}` too where the total is known."""

    def __init__(self, pattern: Name, resolver: Resolver, index: IndexOption, total: int | None = None) -> None:
        self._pattern, self._resolver, self._total = os.fspath(pattern), resolver, total
        if not isinstance(index, bool | str | os.PathLike):
            raise TypeError("several shards need a folder for their indexes, not a file object")
        self._index = index if isinstance(index, bool) else os.fspath(index).rstrip("/") + "/"
        fields = {field for _, field, _, _ in string.Formatter().parse(self._pattern) if field is not None}
        if "shard" not in fields or fields - {"shard", "shards" if total else "shard"}:
            allowed = "{shard}, and may hold {shards}" if total else "{shard} and no other field"
            raise ValueError(f"the pattern must hold {allowed}, as in 'train-{{shard:05d}}.gz'")
        # Resolved now, so that a later change of the working folder moves no shard.
        self._token = uuid.uuid4().hex
        self._specs: list[str] = []
        self._template = resolver.locate(self._pattern.format(shard=self, shards=total))

    def __format__(self, spec: str) -> str:
        self._specs.append(spec)
        return self._token

    def location(self, number: int) -> Location:
        first, *rest = self._template.path.split(self._token)
        numbered = (format(number, spec) + after for spec, after in zip(self._specs, rest, strict=True))
        return self._template.at(first + "".join(numbered))

    def existing(self) -> dict[int, Location]:
        literals = self._template.path.split(self._token)
        shape = re.compile(r" *([0-9]+) *".join(map(re.escape, literals)))
        matches = map(shape.fullmatch, self._template.store.glob("*".join(map(glob.escape, literals))))
        found = {
            int(match[1]): match[0] for match in matches if match and self.location(int(match[1])).path == match[0]
        }
        return {number: self._template.at(found[number]) for number in sorted(found)}

    def refuse_existing(self) -> None:
        for location in self.existing().values():
            raise FileExistsError(errno.EEXIST, "the file exists", location.url)

    def refuse_strays(self) -> None:
        """Only files numbered on from 0 can be an earlier run, to be deleted. Others, such as dated ones, are not."""
        found = self.existing()
        strays = [number for place, number in enumerate(found) if number != place and number >= (self._total or 0)]
        last = found[strays[-1]] if strays else None
        if last and last.open().head != UNFINISHED_MARK:  # A crash can leave gaps below a mark.
            raise ValueError(f"{last.url} fits the pattern, but is not from an earlier run: choose another pattern")

    def publish(self, *waves: Sequence[Output]) -> None:
        """Publish shards 0 and up, wave by wave, and remove what an earlier run left beyond them."""
        outputs = [output for wave in waves for output in wave]
        old = self.existing()
        surplus = [location for number, location in old.items() if number >= len(outputs)]
        mark = self.location(max([len(outputs) - 1, *old]) + 1) if old and len(outputs) + len(surplus) > 1 else None
        if mark:
            mark.put([UNFINISHED_MARK])
        try:
            publish_together(*waves)
        except BaseException:
            if mark and not any(output.published for output in outputs):
                mark.store.remove(mark)
            raise
        try:
            for location in reversed(surplus):
                sidecar = self.sidecar(location)
                for doomed in (default_location(location), *([sidecar.location] if sidecar else []), location):
                    doomed.store.remove(doomed)
            if mark:
                mark.store.remove(mark)
        except Exception as error:
            left = [location.url for location in self.existing().values()][len(outputs) :]
            raise PartialWriteError([output.location.url for output in outputs], left, _cause(error)) from error

    def sidecar(self, location: Location) -> Sidecar | None:
        root = self._template.path.partition(self._token)[0].rpartition("/")[0]
        return sidecars_for([Entry(location, None, location.path[len(root) + 1 :])], self._index, self._resolver)[0]


def publish_together(*waves: Sequence[Output]) -> None:
    """Check every destination, then publish wave by wave. A failure part way says exactly which shards changed."""
    outputs = [output for wave in waves for output in wave]
    threads = min(_PUBLISHED_AT_ONCE, max((output.location.store.concurrency for output in outputs), default=1))
    tasks: Pipeline[None] = Pipeline(threads)
    checks = [functools.partial(output.location.require, output.stage.expect) for output in outputs]
    steps: list[Sequence[Callable[[], None]]] = [checks, *([output.publish for output in wave] for wave in waves)]
    try:
        try:
            for step in steps:
                for task in step:
                    tasks.push(task)
                    tasks.drain(keep=threads - 1)
                tasks.drain()
        finally:
            tasks.close()
    except BaseException as error:
        changed = [output.location.url for output in outputs if output.published]
        if not changed:
            raise
        partial = PartialWriteError(changed, [out.location.url for out in outputs if not out.published], _cause(error))
        if isinstance(error, Exception):
            raise partial from error
        error.add_note(str(partial))
        raise


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
