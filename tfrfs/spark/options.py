"""The options of a read or a write, checked. Spark hands them over as text, with names in any letter case."""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

EXAMPLE, SEQUENCE_EXAMPLE, BYTE_ARRAY = "Example", "SequenceExample", "ByteArray"

_HADOOP_PACKAGE = "org.apache.hadoop.io.compress."
_CODECS = {
    **dict.fromkeys(["", "none", "uncompressed"], ""),
    **dict.fromkeys(["gzip", "gz", "gzipcodec"], "gzip"),
    **dict.fromkeys(["zlib", "deflate", "defaultcodec", "deflatecodec"], "zlib"),
}


def parse_codec(text: str) -> str:
    """The codec, as `Writer` takes it, for a short name or a Hadoop class name."""
    codec = _CODECS.get(text.strip().lower().removeprefix(_HADOOP_PACKAGE))
    if codec is None:
        raise ValueError(
            f"unknown codec {text!r}: TensorFlow reads only none, gzip ({_HADOOP_PACKAGE}GzipCodec) "
            f"and zlib or deflate ({_HADOOP_PACKAGE}DefaultCodec)"
        )
    return codec


def parse_size(text: str) -> int:
    """A number of bytes as Spark writes it, such as 128m or 134217728b."""
    match = re.fullmatch(r"([0-9]+) *([kmgt]?)b?", text.strip().lower())
    if not match or not int(match[1]):
        raise ValueError(f"expected a positive size such as 65536 or 128m, not {text!r}")
    return int(match[1]) << 10 * " kmgt".index(match[2] or " ")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}")

    return parse


def _flag(text: str) -> bool:
    return _one_of("true", "false")(text) == "true"


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"expected a whole number, not {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    names = json.loads(text) if text.startswith("[") else [name.strip() for name in text.split(",")]
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"expected names with commas between them, or a JSON list, not {text!r}")
    return list(names)


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)  # Its errors give a position and never the text, which may hold a key.
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return value


# Each option's field, and how its text is read.
_Table = dict[str, tuple[str, Callable[[str], Any]]]
_COMMON: _Table = {
    "path": ("path", str),
    "recordType": ("record_type", _one_of(EXAMPLE, SEQUENCE_EXAMPLE, BYTE_ARRAY)),
    "codec": ("codec", parse_codec),
    "compression": ("codec", parse_codec),
    "storageOptions": ("storage_options", _json_object),
}
_READING: _Table = {
    "paths": ("paths", _names),
    "version": ("version", _count),
    "basePath": ("base_path", str),
    "maxPartitionBytes": ("max_partition_bytes", parse_size),
    "minPartitions": ("min_partitions", _count),
    "maxRecordSize": ("max_record_size", parse_size),
}
_WRITING: _Table = {
    "partitionBy": ("partition_by", _names),
    "partitionOverwriteMode": ("overwrite_mode", _one_of("static", "dynamic")),
    "maxRecordsPerFile": ("max_records", _count),
    "compressionLevel": ("level", _count),
    "chunkSize": ("chunk_size", parse_size),
    "singleMember": ("single_member", _flag),
    "dataset": ("makes_dataset", _flag),
    "commitId": ("commit_id", str),
}


@dataclass(frozen=True)
class Options:
    """None stands for an option that was not given, and that the session or the data then decides."""

    path: str | None = field(default=None, repr=False)
    record_type: str | None = None
    codec: str | None = None
    storage_options: dict[str, Any] | None = field(default=None, repr=False)

    paths: list[str] = field(default_factory=list, repr=False)
    base_path: str | None = field(default=None, repr=False)
    version: int | None = None
    max_partition_bytes: int | None = None
    min_partitions: int | None = None
    max_record_size: int | None = None

    partition_by: list[str] = field(default_factory=list)
    overwrite_mode: str | None = None
    max_records: int | None = None
    level: int | None = None
    chunk_size: int | None = None
    single_member: bool = False
    makes_dataset: bool = False
    commit_id: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, object], *, writing: bool) -> Self:
        """Raises `ValueError` for an unknown name or a bad value."""
        table = _COMMON | (_WRITING if writing else _READING)
        spellings = {name.lower(): name for name in table}
        values: dict[str, Any] = {}
        for key, value in given.items():
            name = spellings.get(key.lower().replace("_", ""))
            if name is None:
                close = difflib.get_close_matches(key.lower(), spellings, 1)
                hint = f"did you mean {spellings[close[0]]}?" if close else f"there are {', '.join(table)}"
                raise ValueError(f"tfrfs has no option {key!r} for {'writing' if writing else 'reading'}: {hint}")
            if value is None:
                continue
            attribute, parse = table[name]
            try:
                parsed = parse(_as_text(value))
            except ValueError as error:
                raise ValueError(f"option {name}: {error}") from None
            if values.setdefault(attribute, parsed) != parsed:
                raise ValueError(f"option {name} contradicts another option that sets the same thing")
        if not (values.get("path") or values.get("paths")):
            raise ValueError(f"tfrfs needs a path: pass one to {'save' if writing else 'load'}()")
        return cls(**values)


def _as_text(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    return json.dumps(value, default=os.fspath)
