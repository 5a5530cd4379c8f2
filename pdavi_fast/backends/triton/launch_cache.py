"""Remembers which compiled kernel each launch of a call took, which halves the host time of the next such call.

Triton otherwise derives the kernel from all arguments at every launch. A back-end function's launches depend only on
its call's settings and on its tensors' layouts, dtypes and alignment, so those identify the kernels too.
"""

import functools
import threading
from collections.abc import Hashable
from typing import Any, cast

from torch import Tensor

from pdavi_fast.backends.blocks import Function

MAX_CACHED_CALLS = 256
ALIGNMENT = 16  # bytes: the only property of an address that Triton specialises on


class _CurrentCall(threading.local):
    kernels: dict[int, Any] | None = None  # by launch index
    launch_index = 0


_current = _CurrentCall()


@functools.lru_cache(maxsize=MAX_CACHED_CALLS)
def get_compiled_kernels(signature: Hashable) -> dict[int, Any]:
    return {}


def _describe_field(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT
    return tuple(value) if isinstance(value, list) else value


def reuse_compiled_kernels(function: Function) -> Function:
    """Decorate a back-end function, so that `run_kernel` caches the kernels of its launches."""

    @functools.wraps(function)
    def run_with_cache(call: Any) -> Any:
        _current.kernels, _current.launch_index = get_compiled_kernels((function, *map(_describe_field, call))), 0
        try:
            return function(call)
        finally:
            _current.kernels = None

    return cast(Function, run_with_cache)


def run_kernel(kernel: Any, grid: tuple[int, int, int], arguments: list[Any], options: dict[str, Any]) -> None:
    """Launch the JIT function `kernel`, with `arguments` for all its parameters."""
    kernels, index = _current.kernels, _current.launch_index
    _current.launch_index = index + 1
    if kernels is None:
        kernel[grid](*arguments, **options)
    elif (compiled := kernels.get(index)) is None:
        kernels[index] = kernel[grid](*arguments, **options)  # None from the interpreter
    else:
        compiled[grid](*arguments)
