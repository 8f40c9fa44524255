"""Files of every format version stay readable. Never change those in golden/: add a folder for a new version."""

import shutil
import struct
import zlib
from pathlib import Path

import pytest
from crc32c import crc32c

import tfrfs
from tests.reference import parsed, write

GOLDEN = Path(__file__).parents[1] / "golden"
RECORDS = [b"record %d " % number * (number % 40) for number in range(120)]
# The other tool's gzip is long enough to have restart points.
CONTENT = dict.fromkeys(["plain", "members.gz", "single.gz", "flushed.zz"], RECORDS) | {
    "empty.gz": [],
    "restarts.gz": [bytes([number % 7]) * (900 + number % 211) for number in range(9000)],
}


@pytest.mark.parametrize("name", CONTENT)
def test_version_1_reads_whole_and_can_be_edited(tmp_path, name):
    path, records = shutil.copytree(GOLDEN / "v1", tmp_path / "v1") / name, CONTENT[name]
    reader = tfrfs.Reader(path)
    assert tfrfs.info(path)[0].indexed and tfrfs.verify(path) == []
    assert list(tfrfs.read(path)) == list(reader) == reader.take(range(len(reader))) == records
    assert list(tfrfs.Reader(write(path, [b"more"], "a"))) == [*records, b"more"]


@pytest.mark.parametrize("name", ["members.gz", "flushed.zz"])
def test_the_specification_is_enough_to_seek(name):
    shard, index = (GOLDEN / "v1" / name).read_bytes(), (GOLDEN / "v1/.tfrfs" / f"{name}.idx").read_bytes()
    magic, version, _, layout, width, body_crc, records, _, chunks, end, _, size = struct.unpack_from("<8s4BI6Q", index)
    assert (magic, version, size) == (b"TFRFSIDX", 1, len(shard))
    assert (crc32c(index[:104]), crc32c(index[108:])) == (int.from_bytes(index[104:108], "little"), body_crc)
    *starts, _ = struct.unpack_from(f"<{chunks + 1}Q", index, 108 + width * records)
    crcs = struct.unpack_from(f"<{chunks}I", index, 108 + width * records + 16 * chunks)
    found = []
    for start, stop, crc in zip(starts, [*starts[1:], end], crcs, strict=True):
        assert crc32c(shard[start:stop]) == crc
        found += parsed(zlib.decompressobj(31 if layout == 1 else -15).decompress(shard[start:stop]))
    assert found == RECORDS
