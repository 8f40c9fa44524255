"""Typed features through real loaders. test_torch.py runs these in a fresh process."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tfrfs
from tfrfs.features import ClassLabel, Features, Image, Tensor, Text
from tfrfs.torch import Dataset, Decoder

FEATURES = Features(
    {
        "x": Tensor((None, 2), "bfloat16"),
        "meta": {"image": Image(), "text": Text(), "label": ClassLabel(num_classes=50)},
    }
)


@pytest.fixture
def folder(tmp_path):
    def row(n):
        meta = {"image": np.full((4, 5, 3), n, np.uint8), "text": str(n), "label": n}
        return {"x": np.ones((n % 3, 2)), "meta": meta}

    tfrfs.write_tfds(tmp_path, {"train": map(row, range(50))}, FEATURES, max_records=20, index=False)
    return tmp_path


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_tfds_slice_gives_shaped_tensors(folder, workers):
    dataset = Dataset(folder, split="train[5:15]+train[30:]", batch_size=10, batch_transform=Decoder(FEATURES, fill=0))
    labels = []
    for batch in DataLoader(dataset, batch_size=None, num_workers=workers):
        x, meta = batch["x"], batch["meta"]
        assert (x.shape, x.dtype, meta["image"].shape) == ((10, 2, 2), torch.bfloat16, (10, 4, 5, 3))
        assert x.sum(dim=(1, 2)).tolist() == (meta["label"] % 3 * 2).tolist()
        assert meta["image"][:, 0, 0, 0].tolist() == meta["label"].tolist() == list(map(int, meta["text"]))
        labels += meta["label"].tolist()
    assert sorted(labels) == [*range(5, 15), *range(30, 50)]


def test_decoded_rows_are_a_map_style_dataset(folder):
    rows = tfrfs.Reader(folder, split="train").decoded(FEATURES.select("meta"))
    batch = next(iter(DataLoader(rows, batch_size=3)))["meta"]
    assert (batch["image"].shape, batch["text"]) == ((3, 4, 5, 3), ["0", "1", "2"])
