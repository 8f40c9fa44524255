"""Real files from public projects, and damaged ones, through the library and the CLI."""

import base64
import hashlib
import json
import re

import pytest
from click.testing import CliRunner

import tfrfs
from tfrfs.cli import cli


def digest(records):
    return hashlib.sha256(b"".join(len(record).to_bytes(8, "little") + record for record in records)).hexdigest()


def run(*args):
    return CliRunner().invoke(cli, list(map(str, args)))


def test_corpus(shared, tmp_path):
    for number, entry in enumerate(json.loads((shared / "corpus/manifest.json").read_text())):
        path, index = shared / "corpus" / entry["path"], tmp_path / f"{number}.idx"
        if entry["records"] is None:
            with pytest.raises(tfrfs.NotTFRecordError):
                next(tfrfs.read(path))
            assert "not a TFRecord file" in run("count", path).stderr
            continue
        assert digest(tfrfs.read(path)) == entry["sha256"], path
        (info,) = tfrfs.build_index(path, index=index)
        assert (info.records, info.compression or "none") == (entry["records"], entry["compression"])
        reader = tfrfs.Reader(path, index=index)
        assert digest(reader) == digest(reader.take(range(len(reader)))) == entry["sha256"]
        assert digest(reader[n] for n in range(len(reader))) == entry["sha256"]
        assert tfrfs.verify(path, index=index) == []
        assert run("count", path).stdout == f"{entry['records']}\n"
        assert run("convert", "-f", path, tmp_path / "out.gz").exit_code == 0
        assert digest(tfrfs.Reader(tmp_path / "out.gz")) == entry["sha256"]
        if entry["records"]:
            assert base64.b64decode(json.loads(run("get", path, -1, "--json").stdout)["base64"]) == reader[-1]


def test_corpus_folders_and_indexes(shared, tmp_path):
    corpus = shared / "corpus"
    assert len(tfrfs.Reader(corpus / "hadoop-codecs")) == 5 * 1500
    assert len(tfrfs.Reader(corpus / "yggdrasil-decision-forests/toy.tfe-tfrecord@2")) == 4
    with pytest.raises(FileNotFoundError, match="10 of 12"):
        tfrfs.read(corpus / "tfx/data_tfrecord@12.gz")
    shard, text = corpus / "graphcore-examples/sample_text.tfrecord", corpus / "graphcore-examples/sample_text.index"
    assert run("index", shard, "--from-dali", text, "--index", tmp_path / "a.idx").exit_code == 0
    assert run("index", shard, "--to-dali", "-", "--index", tmp_path / "a.idx").stdout == text.read_text()


def test_bad_inputs(shared, tmp_path):
    for name, expected in json.loads((shared / "bad-inputs/expected.json").read_text()).items():
        path, got = shared / "bad-inputs" / name, []
        problems, counted = tfrfs.verify(path), run("count", path)
        assert run("verify", path).exit_code == bool(problems)
        if "records" in expected:
            assert len(list(tfrfs.read(path))) == len(list(tfrfs.Reader(path))) == expected["records"], name
            assert counted.stdout == f"{expected['records']}\n"
            assert [expected.get("verify_flags") in str(p) for p in problems] == [True] * ("verify_flags" in expected)
            continue
        for attempt in (lambda: got.extend(tfrfs.read(path)), lambda: tfrfs.Reader(path)):  # noqa: B023
            with pytest.raises(tfrfs.CorruptError) as caught:
                attempt()
            error = caught.value
            assert type(error).__name__ == expected["error"] and re.search(expected["says"], error.reason, re.I), name
            assert error.record == len(got) == expected.get("record", len(got))
        assert (counted.exit_code, counted.stderr) == (1, f"tfrfs: {error}\n")
        assert problems[0].reason == error.reason
        if "salvaged" in expected:
            assert len(list(tfrfs.read(path, on_corrupt=id))) == expected["salvaged"]
            assert run("repair", path, tmp_path / name).exit_code == 3
            assert len(tfrfs.Reader(tmp_path / name)) == expected["salvaged"]
