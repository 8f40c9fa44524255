"""What each call on a dataset does."""

import json
import multiprocessing
import os
import pickle
import stat
from concurrent.futures import ProcessPoolExecutor

import pytest

import tfrfs
import tfrfs.arrow
from tests.dataset.support import NOW, add, batch, life_cycle, race, shard_files, stored_files
from tests.reference import noise
from tests.storage.s3_stub import error

A, B, C = batch("a"), batch("b"), batch("c")


@pytest.fixture
def dataset(tmp_path):
    return tfrfs.Dataset(tmp_path)


def test_life_cycle(store):
    life_cycle(store, compression="gzip")


@pytest.mark.parametrize("packing", [{}, {"compression": "zlib"}, {"compression": "gzip", "single_member": True}])
def test_life_cycle_in_each_layout(memory, packing):
    life_cycle(memory, **packing)


def test_threads_commit_at_once(store):
    race(store)


def upload(dataset, name):
    return add(dataset, batch(name), id=str(name)).version


def stage(staging, name):
    with staging.writer() as writer:
        writer.write_many(batch(name))
    return json.dumps(writer.shards)


def test_processes_commit_at_once_and_stage_for_one_commit(dataset, local):
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        versions = list(pool.map(upload, [dataset] * 80, [number // 2 for number in range(80)]))
        assert versions[::2] == versions[1::2] and sorted(versions[::2]) == list(range(1, 41))
        assert sorted(tfrfs.read(dataset)) == sorted(record for number in range(40) for record in batch(number))
        assert len(shard_files(local)) == 40
        staging = dataset.staging("w", max_records=2)
        shards = [shard for text in pool.map(stage, [staging] * 2, "ab") for shard in json.loads(text)]
    assert dataset.vacuum(NOW).deleted == [] and dataset.version == 40
    assert [dataset.commit(staging, shards).header.version for _ in range(2)] == [41, 41]
    assert list(tfrfs.read(dataset)) == A + B and len(dataset.files()) == 4


def test_a_staged_shard_that_is_not_there_is_not_committed(dataset, tmp_path):
    staging = dataset.staging()
    shards = json.loads(stage(staging, "a"))
    with pytest.raises(ValueError, match="twice"):
        dataset.commit(staging, shards * 2)
    (tmp_path / shards[0][0]).unlink()
    with pytest.raises(tfrfs.MissingShardError, match="nothing was committed"):
        dataset.commit(staging, shards)
    assert dataset.version == 0


def test_a_long_writer_commits_as_it_goes(dataset, local):
    add(dataset, C)
    with pytest.raises(KeyError), dataset.writer("w") as writer:
        writer.write_many(A)
        assert writer.commit() == writer.commit() == 2
        writer.write_many(B)
        assert writer.commit("b") == 3
        writer.write_many(B)
        assert writer.commit("b") == 3 and writer.is_duplicate
        writer.write_many(C)
        raise KeyError
    assert (dataset.version, list(tfrfs.read(dataset)), len(shard_files(local))) == (3, A + B, 3)
    with dataset.writer(id="one") as writer, pytest.raises(ValueError, match="one commit"):
        writer.commit()


def test_an_error_leaves_nothing(dataset, local):
    with pytest.raises(KeyError), dataset.writer(max_records=1) as writer:
        writer.write_many(noise(5, 1 << 20))
        raise KeyError
    assert dataset.version == 0 and stored_files(local) == {}


def test_no_records(dataset):
    for call in (dataset.files, dataset.adopt, dataset.compact, dataset.vacuum, lambda: dataset.restore(1)):
        with pytest.raises(FileNotFoundError, match="no dataset"):
            call()
    assert list(dataset.follow(timeout=0)) == []
    assert add(dataset, []).version == 1 and len(tfrfs.Reader(dataset)) == 0
    add(dataset, A)
    assert (dataset.remove([]), dataset.remove(slice(None)), dataset.compact()) == (0, 3, 1)
    assert list(tfrfs.read(dataset)) == [] and tfrfs.arrow.read_table(dataset).num_rows == 0


def test_modes(dataset, local):
    first, second = dataset.writer("x"), dataset.writer("x")
    first.write_many(A)
    second.write_many(B)
    first.close()
    for late in (second.close, lambda: dataset.writer("x")):
        with pytest.raises(FileExistsError):
            late()
    assert list(tfrfs.read(dataset)) == A and len(shard_files(local)) == 1


def test_all_shards_have_one_codec(dataset):
    def codecs():
        return {shard.compression for shard in tfrfs.info(dataset.files())}

    add(dataset, A, compression="gzip")
    with pytest.raises(ValueError, match="one codec"):
        dataset.writer(compression=None)
    with dataset.writer() as overtaken:
        overtaken.write_many(C)
        add(dataset, B, "w", compression="zlib")
    assert (codecs(), list(tfrfs.read(dataset))) == ({"zlib"}, B + C)
    dataset.restore(1)
    add(dataset, B)
    assert codecs() == {"gzip"}


def test_metadata(dataset):
    add(dataset, A, metadata={"names": ("cat", "猫"), "key": "id"})
    add(dataset, B, "w", metadata={"key": None})
    assert dataset.metadata == {"names": ["cat", "猫"]} and dataset.at(1).metadata["key"] == "id"
    add(dataset, [], metadata={"names": None})
    assert dataset.metadata == {}
    dataset.restore(1)
    assert dataset.metadata == {"names": ["cat", "猫"], "key": "id"}


@pytest.mark.parametrize(
    "call, kind",
    [
        (lambda dataset: dataset.writer("r"), ValueError),
        (lambda dataset: dataset.writer(id=7), TypeError),
        (lambda dataset: dataset.writer(id=""), ValueError),
        (lambda dataset: dataset.writer(id="é" * 100), ValueError),
        (lambda dataset: dataset.writer(metadata={"a": b"bytes"}), TypeError),
        (lambda dataset: dataset.writer(metadata={"a": float("nan")}), ValueError),
        (lambda dataset: dataset.writer(index="elsewhere/"), TypeError),
        (lambda dataset: dataset.vacuum(7), TypeError),
        (lambda dataset: dataset.compact(max_bytes=0), ValueError),
        (lambda dataset: dataset.remove([3]), IndexError),
        (lambda dataset: dataset.follow(2), ValueError),
        *((lambda dataset, version=version: dataset.files(version), ValueError) for version in (0, -1, 2, True)),
        (lambda dataset: tfrfs.read(dataset.files()[0], version=1), ValueError),
        (lambda dataset: tfrfs.read([dataset, dataset], version=1), ValueError),
        (lambda dataset: tfrfs.Dataset(dataset.files()[0]).writer(), NotADirectoryError),
    ],
)
def test_misuse(dataset, call, kind):
    add(dataset, A)
    with pytest.raises(kind):
        call(dataset)
    assert dataset.version == 1


def test_the_longest_id_is_kept_as_text(dataset):
    id = '../"\n' + "x" * 391
    assert [add(dataset, A, id=id).is_duplicate for _ in range(2)] == [False, True]
    assert [each.id for each in dataset.history(last=5)] == [id]


def test_positions_of_an_earlier_version(dataset):
    add(dataset, A)
    add(dataset, B)
    dataset.remove([0])
    assert dataset.remove([3], version=2) == 1 and list(tfrfs.read(dataset)) == A[1:] + B[1:]
    with pytest.raises(tfrfs.ConflictError, match="since version 2"):
        dataset.remove([1], version=2)


def test_a_damaged_record_spares_the_others_and_can_be_removed(dataset):
    records = noise(9, 1000)
    add(dataset, records)
    with open(dataset.files()[0], "r+b") as file:
        file.seek(4500)
        file.write(b"damage")
    assert tfrfs.Reader(dataset)[8] == records[8] and [error.record for error in tfrfs.verify(dataset)] == [4]
    assert dataset.remove([4]) == 1 and list(tfrfs.read(dataset)) == records[:4] + records[5:]


def test_compaction_leaves_large_shards_alone(dataset):
    for records in (A, B, noise(3, 400), A, B, C):
        add(dataset, records)
    large = dataset.files()[2]
    assert (dataset.compact(max_bytes=2000), dataset.compact(max_bytes=2000), dataset.version) == (3, 0, 7)
    assert dataset.files()[1] == large


def test_every_reader_takes_a_version(dataset, tmp_path_factory):
    rows, out = [tfrfs.encode({"n": number}) for number in range(6)], tmp_path_factory.mktemp("out")
    add(dataset, rows[:3])
    add(dataset, rows[3:])
    reader = tfrfs.Reader(f"{dataset.url}/")
    dataset.remove([0])
    assert list(pickle.loads(pickle.dumps(reader))) == rows and reader.version == 2 and "version 2" in repr(reader)
    assert tfrfs.arrow.read_table(dataset.url, version=1)["n"].to_pylist() == [[0], [1], [2]]
    assert tfrfs.concat([dataset.at(1), dataset.url], out / "both") == 8
    assert list(tfrfs.Reader([dataset.at(1), out / "both"])) == rows[:3] * 2 + rows[1:]
    assert tfrfs.remove(dataset, [0], dst=out / "fewer") == 1 and tfrfs.convert(dataset.at(2), out / "all.gz") == 6
    assert sum(shard.records for shard in tfrfs.info(dataset.at(2))) == 6


def test_a_follower_loses_its_shards_part_way(dataset):
    records = noise(12, 1 << 20)
    add(dataset, A)
    add(dataset, records, max_records=4)
    ((_, following),) = dataset.follow(1, timeout=0)
    got = [next(following)]
    dataset.remove([0, 3 + 9])
    dataset.compact()
    dataset.vacuum(NOW)
    assert got + list(following) == records[:9] + records[10:]
    add(dataset, B, "w")
    dataset.vacuum(NOW)
    with pytest.warns(RuntimeWarning, match="version 2 was undone"):
        assert [list(records) for _, records in dataset.follow(1, timeout=0)] == [[], B]


def test_overwriting_an_export_leaves_the_dataset_whole(dataset, tmp_path_factory):
    add(dataset, A)
    (url,) = dataset.export(tmp_path_factory.mktemp("out") / "t-{shard}")
    with open(url, "wb") as file:
        file.write(b"another program's output")
    assert list(tfrfs.read(dataset)) == A


def test_export_links_local_files(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    add(dataset, A + B + C, max_records=3)
    for _ in range(2):
        urls = dataset.export(out / "t-{shard}", link=True)
    assert all(map(os.path.samefile, urls, dataset.files())) and tfrfs.verify(out) == []
    with tfrfs.Writer(urls[0], "a") as writer:
        writer.write(b"only in the export")
    dataset.compact()
    assert len(dataset.export(out / "t-{shard}")) == 1
    assert list(tfrfs.read(out)) == list(tfrfs.read(dataset, version=1)) == A + B + C
    for pattern, reason in ((out / "t-{shard}.gz", "misnamed"), (f"{dataset.url}/t-{{shard}}", "belongs to")):
        with pytest.raises(ValueError, match=reason):
            dataset.export(pattern)


def test_export_and_compaction_copy_on_the_server(s3_server, strict_s3):
    dataset, records = tfrfs.Dataset(strict_s3 / "set", **strict_s3.kw), noise(12, 1 << 20)
    add(dataset, records, max_records=6)
    s3_server.traffic = 0
    dataset.compact()
    urls = dataset.export(strict_s3 / "out/{shard}")
    assert s3_server.traffic < 200_000 and list(tfrfs.read(urls, **strict_s3.kw)) == records


def test_a_shared_folder_stays_shared(dataset, tmp_path):
    tmp_path.chmod(0o2777)
    add(dataset, A, id="a")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_dir()} == {0o2777}


@pytest.mark.parametrize("where", ["gcs", "other"])
def test_a_store_that_cannot_keep_writers_apart(request, where):
    place = request.getfixturevalue(where)
    with pytest.raises(OSError, match="single_writer=True"):
        tfrfs.Dataset(place / "set", **place.kw).writer()
    assert place.names() == []
    life_cycle(place, single_writer=True, has_soft_delete=where == "gcs")


def test_a_server_that_refuses_preconditions(s3_server, strict_s3):
    s3_server.fault = lambda request: request.headers["If-None-Match"] and error("NotImplemented")
    with pytest.raises(OSError, match="single_writer=True"):
        tfrfs.Dataset(strict_s3 / "set", **strict_s3.kw).writer()
    life_cycle(strict_s3, single_writer=True)


def test_a_copy_is_tested_in_its_new_place(dataset, local, gcs):
    add(dataset, A)
    for name, data in stored_files(local).items():
        gcs.put(name, data)
    assert list(tfrfs.Reader(gcs.root, **gcs.kw)) == A
    with pytest.raises(OSError, match="single_writer=True"):
        tfrfs.Dataset(gcs.root, **gcs.kw).writer()
