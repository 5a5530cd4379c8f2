"""MMD's weights. Pair (i, j) counts uᵢ uⱼ / (n m) times a factor for its two sides, where u has mean 1 on each side."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.elements import decode_float, load_as, make_indices
from pdavi_fast.backends.triton.launch import declare_kernel, encode_float, launch_kernel, make_contiguous
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_batch_index, get_padded_count
from pdavi_fast.backends.triton.pairwise.pairs import apply_mask, is_real_row, sum_columns

CHUNK = tl.constexpr(1024)


class MmdWeights(NamedTuple):
    """Uniform weights take no launch: the tensors are None, and the factors are the two encoded numbers."""

    relative: Tensor | None  # (batch size, padded rows): u, and 0 in the padding
    square_sums: Tensor | None  # (batch size, 2), float64: each side's Σ w², for weights w that sum to 1
    factors: Tensor | None  # (batch size, 2), float64: each side's factor with itself. Across the sides it is -1
    x_factor: int
    y_factor: int


@triton.jit
def _load_given(weight, i, row_count):
    if weight is None:
        values = (i < row_count).to(tl.float64)
    else:
        values = load_as(weight + get_batch_index() * row_count + i, i < row_count, tl.float64)
    return values


@triton.jit
def _get_relative_pointer(weights, x_count, y_count):
    return weights.relative + get_batch_index() * (get_padded_count(x_count) + get_padded_count(y_count))


@triton.jit
def _normalize_side(weights, side, result, weight, row_count, other_count, unbiased):
    sums = tl.full((CHUNK,), 0, tl.float64)
    squares = sums
    for first in range(0, row_count, CHUNK):
        sums += _load_given(weight, make_indices(first, CHUNK), row_count)
    total = tl.sum(sums)
    for first in range(0, row_count, CHUNK):
        i = make_indices(first, CHUNK)
        fractions = tl.where(i < row_count, _load_given(weight, i, row_count) / total, 0.0)
        tl.store(result + i, fractions * row_count, i < get_padded_count(row_count))
        squares += fractions * fractions
    square_sum, index = tl.sum(squares), 2 * get_batch_index() + side
    tl.store(weights.square_sums + index, square_sum)
    tl.store(weights.factors + index, other_count / (tl.where(unbiased != 0, 1 - square_sum, 1.0) * row_count))


@declare_kernel
def _normalize_weights_kernel(weights, x_weight, y_weight, x_count: tl.int64, y_count: tl.int64, unbiased: tl.int64):
    result = _get_relative_pointer(weights, x_count, y_count)
    if tl.program_id(0) == 0:
        _normalize_side(weights, 0, result, x_weight, x_count, y_count, unbiased)
    else:
        _normalize_side(weights, 1, result + get_padded_count(x_count), y_weight, y_count, x_count, unbiased)


def normalize_weights(
    inputs: ConcatenatedInputs, x_weight: Tensor | None, y_weight: Tensor | None, *, unbiased: bool
) -> MmdWeights:
    n, m = inputs.x_count, inputs.y_count
    factors = encode_float(m / (n - unbiased)), encode_float(n / (m - unbiased))
    if x_weight is None and y_weight is None:
        return MmdWeights(None, None, None, *factors)
    square_sums, side_factors = (inputs.allocate(2, dtype=torch.float64) for _ in range(2))
    weights = MmdWeights(inputs.allocate(len(inputs.row_range)), square_sums, side_factors, *factors)
    launch_kernel(
        _normalize_weights_kernel, 2, weights=weights, x_weight=make_contiguous(x_weight),
        y_weight=make_contiguous(y_weight), unbiased=int(unbiased), **inputs.launch_arguments,
    )  # fmt: skip
    return weights


@triton.jit
def _load_relative(weights, pairs, start, offsets, dtype: tl.constexpr):
    if weights.relative is None:
        relative = is_real_row(pairs, start, offsets).to(dtype)
    else:
        relative = tl.load(_get_relative_pointer(weights, pairs.x_count, pairs.y_count) + start + offsets)
    return relative


@triton.jit
def _get_side_factor(weights, pairs):
    y_start = get_padded_count(pairs.x_count)
    is_in_y = pairs.row_start >= y_start
    if weights.factors is None:
        within = tl.where(is_in_y, decode_float(weights.y_factor), decode_float(weights.x_factor))
    else:
        within = tl.load(weights.factors + 2 * get_batch_index() + is_in_y.to(tl.int32))
    return tl.where(is_in_y == (pairs.column_start >= y_start), within, -1.0)


@triton.jit
def compute_mmd_weights(weights, pairs, values, factor_products):
    dtype: tl.constexpr = values.last.dtype
    pair_weights = _get_side_factor(weights, pairs).to(dtype)
    if weights.relative is not None:
        pair_weights *= _load_relative(weights, pairs, pairs.column_start, pairs.j, dtype)
        pair_weights *= _load_relative(weights, pairs, pairs.row_start, pairs.i, dtype)
    return pair_weights * values.earlier


@triton.jit
def sum_mmd_rows(weights, pairs, values, is_included):
    """Return each row's weighted float64 sum of the kernel less its shift.

    The weights of the pairs that count sum to 0, so the shift only shrinks the terms and their rounding errors. It is
    subtracted on the diagonal too, which would cancel against the rest under unbiased weights with one dominant row.
    """
    dtype: tl.constexpr = values.last.dtype
    shift = values.earlier_shift * values.last_shift
    if weights.relative is not None:
        shift = tl.where(pairs.with_diagonal, shift, 0.0)
    terms = (values.earlier * values.last - shift) * _load_relative(weights, pairs, pairs.column_start, pairs.j, dtype)
    sums = sum_columns(apply_mask(terms, is_included), pairs).to(tl.float64)
    return sums * _load_relative(weights, pairs, pairs.row_start, pairs.i, dtype) * _get_side_factor(weights, pairs)


@triton.jit
def sum_mmd_values(weights, pairs, values, is_included):
    return (tl.sum(sum_mmd_rows(weights, pairs, values, is_included)),)
