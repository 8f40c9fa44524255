"""The log: its golden files, what it costs to read, and damage to it."""

import json
import shutil
from pathlib import Path

import pytest
from crc32c import crc32c

import tfrfs
from tests.dataset.support import add, batch, stored_files
from tests.storage.test_http import serving

GOLDEN = Path(__file__).parents[1] / "golden/dataset/v1"
ADOPTED, A, B = batch("adopted"), batch("a"), batch("b")
LOG = ".tfrfs-dataset/log"


def entry(root, version):
    return root / LOG / f"{10**12 - 1 - version}.jsonl"


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(GOLDEN, tmp_path / "set")


def test_the_golden_dataset_reads_and_takes_commits(golden):
    dataset, kept = tfrfs.Dataset(golden), [*ADOPTED[1:], *A[:2], *B]
    history = dataset.history()
    operations = ["adopt", "append", "append", "remove", "compact", "replace", "restore", "vacuum"]
    assert [each.operation for each in history] == operations + ["append"] * 9
    assert list(tfrfs.Reader(golden)) == kept + batch("c", 9) and list(tfrfs.read(golden, version=5)) == kept
    assert dataset.metadata == {"note": "golden"} and tfrfs.verify(golden) == []
    with pytest.raises(tfrfs.ExpiredVersionError):
        dataset.files(3)
    with pytest.warns(RuntimeWarning, match="version 6"):
        followed = [record for _, records in dataset.follow(timeout=0) for record in records]
    assert followed == kept + batch("c", 9)
    assert (add(dataset, A, id="upload-a").version, add(dataset, A).version) == (2, 18)


def test_a_dataset_reads_over_http(golden):
    with serving(golden.parent) as server:
        assert list(tfrfs.Reader(f"{server.url}/set")) == list(tfrfs.read(golden))


def test_the_format_page_is_enough_to_replay_a_log(golden):
    """Nothing of tfrfs reads the log here."""
    paths = []
    for version in range(1, 18):
        lines = entry(golden, version).read_bytes().splitlines()
        header, body = map(json.loads, lines)
        for line in lines:
            assert json.loads(line)["crc"] == f"{crc32c(line[: line.rindex(b',')]):08x}"
        added = [shard[0] for shard in body.get("added", [])]
        if header["operation"] in ("remove", "compact"):
            for run, path in zip(body["retired"], added, strict=True):
                paths[(place := paths.index(run[0])) : place + len(run)] = [path]
        else:
            paths = paths * (header["operation"] in ("append", "vacuum")) + added
        assert (header["format"], header["version"], header["shards"]) == (1, version, len(paths))
    assert [str(golden / path) for path in paths] == tfrfs.Dataset(golden).files()


def test_checkpoints_only_save_requests(tmp_path):
    dataset = tfrfs.Dataset(tmp_path)
    for number in range(90):
        add(dataset, batch(number, 2))
        if number in (5, 6, 20):
            dataset.remove([0]) if number != 20 else dataset.compact()
    versions = [dataset.files(version) for version in range(1, 94)]
    shutil.rmtree(tmp_path / ".tfrfs-dataset/checkpoints")
    assert [dataset.files(version) for version in range(1, 94)] == versions


@pytest.mark.parametrize("server", ["s3", "gcs"])
def test_requests_do_not_grow_with_the_log(request, memory, server):
    stub, place = request.getfixturevalue(f"{server}_server"), request.getfixturevalue(f"strict_{server}")
    local, dataset, costs = tfrfs.Dataset(memory.root), tfrfs.Dataset(place.root, **place.kw), []
    for versions, shards in ((20, 1), (1044, 1500)):
        while local.version < versions - 1:
            add(local, A[:1])
        add(local, batch("last", shards), max_records=1)
        stub.objects.clear()
        for name, data in stored_files(memory).items():
            stub.put(f"data/{name}", data)
        stub.actions()
        assert len(tfrfs.Reader(place.root, **place.kw)) == len(tfrfs.Reader(local))
        counting = len(stub.actions())
        assert len(tfrfs.Reader(place.root, version=7, **place.kw)) == 7 and len(stub.actions()) <= 5
        reader = tfrfs.Reader(place.root, **place.kw)
        assert reader[0] == A[0] and len(stub.actions()) <= 24
        assert reader[0] == A[0] and len(stub.actions()) <= 1
        add(dataset, A)
        stub.actions()
        add(dataset, A, id="new")
        costs.append((counting, len(stub.actions())))
    assert costs[0] == costs[1] and costs[0][0] <= 4


@pytest.mark.parametrize("version", [1, 2, 9, 16])
def test_a_gap_in_the_log_is_never_taken_for_its_end(golden, version):
    entry(golden, version).unlink()
    with pytest.raises((tfrfs.TFRecordError, ValueError), match=r"lacks version|reaches into"):
        assert tfrfs.Reader(golden).version == 17
        raise tfrfs.verify(golden)[0]


@pytest.mark.parametrize(
    "damage, reason",
    [
        (lambda data: data.replace(b'"records":16', b'"records":15'), "checksum"),
        (lambda data: data.replace(b".shard", b".sharp"), "checksum"),
        (lambda data: data.replace(b'"format":1', b'"format":2'), "format 2"),
        (lambda data: data[:-20], "cannot be read"),
        (lambda data: data.partition(b"\n")[0] + b"\n", "cannot be read"),
        (lambda data: b"", "cannot be read"),
    ],
)
def test_a_damaged_entry(golden, damage, reason):
    entry(golden, 17).write_bytes(damage(entry(golden, 17).read_bytes()))
    with pytest.raises(tfrfs.TFRecordError, match=f"{entry(golden, 17).name}.*{reason}"):
        list(tfrfs.read(golden))
