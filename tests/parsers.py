"""Parsers of stored formats, with sound inputs. Each check makes the checksums right, and allows only our errors."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastcrc.crc32 import iscsi as crc32c

import tfrfs
from tfrfs.features import ClassLabel, Features, Image, Sequence, Tensor, Text
from tfrfs.features.json_reading import read_features
from tfrfs.format.frames import Block
from tfrfs.format.index import MalformedIndex
from tfrfs.format.key_catalog import Catalog, Member, encode_catalog, entries_of
from tfrfs.format.key_table import KeysByNumber, KeyTable, KeyTableBuilder, rows_of
from tfrfs.format.key_values import KeyRule, decode_key, encode_key
from tfrfs.format.pages import Pages, encode_pages
from tfrfs.read.log_entries import decode_body, decode_header

LOG = Path(__file__).parent / "golden/dataset/v1/.tfrfs-dataset/log"
KEYS = [3, -1, "cat", "", 3]
PAGE_BREAK = b"\xfe\xfd"


class Parser(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]


def log_entry(data):
    lines = [b'%b,"crc":"%08x"}\n' % (text, crc32c(text)) for text in data.split(b"\n")]
    with contextlib.suppress(tfrfs.TFRecordError):
        header = decode_header(lines[0], "entry")
        assert 0 <= max(header.rewritten, header.vacuumed, header.oldest, header.described) <= header.version
        assert header.records + header.shards + header.added + header.removed + header.time >= 0
    with contextlib.suppress(tfrfs.TFRecordError):
        body = decode_body(lines[-1], "entry")
        assert all(run[0] + "" == run[0] for run in body.retired) and dict(body.metadata or {}) is not None
        for shard in body.added:
            assert shard.records + shard.size + shard.summary.records + len(shard.path + shard.partition) >= 0


def paged(data):
    return Pages.of(b"".join(encode_pages(data.split(PAGE_BREAK))))


def unpaged(data):
    pages = Pages.of(data)
    return PAGE_BREAK.join(map(pages.page, range(pages.count + 1)))


def key_table(data):
    with contextlib.suppress(MalformedIndex):
        table = KeyTable(paged(data), len(KEYS))
        for key in map(encode_key, KEYS):
            assert {table.last(key), *table.numbers(key)} <= {None, *range(len(KEYS))}
        assert all(isinstance(decode_key(key), int | bytes) for key, _, _ in rows_of(table.pages()))
        KeysByNumber(table, len(KEYS)).between(0, len(KEYS))


def key_catalog(data):
    with contextlib.suppress(MalformedIndex):
        catalog = Catalog(paged(data))
        assert all(isinstance(member.name + member.digest, str) for member in catalog.members)
        for key in map(encode_key, KEYS):
            assert all(catalog.members[entry["shard"]] for entry in catalog.find(key))


def features_json(data):
    try:
        features = read_features(data)
    except ValueError as error:
        assert str(error).startswith("not a valid description of features")
    else:
        assert json.dumps(features.to_json())


def _table():
    builder = KeyTableBuilder(KeyRule("id", "none"))
    builder.add_block(Block.from_records([tfrfs.encode({"id": key}) for key in KEYS]))
    return builder.encode()


def _catalog():
    shard = Member("a", "0" * 16, len(KEYS)), entries_of(KeyTable.of(_table(), len(KEYS)), None)
    return b"".join(encode_catalog("id", [shard]))


def _without_checksums(entry):
    return b"\n".join(line.rpartition(b',"crc":')[0] for line in entry.read_bytes().splitlines())


_FEATURES = {"x": Tensor((None, 3), "float16"), "i": Image(), "s": Sequence({"t": Text(), "c": ClassLabel(["a", "b"])})}

PARSERS = [
    Parser(log_entry, [_without_checksums(entry) for entry in sorted(LOG.iterdir())]),
    Parser(key_table, [unpaged(_table())]),
    Parser(key_catalog, [unpaged(_catalog())]),
    Parser(features_json, [json.dumps(Features(_FEATURES).to_json()).encode()]),
]
