"""The commit protocol, options and planning, called as Spark's workers call them. No JVM runs here."""

import os
import pickle

import pyarrow as pa
import pytest
from pyspark.sql.types import LongType, StringType, StructField, StructType

import tfrfs
from tests import reference
from tfrfs.spark import WriteJob
from tfrfs.spark.options import Options
from tfrfs.spark.reading import ReadJob
from tfrfs.spark.session import Session

SCHEMA = StructType([StructField("id", LongType()), StructField("key", StringType())])


def session(storage_options=None, parallelism=4, **hadoop):
    return Session(parallelism, 128 << 20, hadoop, storage_options)


def job_for(place, overwrite=True, **options):
    options = Options.parse({"path": place.root, **options}, writing=True)
    return WriteJob(SCHEMA, options, session(place.options), overwrite)


def staged(job, numbers):
    """The report of one task, which like Spark's has only a copy of the job."""
    batch = pa.record_batch({"id": list(numbers), "key": [f"k{number % 40}" for number in numbers]})
    return pickle.loads(pickle.dumps(job)).stage([batch])


def write(place, numbers, **options):
    job = job_for(place, **options)
    job.publish([staged(job, numbers)])


def ids(place):
    return sorted(tfrfs.decode(record)["id"].item() for record in tfrfs.read(place.root, **place.kw))


def dataset(path, parallelism=4, **options):
    return ReadJob(Options.parse({"path": path, **options}, writing=False), session(parallelism=parallelism))


def fail_call(monkeypatch, store, method, when):
    original = getattr(type(store), method)

    def failing(self, location, *arguments):
        if when(location, *arguments):
            raise OSError("injected")
        return original(self, location, *arguments)

    monkeypatch.setattr(type(store), method, failing)


def test_speculative_twin_is_not_published(place):
    write(place, [9])
    job = job_for(place, codec="gzip")
    _, winner = staged(job, [1, 2]), staged(job, [1, 2])
    assert ids(place) == [9]
    job.publish([winner])
    name = winner.parts[0].name
    assert ids(place) == [1, 2]
    assert [name for name in place.names() if "/sets/" not in name] == [f".tfrfs/{name}.idx", "_SUCCESS", name]
    assert tfrfs.verify(place.root, **place.kw) == []


def test_large_part_is_moved_on_s3(s3):
    job = job_for(s3)
    text = [record.hex() for record in reference.noise(60, 50_000)]
    job.publish([job.stage([pa.record_batch({"id": range(60), "key": text})])])
    assert tfrfs.decode(tfrfs.Reader(s3.root, **s3.kw)[59])["key"] == [text[59].encode()]
    assert len(s3.names()) == 4 and not s3.pending_uploads()


@pytest.mark.parametrize(("content", "says"), [(None, "is not there"), (b"cut", "has 3 of its")])
def test_missing_or_short_part_commits_nothing(place, content, says):
    write(place, [9])
    before, job = place.names(), job_for(place)
    report = staged(job, [1])
    place.fs.rm_file(place.path(report.parts[0].staged))
    if content:
        place.put(report.parts[0].staged, content)
    with pytest.raises(OSError, match=f"cannot see 1 of the 1 parts.*{says}"), job:
        job.publish([report])
    assert place.names() == before and ids(place) == [9]


def test_failure_while_moving_restores_the_folder(place, monkeypatch):
    write(place, [9])
    before, job = place.names(), job_for(place, maxRecordsPerFile=1)
    report = staged(job, [1, 2, 3])
    fail_call(monkeypatch, job._job.folder.store, "move", lambda _, target, expect: "c002" in target.name)
    with pytest.raises(OSError, match="injected"), job:
        job.publish([report])
    assert place.names() == before and ids(place) == [9]


def test_half_replaced_folder_does_not_pass_for_a_dataset(local, monkeypatch):
    reference.write(local / "part-00000", [tfrfs.encode({"id": 9})])
    job = job_for(local)
    report = staged(job, [1])
    with monkeypatch.context() as patch, pytest.raises(tfrfs.PartialWriteError, match="tfrfs repair"), job:
        fail_call(patch, job._job.folder.store, "remove", lambda location, *_: location.name == "part-00000")
        job.publish([report])
    assert "_SUCCESS" not in local.names()
    for attempt in (lambda: ids(local), lambda: dataset(local.root)):
        with pytest.raises(tfrfs.UnfinishedError):
            attempt()
    write(local, [3])
    assert ids(local) == [3] and len(local.names()) == 4


def test_overwrite_overtaken_by_another_fails(local):
    slow = job_for(local)
    report = staged(slow, [1])
    write(local, [2])
    with pytest.raises(OSError, match="another job may have cleared"):
        slow.publish([report])
    assert ids(local) == [2]


def test_overwrite_deletes_only_earlier_parts(place):
    kept = {
        "out/part-1-intro.md": b"# One",
        "out-2/part-00000": b"x",
        "out/.git/HEAD": b"x",
        "out/train.py": b"x = 1",
        "out/_temporary/0/part-00000": b"x",
    }
    for name, content in (kept | {"out/part-r-00000": b"x", "out/day=1/part-00000.parquet": b"x"}).items():
        place.put(name, content)
    write(type(place)(place / "out/", place.options), [1])
    assert set(kept) < set(place.names()) and len(place.names()) == len(kept) + 4


@pytest.mark.parametrize("name", ["train.tfrecord", "other-job/part-00000"])
def test_overwrite_refuses_other_shards_by_name(place, name):
    job = job_for(place)
    report = staged(job, [1])
    reference.write(place / name, [b"precious"], index=False, **place.kw)
    for attempt in (lambda: job.publish([report]), lambda: job_for(place)):
        with pytest.raises(ValueError, match=name), job:
            attempt()
    assert place.names() == [name]


def test_overwrite_does_not_follow_links(local, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    os.symlink(outside, local / "key=k1")
    with pytest.raises(ValueError, match="symbolic link"):
        write(local, [1], partitionBy="key")
    (outside / "part-00000").touch()
    with pytest.raises(ValueError, match="symbolic link"):
        write(local, [1])
    assert os.listdir(outside) == ["part-00000"]


def test_destinations_that_are_refused(local, s3):
    local.put("file", b"x")
    with pytest.raises(NotADirectoryError):
        job_for(type(local)(local / "file"))
    with pytest.raises(ValueError, match="whole bucket"):
        job_for(type(s3)(s3.root.rpartition("/")[0], s3.options))


def test_job_that_is_never_committed_raises(local):
    with pytest.raises(ValueError, match="never committed"), job_for(local) as job:
        staged(job, [1])
    assert os.listdir(local.root) == []


def test_more_folders_than_open_parts(local):
    write(local, range(400), partitionBy="key")
    source = dataset(local.root)
    read, splits = source.plan(source.infer_schema())
    found = [row for split in splits for batch in read(split) for row in batch.to_pylist()]
    assert sorted(found, key=lambda row: row["id"]) == [{"id": n, "key": f"k{n % 40}"} for n in range(400)]


def test_folders_must_agree_and_fit(tmp_path):
    reference.write(tmp_path / "key=x/a", [tfrfs.encode({"id": 1})])
    read, (split,) = dataset(tmp_path).plan(StructType([StructField("KEY", LongType())]))
    with pytest.raises(ValueError, match="key=x/a: the folder value 'x' does not fit"):
        list(read(split))
    reference.write(tmp_path / "b", [tfrfs.encode({"id": 2})])
    with pytest.raises(ValueError, match="load them separately"):
        dataset(tmp_path)


@pytest.mark.parametrize("suffix", reference.SUFFIXES)
@pytest.mark.parametrize("index", ["sound", "none", "stale"])
def test_splits_cover_each_record_once(tmp_path, suffix, index):
    records, path = reference.noise(5000, 1000), tmp_path / f"shard{suffix}"
    if index == "stale":
        reference.write(path, records[:10])
        os.replace(reference.write(tmp_path / f"new{suffix}", records), path)
    else:
        reference.write(path, records, index=index == "sound")
    source = dataset(path, recordType="ByteArray")
    read, splits = source.plan(source.infer_schema())
    assert len(splits) == (4 if index == "sound" else 1)
    assert [record for split in splits for batch in read(split) for record in batch[0].to_pylist()] == records


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"codec": "gzip", "compression": "none"}, "contradicts"),
        ({"recordType": "Examples"}, "expected one of"),
        ({"maxRecordsPerFile": "-1"}, "whole number"),
        ({"basePath": "x"}, "no option 'basePath' for writing"),
        ({"storageOptions": '{"secret": "hush",}'}, "^option storageOptions: (?!.*hush)"),
        ({"path": ""}, "needs a path"),
    ],
)
def test_bad_options(options, says):
    with pytest.raises(ValueError, match=says):
        Options.parse({"path": "out", **options}, writing=True)


def test_hadoop_settings():
    settings = session(**{"fs.defaultFS": "memory://cluster", "fs.s3a.bucket.b.encryption.algorithm": "SSE-KMS"})
    assert settings.locate("/data", None).below("x").path == "/cluster/data/x"
    assert settings.locate("file:/data", None).path == "/data"
    with pytest.raises(ValueError, match="absolute path"):
        settings.locate("data", None)
    with pytest.raises(ValueError, match=r"cannot follow fs\.s3a\.encryption"):
        settings.locate("s3a://b/data", None)
