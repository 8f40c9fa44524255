"""The protobuf classes behind the row functions, in a private pool so that they cannot clash with TensorFlow's."""

import functools
from typing import Any


@functools.cache
def sequence_example_class() -> Any:
    """A message with the wire format of SequenceExample. An Example is one with no `feature_lists`.

    The maps are declared as repeated entries, which is the same on the wire but keeps their order.
    """
    return _message_classes()["tfrfs.SequenceExample"]


def int64_list_class() -> Any:
    return _message_classes()["tfrfs.Int64List"]


@functools.cache  # Protobuf 4.24 crashes once the class of a nested message has been garbage collected.
def _message_classes() -> dict[str, Any]:
    # Imported here, since protobuf would slow down `import tfrfs`.
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    many = {"label": field.LABEL_REPEATED}
    choice = {"oneof_index": 0}
    # In a oneof, a key is written even when it is empty, which TensorFlow's parser needs.
    key = {"type": field.TYPE_STRING, **choice}

    def nested(name: str) -> dict[str, Any]:
        return {"type": field.TYPE_MESSAGE, "type_name": name}  # Protobuf 4 does not infer the type from its name.

    layouts: dict[str, dict[str, dict[str, Any]]] = {
        "BytesList": {"value": {"type": field.TYPE_BYTES, **many}},
        "FloatList": {"value": {"type": field.TYPE_FLOAT, **many}},
        "Int64List": {"value": {"type": field.TYPE_INT64, **many}},
        "Feature": {
            "bytes_list": {**nested("BytesList"), **choice},
            "float_list": {**nested("FloatList"), **choice},
            "int64_list": {**nested("Int64List"), **choice},
        },
        "NamedFeature": {"key": key, "value": nested("Feature")},
        "Features": {"entries": {**nested("NamedFeature"), **many}},
        "FeatureList": {"steps": {**nested("Feature"), **many}},
        "NamedFeatureList": {"key": key, "value": nested("FeatureList")},
        "FeatureLists": {"entries": {**nested("NamedFeatureList"), **many}},
        "SequenceExample": {"features": nested("Features"), "feature_lists": nested("FeatureLists")},
    }
    file = descriptor_pb2.FileDescriptorProto(name="tfrfs/example.proto", package="tfrfs", syntax="proto3")
    for name, fields in layouts.items():
        message = file.message_type.add(name=name)
        for number, (field_name, options) in enumerate(fields.items(), 1):
            message.field.add(name=field_name, number=number, **options)
        if any("oneof_index" in options for options in fields.values()):
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClassesForFiles([file.name], pool)
