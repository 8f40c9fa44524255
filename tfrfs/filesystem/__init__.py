"""The `tfrfs://` protocol: packed and uploaded files as a read-only fsspec filesystem."""

from tfrfs.filesystem.protocol import TFRecordFileSystem

__all__ = ["TFRecordFileSystem"]
