"""Writing into a dataset, called as Spark's workers call it. No JVM runs here."""

import gc
import pickle
from datetime import timedelta

import pyarrow as pa
import pytest

import tfrfs
import tfrfs.arrow
from tests.interop.test_spark_commit import ids, job_for, staged, write


@pytest.mark.parametrize("where", ["local", "seaweed"])
def test_a_job_is_one_commit_of_the_attempts_that_spark_accepts(request, where):
    place = request.getfixturevalue(where)
    dataset = tfrfs.Dataset(place.root, **place.kw)
    write(place, [0], dataset=True, codec="gzip")
    job = job_for(place, overwrite=False, maxRecordsPerFile=2)
    reports = [staged(job, [1, 2, 3]), staged(job, [4]), staged(job, [4]), staged(job, [])]
    assert ids(place) == [0]
    pickle.loads(pickle.dumps(job)).publish([reports[0], *reports[2:]])
    assert ids(place) == [0, 1, 2, 3, 4] and {one.compression for one in tfrfs.info(dataset)} == {"gzip"}
    write(place, [9])
    assert [(one.operation, one.shards) for one in dataset.history()] == [("replace", 1), ("append", 4), ("replace", 1)]
    del job
    gc.collect()
    assert dataset.vacuum(timedelta(0)).is_erased and sum(name.endswith(".shard") for name in place.names()) == 1


def test_partitions_an_id_and_an_empty_frame(local):
    for _ in range(2):
        write(local, range(80), overwrite=False, dataset=True, partitionBy="key", commitId="once")
    rows = tfrfs.arrow.read_table(local.root).to_pylist()
    assert sorted((row["id"], row["key"]) for row in rows) == [([n], f"k{n % 40}") for n in range(80)]
    with pytest.raises(ValueError, match="replaces every partition"):
        write(local, [1], partitionBy="key", partitionOverwriteMode="dynamic")
    job_for(local).publish([])
    assert ids(local) == [] and tfrfs.Dataset(local.root).version == 2


def test_a_failed_task_leaves_nothing_and_an_id_needs_a_dataset(local):
    with pytest.raises(ValueError, match="commitId"):
        job_for(local, commitId="a")

    def batches():
        yield pa.record_batch({"id": [1, 2, 3], "key": list("abc")})
        raise KeyError

    with pytest.raises(KeyError):
        job_for(local, dataset=True, maxRecordsPerFile=1).stage(batches())
    assert local.names() == []
