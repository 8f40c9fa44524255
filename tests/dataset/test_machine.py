"""Seeded histories of commits, faults, stalls and vacuums, each step compared with a model made of lists."""

import contextlib
import fnmatch
import itertools
import random
import time
import types
import warnings
from collections import Counter
from datetime import timedelta

import pytest

import tfrfs
from tests.dataset.support import NOW, add, batch, stored_files
from tests.storage.s3_stub import error
from tests.storage.stub_server import Reply
from tfrfs.dataset import committing, staging, vacuum

DAY = 86400
GLOBS = ["*", "*/*", "*.tfrecord*", "**/*.tfrecord*", "**/*.gz", "**/part-*", "**/*-of-*"]


class Machine:
    """`versions[v]` has the records of version v, and `times[v]` is when it was made."""

    RULES = (
        *("append", "append", "append", "retry", "replace", "remove", "remove", "compact", "restore", "clean", "wait"),
        *("follow", "stalled_writer", "swept_writer", "stalled_removal", "stalled_restore", "long_reader", "crowd"),
    )

    def __init__(self, place, seed, monkeypatch):
        self.place, self.random, self.monkeypatch = place, random.Random(seed), monkeypatch
        self.dataset, self.names = tfrfs.Dataset(place.root, **place.kw), itertools.count()
        self.versions, self.times, self.metadata, self.ids, self.appended = [[]], [0], [{}], {}, {}
        self.now, self.followed, self.promised, self.stall = 1.8e9, 0, 1, None
        self.seen = Counter()
        clock = types.SimpleNamespace(time=lambda: self.now, monotonic=time.monotonic)
        for module in (committing, staging, vacuum):
            monkeypatch.setattr(module, "time", clock)
        next_header = committing.Committer._after

        def after_a_stall(*args):
            stall, self.stall = self.stall, None
            if stall:
                stall()
            return next_header(*args)

        monkeypatch.setattr(committing.Committer, "_after", after_a_stall)
        self.committed(add(self.dataset, [], compression=self.random.choice([None, "gzip", "zlib"])).version, [])

    def run(self, steps):
        rules = list(self.RULES) * (steps // len(self.RULES))
        self.random.shuffle(rules)
        for rule in rules:
            getattr(self, rule)()
            reader = tfrfs.Reader(self.dataset)
            assert (reader.version, len(reader)) == (len(self.versions) - 1, len(self.latest)), rule
            assert list(reader) == self.latest and self.dataset.metadata == self.metadata[-1], rule
        self.clean(NOW)
        self.follow()
        assert [each.records for each in self.dataset.history()] == list(map(len, self.versions[1:]))
        assert tfrfs.verify(self.dataset) == []

    @property
    def latest(self):
        return self.versions[-1]

    def committed(self, version, records, new=(), metadata=None):
        assert version == len(self.versions), "a version was skipped, or its number was used twice"
        self.versions.append(list(records))
        self.times.append(self.now)
        self.metadata.append(self.metadata[-1] if metadata is None else metadata)
        self.appended |= {version: list(new)} if new else {}

    def fresh(self):
        return batch(next(self.names), self.random.randint(1, 4))

    def append(self, id=None):
        records, id = self.fresh(), id or self.random.choice([None, f"id {next(self.names)}"])
        changes = self.random.choice([{}, {}, {"note": next(self.names)}])
        writer = add(self.dataset, records, id=id, max_records=self.random.choice([None, 2]), metadata=changes)
        self.committed(writer.version, self.latest + records, records, self.metadata[-1] | changes)
        self.ids |= {id: writer.version} if id else {}
        assert not writer.is_duplicate

    def retry(self):
        for id in self.random.sample(sorted(self.ids), min(2, len(self.ids))):
            writer = add(self.dataset, self.fresh(), id=id)
            assert (writer.version, writer.is_duplicate) == (self.ids[id], True)

    def replace(self):
        records = self.fresh()
        self.committed(add(self.dataset, records, "w").version, records, records)

    def remove(self):
        doomed = set(self.random.sample(self.latest, min(len(self.latest), self.random.randint(1, 3))))
        positions = [place for place, record in enumerate(self.latest) if record in doomed]
        assert self.dataset.remove(self.random.choice([positions, doomed.__contains__])) == len(doomed)
        if doomed:
            self.committed(self.dataset.version, [record for record in self.latest if record not in doomed])

    def compact(self):
        if self.dataset.compact(max_bytes=self.random.choice([200, 10**6])):
            self.committed(self.dataset.version, self.latest)

    def restore(self, version=None):
        version = version or self.random.randrange(max(1, self.promised - 2), len(self.versions))
        try:
            self.committed(self.dataset.restore(version), self.versions[version], metadata=self.metadata[version])
        except tfrfs.ExpiredVersionError:
            assert version < self.promised
            self.seen["a restore of deleted shards is refused"] += 1

    def wait(self):
        self.now += self.random.choice([1, 3, 10]) * DAY

    def clean(self, older_than=None):
        older_than = self.random.choice([NOW, timedelta(2), timedelta(7)]) if older_than is None else older_than
        before, stall = len(self.versions) - 1, self.stall
        current_then = max(v for v, made in enumerate(self.times) if made <= self.now - older_than.total_seconds())
        report = self.dataset.vacuum(older_than)
        if self.dataset.version >= len(self.versions):
            self.committed(self.dataset.version, self.latest)
        self.promised = max(self.promised, min(before, current_then))
        for version in {self.promised, self.random.randrange(self.promised, len(self.versions))}:
            assert list(tfrfs.read(self.dataset, version=version)) == self.versions[version]
        if older_than == NOW and self.stall is stall is None and not self.seen["stalls under way"]:
            self.require_erased(report)

    def require_erased(self, report):
        files = stored_files(self.place)
        shards = {name.rpartition("/")[2].removesuffix(".idx") for name in files if ".shard" in name}
        assert report.is_erased and shards == {url.rpartition("/")[2] for url in self.dataset.files()}
        assert not [name for name in files if name.endswith(".tmp")]
        gone = set(itertools.chain(*self.versions)) - set(self.latest)
        assert not [record for record in gone if any(record in data for data in files.values())]
        self.seen["no orphan, and no erased record, is left"] += bool(gone)
        for name, pattern in itertools.product(files, GLOBS):
            depth_fits = "**" in pattern or name.count("/") == pattern.count("/")
            assert not (depth_fits and fnmatch.fnmatch(name.rpartition("/")[2], pattern.rpartition("/")[2]))
        self.seen["no glob sees a shard"] += 1

    def follow(self):
        """A commit whose shards have gone gives those of its records that are still in the dataset."""
        with warnings.catch_warnings(action="ignore"):
            got = {version: list(records) for version, records in self.dataset.follow(self.followed, timeout=0)}
        assert list(got) == [version for version in self.appended if version > self.followed]
        for version, records in got.items():
            whole = self.appended[version]
            assert records == [record for record in whole if record in records]
            assert set(records) >= set(whole) & set(self.latest) and (records == whole or version < self.promised)
            self.seen["a follower finds records whose shards have gone"] += records not in ([], whole)
        self.followed = len(self.versions) - 1

    @contextlib.contextmanager
    def stalling(self, *steps):
        """The next commit stops just before it puts its entry, and these steps overtake it."""

        def overtake():
            self.seen["stalls under way"] += 1
            for step in steps:
                step()
            self.seen["stalls under way"] -= 1

        self.stall = overtake
        try:
            yield
        finally:
            self.stall = None

    def stalled_writer(self):
        with self.stalling(self.append, self.compact, self.remove, lambda: self.clean(NOW)):
            self.append()
        self.seen["a stalled writer commits after a clean-up, and is seen"] += 1

    def swept_writer(self):
        """A vacuum takes it for dead."""

        def sweep():
            with self.monkeypatch.context() as patch:
                patch.setattr(vacuum, "is_running", lambda owner: False)
                self.clean(NOW)

        with self.stalling(sweep), pytest.raises(tfrfs.ConflictError, match="cleared"):
            self.append()
        self.seen["a writer whose shards were swept is refused"] += 1

    def stalled_removal(self):
        self.append()
        doomed, shard = self.latest[-1], self.dataset.files()[-1]
        rival = self.random.choice([self.append, self.compact, self.remove, self.restore, self.replace])
        survives = []
        with self.stalling(rival, lambda: survives.append(shard in self.dataset.files())):
            try:
                self.dataset.remove([-1])
            except tfrfs.ConflictError:
                assert survives == [False]
                self.seen["a removal conflicts"] += 1
                return
        assert survives == [True]
        self.committed(self.dataset.version, [record for record in self.latest if record != doomed])
        self.seen["a removal rebases"] += 1

    def stalled_restore(self):
        """It races a vacuum, and either may win."""
        self.append()
        version = len(self.versions) - 1
        self.replace()
        if self.random.random() < 0.5:
            with self.stalling(lambda: self.clean(NOW)), pytest.raises(tfrfs.ExpiredVersionError):
                self.dataset.restore(version)
        else:
            with self.stalling(lambda: self.restore(version)):
                self.clean(NOW)
            assert self.latest == self.versions[version]
        self.seen["a restore races a vacuum"] += 1

    def long_reader(self):
        """Its shards are old, and their retirement is not."""
        self.append()
        self.now += 30 * DAY
        reader, records = tfrfs.Reader(self.dataset), self.latest
        self.now += 1
        self.replace()
        self.now += 6 * DAY
        self.clean(timedelta(7))
        assert list(reader) == records
        self.seen["a vacuum spares a long reader"] += 1

    def crowd(self):
        """One writer loses many races in a row, and the last of them to its own retry."""
        id, left = f"id {next(self.names)}", self.random.choice([3, 20])

        def overtake():
            nonlocal left
            left -= 1
            self.append(None if left else id)
            self.stall = overtake if left else None

        self.stall = overtake
        assert add(self.dataset, self.fresh(), id=id).is_duplicate and not left
        self.seen["a committer outlasts a crowd"] += 1


class S3Machine(Machine):
    RULES = (*Machine.RULES, "lost_reply", "try_again", "unknown_outcome", "late_arrival")

    def __init__(self, server, *args):
        self.server = server
        super().__init__(*args)

    @contextlib.contextmanager
    def failing(self, faults, then=None):
        """A burst of faults for the next entry's PUT. From the first on, `then` answers other requests for the log."""
        faults, puts = list(faults), []

        def fault(request):
            if request.action == "PutObject" and "/log/" in request.name and faults:
                puts.append(request)
                return faults.pop(0)
            return then if puts and "/log/" in request.name else None

        self.server.fault = fault
        tfrfs.set_retry_policy(tfrfs.RetryPolicy(patience=0.5) if then else None)
        try:
            yield puts
        finally:
            self.server.fault = None
            tfrfs.set_retry_policy(None)
        assert puts

    def lost_reply(self):
        self.append()
        with self.failing(["lose", "reset", "lose"]):
            self.random.choice([self.append, self.remove, self.replace])()
        self.seen["a lost reply commits once"] += 1

    def try_again(self):
        with self.failing([error("ConditionalRequestConflict")] * 3):
            self.append()
        self.seen["a 409 is tried again"] += 1

    def unknown_outcome(self):
        records, id = self.fresh(), f"id {next(self.names)}"
        with self.failing(["lose"], then=error("InternalError")), pytest.raises(OSError, match="unknown"):
            add(self.dataset, records, id=id)
        self.committed(self.dataset.version, self.latest + records, records)
        assert add(self.dataset, records, id=id).is_duplicate
        self.seen["an unknown outcome keeps its data"] += 1

    def late_arrival(self):
        """The request arrives after its writer has given up, and perhaps after a vacuum too."""
        records = self.fresh()
        with self.failing(["reset"], then=error("InternalError")) as puts, pytest.raises(OSError, match="unknown"):
            add(self.dataset, records)
        if is_swept := self.random.random() < 0.5:
            with self.monkeypatch.context() as patch:
                patch.setattr(vacuum, "is_running", lambda owner: False)
                self.clean(NOW)
        with pytest.raises(Reply) if is_swept else contextlib.nullcontext():
            self.server.respond(puts[0])
            self.committed(self.dataset.version, self.latest + records, records)
        self.seen["a late entry has its data, or is refused"] += 1


TRAPS = {
    "a stalled writer commits after a clean-up, and is seen",
    "a writer whose shards were swept is refused",
    "a vacuum spares a long reader",
    "a committer outlasts a crowd",
    "a restore races a vacuum",
    "no orphan, and no erased record, is left",
    "no glob sees a shard",
}
S3_TRAPS = {
    "a lost reply commits once",
    "an unknown outcome keeps its data",
    "a late entry has its data, or is refused",
    "a 409 is tried again",
}


def test_in_memory_and_on_disk(memory, local, monkeypatch):
    seen = Counter()
    for seed, (place, steps) in enumerate([(memory, 110), (memory, 110), (memory, 110), (local, 40)]):
        with monkeypatch.context() as patch:
            machine = Machine(type(place)(place / str(seed)), seed, patch)
            machine.run(steps)
        seen += machine.seen
    rarer = {"a removal rebases", "a removal conflicts", "a follower finds records whose shards have gone"}
    assert set(seen) >= TRAPS | rarer


def test_on_s3_with_faults(s3_server, strict_s3, monkeypatch):
    machine = S3Machine(s3_server, strict_s3, 0, monkeypatch)
    machine.run(44)
    assert set(+machine.seen) >= TRAPS | S3_TRAPS
