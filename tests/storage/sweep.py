"""The parts of the fault sweep: what is done, how its requests fail, and what must hold afterwards.

It uses only tfrfs's public names, so that it can be run against any release.
"""

import copy
import itertools
import re
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import tfrfs
from tests.reference import noise, parsed, write
from tests.storage import gcs_stub, s3_stub

MIB = 1 << 20
ENDLESS, OUTAGE = "endless", "outage"  # That request never works again; and nor does any other.
PASSING = 1, 2, 3, 4  # botocore makes three tries, and aiohttp two.
LASTING = ENDLESS, OUTAGE

_ON_THE_WIRE = {way: way for way in ("reset", "lose", "cut", "short", "long", "shifted", "unranged")}
WAYS = {
    "s3": {
        "throttled": s3_stub.error("SlowDown"),
        "timeout": s3_stub.error("RequestTimeout"),
        "internal": s3_stub.error("InternalError"),
        "409": s3_stub.error("ConditionalRequestConflict"),
        "429": s3_stub.error("TooManyRequests", headers={"Retry-After": "1"}),
        "expired": s3_stub.error("ExpiredToken"),
        "error in 200": s3_stub.error("InternalError", status=200),
        **_ON_THE_WIRE,
    },
    "gs": {
        "throttled": gcs_stub.error(503),
        "timeout": gcs_stub.error(408),
        "internal": gcs_stub.error(500),
        "409": gcs_stub.error(409),
        "429": gcs_stub.error(429, headers={"Retry-After": "1"}),
        "expired": gcs_stub.error(401),
        "error in 200": gcs_stub.error(500, status=200),
        **_ON_THE_WIRE,
    },
}
_ID = re.compile(r"[0-9a-f]{16,}")
_UPLOADS = {"PutObject", "UploadPart", "resume"}
_NO_BODY = {"PutObject", "UploadPart", "DeleteObject", "AbortMultipartUpload", "HeadObject", "begin", "delete"}


@dataclass
class Operation:
    """`old` and `new` give each shard's records by name. `run(folder, **options)` must return `result`, if given."""

    old: dict
    new: dict
    run: object
    result: object = None
    unindexed: bool = False
    earlier_run: object = None  # What writes `old`, where that is one set of shards.
    swept: str = ""  # A pattern for the names whose requests are broken.


def operations(size, least):
    """`least` is the most bytes that the store takes in one request."""
    is_small = size == "small"
    a, b, c = (f"{name}{'.gz' if is_small else ''}" for name in "abc")
    count, length = (40, 300) if is_small else (least // (MIB // 4) + 2, MIB // 4)
    first, second, few = noise(count, length, 1), noise(count, length, 2), noise(5, 300, 3)
    shard = [f"t-{number}{'.gz' if is_small else ''}" for number in range(3)]
    picks = [count - 1, 0, count // 2]

    def writing_shards(records, each):
        def run(folder, **options):
            pattern = f"{folder}/{shard[0].replace('0', '{shard}')}"
            with tfrfs.ShardedWriter(pattern, max_records=each, **options) as writer:
                writer.write_many(records)

        return run

    def writing(records, mode):
        return lambda folder, **options: write(f"{folder}/{a}", records, mode, **options)

    return {
        "write": Operation({}, {a: second}, writing(second, "w")),
        "overwrite": Operation({a: few}, {a: second}, writing(second, "w")),
        "x": Operation({}, {a: second}, writing(second, "x")),
        "append": Operation({a: first}, {a: first + few}, writing(few, "a")),
        "remove": Operation(
            {a: first},
            {a: first[:-2] + first[-1:]},
            lambda folder, **options: tfrfs.remove(f"{folder}/{a}", [count - 2], **options),
            result=1,
        ),
        "concat": Operation(
            {a: first, b: few, c: few[:1]},
            {a: first, b: few, c: first + few},
            lambda folder, **options: tfrfs.concat([f"{folder}/{a}", f"{folder}/{b}"], f"{folder}/{c}", **options),
            result=count + len(few),
        ),
        "sharded write": Operation(
            dict(zip(shard, (few[:1], few[1:2], few[2:3]), strict=True)),
            {shard[0]: second, shard[1]: few},
            writing_shards(second + few, count),
            earlier_run=writing_shards(few[:3], 1),
            # The requests that are not for the large shard are those of the small write.
            swept="" if is_small else r"t-0(\..*\.tmp)?$",
        ),
        "index": Operation(
            {a: first},
            {a: first},
            lambda folder, **options: tfrfs.build_index(f"{folder}/{a}", **options),
            unindexed=True,
        ),
        "read": Operation(
            *[{a: first, b: few}] * 2, lambda folder, **options: list(tfrfs.read(folder, **options)), result=first + few
        ),
        "take": Operation(
            *[{a: first}] * 2,
            lambda folder, **options: tfrfs.Reader(f"{folder}/{a}", **options).take(picks),
            result=[first[pick] for pick in picks],
        ),
    }


class Step(NamedTuple):
    """One request of an operation, as it can be recognised in another run."""

    action: str
    name: str
    part: str
    occurrence: int

    def can_fail_by(self, way):
        if way in ("shifted", "unranged"):
            return self.action in ("GetObject", "download", "xml_download")
        return way not in ("cut", "short", "long") or self.action not in _NO_BODY


class Case(NamedTuple):
    step: Step
    way: str
    burst: object
    tls: bool

    @property
    def outlasts_the_policy(self):
        """Credentials that are refused even when new get three tries."""
        return self.burst in LASTING or (self.way == "expired" and self.burst >= 3)


@dataclass
class Saboteur:
    """A stub's `fault`. It records each request, and breaks those that `case` names."""

    fault: object = None
    case: Case = None
    steps: list = field(default_factory=list)
    broken: int = 0

    def __post_init__(self):
        self._seen, self._lock = Counter(), threading.Lock()

    def __call__(self, request):
        part = request.query.get("partNumber") or request.headers["Range"] or request.headers["Content-Range"] or ""
        kind = request.action, _ID.sub("*", request.name), part
        with self._lock:
            self.steps.append(step := Step(*kind, self._seen[kind]))
            self._seen[kind] += 1
            if not self.case:
                return None
            target, _, burst, _ = self.case
            since = step.occurrence - target.occurrence if kind == target[:3] else -1
            if (since >= 0 and (burst in LASTING or since < burst)) or (burst == OUTAGE and self.broken):
                self.broken += 1
                return self.fault
        return None


class Violation(Exception):
    """Its first argument is the kind."""


class Trial:
    """One operation on one store. `stubs` has a server without TLS and one with, each with its `options`."""

    def __init__(self, scheme, stubs, operation):
        self.scheme, self.stubs, self.operation = scheme, stubs, operation
        self.folder = f"{scheme}://bkt/d"
        self._known = {}
        stub = self._reset(False, {}, 1)
        if operation.earlier_run:
            operation.earlier_run(self.folder, **stub.kw)
        for name, records in () if operation.earlier_run else operation.old.items():
            write(f"{self.folder}/{name}", records, index=not operation.unindexed, **stub.kw)
        self._start = stub.objects, next(stub.counter)
        self.steps = self.run(None).steps

    def cases(self):
        """Each request fails in each way: for a burst that passes, and for one that lasts.

        The lengths of the bursts and the use of TLS go round, so that each request and each way meets all of them.
        A request that carries a shard's bytes, where a retry can do most harm, gets every burst in every way.
        """
        for row, step in enumerate(sorted(one for one in self.steps if re.search(self.operation.swept, one.name))):
            for column, way in enumerate(filter(step.can_fail_by, WAYS[self.scheme])):
                turn = row + column
                for more in range(4 if step.action in _UPLOADS and ".tfrfs" not in step.name else 1):
                    yield Case(step, way, PASSING[(turn + more) % 4], tls=(turn // 4 + row // 2 + more) % 2 == 1)
                yield Case(step, way, LASTING[turn % 2], tls=turn // 2 % 2 == 1)

    def run(self, case):
        """Raises Violation."""
        stub = self._reset(bool(case and case.tls), *self._start)
        stub.fault = saboteur = Saboteur(case and WAYS[self.scheme][case.way], case)
        error = result = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            try:
                result = self.operation.run(self.folder, **stub.kw)
            except Exception as raised:
                error = raised
        stub.fault = None
        warned = " ".join(str(warning.message) for warning in caught if warning.category is RuntimeWarning)
        _require(not case or saboteur.broken, "not reached", saboteur.steps)
        lasted = bool(case and case.outlasts_the_policy)
        if error:
            self._check_failure(stub, error)
        else:
            self._check_success(stub, result, warned)
        if self._leftovers(stub):
            # Only a fault that also met the clean-up may leave something, and then not in silence.
            _require(lasted and (error or "was written, but" in warned), "leak", self._leftovers(stub))
            self._repair(stub)
            _require(not self._leftovers(stub), "leak", "after repair", self._leftovers(stub))
        _require(lasted or not (error or warned), "gave up", repr(error), warned)
        return saboteur

    def _check_success(self, stub, result, warned):
        operation = self.operation
        _require(operation.result in (None, result), "wrong in silence", "the result")
        shards, indexed = self._state(stub, "wrong in silence")
        _require(shards == operation.new, "wrong in silence", {name: len(shards[name]) for name in shards})
        _require(indexed or "was written, but not its index" in warned, "wrong in silence", "no index")

    def _check_failure(self, stub, error):
        operation = self.operation
        _require(isinstance(error, OSError | tfrfs.TFRecordError), "untyped error", repr(error))
        _require(not isinstance(error, tfrfs.CorruptError | tfrfs.BadIndexError), "false corruption", repr(error))
        if operation.earlier_run:
            try:
                tfrfs.Reader(self.folder, **stub.kw).close()
            except tfrfs.TFRecordError:
                self._repair(stub)
        shards, _ = self._state(stub, "torn")
        _require(shards in (operation.old, operation.new), "torn", {name: len(shards[name]) for name in shards})
        said = " ".join([str(error), *getattr(error, "__notes__", ())])
        is_told = "unknown whether" in said or isinstance(error, tfrfs.PartialWriteError) or "Undoing failed" in said
        _require(shards == operation.old or is_told, "applied in silence", repr(error))

    def _state(self, stub, kind):
        """Each shard's records, and whether all have an index. tfrfs must read just what is stored."""
        contents = stub.contents()
        key = tuple(sorted(_summary(stub, name) for name in contents if not name.endswith(".tmp")))
        if key not in self._known:
            try:
                shards = {name[2:]: parsed(data) for name, data in sorted(contents.items()) if ".tfrfs" not in name}
                infos = tfrfs.info(self.folder, **stub.kw) if shards else []
                read = tfrfs.Reader(self.folder, **stub.kw) if shards else []
                is_same = list(read) == [record for records in shards.values() for record in records]
            except Exception as error:
                raise Violation(kind, repr(error)) from error
            _require(is_same, kind, "reads as other records")
            # Equal states share their records, which may be large.
            shards = next((known for known in (self.operation.old, self.operation.new) if known == shards), shards)
            self._known[key] = shards, all(info.indexed for info in infos)
        return self._known[key]

    def _leftovers(self, stub):
        """A GCS session that never finished stores nothing, and expires."""
        shards = [name for name in stub.objects if ".tfrfs" not in name]
        wanted = {*shards, *(f"d/.tfrfs/{name[2:]}.idx" for name in shards)}
        others = [name for name in stub.objects if name not in wanted]
        if self.operation.earlier_run:
            manifest = next((name for name in others if re.fullmatch(r"d/\.tfrfs/sets/[^/]*\.json", name)), None)
            others = [name for name in others if name != manifest]
        return others + [f"upload of {upload.name}" for upload in getattr(stub, "uploads", {}).values()]

    def _repair(self, stub):
        try:
            tfrfs.repair(self.folder, **stub.kw)
        except Exception as error:
            is_empty = isinstance(error, FileNotFoundError) and not stub.objects
            _require(is_empty, "repair failed", repr(error))

    def _reset(self, tls, objects, count):
        stub = self.stubs[tls]
        with stub.lock:
            stub.objects = {name: copy.copy(found) for name, found in objects.items()}
            stub.counter, stub.fault, stub.log = itertools.count(count), None, []
            for name in ("uploads", "sessions", "finished"):
                getattr(stub, name, {}).clear()
        return stub


def _summary(stub, name):
    """All that a reader can see of an object, less the random ids."""
    found = stub.objects[name]
    if "/sets/" in name:
        return _ID.sub("*", name), _ID.sub("*", stub.contents()[name].decode())
    if isinstance(found, dict):
        return name, found["crc32c"], found["generation"], found["metadata"].get("tfrfs-label", "")
    return name, found.etag, found.headers.get("x-amz-meta-tfrfs-label", "")


def _require(condition, kind, *details):
    if not condition:
        raise Violation(kind, *details)
