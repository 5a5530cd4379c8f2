"""Declaring and launching kernels."""

import functools
import struct
from collections.abc import Callable
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.blocks import Function
from pdavi_fast.backends.triton.launch_cache import run_kernel

INTERPRETED: bool = triton.knobs.runtime.interpret


def declare_kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but parameters annotated `tl.int64` never cause a recompilation. Row counts are declared so."""
    counts = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
    return triton.jit(function, do_not_specialize=counts)


def run_on_call_device(function: Function) -> Function:
    """Run a back-end function on its call's device, and on tensors whose memory is their value."""

    @functools.wraps(function)
    def run_guarded(call: Any) -> Any:
        if any([value.is_neg() for value in call if isinstance(value, Tensor)]):  # noqa: C419 (a list is faster)
            call = call._make(value.resolve_neg() if isinstance(value, Tensor) else value for value in call)
        first = call[0]
        if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():
            with torch.cuda.device(first.device):
                return function(call)
        return function(call)

    return cast(Function, run_guarded)


def launch_kernel(
    kernel: Any, program_count: int, *, batch_size: int = 1, maxnreg: int = 255, **arguments: Any
) -> None:
    """Run on torch's current stream. The grid's second axis, which ends at 65,535, is the batch entry.

    Given no `maxnreg`, the assembler may spill a few registers to fit one more program on a multiprocessor.
    """
    if program_count:
        # Put in order here, since Triton passes them on three times, and by name that costs microseconds more.
        ordered = [arguments.pop(name) for name in kernel.arg_names]
        run_kernel(kernel, (program_count, batch_size, 1), ordered, {"maxnreg": maxnreg, **arguments})


def is_hopper() -> bool:
    """Of the current GPU. The interpreter stands in for one."""
    return INTERPRETED or triton.runtime.driver.active.get_current_target().arch == 90


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def choose_row_tile(main: Tensor) -> dict[str, int]:
    """The tile for kernels that stream along rows, at up to 16 elements a thread (8 in float64).

    One warp takes a narrow row or several, so that its sums need no barrier. Eight warps share a wide one.
    """
    width, per_warp = main.shape[1], 256 if main.dtype is torch.float64 else 512
    if width > 4 * per_warp:
        return {"ROWS": 1, "COLUMNS": 8 * per_warp, "num_warps": 8}
    columns = next((size for size in (8, 32, 128, 256) if size >= width), per_warp)
    rows = per_warp // max(columns, 64) * max(32 // columns, 1)  # a thread keeps sums for at most 8 rows
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": 1}


def encode_float(value: float) -> int:
    """Return the bits of a positive float64, for `elements.decode_float`: a float in a tuple would become float32.

    The lowest bit is set, since Triton recompiles for an integer that becomes a multiple of 16.
    """
    return struct.unpack("q", struct.pack("d", value))[0] | 1


def make_contiguous(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def get_matrix_arguments(name: str, matrix: Tensor) -> dict[str, Any]:
    """A matrix as the kernel's parameters `name`, `name_row_stride` and `name_column_stride`."""
    row_stride, column_stride = matrix.stride()
    return {name: matrix, f"{name}_row_stride": row_stride, f"{name}_column_stride": column_stride}


def get_setting_arguments(name: str, value: float | Tensor) -> dict[str, Any]:
    """Return a number, a 0-d tensor or a vector as the three parameters that `elements.load_setting` reads."""
    if isinstance(value, Tensor):
        return {name: value, f"{name}_stride": value.stride(0) if value.dim() else 0, f"{name}_number": 0.0}
    return {name: None, f"{name}_stride": 0, f"{name}_number": value}
