import collections
import itertools
import os
import resource
import signal
import stat
import tempfile
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

import tfrfs
from tests.cache.support import in_processes, make, start
from tests.reference import framed, make_records, parsed, write
from tfrfs.cli import cli

RECORDS = [b"%05d" % number + record for number, record in enumerate(make_records(3000, 0, 200))]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("spill")
    write("in", RECORDS)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_seed_alone_decides_the_output(tmp_path):
    tfrfs.split("in", "parts/{shard}.gz", shards=7)
    for number, (src, size) in enumerate([("in", 1 << 30), ("in", 100_000), ("parts", 30_000), ("parts", 1)]):
        assert tfrfs.shuffle(src, f"{number}/{{shard}}.gz", seed=5, max_records=1000, buffer_size=size) == 3000
        assert contents(tmp_path / str(number)) == contents(tmp_path / "0")
    mixed = list(tfrfs.read("0"))
    assert sorted(mixed) == RECORDS and not tfrfs.verify("0")
    assert [int(record[:5]) for record in mixed] == np.random.PCG64(5).random_raw(3000).argsort().tolist()
    tfrfs.shuffle("in", "other", seed=6)
    assert sum(map(bytes.__eq__, tfrfs.read("other"), mixed)) < 10


def test_every_order_is_equally_likely(memory):
    write(memory / "in", [b"a", b"b", b"c"])
    orders = collections.Counter()
    for seed in range(300):
        tfrfs.shuffle(memory / "in", memory / "out", seed=seed, buffer_size=1, index=False)
        orders[b"".join(parsed(memory.get("out")))] += 1
    assert len(orders) == 6 and sum((seen - 50) ** 2 / 50 for seen in orders.values()) < 15  # Chi-square at 1%.


@pytest.mark.parametrize("records", [[], [b""], [b""] * 50, [bytes(3 << 20), b"a", b"\1" * (2 << 20)]])
def test_odd_records(records):
    write("odd", records)
    assert tfrfs.shuffle("odd", "out", buffer_size=1000) == len(records)
    assert sorted(tfrfs.read("out")) == sorted(records)


def test_in_place_with_its_keys(place):
    rows = [tfrfs.encode({"id": number}) for number in range(300)]
    with tfrfs.ShardedWriter(place / "set/{shard}.gz", max_records=100, key="id", **place.kw) as writer:
        writer.write_many(rows)
    tfrfs.shuffle(place / "set", place / "set/{shard}.gz", max_records=150, buffer_size=10_000, **place.kw)
    reader = tfrfs.Reader(place / "set", **place.kw)
    assert list(reader) != rows and reader.by("id").take(range(300)) == rows
    assert [shard.key for shard in tfrfs.info(place / "set", **place.kw)] == ["id", "id"]


def test_memory_stays_bounded():
    make("big", 20_000)
    tracemalloc.start()
    tfrfs.shuffle("big", "out", buffer_size=4 << 20, temp_dir="spill")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6 and os.path.getsize("out") == os.path.getsize("big") > 60e6


def test_spilled_records_are_private_and_do_not_outlive_a_kill(tmp_path):
    def dying():
        made, create = [], tempfile.TemporaryFile

        def watched(**options):
            made.append(create(**options))
            found = os.fstat(made[-1].fileno())
            assert (options["dir"], found.st_nlink, stat.S_IMODE(found.st_mode)) == ("spill", 0, 0o600)
            return os.kill(os.getpid(), signal.SIGKILL) if len(made) == 100 else made[-1]

        os.umask(0)
        tempfile.TemporaryFile = watched
        tfrfs.shuffle("in", "in", buffer_size=2000, temp_dir="spill")

    (process := start(dying)).join()
    assert process.exitcode == -signal.SIGKILL
    assert not os.listdir("spill") and list(tfrfs.read("in")) == RECORDS


def test_a_full_disk_names_the_folder_and_loses_nothing():
    def job():
        opened = len(os.listdir("/dev/fd"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match=r"temporary folder.*spill"):
            tfrfs.shuffle("in", "in", buffer_size=50_000, temp_dir="spill")
        assert len(os.listdir("/dev/fd")) <= opened + 1  # The source may stay open.

    in_processes(job)
    assert list(tfrfs.read("in")) == RECORDS and os.listdir(".tfrfs") == ["in.idx"]


def test_a_damaged_source_publishes_nothing(tmp_path):
    (tmp_path / "bad").write_bytes(framed(RECORDS)[:-3])
    with pytest.raises(tfrfs.CorruptError):
        tfrfs.shuffle("bad", "out/{shard}", max_records=10, buffer_size=50_000)
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


def test_a_source_that_changes_meanwhile_is_not_replaced():
    calls = itertools.count()

    def append(_):
        if not next(calls):
            with tfrfs.Writer("in", "a") as writer:
                writer.write(b"late")

    with pytest.raises(tfrfs.ConflictError):
        tfrfs.shuffle("in", "in", progress=append)
    assert list(tfrfs.read("in")) == [*RECORDS, b"late"]


@pytest.mark.parametrize("options", [{"seed": -1}, {"seed": 0.5}, {"buffer_size": 0}, {"temp_dir": "missing"}])
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError, OSError), match=f"{next(iter(options))}|integer"):
        tfrfs.shuffle("in", "out", **options)
    assert not os.path.exists("out")


def test_the_command():
    def run(line, **more):
        return CliRunner().invoke(cli, line.split(), **more)

    line = "shuffle in out/{shard}.gz --seed 3 --max-records 1000 --buffer-size 64K --temp-dir spill"
    assert run(line).stdout == "wrote 3,000 records to out/{shard}.gz\n"
    assert run(line).exit_code == 1  # It needs --overwrite.
    assert run("shuffle in one-{shard} --seed 3").exit_code == 0
    piped = parsed(run("shuffle - - --seed 3", input=framed(RECORDS)).stdout_bytes)
    assert list(tfrfs.read("out")) == list(tfrfs.read("one-0")) == list(piped) != RECORDS


def test_a_versioned_dataset_gets_a_new_version_unless_it_has_changed():
    dataset, calls = tfrfs.Dataset("set"), itertools.count()

    def append(_):
        if not next(calls):
            with dataset.writer() as writer:
                writer.write(b"late")

    assert tfrfs.shuffle("in", dataset) == 3000
    with pytest.raises(tfrfs.ConflictError, match="since version 1"):
        tfrfs.shuffle(dataset, dataset, progress=append)
    before = list(tfrfs.read("set"))
    assert CliRunner().invoke(cli, ["shuffle", "in", "set"]).exit_code == 1  # It needs --overwrite.
    assert CliRunner().invoke(cli, ["shuffle", "set", "set", "--seed", "1"]).exit_code == 0
    after = list(tfrfs.read("set"))
    assert dataset.version == 3 and after != before and sorted(after) == sorted(before) == [*RECORDS, b"late"]
