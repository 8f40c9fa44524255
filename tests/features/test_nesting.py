import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tfrfs
from tests.features.support import assert_same, strings
from tfrfs.features import ClassLabel, Dataset, Features, Image, Sequence, Stored, Tensor, Text

INT = Tensor((), "int64")
TFDS = "tensorflow_datasets.core.features."
FEATURES = Features(
    {
        "x": Tensor((None, 2), "float16"),
        "meta": {"label": ClassLabel(["cat", "dog"]), "note": Text(optional=True)},
        "steps": Dataset({"n": INT, "say": Text(), "hits": Sequence(Tensor((2,), "int8"))}),
    }
)
STEPS = [{"n": 1, "say": "a", "hits": [[1, 2], [3, 4]]}, {"n": 2, "say": "b", "hits": []}]
ROWS = [
    {"x": [[1, 2]], "meta": {"label": "dog", "note": "é"}, "steps": STEPS},
    {"x": [[3, 4], [5, 6]], "meta": {"label": -1}, "steps": []},
]
HITS = [np.array([[1, 2], [3, 4]], np.int8), np.zeros((0, 2), np.int8)]
DECODED = [
    {
        "x": np.array([[1, 2]], np.float16),
        "meta": {"label": np.int64(1), "note": "é"},
        "steps": {"n": np.array([1, 2]), "say": strings("a", "b"), "hits": HITS},
    },
    {
        "x": np.array([[3, 4], [5, 6]], np.float16),
        "meta": {"label": np.int64(-1), "note": None},
        "steps": {"n": np.zeros(0, np.int64), "say": strings(), "hits": []},
    },
]
RECORDS = list(map(FEATURES.encode, ROWS))


def test_rows_nest_and_what_is_decoded_encodes_to_the_same_record():
    assert_same(list(map(FEATURES.decode, RECORDS)), DECODED)
    assert list(map(FEATURES.encode, DECODED)) == RECORDS
    assert FEATURES.encode(ROWS[0] | {"steps": iter(STEPS)}) == RECORDS[0]


def test_a_batch_stacks_what_it_can_and_pads_on_request():
    batch = FEATURES.decode_batch(RECORDS)
    assert_same(batch["meta"], {"label": np.array([1, -1]), "note": ["é", None]})
    assert_same(batch["x"], [row["x"] for row in DECODED])
    assert_same(FEATURES.decode_batch(RECORDS[:1] * 3)["steps"]["n"], np.array([[1, 2]] * 3))
    padded = FEATURES.decode_batch(RECORDS, fill=-1)
    assert_same(padded["x"], np.array([[[1, 2], [-1, -1]], [[3, 4], [5, 6]]], np.float16))
    assert_same(padded["steps"]["say"], strings(["a", "b"], ["", ""]))
    assert padded["steps"]["hits"].tolist() == [[[[1, 2], [3, 4]], [[-1, -1]] * 2], [[[-1, -1]] * 2] * 2]
    some = FEATURES.decode_batch(RECORDS, fill={"steps/n": 9})
    assert some["steps"]["n"].tolist() == [[1, 2], [9, 9]] and isinstance(some["x"], list)
    with pytest.raises(ValueError, match=r"'steps/n': fill=0\.5"):
        FEATURES.decode_batch(RECORDS, fill=0.5)
    assert FEATURES.decode_batch([])["meta"]["label"].shape == (0,)


def test_a_batch_names_the_record_at_fault():
    with pytest.raises(tfrfs.ExampleError, match="record 5: not an Example"):
        FEATURES.decode_batch([*RECORDS[:1] * 5, b"\xff", *RECORDS])


def test_three_levels_of_tensors_with_stored_shapes():
    features = Features({"x": Sequence(Sequence(Sequence(Tensor((None, None), "uint8"))))})
    a, b = np.ones((1, 2), np.uint8), np.zeros((3, 1), np.uint8)
    record = features.encode({"x": [[[a, b], [a]], []]})
    assert_same(features.decode(record)["x"], [[[a, b], a[None]], []])
    assert_same(features.decode_batch([record] * 2)["x"][1], features.decode(record)["x"])


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"typo": 1}, "'typo': is in the row, but not among the features"),
        ({"meta": {"label": 0, "typo": 1}}, "'meta/typo'"),
        ({"meta": 3}, "'meta': holds int, where a dict"),
        ({"meta": None}, "'meta/label': is missing"),
        ({"steps": [{"n": 1, "hits": []}]}, "'steps/say': is missing in an item"),
        ({"steps": {"n": [1], "say": [], "hits": [[]]}}, "'steps/say': has 0 items, but 'steps/n' .* has 1"),
        ({"steps": {"n": [1], "say": "a", "hits": [[]]}}, "'steps/say': holds str, where a sequence"),
    ],
)
def test_a_row_of_another_structure_names_the_place(change, says):
    with pytest.raises(tfrfs.ExampleError, match=says):
        FEATURES.encode(ROWS[0] | change)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"steps/say": [b"a"]}, "has 1 items, but 'steps/n'"),
        ({"steps/hits/ragged_row_lengths_0": [3, -1]}, "do not add up"),
        ({"steps/hits/ragged_row_lengths_0": [2, 1]}, "do not add up"),
    ],
)
def test_lengths_that_disagree_are_not_decoded(change, says):
    with pytest.raises(tfrfs.ExampleError, match=says):
        FEATURES.decode(tfrfs.encode(tfrfs.decode(RECORDS[0]) | change))


def test_a_fixed_length_holds_both_ways():
    features = Features({"x": Sequence(INT, length=2)})
    with pytest.raises(tfrfs.ExampleError, match="has 3 items"):
        features.encode({"x": [1, 2, 3]})
    with pytest.raises(tfrfs.ExampleError, match="has 1 items"):
        features.decode(tfrfs.encode({"x": 1}))


def test_select_keeps_the_nesting():
    chosen = FEATURES.select("steps/n", "meta")
    assert_same(chosen.decode(RECORDS[0]), {"meta": DECODED[0]["meta"], "steps": {"n": np.array([1, 2])}})
    with pytest.raises(KeyError, match="steps/m"):
        FEATURES.select("steps/m")


def test_features_survive_json_pickle_and_repr():
    features = Features({**FEATURES, "image": Image((4, 4, None), decode=False, optional=True), "other": Stored()})
    assert Features.from_json(json.dumps(features.to_json())) == features
    assert pickle.loads(pickle.dumps(features)) == features
    assert repr(FEATURES["meta"]) == "Features({'label': ClassLabel(['cat', 'dog']), 'note': Text(optional=True)})"
    assert features != FEATURES


def test_the_older_json_reads_like_the_newer():
    def node(name, content, **more):
        return {"type": TFDS + name, "content": content, **more}

    proto = {"shape": {"dimensions": ["-1"]}, "dtype": "int8", "encoding": "zlib"}
    content = {
        "image": node("image_feature.Image", {"shape": [None, 5, 1], "dtype": "uint8", "encoding_format": "png"}),
        "type": node("class_label_feature.ClassLabel", {"num_classes": 3}),
        "words": node("sequence_feature.Sequence", {"feature": node("text_feature.Text", {}), "length": None}),
        "x": node("feature.Tensor", {"shape": [2], "dtype": "float32"}),
        "y": node("tensor_feature.Tensor", json.dumps(proto), proto_cls="tensorflow_datasets.TensorFeature"),
        "ids": node("text_feature.Text", {"use_encoder": True}),
    }
    assert dict(Features.from_json(node("features_dict.FeaturesDict", content))) == {
        "image": Image((None, 5, 1), encoding_format="png"),
        "type": ClassLabel(num_classes=3),
        "words": Sequence(Text()),
        "x": Tensor((2,), "float32", encoding="none"),
        "y": Tensor((None,), "int8", encoding="zlib"),
        "ids": Stored(),
    }


def test_an_unknown_class_comes_back_as_stored_and_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    document = Features({"n": INT}).to_json()
    document["featuresDict"]["features"] |= {
        "a": {"pythonClassName": "planted.Tensor", "tensor": {"shape": {}, "dtype": "int8"}},
        "b": {"pythonClassName": "planted.Thing", "jsonFeature": {"json": "{}"}},
    }
    features, record = Features.from_json(document), tfrfs.encode({"n": 1, "a": [0.5], "b/c": b"x", "b/d/e": 7})
    row = features.decode(record)
    assert (row["a"].tolist(), row["b"]["c"], row["b"]["d/e"].tolist()) == ([0.5], [b"x"], [7])
    assert features.decode_batch([record])["b"][0]["c"] == [b"x"]
    assert features.encode(row) == record and features.to_json() == document
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    "document",
    [
        "",
        "[]",
        "{}",
        "[" * 10**5,
        '{"type": 3, "content": 4}',
        json.dumps({"pythonClassName": TFDS + "Text", "text": {}}),
    ],
    ids=range(6),
)
def test_malformed_json_is_a_value_error(document):
    with pytest.raises(ValueError, match="not a valid description of features"):
        Features.from_json(document)


def test_a_row_needs_no_extra():
    script = """
import sys
from tfrfs.features import Features, Image, Tensor
features = Features({"x": Tensor((2,), "int8"), "image": Image(decode=False)})
assert features.decode(features.encode({"x": [1, 2], "image": b"file"}))["image"] == b"file"
assert not {"PIL", "pyarrow", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
