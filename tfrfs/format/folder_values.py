"""A `key=value` folder and a feature of the same name: either may stand for the other only if they agree."""

from collections.abc import Sequence

import numpy as np

BOOLS = {"false": "0", "true": "1"}  # As Spark and Arrow name the folders of what an Example stores as ints.


def check_agreement(text: str | None, values: Sequence[bytes | int | float]) -> None:
    """Raise `ValueError` unless a feature's `values` are just the one that its folder's `text` spells."""
    if text is None or len(values) != 1 or not _spells(text, values[0]):
        raise ValueError(
            f"is {list(values[:3])!r:.80} in the record, but {text!r} in the name of its folder: "
            "list the files themselves to read only the feature, or rename the folders"
        )


def _spells(text: str, value: bytes | int | float) -> bool:
    if isinstance(value, bytes):
        return text.encode(errors="surrogateescape") == value
    try:
        return int(BOOLS.get(text, text)) == value if isinstance(value, int) else float(np.float32(text)) == value
    except ValueError:
        return False
