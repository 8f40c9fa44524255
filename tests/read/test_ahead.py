"""Several shards of another tool's gzip, which are inflated at once and still come out in order."""

import gzip
import io
import os
import threading

import pytest

import tfrfs
from tests.reference import framed, noise, run_python
from tfrfs.format.members import parse_member
from tfrfs.read import ahead, stream

RECORDS = noise(1200, 3000)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "usable_cores", lambda: 3)
    monkeypatch.setattr(stream, "_INFLATED_AHEAD", 3)  # So that each thread pauses after every piece.
    paths = [tmp_path / f"part-{number}.gz" for number in range(5)]
    for number, path in enumerate(paths):
        data = framed([b"%d" % number, *RECORDS])
        path.write_bytes(data if number == 2 else gzip.compress(data, 1))
    return paths


def expected(count=5):
    return [record for number in range(count) for record in [b"%d" % number, *RECORDS]]


def test_later_shards_are_under_way_but_bounded(shards, monkeypatch):
    started, init = [], ahead.EventsAhead.__init__
    monkeypatch.setattr(ahead.EventsAhead, "__init__", lambda self, *args: (started.append(self), init(self, *args))[1])
    records = tfrfs.read(shards)
    assert next(records) == b"0" and len(started) == 2
    started[1]._worker.submit(int).result()
    assert started[1]._ready.qsize() == 1
    assert [b"0", *records] == expected() and len(started) == 4


def test_damage_comes_in_its_turn_and_on_the_callers_thread(shards):
    data = bytearray(framed([b"1", *RECORDS]))
    data[17 + 500 * 3016 + 20] ^= 1
    shards[1].write_bytes(gzip.compress(data, 1))
    whole, seen = expected(), []
    with pytest.raises(tfrfs.CorruptError, match=r"part-1.gz: record 501"):
        seen.extend(tfrfs.read(shards))
    assert seen == whole[: 1201 + 501]

    seen = []
    seen.extend(tfrfs.read(shards, on_corrupt=lambda error: seen.append((error.record, threading.get_ident()))))
    assert seen == [*whole[: 1201 + 501], (501, threading.get_ident()), *whole[1201 + 502 :]]


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-40_000], lambda data: data + b"more", lambda data: data[:-5] + b"00000"]
)
def test_damaged_gzip_gives_the_records_and_the_error_of_one_thread(shards, monkeypatch, harm):
    shards[0].write_bytes(harm(shards[0].read_bytes()))

    def outcome(cores):
        monkeypatch.setattr(stream, "usable_cores", lambda: cores)
        with pytest.raises(tfrfs.CorruptError) as caught:
            (seen := []).extend(tfrfs.read(shards))
        assert len(seen) > 1000
        return seen, str(caught.value)

    assert outcome(3) == outcome(1)


def test_a_later_shard_that_cannot_be_opened_waits_its_turn(shards):
    records, seen = tfrfs.read(shards), []
    shards[1].unlink()
    with pytest.raises(FileNotFoundError):
        seen.extend(records)
    assert seen == expected(1)


def test_closing_ends_the_threads(shards):
    before, records = set(threading.enumerate()), tfrfs.read(shards)
    next(records)
    records.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_is_refused_and_an_unfinished_stream_lets_the_program_exit(shards):
    code = """
        import os, sys, tfrfs
        tfrfs.read.__globals__["usable_cores"] = lambda: 2
        records = tfrfs.read(sys.argv[1:])
        next(records)
        if not os.fork():
            list(records)
        os.wait()
    """
    result = run_python(code, *shards)
    assert result.returncode == 0 and "started before a fork" in result.stderr


def test_our_members_after_another_tools_are_checked_for_their_end(shards):
    with tfrfs.Writer(ours := io.BytesIO(), compression="gzip") as writer:
        writer.write_many(RECORDS[:100])
    first = ours.getvalue()[: parse_member(ours.getvalue()).size]
    shards[0].write_bytes(shards[0].read_bytes() + first)
    with pytest.raises(tfrfs.CorruptError, match="truncated between gzip members"):
        list(tfrfs.read(shards))
