"""CSV and TSV. Arrow's reader takes clean chunks, and Python's the odd ones, and finds the line of a fault."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfrfs.arrow.columns import first_misfit
from tfrfs.arrow.survey import Key
from tfrfs.arrow.text.cells import FRACTION, Cells, Findings
from tfrfs.arrow.text.chunks import Chunk, Line, read_chunks
from tfrfs.arrow.text.conversion import Conversion, Plan, TextOptions, arrow_file, encode_columns, misfit
from tfrfs.format.frames import LARGEST_RECORD, Block
from tfrfs.read.listing import Entry

_DELIMITERS = ",\t;|"
_SAMPLE_SIZE = 64 << 10


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool  # Whether spaces follow each delimiter, as in `a, b, c`.

    def rows(self, chunk: Chunk, with_empty: bool = False) -> Generator[tuple[Line, list[str]], None, None]:
        """Each row that has a value, or `with_empty` a delimiter, and the line where it starts."""
        reader = csv.reader(
            io.TextIOWrapper(io.BytesIO(chunk.data), "utf-8", "replace", newline=""),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
        )
        offset = 0
        for row in reader:
            if "".join(row).strip(" \t") or (with_empty and len(row) > 1):
                yield chunk.line(offset), row
            offset = reader.line_num

    def rows_end(self, chunk: Chunk) -> int:
        """Both readers let a stray quote swallow the rows that follow it, so quotes are checked here."""
        if not self.quoted or b'"' not in chunk.data or self._quotes_pair_up(chunk.data):
            return len(chunk.data)
        edge = re.escape(self.delimiter.encode()) + rb"\r\n"
        spaces = rb" *+" * self.spaced
        quoted = rb'%b"[^"]*+(?:""[^"]*+)*+"' % spaces
        cell = rb'(?:%b|(?!%b")[^%b]*+)' % (quoted, spaces, edge)
        cells = rb"(?:%b%b)*+" % (cell, re.escape(self.delimiter.encode()))
        end = _matched(rb"(?:%b%b[\r\n])*+" % (cells, cell), chunk.data, 0)
        if closed := _matched(cells + quoted, chunk.data, end):
            raise ValueError(
                f"{chunk.after(end).start}: text follows the closing quote in line {chunk.after(closed).start.number}: "
                "double each quote inside a field, or pass --no-quotes if quotes are plain text"
            )
        return end

    def _quotes_pair_up(self, lines: bytes) -> bool:
        """The usual case, in which every quote starts or ends a field, or is doubled."""
        data = np.frombuffer(lines, np.uint8)
        quotes = np.flatnonzero(data == ord('"'))
        # A line end closes the data, so it also stands before the first byte.
        outside = data[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
        return len(quotes) % 2 == 0 and bool(np.isin(outside, list(f'{self.delimiter}"\r\n'.encode())).all())


@dataclass
class _Part:
    chunk: Chunk
    dialect: _Dialect
    names: list[str]
    columns: dict[str, Cells] | None = None  # Once it has been read.
    blank_rows: int = 0

    def line(self, row: int) -> Line:
        return next(itertools.islice(self.dialect.rows(self.chunk), row, None))[0]


_Survey: TypeAlias = tuple[_Part, dict[str, Findings]]


class CsvConversion(Conversion[_Part, _Survey]):
    def __init__(self, files: list[Entry], options: TextOptions, note: Callable[[str], object]) -> None:
        super().__init__(files, options, note)
        csv.field_size_limit(LARGEST_RECORD)
        self._found: dict[str, Findings] = {}
        self._first_texts: dict[str, tuple[Line, str]] = {}
        self._blank_rows = 0

    def parts(self, entry: Entry) -> Generator[_Part, None, None]:
        options, dialect, names = self.options, None, None

        def rows_end(chunk: Chunk) -> int:
            nonlocal dialect
            if dialect is None:  # Up to the header, go line by line.
                first = re.match(rb"[^\r\n]*(\r\n?|\n)", chunk.data)
                if not first or chunk.start.number < (options.header_line or 0) or not first[0].strip():
                    return first.end() if first else 0
                Chunk(chunk.start, first[0]).require_utf8()
                dialect = self._dialect(chunk.data, entry.location.name)
            return dialect.rows_end(chunk)

        for chunk in read_chunks(entry, options.encoding, rows_end):
            if dialect is None:
                continue
            if names is None and options.names:
                names = _checked_names(list(options.names), chunk.start)
            elif names is None:
                header = next(dialect.rows(chunk), (chunk.start, []))[1]
                names = self._header(header, chunk.start)
                lines = 1 + len(re.findall(r"\r\n?|\n", ",".join(header)))
                chunk = chunk.after(_matched(rb"(?:[^\r\n]*+(?:\r\n?|\n)){%d}" % lines, chunk.data, 0))
            yield _Part(chunk, dialect, names)

    def survey(self, part: _Part) -> _Survey:
        chosen = self.options.types
        return part, {
            name: Findings() if name in chosen else cells.survey() for name, cells in self._read(part).items()
        }

    def add(self, survey: _Survey) -> None:
        part, findings = survey
        self._blank_rows += part.blank_rows
        for name, found in findings.items():
            self._found.setdefault(name, Findings()).add(found)
            if "text" in found.kinds and name not in self._first_texts:
                cells = self._read(part)[name]
                self._first_texts[name] = part.line(row := cells.first_text()), cells.texts[row].as_py()[:40]

    def decide(self) -> Plan:
        return Plan({Key(name, False): self.options.types.get(name, found.kind) for name, found in self._found.items()})

    def explain(self) -> None:
        for name, (line, text) in self._first_texts.items():
            if self._found[name].looks_numeric:
                advice = ": for a number, pass --decimal-comma" * bool(re.fullmatch(r"-?\d+,\d+", text))
                self.note(f"{line}: column {name!r} is kept as text, since it holds {text!r}{advice}")
        if marked := [name for name, found in self._found.items() if found.has_markers and found.kind != "text"]:
            self.note(f"NA, null and the like are left out as missing values: {', '.join(marked)}")
        if self._blank_rows:
            self.note(f"rows with no values are left out: {self._blank_rows:,}")

    def encode(self, part: _Part) -> list[Block]:
        columns = {}
        for name, cells in self._read(part).items():
            try:
                columns[name] = self._typed(name, cells)
            except ValueError as error:
                row, reason = first_misfit(functools.partial(self._try, name), cells.texts, error)
                raise misfit(part.line(row), name, reason) from None
        return encode_columns(columns)

    def _read(self, part: _Part) -> dict[str, Cells]:
        if part.columns is None:
            columns, part.blank_rows = _strings_in(part)
            part.columns = {}
            for number, (name, texts) in enumerate(zip(part.names, columns, strict=True), 1):
                if name:
                    part.columns[name] = Cells(texts, self.options.decimal_comma)
                elif len(filled := pc.indices_nonzero(pc.binary_length(pc.ascii_trim(texts, " \t")))):
                    raise ValueError(
                        f"{part.line(filled[0].as_py())}: column {number} has a value, but no name in the header: "
                        "name it, or pass --header-line if the header is further down"
                    )
        return part.columns

    def _typed(self, name: str, cells: Cells) -> pa.Array:
        kind = self.plan.types.get(Key(name, False)) or "text"
        if kind in ("text", "json"):
            return cells.texts
        values = cells.parsed(kind)
        return self.narrow_array(name, values, lambda row: str(cells.texts[row])) if kind == "float" else values

    def _try(self, name: str, texts: pa.Array) -> None:
        self._typed(name, Cells(texts, self.options.decimal_comma))

    def _dialect(self, data: bytes, file_name: str) -> _Dialect:
        start = data[:_SAMPLE_SIZE].decode(errors="replace")
        header, *rows = (start if self.options.no_quotes else re.sub(r'"[^"]*"', '""', start)).splitlines()
        delimiter = self.options.delimiter or ("\t" if "\t" in header else max(_DELIMITERS, key=header.count))
        if delimiter not in header and not self.options.delimiter:
            # One column, or a title. If most rows have a delimiter, it is a title, and the first of them must fail.
            common = (each for each in _DELIMITERS if 2 * sum(each in row for row in rows) > len(rows))
            delimiter = "\t" if ".tsv" in file_name.lower() else next(common, ",")
        spaced = delimiter not in " \t" and header.count(f"{delimiter} ") == header.count(delimiter) > 0
        return _Dialect(delimiter, not self.options.no_quotes, spaced)

    def _header(self, cells: list[str], line: Line) -> list[str]:
        names = [cell.strip() for cell in cells]
        if "\0" in "".join(names):
            raise ValueError(f"{line}: the header has NUL bytes: if it is UTF-16, pass --encoding utf-16-le")
        is_counted = [name for name in names if name] == list(map(str, range(sum(map(bool, names)))))  # By pandas.
        numbers = [name for at, name in enumerate(names) if re.fullmatch(FRACTION if at else rf"\d+|{FRACTION}", name)]
        if numbers and not is_counted and not self.options.header_line:
            raise ValueError(
                f"{line}: {numbers[0]} looks like a value, and not a column's name: pass --names if there is no "
                f"header, or --header-line {line.number} if this is one"
            )
        if len(names) > 1 and not names[0] and names[1] and "index" not in names:  # As pandas and R write row names.
            names[0] = "index"
        return _checked_names(names, line)


def _matched(pattern: bytes, data: bytes, start: int) -> int:
    """Where a match from `start` ends, or 0."""
    match = re.compile(pattern).match(data, start)
    return match.end() if match else 0


def _checked_names(names: list[str], line: Line) -> list[str]:
    if not any(names):
        raise ValueError(f"{line}: the header has no names: pass --header-line if it is further down")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{line}: two columns are named {repeated[0]!r}: rename one")
    return names


def _strings_in(part: _Part) -> tuple[list[pa.Array], int]:
    """Each column as strings, and how many rows of empty cells were left out."""
    columns = None if part.dialect.spaced else _read_with_arrow(part)
    if columns is None:
        columns = _read_with_python(part)
    is_blank = np.ones(len(columns[0]), bool)
    for column in columns:
        is_blank &= pc.binary_length(pc.ascii_ltrim(column, " \t")).to_numpy() == 0
        if not is_blank.any():
            return columns, 0
    return [column.filter(~is_blank) for column in columns], int(is_blank.sum())


def _read_with_arrow(part: _Part) -> list[pa.Array] | None:
    names, (delimiter, quoted, _) = list(map(str, range(len(part.names)))), part.dialect
    try:
        table = pyarrow.csv.read_csv(
            arrow_file(b"\n", part.chunk.data),  # Arrow would drop a byte-order mark at the very start.
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(part.chunk.data) + 2, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=quoted and '"'
            ),  # One block needs no lexing to cut it.
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _read_with_python(part: _Part) -> list[pa.Array]:
    part.chunk.require_utf8()
    rows, width = [], len(part.names)
    for line, row in part.dialect.rows(part.chunk, with_empty=True):
        if "".join(row[width:]).strip() or (any(part.names[len(row) :]) and any(row)):
            raise ValueError(
                f"{line}: the row has {len(row)} fields and the header {width}, split at {part.dialect.delimiter!r}: "
                "mend the row, or pass --header-line or --delimiter"
            )
        rows.append(row + [""] * (width - len(row)))
    return [pa.array([row[number] for row in rows], pa.string()) for number in range(width)]
