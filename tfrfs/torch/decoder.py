"""Batches of Examples as tensors."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tfrfs.format.example_encoding import encode
from tfrfs.format.frames import Buffer

if TYPE_CHECKING:
    import pyarrow as pa


class Decoder:
    """Decode and collate a list of Examples in one step. Needs the extra `tfrfs[arrow]`.

    Use it as a loader's `collate_fn` or a dataset's `batch_transform`. It returns a dict with a tensor for each numeric
    feature and a list for each other one. `schema` and `columns` are as for `tfrfs.arrow.decode`. Missing features and
    lists of unequal lengths raise, unless `fill` gives the number to pad with. A field with `nullable=False` must be
    in every record even then, so a misspelt name cannot pass for padding.
    """

    def __init__(
        self, schema: "pa.Schema | None" = None, *, columns: Sequence[str] | None = None, fill: float | None = None
    ) -> None:
        from tfrfs import arrow

        self._schema, self._columns, self._fill = schema, columns, fill
        # Load the kernels here, where forked workers inherit them, and not in each worker of each epoch.
        arrow.decode([encode({"ints": 0, "floats": 0.0, "bytes": b""})])
        arrow.decode([], schema=schema, columns=columns)

    def __call__(self, records: Iterable[Buffer]) -> dict[str, Any]:
        from tfrfs import arrow

        arrays = arrow.to_numpy(arrow.decode(records, schema=self._schema, columns=self._columns), fill=self._fill)
        batch: dict[str, Any] = dict.fromkeys(arrays)
        for dtype in {array.dtype for array in arrays.values()}:
            alike = {name: array for name, array in arrays.items() if array.dtype == dtype}
            if dtype.kind == "O":
                batch |= {name: array.tolist() for name, array in alike.items()}
                continue
            # Each storage that leaves a worker costs a shared-memory file, so tensors of one type share theirs.
            storage, start = np.concatenate([array.ravel() for array in alike.values()]), 0
            joined = torch.from_numpy(storage)
            for name, array in alike.items():
                batch[name] = joined[start : start + array.size].view(array.shape)
                start += array.size
        return batch
