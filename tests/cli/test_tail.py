import gzip
import json
import os
import signal
import subprocess
import zlib

import pytest

import tfrfs
from tests.cli.test_commands import COMMAND, in_empty_folder, piped, run  # noqa: F401
from tests.reference import SUFFIXES, framed, make_records, write
from tfrfs.operations import tailing
from tfrfs.read.listing import Listing
from tfrfs.storage import retry
from tfrfs.storage.resolve import Resolver

RECORDS = [b"record %d" % number for number in range(30)]


def texts(output):
    return [json.loads(line)["text"].encode() for line in output.splitlines()]


class Done(Exception):
    pass


@pytest.fixture
def follow(monkeypatch):
    """Follow a file, and take the next step at each wait. Gives the records that had come by each wait."""

    def follow(src, steps, options=None):
        entry, steps, records, by_wait = Listing(src, Resolver(options)).entries[0], iter(steps), [], []

        def wait(seconds):
            by_wait.append(list(records))
            if not (step := next(steps, None)):
                raise Done
            step()

        blocks, end = tailing.last_records([entry], 1000)
        records += [record for block in blocks for record in block.records()]
        with monkeypatch.context() as patch, pytest.raises(Done):
            patch.setattr(tailing, "retry", type(retry)("retry"))
            tailing.retry.sleep = wait
            for block in tailing.follow_file(entry, end):
                records += block.records()
        return by_wait

    return follow


def adding(name, data):
    def add():
        with open(name, "ab") as file:
            file.write(data)

    return add


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("index", [True, False])
def test_the_last_records_across_shards(suffix, index):
    for number, records in enumerate([RECORDS[:20], [], RECORDS[20:27], RECORDS[27:], []]):
        write(f"d/{number}{suffix}", records, index=index)
    assert texts(run("tail d").stdout) == RECORDS[-10:]
    for count in (0, 1, 11, 100):
        assert texts(run(f"tail d -n {count}").stdout) == RECORDS[max(0, 30 - count) :]
    assert run("tail d -n 2 --text").stdout.splitlines()[::2] == [
        f"record {n}, 9 bytes, not an Example" for n in (-2, -1)
    ]


def test_a_pipe():
    assert texts(piped("tail - -n 2", gzip.compress(framed(RECORDS)))) == RECORDS[-2:]


def test_an_indexed_shard_is_not_read_through(s3, watched):
    records = make_records(3000, 1000, 2000)
    proxy, place = watched(s3)
    entries = Listing(write(s3 / "a.gz", records, **s3.kw), Resolver(place.options)).entries
    assert [record for block in tailing.last_records(entries, 2)[0] for record in block.records()] == records[-2:]
    assert sum(request.received for request in proxy.log) < 200_000


def test_a_half_written_record_is_told_of_and_other_damage_is_an_error():
    adding("a", framed(RECORDS)[:-3])()
    result = run("tail a -n 2")
    assert texts(result.stdout) == RECORDS[-3:-1] and "record 29" in result.stderr and "being written" in result.stderr
    adding("a", b"wrong")()
    assert "checksum" in run("tail a", code=1).stderr
    os.truncate(write("b", RECORDS), 100)
    assert "truncated" in run("tail b", code=1).stderr


def test_a_plain_file_that_grows_byte_by_byte(follow):
    records = [b"a" * 65, b"", b"third"]
    data = framed(records)
    whole = lambda size: [one for n, one in enumerate(records) if len(framed(records[: n + 1])) <= size]  # noqa: E731
    for start in range(len(data)):
        adding(name := f"f{start}", data[:start])()
        steps = [adding(name, data[at : at + 1]) for at in range(start, len(data))]
        assert follow(name, steps) == [whole(size) for size in range(start, len(data) + 1)]


@pytest.mark.parametrize("bits", [31, 15], ids=["gzip", "zlib"])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_a_compressed_stream_that_is_flushed_as_it_goes(follow, bits, start):
    packer, records = zlib.compressobj(wbits=bits), make_records(6, 50, 90)
    pieces = [packer.compress(framed([one])) + packer.flush(zlib.Z_SYNC_FLUSH) for one in records] + [packer.flush()]
    adding("a", b"".join(pieces[:start]))()
    steps = [adding("a", part) for piece in pieces[start:] for part in (piece[:5], piece[5:])]
    assert follow("a", steps)[::2] == [records[:count] for count in range(start, 8)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("where", ["local", "s3"])
def test_a_file_that_tfrfs_appends_to(follow, request, where, suffix):
    place, records = request.getfixturevalue(where), [record * 50 for record in RECORDS]
    url = write(place / f"a{suffix}", records[:10], **place.kw)
    steps = [lambda at=at: write(url, records[at : at + 10], "a", **place.kw) for at in (10, 20)]
    assert follow(url, steps, place.options) == [records[:10], records[:20], records]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("new", [RECORDS[:5], RECORDS[::-1] * 2], ids=["shorter", "other"])
def test_a_file_that_is_replaced_ends_the_following(follow, suffix, new):
    with pytest.raises(tfrfs.ConflictError, match="cut or replaced"):
        follow(write(f"a{suffix}", RECORDS), [lambda: write(f"a{suffix}", new)])


def test_what_cannot_be_followed(follow):
    with pytest.raises(FileNotFoundError, match="deleted"):
        follow(write("d/a", RECORDS), [lambda: os.remove("d/a")])
    with pytest.raises(tfrfs.NotTFRecordError, match="text"):
        follow(write("d/b", []), [adding("d/b", b"a line of some log\n")])
    write("d/a", RECORDS), write("d/b", RECORDS)
    assert "one file or a dataset" in run("tail -f d", code=2).stderr


def following(src):
    return subprocess.Popen([*COMMAND, "tail", "-f", "-n", "1", src], stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_records_reach_a_pipe_as_they_come():
    adding("a", framed(RECORDS[:3])[:-1])()
    with following("a") as process:
        try:
            assert texts(process.stdout.readline()) == [RECORDS[1]]
            adding("a", framed(RECORDS[:3])[-1:])()
            assert texts(process.stdout.readline()) == [RECORDS[2]]
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.communicate() == (b"", b"")
