"""Which files of a folder are its shards. docs/reading.md states the rule."""

import contextlib
import errno
import glob
import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tfrfs.errors import CorruptError, MissingShardError, NotTFRecordError
from tfrfs.format.frames import stated_length
from tfrfs.format.members import parse_member
from tfrfs.format.scan import scan
from tfrfs.parallel import ordered_map
from tfrfs.storage.base import DATASET_FOLDER, FileInfo, Location
from tfrfs.storage.search import Search

MOST_NAMED = 16

_TRANSFER = (
    r"(\.[0-9a-f]{8})?\.(crdownload|partial|part|filepart|aria2|_COPYING_|incomplete|tmp)|_\.gstmp|\.download(/.*)?"
)
_CODEC = r"\.(gz|gzip|zz|zlib|deflate|bz2|xz|zst|zstd|snappy|lz4)"
_NUMBERED = r"[-_]\d+[-_]of[-_]\d+"
_TFRECORD = rf"tfrec(ords?)?[-_.\d]*({_CODEC})?"


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


_PAPERS = r"README|LICEN[CS]E|NOTICE|CITATION|CHANGELOG|AUTHORS|(MD5|SHA\d+)SUMS|Makefile|Dockerfile|checkpoint"
# Each is searched for in "/" and the path below the folder. None applies to a glob that it matches too.
_PASSED_OVER = {
    "hidden": _names(r"/\."),
    "a job's temporary folder": _names(r"/(_temporary|beam-temp-[^/]*|incomplete\.[^/]+|[^/]+\.incomplete\w*)/"),
    "a tool's own folder": _names(r"/(_spark_metadata|_delta_log|_logs|__MACOSX|__pycache__)/"),
    "a job's marker": _names(r"/_(SUCCESS|FAILED|DONE|(common_)?metadata|(started|committed)_\w+)$|_\$folder\$$"),
    "an index or checksum": _names(r"\.(idx|index|tfindex|crc|md5|sha1|sha256)$"),
    "an unfinished transfer or write": _names(rf"({_TRANSFER}|\.tempstate\d+|{_TFRECORD}\.(?!\d{{8}})[0-9a-f]{{8}})$"),
    "a system file": _names(r"/(Thumbs\.db|desktop\.ini|Icon\r)$|:Zone\.Identifier$"),
    "metadata": _names(rf"/({_PAPERS})((\.\w+)?\.(txt|md|rst|cff))?$|\.labels\.txt$"),
}
_SHARD = _names(rf"({_TFRECORD}|\.records?|{_NUMBERED}|/(?!_)(?=[^/.]*\d)[^/.]+)({_CODEC})?$")
_DOCUMENT = _names(
    rf"\.(jsonl?|pbtxt|ya?ml|toml|xml|csv|tsv|md|rst|html?|pdf|py|ipynb|parquet|np[yz]|png|jpe?g)({_CODEC})?$"
    r"|/events\.out\.tfevents\.[^/]*$"
)
_TEXT_SET = _names(rf"\.(jsonl?|csv|tsv|txt)({_CODEC})?{_NUMBERED}({_CODEC})?$")
_COMPANION = _names(r"(.+)(\.spec|\.bak|\.orig|~)")
# The last two are the AWS CLI's and rsync's.
_UNFINISHED = _names(
    rf"(?P<plain>.+?)({_TRANSFER})|(?P<aws>.+)\.[0-9a-f]{{8}}|(?P<folder>.*/)?\.(?P<name>[^/_][^/]*)\.\w{{6}}"
)
_DATABRICKS_JOB = re.compile(r"-tid-(\d+)-")
_MEMBER = re.compile(r"(.*[-_])([0-9]{1,9})([-_]of[-_])([0-9]{1,9})([^/0-9][^/]*|)", re.DOTALL)
_TFDS_SHARD = re.compile(r"(.*-[^-/]+)\.tfrecord-\d+-of-\d+", re.DOTALL)


class PassedOver(NamedTuple):
    """A file that lies among the shards and is not read."""

    url: str
    reason: str


def sort_out(found: Search, suffix: str = "") -> tuple[list[str], dict[str, str]]:
    """The names of the shards, and for each other file why it is none. Files that end in `suffix` count as shards."""
    pattern = f"/{found.pattern}"
    rules = {reason: rule for reason, rule in _PASSED_OVER.items() if not rule.search(pattern)}
    spelled_out = tuple(re.findall(r"\.\w+$", pattern + suffix))
    reasons, documents, doubtful = {}, [], []
    for name in found.files:
        path = f"/{name}"
        if reason := next((reason for reason, rule in rules.items() if rule.search(path)), None):
            reasons[name] = reason
        elif name.endswith(spelled_out):
            pass
        elif (companion := _COMPANION.fullmatch(name)) and companion[1] in found.files:
            reasons[name] = f"a backup or description of {posixpath.basename(companion[1])}"
        elif _DOCUMENT.search(path):
            documents.append(name)
        elif _TEXT_SET.search(path) or not _SHARD.search(path):
            doubtful.append(name)
    if len(reasons) + len(documents) == len(found.files):  # Nothing else could hold the records.
        doubtful, documents = documents, []
    reasons |= dict.fromkeys(documents, "metadata")
    reasons |= dict.fromkeys(_strangers(found, doubtful), "not a TFRecord file")
    reasons |= dict.fromkeys(_uncommitted(found), "not committed, or replaced, by Databricks")
    return [name for name in found.files if name not in reasons], reasons


def holds_records(location: Location, info: FileInfo | None) -> bool:
    """Whether the file starts as a shard does, even a damaged one."""
    with contextlib.closing(location.open(info)) as source:
        if not source.size:
            return False
        if stated_length(source.head) is not None or parse_member(source.head):
            return True
        try:
            with contextlib.closing(scan(source, 0)) as blocks:
                next(blocks, None)
        except CorruptError as error:
            return not isinstance(error, NotTFRecordError)
    return True


def check_whole(url: str, found: Search, shards: list[str], passed_over: Collection[str]) -> None:
    """Raise if the names show that the shards are not one whole dataset."""
    suffixes = set(map(_kind_of, shards))
    for name in passed_over:
        if not (match := _UNFINISHED.fullmatch(name)):
            continue
        shard = match["plain"] or match["aws"] or (match["folder"] or "") + match["name"]
        if "/." not in f"/{shard}" and (_SHARD.search(f"/{shard}") or _kind_of(shard) in suffixes):
            # Firefox keeps an empty file in its place, and aria2 writes to it.
            is_there = (
                shard in found.files and (found.files[shard] or found.root.store.stat(found.root.below(shard))).size
            )
            if not is_there or name.endswith(".aria2"):
                raise MissingShardError(url, f"{name} shows a transfer that has not finished: finish or delete it")
    _check_numbered_sets(url, shards, must_be_whole=not found.pattern)
    splits = list(dict.fromkeys(match[1] for name in shards if (match := _TFDS_SHARD.fullmatch(name))))
    if len(splits) > 1 and found.root.below(splits[0]).beside("dataset_info.json").find():
        example = found.root.below(f"{splits[0]}.tfrecord-*").url
        raise JoinedSplitsError(url, splits, f", or as {example}")


def is_tfds_shard(name: str) -> bool:
    return bool(_TFDS_SHARD.fullmatch(name))


def missing_error(url: str, names: Iterable[str], missing: int, total: int, advice: str) -> MissingShardError:
    named = some([posixpath.basename(name) for name in itertools.islice(names, MOST_NAMED)], missing)
    return MissingShardError(url, f"{missing:,} of {total:,} shards are missing ({named}): {advice}")


def no_data_error(location: Location, found: Search) -> FileNotFoundError:
    root, names = found.root, list(found.files)
    if names:
        reason = f"no data, only {some(names)}"
    elif not found.pattern:
        reason = "no data: the folder is empty" if root.store.is_folder(root.path) else "no such file or folder"
    else:
        near = root.store.glob(posixpath.join(glob.escape(root.path), "*"))
        names = sorted(path[len(root.path) :].lstrip("/") for path in near)
        reason = f"no data: nothing matches among {some(names)}" if names else "no data: nothing matches"
    if "_SUCCESS" in map(posixpath.basename, names) and (found.files or all(name[0] in "._" for name in names)):
        reason += "; _SUCCESS alone marks a job that wrote no data, as when its executors write to their own disks"
    return FileNotFoundError(errno.ENOENT, reason, location.url)


def tensorflow_patterns(folder: Location, shards: list[str], others: Iterable[str]) -> list[str]:
    """Globs for these shards of one folder that match none of its other names. TensorFlow's `*` matches them all."""
    prefix, suffix = _common_start(shards), _common_start([name[::-1] for name in shards])[::-1]
    prefix, suffix = prefix.rstrip("0123456789"), suffix[max(0, len(prefix) + len(suffix) - min(map(len, shards))) :]
    start, url = "" if prefix else "[^.]", glob.escape(folder.below("x").url[:-1])
    fits = re.compile(f"{re.escape(prefix)}{start}.*{re.escape(suffix)}", re.DOTALL).fullmatch
    is_plain = f"/{DATASET_FOLDER}/" not in folder.path  # In a dataset, a glob would match uncommitted shards too.
    if is_plain and len(shards) > 1 and all(map(fits, shards)) and not any(map(fits, others)):
        return [f"{url}{glob.escape(prefix)}{start}*{glob.escape(suffix)}"]
    return [url + glob.escape(name) for name in shards]


class JoinedSplitsError(ValueError):
    """Reading on would join a TFDS folder's splits. Its shards have been found all the same."""

    def __str__(self) -> str:
        url, splits, *more = self.args
        advice = 'open one, or "all", by split= or --split'
        return f"{url} holds several TFDS splits ({some(splits)}): {advice}{''.join(more)}"


def some(names: list[str], total: int | None = None) -> str:
    more = (total or len(names)) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _common_start(names: list[str]) -> str:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(min(names), max(names), strict=False))
    return "".join(first for first, _ in pairs)


def _kind_of(name: str) -> str:
    """A name's suffix, whatever its numbers and codec. A marker or numbered file is like only its namesakes."""
    plain = re.sub(rf"{_NUMBERED}|{_CODEC}", "", posixpath.basename(name))
    suffix = plain.partition(".")[2].rpartition(".")[2]
    return re.sub(r"\d+", "", plain if suffix.isdigit() or (plain[:1] == "_" and not suffix) else f".{suffix}")


def _strangers(found: Search, doubtful: list[str]) -> Iterator[str]:
    """A file of the same kind as one that holds records is a shard too, and if it is broken, raises when read."""
    kinds = defaultdict(list)
    for name in doubtful:
        kinds[_kind_of(name)].append(name)
    for names in kinds.values():
        threads = found.root.store.concurrency * (len(names) > 2)
        verdicts = ordered_map(lambda name: holds_records(found.root.below(name), found.files[name]), names, threads)
        with contextlib.closing(verdicts):
            yield from () if any(verdicts) else names


def _uncommitted(found: Search) -> Iterator[str]:
    """Databricks leaves the parts of failed and overwritten jobs in place, and says so only in its markers."""
    parts = {name: match[1] for name in found.files if "-tid-" in name and (match := _DATABRICKS_JOB.search(name))}
    for name, job in parts.items():
        started, committed = (
            posixpath.join(posixpath.dirname(name), f"_{each}_{job}") for each in ("started", "committed")
        )
        if started in found.files and committed not in found.files:
            yield name
    for marker in found.files if len(set(parts.values())) > 1 else ():
        if posixpath.basename(marker).startswith("_committed_"):
            removed = json.loads(found.root.below(marker).get() or "{}").get("removed", [])
            yield from parts.keys() & {posixpath.join(posixpath.dirname(marker), name) for name in removed}


def _check_numbered_sets(url: str, shards: list[str], must_be_whole: bool) -> None:
    """A glob may pick some members of a set. Two whole sets of one name are two runs, and never one dataset."""
    sets = defaultdict(set)
    for name in shards:
        if member := _MEMBER.fullmatch(name):
            sets[*member.group(1, 3, 4), re.sub(r"(?<=[-_])\d+", "*", member[5])].add(
                member[2]
            )  # It may count records.
    whole = defaultdict(list)
    for (stem, of, total, suffix), digits in sets.items():
        numbers, width = set(map(int, digits)), min(map(len, digits))
        if max(numbers) > int(total) or (len(numbers) == 1 and width < 5 and not 1 < width == len(total)):
            continue  # A name such as top-10-of-2024.
        first = int(0 not in numbers and int(total) in numbers)  # Some tools count from 1.
        expected = range(first, first + int(total))
        if missing := len(expected) - sum(number in expected for number in numbers):
            if must_be_whole:
                names = (f"{stem}{number:0{width}d}{of}{total}{suffix}" for number in expected if number not in numbers)
                advice = f"fetch them, or read the rest through a glob, as {url.rstrip('/')}/{stem}*{of}{total}{suffix}"
                raise missing_error(url, names, missing, len(expected), advice)
        else:
            whole[stem, suffix].append(f"{of}{total}")
    for (stem, suffix), totals in whole.items():
        if len(totals) > 1:
            name = posixpath.basename(stem[:-1])
            raise ValueError(
                f"{url}: {name} is there as {' and '.join(sorted(totals))}: open one, as {stem}*{totals[0]}{suffix}"
            )
