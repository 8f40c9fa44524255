"""CSV and TSV. Arrow's reader takes clean chunks, and Python's the odd ones, and finds the line of a fault."""

import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tfrfs.arrow.columns import first_misfit
from tfrfs.arrow.text.chunks import Chunk, Line, read_chunks
from tfrfs.arrow.text.conversion import Conversion, TextOptions, arrow_file, encode_columns, misfit
from tfrfs.format.frames import LARGEST_RECORD, Block
from tfrfs.read.listing import Entry

_DELIMITERS = ",\t;|"
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_MARKERS = "|".join(map(re.escape, filter(None, _MISSING)))
_TRUE = ["true", "True", "TRUE"]
_TOP = str(2**63 - 1)
_NINETEEN_DIGITS = (
    f"{_TOP[:at]}[{int(not at)}-{int(digit) - 1}][0-9]{{{18 - at}}}" for at, digit in enumerate(_TOP) if digit != "0"
)
# A leading zero or plus marks a code, and so does a size past int64.
_INT = rf"-?(?:0|[1-9][0-9]{{0,17}}|{'|'.join(_NINETEEN_DIGITS)}|{_TOP})|-{2**63}"
_FRACTION = r"[-+]?(?:(?:(?:0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?:0|[1-9][0-9]*)[eE][-+]?[0-9]+)"
_NOT_FINITE = "-?(?:nan|NaN|NAN)|[-+]?(?:inf|Inf|INF|Infinity|infinity)"
_BOOL = "true|True|TRUE|false|False|FALSE"
_NUMERIC_LOOK = re.compile(r"\s*[-+]?[\d\s',]*[.,]?[\d,]*\d\s*")
_SAMPLE = 32
_SAMPLE_SIZE = 64 << 10


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool  # Whether spaces follow each delimiter, as in `a, b, c`.

    def rows(self, chunk: Chunk) -> Generator[tuple[Line, list[str]], None, None]:
        """Each row that is not blank, and the line where it starts."""
        reader = csv.reader(
            io.TextIOWrapper(io.BytesIO(chunk.data), "utf-8", "replace", newline=""),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
        )
        offset = 0
        for row in reader:
            if "".join(row).strip(" \t"):
                yield chunk.line(offset), row
            offset = reader.line_num

    def rows_end(self, chunk: Chunk) -> int:
        """Both readers let a stray quote swallow the rows that follow it, so quotes are checked here."""
        if not self.quoted or b'"' not in chunk.data:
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


class _Part(NamedTuple):
    chunk: Chunk
    dialect: _Dialect
    names: list[str]

    def line(self, row: int) -> Line:
        return next(itertools.islice(self.dialect.rows(self.chunk), row, None))[0]


@dataclass
class _Column:
    """What a column holds."""

    kinds: set[str] = field(default_factory=set)
    looks_numeric: bool = False
    has_markers: bool = False  # Such as NA.
    first_text: Callable[[], tuple[Line, str]] | None = None


class _Survey(NamedTuple):
    columns: dict[str, _Column]
    blank_rows: int


class CsvConversion(Conversion[_Part, _Survey]):
    def __init__(self, options: TextOptions, note: Callable[[str], object]) -> None:
        super().__init__(options, note)
        csv.field_size_limit(LARGEST_RECORD)
        fraction = _FRACTION.replace(r"\.", ",") if options.decimal_comma else _FRACTION
        self._patterns = {"int": _INT, "float": f"{_INT}|{fraction}|{_NOT_FINITE}", "bool": _BOOL}
        self._types: dict[str, str] = {}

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
        cells, blank_rows = _read(part)
        columns = {}
        for number, (name, values) in enumerate(zip(part.names, cells, strict=True)):
            if name:
                columns[name] = _Column() if name in self.options.types else self._survey(part, values)
            elif len(filled := pc.indices_nonzero(pc.binary_length(pc.ascii_trim(values, " \t")))):
                raise ValueError(
                    f"{part.line(filled[0].as_py())}: column {number + 1} has a value, but no name in the header: "
                    "name it, or pass --header-line if the header is further down"
                )
        return _Survey(columns, blank_rows)

    def settle(self, surveys: Iterable[_Survey]) -> Mapping[str, str]:
        columns: dict[str, _Column] = {}
        texts, blank_rows = {}, 0
        for survey in surveys:
            blank_rows += survey.blank_rows
            for name, found in survey.columns.items():
                column = columns.setdefault(name, _Column())
                column.kinds |= found.kinds
                column.looks_numeric |= found.looks_numeric
                column.has_markers |= found.has_markers
                if found.first_text and name not in texts:
                    texts[name] = found.first_text()
        for name, column in columns.items():
            kind = next(iter(column.kinds)) if len(column.kinds) == 1 else "text"
            self._types[name] = self.options.types.get(name, "float" if column.kinds == {"int", "float"} else kind)
            if self._types[name] == "text" and name in texts and column.looks_numeric:
                line, text = texts[name]
                advice = ": for a number, pass --decimal-comma" * bool(re.fullmatch(r"-?\d+,\d+", text))
                self.note(f"{line}: column {name!r} is kept as text, since it holds {text[:40]!r}{advice}")
        if marked := [name for name, column in columns.items() if column.has_markers and self._types[name] != "text"]:
            self.note(f"NA, null and the like are left out as missing values: {', '.join(marked)}")
        if blank_rows:
            self.note(f"rows with no values are left out: {blank_rows:,}")
        return self._types

    def encode(self, part: _Part) -> list[Block]:
        columns = {}
        for name, values in zip(part.names, _read(part)[0], strict=True):
            if name:
                attempt = functools.partial(self._typed, name)
                try:
                    columns[name] = attempt(values)
                except ValueError as error:
                    row, reason = first_misfit(attempt, values, error)
                    raise misfit(part.line(row), name, reason) from None
        return encode_columns(columns)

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
        numbers = [
            name for at, name in enumerate(names) if re.fullmatch(_FRACTION if at else rf"\d+|{_FRACTION}", name)
        ]
        if numbers and not is_counted and not self.options.header_line:
            raise ValueError(
                f"{line}: {numbers[0]} looks like a value, and not a column's name: pass --names if there is no "
                f"header, or --header-line {line.number} if this is one"
            )
        if len(names) > 1 and not names[0] and names[1] and "index" not in names:  # As pandas and R write row names.
            names[0] = "index"
        return _checked_names(names, line)

    def _survey(self, part: _Part, values: pa.Array) -> _Column:
        # One match over the joined column is several times faster than one for each cell. UTF-8 has no byte 0xFF.
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values.view(pa.binary())), b"\xff")

        def fits(pattern: str) -> bool:
            return bool(pc.match_substring_regex(joined, rf"^{pattern}(?:\xff{pattern})*$")[0].as_py())

        if fits(_cell("")):
            return _Column()
        for kind, pattern in self._patterns.items():
            if fits(_cell(f"{pattern}|{_MARKERS}")):
                kinds = set() if fits(_cell(_MARKERS)) else {kind}
                return _Column(kinds, bool(kinds - {"bool"}), not fits(_cell(pattern)))

        def first_text() -> tuple[Line, str]:
            is_number = pc.match_substring_regex(values, f"^{_cell(self._patterns['float'] + '|' + _MARKERS)}$")
            row = pc.index(is_number, False).as_py()
            return part.line(row), values[row].as_py()

        sample = [text for text in values[:_SAMPLE].to_pylist() if text]
        numeric = sum(len(text) < 100 and bool(_NUMERIC_LOOK.fullmatch(text)) for text in sample)
        return _Column({"text"}, 2 * numeric >= len(sample) > 0, first_text=first_text)

    def _typed(self, name: str, texts: pa.Array) -> pa.Array:
        kind = self._types[name]
        if kind in ("text", "json"):
            return texts
        if kind != "bool" and name not in self.options.types and not self.options.decimal_comma:
            try:
                return self._numbers(name, texts)
            except pa.ArrowInvalid:  # Some cell is empty, or padded.
                pass
        texts = pc.ascii_trim(texts, " \t")
        is_missing = pc.is_in(texts, pa.array(_MISSING))
        if kind == "bool":
            return pc.if_else(is_missing, None, pc.is_in(texts, pa.array(_TRUE)))
        texts = pc.if_else(is_missing, None, texts)
        if self.options.decimal_comma:  # A point then groups thousands, and must not pass for a decimal mark.
            texts = pc.replace_substring(pc.replace_substring(texts, ".", "'"), ",", ".")
        if kind == "int" and name in self.options.types:
            texts = pc.replace_substring_regex(texts, r"^\+?(-?[0-9]+)(?:\.0*)?$", r"\1")
        return self._numbers(name, texts)

    def _numbers(self, name: str, texts: pa.Array) -> pa.Array:
        if self._types[name] == "int":
            return texts.cast(pa.int64())
        doubles = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
        floats = self.narrow(name, doubles, lambda row: str(texts[row]))
        return pa.array(floats, mask=texts.is_null().to_numpy(zero_copy_only=False) if texts.null_count else None)


def _cell(pattern: str) -> str:
    """A cell that is empty or matches, between any spaces."""
    return rf"[ \t]*(?:{pattern})?[ \t]*"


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


def _read(part: _Part) -> tuple[list[pa.Array], int]:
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
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=quoted and '"', newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _read_with_python(part: _Part) -> list[pa.Array]:
    part.chunk.require_utf8()
    rows, width = [], len(part.names)
    for line, row in part.dialect.rows(part.chunk):
        if "".join(row[width:]).strip() or any(part.names[len(row) :]):
            raise ValueError(
                f"{line}: the row has {len(row)} fields and the header {width}, split at {part.dialect.delimiter!r}: "
                "mend the row, or pass --header-line or --delimiter"
            )
        rows.append(row + [""] * (width - len(row)))
    return [pa.array([row[number] for row in rows], pa.string()) for number in range(width)]
