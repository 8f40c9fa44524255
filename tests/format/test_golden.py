"""Files of every format version stay readable. Never change those in golden/: add a folder for a new version."""

import itertools
import json
import os
import re
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from crc32c import crc32c

import tfrfs
from tests.reference import masked, parsed, write
from tests.write.set_changes import NEW

GOLDEN = Path(__file__).parents[1] / "golden"
RECORDS = [b"record %d " % number * (number % 40) for number in range(120)]
# The other tool's gzip is long enough to have restart points.
CONTENT = dict.fromkeys(["plain", "members.gz", "single.gz", "flushed.zz"], RECORDS) | {
    "empty.gz": [],
    "restarts.gz": [bytes([number % 7]) * (900 + number % 211) for number in range(9000)],
}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("name", CONTENT)
def test_each_version_reads_whole_and_can_be_edited(tmp_path, version, name):
    path, records = shutil.copytree(GOLDEN / version, tmp_path / version) / name, CONTENT[name]
    reader = tfrfs.Reader(path)
    assert tfrfs.info(path)[0].indexed and tfrfs.verify(path) == []
    assert list(tfrfs.read(path)) == list(reader) == reader.take(range(len(reader))) == records
    assert list(tfrfs.Reader(write(path, [b"more"], "a"))) == [*records, b"more"]
    assert tfrfs.remove(path, [0]) == 1 and list(tfrfs.Reader(path)) == [*records, b"more"][1:]
    assert tfrfs.verify(path) == []


def test_sealed_windows_stay_readable():
    reader = tfrfs.Reader(GOLDEN / "v2/restarts.gz", index=GOLDEN / "v2/.tfrfs/apart.idx")
    assert reader.take(range(0, 9000, 500)) == CONTENT["restarts.gz"][::500]


@pytest.mark.parametrize(("case", "saved"), json.loads((GOLDEN / "v1-states.json").read_text()).items())
def test_training_states_of_0_1_0_resume(tmp_path, case, saved):
    name, index = case.split()
    path = shutil.copytree(GOLDEN / "v1", tmp_path / "v1") / name
    for _ in ("with its own index", "indexed anew"):
        order = tfrfs.Order(tfrfs.Reader(path, index=index == "True"), seed=3)
        order.check(saved["state"])
        assert [len(record) for record in itertools.islice(order.share().records(50), 8)] == saved["next"]
        tfrfs.build_index(path)
    with pytest.raises(ValueError, match="has changed"):
        tfrfs.Order(tfrfs.Reader(write(path, [b"more"], "a")), seed=3).check(saved["state"])


def test_commit_records_stay_readable(tmp_path):
    whole, unfinished = (
        shutil.copytree(GOLDEN / "sets/v1" / name, tmp_path / name) for name in ("whole", "unfinished")
    )
    (whole / "t-2").unlink()
    with pytest.raises(tfrfs.MissingShardError):
        tfrfs.read(whole)
    (intent,) = unfinished.glob(".tfrfs/sets/*.intent")
    for step in json.loads(intent.read_text())["steps"]:
        if step["before"]:  # Git keeps no times.
            os.utime(unfinished / step["name"], ns=(0, int(re.findall(r"\d+", step["before"])[-1])))
    assert tfrfs.repair(unfinished) == [] and list(tfrfs.Reader(unfinished)) == NEW


@pytest.mark.parametrize(("version", "body"), [(1, 108), (2, 116)])
@pytest.mark.parametrize("name", ["members.gz", "flushed.zz"])
def test_the_specification_is_enough_to_seek(name, version, body):
    folder = GOLDEN / f"v{version}"
    shard, index = (folder / name).read_bytes(), (folder / f".tfrfs/{name}.idx").read_bytes()
    *start, _, layout, width, body_crc, records, _, chunks, end, _, size = struct.unpack_from("<8s4BI6Q", index)
    assert (start, size) == ([b"TFRFSIDX", version], len(shard))
    assert (crc32c(index[: body - 4]), crc32c(index[body:])) == (*struct.unpack_from("<I", index, body - 4), body_crc)
    *starts, _ = struct.unpack_from(f"<{chunks + 1}Q", index, body + width * records)
    crcs = struct.unpack_from(f"<{chunks}I", index, body + width * records + 16 * chunks)
    found = []
    for start, stop, crc in zip(starts, [*starts[1:], end], crcs, strict=True):
        assert crc32c(shard[start:stop]) == crc
        found += parsed(zlib.decompressobj(31 if layout == 1 else -15).decompress(shard[start:stop]))
    assert found == RECORDS


def test_the_specification_gives_a_plain_shards_crcs():
    index = (GOLDEN / "v2/.tfrfs/plain.idx").read_bytes()
    assert struct.unpack_from("<II", index, 104) == (1, crc32c(index[116:]))
    assert index[116 + index[11] * len(RECORDS) :] == b"".join(map(masked, RECORDS))
