"""Erasure: what a vacuum deletes, what it spares, and what it says of the rest."""

import multiprocessing
import os
import signal
import time
import types
from datetime import timedelta

import pytest

import tfrfs
from tests import servers
from tests.dataset.support import NOW, add, batch, holders, shard_files
from tests.reference import framed, noise, write
from tfrfs.dataset import committing, vacuum
from tfrfs.features import Features, Text
from tfrfs.storage.local_stages import RenameStage

A, B = batch("a"), batch("b")


def die_compacting(dataset, owner, name):
    setattr(owner or committing, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    dataset.compact()


@pytest.mark.parametrize("where", [(RenameStage, "publish"), (None, "put_new")], ids=["staged", "stored"])
def test_a_killed_rewrite_leaves_no_copy(local, where):
    dataset = tfrfs.Dataset(local.root)
    add(dataset, A + B, max_records=3)
    process = multiprocessing.get_context("spawn").Process(target=die_compacting, args=(dataset, *where))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(holders(local, A[0])) == 2
    dataset.remove([0])
    report = dataset.vacuum()
    assert (len(report.retained), len(report.pending), report.deleted) == (1, 1, [])
    assert "may be left: 1 retired shards" in str(report)
    report = dataset.vacuum(NOW)
    assert holders(local, A[0]) == [] and str(report) == "Deleted 2 shards. No copy of a removed record is left."


def test_a_vacuum_that_stops_part_way_is_finished_by_the_next(local, monkeypatch):
    dataset = tfrfs.Dataset(local.root)
    running = dataset.writer()
    running.write_many(A)
    running.commit()
    dataset.remove([0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(vacuum, "side_files", lambda shard: 1 / 0)
        dataset.vacuum(NOW)
    assert holders(local, A[0]) and dataset.vacuum().is_erased and not holders(local, A[0])
    running.close()


@pytest.mark.parametrize("is_running, grace", [(None, 3600), (True, 7 * 86400)], ids=["unknown", "running"])
def test_a_writer_that_may_be_running_gets_time(local, monkeypatch, is_running, grace):
    dataset = tfrfs.Dataset(local.root)
    add(dataset, A)
    staging = dataset.staging()
    with staging.writer() as writer:
        writer.write_many(A)
    dataset.remove([0])
    monkeypatch.setattr(vacuum, "is_running", lambda owner: is_running)
    report = dataset.vacuum(NOW)
    assert report.pending == [local / name for name in holders(local, A[0])] and not report.is_erased
    monkeypatch.setattr(vacuum, "time", types.SimpleNamespace(time=lambda: time.time() + grace + 1))
    assert dataset.vacuum(NOW).is_erased and not holders(local, A[0])


def test_versions_that_lose_nothing_stay_readable(memory):
    dataset = tfrfs.Dataset(memory.root)
    add(dataset, A)
    add(dataset, B)
    reader = tfrfs.Reader(dataset)
    dataset.remove([3])
    dataset.vacuum(NOW)
    assert list(tfrfs.Reader(dataset, version=1)) == A and dataset.restore(1) == 5
    with pytest.raises(tfrfs.ExpiredVersionError, match="versions from 3 on"):
        dataset.files(2)
    with pytest.raises(tfrfs.MissingShardError, match="vacuum"):
        list(reader)


def test_only_our_own_files_are_deleted(local, tmp_path):
    write(local / "elsewhere/linked", B)
    write(local / "set/a", A)
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere/linked")
    dataset = tfrfs.Dataset(local / "set")
    add(dataset, [], "w")
    mine = {"set/a": framed([b"mine"]), "set/c": framed([b"new"]), "set/.tfrfs-dataset/shards/notes": b"text"}
    for name, data in mine.items():
        local.put(name, data)
    report = dataset.vacuum(NOW)
    assert (report.foreign, report.is_erased) == ([local / "set/a", local / "elsewhere/linked"], False)
    assert {name: local.get(name) for name in mine} == mine and list(tfrfs.read(local / "elsewhere")) == B


def test_links_neither_lead_a_vacuum_out_nor_lose_their_targets(local, tmp_path):
    write(local / "elsewhere/a", A)
    write(local / "set/b", B)
    (tmp_path / "set/a").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/c").symlink_to("b")
    dataset = tfrfs.Dataset(local / "set")
    dataset.remove([0, 3])
    report = dataset.vacuum(NOW)
    assert (report.deleted, report.foreign) == ([], [local / "set/a/a", local / "set/b"])
    assert list(tfrfs.read(dataset)) == A[1:] + B[1:] + B and list(tfrfs.read(local / "elsewhere")) == A


def test_an_adopted_shard_goes_with_all_its_side_files(local):
    with tfrfs.Writer(local / "a", features=Features({"id": Text()}), key="id") as writer:
        writer.write({"id": "someone"})
    dataset = tfrfs.Dataset(local.root)
    dataset.remove([0])
    assert dataset.vacuum(NOW).is_erased and holders(local, b"someone") == []
    assert [name for name in local.names() if not name.startswith(".tfrfs-dataset")] == [".tfrfs/sets/dataset"]


def test_what_was_staged_before_adoption_is_erased(local):
    write(local / "a", A)
    local.put(f".tfrfs/a.{'0' * 32}.tmp", framed(A))
    dataset = tfrfs.Dataset(local.root)
    dataset.remove([0])
    assert dataset.vacuum(NOW).is_erased and holders(local, A[0]) == []


def test_a_dead_writers_upload_is_aborted(s3_server, strict_s3, monkeypatch):
    dataset = tfrfs.Dataset(strict_s3.root, **strict_s3.kw)
    add(dataset, A)
    writer = dataset.writer()
    writer.write_many(noise(9, 1 << 20))
    dataset.remove([0])
    assert len(dataset.vacuum(NOW).pending) == len(s3_server.uploads) == 1
    monkeypatch.setattr(vacuum, "is_running", lambda owner: False)
    assert dataset.vacuum(NOW).is_erased and not s3_server.uploads
    with pytest.raises(tfrfs.ConflictError):
        writer.close()
    assert list(tfrfs.read(dataset)) == A[1:] and len(shard_files(strict_s3)) == 1


def erase(place):
    write(place / "adopted", A, **place.kw)
    dataset = tfrfs.Dataset(place.root, **place.kw)
    add(dataset, B)
    old = dataset.files()
    dataset.remove([0, 3])
    return dataset, old, dataset.vacuum(NOW)


def kept_shards(report):
    return sorted({url.partition("?")[0].partition("#")[0] for url in report.bucket_versions if ".idx" not in url})


def test_a_versioned_s3_bucket(s3_options, s3):
    s3.fs.call_s3("create_bucket", Bucket="versioned")
    s3.fs.call_s3("put_bucket_versioning", Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    place = type(s3)(s3.root.replace(servers.BUCKET, "versioned", 1), s3_options)
    dataset, old, report = erase(place)
    assert kept_shards(report) == sorted(old) and not report.is_erased and "still in the bucket" in str(report)
    for url in report.bucket_versions:
        key, _, version = url.removeprefix("s3://versioned/").partition("?versionId=")
        s3.fs.call_s3("delete_object", Bucket="versioned", Key=key, VersionId=version)
    assert dataset.vacuum(NOW).is_erased


@pytest.mark.parametrize("is_versioned", [True, False])
def test_s3_with_and_without_the_right_to_list_versions(s3_server, strict_s3, is_versioned):
    s3_server.is_versioned, s3_server.page_size = is_versioned, 3
    dataset, old, report = erase(strict_s3)
    assert kept_shards(report) == sorted(old) * is_versioned
    s3_server.allows = lambda permission, name: permission != "ListBucketVersions"
    report = dataset.vacuum(timedelta(1))
    assert (report.is_erased, "would not say" in str(report)) == (not is_versioned, is_versioned)


@pytest.mark.parametrize("setting", ["is_versioned", "has_soft_delete"])
def test_what_gcs_keeps(gcs_server, strict_gcs, setting):
    setattr(gcs_server, setting, True)
    _, old, report = erase(strict_gcs)
    assert set(kept_shards(report)) >= set(old) and not report.is_erased
