"""Helpers for running plain torch on one block of rows at a time."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# Elements in one temporary: small enough for a CPU's cache, and large enough to amortise a GPU's launches.
CPU_BLOCK_ELEMENTS = 1 << 19
ACCELERATOR_BLOCK_ELEMENTS = 1 << 24


def split_row_blocks(rows: Tensor, elements_per_row: int, dim: int = 0) -> list[slice]:
    """Return slices that cover dimension `dim` of `rows`, or one empty slice if its size is 0."""
    budget = CPU_BLOCK_ELEMENTS if rows.is_cpu else ACCELERATOR_BLOCK_ELEMENTS
    step = max(1, budget // max(1, elements_per_row))
    return [slice(start, start + step) for start in range(0, max(rows.shape[dim], 1), step)]


def get_widest_dtype(template: Tensor) -> torch.dtype:
    """Return float64, or float32 if `template`'s device has no float64, like Apple's and some of Intel's."""
    if torch.compiler.is_compiling():
        return torch.float32 if template.device.type == "mps" else torch.float64
    try:
        return template.new_empty(0, dtype=torch.float64).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def disable_autograd(function: Function) -> Function:
    """Run a back-end function outside autograd and autocast."""

    @functools.wraps(function)
    def wrapper(call: Any) -> Any:
        with torch.no_grad(), torch.autocast(call[0].device.type, enabled=False):
            return function(call)

    return cast(Function, wrapper)
