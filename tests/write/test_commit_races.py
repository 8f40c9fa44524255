"""Two writers, a reader and a repair take turns at their storage calls, in seeded orders."""

import contextlib
import itertools
import random
import threading
import uuid

import pytest

import tfrfs
from tests.reference import framed, write
from tests.storage.s3_stub import s3_stub
from tests.write.set_changes import NEW, NUMBERED, OLD, litter, outcome, write_parts, write_set
from tfrfs.storage import memory, retry, write_ids
from tfrfs.storage.local import LocalStore
from tfrfs.storage.s3 import S3Store

OTHER = [*NEW[:2], b"other 2", b"other 3"]  # Its first shard equals that of NEW, and so has the same ETag.

# Each maps the records that it found to those that it leaves.
WRITERS = {
    "longer run": (lambda root, **kw: write_set(f"{root}/{NUMBERED}", NEW, **kw), lambda old: NEW),
    "shorter run": (lambda root, **kw: write_set(f"{root}/{NUMBERED}", OTHER, **kw), lambda old: OTHER),
    "split": (lambda root, **kw: tfrfs.split(root, f"{root}/{NUMBERED}", shards=2, **kw), lambda old: old),
    "remove": (lambda root, **kw: tfrfs.remove(root, [0, -1], **kw), lambda old: old[1:-1]),
    "parts": (lambda root, **kw: write_parts(root, NEW[:4], **kw), lambda old: NEW[:4]),
    "other parts": (lambda root, **kw: write_parts(root, OTHER, **kw), lambda old: OTHER),
}
PAIRS = [
    *itertools.combinations(["longer run", "shorter run", "split", "remove"], 2),
    ("remove", "remove"),
    ("parts", "other parts"),
]


class Scheduler:
    """Only one actor runs at a time. At each storage call it may be made to wait for the others."""

    def __init__(self):
        self._own = threading.local()

    def run(self, seed, *actions):
        """What each action returned or raised."""
        self._random = random.Random(seed)
        self._switching = self._random.choice([0.02, 0.1, 0.5])
        self._turns, results = [threading.Semaphore(0) for _ in actions], [None] * len(actions)

        def act(number, turn):
            self._own.turn = turn
            turn.acquire()
            try:
                results[number] = actions[number]()
            except Exception as error:
                results[number] = error
            self._turns.remove(turn)
            if self._turns:
                self._random.choice(self._turns).release()

        threads = [threading.Thread(target=act, args=pair, daemon=True) for pair in enumerate(self._turns)]
        [thread.start() for thread in threads]
        self._random.choice(self._turns).release()
        [thread.join() for thread in threads]
        return results

    def pause(self, certainly=False):
        turn = getattr(self._own, "turn", None)
        if turn and (certainly or self._random.random() < self._switching):
            self._random.choice(self._turns).release()
            turn.acquire()

    @contextlib.contextmanager
    def step(self):
        """Nobody else runs inside one."""
        self.pause()
        turn, self._own.turn = getattr(self._own, "turn", None), None
        try:
            yield
        finally:
            self._own.turn = turn

    def make_steps(self, monkeypatch, owner, *names):
        for name in names:
            monkeypatch.setattr(owner, name, self.step()(getattr(owner, name)))


@pytest.fixture
def scheduler(monkeypatch):
    scheduler = Scheduler()
    monkeypatch.setattr(retry, "sleep", lambda seconds: scheduler.pause(certainly=True))
    return scheduler


@pytest.fixture(params=["local", "no locks", "s3"])
def folders(request, monkeypatch, scheduler, tmp_path):
    """Empty folders, as many as this store has time for, each with its keywords and a way to list it."""
    if request.param == "local":
        real_lock = LocalStore.lock

        @contextlib.contextmanager
        def lock(store, location):
            with scheduler.step(), real_lock(store, location):
                yield

        monkeypatch.setattr(LocalStore, "lock", lock)
        scheduler.make_steps(monkeypatch, LocalStore, "stat", "open", "stage", "move", "remove", "glob", "files_under")
        roots = (tmp_path / str(number) for number in range(25))
        yield ((str(root), {}, lambda root=root: list(map(str, root.rglob("*")))) for root in roots)
    elif request.param == "no locks":  # As an object store, but fast enough for many orders.
        monkeypatch.setattr(memory.MemoryStore, "lock", lambda *_: contextlib.nullcontext())
        monkeypatch.setattr(memory.MemoryStore, "has_locks", False)
        monkeypatch.setattr(memory.MemoryStore, "is_remote", True)
        monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.store", files := {})
        scheduler.make_steps(monkeypatch, memory.MemoryStore, "stat", "read", "move", "remove", "glob", "files_under")
        scheduler.make_steps(monkeypatch, memory._Stage, "publish")
        yield (files.clear() or (f"memory://{uuid.uuid4().hex}", {}, lambda: list(files)) for _ in range(120))
    else:
        monkeypatch.setattr(S3Store, "concurrency", property(lambda _: 1, lambda *_: None), raising=False)
        scheduler.make_steps(monkeypatch, S3Store, "request_once")
        with s3_stub() as stub:
            yield (stub.objects.clear() or ("s3://bkt/d", stub.kw, lambda: list(stub.objects)) for _ in range(6))


def read_until_refused(src, opener, **kw):
    records = []
    try:
        records.extend(opener(src, **kw))
    except (tfrfs.ConflictError, FileNotFoundError) as error:
        return records, error
    return records, None


@pytest.mark.filterwarnings("ignore:.*may hold removed records")
@pytest.mark.parametrize("pair", PAIRS, ids=" and ".join)
def test_two_writers_and_a_reader(folders, scheduler, monkeypatch, pair):
    (first, first_effect), (second, second_effect) = (WRITERS[name] for name in pair)
    is_running, winners = write_ids.is_running, set()
    for seed, (root, kw, names) in enumerate(folders):
        old = [] if seed % 4 == 3 else OLD
        if old:
            write_parts(root, old, **kw) if "parts" in pair else write_set(f"{root}/{NUMBERED}", old, **kw)
        # On other machines, nobody can tell a writer that runs from one that has died.
        monkeypatch.setattr(write_ids, "is_running", (lambda write_id: None) if seed % 2 else is_running)
        src, opener = root + ["", "/**/*t-*"][seed // 2 % 2], [tfrfs.read, tfrfs.Reader][seed % 3 == 0]
        *results, (read, refusal), repaired = scheduler.run(
            f"{pair} {seed}",
            lambda: first(root, **kw),  # noqa: B023
            lambda: second(root, **kw),  # noqa: B023
            lambda: read_until_refused(src, opener, **kw),  # noqa: B023
            lambda: seed % 5 == 1 and tfrfs.repair(root, **kw),  # noqa: B023
        )
        for error in (result for result in [*results, repaired] if isinstance(result, Exception)):
            if not isinstance(error, tfrfs.ConflictError | OSError | ValueError):
                raise error
        effects = [
            effect for effect, result in zip([first_effect, second_effect], results, strict=True)
            if not isinstance(result, Exception)
        ]  # fmt: skip
        histories = [
            list(itertools.accumulate(order, lambda state, effect: effect(state), initial=old))
            for order in itertools.permutations(effects)
        ]
        final = outcome(root, tfrfs.Reader, **kw) or []
        states = [state for history in histories if history[-1] == final for state in history]
        assert states, f"seed {seed}: an acknowledged change is lost, or a refused one is there: {final} {results}"
        if refusal:
            assert any(read == state[: len(read)] for state in states), f"seed {seed}"
        else:
            assert read in states, f"seed {seed}"
        assert not litter(names()), f"seed {seed}"
        assert not final or tfrfs.verify(root, **kw) == [], f"seed {seed}"
        winners.add(len(effects))
    assert winners - {0}


@pytest.mark.parametrize("old", [[], OLD], ids=["first write", "rewrite"])
def test_of_two_open_writers_the_later_to_close_gets_a_conflict(place, old):
    url = place / NUMBERED
    if old:
        write_set(url, old, **place.kw)
    loser = tfrfs.ShardedWriter(url, max_records=2, **place.kw)
    loser.write_many(NEW)
    write_set(url, OTHER, **place.kw)
    with pytest.raises(tfrfs.ConflictError):
        loser.close()
    assert list(tfrfs.Reader(place.root, **place.kw)) == OTHER and not litter(place.names())


def test_a_stream_never_mixes_two_cuts_of_a_set(local):
    write_set(local / NUMBERED, OLD)
    stream = tfrfs.read(local.root)
    assert [next(stream), next(stream)] == OLD[:2]
    tfrfs.split(local.root, local / NUMBERED, shards=2)
    with pytest.raises(tfrfs.ConflictError):
        next(stream)


def test_a_stream_goes_on_where_only_later_shards_have_changed(local):
    write_set(local / NUMBERED, OLD)
    stream = tfrfs.read(local.root)
    assert next(stream) == OLD[0]
    tfrfs.remove(local.root, [2, 5])
    assert list(stream) == [OLD[1], OLD[3], OLD[4]]


def test_a_stream_goes_on_while_local_shards_are_appended_to(local):
    urls = write_set(local / NUMBERED, OLD)
    stream = tfrfs.read(local.root)
    assert next(stream) == OLD[0]
    for url in urls:
        write(url, [b"more"], "a")
    assert list(stream) == [*OLD[1:4], b"more", *OLD[4:], b"more"]


def test_a_stream_does_not_take_larger_files_copied_over_its_shards_for_appends(local):
    write_set(local / NUMBERED, OLD)
    stream = tfrfs.read(local.root)
    assert [next(stream), next(stream)] == OLD[:2]
    for number in range(3):
        local.put(f"t-0000{number}", framed(NEW))
    with pytest.raises(tfrfs.ConflictError):
        next(stream)
