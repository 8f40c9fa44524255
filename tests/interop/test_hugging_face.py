"""Datasets that the real `datasets` library builds, with nothing downloaded."""

import os

import numpy as np
import PIL.Image
import pytest

import tfrfs
import tfrfs.arrow
from tests.cli.test_examples import run
from tfrfs.features import ClassLabel

os.environ["HF_HUB_OFFLINE"] = "1"
datasets = pytest.importorskip("datasets")


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    features = {
        "id": datasets.Value("int32"),
        "score": datasets.Value("float64"),
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((None, 2), "float16"),
        "objects": {"box": datasets.List(datasets.List(datasets.Value("float32"), length=4))},
    }
    rows = []
    for n in range(10):
        PIL.Image.new("RGB", (n + 1, 2), (n, 2 * n, 3)).save(f"{n}.png")
        row = n, n / 7, f"{n}.png", n % 2, np.full((n + 1, 2), n), {"box": [[n, 0.5, 2, 3]] * n}
        rows.append(dict(zip(features, row, strict=True)))
    return datasets.Dataset.from_list(rows, features=datasets.Features(features))


def check(src, expected):
    reader = tfrfs.Reader(src)
    assert reader.features["label"].names == ["cat", "dog"] and len(reader)
    for ours, theirs in zip(reader.decoded(), expected, strict=True):
        assert [ours[name] for name in ("id", "score", "label")] == [theirs[name] for name in ("id", "score", "label")]
        assert np.array_equal(ours["image"], np.asarray(theirs["image"]))
        assert ours["grid"].dtype == np.float16 and ours["grid"].tolist() == theirs["grid"]
        assert ours["objects"]["box"].tolist() == theirs["objects"]["box"]


def test_the_selection_is_applied(dataset):
    chosen = dataset.select([9, 9, 0, 4, 7, 2]).filter(lambda row: row["id"] != 4).shuffle(seed=1)
    assert tfrfs.arrow.write("out", chosen.with_format("numpy")) == 5
    check("out", chosen)
    assert tfrfs.Reader("out").features["label"] == ClassLabel(["cat", "dog"])
    assert tfrfs.arrow.write("none", dataset.select([])) == 0
    assert list(tfrfs.arrow.features_of(dataset.with_format("numpy", columns=["id"]))) == ["id"]


def test_a_streamed_dataset(dataset):
    streamed = dataset.to_iterable_dataset().filter(lambda row: row["id"] > 2).shuffle(seed=1).take(5)
    tfrfs.arrow.write("out", streamed)
    check("out", streamed)
    unknown = dataset.select_columns("id").to_iterable_dataset().map(lambda row: {"twice": 2 * row["id"]})
    tfrfs.arrow.write("out", unknown)
    assert [row["twice"] for row in tfrfs.Reader("out").decoded()] == list(range(0, 20, 2))


def test_saved_datasets_convert(dataset):
    chosen = dataset.shuffle(seed=2).select(range(6))
    datasets.DatasetDict(train=chosen).save_to_disk("saved", num_shards={"train": 2})
    loaded = datasets.load_from_disk("saved/train")
    loaded.map(lambda row: {"id": -1})  # It leaves a cache among the dataset's files.
    loaded.to_parquet("in.parquet")
    for src in ("saved/train", "in.parquet"):
        run("convert", "-f", src, "out")
        check("out", chosen)
    assert "name the folder of one" in run("convert", "saved", "other", code=2).stderr


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_deep_images_keep_their_bits(tmp_path, dtype):
    depth = (np.arange(6).reshape(2, 3) * 10_001.1).astype(dtype)
    tfrfs.arrow.write(tmp_path / "out", datasets.Dataset.from_dict({"depth": [PIL.Image.fromarray(depth)]}))
    assert np.array_equal(tfrfs.Reader(tmp_path / "out").decoded()[0]["depth"][..., 0], depth)


def test_what_would_be_left_out_is_refused(dataset):
    with pytest.raises(ValueError, match="has a transform"):
        tfrfs.arrow.write("out", dataset.with_transform(lambda batch: batch))
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        tfrfs.arrow.write("out", datasets.DatasetDict(train=dataset))
