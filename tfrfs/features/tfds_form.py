"""Features in a form that TFDS itself can read, and the files that tell it of them."""

import json
from collections.abc import Iterator
from typing import Any

from tfrfs.features import dtypes
from tfrfs.features.images import Image
from tfrfs.features.json_reading import Path, labels_file, labels_in
from tfrfs.features.json_writing import node_of
from tfrfs.features.leaf import Feature, Leaf
from tfrfs.features.nesting import Features, Sequence
from tfrfs.features.tensors import ClassLabel, Tensor

_TYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128", "string"}
_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def for_tfds(features: Features) -> Features:
    """Features of the same values, with the encodings that TFDS needs. Raises `ValueError` where there are none."""
    result = _adapted(features, (), ())
    assert isinstance(result, Features)
    if not result.fields:
        raise ValueError("TFDS needs at least one feature")
    return result


def files_of(features: Features) -> dict[str, bytes]:
    """features.json and the files of label names, by their names."""
    files = {"features.json": json.dumps(node_of(features, with_extras=False), indent=4).encode()}
    labels: dict[str, list[str] | None] = {}
    for path, label in _labels(features, ()):
        name = labels_file(path)
        if labels.setdefault(name, label.names) != label.names:
            raise _refusal(path, f"two labels' names in the one file {name}: rename one")
        if label.names:
            files[name] = "".join(f"{each}\n" for each in label.names).encode()
            if labels_in(files[name]) != label.names:
                raise _refusal(path, "label names that are empty, hold a line break, or start or end with a space")
    return files


def _adapted(feature: Feature, path: Path, lengths: tuple[int | None, ...]) -> Feature:
    """`lengths` are those of the sequences around the feature."""
    if feature.foreign is not None:
        return feature
    if isinstance(feature, Features):
        return Features({name: _adapted(child, (*path, name), lengths) for name, child in feature.items()})
    if isinstance(feature, Sequence):
        return type(feature)(_adapted(feature.feature, path, (*lengths, feature.length)), feature.length)
    if not isinstance(feature, Leaf):
        raise _refusal(path, "a feature with no class")
    if isinstance(feature, Image | ClassLabel) and feature.optional:
        raise _refusal(path, "an optional image or label")
    if isinstance(feature, Image):
        if feature.shape[-1] == 2:
            raise _refusal(path, "an image of two channels")
        if feature.shape[-1] is None and feature.encoding_format:
            raise _refusal(path, "an encoding_format with unknown channels")
    if len(lengths) > 1 and lengths.count(None) < 2:
        raise _refusal(path, "nested sequences unless two have no fixed length")
    return _adapted_tensor(feature, path, bool(lengths)) if type(feature) is Tensor else feature


def _adapted_tensor(tensor: Tensor, path: Path, in_sequence: bool) -> Tensor:
    dtype = tensor.dtype if tensor.dtype.isnative else tensor.dtype.newbyteorder("=")
    name, unknown, encoding = dtypes.name_of(dtype), tensor.shape.count(None), tensor.encoding
    if name not in _TYPES:
        raise _refusal(path, f"{name}: cast it to a type of TensorFlow")
    if tensor.stores_shape and (unknown < 2 or encoding == "none"):
        raise _refusal(path, f"the shape {tensor.shape} with the encoding {encoding!r}")
    if tensor.optional and (unknown or (encoding != "none" and name in ("float64", "complex64", "complex128"))):
        raise _refusal(path, "an optional value of unknown size, or in 64-bit floats")
    if name == "uint32" and unknown + in_sequence > 1 and encoding != "none":
        raise _refusal(path, "uint32 with two axes of unknown size: use int64")
    if name == "uint32" or tensor.optional:  # TFDS reads neither from raw bytes.
        encoding = "none"
    given: Any = str if tensor.is_text else dtype
    return Tensor(tensor.shape, given, encoding=encoding, optional=tensor.optional)


def _labels(feature: Feature, path: Path) -> Iterator[tuple[Path, ClassLabel]]:
    if isinstance(feature, Features):
        for name, child in feature.items():
            yield from _labels(child, (*path, name))
    elif isinstance(feature, Sequence):
        yield from _labels(feature.feature, path)
    elif isinstance(feature, ClassLabel):
        yield path, feature


def _refusal(path: Path, what: str) -> ValueError:
    return ValueError(f"feature {'/'.join(path)!r}: TFDS cannot read {what}")
