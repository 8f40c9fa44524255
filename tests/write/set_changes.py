"""Every kind of change to several shards, and every way to name the set, for the tests of crashes and races."""

import io
import re
from dataclasses import dataclass

import tfrfs
from tests.reference import write
from tfrfs.format.chunks import Packing
from tfrfs.format.frames import Block
from tfrfs.storage.resolve import Resolver
from tfrfs.write.parts import Attempt, PartsJob

OLD = [b"old %d" % number for number in range(6)]
NEW = [b"new %d" % number for number in range(8)]
NUMBERED = "t-{shard:05d}"
WITH_TOTAL = "t-{shard:05d}-of-{shards:05d}"


def write_set(url, records, per_shard=2, **options):
    with tfrfs.ShardedWriter(url, max_records=per_shard, **options) as writer:
        writer.write_many(records)
    return writer.urls


def write_parts(url, records, replaced=("",), storage_options=None):
    """As an engine does: two partitions, with parts of two records."""
    job = PartsJob(Resolver(storage_options).locate(url))
    with Attempt(job, 0, Packing.choose("", None, None, 1000, False), 2) as attempt:
        for key, half in enumerate([records[: len(records) // 2], records[len(records) // 2 :]]):
            attempt.add(f"key={key}", Block.from_records(half))
    try:
        job.publish(attempt.parts, replaced)
    finally:
        job.discard()


def shard_file(records):
    return write(io.BytesIO(), records)


@dataclass
class SetChange:
    """`prepare` and `act` take the folder's URL and the storage keywords. None stands for a folder with no data."""

    prepare: object
    act: object
    old: list
    new: list
    names: tuple = ("", "/t-*")


def _numbered(root, **kw):
    write_set(f"{root}/{NUMBERED}", OLD, **kw)


def _with_total(root, **kw):
    tfrfs.split(shard_file(OLD), f"{root}/{WITH_TOTAL}", shards=3, **kw)


def _in_folders(root, **kw):
    write_set(f"{root}/{{shard}}/t", OLD, **kw)


def _rewriting(records, pattern=NUMBERED, **options):
    return lambda root, **kw: write_set(f"{root}/{pattern}", records, **options, **kw)


_MEMBERS = [f"/t-{number:05d}-of-00003" for number in range(3)]
CHANGES = {
    "first write": SetChange(lambda root, **kw: None, _rewriting(NEW[:6]), None, NEW[:6]),
    "first write with no index": SetChange(lambda root, **kw: None, _rewriting(NEW[:6], index=False), None, NEW[:6]),
    "shorter run": SetChange(_numbered, _rewriting(NEW[:4]), OLD, NEW[:4]),
    "longer run": SetChange(_numbered, _rewriting(NEW), OLD, NEW),
    "a folder for each shard": SetChange(_in_folders, _rewriting(NEW[:4], "{shard}/t"), OLD, NEW[:4], ("", "/*/t")),
    "split over a set": SetChange(
        _with_total,
        lambda root, **kw: tfrfs.split(shard_file(NEW), f"{root}/{WITH_TOTAL}", shards=3, **kw),
        OLD,
        NEW,
        ("", "/t-*", "/t@3", _MEMBERS),
    ),
    "split in place": SetChange(
        _numbered, lambda root, **kw: tfrfs.split(root, f"{root}/{NUMBERED}", shards=2, **kw), OLD, OLD
    ),
    "convert in place": SetChange(
        _numbered, lambda root, **kw: tfrfs.convert(root, f"{root}/{NUMBERED}", max_records=3, **kw), OLD, OLD
    ),
    "remove": SetChange(
        _with_total, lambda root, **kw: tfrfs.remove(root, [0, 2, 4], **kw), OLD, OLD[1::2], ("", "/t@3", _MEMBERS)
    ),
    "remove across folders": SetChange(
        _in_folders, lambda root, **kw: tfrfs.remove(root, [0, 5], **kw), OLD, OLD[1:5], ("", "/*/t")
    ),
    "parts overwritten": SetChange(
        lambda root, **kw: write_parts(root, OLD[:4], **kw),
        lambda root, **kw: write_parts(root, NEW[:4], **kw),
        OLD[:4],
        NEW[:4],
        ("", "/key=*/part-*"),
    ),
}


def source(root, name):
    return [root + each for each in name] if isinstance(name, list) else root + name


def outcome(src, opener=tfrfs.read, **kw):
    """The records, None if there is no data, or the error that refuses an unfinished change."""
    try:
        return list(opener(src, **kw))
    except tfrfs.UnfinishedError as error:
        assert "tfrfs repair" in str(error)
        return error
    except FileNotFoundError as error:
        assert not isinstance(error, tfrfs.TFRecordError), error
        return None


def litter(names):
    """The files that no finished commit leaves."""
    return [name for name in names if re.search(r"\.(tmp|intent)$|unfinished", name)]
