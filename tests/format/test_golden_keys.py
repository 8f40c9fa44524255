"""Key tables and catalogs of every version stay readable, and docs/format.md is enough to read them."""

import gzip
import hashlib
import json
import shutil
import struct
from itertools import accumulate

import cramjam
from crc32c import crc32c

import tfrfs
from tests.format.test_golden import GOLDEN
from tests.reference import parsed
from tfrfs.read import key_finder, keys

FILES = {f"{n % 3}/{n}": tfrfs.encode({"filename": f"{n % 3}/{n}", "data": bytes(n)}) for n in range(30)}


def pages_in(data):
    count, crc = struct.unpack("<II", data[-8:])
    directory, start = data[-8 - 12 * count : -8], 0
    assert crc32c(directory) == crc
    for size, raw_size, crc in struct.iter_unpack("<III", directory):
        page = bytes(cramjam.zstd.decompress(data[start : start + size]))
        assert (len(page), crc32c(data[start : start + size])) == (raw_size, crc)
        start += size
        yield page


def rows_in(page):
    (count,) = struct.unpack_from("<I", page)
    columns = struct.unpack_from(f"<{count}q{count}i{count}I", page, 4)
    ends = list(accumulate(columns[2 * count :], initial=4 + 16 * count))
    return list(zip(map(page.__getitem__, map(slice, ends, ends[1:])), accumulate(columns[:count]), strict=True))


def test_version_3_reads_and_can_be_edited(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_MOST_LOADED", 0)
    monkeypatch.setattr(key_finder, "_scanned", None)
    folder = shutil.copytree(GOLDEN / "v3", tmp_path / "v3")
    with monkeypatch.context() as patch:
        patch.setattr(key_finder.KeyFinder, "_catalog_of", None)
        assert tfrfs.Reader(folder / "files").by("filename").take(FILES) == list(FILES.values())
    assert tfrfs.Reader(folder / "ints").by("id").positions(-293) == [1, 601]
    assert tfrfs.remove(folder / "ints", [1]) == 1 and tfrfs.Reader(folder / "ints").by("id").positions(-293) == [600]
    assert tfrfs.verify(folder / "ints") == tfrfs.verify(folder / "files") == []


def test_the_specification_gives_a_key_table():
    index = (GOLDEN / "v3/.tfrfs/ints.idx").read_bytes()
    size, crc, _, name, header_crc = struct.unpack_from("<QIB2sI", index, 112)
    assert (index[8], name, header_crc, index[-4:]) == (3, b"id", crc32c(index[:127]), struct.pack("<I", crc))
    *pages, firsts = map(rows_in, pages_in(index[-size:]))
    assert [key for key, _ in firsts] == [page[0][0] for page in pages] and len(pages) == 2
    assert pages[0] + pages[1] == sorted(((n * 7 % 600 - 300 + 2**63).to_bytes(9), n) for n in range(700))


def test_the_specification_leads_from_a_catalog_to_a_record():
    folder = GOLDEN / "v3/files"
    *pages, description = pages_in(next(folder.glob(".tfrfs/keys/*.keys")).read_bytes())
    for name, record in FILES.items():
        page = pages[(hashed := crc32c(b"\x01" + name.encode())) * len(pages) >> 32]
        entries = [struct.unpack("<IIQ5I", page[row :: len(page) // 36]) for row in range(len(page) // 36)]
        ((_, shard, start, size, crc, _, skip, length),) = [entry for entry in entries if entry[0] == hashed]
        file, digest, *_ = json.loads(description)["shards"][shard]
        chunk = (folder / file).read_bytes()[start : start + size]
        assert crc32c(chunk) == crc and parsed(gzip.decompress(chunk)[skip : skip + length]) == [record]
        header = bytearray((folder / f".tfrfs/{file}.idx").read_bytes()[:112])
        header[8] = 2
        assert hashlib.blake2b(header + struct.pack("<I", crc32c(header)), digest_size=8).hexdigest() == digest
