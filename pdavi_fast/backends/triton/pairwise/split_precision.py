"""Rows as padded 16-bit planes, so that a product's operands go from memory to the tensor cores unchanged.

A number is a high part and, for float32 accuracy, a low one. The product of two such takes three passes.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.elements import load_matrix_tile, make_indices
from pdavi_fast.backends.triton.launch import INTERPRETED, declare_kernel, launch_kernel
from pdavi_fast.backends.triton.pairwise.cancellation import MASKED_DISTANCE, MAX_PRODUCT_LENGTH, build_error_model
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_batch_index, get_matrix_from
from pdavi_fast.backends.triton.pairwise.mixture import KernelMixture

# Triton's interpreter truncates to bfloat16, and multiplies its bits as if they were integers.
_EMULATE_BFLOAT16 = tl.constexpr(INTERPRETED)
TILE_ELEMENTS = 4096
MIN_LONG_PITCH = tl.constexpr(1 << 23)  # from which the offsets within a tile of 128 rows need 64 bits


class SplitPrecisionMatrix(NamedTuple):
    """bfloat16 planes: gradient coefficients need that range, and both operands of a product share a type."""

    pointer: Tensor  # (batch size, PARTS, row_count, PITCH)
    row_count: int
    PITCH: tl.constexpr
    PARTS: tl.constexpr
    PRODUCT_LENGTH: tl.constexpr  # the most columns that one tensor-core sum may cover


class ScaledRows(NamedTuple):
    """For distances and dot products: float16, which has three more bits than bfloat16, each row scaled into range."""

    pointer: Tensor  # this and the next four as in `SplitPrecisionMatrix`
    row_count: int
    PITCH: tl.constexpr
    PARTS: tl.constexpr
    PRODUCT_LENGTH: tl.constexpr
    scales: Tensor  # (batch size, row_count), powers of two that undo the scaling
    norms: Tensor  # (batch size, row_count), squared; MASKED_DISTANCE / 2 in the padding
    IS_CENTERED: tl.constexpr
    NORM_ERROR: tl.constexpr  # this and the next three as in `ErrorModel`
    DISTANCE_ERROR: tl.constexpr
    ZERO_THRESHOLD: tl.constexpr
    MAX_NORM_RATIO: tl.constexpr


@triton.jit
def _round_to(values, dtype: tl.constexpr):
    if _EMULATE_BFLOAT16 and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        rounded = bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        rounded = values.to(dtype)
    return rounded


@triton.jit
def split_values(values, dtype: tl.constexpr, PARTS: tl.constexpr):
    high = _round_to(values, dtype)
    return (high,) if PARTS == 1 else (high, _round_to(values - high.to(tl.float32), dtype))


@triton.jit
def get_represented_values(values, parts):
    """Return the sum of `parts`. A sum that must cancel against their product is taken of this."""
    return parts[0].to(tl.float32) if len(parts) == 1 else values


@triton.jit
def get_plane_size(planes):
    return tl.cast(planes.row_count, tl.int64) * planes.PITCH


@triton.jit
def load_parts(pointers, plane_size, PARTS: tl.constexpr):
    return (tl.load(pointers),) if PARTS == 1 else (tl.load(pointers), tl.load(pointers + plane_size))


@triton.jit
def load_planes(planes, pointers):
    return load_parts(pointers, get_plane_size(planes), planes.PARTS)


@triton.jit
def store_parts(pointers, plane_size, parts):
    tl.store(pointers, parts[0])
    if len(parts) == 2:
        tl.store(pointers + plane_size, parts[1])


@triton.jit
def _add_product(a, b, total):
    if _EMULATE_BFLOAT16:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def add_split_product(a, b, total):
    """Return total + a b, from the parts of each. The product of the two low parts is below float32's rounding."""
    if len(a) == 2:
        total = _add_product(a[1], b[0], total)
    if len(b) == 2:
        total = _add_product(a[0], b[1], total)
    return _add_product(a[0], b[0], total)


@triton.jit
def get_row_pointers(planes, start, ROWS: tl.constexpr):
    first_row = get_batch_index() * planes.PARTS * planes.row_count + start
    rows = make_indices(0, ROWS) if planes.PITCH >= MIN_LONG_PITCH else tl.arange(0, ROWS)
    return planes.pointer + first_row * planes.PITCH + rows * planes.PITCH


@triton.jit
def get_vector_pointers(vectors, row_count, start, ROWS: tl.constexpr):
    """Return pointers to ROWS elements of this batch entry's row of the (batch size, `row_count`) `vectors`."""
    return vectors + (get_batch_index() * row_count + start) + tl.arange(0, ROWS)


@triton.jit
def load_center(center, pitch, k):
    return tl.load(center + get_batch_index() * pitch + k)[None, :]


@triton.jit
def load_centered(matrix, center, pitch, i, k, row_count, width):
    """Return a tile of `matrix` less `center`, with 0 in the padding."""
    offsets = load_matrix_tile(matrix, i, k, row_count, width, center.dtype.element_ty) - load_center(center, pitch, k)
    return tl.where((i < row_count)[:, None], offsets, 0.0)


@triton.jit
def _store_rows(planes, start, k, values):
    parts = split_values(values, planes.pointer.dtype.element_ty, planes.PARTS)
    store_parts(get_row_pointers(planes, start, values.shape[0])[:, None] + k[None, :], get_plane_size(planes), parts)
    return get_represented_values(values, parts)


@triton.jit
def _load_for_scaling(scaled, matrix, center, i, k, row_count, width):
    if scaled.IS_CENTERED:
        values = load_centered(matrix, center, scaled.PITCH, i, k, row_count, width)
    else:
        values = load_matrix_tile(matrix, i, k, row_count, width, tl.float32)
    return values


@declare_kernel
def _split_rows_kernel(
    source, center, norms, scaled, unscaled, x_count: tl.int64, y_count: tl.int64,
    PITCH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    start, padded_count, i = tl.program_id(0).to(tl.int64) * ROWS, tl.num_programs(0) * ROWS, make_indices(0, ROWS)
    matrix, row_count = get_matrix_from(source, start, x_count, y_count)
    if scaled is not None:
        maxima = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for column in range(0, PITCH, COLUMNS):
            values = _load_for_scaling(
                scaled, matrix, center, i, make_indices(column, COLUMNS), row_count, source.width
            )
            maxima = tl.maximum(maxima, tl.abs(values))
        exponent = tl.maximum(tl.max(maxima, 1).to(tl.int32, bitcast=True) >> 23, 15)  # biased by 127
        # A row's largest entry is scaled into [2^14, 2^15).
        scale = ((exponent - 14) << 23).to(tl.float32, bitcast=True)
        inverse = ((2 * 127 + 14 - exponent) << 23).to(tl.float32, bitcast=True)
        tl.store(get_vector_pointers(scaled.scales, padded_count, start, ROWS), scale)
    squares = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for column in range(0, PITCH, COLUMNS):
        k = make_indices(column, COLUMNS)
        values = load_centered(matrix, center, PITCH, i, k, row_count, source.width)
        if unscaled is not None:
            _store_rows(unscaled, start, k, values)
        if scaled is not None:
            if not scaled.IS_CENTERED:
                values = _load_for_scaling(scaled, matrix, center, i, k, row_count, source.width)
            values = _store_rows(scaled, start, k, values * inverse[:, None]) * scale[:, None]
        squares += values * values
    if norms is not None:
        padded_norms = tl.where(i < row_count, tl.sum(squares, 1), MASKED_DISTANCE / 2)
        tl.store(get_vector_pointers(norms, padded_count, start, ROWS), padded_norms)


class SplitRows(NamedTuple):
    norms: Tensor
    scaled: ScaledRows | None
    unscaled: SplitPrecisionMatrix | None  # centred, for gradients


def _allocate_planes(
    inputs: ConcatenatedInputs, dtype: torch.dtype, *, parts: int, product_length: int = MAX_PRODUCT_LENGTH.value
) -> SplitPrecisionMatrix:
    row_count = len(inputs.row_range)
    planes = inputs.allocate(parts, row_count, inputs.pitch, dtype=dtype)
    return SplitPrecisionMatrix(planes, row_count, *map(tl.constexpr, (inputs.pitch, parts, product_length)))


def _launch_split(
    inputs: ConcatenatedInputs,
    center: Tensor,
    *,
    norms: Tensor | None,
    scaled: ScaledRows | None,
    unscaled: SplitPrecisionMatrix | None,
) -> None:
    columns = min(inputs.pitch & -inputs.pitch, TILE_ELEMENTS // 2)  # a power of two that divides the pitch
    rows = TILE_ELEMENTS // columns
    launch_kernel(
        _split_rows_kernel, len(inputs.row_range) // rows, source=inputs.source, center=center, norms=norms,
        scaled=scaled, unscaled=unscaled, **inputs.launch_arguments, PITCH=inputs.pitch, ROWS=rows, COLUMNS=columns,
        num_warps=8,
    )  # fmt: skip


def split_rows(
    inputs: ConcatenatedInputs, center: Tensor, mixture: KernelMixture, *, for_statistics: bool, for_gradient: bool
) -> SplitRows:
    dtype, row_count = inputs.x.dtype, len(inputs.row_range)
    norms, scaled, unscaled = inputs.allocate(row_count), None, None
    if for_statistics:
        # No test follows a dot product, and a cubic triples its truncation, so its sums are shorter.
        length = MAX_PRODUCT_LENGTH.value // (1 if mixture.IS_RADIAL.value else 2)
        planes = _allocate_planes(inputs, torch.float16, parts=1 + (dtype is torch.float32), product_length=length)
        errors = build_error_model(dtype, inputs.pitch, is_singular=mixture.IS_SINGULAR.value)
        scaled = ScaledRows(*planes, inputs.allocate(row_count), norms, mixture.IS_RADIAL, *errors)
    if for_gradient:  # one bfloat16 plane would be three bits short of float16 inputs
        unscaled = _allocate_planes(inputs, torch.bfloat16, parts=1 if dtype is torch.bfloat16 else 2)
    _launch_split(inputs, center, norms=norms, scaled=scaled, unscaled=unscaled)
    return SplitRows(norms, scaled, unscaled)


def split_columns(inputs: ConcatenatedInputs, center: Tensor, *, parts: int) -> SplitPrecisionMatrix:
    """Return the planes of a matrix that is multiplied and whose rows have no distances."""
    planes = _allocate_planes(inputs, torch.bfloat16, parts=parts)
    _launch_split(inputs, center, norms=None, scaled=None, unscaled=planes)
    return planes
