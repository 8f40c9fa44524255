"""The reading cases of fsspec's own tests. Their scenarios are made in a local folder, and then packed."""

import posixpath

import fsspec
import pytest
from click.testing import CliRunner
from fsspec.tests import abstract

from tfrfs.cli import cli
from tfrfs.filesystem import TFRecordFileSystem


class Packed:
    """Takes a scenario's writes in a folder. All else is asked of the filesystem over a pack of that folder."""

    def __init__(self, folder):
        folder.mkdir()
        self._folder, self._fs = folder, None
        self._local = fsspec.filesystem("dir", path=str(folder), fs=fsspec.filesystem("file", auto_mkdir=True))

    def __getattr__(self, name):
        if name in ("mkdir", "makedirs", "touch", "pipe", "rm"):
            self._fs = None
            return getattr(self._local, name)
        if self._fs is None:
            (self._folder / "other").touch()  # pack drops the folders that all files share.
            shard = f"{self._folder}.tfrecord"
            assert CliRunner().invoke(cli, ["pack", "-f", str(self._folder), shard]).exit_code == 0
            self._fs = TFRecordFileSystem(shard)
        return getattr(self._fs, name)


class TestGet(abstract.AbstractGetTests, abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, tmp_path_factory):
        return Packed(tmp_path_factory.mktemp("packed") / "files")

    @pytest.fixture
    def fs_path(self):
        return "root"

    @pytest.fixture
    def fs_join(self):
        return posixpath.join
