"""Files that other tools made: every codec, every kind of stranger, folders, and DALI's index."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import sys
import tarfile
import tracemalloc
import zipfile
import zlib

import cramjam
import pyarrow as pa
import pytest
from click.testing import CliRunner

import tfrfs
from tests.reference import framed, make_records, noise, write
from tfrfs.cli import cli
from tfrfs.read import frame_access

RECORDS = make_records(400)
FRAMES = framed(RECORDS)


def hadoop(compress):
    def encode(data):
        blocks = []
        for start in range(0, len(data), 9000):
            block = data[start : start + 9000]
            chunks = [bytes(compress(block[at : at + 4000])) for at in range(0, len(block), 4000)]
            blocks += [len(block).to_bytes(4), *(len(chunk).to_bytes(4) + chunk for chunk in chunks)]
        return b"".join(blocks) or bytes(4)

    return encode


def tensorflow_snappy(data):
    blocks = [bytes(cramjam.snappy.compress_raw(data[at : at + 9000])) for at in range(0, len(data), 9000)]
    return b"".join(len(block).to_bytes(4) + block for block in blocks)


SNAPPY_IDENTIFIER = b"\xff\x06\0\0sNaPpY"
CODECS = {
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: bytes(cramjam.zstd.compress(data)),
    "hadoop-snappy": hadoop(cramjam.snappy.compress_raw),
    "hadoop-lz4": hadoop(lambda data: cramjam.lz4.compress_block(data, store_size=False)),
    "lz4-frame": lambda data: bytes(cramjam.lz4.compress(data)),
    "snappy-frame": lambda data: bytes(cramjam.snappy.compress(data)) or SNAPPY_IDENTIFIER,
    "tensorflow-snappy": tensorflow_snappy,
}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("held_whole", [True, False])
def test_streams_may_be_joined_empty_or_cut_through_records(tmp_path, codec, held_whole, monkeypatch):
    monkeypatch.setattr(frame_access, "HELD_WHOLE", 1 << 20 if held_whole else 0)
    pieces = [b"", FRAMES[:5], FRAMES[5:20_001], b"", FRAMES[20_001:], b""]
    path = tmp_path / "misnamed.gz"
    path.write_bytes(b"".join(map(CODECS[codec], pieces)))
    assert list(tfrfs.read(path)) == RECORDS
    (info,) = tfrfs.build_index(path)
    assert info.compression == codec and ("convert" in (info.advice or "")) == (codec not in ("gzip", "zlib"))
    reader, picks = tfrfs.Reader(path), random.Random(0).choices(range(400), k=30)
    assert [reader[n] for n in picks] == reader.take(picks) == [RECORDS[n] for n in picks]
    assert list(reader[100:]) == RECORDS[100:]
    assert list(tfrfs.Reader(io.BytesIO(CODECS[codec](b"")))) == []


@pytest.mark.parametrize("codec", CODECS)
def test_cuts_flips_and_trailing_bytes_in_each_codec(codec):
    data = CODECS[codec](framed(RECORDS[:8]))
    flips = [data[:n] + bytes([data[n] ^ 4]) + data[n + 1 :] for n in range(len(data))]
    cuts = [data[:n] for n in range(1, len(data)) if data[:n] != SNAPPY_IDENTIFIER]  # That alone is an empty stream.
    for damaged in [*cuts, data + b"junk!", *flips]:
        got, errors = [], []
        try:
            got.extend(tfrfs.read(io.BytesIO(damaged)))
            assert len(damaged) == len(data) and len(got) == 8
        except tfrfs.CorruptError as error:
            assert not 32 < len(damaged) < len(data) or "truncated" in error.reason
        assert got == RECORDS[: len(got)]
        salvaged = list(tfrfs.read(io.BytesIO(damaged), on_corrupt=errors.append))
        assert set(got) <= set(salvaged) <= set(RECORDS) and (errors or len(salvaged) == 8)


@pytest.mark.parametrize(
    ("name", "codec"), {"gzip": "gzip", "bz2": "bz2", "zstd": "zstd", "lz4": "lz4-frame"}.items(), ids=str
)
def test_arrows_streams_which_ray_writes(tmp_path, name, codec):
    records = RECORDS + noise(3, 200_000)
    with pa.output_stream(tmp_path / "a", compression=name) as stream:
        stream.write(framed(records))
    assert list(tfrfs.read(tmp_path / "a")) == records
    assert tfrfs.info(tmp_path / "a")[0].compression == codec
    assert CliRunner().invoke(cli, ["count", str(tmp_path / "a")]).output == "403\n"


def test_brotli_has_no_signature_so_the_refusal_mentions_it():
    with pytest.raises(tfrfs.NotTFRecordError, match="Brotli"):
        next(tfrfs.read(io.BytesIO(pa.compress(FRAMES, "brotli", asbytes=True))))


@pytest.mark.parametrize("codec", ["lz4-frame", "snappy-frame", "tensorflow-snappy"])
def test_memory_does_not_grow_with_the_stream(codec):
    data = CODECS[codec](framed([bytes(1 << 16)]) * 1500)
    tracemalloc.start()
    count = sum(1 for _ in tfrfs.read(io.BytesIO(data)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1500 and peak < 20 << 20


@pytest.mark.parametrize("codec", ["lz4-frame", "snappy-frame"])
def test_reading_resumes_at_the_stream_after_a_damaged_one(codec):
    first, second = bytearray(CODECS[codec](framed(RECORDS[:200]))), CODECS[codec](framed(RECORDS[200:]))
    first[500] ^= 1
    errors = []
    assert list(tfrfs.read(io.BytesIO(first + second), on_corrupt=errors.append))[-200:] == RECORDS[200:] and errors


def test_a_snappy_block_that_claims_gigabytes_is_refused():
    claim = b"\xff\xff\xff\xff\x0f\0a"
    with pytest.raises(tfrfs.CorruptError, match="claims 4,294,967,295 bytes"):
        list(tfrfs.read(io.BytesIO(tensorflow_snappy(FRAMES) + len(claim).to_bytes(4) + claim)))


@pytest.mark.parametrize("codec", ["hadoop-snappy", "hadoop-lz4", "tensorflow-snappy"])
def test_codecs_without_a_magic_number_are_told_apart(codec):
    for size in [*range(300), 4080, 8984]:
        for record in (bytes(size), random.Random(size).randbytes(size)):
            assert tfrfs.info(io.BytesIO(CODECS[codec](framed([record]))))[0].compression == codec


LONG = make_records(5000, 0, 2000) + noise(12, 200_000) + make_records(2000, 0, 2000, seed=1)


@pytest.mark.parametrize("kind", ["gzip", "zlib", "members"])
def test_restart_points_give_other_tools_files_random_access(tmp_path, kind):
    frames, path = framed(LONG), tmp_path / "a"
    steps = range(0, len(frames), 700_001)
    joined = b"".join(gzip.compress(frames[at : at + 700_001], 1) + gzip.compress(b"") for at in steps)
    path.write_bytes({"gzip": gzip.compress(frames, 1), "zlib": zlib.compress(frames, 1), "members": joined}[kind])
    picks = random.Random(0).choices(range(len(LONG)), k=60)
    unindexed = tfrfs.Reader(path)
    assert pickle.loads(pickle.dumps(unindexed)).take(picks) == [LONG[n] for n in picks]
    assert "tfrfs index" in tfrfs.info(path)[0].advice

    assert tfrfs.build_index(path)[0].seekable
    reader = tfrfs.Reader(path)
    assert [reader[n] for n in picks] == reader.take(picks) == [LONG[n] for n in picks]
    assert list(reader) == LONG
    index = reader._shards.all[0].seeker.index
    assert index.summary.chunks > 5 and len(index.windows) < 0.04 * path.stat().st_size
    assert not [problem for problem in tfrfs.verify(path) if not isinstance(problem, tfrfs.IncompatibleError)]


def test_without_rapidgzip_results_stay_right(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rapidgzip", None)
    (tmp_path / "a").write_bytes(gzip.compress(framed(LONG), 1))
    with pytest.warns(RuntimeWarning, match=r"tfrfs\[seek\]"):
        assert not tfrfs.build_index(tmp_path / "a")[0].seekable
    assert [tfrfs.Reader(tmp_path / "a")[n] for n in (6000, 3)] == [LONG[6000], LONG[3]]


@pytest.mark.parametrize("length", [559_903, 40_056])
def test_a_length_that_looks_like_a_magic_number(length):
    assert list(tfrfs.read(io.BytesIO(framed([bytes(length)])))) == [bytes(length)]


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr("a", FRAMES)
    else:
        with tarfile.open(fileobj=file, mode="w") as tar:
            (member := tarfile.TarInfo("a")).size = len(FRAMES)
            tar.addfile(member, io.BytesIO(FRAMES))
    return file.getvalue()


STRANGERS = {
    "protobuf": [tfrfs.encode({"a": list(range(n)), "b": "text"}) for n in (3, 90_000)],
    "git lfs pull": [b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"],
    "HTML": [b"\n<!DOCTYPE html><html></html>", "\ufeff<html>é</html>".encode()],
    "XML": [b'<?xml version="1.0"?><Error><Code>NoSuchKey</Code></Error>'],
    "is text": [b"a,b\r\n1,2\r\n", b'{"a": 1}\n' * 9999, b"HK,Hong Kong\n" * 9, b"x^2 + y^2\n", "漢字".encode()],
    "tar archive": [archive("tar"), gzip.compress(archive("tar"))],
    "zip archive": [archive("zip")],
    "Parquet": [b"PAR1\x15\x04\x15" + bytes(99)],
    "ArrayRecord": [bytes.fromhex("83af70d10d884a3f") + bytes(99)],
    "Hadoop": [b"crc\0\0\0\2\0", b"crc\0\0\0\2\0\xaa\xbb\xcc\xdd" * 3],
    "twice": [gzip.compress(gzip.compress(FRAMES)), bz2.compress(zlib.compress(FRAMES))],
    "text decoder": [
        FRAMES.decode(errors="replace").encode(),
        FRAMES.decode("latin-1").encode(),
        gzip.compress(FRAMES).decode(errors="replace").encode(),
    ],
    "Portable Network": [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(0).randbytes(99)],
    "seems to be: .*(MP4|MPEG)": [b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41" + random.Random(0).randbytes(99)],
    "neither a record header": [b"\xee\x97\xfe\xfd" * 99],
}


@pytest.mark.parametrize(("says", "data"), [(says, data) for says in STRANGERS for data in STRANGERS[says]], ids=len)
def test_strangers_are_named(tmp_path, says, data):
    (tmp_path / "a.tfrecord").write_bytes(data)
    with pytest.raises(tfrfs.NotTFRecordError, match=says) as caught:
        next(tfrfs.read(tmp_path / "a.tfrecord"))
    assert caught.value.url == str(tmp_path / "a.tfrecord")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_advice_for_archives_works(tmp_path, kind):
    (tmp_path / "archive").write_bytes(archive(kind))
    url = f"{kind}://a::{tmp_path}/archive"
    assert list(tfrfs.read(url)) == list(tfrfs.Reader(url)) == RECORDS


def test_folders_skip_what_is_not_data(place):
    for name in ("_SUCCESS", ".part-0.crc", "_temporary/0/part-9", "x.idx", "x.index", "x.tfindex", "d=1/.hidden"):
        place.put(name, b"not records")
    for name, records in {
        "d=10/part-0": [b"c"],
        "d=2/e=1/part-0": [b"b"],
        "d=2/e=1/part-1": [],
        "_k=1/p": [b"a"],
    }.items():
        place.put(name, framed(records))
    assert list(tfrfs.Reader(place.root, **place.kw)) == list(tfrfs.read(place / "*", **place.kw)) == [b"a", b"b", b"c"]
    assert list(tfrfs.read(place / "**/part-*", **place.kw)) == [b"b", b"c"]


def test_no_data_says_what_is_there(place):
    place.put("out/_SUCCESS", b"")
    for src in ("out", "out/*"):
        with pytest.raises(FileNotFoundError, match="_SUCCESS alone marks a job that wrote no data"):
            tfrfs.read(place / src, **place.kw)
    place.put("out/train-0", FRAMES)
    with pytest.raises(FileNotFoundError, match=r"nothing matches.*train-0"):
        tfrfs.Reader(place / "out/trian-*", **place.kw)


def test_missing_members_of_a_set_are_named(place):
    for number in (0, 2):
        place.put(f"t-{number:05d}-of-00004.gz", framed([b"a"]))
    for src in (place.root, place / "t@4.gz"):
        with pytest.raises(FileNotFoundError, match=r"t-00001-of-00004\.gz, t-00003-of-00004\.gz"):
            tfrfs.Reader(src, **place.kw)
    assert len(tfrfs.Reader(place / "t-*", **place.kw)) == 2


def test_two_runs_of_one_set_are_not_read_as_one(tmp_path):
    for name in ("t-00000-of-00001", "t-00000-of-00002", "t-00001-of-00002"):
        write(tmp_path / name, [b"a"])
    for src in (tmp_path, tmp_path / "t-*"):
        with pytest.raises(ValueError, match="-of-00001 and -of-00002"):
            tfrfs.read(src)


def test_dali_index_both_ways(tmp_path):
    path = write(tmp_path / "a", [b"abc", b"", b"defgh"], index=False)
    tfrfs.export_dali_index(path, tmp_path / "a.idx")
    assert (tmp_path / "a.idx").read_bytes() == b"0 19\n19 16\n35 21\n"
    with pytest.raises(tfrfs.BadIndexError, match="--from-dali"):
        tfrfs.Reader(path, index=tmp_path / "a.idx")
    for wrong in (
        b"0 19\n19 17\n36 20\n",
        b"0 19\n19 16\n",
        b"0 19 1\n",
        b"zero\n",
        b"\xff\xfe",
        b"",
        b"0 1" + b"0" * 30,
    ):
        with pytest.raises(tfrfs.BadIndexError):
            tfrfs.import_dali_index(path, io.BytesIO(wrong))
    assert not tfrfs.info(path)[0].indexed
    assert tfrfs.import_dali_index(path, io.BytesIO(b"\xef\xbb\xbf0 19\r\n19\t16 \r\n\r\n35 21")).records == 3
    assert tfrfs.info(path)[0].indexed
    with pytest.raises(ValueError, match="plain"):
        tfrfs.export_dali_index(write(tmp_path / "b.gz", RECORDS), tmp_path / "b.idx")
