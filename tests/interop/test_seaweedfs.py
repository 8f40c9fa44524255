"""Races and rough networks, on an S3 server that enforces preconditions."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tfrfs
from tests.reference import make_records, noise, write
from tfrfs.storage.s3_upload import S3Upload

SIZES = {"one request": noise(3, 100), "multipart": noise(7, 1 << 20)}


def overtake(monkeypatch, other_write):
    """Let a concurrent writer publish after our last stat, so that only the server's precondition can stop us."""
    real = S3Upload._publish

    def publish(self):
        monkeypatch.undo()
        other_write()
        return real(self)

    monkeypatch.setattr(S3Upload, "_publish", publish)


@pytest.mark.parametrize("records", [[], *SIZES.values()], ids=len)
def test_mode_x(seaweed, monkeypatch, records):
    overtake(monkeypatch, lambda: write(seaweed / "a", [b"theirs"], "x", **seaweed.kw))
    with pytest.raises(FileExistsError):
        write(seaweed / "a", records, "x", **seaweed.kw)
    assert list(tfrfs.Reader(seaweed / "a", **seaweed.kw)) == [b"theirs"]
    assert (seaweed.names(), seaweed.pending_uploads()) == ([".tfrfs/a.idx", "a"], [])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("edit", ["append", "remove", "concat"])
def test_an_overtaken_edit(seaweed, monkeypatch, size, edit):
    url, options = write(seaweed / "a.gz", SIZES[size], **seaweed.kw), seaweed.kw
    overtake(monkeypatch, lambda: write(url, [b"theirs"], "a", **options))
    edits = {
        "append": lambda: write(url, [b"mine"], "a", **options),
        "remove": lambda: tfrfs.remove(url, [-1], **options),
        "concat": lambda: tfrfs.concat([url, url], url, **options),
    }
    with pytest.raises(tfrfs.ConflictError):
        edits[edit]()
    assert list(tfrfs.Reader(url, **options)) == [*SIZES[size], b"theirs"]
    assert (seaweed.names(), seaweed.pending_uploads()) == ([".tfrfs/a.gz.idx", "a.gz"], [])


def test_a_shard_made_by_copying_can_be_copied_again(seaweed):
    url = write(seaweed / "a", SIZES["multipart"], **seaweed.kw)
    for _ in range(3):
        write(url, [b"more"], "a", **seaweed.kw)
    assert list(tfrfs.Reader(url, **seaweed.kw)) == SIZES["multipart"] + [b"more"] * 3


def test_a_source_replaced_before_the_server_copies_it(seaweed, monkeypatch):
    url, real = write(seaweed / "a", SIZES["multipart"], **seaweed.kw), S3Upload._copy_part

    def copy_part(*args):
        write(url, noise(7, 1 << 20, seed=1), **seaweed.kw)
        return real(*args)

    monkeypatch.setattr(S3Upload, "_copy_part", copy_part)
    with pytest.raises(tfrfs.ConflictError):
        tfrfs.concat(url, seaweed / "b", **seaweed.kw)
    assert (seaweed.names(), seaweed.pending_uploads()) == ([".tfrfs/a.idx", "a"], [])


@pytest.mark.filterwarnings("ignore:.*was written, but:RuntimeWarning")
@pytest.mark.parametrize("rough", [False, True])
def test_readers_writers_and_editors_at_once(seaweed, watched, rough):
    proxy, place = watched(seaweed)
    options = {"storage_options": place.options | {"config_kwargs": {"read_timeout": 2}}}
    base, big, rng = make_records(400, 8, 200), noise(12, 1 << 20), random.Random(0)
    url, done = write(seaweed / "log.gz", base, **seaweed.kw), threading.Event()
    faults = [None] * 100 + ["reset", "cut", "lose", 500, 503] * 2 + ["stall"]

    def fault(request):
        chosen = rng.choice(faults) if rough else None
        # The id of an upload is in the reply, so nobody could abort one whose reply was lost.
        return "reset" if chosen in ("cut", "lose") and request.target.endswith("?uploads") else chosen

    proxy.fault = fault
    descriptors = psutil.Process().num_fds()

    def until_it_wins(edit):
        """A delayed index can stand briefly beside a later shard. At the end, verify shows that it never stays."""
        for _ in range(200):
            with contextlib.suppress(tfrfs.ConflictError, tfrfs.BadIndexError):
                return edit()
        raise AssertionError("never won")

    def append(worker):
        for number in range(5):
            until_it_wins(lambda: write(url, [b"w%d %d" % (worker, number)], "a", **options))  # noqa: B023

    def remove():
        for record in base[-3:]:
            assert until_it_wins(lambda: tfrfs.remove(url, record.__eq__, **options)) == 1  # noqa: B023

    def read():
        while not done.is_set():
            with contextlib.suppress(tfrfs.ConflictError, tfrfs.BadIndexError):
                assert list(itertools.islice(tfrfs.read(url, **options), 300)) == base[:300]
                assert tfrfs.Reader(url, **options).take([299, 5]) == [base[299], base[5]]

    def write_and_read_back():
        assert list(tfrfs.read(write(seaweed / "big", big, **options), **options)) == big

    with ThreadPoolExecutor(7) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            jobs = [*(pool.submit(append, n) for n in range(3)), pool.submit(remove), pool.submit(write_and_read_back)]
            [job.result() for job in jobs]
        finally:
            done.set()
        [reader.result() for reader in readers]

    got = list(tfrfs.Reader(url, **seaweed.kw))
    assert got[:397] == base[:397] and sorted(got[397:]) == [b"w%d %d" % (w, n) for w in range(3) for n in range(5)]
    assert (tfrfs.verify(seaweed.root, **seaweed.kw), seaweed.pending_uploads()) == ([], [])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tfrfs")]
    assert psutil.Process().num_fds() < descriptors + 3 * 20  # A pooled connection takes three, with the proxy's two.
