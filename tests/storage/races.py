"""What a store that stops concurrent writers must do. Import these where `place` is such a store."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfrfs
from tests.reference import write
from tfrfs.storage.resolve import Resolver


def locate(place, name):
    return Resolver(**place.kw).locate(place / name)


def test_racing_appends_lose_nothing(place):
    url = write(place / "a", [b"first"], **place.kw)

    def append(worker):
        for number in range(5):
            for _ in range(500):
                with contextlib.suppress(tfrfs.ConflictError, tfrfs.BadIndexError):
                    write(url, [b"%d %d" % (worker, number)], "a", **place.kw)
                    break

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(append, range(5)))
    appended = [b"%d %d" % (worker, number) for worker in range(5) for number in range(5)]
    assert sorted(tfrfs.Reader(url, **place.kw)) == [*appended, b"first"]
    assert tfrfs.verify(url, **place.kw) == []


def test_mode_x_has_one_winner(place):
    def create(job):
        with contextlib.suppress(FileExistsError):
            write(place / f"new/{job // 4}", [b"%d" % job], "x", **place.kw)
            return b"%d" % job

    with ThreadPoolExecutor(4) as pool:
        winners = list(filter(None, pool.map(create, range(40))))
    assert winners == list(tfrfs.Reader(place / "new", **place.kw)) and len(winners) == 10


def test_every_replacement_is_a_new_version(place):
    location, versions = locate(place, "a"), []
    for content in (b"one", b"two", b"six"):
        with location.staging() as stage:
            stage.write(content)
        versions.append(repr(stage.version))
        assert repr(pickle.loads(pickle.dumps(location)).find().version) == versions[-1]
    assert len(set(versions)) == 3


def test_a_move_keeps_its_precondition_and_happens_once(place):
    target = locate(place, "deep/er/a")
    first, second = target.beside("..first"), target.beside("..second")
    first.put([b"first"]), second.put([b"second"])
    version, moved = target.store.move(first, target, "absent"), target.find()
    assert version == moved.version
    with pytest.raises((FileNotFoundError, tfrfs.ConflictError)):
        target.store.move(first, target, "absent")
    with pytest.raises(FileExistsError):
        target.store.move(second, target, "absent")
    target.put([b"a concurrent write"])
    with pytest.raises(tfrfs.ConflictError):
        target.store.move(second, target, moved)
    assert (target.get(), second.get()) == (b"a concurrent write", b"second")
    target.store.move(second, target, target.find())
    assert (target.get(), place.names()) == (b"second", ["deep/er/a"])


def test_the_same_move_from_two_threads(place):
    def move(number):
        target = locate(place, f"{number // 2}")
        with contextlib.suppress(FileNotFoundError, FileExistsError, tfrfs.ConflictError):
            return target.store.move(target.beside(f"staged-{number // 2}"), target, "absent")

    for number in range(6):
        place.put(f"staged-{number}", b"%d" % number)
    with ThreadPoolExecutor(2) as pool:
        versions = list(pool.map(move, range(12)))
    for number in range(6):  # Both may learn that the move was made.
        assert set(versions[2 * number :][:2]) - {None} == {locate(place, f"{number}").find().version}
    assert {name: place.get(name) for name in place.names()} == {str(n): b"%d" % n for n in range(6)}


def test_a_removal_spares_a_later_version(place):
    location = locate(place, "a")
    location.put([b"old"])
    old = location.find()
    location.put([b"newer"])
    location.store.remove(location, old)
    assert location.get() == b"newer"
    for _ in range(2):
        location.store.remove(location, location.find())
        assert location.find() is None


def test_a_missing_folder_has_no_files(place):
    location = locate(place, "a")
    location.put([b"a"])
    assert location.store.files_under(location.beside(".tfrfs", "sets").path) == {}
    assert location.store.glob(location.beside("nothing", "*").path) == {}
