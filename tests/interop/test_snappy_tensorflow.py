"""Files that TensorFlow writes with compression_type="SNAPPY"."""

import pytest
import tensorflow as tf

import tfrfs
from tests.reference import make_records, noise

CASES = {
    "one": [b"abc"],
    "many blocks": make_records(3000, 0, 1000),
    "records larger than its buffer": [*noise(2, 600_000), b"", bytes(3 << 20)],
}


@pytest.mark.parametrize("case", CASES)
def test_we_read_what_tensorflow_wrote(tmp_path, case):
    path, records = str(tmp_path / "a"), CASES[case]
    tf.data.experimental.TFRecordWriter(path, "SNAPPY").write(tf.data.Dataset.from_tensor_slices(records))
    assert list(tfrfs.read(path)) == list(tfrfs.Reader(path)) == records
    (info,) = tfrfs.build_index(path)
    assert (info.compression, info.compression_type) == ("tensorflow-snappy", "SNAPPY")
    assert tfrfs.Reader(path)[-1] == records[-1]
