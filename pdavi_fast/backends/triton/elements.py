"""Device functions for indexing, loading and limits. A matrix is a tuple (pointer, row stride, column stride)."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton
import triton.language as tl
from triton.language.extra import libdevice

from pdavi_fast.backends.triton.launch import INTERPRETED

INFINITY = tl.constexpr(float("inf"))
LN2 = tl.constexpr(0.6931471805599453)
_HAS_LOG_UNIT = tl.constexpr(not INTERPRETED)


@triton.jit
def make_indices(start, SIZE: tl.constexpr):
    """Indices from `start`. They are 64-bit, and so is every offset made from them."""
    return start + tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def load_as(pointers, mask, dtype: tl.constexpr):
    """A load of any float dtype as dtype, with 0 where masked."""
    values = tl.load(pointers, mask, 0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)  # the interpreter converts bfloat16 to nothing else
    return values.to(dtype)


@triton.jit
def load_matrix_tile(matrix, i, j, rows, columns, dtype: tl.constexpr):
    pointers = matrix[0] + i[:, None] * matrix[1] + j[None, :] * matrix[2]
    return load_as(pointers, (i < rows)[:, None] & (j < columns)[None, :], dtype)


@triton.jit
def store_matrix_tile(pointer, i, j, rows, columns, values):
    """Store into a contiguous (rows, columns) matrix."""
    tl.store(pointer + i[:, None] * columns + j[None, :], values, (i < rows)[:, None] & (j < columns)[None, :])


@triton.jit
def load_setting(pointer, stride, number, i, rows, dtype: tl.constexpr):
    """For rows i, the value that `launch.get_setting_arguments` describes."""
    return tl.full(i.shape, number, dtype) if pointer is None else load_as(pointer + i * stride, i < rows, dtype)


@triton.jit
def decode_float(bits):
    """The inverse of `launch.encode_float`."""
    return (bits.to(tl.int64) - 1).to(tl.float64, bitcast=True)


@triton.jit
def get_max_value(dtype: tl.constexpr):
    return tl.full((), 1.7976931348623157e308 if dtype == tl.float64 else 3.4028234663852886e38, dtype)


@triton.jit
def log2(x):
    """In float32, one instruction, with an absolute error of 2^-22 near 1."""
    return libdevice.fast_log2f(x) if _HAS_LOG_UNIT and x.dtype == tl.float32 else tl.log2(x)


@triton.jit
def mask_with_nan(condition, values):
    # Not a global constant: Triton compares those with their old values at each launch, and NaN equals nothing.
    return tl.where(condition, float("nan"), values)


@triton.jit
def clamp_min(values, floor):
    """A maximum that keeps NaN."""
    return tl.maximum(values, floor, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def floor_probabilities(probabilities):
    """Probabilities with a finite logarithm, or NaN where they are negative."""
    dtype: tl.constexpr = probabilities.dtype
    smallest_normal = tl.full((), 2.0**-1022 if dtype == tl.float64 else 2.0**-126, dtype)
    return mask_with_nan(probabilities < 0, clamp_min(probabilities, smallest_normal))
