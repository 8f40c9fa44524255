"""Examples for tests: strategies, a form that compares with `==`, and messages in every spelling protobuf allows."""

import struct

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from tfrfs.format.example import BytesList
from tfrfs.format.example_encoding import encode

KINDS = {pa.int64(): "int64", pa.float32(): "float", pa.binary(): "bytes"}

FEATURE = st.one_of(
    st.none(),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=60).map(lambda values: np.array(values, np.int64)),
    st.lists(st.floats(width=32), max_size=5).map(lambda values: np.array(values, np.float32)),
    st.lists(st.binary(max_size=200), max_size=3).map(BytesList),
)
FEATURES = st.dictionaries(st.text(max_size=4), FEATURE, max_size=4)
FEATURE_LISTS = st.dictionaries(st.text(max_size=4), st.lists(FEATURE, max_size=3), max_size=3)


def tagged(kind, values):
    return None if values is None else (kind, ["nan" if value != value else value for value in values])


def plain_feature(feature):
    if isinstance(feature, np.ndarray):
        return tagged({"int64": "int64", "float32": "float"}[feature.dtype.name], feature.tolist())
    assert feature is None or type(feature) is BytesList
    return tagged("bytes", feature)


def plain(features):
    return {name: plain_feature(feature) for name, feature in features.items()}


def plain_lists(lists):
    return {name: list(map(plain_feature, steps)) for name, steps in lists.items()}


def plain_record(context, lists):
    """A decoded record as `plain_rows` would give it: without the features that have no kind."""
    return {name: feature for name, feature in plain(context).items() if feature}, plain_lists(lists)


def plain_rows(table):
    """The context and feature lists of each row of a table of list columns."""
    rows = [({}, {}) for _ in range(table.num_rows)]
    for column, array in zip(table.schema, table.columns, strict=True):
        inner = column.type.value_type
        for (context, lists), values in zip(rows, array.to_pylist(), strict=True):
            if values is not None and pa.types.is_list(inner):
                lists[column.name.removesuffix("[]")] = [tagged(KINDS.get(inner.value_type), step) for step in values]
            elif values is not None:
                context[column.name] = tagged(KINDS[inner], values)
    return rows


def varint(number, padding=0):
    number &= 2**64 - 1
    size = min(10, max(1, -(-number.bit_length() // 7)) + padding)
    return bytes(number >> 7 * index & 0x7F | 0x80 * (index < size - 1) for index in range(size))


def field(number, body, padding=0):
    return varint(number << 3 | 2) + varint(len(body), padding) + body


def entry(key, value):
    return field(1, field(1, key) + field(2, value))


# TF-Ranking's ExampleListWithContext: any number of Examples in field 1, and one more in field 2.
RANKING_LISTS = [
    field(1, encode({"doc": "red", "rel": 1})) * 2 + field(2, encode({"query": "hat"})),
    field(1, encode({"doc": "red"})),
    field(2, encode({"query": "hat"})),
]


class Speller:
    """Makes random valid messages. With `odd`, some have split values or replaced kinds, which protobuf merges."""

    NAMES = (b"", b"a", b"ab", b"b", "é".encode(), b"long" * 40)

    def __init__(self, rng, odd=False):
        self.rng, self.odd = rng, odd

    def chance(self, probability):
        return self.rng.random() < probability

    def field(self, number, body):
        return field(number, body, self.rng.randint(1, 2) if self.chance(0.05) else 0)

    def number(self, kind):
        if kind == 2:
            return struct.pack("<f", self.rng.choice([0.5, -1e30, float("inf"), float("nan"), self.rng.random()]))
        return varint(self.rng.getrandbits(self.rng.choice([1, 7, 8, 14, 15, 22, 63, 64])), 3 * self.chance(0.05))

    def piece(self, kind):
        count = self.rng.choice([0, 1, 1, 2, 5, 40])
        if kind == 1:
            return self.field(1, self.rng.randbytes(count * 4))
        if self.chance(0.3):
            return {2: b"\x0d", 3: b"\x08"}[kind] + self.number(kind)
        return self.field(1, b"".join(self.number(kind) for _ in range(count)))

    def feature(self, kind):
        if self.chance(0.1):
            return b""
        before = self.feature(self.rng.randint(1, 3)) if self.odd and self.chance(0.05) else b""
        return before + self.field(kind, b"".join(self.piece(kind) for _ in range(self.rng.choice([0, 1, 1, 1, 3]))))

    def entry(self, section):
        name = self.rng.choice(self.NAMES)
        kind = (self.NAMES.index(name) + section) % 3 + 1

        def value():
            if section == 1:
                return self.feature(kind)
            return b"".join(self.field(1, self.feature(kind)) for _ in range(self.rng.randint(0, 3)))

        parts = [self.field(1, name)] * (bool(name) or self.chance(0.5))
        for _ in range(0 if self.chance(0.05) else 2 if self.odd and self.chance(0.05) else 1):
            parts.insert(self.rng.randint(0, len(parts)), self.field(2, value()))
        return self.field(1, b"".join(parts))

    def record(self):
        sections = self.rng.choice([[], [1], [1], [1], [1, 1], [1, 2], [2, 1], [2], [2, 1, 2]])
        return b"".join(
            self.field(section, b"".join(self.entry(section) for _ in range(self.rng.randint(0, 4))))
            for section in sections
        )

    def mutated(self):
        record = bytearray(self.record())
        for _ in range(self.rng.randint(1, 2)):
            position = self.rng.randint(0, len(record))
            byte = self.rng.choice([0, 1, 8, 0x0A, 0x0D, 0x12, 0x1A, 0x7F, 0x80, 0xFF, self.rng.getrandbits(8)])
            removed, added = self.rng.choice([(1, 1), (1, 1), (1, 1), (1, 1), (0, 1), (1, 0), (11, 11), (10**6, 0)])
            record[position : position + removed] = [byte] * added
        return bytes(record)
