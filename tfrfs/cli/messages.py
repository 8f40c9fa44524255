"""Records of other protobuf types: with their fields' names, given a descriptor set, and by number otherwise."""

import base64
import struct
from collections.abc import Iterator
from typing import Any, TypeAlias

import click

from tfrfs.read.shard_names import some
from tfrfs.storage.base import Location

Fields: TypeAlias = dict[str, list[Any]]

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DEEPEST = 32


def json_string(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def by_number(data: bytes, depth: int = 0) -> Fields | None:
    """Each field's values, or None if the bytes are no message. Short text often parses as one, so text comes first.

    A value is an int, bytes, the `Fields` of a nested message, or for a fixed width its bits as an int and a float.
    """
    from google.protobuf import empty_pb2, message, unknown_fields

    if _is_text(data) or depth > _DEEPEST:
        return None
    try:
        parsed = empty_pb2.Empty.FromString(data)
    except message.DecodeError:
        return None
    fields: Fields = {}
    for field in unknown_fields.UnknownFieldSet(parsed):  # type: ignore[attr-defined]
        value = field.data
        if field.wire_type == _VARINT:
            value -= (value >> 63) << 64
        elif field.wire_type == _DELIMITED:
            value = by_number(value, depth + 1) or value
        elif field.wire_type in (_FIXED32, _FIXED64):
            bits, number = ("<I", "<f") if field.wire_type == _FIXED32 else ("<Q", "<d")
            value = value, struct.unpack(number, struct.pack(bits, value))[0]
        else:  # Groups have been out of use for so long that other bytes are the likelier reading.
            return None
        fields.setdefault(str(field.field_number), []).append(value)
    return fields


def fields_as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {number: list(map(fields_as_json, values)) for number, values in value.items()}
    if isinstance(value, tuple):
        return {"fixed": value[0], "float": value[1] if value[1] - value[1] == 0 else None}  # JSON has no NaN.
    return json_string(value) if isinstance(value, bytes) else value


def fields_in_order(fields: Fields, depth: int = 0) -> Iterator[tuple[int, str, Any]]:
    """Each value with its depth and field number. A nested message's own fields follow it."""
    for number, values in fields.items():
        for value in values:
            yield depth, number, value
            if isinstance(value, dict):
                yield from fields_in_order(value, depth + 1)


class MessageType:
    """One message type of a serialized `FileDescriptorSet`. The name may be left out if the set leaves no choice."""

    def __init__(self, descriptor_set: Location, name: str | None) -> None:
        from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

        advice = "make one with `protoc --include_imports --descriptor_set_out=FILE`"
        self._pool = descriptor_pool.DescriptorPool()
        try:
            files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set.get()).file}
            imported = {path for file in files.values() for path in file.dependency}
            for file in _in_import_order(files):
                self._pool.AddSerializedFile(file)
        except (message.DecodeError, TypeError, ValueError, ImportError) as error:
            raise ValueError(f"{descriptor_set.url} is not a whole descriptor set ({error}): {advice}") from None
        described = [self._pool.FindFileByName(path) for path in files if name or path not in imported]
        types = [type for file in described for type in file.message_types_by_name.values()]
        for type in types if name else ():
            types.extend(type.nested_types)
        fitting = [type for type in types if type.full_name == (name or "").lstrip(".")]
        fitting = fitting or [type for type in types if name in (None, type.name)]
        if len(fitting) != 1:
            names = some([type.full_name for type in fitting or types]) or "none"
            raise click.UsageError(f"choose a type of {descriptor_set.url} with --message: it has {names}")
        self.name: str = fitting[0].full_name
        self._class = message_factory.GetMessageClass(fitting[0])

    def as_json(self, record: bytes) -> Any:
        """Protobuf's own JSON. It has no place for unknown fields, so with any the record follows by number too."""
        from google.protobuf import json_format

        message = self._parse(record)
        data = json_format.MessageToDict(message, preserving_proto_field_name=True, descriptor_pool=self._pool)
        size = message.ByteSize()
        message.DiscardUnknownFields()
        return data if message.ByteSize() == size else {**data, "@fields": fields_as_json(by_number(record))}

    def as_text(self, record: bytes) -> list[str]:
        from google.protobuf import text_format

        style = {"use_short_repeated_primitives": True, "print_unknown_fields": True, "as_utf8": True}
        text = text_format.MessageToString(self._parse(record), descriptor_pool=self._pool, **style)  # type: ignore[arg-type]
        return text.split("\n")[:-1]

    def _parse(self, record: bytes) -> Any:
        from google.protobuf.message import DecodeError

        try:
            return self._class.FromString(record)
        except DecodeError:
            raise ValueError(f"not a {self.name}: its bytes do not parse as one") from None


def _in_import_order(files: dict[str, Any]) -> Iterator[bytes]:
    """Protobuf's well-known types need not be in the set."""
    import graphlib
    import importlib

    from google.protobuf import descriptor_pb2

    graph, waiting = {}, list(files.values())
    for file in waiting:
        graph[file.name] = file
        for path in set(file.dependency) - files.keys() - graph.keys():
            if not path.startswith("google/protobuf/"):
                raise ValueError(f"it lacks {path}")
            module = importlib.import_module(f"google.protobuf.{path.split('/')[2].partition('.')[0]}_pb2")
            waiting.append(descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
    for path in graphlib.TopologicalSorter({path: file.dependency for path, file in graph.items()}).static_order():
        if path in graph:
            yield graph[path].SerializeToString()


def _is_text(data: bytes) -> bool:
    """A message often starts with the byte of a line break, and text seldom does."""
    try:
        return (
            data[:1] != b"\n" and "".join(data.decode().split("\n")).replace("\t", "").replace("\r", "").isprintable()
        )
    except UnicodeDecodeError:
        return False
