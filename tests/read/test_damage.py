"""Damaged input gives right records or a typed error, and salvage loses as little as it can."""

import gzip
import io
import os
import random
import struct
import zlib

import pytest
from crc32c import crc32c

import tfrfs
from tests.reference import framed, header, make_records, members, noise, run_python, write
from tfrfs.format import deflating, parser

RECORDS = make_records(12, 5, 60)
LAYOUTS = {
    "plain": {},
    "gzip": {"compression": "gzip"},
    "zlib": {"compression": "zlib"},
    "one member": {"compression": "gzip", "single_member": True},
}


def shard(records=RECORDS, chunk_size=120, **options):
    index = io.BytesIO()
    return write(io.BytesIO(), records, index=index, chunk_size=chunk_size, **options).getvalue(), index.getvalue()


def flipped(data, position, mask=0x10):
    return data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]


def variants(data):
    yield from (data[:size] for size in range(len(data)))
    yield from (flipped(data, position, mask) for position in range(len(data)) for mask in (1 << position % 8, 0xFF))


def outcome(records):
    got = []
    try:
        got.extend(records())
    except tfrfs.TFRecordError as error:
        return got, error
    return got, None


def salvage(data, index=None):
    errors = []
    return list(
        tfrfs.read(io.BytesIO(data), on_corrupt=errors.append, index=io.BytesIO(index) if index else False)
    ), errors


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_cut_and_flip_of_a_shard(layout):
    data, index = shard(**LAYOUTS[layout])
    for damaged in variants(data):
        got, error = outcome(lambda: tfrfs.read(io.BytesIO(damaged), index=io.BytesIO(index)))  # noqa: B023
        assert got == RECORDS[: len(got)] and (error or got == RECORDS)
        assert not error or error.record == len(got)
        assert len(damaged) == len(data) or "truncated" in error.reason
        assert bool(tfrfs.verify(io.BytesIO(damaged), index=io.BytesIO(index)))

        got, error = outcome(lambda: tfrfs.read(io.BytesIO(damaged)))  # noqa: B023
        assert got == RECORDS[: len(got)]
        assert error or got == RECORDS or damaged == framed(got)  # Only an index shows a cut between plain records.

        for known in (index, None):
            got, errors = salvage(damaged, known)
            assert got == [record for record in RECORDS if record in got]
            assert errors or got == RECORDS or (not known and damaged == framed(got))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_flip_under_a_reader(layout):
    """The padding keeps the fingerprint clear of the damage, so that each read has to find it."""
    records = noise(1, 1100) + RECORDS + noise(1, 1100, seed=1)
    data, index = shard(records, **LAYOUTS[layout])
    for position in range(1100, len(data) - 1100):
        reader = tfrfs.Reader(io.BytesIO(flipped(data, position)), index=io.BytesIO(index))
        singles = [outcome(lambda: [reader[number]]) for number in range(len(records))]  # noqa: B023
        assert all(error or got == [record] for (got, error), record in zip(singles, records, strict=True))
        failed = [number for number, (_, error) in enumerate(singles) if error]
        assert failed and [singles[number][1].record for number in failed] == failed
        assert layout != "plain" or [type(singles[number][1]) for number in failed] == [tfrfs.CorruptError]
        assert outcome(lambda: reader)[0] == records[: failed[0]]  # noqa: B023
        assert outcome(lambda: reader.take(range(len(records))))[1].record == failed[0]  # noqa: B023


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_cut_and_flip_of_a_sidecar(layout):
    data, index = shard(**LAYOUTS[layout])
    for damaged in variants(index):
        with pytest.raises(tfrfs.BadIndexError):
            tfrfs.Reader(io.BytesIO(data), index=io.BytesIO(damaged))[0]
        assert salvage(data, damaged) == (RECORDS, [])
        assert [type(problem) for problem in tfrfs.verify(io.BytesIO(data), index=io.BytesIO(damaged))] == [
            tfrfs.BadIndexError
        ]


def resealed(index):
    index = bytearray(index)
    index[12:16] = struct.pack("<I", crc32c(index[116:]))
    index[112:116] = struct.pack("<I", crc32c(index[:112]))
    return bytes(index)


@pytest.mark.parametrize("layout", [*LAYOUTS, "foreign"])
def test_a_forged_sidecar_with_right_checksums(layout):
    data, index = shard(**LAYOUTS.get(layout, {}))
    if layout == "foreign":
        data = gzip.compress(data)
        tfrfs.build_index(io.BytesIO(data), index=(file := io.BytesIO()))
        index = file.getvalue()
    assert resealed(index) == index
    for forged in (resealed(variant) for variant in variants(index) if len(variant) == len(index)):
        for read in (list, lambda reader: reader.take(range(len(reader))), lambda reader: reader[::-1][::-1]):
            got, error = outcome(lambda: read(tfrfs.Reader(io.BytesIO(data), index=io.BytesIO(forged))))  # noqa: B023
            assert got == RECORDS[: len(got)] and (error or got == RECORDS)


@pytest.mark.parametrize("indexed", [True, False])
def test_one_bit_costs_one_record_even_with_records_nested(indexed):
    records = [framed(make_records(3, 8, 20, seed)) for seed in range(4)]
    data, index = shard(records)
    for position in range(len(data)):
        number = next(n for n in range(4) if len(framed(records[: n + 1])) > position)
        got, (error,) = salvage(flipped(data, position, 1 << position % 8), index if indexed else None)
        assert got == records[:number] + records[number + 1 :]
        assert (error.record, error.offset) == (number, len(framed(records[:number])))
        assert (error.lost, error.skipped) == (1, len(records[number]) + 16)


def test_the_index_steps_over_a_wiped_header():
    records = [framed(make_records(3, 8, 20, seed)) for seed in range(4)]
    data, index = shard(records)
    start = len(framed(records[:1]))
    assert salvage(data[:start] + b"\xaa" * 12 + data[start + 12 :], index)[0] == records[:1] + records[2:]


@pytest.mark.parametrize(("layout", "indexed"), [("gzip", True), ("gzip", False), ("zlib", True), ("one member", True)])
def test_one_bit_costs_at_most_one_chunk(layout, indexed):
    records = make_records(12, 44, 44)
    data, index = shard(records, chunk_size=180, **LAYOUTS[layout])
    for position in range(len(data)):
        got, errors = salvage(flipped(data, position, 1 << position % 8), index if indexed else None)
        missing = [number for number, record in enumerate(records) if record not in got]
        assert len({number // 3 for number in missing}) <= 1 and len(got) + len(missing) == 12
        assert sum(error.lost for error in errors) == len(missing)


def test_zlib_resumes_at_a_flush_point_without_an_index():
    records = make_records(300, 44, 44)
    data, _ = shard(records, chunk_size=600, compression="zlib")
    for position in range(20, len(data), 37):
        assert len(salvage(flipped(data, position))[0]) >= 290


def test_garbled_deflate_data_never_repeats_a_record():
    packer = zlib.compressobj(2)
    data = b"".join(packer.compress(framed([record])) + packer.flush(zlib.Z_SYNC_FLUSH) for record in RECORDS)
    for damaged in variants(data + packer.flush()):
        got, _ = salvage(damaged)
        assert got == [record for record in RECORDS if record in got]


def test_salvage_finds_what_was_joined_to_a_cut_file():
    more = make_records(30, 5, 60, seed=1)
    assert salvage(framed([*RECORDS, bytes(300)])[:-200] + framed(more))[0] == RECORDS + more
    assert salvage(gzip.compress(framed(RECORDS)) + b"junk" + gzip.compress(framed(more)))[0] == RECORDS + more


def test_a_cut_record_does_not_give_up_records_nested_in_it():
    assert salvage(framed([b"a", framed(RECORDS)])[:-10])[0] == [b"a"]


def test_resuming_takes_linear_work(monkeypatch):
    examined = []
    for name in ("find_frames", "find_headers"):
        real = getattr(parser, name)
        monkeypatch.setattr(parser, name, lambda data, real=real: (examined.append(len(data)), real(data))[1])
    dense = framed([b"good" * 50]) + flipped(framed([b"bad" * 50]), 20) + random.Random(0).randbytes(50)
    for unit in (dense, header(20_000), header(30) + b"\1", bytes(12)):
        work = []
        for size in (100_000, 400_000):
            examined.clear()
            salvage(framed([b"a"]) + unit * (size // len(unit)))
            work.append(sum(examined))
        assert work[1] < 5.5 * work[0]


def test_a_cut_between_members_shows_without_an_index():
    data, _ = shard(compression="gzip")
    got, error = outcome(lambda: tfrfs.read(io.BytesIO(data[: -len(members(data)[-1][0])])))
    assert "truncated" in error.reason and error.record == len(got) == 12 - members(data)[-1][1]
    assert list(tfrfs.read(io.BytesIO(data + data))) == RECORDS * 2


def test_a_reserved_gzip_flag_is_damage_as_it_is_to_tensorflow():
    assert tfrfs.verify(io.BytesIO(flipped(shard(compression="gzip")[0], 3, 0x80)))


def test_isals_private_reader_still_inflates_many_members_in_one_call():
    assert bytes(deflating.inflate_members(gzip.compress(b"ab") + gzip.compress(b"c"), 3)) == b"abc"


def test_the_codec_checksum_is_checked():
    for data in (flipped(gzip.compress(framed(RECORDS)), -6), flipped(zlib.compress(framed(RECORDS)), -2)):
        got, error = outcome(lambda: tfrfs.read(io.BytesIO(data)))  # noqa: B023
        assert got == RECORDS and "checksum" in error.reason


@pytest.mark.parametrize("kind", ["zeros", "bomb under the limit", "bomb over it", "huge length", "forged index"])
def test_bombs_are_refused_under_a_memory_cap(tmp_path, kind):
    path = tmp_path / "a"
    zeros = gzip.compress(bytes(64 << 20), 9) * 48
    if kind == "forged index":
        write(path, RECORDS)
        index = (tmp_path / ".tfrfs/a.idx").read_bytes()
        (tmp_path / ".tfrfs/a.idx").write_bytes(
            resealed(index[:16] + struct.pack("<QQ", 1 << 40, 1 << 45) + index[32:])
        )
    else:
        lengths = {"bomb under the limit": 250 << 20, "bomb over it": 2000 << 20, "huge length": 1 << 62}
        start = header(lengths[kind]) if kind in lengths else b""
        path.write_bytes(start + b"x" if kind == "huge length" else gzip.compress(start) + zeros)
    code = """
        import resource, sys, tfrfs
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        try:
            list(tfrfs.Reader(sys.argv[1]))
        except tfrfs.TFRecordError as error:
            print(type(error).__name__)
    """
    result = run_python(code, path, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    assert result.stdout.strip() == ("BadIndexError" if kind == "forged index" else "CorruptError"), result.stderr


def test_repair_copies_what_is_sound_into_a_new_file(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(flipped(framed(RECORDS), len(framed(RECORDS[:3])) + 14))
    (error,) = tfrfs.repair(path, tmp_path / "b.gz")
    assert (error.record, error.lost) == (3, 1)
    assert list(tfrfs.Reader(tmp_path / "b.gz")) == RECORDS[:3] + RECORDS[4:]
    with pytest.raises(ValueError, match="new file"):
        tfrfs.repair(path, path)
    path.write_text("<html>Sign in</html>")
    with pytest.raises(tfrfs.NotTFRecordError):
        tfrfs.repair(path, tmp_path / "c")
    assert not (tmp_path / "c").exists()
