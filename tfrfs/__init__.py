"""Read, write, seek and edit TFRecord files on any filesystem, without TensorFlow."""

from tfrfs.dataset.api import Dataset
from tfrfs.dataset.building import build
from tfrfs.errors import (
    BadIndexError,
    ConflictError,
    CorruptError,
    ExampleError,
    ExpiredVersionError,
    IncompatibleError,
    LeftoverError,
    MissingShardError,
    NotTFRecordError,
    PartialWriteError,
    TFRecordError,
    UnfinishedError,
)
from tfrfs.format.example import decode, decode_sequence
from tfrfs.format.example_encoding import encode, encode_sequence
from tfrfs.operations.convert import convert
from tfrfs.operations.edits import concat, remove, split
from tfrfs.operations.indexing import build_index, export_dali_index, import_dali_index
from tfrfs.operations.inspection import ShardInfo, info
from tfrfs.operations.repair import repair
from tfrfs.operations.shuffling import shuffle
from tfrfs.operations.tfds_writing import write_tfds
from tfrfs.operations.verification import verify
from tfrfs.read.reader import Reader
from tfrfs.read.stream import read
from tfrfs.storage.retry import RetryPolicy, set_retry_policy
from tfrfs.training.mixing import mix
from tfrfs.training.order import Order
from tfrfs.write.sharded_writer import ShardedWriter
from tfrfs.write.writer import Writer

__all__ = [
    "BadIndexError",
    "ConflictError",
    "CorruptError",
    "Dataset",
    "ExampleError",
    "ExpiredVersionError",
    "IncompatibleError",
    "LeftoverError",
    "MissingShardError",
    "NotTFRecordError",
    "Order",
    "PartialWriteError",
    "Reader",
    "RetryPolicy",
    "ShardInfo",
    "ShardedWriter",
    "TFRecordError",
    "UnfinishedError",
    "Writer",
    "build",
    "build_index",
    "concat",
    "convert",
    "decode",
    "decode_sequence",
    "encode",
    "encode_sequence",
    "export_dali_index",
    "import_dali_index",
    "info",
    "mix",
    "read",
    "remove",
    "repair",
    "set_retry_policy",
    "shuffle",
    "split",
    "verify",
    "write_tfds",
]
