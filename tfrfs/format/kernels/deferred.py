"""Row kernels are optional, and loading Numba takes half a second. So rows do without them until they are many."""

import contextlib
import importlib
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

CALLS_BEFORE_LOADING = 2000


class Deferred:
    """`loaded` is None until `load` has taken a function from the module `rows`, and stays so with no Numba."""

    def __init__(self, load: Callable[[ModuleType], Callable[..., Any]]) -> None:
        self.loaded: Callable[..., Any] | None = None
        self._load, self._calls = load, itertools.count(1)

    def count_call(self) -> Callable[..., Any] | None:
        """Only one thread gets the number that loads, and the others do not wait for it."""
        if next(self._calls) == CALLS_BEFORE_LOADING:
            with contextlib.suppress(ImportError):
                if not importlib.import_module("numba").config.DISABLE_JIT:
                    self.loaded = self._load(importlib.import_module("tfrfs.format.kernels.rows"))
        return self.loaded
