"""`tf.train.Example` and `SequenceExample` records, to and from Python values."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tfrfs.errors import ExampleError
from tfrfs.format.example_messages import sequence_example_class
from tfrfs.format.floats import LARGEST_EXACT, narrow_floats, require_exact
from tfrfs.format.frames import Buffer


class BytesList(list[bytes]):
    """The values of a bytes feature: a list that keeps its kind even when it is empty."""

    __slots__ = ()


Feature: TypeAlias = NDArray[np.int64] | NDArray[np.float32] | BytesList | None
Features: TypeAlias = dict[str, Feature]
FeatureLists: TypeAlias = dict[str, list[Feature]]

_INT64 = range(-(2**63), 2**63)
_STRINGS = (bytes, str, bytearray, memoryview)


def encode(features: Mapping[str, object]) -> bytes:
    """Serialize an Example. Equal features give equal bytes, in whatever order they come.

    A value is an int, bool, float, str or bytes, a list of one of those, or an array, which is flattened in row-major
    order. A list of ints and floats is stored as floats, and text as UTF-8. `None` and a bare `[]` give a feature with
    no kind. Floats are rounded to 32 bits, except those from 2**24 to 2**63 in size, which may be ids or time stamps
    and must fit exactly. A value that does not fit raises `TypeError` or `ValueError`, naming its feature.
    """
    message = sequence_example_class()()
    _set_entries(message.features, features, _set_feature)
    record: bytes = message.SerializeToString()
    return record


def encode_sequence(context: Mapping[str, object], feature_lists: Mapping[str, Iterable[object]]) -> bytes:
    """Serialize a SequenceExample. Each feature list holds one value a step, of any type that `encode` takes."""
    message = sequence_example_class()()
    _set_entries(message.features, context, _set_feature)
    _set_entries(message.feature_lists, feature_lists, _set_steps)
    record: bytes = message.SerializeToString()
    return record


def decode(record: Buffer) -> Features:
    """Parse an Example, or raise `ExampleError` if the record is anything else.

    A feature is an int64 array, a float32 array or a list of bytes, however many values it has, or `None` if it has
    no kind.
    """
    message = _parse(record, "an Example")
    if message.HasField("feature_lists"):
        raise ExampleError("not an Example: it has the feature lists of a SequenceExample, so use decode_sequence")
    return _features_of(message)


def decode_sequence(record: Buffer) -> tuple[Features, FeatureLists]:
    """Parse a SequenceExample into its context and its feature lists, each a list of features as `decode` gives them.

    An Example has the same bytes as a SequenceExample with only a context, so it parses too.
    """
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


def _parse(record: Buffer, expected: str) -> Any:
    message = sequence_example_class()()
    if not isinstance(record, bytes):
        record = record_bytes(record)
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


def _set_entries(section: Any, values: Mapping[str, Any], set_value: Callable[[Any, Any], None]) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"features must be a mapping from names to values, not {type(values).__name__}")
    for name in values:
        if not isinstance(name, str):
            raise TypeError(f"feature {name!r}: a name must be a str")
    section.SetInParent()
    add = section.entries.add
    for name in sorted(values):
        try:
            set_value(add(key=name).value, values[name])
        except (TypeError, ValueError) as error:
            raise _located(error, f"feature {name!r}") from None


def _set_steps(feature_list: Any, steps: Any) -> None:
    if isinstance(steps, _STRINGS) or not (isinstance(steps, Sequence) or hasattr(steps, "__array__")):
        raise TypeError(f"a feature list must be a list or array of steps, not {type(steps).__name__}")
    feature_list.SetInParent()
    add, kinds, number = feature_list.steps.add, set(), 0
    try:
        for number, step in enumerate(steps):  # noqa: B007
            _set_feature(feature := add(), step)
            kinds.add(feature.WhichOneof("kind"))
        # TensorFlow parses only steps of one kind. An array keeps its type, but a Python 0 may well mean 0.0.
        if "int64_list" in kinds and "float_list" in kinds:
            for number, (feature, step) in enumerate(zip(feature_list.steps, steps, strict=True)):  # noqa: B007
                if feature.HasField("int64_list") and not hasattr(step, "__array__"):
                    _set_ints_and_floats(feature, feature.int64_list.value[:])
    except (TypeError, ValueError) as error:
        raise _located(error, f"step {number}") from None


def _located(error: Exception, place: str) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{place}: {error}")


def _set_feature(feature: Any, value: Any) -> None:
    # The commonest scalars come first, since the general path costs three times as much.
    exact = type(value)
    if exact is int and value in _INT64:
        feature.int64_list.value.append(value)
    elif exact is float and abs(value) <= LARGEST_EXACT:
        feature.float_list.value.append(value)
    elif exact is bytes or exact is str:
        feature.bytes_list.value.append(value.encode() if exact is str else value)
    elif value is None:
        feature.SetInParent()
    elif isinstance(value, list | tuple | range):
        _set_list(feature, value)
    elif hasattr(value, "__array__") and not isinstance(value, _STRINGS):
        _set_array(feature, np.asanyarray(value))
    else:
        _set_list(feature, [value])


def _set_list(feature: Any, values: Sequence[Any]) -> None:
    types = set(map(type, values))
    setters = {_set_ints} if types == {int} else set(map(_setter_for, types))
    if len(setters) > 1 and _set_strings not in setters:
        setters = {_set_ints_and_floats}
    if len(setters) > 1:
        names = " and ".join(sorted(item.__name__ for item in types))
        raise TypeError(f"a feature holds one kind of value, but this list mixes {names}")
    if setters:
        setters.pop()(feature, values)
    elif isinstance(values, BytesList):
        _set_strings(feature, values)
    else:
        feature.SetInParent()


def _set_array(feature: Any, array: NDArray[Any]) -> None:
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise ValueError("a feature cannot hold masked values")
    values, kind = np.asarray(array).ravel(), array.dtype.kind
    if kind == "f":
        _set_floats(feature, values)
    elif kind in "biu":
        _set_ints(feature, (values.astype(np.uint8) if kind == "b" else values).tolist())
    elif kind in "SU":
        _set_strings(feature, values.tolist())
    elif kind in "OT":
        _set_list(feature, BytesList(values.tolist()) if kind == "T" else values.tolist())
    else:
        raise TypeError(f"an Example cannot hold values of type {array.dtype}")


@functools.lru_cache
def _setter_for(item: type) -> Callable[[Any, Any], None]:
    if issubclass(item, _STRINGS):
        return _set_strings
    if issubclass(item, float | np.floating):
        return _set_floats
    if issubclass(item, int | np.integer | np.bool_) and not issubclass(item, np.timedelta64):
        return _set_int_likes
    raise TypeError(f"values must be ints, floats, str or bytes, not {item.__name__}")


def _set_ints(feature: Any, values: Sequence[Any]) -> None:
    feature.int64_list.SetInParent()
    try:
        feature.int64_list.value.extend(values)
    except ValueError:
        raise ValueError("an integer is outside the range of int64") from None


def _set_int_likes(feature: Any, values: Sequence[Any]) -> None:
    _set_ints(feature, list(map(int, values)))  # Protobuf refuses bools.


def _set_floats(feature: Any, values: Any) -> None:
    feature.float_list.SetInParent()
    feature.float_list.value.extend(narrow_floats(np.asarray(values)).tolist())


def _set_ints_and_floats(feature: Any, values: Sequence[Any]) -> None:
    ints = [int(value) for value in values if not isinstance(value, float | np.floating)]
    require_exact(number for number in ints if abs(number) > LARGEST_EXACT)
    _set_floats(feature, list(map(float, values)))


def _set_strings(feature: Any, values: Sequence[Any]) -> None:
    feature.bytes_list.SetInParent()
    feature.bytes_list.value.extend([value.encode() if isinstance(value, str) else bytes(value) for value in values])
