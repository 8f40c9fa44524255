import array
import contextlib
import io
import json
import os
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrfs
from tests.reference import assert_member_rules, framed, make_records, members, noise, parsed, run_python, write

RECORDS = make_records(500)


@given(st.lists(st.binary(max_size=300), max_size=60), st.integers(1, 2000), st.integers(0, 9))
def test_gzip_keeps_the_member_rules(records, chunk_size, level):
    data = write(io.BytesIO(), records, compression="gzip", chunk_size=chunk_size, level=level).getvalue()
    assert parsed(data) == records
    assert_member_rules(data)
    assert [may_end for _, _, may_end in members(data)][:-1] == [False] * (len(members(data)) - 1)


@pytest.mark.parametrize(("options", "wbits"), [({"compression": "zlib"}, 15), ({"single_member": True}, 31)])
def test_single_streams(tmp_path, options, wbits):
    inflater = zlib.decompressobj(wbits)
    path = write(tmp_path / "a.gz", RECORDS, chunk_size=999, **options)
    assert (inflater.decompress(path.read_bytes()), inflater.eof, inflater.unused_data) == (framed(RECORDS), True, b"")
    assert tfrfs.Reader(path)[333] == RECORDS[333]


def test_output_does_not_depend_on_how_records_arrive(tmp_path):
    records = make_records(30_000)
    with tfrfs.Writer(tmp_path / "a.gz") as writer:
        for record in records[:20_000]:
            writer.write(record)
        writer.write_many(iter(records[20_000:]))
        assert writer.count == 30_000
    assert (tmp_path / "a.gz").read_bytes() == write(tmp_path / "b.gz", records).read_bytes()


def test_data_that_will_not_shrink_is_stored(tmp_path):
    records = noise(20, 100_000) + [bytes(100_000)] * 20
    assert 2_000_000 < write(tmp_path / "a.gz", records).stat().st_size < 2_010_000


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.GZ", "gzip"),
        ("a.gzip", "gzip"),
        ("a.gz-00000-of-00010", "gzip"),
        ("a-00000-of-00010.zz", "zlib"),
        ("a.zlib", "zlib"),
        ("a.deflate", "zlib"),
        ("a.gz/b.tfrecord", None),
    ],
)
def test_compression_follows_the_name(tmp_path, name, codec):
    assert tfrfs.info(write(tmp_path / name, RECORDS))[0].compression == codec


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.zst", {}),
        ("a.bz2", {}),
        ("a", {"compression": "snappy"}),
        ("a", {"compression": True}),
        ("a", {"mode": "wb"}),
        ("a.gz", {"level": 10}),
        ("a.gz", {"chunk_size": 0}),
    ],
)
def test_bad_options_are_refused_before_anything_is_staged(tmp_path, name, options):
    with pytest.raises(ValueError):
        tfrfs.Writer(tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_any_bytes_like_record_is_copied_at_once():
    def reusing_one_buffer():
        buffer = bytearray(1)
        for buffer[0] in range(3):
            yield buffer

    matrix = np.arange(6, dtype="<u2").reshape(2, 3)
    others = [memoryview(b"abcd")[::2], array.array("i", [1]), matrix.T]
    with tfrfs.Writer(data := io.BytesIO(), compression="") as writer:
        writer.write_many(reusing_one_buffer())
        writer.write_many(others)
    assert parsed(data.getvalue()) == [b"\0", b"\1", b"\2", b"ac", b"\1\0\0\0", matrix.T.tobytes()]


@pytest.mark.parametrize("record", ["text", 5, [1, 2], None, {"a": 1}, np.array([b"a"], object)])
def test_a_wrong_type_is_refused_and_costs_nothing_else(record):
    with tfrfs.Writer(data := io.BytesIO()) as writer:
        with pytest.raises(TypeError):
            writer.write(record)
        with pytest.raises(TypeError):
            writer.write_many([b"a", record])
        writer.write(b"b")
    assert parsed(data.getvalue()) == [b"a", b"b"]


def test_closing_twice_and_writing_after(tmp_path):
    with tfrfs.Writer(tmp_path / "a") as writer:
        writer.close()
    writer.abort()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    assert (tmp_path / "a").exists()


def test_a_swallowed_storage_error_cannot_end_in_a_clean_close():
    class Flaky:
        def write(self, data):
            raise OSError("full")

    with pytest.raises(ValueError, match="aborted by an earlier OSError"), tfrfs.Writer(Flaky()) as writer:  # noqa: SIM117
        with pytest.raises(OSError, match="full"):
            writer.write(bytes(4 << 20))


def test_streams_that_take_few_bytes():
    class Sipping:
        data = b""

        def write(self, data):
            self.data += data[:5]
            return len(data[:5])

    assert parsed(write(Sipping(), RECORDS[:50], compression="gzip").data) == RECORDS[:50]


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_an_aborted_stream_never_looks_whole(compression):
    class Pipe(list):
        write = list.append

    pipe, seekable = Pipe(), io.BytesIO()
    seekable.write(b"kept")
    for dst in (pipe, seekable):
        writer = tfrfs.Writer(dst, compression=compression)
        writer.write_many(noise(30, 1 << 20))
        writer.abort()
    assert seekable.getvalue() == b"kept"
    with pytest.raises(tfrfs.CorruptError, match="truncated"):
        list(tfrfs.read(io.BytesIO(b"".join(pipe))))


def test_threads_can_share_a_writer(tmp_path):
    records = make_records(40_000, 20, 200)
    with tfrfs.Writer(tmp_path / "a.gz") as writer, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda start: [writer.write(record) for record in records[start::8]], range(8)))
    assert sorted(tfrfs.read(tmp_path / "a.gz")) == sorted(records)


def test_permissions_and_links_are_kept(tmp_path):
    write(tmp_path / "real/a", [b"old"]).chmod(0o600)
    (tmp_path / "link").symlink_to("real/a")
    write(tmp_path / "link", RECORDS)
    assert (tmp_path / "link").is_symlink() and stat.S_IMODE((tmp_path / "real/a").stat().st_mode) == 0o600
    assert list(tfrfs.Reader(tmp_path / "real/a")) == list(tfrfs.Reader(tmp_path / "link")) == RECORDS


def test_data_is_synced_before_the_rename_and_the_old_index_goes_first(tmp_path, monkeypatch):
    path, steps = write(tmp_path / "a", [b"old"]), []

    def spy(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: (steps.append(f"{name} {describe(*args)}"), real(*args))[1])

    spy("fsync", lambda fd: "folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "file")
    spy("replace", lambda src, dst: os.path.basename(dst))
    spy("unlink", os.path.basename)
    write(path, RECORDS)
    assert [step for step in steps if not step.endswith((".tmp", ".lock"))] == [
        *("fsync file", "unlink a.idx", "fsync folder", "replace a", "fsync folder"),
        *("fsync file", "replace a.idx", "fsync folder"),
    ]


def test_a_forked_child_is_refused_and_leaves_the_parent_alone(tmp_path):
    code = """
        import os, sys, tfrfs
        with tfrfs.Writer(sys.argv[1]) as writer:
            writer.write(bytes(3 << 20))
            if os.fork():
                os.wait()
            writer.write(b"parent")
    """
    result = run_python(code, tmp_path / "a")
    assert result.returncode == 0 and "RuntimeError" in result.stderr and "parent process" in result.stderr
    assert list(tfrfs.Reader(tmp_path / "a")) == [bytes(3 << 20), b"parent"]


@pytest.mark.parametrize("backend", ["local", "s3", "gcs"])
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 2); time.sleep(9)", "os.kill(os.getpid(), 9)"])
def test_a_process_that_ends_with_an_open_writer(request, backend, ending):
    place = request.getfixturevalue(backend)
    url = write(place / "a", [b"old"], **place.kw)
    # A host name, and a connection that has gone, make the abort at exit look the name up.
    options = json.dumps(place.options).replace("127.0.0.1", "localhost")
    code = f"""
        import json, os, sys, time, warnings, tfrfs
        warnings.simplefilter("ignore")
        writer = tfrfs.Writer(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        writer.write_many([os.urandom(1 << 20)] * 20)
        {ending}
    """
    result = run_python(code, url, options)
    assert list(tfrfs.Reader(url, **place.kw)) == [b"old"]
    if result.returncode != -9:
        assert "never closed" in result.stderr
        assert (place.names(), place.pending_uploads()) == ([".tfrfs/a.idx", "a"], [])


@pytest.mark.parametrize("backend", ["s3", "gcs"])
def test_writing_in_a_pool_that_the_exit_waits_for(request, backend):
    place = request.getfixturevalue(backend)
    code = """
        import concurrent.futures, json, sys, time, tfrfs
        tfrfs.set_retry_policy(tfrfs.RetryPolicy(patience=0))
        writer = tfrfs.Writer(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        pool = concurrent.futures.ThreadPoolExecutor()
        def finish():
            try:
                while True:
                    pool.submit(time.sleep, 0.01).result(1)
            except RuntimeError:  # The exit has begun.
                writer.write_many([bytes(1 << 20)] * 12)
                writer.close()
        concurrent.futures.ThreadPoolExecutor().submit(finish)
    """
    result = run_python(code, place / "a", json.dumps(place.options).replace("127.0.0.1", "localhost"))
    assert len(tfrfs.Reader(place / "a", **place.kw)) == 12, result.stderr


def test_closing_in_an_exit_handler(s3):
    code = """
        import atexit, json, sys, tfrfs
        writer = tfrfs.Writer(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        atexit.register(lambda: (writer.write_many([bytes(1 << 20)] * 12), writer.close()))
    """
    result = run_python(code, s3 / "a.gz", json.dumps(s3.options).replace("127.0.0.1", "localhost"))
    assert len(tfrfs.Reader(s3 / "a.gz", **s3.kw)) == 12, result.stderr


@pytest.mark.parametrize("backend", ["memory", "s3", "gcs"])
def test_remote_work_touches_no_disk(request, backend):
    place = request.getfixturevalue(backend)
    code = """
        import json, os, resource, sys, tfrfs
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        url, options = sys.argv[1], {"storage_options": json.loads(sys.argv[2])}
        for mode in "wa":
            with tfrfs.Writer(url, mode, **options) as writer:
                writer.write_many(os.urandom(1 << 20) for _ in range(9))
        print(len(list(tfrfs.read(url, **options))), len(tfrfs.Reader(url, **options)[17]))
    """
    result = run_python(code, place / "a.gz", json.dumps(place.options))
    assert (result.stdout.split(), result.stderr) == (["18", "1048576"], "")


@given(st.lists(st.binary(max_size=99), max_size=40), st.integers(1, 9), st.integers(1, 300))
def test_shard_limits(records, max_records, max_bytes):
    with tfrfs.ShardedWriter("memory://limits/{shard}", max_records=max_records, max_bytes=max_bytes) as writer:
        writer.write_many(records)
    shards = [list(tfrfs.read(url)) for url in writer.urls]
    assert list(tfrfs.read("memory://limits")) == records
    for shard, following in zip(shards, [*shards[1:], None], strict=True):
        assert len(shard) <= max_records and (len(framed(shard)) <= max_bytes or len(shard) == 1)
        assert not following or len(shard) == max_records or len(framed(shard + following[:1])) > max_bytes


def test_sharded_writer_touches_only_its_own_names(tmp_path):
    for name in ("t-7", "t-007", "t-07.bak", "t-xx"):
        write(tmp_path / name, [b"other"], index=False)
    with tfrfs.ShardedWriter(tmp_path / "t-{shard:02d}", "x", index=False) as writer:
        writer.write(b"new")
    assert sorted(os.listdir(tmp_path)) == ["t-00", "t-007", "t-07.bak", "t-7", "t-xx"]
    with pytest.raises(FileExistsError):
        tfrfs.ShardedWriter(tmp_path / "t-{shard:02d}", "x")
    for pattern in ("t", "t-{shard}-of-{shards}", "t-{}"):
        with pytest.raises(ValueError, match="shard"):
            tfrfs.ShardedWriter(tmp_path / pattern)


def test_dated_files_are_not_taken_for_an_earlier_run(tmp_path):
    dated = write(tmp_path / "log-20240101.gz", RECORDS)
    with pytest.raises(ValueError, match="log-20240101"):
        tfrfs.ShardedWriter(tmp_path / "log-{shard:05d}.gz")
    with pytest.raises(ValueError, match="log-20240101"):
        tfrfs.split(dated, tmp_path / "log-{shard}.gz", shards=2)
    assert list(tfrfs.read(tmp_path)) == RECORDS


@pytest.mark.parametrize("name", ["folder/", "t-{shard}.gz", "t.parquet"])
def test_names_that_do_not_mean_one_shard(tmp_path, name):
    source = write(io.BytesIO(), RECORDS)
    for attempt in (tfrfs.Writer, lambda dst: tfrfs.concat(source, dst), lambda dst: tfrfs.convert(source, dst)):
        with pytest.raises(ValueError):
            attempt(f"{tmp_path}/{name}")
    assert os.listdir(tmp_path) == []


def test_a_crash_while_a_set_is_replaced_cannot_pass_for_a_dataset(tmp_path):
    code = """
        import os, sys, tfrfs
        replace = os.replace
        os.replace = lambda src, dst: os._exit(1) if dst.endswith("t-1") and sys.argv[2] == "new" else replace(src, dst)
        with tfrfs.ShardedWriter(sys.argv[1] + "/t-{shard}", max_records=1) as writer:
            writer.write_many([sys.argv[2].encode()] * 3)
    """
    run_python(code, tmp_path, "old")
    run_python(code, tmp_path, "new")
    with pytest.raises(tfrfs.UnfinishedError, match="has not finished"):
        tfrfs.Reader(tmp_path / "t-*")
    run_python(code, tmp_path, "again")
    assert list(tfrfs.Reader(tmp_path / "t-*")) == [b"again"] * 3


@pytest.mark.parametrize("odd", [bytearray(b"odd"), bytes(7 << 20), "text"], ids=["mutable", "large", "refused"])
def test_a_long_list_with_an_odd_record_in_it(odd):
    records = [b"%d" % number for number in range(30_000)]
    outcome = pytest.raises(TypeError) if odd == "text" else contextlib.nullcontext()
    with tfrfs.Writer(file := io.BytesIO()) as writer, outcome:
        writer.write_many([*records, odd, *records])
    assert list(tfrfs.read(io.BytesIO(file.getvalue()))) == (records if odd == "text" else [*records, odd, *records])
