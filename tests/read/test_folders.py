"""Folders as other programs leave them: which files are read, which are passed over, and what is refused."""

import bz2
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tfrfs
from tests.reference import framed, make_records, write
from tfrfs.cli import cli

RECORDS = make_records(5, 20, 60)
SHARD, TEXT = framed(RECORDS), b'{"some": "text"}\n'
APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        " + bytes(50)

# The shards of each producer, and what lies beside them.
PRODUCERS = {
    "TFDS": (
        ["mnist-train.tfrecord-00000-of-00001"],
        dict.fromkeys(["dataset_info.json", "features.json", "label.labels.txt", "image.image.json", "LICENSE"], TEXT),
    ),
    "TFDS, interrupted": (
        ["1.0.0/toy-train.tfrecord-00000-of-00001"],
        {"1.0.0.incompleteX7KQ2B/toy-train.tfrecord-00000-of-00001": SHARD, "incomplete.AB12CD_1.0.0/a": SHARD},
    ),
    "TFX": (
        ["Split-train/data_tfrecord-00000-of-00001.gz"],
        {"Split-train/FeatureStats.pb": b"\x0a\x20" + b"\x08\x96\x01\x10" * 8, "schema.pbtxt": TEXT},
    ),
    "Beam": (
        ["out-00000-of-00002", "out-00001-of-00002"],
        {"beam-temp-out-9f2c/41aa.out": SHARD, "counts.txt-00000-of-00001": TEXT, ".temp-beam-77/1": SHARD},
    ),
    "Spark": (
        ["part-00000-1f-c000.tfrecord", "part-r-00001"],
        {"_SUCCESS": b"", ".part-r-00001.crc": b"crc\0", "_temporary/0/part-r-00002": SHARD, "_started_71": b""}
        | {"_committed_71": TEXT, ".spark-staging-1/part-0": SHARD, "x_$folder$": b"", "_spark_metadata/0": TEXT},
    ),
    "object detection": (["coco.record-00000-of-00001", "val.record"], {"map.pbtxt": TEXT, "pipeline.config": TEXT}),
    "Roboflow": (
        ["train/cells.tfrecord"],
        dict.fromkeys(["README.dataset.txt", "README.roboflow.txt", "train/cells_label_map.pbtxt"], TEXT),
    ),
    "Kaggle": (["train00-2071.tfrec"], {"train.csv": TEXT, "dataset-metadata.json": TEXT, "jpeg/1.jpg": b"\xff\xd8"}),
    "Earth Engine": (["image-00000.tfrecord.gz"], {"image-mixer.json": TEXT}),
    "img2dataset": (["00000.tfrecord"], {"00000.parquet": b"PAR1", "00000_stats.json": TEXT}),
    "DeepVariant": (
        ["ex.tfrecord-00000-of-00001.gz"],
        {"ex.tfrecord-00000-of-00001.gz.example_info.json": TEXT, "ex.vcf.gz": gzip.compress(TEXT * 9)},
    ),
    "TF-Agents": (["run.tfrecord"], {"run.tfrecord.spec": framed([b"spec"])}),
    "AudioSet": (["-0.tfrecord", "_0.tfrecord", "__.tfrecord", "a_.tfrecord"], {}),
    "speech commands": (["_background_noise_/0", "_7", "yes/0"], {"_notes": TEXT}),
    "DALI": (["train-0"], {"train-0.idx": b"0 36\n", "train-0.tfindex": b"0 36\n", "train-0.md5": TEXT}),
    "gsutil": (["a.tfrecord"], {"a.tfrecord_.gstmp": SHARD[:50]}),
    "rsync": (["a.tfrecord"], {".a.tfrecord.Xy12Zq": SHARD[:50], ".rsync-partial/a.tfrecord": SHARD[:9]}),
    "browsers": (["a.tfrecord"], {"a.tfrecord.crdownload": SHARD[:9], "a.tfrecord:Zone.Identifier": TEXT}),
    "macOS": (
        ["a.tfrecord"],
        {".DS_Store": b"\0\0\0\1Bud1", "._a.tfrecord": APPLE_DOUBLE, "__MACOSX/._a.tfrecord": APPLE_DOUBLE},
    ),
    "the AWS CLI and rclone": (["a.tfrecord"], {"a.tfrecord.6eF5b5da": SHARD, "a.tfrecord.0c1d2e3f.partial": SHARD}),
    "Databricks": (
        ["part-00000-tid-2-b-1-c000.tfrecord"],
        {"part-00000-tid-1-a-1-c000.tfrecord": SHARD, "part-00000-tid-3-c-1-c000.tfrecord": SHARD, "_started_3": b""}
        | {"_committed_2": b'{"added": [], "removed": ["part-00000-tid-1-a-1-c000.tfrecord"]}'},
    ),
    "Tensor2Tensor": (
        ["translate-train-00000-of-00001"],
        {"vocab.ende.32768": TEXT, "checkpoint": TEXT, "notes": TEXT, "events.out.tfevents.1700000000.host": SHARD},
    ),
    "named like papers": (["citation.tfrecord", "license.train.tfrecord.gz"], {"CITATION.cff": TEXT}),
    "with record counts": (["train-00-of-02-2071.tfrec", "train-01-of-02-2065.tfrec"], {}),
    "Windows and editors": (["a.tfrecord"], {"Thumbs.db": b"\xd0\xcf", "desktop.ini": TEXT, "a.tfrecord.bak": SHARD}),
    "odd suffixes": (["a.bin", "b.data.bz2", "c.pb", "d.txt", "e.tfrecord"], {"train.log": TEXT, "f.tar.gz": TEXT}),
    "shards named like documents": (["a.json", "b.json"], {}),
}


@pytest.fixture(params=["local", "s3"])
def folder(request):
    return request.getfixturevalue(request.param)


def fill(folder, shards, others=()):
    codecs = {"gz": gzip.compress, "bz2": bz2.compress}
    for name in shards:
        folder.put(name, codecs.get(name.rpartition(".")[2], bytes)(SHARD))
    for name in others:
        folder.put(name, others[name])


def run(folder, *arguments):
    return CliRunner().invoke(cli, [*arguments, "-O", json.dumps(folder.options)])


@pytest.mark.parametrize("producer", PRODUCERS)
def test_every_shard_is_read_and_all_else_is_listed(folder, producer):
    shards, others = PRODUCERS[producer]
    fill(folder, shards, others)
    for src in (folder.root, folder / "*"):
        assert list(tfrfs.read(src, **folder.kw)) == RECORDS * len(shards)
    passed_over = tfrfs.info(folder.root, **folder.kw).passed_over
    assert {url for url, _ in passed_over} == {folder / name for name in others}
    shown = run(folder, "info", folder.root).output
    assert all(f"passed over {url}: {reason}" in shown for url, reason in passed_over)
    assert tfrfs.verify(folder.root, **folder.kw) == []


@pytest.mark.parametrize(
    "name",
    [
        "b.tfrecord",
        "_b.tfrecord",
        "part-1",
        "test",
        "b.gz",
        "b.bin",
        "t-00000-of-00001",
        "t.tfrecord-1",
        "t.tfrecords_01",
    ],
)
@pytest.mark.parametrize("content", [b"<html>Sign in</html>", SHARD[:7], bytes(99)], ids=["page", "cut", "zeros"])
def test_a_broken_shard_is_not_taken_for_metadata(local, name, content):
    fill(local, ["a.tfrecord", "a.bin", "train"], {name: content})
    with pytest.raises(tfrfs.CorruptError) as caught:
        list(tfrfs.read(local.root))
    assert caught.value.url == local / name


def test_an_ordinary_folder_costs_no_request_for_what_is_passed_over(s3, watched):
    fill(s3, *PRODUCERS["TFDS"])
    fill(s3, *PRODUCERS["Spark"])
    proxy, place = watched(s3)
    assert len(list(tfrfs.read(place.root, **place.kw))) == 15
    fetched = {
        request.target.rpartition("/")[2].removesuffix(".idx") for request in proxy.log if "range" in request.headers
    }
    assert fetched == {*PRODUCERS["TFDS"][0], *PRODUCERS["Spark"][0], s3.root.rpartition("/")[2]}


def test_a_glob_that_spells_a_name_out_reads_it(folder):
    fill(folder, ["a.tfrecord", "a.tfrecord.spec", "_temporary/b", ".hidden", "c.json"])
    for pattern in ("*.spec", "_temporary/*", ".h*", "*.json"):
        assert list(tfrfs.read(folder / pattern, **folder.kw)) == RECORDS


def test_tfds_splits_are_never_joined(folder):
    fill(folder, [f"toy-{split}.tfrecord-00000-of-00001" for split in ("test", "train")], {"dataset_info.json": TEXT})
    for src in (folder.root, folder / "*", folder / "*.tfrecord*"):
        with pytest.raises(ValueError, match=r"toy-test, toy-train.*toy-test\.tfrecord-\*"):
            tfrfs.Reader(src, **folder.kw)
    assert len(tfrfs.Reader(folder / "toy-test.tfrecord-*", **folder.kw)) == 5


@pytest.mark.parametrize("name", ["t-{:04d}-of-0003", "toy_{:05d}-of-00003.tfrecord", "t-{}-of-3.gz", "t_{:02d}_of_03"])
def test_a_missing_member_is_named_with_the_way_on(folder, name):
    fill(folder, [name.format(0), name.format(2)])
    with pytest.raises(FileNotFoundError, match=f"1 of 3 shards are missing .{name.format(1)}") as caught:
        tfrfs.read(folder.root, **folder.kw)
    assert len(tfrfs.Reader(str(caught.value).rpartition(" ")[2], **folder.kw)) == 10
    assert name.format(1) in run(folder, "verify", folder.root).output


def test_names_that_only_look_numbered(local):
    fill(local, ["top-10-of-2024.tfrecord", "best-1-of-3.tfrecord"])
    assert len(tfrfs.Reader(local.root)) == 10


def test_a_name_that_claims_a_billion_shards(local):
    fill(local, ["t-000000000-of-999999999", "t-00000-of-9999999"])
    for src, missing in ((local.root, "9,999,998"), (local / "t@9999999", "9,999,998")):
        with pytest.raises(FileNotFoundError, match=f"{missing}|999,999,998"):
            tfrfs.read(src)


@pytest.mark.parametrize(
    "files",
    [
        *({f"b.tfrecord{suffix}": SHARD} for suffix in (".crdownload", "_.gstmp", "._COPYING_", ".6eF5b5da", ".tmp")),
        {"b.tfrecord": b"", "b.tfrecord.part": SHARD},
        {"b.tfrecord": SHARD, "b.tfrecord.aria2": TEXT},
        {"b.tfrecord.download/b.tfrecord": SHARD},
        {".b.tfrecord.Xy12Zq": SHARD},
    ],
    ids=lambda files: [*files][-1],
)
def test_a_shard_that_is_still_being_fetched_is_not_left_out(local, files):
    fill(local, ["a.tfrecord"], files)
    with pytest.raises(tfrfs.MissingShardError, match=r"b\.tfrecord.*finish or delete it"):
        tfrfs.read(local.root)


def test_a_recursive_glob_reads_the_folders_that_it_matches(folder):
    fill(folder, ["train-0", "x/train/p-0", "x/train/train-1", "x/test/p-0"])
    assert len(tfrfs.Reader(folder / "**/train*", **folder.kw)) == 15


def test_keys_that_only_a_bucket_can_have(s3):
    fill(s3, ["f//t-0", "f/t-0", "m/t-0"], {"m": b""})
    assert [len(tfrfs.Reader(s3 / name, **s3.kw)) for name in ("f", "f//t-*", "m")] == [10, 5, 5]


def test_a_parquet_folder_is_listed_by_the_same_rule(local):
    for name in ("_0.parquet", "1.parquet", "beam-temp-1/2.parquet"):
        pq.write_table(pa.table({"id": [1]}), buffer := io.BytesIO())
        local.put(f"in/{name}", buffer.getvalue())
    assert "typo" in run(local, "convert", local / "in", local / "typo", local / "out").output
    assert "wrote 2 records" in run(local, "convert", local / "in", local / "out").output


@pytest.mark.parametrize("command", ["info", "verify", "index"])
@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["t-00.gz", "t-01.gz"], ["t-*.gz"]),
        (["0", "1"], ["[^.]*"]),
        (["a", "b"], ["a", "b"]),
        (["[x]/1a", "[x]/2a"], ["[[]x]/[^.]*a"]),
    ],
)
def test_commands_give_tensorflow_a_pattern_that_works(local, command, names, patterns):
    for name in names:
        write(local / name, RECORDS)
    if "a" in names:
        local.put("README.md", TEXT)
    assert json.loads(run(local, command, local.root, "--json").output)["tensorflow_patterns"] == [
        local / pattern for pattern in patterns
    ]
    assert local / patterns[0] in run(local, command, local.root).output


def test_edits_that_would_lose_a_partition_column_stop(folder):
    fill(folder, ["in/day=1/part-0", "in/day=2/part-0"])
    src, kw = folder / "in", folder.kw
    for edit in (
        lambda: tfrfs.concat(src, folder / "out", **kw),
        lambda: tfrfs.concat([f"{src}/day=1", f"{src}/day=2/part-0"], folder / "out", **kw),
        lambda: tfrfs.convert(folder / "in/*/part-*", folder / "out", **kw),
        lambda: tfrfs.convert(src, folder / "out-{shard}", max_records=2, **kw),
        lambda: tfrfs.split(src, folder / "out-{shard}", shards=2, **kw),
        lambda: tfrfs.remove(src, [0], dst=folder / "out", **kw),
        lambda: tfrfs.repair(src, folder / "out", **kw),
    ):
        with pytest.raises(ValueError, match="would lose the partition column 'day'"):
            edit()
    assert "partition column 'day'" in run(folder, "append", src, folder / "out").output
    assert len(folder.names()) == 2
    assert tfrfs.concat(folder / "in/day=1", folder / "one", **kw) == 5
    tfrfs.remove(src, [0], dst=folder / "kept/", **kw)
    assert [block.partition for block in tfrfs.Reader(folder / "kept", **kw)[::-2].blocks()] == [
        {"day": "2"},
        {"day": "1"},
    ]
