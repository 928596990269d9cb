"""The numba options that all per-pixel kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compile_kernel(function: Function) -> Function:
    """Compile on first call and cache on disk. Kernels release the GIL."""
    compile_ = numba.njit(cache=True, fastmath=True, nogil=True, error_model="numpy")
    return cast(Function, compile_(function))
