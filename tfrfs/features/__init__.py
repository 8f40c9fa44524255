"""Typed features: tensors, images, text and labels, stored in Examples as TensorFlow Datasets stores them."""

from tfrfs.features.images import Image
from tfrfs.features.leaf import Feature, Stored
from tfrfs.features.nesting import Dataset, Features, Sequence
from tfrfs.features.tensors import ClassLabel, Tensor, Text

__all__ = ["ClassLabel", "Dataset", "Feature", "Features", "Image", "Sequence", "Stored", "Tensor", "Text"]
