"""The tensor-core tile of dot products, and the squared distances ‖a‖² + ‖b‖² - 2a·b that follow from it."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton
import triton.language as tl

from pdavi_fast.backends.triton.pairwise.cancellation import MASKED_DISTANCE
from pdavi_fast.backends.triton.pairwise.split_precision import (
    add_split_product,
    get_row_pointers,
    get_vector_pointers,
    load_planes,
)

DEPTH = tl.constexpr(32)


@triton.jit
def load_norms(scaled, start, ROWS: tl.constexpr):
    return tl.load(get_vector_pointers(scaled.norms, scaled.row_count, start, ROWS))


@triton.jit
def load_max_norm(scaled, start, ROWS: tl.constexpr):
    norms = load_norms(scaled, start, ROWS)
    return tl.max(tl.where(norms < MASKED_DISTANCE / 2, norms, 0.0))


@triton.jit
def load_norm_sums(scaled, row_start, column_start, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return load_norms(scaled, row_start, ROWS)[:, None] + load_norms(scaled, column_start, COLUMNS)[None, :]


@triton.jit
def convert_to_statistics(products, scaled, row_start, column_start):
    """Return squared distances, or dot products of rows that are not centred, from the scaled rows' products."""
    ROWS: tl.constexpr = products.shape[0]
    COLUMNS: tl.constexpr = products.shape[1]
    row_scales = tl.load(get_vector_pointers(scaled.scales, scaled.row_count, row_start, ROWS))[:, None]
    column_scales = tl.load(get_vector_pointers(scaled.scales, scaled.row_count, column_start, COLUMNS))[None, :]
    if scaled.IS_CENTERED:
        row_norms, column_norms = (
            load_norms(scaled, row_start, ROWS)[:, None],
            load_norms(scaled, column_start, COLUMNS),
        )
        distances = column_norms[None, :] - products * (2 * row_scales) * column_scales + row_norms
        distances = tl.where(distances <= row_norms * scaled.ZERO_THRESHOLD, 0.0, distances)
        is_diagonal = (tl.arange(0, ROWS) + (row_start - column_start))[:, None] == tl.arange(0, COLUMNS)[None, :]
        statistics = tl.where(is_diagonal, MASKED_DISTANCE, distances)
    else:
        statistics = products * row_scales * column_scales
    return statistics


@triton.jit
def _sum_products(left, right, row_start, column_start, first, last, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    k = tl.arange(0, DEPTH)
    a = get_row_pointers(left, row_start, ROWS)[:, None] + k[None, :]
    b = get_row_pointers(right, column_start, COLUMNS)[None, :] + k[:, None]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(first, last, DEPTH):
        total = add_split_product(load_planes(left, a + start), load_planes(right, b + start), total)
    return total


@triton.jit
def compute_dot_products(left, right, row_start, column_start, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the products of the planes `left` from `row_start` and the planes `right` from `column_start`."""
    if left.PARTS == 1 or left.PITCH <= left.PRODUCT_LENGTH:
        total = _sum_products(left, right, row_start, column_start, 0, left.PITCH, ROWS, COLUMNS)
    else:
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for first in range(0, left.PITCH, left.PRODUCT_LENGTH):
            last = tl.minimum(first + left.PRODUCT_LENGTH, left.PITCH)
            total += _sum_products(left, right, row_start, column_start, first, last, ROWS, COLUMNS)
    return total


@triton.jit
def compute_statistics(scaled, row_start, column_start, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    products = compute_dot_products(scaled, scaled, row_start, column_start, ROWS, COLUMNS)
    return convert_to_statistics(products, scaled, row_start, column_start)
