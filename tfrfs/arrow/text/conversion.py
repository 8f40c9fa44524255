"""The two passes, and what they share between formats: the options, and the rules for a column's type."""

import abc
import contextlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tfrfs.arrow.encoding import encode_batches
from tfrfs.arrow.text.chunks import Line, rereadable
from tfrfs.format.floats import narrow_floats
from tfrfs.format.frames import Block
from tfrfs.parallel import ordered_map, usable_cores
from tfrfs.read.listing import Entry

P = TypeVar("P")
S = TypeVar("S")

LARGEST_EXACT_DOUBLE = 2.0**53
_MOST_THREADS = 8


@dataclass(frozen=True)
class TextOptions:
    """The options of `tfrfs convert` for text. `types` maps a column to "int", "float", "text" or "json"."""

    types: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal_comma: bool = False
    no_quotes: bool = False
    header_line: int | None = None
    names: Sequence[str] | None = None
    raw: bool = False


class Conversion(abc.ABC, Generic[P, S]):
    """One run over some files. `P` is a part of a file, and `S` what the first pass learns from it."""

    def __init__(self, options: TextOptions, note: Callable[[str], object]) -> None:
        self.options, self.note = options, note

    @abc.abstractmethod
    def parts(self, entry: Entry) -> Iterable[P]:
        """The same in both passes."""

    @abc.abstractmethod
    def survey(self, part: P) -> S:
        """Runs on any thread."""

    @abc.abstractmethod
    def settle(self, surveys: Iterable[S]) -> Mapping[str, str | None]:
        """Choose each column's type, given all the surveys in order."""

    @abc.abstractmethod
    def encode(self, part: P) -> list[Block]:
        """Runs on any thread."""

    def blocks(self, entries: Iterable[Entry]) -> Generator[Block, None, None]:
        threads = min(usable_cores(), _MOST_THREADS)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(rereadable(entry)) for entry in entries]

            def parts() -> Iterable[P]:
                return (part for file in files for part in self.parts(file))

            types = self.settle(ordered_map(self.survey, parts(), threads))
            if types and (unknown := self.options.types.keys() - types.keys()):
                raise ValueError(f"--type names {min(unknown)!r}, but the columns are {', '.join(list(types)[:50])}")
            for blocks in ordered_map(self.encode, parts(), threads):
                yield from blocks
        if rounded := sorted(name for name, type in types.items() if type == "float"):
            self.note(f"rounded to 32-bit floats: {', '.join(rounded)}")

    def narrow(self, name: str, doubles: NDArray[Any], literal: Callable[[int], str]) -> NDArray[np.float32]:
        """Round to float32, unless that would change an id. `literal` gives a value as the file spells it."""
        if self.options.types.get(name) == "float":
            with np.errstate(over="ignore"):
                doubles = np.where(abs(doubles) < 2.0**64, doubles.astype(np.float32), doubles)
        else:  # Parsing has rounded these already.
            for text in map(literal, np.flatnonzero(abs(doubles) >= LARGEST_EXACT_DOUBLE).tolist()):
                if text.strip(" \t-").isdigit() and int(text) != float(np.float32(float(text))):
                    raise ValueError(_would_change(name, text))
        for text in map(literal, np.flatnonzero(np.isinf(doubles)).tolist()):
            if "inf" not in text.lower():
                raise ValueError(_would_change(name, text))
        try:
            return narrow_floats(doubles)
        except ValueError:
            with np.errstate(over="ignore"):
                changed = (doubles.astype(np.float32) != doubles) & (abs(doubles) > 2**24)
            raise ValueError(_would_change(name, literal(int(np.flatnonzero(changed)[-1])))) from None


def arrow_file(*pieces: bytes) -> pa.BufferReader:
    """A copy in Arrow's own memory. Its threads may free that late, and would abort on Python's during the exit."""
    copy = pa.BufferOutputStream()
    copy.writelines(pieces)
    return pa.BufferReader(copy.getvalue())


def encode_columns(columns: Mapping[str, pa.Array]) -> list[Block]:
    batch = pa.record_batch(dict(columns))
    return list(encode_batches([batch], batch.schema, threads=1))


def misfit(line: Line, name: str, reason: object) -> ValueError:
    return ValueError(f"{line}: column {name!r}: {reason}")


def _would_change(name: str, text: str) -> str:
    return (
        f"{text.strip()} does not fit an Example's 32-bit floats: keep it with --type {name}=text, or --type "
        f"{name}=int if all are whole, or allow rounding with --type {name}=float"
    )
