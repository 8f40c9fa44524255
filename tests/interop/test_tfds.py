"""Folders that the real TFDS makes decode to its own values, and it reads ours to the same."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tensorflow as tf

import tfrfs
from tests.features.support import image_file, pixels
from tests.real_tfds import build, in_order, tfds
from tfrfs.features import ClassLabel, Dataset, Features, Image, Sequence, Stored, Tensor, Text

T = tfds.features
NUMBERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
NUMBERS += ["float16", "float32", "float64"]
ROWS = 4


class Custom(T.FeatureConnector):
    def get_tensor_info(self):
        return {"a": T.TensorInfo((), np.int64), "b": T.TensorInfo((), np.object_)}

    def encode_example(self, value):
        return value

    @classmethod
    def from_json_content(cls, value):
        return cls()


def numbers(dtype, *shape, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return pixels(*shape, seed=seed, dtype=f"u{dtype.itemsize}").view(dtype)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.normal(size=shape).astype(dtype)


def plain(value):
    """Nested lists of Python values, with a sequence of dicts as a dict of lists, and text as bytes."""
    if isinstance(value, tf.data.Dataset):
        return columns(list(map(plain, value)), value.element_spec)
    if isinstance(value, dict):
        return {name: plain(child) for name, child in value.items()}
    if isinstance(value, tf.RaggedTensor):
        return plain(value.to_list())
    if isinstance(value, tf.Tensor):
        return plain(value.numpy())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    return list(map(plain, value)) if isinstance(value, list) else value.encode() if isinstance(value, str) else value


def columns(steps, spec):
    spec = spec.element_spec if isinstance(spec, tf.data.DatasetSpec) else spec
    return (
        {name: columns([step[name] for step in steps], spec[name]) for name in spec}
        if isinstance(spec, dict)
        else steps
    )


def assert_agree(folder, split="train", decoders=None):
    """Returns our rows."""
    reader, theirs = tfrfs.Reader(folder, split=split), list(in_order(folder, split, decoders=decoders))
    ours = list(reader.decoded())
    assert len(ours) == len(theirs) == len(reader)
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.keys() == other.keys()
        for name, value in other.items():
            assert plain(mine[name]) == plain(value), name
            if isinstance(value, tf.Tensor) and value.dtype != tf.string:
                assert (mine[name].dtype, mine[name].shape) == (value.dtype.as_numpy_dtype, value.shape), name
    batch = reader.features.decode_batch(reader)
    for field in reader.features.fields:
        column, cells = batch, ours
        for name in field.name.split("/") if field.name not in batch else [field.name]:
            column, cells = column[name], [cell[name] for cell in cells]
        assert plain(column) == plain(cells), field.name
    return ours


def deep_png(array):
    """Pillow cannot write 16-bit colour, and TensorFlow not grey with alpha."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">II5B", array.shape[1], array.shape[0], 16, [0, 4, 2, 6][array.shape[2] - 1], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in array))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + lines) + chunk(b"IEND")


def every_class(n):
    """Each feature of TFDS, with its value in row `n`."""
    rgb, palette = pixels(4 + n, 5, 3, seed=n), PIL.Image.fromarray(pixels(4, 5, 3, seed=n)).quantize(7)
    for dtype in map(np.dtype, NUMBERS):
        yield f"scalar_{dtype}", T.Scalar(dtype), numbers(dtype, 1, seed=n)[0]
        yield f"none_{dtype}", T.Tensor(shape=(None, 2), dtype=dtype), numbers(dtype, n, 2, seed=n)
        for encoding in ("bytes", "zlib") if dtype != np.uint32 else ():
            yield (
                f"{encoding}_{dtype}",
                T.Tensor(shape=(2, None), dtype=dtype, encoding=encoding),
                numbers(dtype, 2, n + 1),
            )
    yield "fixed", T.Tensor(shape=(2, 3), dtype=np.float32), numbers("float32", 2, 3, seed=n)
    yield "dynamic", T.Tensor(shape=(None, 2, None), dtype=np.int16, encoding="zlib"), numbers("int16", n + 1, 2, 3)
    yield "strings", T.Tensor(shape=(None,), dtype=np.str_), [b"\xff\0", b""][:n]
    yield "text", T.Text(), "é" * n
    yield "label", T.ClassLabel(names=["a b", "é"]), n % 3 - 1
    yield "count", T.ClassLabel(num_classes=9), n
    yield "a/b", T.ClassLabel(names=["x", "y"]), "y"
    yield "image", T.Image(), rgb
    yield "grey", T.Image(shape=(4, 5, 1)), pixels(4, 5, 1, seed=n)
    yield "depth", T.Image(shape=(None, None, 1), dtype=np.float32), numbers("float32", 3, 4, 1, seed=n)
    yield "mask", T.LabeledImage(labels=["sky", "sea"]), pixels(3, 3, 1, seed=n) % 2
    files = [image_file(rgb[..., 0]), image_file(pixels(3, 3, 4)), image_file(palette), image_file(rgb, "bmp")]
    yield "as_rgb", T.Image(), files[n]
    files = [image_file(rgb[..., 0]), image_file(rgb), image_file(palette, transparency=2), image_file(pixels(3, 3, 2))]
    yield "as_rgba", T.Image(shape=(None, None, 4)), files[n]
    deep = deep_png(pixels(3, 4, n + 1, seed=n, dtype=np.uint16))
    yield "deep", T.Image(dtype=np.uint16), deep
    yield "deep_rgba", T.Image(shape=(None, None, 4), dtype=np.uint16), deep
    yield "deep_cut", T.Image(), deep
    yield "widened", T.Image(dtype=np.uint16), image_file(rgb)
    yield (
        "gif",
        T.Image(shape=(None, 4, 5, 3)),
        image_file(palette, "gif", save_all=True, append_images=[palette.rotate(180)]),
    )
    yield "box", T.BBoxFeature(), T.BBox(0.0, 0.1, 0.5, 0.2 + n / 10)
    yield "audio", T.Audio(sample_rate=8000), numbers("int16", 10 + n).astype(np.int64)
    yield "video", T.Video(shape=(None, 4, 5, 3)), list(pixels(n + 1, 4, 5, 3))
    yield "pair", T.Translation(["de", "en"]), {"de": "zwölf", "en": "twelve"}
    yield "many", T.TranslationVariableLanguages(["de", "en"]), {"de": ["eins", "ein"], "en": "one"}
    yield "three", T.Sequence(np.int32, length=3), [n, 2, 3]
    objects = T.Sequence({"kind": T.ClassLabel(names=["p", "q"]), "words": T.Sequence(T.Text()), "crop": T.Image()})
    yield "objects", objects, [{"kind": "q", "words": ["w"] * k, "crop": rgb} for k in range(n)]
    cube = T.Sequence(T.Sequence(T.Sequence(T.Tensor(shape=(2,), dtype=np.int64))))
    yield "cube", cube, [[[[n, k]] * k for k in range(j)] for j in range(n + 1)]
    grids = T.Sequence(T.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes"))
    yield "grids", grids, list(pixels(2, n + 1, 3))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    features = T.FeaturesDict({name: feature for name, feature, _ in every_class(0)})
    rows = [{name: value for name, _, value in every_class(n)} for n in range(ROWS)]
    return build(tmp_path_factory.mktemp("tfds"), features, {"train": rows})


AS_STORED = {"video": tfds.decode.SkipDecoding()}


def test_every_class_decodes_to_the_values_of_tfds(theirs):
    row, features = assert_agree(theirs, decoders=AS_STORED)[1], tfrfs.Reader(theirs, split="train").features
    assert (row["text"], row["pair"]["de"], row["strings"][0]) == ("é", "zwölf", b"\xff\0")
    assert (features["label"].names, features["a/b"].names) == (["a b", "é"], ["x", "y"])
    assert features["objects"]["kind"].names == ["p", "q"]


def test_a_copy_through_our_rows_is_the_same_to_tfds(theirs, tmp_path):
    reader = tfrfs.Reader(theirs, split="train")
    tfrfs.write_tfds(tmp_path, {"train": reader.decoded(decode_images=False)}, reader.features)
    assert list(map(plain, in_order(tmp_path))) == list(map(plain, in_order(theirs)))


def test_the_older_json_as_tfds_still_writes_it(theirs, tmp_path):
    folder = shutil.copytree(theirs, tmp_path / "old")
    features = tfds.builder_from_directory(theirs).info.features
    content = {name: feature.to_json() for name, feature in features.items()}
    (folder / "features.json").write_text(json.dumps({"type": features.to_json()["type"], "content": content}))
    assert tfrfs.Reader(folder, split="train").features == tfrfs.Reader(theirs, split="train").features


def test_jpeg_optionals_and_unknown_classes(tmp_path):
    photo = np.asarray(PIL.Image.fromarray(pixels(4, 4, 3)).resize((64, 48)))
    features = T.FeaturesDict({"jpeg": T.Image(), "maybe": T.Scalar(np.int32, optional=True), "custom": Custom()})
    rows = [{"jpeg": image_file(photo, "jpeg"), "maybe": maybe, "custom": {"a": 7, "b": b"x"}} for maybe in (5, None)]
    folder = build(tmp_path, features, {"train": rows})
    reader, first = tfrfs.Reader(folder, split="train"), next(iter(in_order(folder)))
    ours = list(reader.decoded())
    assert [row["maybe"] for row in ours] == [5, None]
    assert reader.features["custom"] == Stored() and plain(ours[0]["custom"]) == {"a": [7], "b": [b"x"]}
    # TFDS's two readers differ on JPEG: that for NumPy uses the exact inverse DCT, and `as_dataset` the fast one.
    assert np.array_equal(ours[0]["jpeg"], features["jpeg"].decode_example_np(rows[0]["jpeg"]))
    assert np.array_equal(ours[0]["jpeg"], tf.io.decode_jpeg(rows[0]["jpeg"], dct_method="INTEGER_ACCURATE"))
    assert np.abs(ours[0]["jpeg"].astype(int) - first["jpeg"].numpy()).max() <= 8


def test_nested_rlds(tmp_path):
    observation = {
        "image": T.Image(shape=(4, 5, 3)),
        "state": T.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"),
        "points": T.Tensor(shape=(None, 2), dtype=np.float32, encoding="bytes"),
    }
    step = {"observation": observation, "action": T.Tensor(shape=(2,), dtype=np.float32), "is_last": np.bool_}
    step |= {"instruction": T.Text(), "tokens": T.Sequence(np.int32), "inner": T.Dataset({"n": np.int64})}

    def steps(count):
        for k in range(count):
            seen = {
                "image": pixels(4, 5, 3, seed=k),
                "state": numbers("float64", 3),
                "points": numbers("float32", k, 2),
            }
            more = {"instruction": f"step {k}", "tokens": list(range(k)), "inner": [{"n": j} for j in range(k + 1)]}
            yield {"observation": seen, "action": numbers("float32", 2, seed=k), "is_last": k == count - 1, **more}

    features = T.FeaturesDict({"steps": T.Dataset(step), "episode_metadata": {"path": T.Text()}})
    rows = [{"steps": list(steps(count)), "episode_metadata": {"path": "a"}} for count in (3, 1, 0, 2)]
    folder = build(tmp_path, features, {"train": rows})
    episodes = assert_agree(folder)
    assert episodes[0]["steps"]["observation"]["image"].shape == (3, 4, 5, 3)
    tfrfs.write_tfds(tmp_path / "copy", {"train": episodes}, tfrfs.Reader(folder, split="train").features)
    assert isinstance(next(iter(in_order(tmp_path / "copy")))["steps"], tf.data.Dataset)
    assert plain(assert_agree(tmp_path / "copy")) == plain(episodes)


def test_tfds_reads_our_features_to_the_rows_that_were_written(tmp_path):
    def cases(n):
        for dtype in [*NUMBERS, "complex64", ">i4"]:
            yield f"x_{dtype[-9:]}", Tensor((None, 2), dtype), numbers(dtype.strip(">"), n, 2, seed=n)
            yield f"scalar_{dtype}", Tensor((), dtype), numbers(dtype.strip(">"), 1, seed=n)[0]
        yield "zipped", Tensor((None, None), "float64", encoding="zlib"), numbers("float64", n + 1, 2)
        yield "words", Tensor((None,), str), ["é"] * n
        yield "text", Text(), "é" * n
        yield "maybe", Tensor((2,), "int8", optional=True), [n, 1]
        yield "meta", {"label": ClassLabel(["cat", "dog"])}, {"label": n % 2}
        yield "image", Image(), pixels(3, n + 1, 3)
        yield "any", Image((None, None, None)), pixels(3, 2, [1, 3, 4][n % 3])
        yield "deep", Image((2, 2, 1), "uint16"), pixels(2, 2, 1, dtype=np.uint16)
        yield "depth", Image((2, 2, 1), "float32"), numbers("float32", 2, 2, 1)
        yield "ragged", Sequence(Sequence(Tensor((2,), "uint8"))), [[[k, n]] * k for k in range(n)]
        yield "steps", Dataset({"a": Tensor((None,), "float16"), "b": Text()}), {"a": [[1] * n, []], "b": ["x", "y"]}

    rows = [{name: value for name, _, value in cases(n)} for n in range(ROWS)]
    folder = tmp_path / "pets/2.0.0"
    features = Features({name: feature for name, feature, _ in cases(0)})
    tfrfs.write_tfds(folder, {"train": rows, "test": rows[:1]}, features, max_records=3)
    assert plain(assert_agree(folder)) == plain(rows)
    info = tfds.builder_from_directory(folder).info
    assert (info.full_name, info.features["meta"]["label"].names) == ("pets/2.0.0", ["cat", "dog"])
    assert info.splits["train"].shard_lengths == [3, 1]


@pytest.fixture
def counted(tmp_path):
    splits = {"train": [{"n": n} for n in range(25)], "test": [{"n": -n} for n in range(1, 8)]}
    return build(tmp_path, T.FeaturesDict({"n": np.int64}), splits, shards=3)


def test_slices_cut_where_those_of_tfds_do(counted):
    specs = ["train[:10%]+test", "train[2:4]", "train[-30%:]", "test[50%:]+train[:-3]", "train[1shard]", "all"]
    for spec in [*specs, "train[1shard:]", "train[:-1shard]", "train[33.3%:70%] + train[8:9]"]:
        expected = [int(row["n"]) for row in in_order(counted, spec)]
        assert [row["n"] for row in tfrfs.Reader(counted, split=spec).decoded()] == expected, spec
        assert [tfrfs.decode(record)["n"][0] for record in tfrfs.read(counted, split=spec)] == expected, spec


def test_tfds_reads_a_folder_after_edits(counted):
    shards = sorted(Path(counted).glob("toy-train*"))
    tfrfs.remove(f"{counted}/toy-train*", [*range(9), 24])  # That leaves the first shard empty.
    with tfrfs.Writer(shards[1], "a") as writer:
        writer.write({"n": 99})
    expected = [*range(9, 17), 99, *range(17, 24)]
    assert [row["n"] for row in assert_agree(counted)] == expected
    assert [row["n"] for row in assert_agree(counted, "train[7:10]")] == expected[7:10]
    split = tfds.builder_from_directory(counted).info.splits["train"]
    assert split.num_bytes == sum(map(len, tfrfs.read(shards)))
