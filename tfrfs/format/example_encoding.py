"""Python values as `tf.train.Example` and `SequenceExample` records.

The wire format is written directly, since filling protobuf's messages takes several times as long.
"""

import contextlib
import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tfrfs.format.example import BytesList
from tfrfs.format.example_messages import int64_list_class
from tfrfs.format.floats import LARGEST_EXACT, narrow_floats, require_exact
from tfrfs.format.frames import LARGEST_RECORD, Buffer
from tfrfs.format.kernels.deferred import Deferred
from tfrfs.format.kernels.wire import FIELD_1, FIELD_2, FIELD_3

# A message: the tags of fields that each hold only the next, and what the innermost holds.
Nested: TypeAlias = tuple[bytes, Buffer]

_FIRST, _SECOND = bytes([FIELD_1]), bytes([FIELD_2])
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = _FIRST, _SECOND, bytes([FIELD_3])
_ONE_STRING, _PACKED_FLOATS, _PACKED_INTS = (kind + _FIRST for kind in (_BYTES_LIST, _FLOAT_LIST, _INT64_LIST))
_NESTINGS = b"", _BYTES_LIST, _FLOAT_LIST, _INT64_LIST, _ONE_STRING, _PACKED_FLOATS, _PACKED_INTS
_NO_KIND: Nested = b"", b""

_STRINGS = (bytes, str, bytearray, memoryview)
_SCALARS = {int, float, bytes, str}
_FLOAT32 = np.dtype("<f4")
_LISTS = (list, tuple, range)
_MOST_HEADS = 512
_FEW = 8  # Up to this many integers are quicker one by one than in an array.
_OUTSIDE_INT64 = "an integer is outside the range of int64"

_pack_float = struct.Struct("<f").pack
_varints = Deferred(lambda rows: rows.varint_packer())


def encode(features: Mapping[str, object]) -> bytes:
    """Serialize an Example. Equal features give equal bytes, in whatever order they come.

    A value is an int, bool, float, str or bytes, a list of one of those, or an array, which is flattened in row-major
    order. A list of ints and floats is stored as floats, and text as UTF-8. `None` and a bare `[]` give a feature with
    no kind. Floats are rounded to 32 bits, except those from 2**24 to 2**63 in size, which may be ids or time stamps
    and must fit exactly. A value that does not fit raises `TypeError` or `ValueError`, naming its feature.
    """
    return b"".join(_section(_FIRST, features, _feature))


def encode_sequence(context: Mapping[str, object], feature_lists: Mapping[str, Iterable[object]]) -> bytes:
    """Serialize a SequenceExample. Each feature list holds one value a step, of any type that `encode` takes."""
    return b"".join(_section(_FIRST, context, _feature) + _section(_SECOND, feature_lists, _steps))


def _section(tag: bytes, values: Mapping[str, Any], message_of: Callable[[Any], Nested]) -> list[Buffer]:
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(f"features must be a mapping from names to values, not {type(values).__name__}")
    pieces: list[Buffer] = [b""]
    entries, takes_scalars = _entries(tuple(values)), message_of is _feature
    try:
        for name, int_heads, float_head, string_heads, heads in entries:
            value = values[name]
            exact = takes_scalars and type(value)
            # The commonest values are spelled out, as a call for each would take half as long again.
            if exact is int:
                pieces += int_heads[len(content := _varint(value))], content
            elif exact is float and abs(value) <= LARGEST_EXACT:
                pieces += float_head, _pack_float(value)
            elif exact is str:
                pieces += string_heads[len(content := value.encode())], content
            else:
                tags, nested = message_of(value)
                pieces += heads[tags][len(nested)], nested
    except (TypeError, ValueError) as error:
        raise _located(error, f"feature {name!r}") from None
    pieces[0] = _head(tag, sum(map(len, pieces)))
    return pieces


def _steps(steps: Any) -> Nested:
    if isinstance(steps, _STRINGS) or not (isinstance(steps, Sequence) or hasattr(steps, "__array__")):
        raise TypeError(f"a feature list must be a list or array of steps, not {type(steps).__name__}")
    features, number = [], 0
    try:
        for number, step in enumerate(steps):  # noqa: B007
            features.append(_feature(step))
        # TensorFlow parses only steps of one kind. An array keeps its type, but a Python 0 may well mean 0.0.
        if {_INT64_LIST, _FLOAT_LIST} <= {tags[:1] for tags, _ in features}:
            for number, step in enumerate(steps):
                if features[number][0].startswith(_INT64_LIST) and not hasattr(step, "__array__"):
                    features[number] = _ints_and_floats(step if isinstance(step, _LISTS) else [step])
    except (TypeError, ValueError) as error:
        raise _located(error, f"step {number}") from None
    return b"", b"".join([_head(_FIRST + tags, len(content)) + content for tags, content in features])


def _located(error: Exception, place: str) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{place}: {error}")


def _feature(value: Any) -> Nested:
    exact = type(value)
    if exact is np.ndarray:
        return _array(value)
    if exact is int:
        return _PACKED_INTS, _varint(value)
    if exact is float and -LARGEST_EXACT <= value <= LARGEST_EXACT:
        return _PACKED_FLOATS, _pack_float(value)
    if exact is bytes:
        return _ONE_STRING, value
    if exact is str:
        return _ONE_STRING, value.encode()
    if isinstance(value, _LISTS):
        return _feature(value[0]) if len(value) == 1 and type(value[0]) in _SCALARS else _list(value)
    if value is None:
        return _NO_KIND
    if not hasattr(value, "__array__") or isinstance(value, _STRINGS):
        return _list([value])
    if type(array := np.asanyarray(value)) is not np.ndarray and np.ma.is_masked(array):
        raise ValueError("a feature cannot hold masked values")
    return _array(np.asarray(array))


def _list(values: Sequence[Any]) -> Nested:
    if len(values) > _FEW and isinstance(values[0], int | np.integer):
        with contextlib.suppress(struct.error, TypeError):  # Packing finds other types sooner than a look at each does.
            return _int_array(np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64))
    types = set(map(type, values))
    if types == {str} or types == {bytes}:
        return _byte_strings(list(map(str.encode, values)) if str in types else values)
    encoders = set(map(_encoder_for, types))
    if len(encoders) > 1 and _strings in encoders:
        names = " and ".join(sorted(item.__name__ for item in types))
        raise TypeError(f"a feature holds one kind of value, but this list mixes {names}")
    if len(encoders) > 1:
        return _ints_and_floats(values)
    if encoders:
        return encoders.pop()(values)
    return _strings(values) if isinstance(values, BytesList) else _NO_KIND


def _array(array: NDArray[Any]) -> Nested:
    if array.dtype is _FLOAT32 and array.size:
        return _PACKED_FLOATS, array.tobytes()
    kind = array.dtype.kind
    if kind == "i" and array.size == 1:
        return _PACKED_INTS, _varint(array.item())
    values = array.ravel()
    if kind == "f":
        return _float_array(values)
    if kind in "biu":
        return _int_array(values) if len(values) > _FEW else _ints(values.tolist())
    if kind in "SU":
        return _strings(values.tolist())
    if kind in "OT":
        return _list(BytesList(values.tolist()) if kind == "T" else values.tolist())
    raise TypeError(f"an Example cannot hold values of type {array.dtype}")


@functools.lru_cache
def _encoder_for(item: type) -> Callable[[Sequence[Any]], Nested]:
    if issubclass(item, _STRINGS):
        return _strings
    if issubclass(item, float):
        return _floats
    if issubclass(item, np.floating):
        return _numpy_floats
    if issubclass(item, int | np.integer | np.bool_) and not issubclass(item, np.timedelta64):
        return _ints
    raise TypeError(f"values must be ints, floats, str or bytes, not {item.__name__}")


def _ints(values: Sequence[Any]) -> Nested:
    return (_PACKED_INTS, b"".join(map(_varint, map(int, values)))) if values else (_INT64_LIST, b"")


def _int_array(values: NDArray[Any]) -> Nested:
    """`values` is flat and contiguous."""
    if values.dtype.kind == "u" and values.itemsize == 8 and values.max() >= 2**63:
        raise ValueError(_OUTSIDE_INT64)
    values = values.astype(np.int64, copy=False)
    if pack := _varints.loaded or _varints.count_call():
        return _PACKED_INTS, pack(values)
    return _INT64_LIST, int64_list_class()(value=values.tolist()).SerializeToString()


def _floats(values: Sequence[float]) -> Nested:
    if math.hypot(*values) <= LARGEST_EXACT:  # The quickest way to see that no value is large.
        return _PACKED_FLOATS, struct.pack(f"<{len(values)}f", *values)
    return _numpy_floats(values)


def _numpy_floats(values: Sequence[Any]) -> Nested:
    return _float_array(np.asarray(values))


def _float_array(values: NDArray[Any]) -> Nested:
    return _PACKED_FLOATS if len(values) else _FLOAT_LIST, narrow_floats(values).astype(_FLOAT32, copy=False).tobytes()


def _ints_and_floats(values: Sequence[Any]) -> Nested:
    ints = [int(value) for value in values if not isinstance(value, float | np.floating)]
    require_exact(number for number in ints if abs(number) > LARGEST_EXACT)
    return _floats(list(map(float, values)))


def _strings(values: Sequence[Any]) -> Nested:
    return _byte_strings([value.encode() if isinstance(value, str) else bytes(value) for value in values])


def _byte_strings(strings: Sequence[bytes]) -> Nested:
    if len(strings) == 1:
        return _ONE_STRING, strings[0]
    return _BYTES_LIST, b"".join(map(operator.add, map(_string_head, map(len, strings)), strings))


class _Heads(dict[int, bytes]):
    """For one name and nesting of fields, all of a map entry that comes before its content, by the content's size."""

    __slots__ = ("_key", "_tags")

    def __init__(self, key: bytes, tags: bytes) -> None:
        self._key, self._tags = _head(_FIRST, len(key)) + key, _SECOND + tags

    def __missing__(self, size: int) -> bytes:
        inside = self._key + _head(self._tags, size)
        head = _head(_FIRST, len(inside) + size) + inside
        return self.setdefault(size, head) if len(self) < _MOST_HEADS else head


_Entry: TypeAlias = tuple[str, _Heads, bytes, _Heads, dict[bytes, _Heads]]


@functools.lru_cache(64)
def _entries(names: tuple[str, ...]) -> list[_Entry]:
    return sorted(map(_entry, names), key=operator.itemgetter(0))


@functools.lru_cache(1 << 12)
def _entry(name: str) -> _Entry:
    """The name, its heads for ints, for one float and for one string, and then all its heads by their tags."""
    try:
        if not isinstance(name, str):
            raise TypeError("a name must be a str")
        key = name.encode()
    except (TypeError, ValueError) as error:
        raise _located(error, f"feature {name!r}") from None
    heads = {tags: _Heads(key, tags) for tags in _NESTINGS}
    return name, heads[_PACKED_INTS], heads[_PACKED_FLOATS][4], heads[_ONE_STRING], heads


@functools.lru_cache(1 << 14)
def _head(tags: bytes, size: int) -> bytes:
    """The headers of nested fields, of which the innermost holds `size` bytes."""
    head = b""
    for tag in reversed(tags):
        head = b"%c%b%b" % (tag, _varint(len(head) + size), head)
    if len(head) + size > LARGEST_RECORD:
        raise ValueError(f"{size:,} bytes are past protobuf's limit of 2 GiB")
    return head


_string_head = functools.lru_cache(1 << 10)(functools.partial(_head, _FIRST))


def _varint(number: int) -> bytes:
    if number < 0x4000:
        if number >= 0:
            return _last_bytes(number)
        if number < -(2**63):
            raise ValueError(_OUTSIDE_INT64)
        number += 2**64
    elif number < 0x10000000:
        return _two_bytes(number & 0x3FFF) + _last_bytes(number >> 14)
    elif number >= 2**63:
        raise ValueError(_OUTSIDE_INT64)
    return _two_bytes(number & 0x3FFF) + _two_bytes(number >> 14 & 0x3FFF) + _varint(number >> 28)


@functools.cache
def _two_bytes(bits: int) -> bytes:
    """Fourteen bits of a varint that goes on."""
    return bytes([bits & 0x7F | 0x80, bits >> 7 | 0x80])


@functools.cache
def _last_bytes(bits: int) -> bytes:
    return bytes([bits] if bits < 0x80 else [bits & 0x7F | 0x80, bits >> 7])
