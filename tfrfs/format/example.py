"""`tf.train.Example` and `SequenceExample` records as Python values."""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tfrfs.errors import ExampleError
from tfrfs.format.example_messages import sequence_example_class
from tfrfs.format.frames import Buffer
from tfrfs.format.kernels.deferred import Deferred


class BytesList(list[bytes]):
    """The values of a bytes feature: a list that keeps its kind even when it is empty."""

    __slots__ = ()


Feature: TypeAlias = NDArray[np.int64] | NDArray[np.float32] | BytesList | None
Features: TypeAlias = dict[str, Feature]
FeatureLists: TypeAlias = dict[str, list[Feature]]

# It takes the regular records. Protobuf gives the same results for those, and judges all the others.
_filler = Deferred(lambda rows: rows.row_filler(BytesList))


def decode(record: Buffer) -> Features:
    """Parse an Example, or raise `ExampleError` if the record is anything else.

    A feature is an int64 array, a float32 array or a list of bytes, however many values it has, or `None` if it has
    no kind.
    """
    if type(record) is not bytes:
        record = record_bytes(record)
    features: Features = {}
    if (fill := _filler.loaded or _filler.count_call()) and fill(id(record), id(features), 0):
        return features
    message = _parse(record, "an Example")
    if message.HasField("feature_lists"):
        raise ExampleError("not an Example: it has the feature lists of a SequenceExample, so use decode_sequence")
    return _features_of(message)


def decode_sequence(record: Buffer) -> tuple[Features, FeatureLists]:
    """Parse a SequenceExample into its context and its feature lists, each a list of features as `decode` gives them.

    An Example has the same bytes as a SequenceExample with only a context, so it parses too.
    """
    if type(record) is not bytes:
        record = record_bytes(record)
    features: Features = {}
    lists: FeatureLists = {}
    if (fill := _filler.loaded or _filler.count_call()) and fill(id(record), id(features), id(lists)):
        return features, lists
    message = _parse(record, "an Example or SequenceExample")
    lists = {entry.key: list(map(_values_of, entry.value.steps)) for entry in message.feature_lists.entries}
    if "\n" in "".join(lists):
        _refuse_nested_examples(message.feature_lists)
    return _features_of(message), lists


def record_bytes(record: Buffer) -> bytes:
    """A copy of any buffer that holds a record."""
    view = memoryview(record)
    if view.format == "O":  # Its bytes are only the addresses of objects.
        raise TypeError(f"a record must be bytes, not {type(record).__name__}: for a tensor, pass its .numpy()")
    return view.tobytes()


def _parse(record: bytes, expected: str) -> Any:
    message = sequence_example_class()()
    try:
        message.MergeFromString(record)
    except (_protobuf_error(), UnicodeDecodeError):
        raise ExampleError(f"not {expected}: its bytes do not parse as one") from None
    # Protobuf sets aside the fields that it does not know, so almost any message parses without an error.
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        other = "a TensorBoard event" if record.startswith(b"\x09") else "another kind of message"
        raise ExampleError(f"not {expected}: it has unknown fields, and may be {other}")
    return message


@functools.cache
def _protobuf_error() -> type[Exception]:
    from google.protobuf.message import DecodeError

    return DecodeError


def _features_of(message: Any) -> Features:
    features = {entry.key: _values_of(entry.value) for entry in message.features.entries}
    if "\n" in "".join(features):
        _refuse_nested_examples(message.features)
    return features


def _refuse_nested_examples(section: Any) -> None:
    """An Example one level too deep parses too: each of its entries, whose first byte is 0x0A, passes for a name."""
    if any(entry.key.startswith("\n") and not entry.HasField("value") for entry in section.entries):
        raise ExampleError(
            "not an Example or SequenceExample: it holds Examples, as TF-Ranking's ExampleListWithContext does, "
            "so parse it with its own message class"
        )


def _values_of(feature: Any) -> Feature:
    kind = feature.WhichOneof("kind")
    if kind == "int64_list":
        return _array_of(feature.int64_list.value, np.int64)
    if kind == "float_list":
        return _array_of(feature.float_list.value, np.float32)
    return BytesList(feature.bytes_list.value[:]) if kind else None


def _array_of(numbers: Any, dtype: type[np.generic]) -> NDArray[Any]:
    # Protobuf's own conversion is quick for each value, but slow to start.
    return np.array(numbers[:] if len(numbers) < 48 else numbers, dtype)
