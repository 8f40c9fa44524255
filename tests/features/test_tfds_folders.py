import json
import pickle
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import tfrfs
from tests.reference import framed
from tfrfs.cli import cli
from tfrfs.features import ClassLabel, Features, Image, Sequence, Stored, Tensor, Text
from tfrfs.write import commit

INT = Tensor((), "int64")
FEATURES = Features({"n": INT, "meta": {"label": ClassLabel(["even", "odd"])}})
TRAIN, TEST = list(range(25)), list(range(100, 107))


def rows(numbers):
    return ({"n": n, "meta": {"label": n % 2}} for n in numbers)


def write(folder, **options):
    options = {"name": "toy", "max_records": 10} | options
    return tfrfs.write_tfds(folder, {"train": rows(TRAIN), "test": rows(TEST)}, FEATURES, **options)


def numbers(records):
    return [tfrfs.decode(record)["n"].item() for record in records]


def change_info(folder, change):
    fields = json.loads((folder / "dataset_info.json").read_text())
    change(fields)
    (folder / "dataset_info.json").write_text(json.dumps(fields))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    """With no indexes, as TFDS leaves one."""
    write(tmp_path / "toy/1.0.0", index=False)
    return tmp_path / "toy/1.0.0"


def shard(folder, number):
    return folder / f"toy-train.tfrecord-{number:05d}-of-00003"


def test_a_folder_is_written_read_and_edited_on_any_store(place):
    assert write(place.root, **place.kw) == {"train": 25, "test": 7}
    reader = tfrfs.Reader(place.root, split="train[:10%]+test", **place.kw)
    assert [row["n"] for row in reader.decoded()] == [0, 1, *TEST]
    assert reader.features == FEATURES
    tfrfs.remove(place / "toy-train.*", [0, 24], **place.kw)
    with tfrfs.Writer(place / "toy-test.tfrecord-00000-of-00001", "a", **place.kw) as writer:
        writer.write_many(rows([107]))
    assert numbers(tfrfs.read(place.root, split="all", **place.kw)) == [*TRAIN[1:-1], *TEST, 107]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train", TRAIN),
        ("train[9:21]", TRAIN[9:21]),
        ("train[-3:]", TRAIN[-3:]),
        ("train[:90%]", TRAIN[:22]),
        ("train[5:5]", []),
        ("train[20:10]", []),
        ("train[1shard]", TRAIN[10:20]),
        ("train[-1shard]", TRAIN[20:]),
        ("test[:2] + train[12:14]+test", TEST[:2] + TRAIN[12:14] + TEST),
        ("all", TRAIN + TEST),
    ],
)
def test_every_way_of_reading_gives_the_slice(folder, split, expected):
    reader = tfrfs.Reader(folder, split=split)
    assert len(reader) == len(expected)
    assert numbers(tfrfs.read(folder, split=split)) == numbers(reader) == numbers(reader[:]) == expected
    assert numbers(pickle.loads(pickle.dumps(reader)).take(range(len(reader)))) == expected
    assert numbers(reversed(reader)) == expected[::-1]
    assert sorted(numbers(map(reader.__getitem__, np.random.default_rng(0).permutation(len(reader))))) == sorted(
        expected
    )
    assert CliRunner().invoke(cli, ["count", str(folder), "--split", split]).output == f"{len(expected)}\n"
    lines = CliRunner().invoke(cli, ["cat", str(folder), "--split", split, "--json"]).output.splitlines()
    assert len(lines) == len(expected)


def test_the_length_costs_no_request_for_a_shard_and_a_pass_reads_each_once(s3, watched):
    write(s3.root, index=False, max_records=1, **s3.kw)
    proxy, place = watched(s3)
    reader = tfrfs.Reader(place.root, split="train", **place.kw)
    assert len(reader) == 25 and len(proxy.log) <= 6
    assert not [request for request in proxy.log if ".tfrecord-" in request.target]
    assert numbers(reader) == TRAIN
    assert len([request for request in proxy.log if request.target.endswith("-of-00025")]) == 25


@pytest.mark.parametrize(
    ("split", "says"),
    [
        ("valid", "no split 'valid', but only: train, test"),
        ("train[3]", "needs a colon"),
        ("train[:26]", "only 25 records"),
        ("train[:101%]", "only 25 records"),
        ("train[3shard]", "only 3 shards"),
        ("train[1shard:50%]", "different units"),
        ("train[::2]", "is not a split"),
        ("", "is not a split"),
    ],
)
def test_a_bad_split_says_why(folder, split, says):
    with pytest.raises(ValueError, match=says):
        tfrfs.Reader(folder, split=split)


def test_finding_the_folder(folder):
    assert len(tfrfs.Reader(folder.parent, split="test")) == 7
    assert (
        len(tfrfs.Reader(f"zip://::{shutil.make_archive(folder.parents[1] / 'toy', 'zip', folder)}", split="test")) == 7
    )
    with pytest.raises(ValueError, match=r"several TFDS splits.*split="):
        tfrfs.Reader(folder)
    assert tfrfs.Reader(folder / "toy-test*").features == tfrfs.Reader(shard(folder, 1)).features == FEATURES
    shutil.copy(shard(folder, 0), folder / "stranger.tfrecord")
    assert tfrfs.Reader(folder / "stranger.tfrecord").features is None
    shutil.copytree(folder, folder.parent / "2.0.0")
    with pytest.raises(ValueError, match=r"several TFDS folders: open one of 1\.0\.0, 2\.0\.0"):
        tfrfs.Reader(folder.parent, split="test")
    with pytest.raises(FileNotFoundError, match="only a TFDS folder has splits"):
        tfrfs.Reader(folder / "nothing", split="test")


def test_a_template_names_the_shards_but_cannot_leave_the_folder(folder):
    for split in ("train", "test"):
        (folder / split).mkdir()
        for number, path in enumerate(sorted(folder.glob(f"toy-{split}*"))):
            path.rename(folder / f"{split}/part{number:05d}.tfrecord")

    def use(template):
        change_info(folder, lambda fields: [each.update(filepathTemplate=template) for each in fields["splits"]])

    use("{SPLIT}/part{SHARD_INDEX}.{FILEFORMAT}")
    tfrfs.remove(folder / "train", [0])
    assert numbers(tfrfs.Reader(folder, split="train")) == TRAIN[1:]
    with pytest.raises(ValueError, match="several TFDS splits"):
        tfrfs.Reader(folder)
    for template in ("../{SHARD_INDEX}", "/tmp/{SHARD_INDEX}", "{SPLIT.__class__}", "{OTHER}"):
        use(template)
        with pytest.raises(ValueError, match=r"dataset_info\.json does not describe a TFDS folder"):
            tfrfs.Reader(folder, split="train")


@pytest.mark.parametrize("count", [9, 11])
def test_counts_that_another_program_made_wrong_are_an_error(folder, count):
    shard(folder, 1).write_bytes(framed(list(map(FEATURES.encode, rows(range(count))))))
    reader = tfrfs.Reader(folder, split="train")
    for attempt in (lambda: list(reader), lambda: reader[12], lambda: list(tfrfs.read(folder, split="train"))):
        with pytest.raises(tfrfs.CorruptError, match=f"holds {count} records, but dataset_info.json lists 10"):
            attempt()
    assert [problem.url for problem in tfrfs.verify(folder / "toy-train*")] == [str(shard(folder, 1))]


def test_what_a_folder_lacks_is_named(folder):
    shard(folder, 2).unlink()
    assert len(tfrfs.Reader(folder, split="train[:20]")) == 20
    with pytest.raises(tfrfs.MissingShardError, match="00002-of-00003"):
        tfrfs.Reader(folder, split="train")
    (folder / "meta-label.labels.txt").write_bytes(b"\xef\xbb\xbfeven\r\nodd\r\n\r\n")
    assert tfrfs.Reader(folder, split="test").features == FEATURES
    (folder / "meta-label.labels.txt").write_text("odd\n")
    with pytest.warns(RuntimeWarning, match="does not hold 2 different names"):
        assert tfrfs.Reader(folder, split="test").features["meta"]["label"].names is None
    (folder / "features.json").write_text("{")
    with pytest.raises(tfrfs.TFRecordError, match=r"features\.json: not a valid"):
        tfrfs.Reader(folder, split="test").decoded()
    (folder / "features.json").unlink()
    with pytest.raises(ValueError, match="has no features"):
        tfrfs.Reader(folder, split="test").decoded()
    assert tfrfs.Reader(folder, split="test").decoded(FEATURES)[0]["n"] == 100
    change_info(folder, lambda fields: fields.update(fileFormat="array_record"))
    with pytest.raises(ValueError, match="array_record files, and no TFRecords"):
        tfrfs.Reader(folder, split="test")


def test_every_edit_in_place_keeps_the_counts(folder):
    tfrfs.concat([shard(folder, 2), folder / "toy-test*"], shard(folder, 2))
    tfrfs.convert(shard(folder, 1), shard(folder, 0))
    with tfrfs.Writer(shard(folder, 1)) as writer:
        writer.write(FEATURES.encode(next(rows([7]))))
    expected = [*TRAIN[10:20], 7, *TRAIN[20:], *TEST]
    assert numbers(tfrfs.Reader(folder, split="train")) == expected
    tfrfs.split(folder / "toy-train*", folder / "toy-train.tfrecord-{shard:05d}-of-{shards:05d}", shards=3)
    split = json.loads((folder / "dataset_info.json").read_text())["splits"][0]
    assert split["shardLengths"] == ["8", "8", "7"]
    assert int(split["numBytes"]) == sum(map(len, tfrfs.read(folder, split="train")))


def test_edits_that_tfds_could_not_follow_are_refused(folder):
    before, pattern = snapshot(folder), folder / "toy-train.tfrecord-{shard:05d}-of-00003"
    for says, edit in {
        "cannot be compressed": lambda: tfrfs.convert(shard(folder, 0), shard(folder, 0), compression="gzip"),
        "cannot be deleted": lambda: tfrfs.split(folder / "toy-train*", pattern, shards=2),
        "other features": lambda: tfrfs.Writer(shard(folder, 0), features=Features({"n": Text()})).close(),
    }.items():
        with pytest.raises(ValueError, match=says):
            edit()
        assert snapshot(folder) == before


def test_a_dataset_does_not_adopt_it(tmp_path):
    tfrfs.write_tfds(tmp_path, {"train": rows(TRAIN)}, FEATURES)
    with pytest.raises(ValueError, match="is a TFDS folder"):
        tfrfs.Dataset(tmp_path).writer()


def test_an_edit_that_stops_between_a_shard_and_its_count_is_seen_and_finished(folder, monkeypatch):
    publish = commit.publish_shard

    def failing(target, *arguments):
        if target.name == "dataset_info.json":
            raise OSError("the disk has gone")
        return publish(target, *arguments)

    with monkeypatch.context() as patch, pytest.raises(tfrfs.PartialWriteError):
        patch.setattr(commit, "publish_shard", failing)
        tfrfs.remove(shard(folder, 2), [0])
    with pytest.raises(tfrfs.UnfinishedError):
        tfrfs.Reader(folder, split="train[:5]")
    tfrfs.repair(folder / "toy-train*")
    assert numbers(tfrfs.Reader(folder, split="train")) == TRAIN[:20] + TRAIN[21:]


def test_writing_again_replaces_only_the_splits_given(folder):
    (folder / "notes.txt").write_text("mine")
    tfrfs.write_tfds(folder, {"train": rows([1, 2]), "empty": []}, FEATURES)
    assert numbers(tfrfs.Reader(folder, split="all")) == [*TEST, 1, 2]
    assert [path.name for path in folder.glob("toy-train*")] == ["toy-train.tfrecord-00000-of-00001"]
    with pytest.raises(ValueError, match="other features, which its split 'test' needs"):
        tfrfs.write_tfds(folder, {"train": []}, {"n": INT})
    with pytest.raises(FileExistsError):
        write(folder, mode="x")
    tfrfs.write_tfds(folder, dict.fromkeys(["train", "test", "empty"], ({"n": 1},)), {"n": INT})
    assert [path.name for path in folder.glob("*.txt")] == ["notes.txt"]


def test_a_failed_write_changes_nothing(folder, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(tfrfs.ExampleError, match="split 'test': record 1: feature 'meta/label'"):
        tfrfs.write_tfds(folder, {"train": rows(TRAIN), "test": [*rows([1]), {"n": 1}]}, FEATURES, max_records=2)
    assert snapshot(tmp_path) == before
    for name in ("features.json", "dataset_info.json", "toy-test.tfrecord-00000-of-00001"):
        (other := tmp_path / name.replace(".", "_")).mkdir()
        (other / name).write_text("{}")
        with pytest.raises(FileExistsError, match="in the way"):
            write(other)
        assert snapshot(other) == {other / name: b"{}"}


@pytest.mark.parametrize(
    "feature",
    [
        *(Tensor((), "datetime64[s]"), Tensor((None, None), "uint32"), Tensor((None,), "int8", optional=True)),
        *(Tensor((None, None), str), Image(optional=True), Image((None, None, 2)), ClassLabel([" a"]), Stored()),
        Sequence(Sequence(INT, length=2)),
    ],
    ids=repr,
)
def test_features_that_tfds_cannot_read_are_refused_first(tmp_path, feature):
    with pytest.raises(ValueError, match="feature 'x': TFDS cannot read"):
        tfrfs.write_tfds(tmp_path, {"train": [None]}, {"x": feature})


def test_commands_that_work_on_whole_shards(folder, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(cli, list(map(str, arguments)))

    assert "indexed 32 records in 4 shards" in run("index", folder, "--split", "all").output
    assert "all sound" in run("verify", folder, "--split", "all").output
    assert json.loads(run("info", folder, "--split", "test", "--json").output)["records"] == 7
    assert "cuts a shard" in run("info", folder, "--split", "test[:3]").output
    assert numbers([run("get", folder, "--split", "train[12:]", 1).stdout_bytes]) == [13]
    assert "the slice cuts" in run("concat", folder, tmp_path / "all", "--split", "train[:3]").output
    assert "7 records" in run("concat", folder, tmp_path / "all", "--split", "test").output
    run("convert", folder, tmp_path / "part.gz", "--split", "train[8:12]")
    assert [row["n"] for row in tfrfs.Reader(tmp_path / "part.gz").decoded()] == TRAIN[8:12]
