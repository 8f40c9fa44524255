"""What a name means."""

import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.arrow import HadoopFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import tfrfs
from tests.reference import write
from tfrfs.storage.resolve import Resolver

RECORDS = [b"a", b"b"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["dbfs", "hdfs"])
def scheme(request, monkeypatch):
    """A scheme of Hadoop's kind, whose files are in memory."""

    class Remote(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = request.param, False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return fsspec.utils.infer_storage_options(path)["path"]

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, request.param, Remote)
    return request.param


def test_a_url_with_one_slash_has_no_host(scheme, folder):
    write(f"{scheme}:/mnt/a", RECORDS, index=False)
    assert list(fsspec.filesystem(scheme).store) == ["/mnt/a"]
    assert list(tfrfs.read(Path(f"{scheme}:///mnt/a"))) == RECORDS
    assert os.listdir(folder) == []


def test_a_query_is_part_of_the_name_unless_it_is_an_option(scheme, monkeypatch):
    assert Resolver().locate(f"{scheme}:///part-?#1").path == "/part-?#1"
    kind = fsspec.get_filesystem_class(scheme)
    monkeypatch.setattr(kind, "_get_kwargs_from_urls", staticmethod(HadoopFileSystem._get_kwargs_from_urls))
    assert Resolver().locate(f"{scheme}:///a?replication=2").path == "/a"


@pytest.mark.parametrize("where", ["s3", "gcs", "memory"])
def test_a_url_that_went_through_pathlib(request, where, folder):
    place = request.getfixturevalue(where)
    write(Path(place / "a"), RECORDS, **place.kw)
    assert list(tfrfs.read(Path(place.root), **place.kw)) == list(tfrfs.read(place / "a", **place.kw)) == RECORDS
    assert os.listdir(folder) == []


def test_a_chain_that_went_through_pathlib(memory, folder):
    write(Path(f"simplecache::{memory / 'a'}"), RECORDS)
    assert list(tfrfs.read(memory / "a")) == RECORDS and os.listdir(folder) == []


@pytest.mark.parametrize(("name", "error"), [("maprfs:/a", ValueError), ("dbfs:/mnt/a", TypeError)])
def test_a_scheme_that_cannot_be_used_is_an_error(name, error, folder):
    with pytest.raises(error, match="/a: "):
        write(name, RECORDS)
    assert os.listdir(folder) == []


@pytest.mark.parametrize("name", ["C:/data/a", "run-12:30/a", "s3:a", "./s3:/a", "in/s3:/a", "d::e"])
def test_local_names_with_a_colon(name, folder):
    write(name, RECORDS)
    assert list(tfrfs.read(folder / name)) == RECORDS


def test_file_urls(folder):
    write(f"file:{folder}/a", RECORDS)
    assert list(tfrfs.read([f"file://{folder}/a", f"local:{folder}/a", "file://a"])) == RECORDS * 3


@pytest.mark.parametrize("prefix", ["", "simplecache::"])
def test_a_trailing_slash_means_the_folder_and_not_the_object_of_its_name(s3, prefix):
    options = {"storage_options": {"s3": s3.options}}
    write(s3 / "data", [b"object"], **options)
    write(s3 / "data/a", RECORDS, **options)
    assert list(tfrfs.read(f"{prefix}{s3 / 'data/'}", **options)) == RECORDS
    assert list(tfrfs.read(f"{prefix}{s3 / 'data'}", **options)) == [b"object"]


def test_a_filesystem_of_no_known_kind():
    with pytest.raises(TypeError, match="fsspec or pyarrow filesystem, not str"):
        tfrfs.read("a", filesystem="s3")


def test_local_work_imports_no_back_end():
    code = "import sys, tfrfs; tfrfs.Writer('a').close(); sys.exit('fsspec' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
