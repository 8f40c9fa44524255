import pytest
import tensorflow as tf

from tests.cli.test_tail import follow  # noqa: F401
from tests.reference import noise


@pytest.mark.parametrize("codec", ["", "GZIP", "ZLIB"])
def test_a_file_that_tensorflow_is_writing(follow, tmp_path, codec):  # noqa: F811
    """TensorFlow's buffers fill in the middle of a record, and a flush shows all that it was given."""
    records, path = noise(12, 100_000), str(tmp_path / "events")
    writer = tf.io.TFRecordWriter(path, codec)
    writes = [lambda record=record: writer.write(record) for record in records]
    for write in writes[:4]:
        write()
    seen = follow(path, [*writes[4:8], writer.flush, *writes[8:], writer.close])
    assert all(some == records[: len(some)] for some in seen)
    assert len(seen[0]) < 4 and seen[5] == records[:8] and seen[-1] == records
