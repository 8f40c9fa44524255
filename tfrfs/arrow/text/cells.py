"""What the strings in a column of CSV stand for."""

import contextlib
import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N"]
_MARKERS = "|".join(map(re.escape, filter(None, _MISSING)))
_TOP = str(2**63 - 1)
_NINETEEN_DIGITS = (
    f"{_TOP[:at]}[{int(not at)}-{int(digit) - 1}][0-9]{{{18 - at}}}" for at, digit in enumerate(_TOP) if digit != "0"
)
# A leading zero or plus marks a code, and so does a size past int64.
_INT = rf"-?(?:0|[1-9][0-9]{{0,17}}|{'|'.join(_NINETEEN_DIGITS)}|{_TOP})|-{2**63}"
FRACTION = r"[-+]?(?:(?:(?:0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|(?:0|[1-9][0-9]*)[eE][-+]?[0-9]+)"
_NOT_FINITE = "-?(?:nan|NaN|NAN)|[-+]?(?:inf|Inf|INF|Infinity|infinity)"
_BOOL = "true|True|TRUE|false|False|FALSE"
_NUMERIC_LOOK = re.compile(r"\s*[-+]?[\d\s',]*[.,]?[\d,]*\d\s*")
_SAMPLE = 32


@dataclass
class Findings:
    """What a column holds. Its `kinds` are among "int", "float", "bool" and "text"."""

    kinds: set[str] = field(default_factory=set)
    looks_numeric: bool = False
    has_markers: bool = False  # Such as NA.

    def add(self, other: "Findings") -> None:
        self.kinds |= other.kinds
        self.looks_numeric |= other.looks_numeric
        self.has_markers |= other.has_markers

    @property
    def kind(self) -> str:
        return "float" if self.kinds == {"int", "float"} else min(self.kinds) if len(self.kinds) == 1 else "text"


class Cells:
    """Some rows of one column."""

    def __init__(self, texts: pa.Array, decimal_comma: bool) -> None:
        self.texts, self._decimal_comma = texts, decimal_comma
        fraction = FRACTION.replace(r"\.", ",") if decimal_comma else FRACTION
        self._patterns = {"int": _INT, "float": f"{_INT}|{fraction}|{_NOT_FINITE}", "bool": _BOOL}
        self._number = _cell(f"{self._patterns['float']}|{_MARKERS}")
        first = texts[0].as_py() if len(texts) else ""
        self._starts_with_text = not re.fullmatch(f"{self._number}|{_cell(_BOOL)}", first)
        self._numbers = None if self._starts_with_text else _plain_numbers(texts, allow_point=not decimal_comma)

    def survey(self) -> Findings:
        if self._numbers is not None:
            return Findings({"int" if self._numbers.type == pa.int64() else "float"}, True)
        if not self._starts_with_text and (found := self._survey_by_patterns()):
            return found
        sample = [text for text in self.texts[:_SAMPLE].to_pylist() if text]
        numeric = sum(len(text) < 100 and bool(_NUMERIC_LOOK.fullmatch(text)) for text in sample)
        return Findings({"text"}, 2 * numeric >= len(sample) > 0)

    def first_text(self) -> int:
        """The first row that holds no number."""
        return (
            0
            if self._starts_with_text
            else pc.index(pc.match_substring_regex(self.texts, f"^{self._number}$"), False).as_py()
        )

    def parsed(self, kind: str) -> pa.Array:
        """As int64, float64 or bool. Raises `ValueError` if one is not of that kind."""
        type = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}[kind]
        if self._numbers is not None and self._numbers.type == type:
            return self._numbers
        texts = pc.ascii_trim(self.texts, " \t")
        texts = pc.if_else(pc.is_in(texts, pa.array(_MISSING)), None, texts)
        if self._decimal_comma:  # A point then groups thousands, and must not pass for a decimal mark.
            texts = pc.replace_substring(pc.replace_substring(texts, ".", "'"), ",", ".")
        if kind == "int" and not pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))).as_py():
            texts = pc.replace_substring_regex(texts, r"^\+?(-?[0-9]+)(?:\.0*)?$", r"\1")
        return texts.cast(type)

    def _survey_by_patterns(self) -> Findings | None:
        # One match over the joined column is several times faster than one for each cell. UTF-8 has no byte 0xFF.
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(self.texts)], self.texts.view(pa.binary())), b"\xff")

        def fits(pattern: str) -> bool:
            return bool(pc.match_substring_regex(joined, rf"^{_cell(pattern)}(?:\xff{_cell(pattern)})*$")[0].as_py())

        if fits(_MARKERS):
            return Findings(has_markers=not fits(""))
        for kind, pattern in self._patterns.items():
            if (is_bare := fits(pattern)) or fits(f"{pattern}|{_MARKERS}"):
                return Findings({kind}, kind != "bool", not is_bare)
        return None


def _cell(pattern: str) -> str:
    """A cell that is empty or matches, between any spaces."""
    return rf"[ \t]*(?:{pattern})?[ \t]*"


def _plain_numbers(texts: pa.Array, allow_point: bool) -> pa.Array | None:
    """The usual column, of bare numbers and empty cells, which needs no patterns. None for any other."""
    _, offsets, content = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    if bounds[0] == bounds[-1]:
        return None
    data = np.frombuffer(content, np.uint8, bounds[-1])
    is_filled = bounds[1:] > bounds[:-1]
    starts, stops = bounds[:-1][is_filled], bounds[1:][is_filled]
    starts = starts + (data[starts] == ord("-"))
    first, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
    is_code = (first == ord("0")) & (stops - starts > 1) & (second != ord("."))
    is_whole = data.max() <= ord("9") and not (data == ord(".")).any()
    if is_code.any() or (first - np.uint8(ord("0")) > 9).any() or not (is_whole or allow_point):
        return None
    filled = pa.py_buffer(np.packbits(np.pad(is_filled, (texts.offset, 0)), bitorder="little"))
    texts = pa.Array.from_buffers(texts.type, len(texts), [filled, offsets, content], offset=texts.offset)
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = texts.cast(pa.int64() if is_whole else pa.float64())
        return numbers if is_whole or pc.max(pc.abs(numbers)).as_py() < 1e18 else None
    return None
