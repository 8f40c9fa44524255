"""What `Features.decode_batch` gives, as tensors."""

from typing import Any

import numpy as np
import torch


def as_tensors(value: Any) -> Any:
    """Strings become lists. An array of a type that PyTorch lacks, such as a date, stays as it is."""
    if isinstance(value, dict):
        return {name: as_tensors(child) for name, child in value.items()}
    if isinstance(value, list):
        return list(map(as_tensors, value))
    if not isinstance(value, np.ndarray | np.number | np.bool_):
        return value
    array = np.asarray(value)
    if array.dtype == object:
        return array.tolist()
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        return value
    array = np.require(array, array.dtype.newbyteorder("="), "W")
    if array.dtype.isbuiltin == 2:  # Of ml_dtypes, which PyTorch takes only as bits.
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)
