"""Compiling the kernels with Numba.

Its cache notices a change only in a kernel's own file. After changing another here, delete the `__pycache__` folder.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tfrfs.errors import require

numba = require("numba", "arrow")

F = TypeVar("F", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts, which would cost more than the parsing.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """Compile a function at its first call. It runs without the GIL."""
    return cast(F, _dispatcher(function, nogil=True))


def compiled_for(function: F, *argument_types: object) -> F:
    """Compile a function now. It keeps the GIL, and trusts its arguments' types, as looking them up takes long."""
    return cast(F, _dispatcher(function, nogil=False).compile(argument_types))


def inlined(function: F) -> F:
    """Compile a function as a part of the kernels that call it."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def _dispatcher(function: Callable[..., Any], nogil: bool) -> Any:
    try:
        return numba.njit(cache=True, nogil=nogil, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return numba.njit(nogil=nogil, **_OPTIONS)(function)
