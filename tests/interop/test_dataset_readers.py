"""Versioned datasets on real servers, and under the frameworks that read them."""

import json
import os
import pickle
import subprocess
import sys

import pytest

import tfrfs
from tests.dataset.support import add, batch, life_cycle, race


@pytest.mark.parametrize("server", ["seaweed", "azure"])
def test_real_servers(request, server):
    place = request.getfixturevalue(server)
    life_cycle(place, compression="gzip")
    race(place)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_reads_any_version_and_its_export(tmp_path, compression):
    import tensorflow as tf

    def read(files):
        return list(tf.data.TFRecordDataset(files, compression).as_numpy_iterator())

    dataset, records = tfrfs.Dataset(tmp_path / "set"), batch("a", 3000)
    add(dataset, [], compression=compression)
    add(dataset, records, max_records=700, chunk_size=500)
    dataset.remove(range(690, 1400))
    dataset.compact()
    kept = records[:690] + records[1400:]
    assert [read(dataset.files(version)) for version in (1, 2, 3, 4)] == [[], records, kept, kept]
    dataset.export(tmp_path / "out/part-{shard}", 3)
    assert read(sorted(tf.io.gfile.glob(f"{tmp_path}/out/part-*"))) == kept
    assert not [name for depth in range(1, 4) for name in tf.io.gfile.glob(f"{tmp_path}/set{'/*' * depth}.tfrecord*")]


def test_sparks_tasks_read_the_version_that_was_planned(tmp_path):
    from tfrfs.spark.options import Options
    from tfrfs.spark.reading import ReadJob
    from tfrfs.spark.session import Session

    def plan(**options):
        job = ReadJob(Options.parse({"path": tmp_path, **options}, writing=False), Session(2, 1 << 27, {}, None))
        return pickle.loads(pickle.dumps(job.plan(job.infer_schema())))

    def numbers(read, splits):
        return [number for split in splits for rows in read(split) for number in rows["n"].to_pylist()]

    dataset = tfrfs.Dataset(tmp_path)
    for start in (0, 3000):
        add(dataset, [tfrfs.encode({"n": number, "pad": bytes(1000)}) for number in range(start, start + 3000)])
    planned = plan()
    dataset.remove([0])
    assert numbers(*planned) == list(range(6000)) and numbers(*plan()) == list(range(1, 6000))
    first = plan(version=1)
    assert len(first[1]) == 2 and numbers(*first) == list(range(3000))


@pytest.mark.parametrize("loader", ["tfrfs", "stateful"])
def test_ranks_agree_on_a_version_and_resume_on_it(tmp_path, loader):
    records = batch("a", 64)
    add(tfrfs.Dataset(tmp_path / "set"), records, max_records=20)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.interop.dataset_ranks", loader]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "set", tmp_path / "meet"], stdout=subprocess.PIPE, env=environment)
        for rank in "01"
    ]
    try:
        outputs = [json.loads(rank.communicate(timeout=200)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for first, second in zip(*outputs, strict=True):
        assert sorted(record.encode() for record in first + second) == sorted(records)
