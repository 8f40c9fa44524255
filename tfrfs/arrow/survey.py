"""What a set of records holds, and the Arrow schema that follows from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import pyarrow as pa

from tfrfs.errors import ExampleError

VALUE_TYPES = {"bytes": pa.binary(), "float": pa.float32(), "int64": pa.int64()}
_LIST_MARK = "[]"
_FEW_CELLS = 1 << 26
_MOST_CELLS_PER_VALUE = 1000


class Key(NamedTuple):
    """A feature's name, and whether it is among the feature lists of a SequenceExample."""

    name: str
    is_list: bool

    @classmethod
    def of(cls, column: pa.Field) -> Self:
        """The feature that a column stands for. A list of lists is a feature list."""
        if is_list_type(column.type) and is_list_type(column.type.value_type):
            return cls(column.name.removesuffix(_LIST_MARK), True)
        return cls(column.name, False)


class Place(NamedTuple):
    """A record, by its file and its number there."""

    url: str
    record: int

    def __str__(self) -> str:
        return f"record {self.record}" + (f" of {self.url}" if self.url else "")


class FeatureSurvey(NamedTuple):
    """What is known of one feature, or of the steps of one feature list."""

    kinds: dict[str, Place]  # Where each kind was first seen.
    first: Place
    present: int  # The records that have the key.
    kindless: int  # The features, or steps, that have no kind.
    lengths: tuple[int, int] | None  # The fewest and most values, among those that have a kind.
    steps: tuple[int, int] | None  # The fewest and most steps of a feature list.

    @property
    def is_scalar(self) -> bool:
        """Whether there is exactly one value wherever there is a kind."""
        return self.lengths == (1, 1)

    def merge(self, later: "FeatureSurvey") -> "FeatureSurvey":
        """Combine this with the survey of later records."""
        return FeatureSurvey(
            self.kinds | later.kinds | self.kinds,
            self.first,
            self.present + later.present,
            self.kindless + later.kindless,
            _widest(self.lengths, later.lengths),
            _widest(self.steps, later.steps),
        )

    def kind(self, name: str) -> str | None:
        """The feature's kind, if any. Ints among floats count as floats, but no column could hold bytes and numbers."""
        if self.kinds.keys() == {"int64", "float"}:
            return "float"
        if len(self.kinds) > 1:
            (kind, first), (other, place), *_ = self.kinds.items()
            if "bytes" not in (kind, other):
                other, place = "bytes", self.kinds["bytes"]
            reason = f"holds {other} values, but {kind} values in {first}: leave it out with columns=, or read rows"
            raise ExampleError(reason, *place, name)
        return next(iter(self.kinds), None)


@dataclass
class Survey:
    """The features of some records. Surveys pickle, and those of separate shards merge."""

    records: int = 0
    features: dict[Key, FeatureSurvey] = field(default_factory=dict)
    partitions: Counter[str] = field(default_factory=Counter)  # The records below each key of a `key=value` folder.

    def merge(self, later: "Survey") -> Self:
        """Add the survey of later records to this one, and return this one."""
        self.records += later.records
        self.partitions.update(later.partitions)
        for key, found in later.features.items():
            self.features[key] = self.features[key].merge(found) if key in self.features else found
        return self

    def check_density(self) -> None:
        """Raise if a column for every feature would make a table out of all proportion to the records."""
        cells = self.records * len(self.features)
        if cells <= _FEW_CELLS or len(self.features) <= _MOST_CELLS_PER_VALUE:
            return
        if cells > _MOST_CELLS_PER_VALUE * (self.records + sum(found.present for found in self.features.values())):
            reason = (
                f"{self.records:,} records have {len(self.features):,} different features, so their table would be "
                "over 99.9% nulls: choose some with columns= or schema=, or read rows"
            )
            raise ExampleError(reason, next(reversed(self.features.values())).first.url)

    def column_name(self, key: Key) -> str:
        """A feature's own name, but `name[]` for a feature list that shares it with a feature or folder key."""
        is_shared = Key(key.name, False) in self.features or key.name in self.partitions
        marked = key.is_list and (is_shared or key.name.endswith(_LIST_MARK))
        return key.name + _LIST_MARK * marked

    def schema(self, columns: Sequence[str] | None = None, *, scalars: bool = False) -> pa.Schema:
        """A list column for each feature, sorted by name, then a string column for each folder key; or `columns`.

        With `scalars`, a feature that always has one value gets a plain column. A feature that never has a kind is a
        list of nulls.
        """
        keys = {self.column_name(key): key for key in sorted(self.features, key=lambda key: (key.is_list, key.name))}
        if len(keys) < len(self.features):
            raise ValueError(f"a feature whose name ends in {_LIST_MARK} clashes with a feature list: pass a schema")
        if columns is not None and not self.records:
            return pa.schema([(name, pa.list_(pa.null())) for name in columns])
        fields = []
        for name in {**keys, **self.partitions} if columns is None else columns:
            if name in self.partitions and not (name in keys and self.features[keys[name]].kinds):
                fields.append((name, pa.string()))
                continue
            if name not in keys:
                raise ValueError(
                    f"none of the {self.records:,} records scanned has the feature {name!r}: "
                    "check its name with `tfrfs schema`, or pass a schema if it is rare"
                )
            key = keys[name]
            found = self.features[key]
            values = VALUE_TYPES.get(found.kind(key.name) or "", pa.null())
            column = values if scalars and found.is_scalar and not key.is_list else pa.list_(values)
            fields.append((name, pa.list_(column) if key.is_list else column))
        return pa.schema(fields)


def feature_names(columns: Sequence[str]) -> list[str]:
    """Every feature name that these column names may stand for."""
    return list(dict.fromkeys([*columns, *(name.removesuffix(_LIST_MARK) for name in columns)]))


def is_list_type(type: pa.DataType) -> bool:
    """Whether this is any of Arrow's list types."""
    return isinstance(
        type, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def _widest(one: tuple[int, int] | None, other: tuple[int, int] | None) -> tuple[int, int] | None:
    return (min(one[0], other[0]), max(one[1], other[1])) if one and other else one or other
