"""`key=value` folders, as Hive and Spark name them."""

import re
from collections.abc import Mapping
from typing import TypeAlias
from urllib.parse import unquote

Partition: TypeAlias = Mapping[str, str | None]

_NULL = "__HIVE_DEFAULT_PARTITION__"
# What Spark escapes, and what would hide a folder or pass for a null.
_SPECIAL = re.compile(rf"""[\x00-\x1f\x7f"#%'*/:=?\\{{}}\[\]^<>|]|^\.|^_(?={_NULL[1:]}$)""")


def partition_of(path: str) -> Partition:
    """The values that the folders of a file's relative path give."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {_unescaped(key): None if text == _NULL else _unescaped(text) for key, text in pairs}


def folder_of(partition: Partition) -> str:
    return "/".join(f"{_escaped(key)}={_NULL if text is None else _escaped(text)}" for key, text in partition.items())


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # Hive takes each escape for one character.
        return unquote(text, "latin-1")
