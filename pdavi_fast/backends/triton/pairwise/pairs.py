"""What a traversal tells an operation about a tile of pairs, and the four functions that an operation may supply.

The same functions serve tensor-core tiles, whose rows lie along axis 0, and direct differences, whose rows lie along
axis 1. They rely on broadcasting, and do not depend on the kernel family.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pdavi_fast.backends.triton.pairwise.inputs import locate_row
from pdavi_fast.backends.triton.pairwise.mixture import SHIFT, evaluate_mixture, load_parameter


class PairFunctions(NamedTuple):
    """Device functions whose first three parameters are the operation's own `operands`, `Pairs` and `LayerValues`."""

    # (..., factor_products) -> each pair's weight on the last layer's kernel. The traversal accumulates its gradient.
    COMPUTE_WEIGHTS: Any = None
    # (...) -> a tuple of tiles. The traversal sums their rows, or multiplies the only one by columns of values.
    MAP_VALUES: Any = None
    # (..., is_included) -> a tuple of float64 scalars, which the traversal sums over all ordered pairs.
    SUM_VALUES: Any = None
    # (..., is_included) stores the kernel.
    STORE_VALUES: Any = None


class Pairs(NamedTuple):
    """The pairs (row_start + i, column_start + j). The rows are all of x or all of y, and so are the columns."""

    row_start: Any
    i: Any  # two-dimensional, as is j, with length 1 along the other's axis
    column_start: Any
    j: Any
    x_count: Any
    y_count: Any
    with_diagonal: Any  # whether a row's pair with itself counts


class LayerValues(NamedTuple):
    """Kernel values: 0 in the padding, and on the diagonal but for a kernel of dot products `with_diagonal`."""

    earlier: Any  # the product over the layers before the last, or 1
    last: Any
    earlier_shift: Any  # the same at each layer's mean statistic
    last_shift: Any


@triton.jit
def make_pairs(row_start, i, column_start, j, x_count, y_count, with_diagonal):
    return Pairs(row_start, i, column_start, j, x_count.to(tl.int32), y_count.to(tl.int32), with_diagonal != 0)


@triton.jit
def transpose_pairs(pairs):
    return Pairs(
        pairs.column_start, pairs.j, pairs.row_start, pairs.i, pairs.x_count, pairs.y_count, pairs.with_diagonal
    )


@triton.jit
def is_real_row(pairs, start, offsets):
    """Return where `start + offsets` is not padding."""
    return offsets < locate_row(start, pairs.x_count, pairs.y_count)[2]


@triton.jit
def is_diagonal(pairs):
    return pairs.i + (pairs.row_start - pairs.column_start) == pairs.j


@triton.jit
def is_counted(pairs, with_diagonal):
    is_real = is_real_row(pairs, pairs.row_start, pairs.i) & is_real_row(pairs, pairs.column_start, pairs.j)
    return is_real & (with_diagonal | (is_diagonal(pairs) == 0))


@triton.jit
def is_in_band(pairs, band_start, band_end):
    lower = tl.minimum(pairs.row_start + pairs.i, pairs.column_start + pairs.j)
    return (lower >= band_start.to(tl.int32)) & (lower < band_end.to(tl.int32))


@triton.jit
def apply_mask(values, mask):
    """Return `values` with 0 where `mask` is False. None stands for all True."""
    return values if mask is None else tl.where(mask, values, 0.0)


@triton.jit
def sum_columns(values, pairs):
    """Return the sum over j, in the shape of `pairs.i`."""
    return tl.sum(values, 1 if pairs.j.shape[0] == 1 else 0, keep_dims=True)


@triton.jit
def evaluate_layer(statistics, mixture, pairs, HAS_MASKED_DISTANCES: tl.constexpr):
    """Return a layer's values, gradient coefficients and shift, with 0 for the pairs that `LayerValues` names."""
    values, coefficients = evaluate_mixture(statistics, mixture)
    if not (HAS_MASKED_DISTANCES and mixture.VANISHES):
        mask = is_counted(pairs, False if mixture.IS_RADIAL else pairs.with_diagonal)
        values, coefficients = apply_mask(values, mask), apply_mask(coefficients, mask)
    if mixture.IS_RADIAL and not HAS_MASKED_DISTANCES:  # a row's distance from itself is 0, or NaN if the row holds one
        values = tl.where(is_diagonal(pairs), statistics, values)
    return values, coefficients, load_parameter(mixture, SHIFT)


@triton.jit
def subtract_shift(values, shift, pairs, DIAGONAL_VALUE: tl.constexpr):
    """Return the kernel less `shift` for the pairs that count, given the `DIAGONAL_VALUE` that `values` leave out."""
    values = tl.where(is_diagonal(pairs), values + DIAGONAL_VALUE, values)
    return apply_mask(values - shift, is_counted(pairs, pairs.with_diagonal))
