"""Sums over direct differences of rows, which cannot cancel. They read the caller's memory, and use no tensor cores.

Tiles are (columns, rows, DEPTH). The lanes lie along the last two axes, so that a sum over the columns needs no
exchange between threads.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton
import triton.language as tl

from pdavi_fast.backends.triton.elements import load_as, make_indices
from pdavi_fast.backends.triton.pairwise.inputs import get_matrix_from


@triton.jit
def _get_row_cursor(source, pairs, start, offsets, DEPTH: tl.constexpr):
    """Return pointers to the first DEPTH features of the rows `start + offsets`, and the stride between features.

    Padding reads the side's last row, which spares a mask: the traversal gives those pairs no weight.
    """
    matrix, row_count = get_matrix_from(source, start, pairs.x_count, pairs.y_count)
    rows = tl.minimum(tl.reshape(offsets, (offsets.numel, 1)), row_count - 1).to(tl.int64)
    return matrix[0] + rows * matrix[1] + make_indices(0, DEPTH)[None, :] * matrix[2], matrix[2].to(tl.int64)


@triton.jit
def _load_features(cursor, start, width, ACC_DTYPE: tl.constexpr):
    """Return DEPTH features from `start`, with 0 past `width`."""
    pointers, stride = cursor
    return load_as(pointers + stride * start, (start + tl.arange(0, pointers.shape[1]) < width)[None, :], ACC_DTYPE)


@triton.jit
def compute_pair_sums(left, right, pairs, SUBTRACT: tl.constexpr, DEPTH: tl.constexpr, ACC_DTYPE: tl.constexpr):
    """Return the (columns, rows) squared distances if SUBTRACT, else dot products, of `left`'s and `right`'s rows."""
    rows = _get_row_cursor(left, pairs, pairs.row_start, pairs.i, DEPTH)
    columns = _get_row_cursor(right, pairs, pairs.column_start, pairs.j, DEPTH)
    sums = tl.full((pairs.j.numel, pairs.i.numel, DEPTH), 0, ACC_DTYPE)
    for start in range(0, left.width, DEPTH):
        a = _load_features(rows, start, left.width, ACC_DTYPE)[None, :, :]
        b = _load_features(columns, start, left.width, ACC_DTYPE)[:, None, :]
        sums += (b - a) * (b - a) if SUBTRACT else a * b
    return tl.sum(sums, 2)


@triton.jit
def _add_features(result, pitch, start, tile, terms):
    k = start + tl.arange(0, terms.shape[2])[None, :]
    pointers = result + make_indices(0, tile.shape[1])[:, None] * pitch + k
    tl.store(pointers, tl.load(pointers) + tl.sum(tile[:, :, None] * terms, 0))


@triton.jit
def add_gradient_terms(result, pitch, coefficients, source, pairs, SUBTRACT: tl.constexpr, DEPTH: tl.constexpr):
    """result[i] += Σⱼ coefficients[j, i] (zⱼ - zᵢ), or without SUBTRACT zⱼ alone."""
    rows = _get_row_cursor(source, pairs, pairs.row_start, pairs.i, DEPTH)
    columns = _get_row_cursor(source, pairs, pairs.column_start, pairs.j, DEPTH)
    for start in range(0, source.width, DEPTH):
        terms = _load_features(columns, start, source.width, coefficients.dtype)[:, None, :]
        if SUBTRACT:
            terms = terms - _load_features(rows, start, source.width, coefficients.dtype)[None, :, :]
        _add_features(result, pitch, start, coefficients, terms)


@triton.jit
def add_product_terms(result, pitch, tile, values, center, pairs, DEPTH: tl.constexpr):
    """result[i] += Σⱼ tile[j, i] (valuesⱼ - center)"""
    columns = _get_row_cursor(values, pairs, pairs.column_start, pairs.j, DEPTH)
    for start in range(0, values.width, DEPTH):
        terms = _load_features(columns, start, values.width, tile.dtype) - tl.load(center)
        _add_features(result, pitch, start, tile, terms[:, None, :])
