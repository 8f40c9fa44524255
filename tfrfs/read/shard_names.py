"""Which files of a folder are its shards. docs/reading.md states the rule."""

import contextlib
import errno
import itertools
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
from tfrfs.storage.base import FileInfo, Location
from tfrfs.storage.search import Search

MOST_NAMED = 16

_TRANSFER = r"\.(crdownload|download|partial|part|filepart|aria2|_COPYING_|incomplete)|_\.gstmp"
_CODEC = r"\.(gz|gzip|zz|zlib|deflate|bz2|xz|zst|zstd|snappy|lz4)"
_NUMBERED = r"[-_]\d+[-_]of[-_]\d+"


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


# Each is searched for in "/" and the path below the folder. None applies to a glob that it matches too.
_PASSED_OVER = {
    "hidden": _names(r"/\."),
    "a job's temporary folder": _names(r"/(_temporary|beam-temp-[^/]*|incomplete\.[^/]+|[^/]+\.incomplete\w*)/"),
    "a tool's own folder": _names(r"/(_spark_metadata|_delta_log|_logs|__MACOSX|__pycache__)/"),
    "a job's marker": _names(r"/_(SUCCESS|FAILED|DONE|(common_)?metadata|(started|committed)_\w+)$|_\$folder\$$"),
    "an index or checksum": _names(r"\.(idx|index|tfindex|crc|md5|sha1|sha256)$"),
    "an unfinished transfer or write": _names(rf"({_TRANSFER}|\.tempstate\d+)$"),
    "a system file": _names(r"/(Thumbs\.db|desktop\.ini|Icon\r)$|:Zone\.Identifier$"),
    "metadata": _names(
        r"/(README|LICEN[CS]E|NOTICE|CITATION|CHANGELOG|AUTHORS|(MD5|SHA\d+)SUMS)(\.\w+)*$|\.labels\.txt$"
    ),
}
_SHARD = _names(rf"(tfrec(ords?)?|[./]records?|{_NUMBERED}|\.\d+|/(?!_)[^/.]+)({_CODEC})?$")
_DOCUMENT = _names(
    rf"\.(jsonl?|pbtxt|ya?ml|toml|xml|csv|tsv|md|rst|html?|pdf|py|ipynb|parquet|np[yz]|png|jpe?g)({_CODEC})?$"
)
_TEXT_SET = _names(rf"\.(jsonl?|csv|tsv|txt)({_CODEC})?{_NUMBERED}({_CODEC})?$")
_COMPANION = _names(r"(.+)(\.spec|\.bak|\.orig|~)")
_UNFINISHED = _names(rf"(.+)({_TRANSFER})")
_MEMBER = re.compile(r"(.*[-_])([0-9]{1,9})([-_]of[-_])([0-9]{1,9})([^/0-9][^/]*|)", re.DOTALL)
_TFDS_SHARD = re.compile(r"(.*-[^-/]+)\.tfrecord-\d+-of-\d+", re.DOTALL)


class PassedOver(NamedTuple):
    """A file that lies among the shards and is not read."""

    url: str
    reason: str


def sort_out(found: Search) -> tuple[list[str], dict[str, str]]:
    """The names of the shards, and for each other file why it is none."""
    pattern = f"/{found.pattern}"
    rules = {reason: rule for reason, rule in _PASSED_OVER.items() if not rule.search(pattern)}
    spelled_out = tuple(re.findall(r"\.\w+$", pattern))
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
    for name in passed_over:
        unfinished = _UNFINISHED.fullmatch(name)
        if unfinished and "/." not in f"/{name}" and unfinished[1] not in found.files and _SHARD.search(unfinished[1]):
            raise MissingShardError(url, f"{name} is a shard whose transfer has not finished: finish or delete it")
    if any(posixpath.basename(name) == "dataset_info.json" for name in passed_over):
        splits = list(dict.fromkeys(match[1] for name in shards if (match := _TFDS_SHARD.fullmatch(name))))
        if len(splits) > 1:
            example = found.root.below(f"{splits[0]}.tfrecord-*").url
            raise ValueError(f"{url} holds several TFDS splits ({some(splits)}): open one, as {example}")
    _check_numbered_sets(url, shards, must_be_whole=not found.pattern)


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
        near = root.store.glob(posixpath.join(re.sub(r"[*?[]", r"[\g<0>]", root.path), "*"))
        names = sorted(path[len(root.path) :].lstrip("/") for path in near)
        reason = f"no data: nothing matches among {some(names)}" if names else "no data: nothing matches"
    if "_SUCCESS" in map(posixpath.basename, names) and (found.files or all(name[0] in "._" for name in names)):
        reason += "; _SUCCESS alone marks a job that wrote no data, as when its executors write to their own disks"
    return FileNotFoundError(errno.ENOENT, reason, location.url)


def tensorflow_patterns(folder: Location, shards: list[str], others: Iterable[str]) -> list[str]:
    """Globs for these shards of one folder that match none of its other names. TensorFlow's `*` matches them all."""
    prefix, suffix = _common_start(shards), _common_start([name[::-1] for name in shards])[::-1]
    prefix, suffix = prefix.rstrip("0123456789"), suffix[max(0, len(prefix) + len(suffix) - min(map(len, shards))) :]
    start = "" if prefix else "[^.]"
    if len(shards) > 1 and not re.search(r"[][*?\\]", prefix + suffix):
        glob = re.compile(f"{re.escape(prefix)}{start}.*{re.escape(suffix)}", re.DOTALL)
        if all(map(glob.fullmatch, shards)) and not any(map(glob.fullmatch, others)):
            return [folder.below(f"{prefix}{start}*{suffix}").url]
    return [folder.below(name).url for name in shards]


def some(names: list[str], total: int | None = None) -> str:
    more = (total or len(names)) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _common_start(names: list[str]) -> str:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(min(names), max(names), strict=False))
    return "".join(first for first, _ in pairs)


def _strangers(found: Search, doubtful: list[str]) -> Iterator[str]:
    """A file that has the suffix of one that holds records is a shard too, and if it is broken, raises when read."""
    kinds = defaultdict(list)
    for name in doubtful:
        kinds[
            re.sub(rf"{_NUMBERED}|{_CODEC}", "", posixpath.basename(name)).partition(".")[2].rpartition(".")[2]
        ].append(name)
    for suffix, names in kinds.items():
        threads = found.root.store.concurrency
        verdicts = ordered_map(lambda name: holds_records(found.root.below(name), found.files[name]), names, threads)
        with contextlib.closing(verdicts):
            if not suffix:
                yield from (name for name, is_shard in zip(names, verdicts, strict=True) if not is_shard)
            elif not any(verdicts):
                yield from names


def _check_numbered_sets(url: str, shards: list[str], must_be_whole: bool) -> None:
    """A glob may pick some members of a set. Two whole sets of one name are two runs, and never one dataset."""
    sets = defaultdict(set)
    for name in shards:
        if member := _MEMBER.fullmatch(name):
            sets[member.group(1, 3, 4, 5)].add(member[2])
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
                advice = f"fetch them, or read the rest through a glob, as {url.rstrip('/')}/{stem}*{suffix}"
                raise missing_error(url, names, missing, len(expected), advice)
        else:
            whole[stem, suffix].append(f"{of}{total}")
    for (stem, _), totals in whole.items():
        if len(totals) > 1:
            name = posixpath.basename(stem[:-1])
            raise ValueError(f"{url}: {name} is there as {' and '.join(sorted(totals))}: open one, as name@N or a glob")
