"""Versioned datasets on real servers, and under the frameworks that read them."""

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
