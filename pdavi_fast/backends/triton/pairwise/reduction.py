"""Adds the pieces of a block's accumulators to the output rows."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.elements import load_matrix_tile, make_indices
from pdavi_fast.backends.triton.launch import declare_kernel, launch_kernel
from pdavi_fast.backends.triton.pairwise.accumulators import (
    Accumulator,
    count_groups,
    get_products_pointer,
    get_side_arguments,
    get_sums_pointer,
)
from pdavi_fast.backends.triton.pairwise.inputs import (
    ConcatenatedInputs,
    get_batch_index,
    get_matrix_from,
    get_strides,
    locate_row,
)
from pdavi_fast.backends.triton.pairwise.mixture import COEFFICIENT_SCALE, KernelMixture, load_parameter
from pdavi_fast.backends.triton.pairwise.split_precision import load_center, load_centered

ROWS, MAX_COLUMNS, GROUPS = tl.constexpr(16), 128, tl.constexpr(128)


class OutputRows(NamedTuple):
    """An output row for each row of x and of y, with contiguous columns."""

    x: Tensor
    y: Tensor
    x_batch_stride: int
    y_batch_stride: int
    row_stride: int


def get_output_rows(x: Tensor, y: Tensor) -> OutputRows:
    """`x` and `y` must have the same row stride."""
    return OutputRows(x, y, get_strides(x)[0], get_strides(y)[0], x.stride(-2))


def get_reduction_tile(inputs: ConcatenatedInputs, accumulators: tuple[Accumulator, ...]) -> tuple[int, int]:
    """Return the number of tiles that cover the accumulators' rows, and their width."""
    columns = min(inputs.pitch, MAX_COLUMNS)
    return sum(side.row_count for side in accumulators) // ROWS.value * (inputs.pitch // columns), columns


@triton.jit
def locate_reduction_tile(pitch, COLUMNS: tl.constexpr):
    """Return this program's first row, counted through both sides, and its features."""
    tiles_per_row = pitch // COLUMNS
    return tl.program_id(0) // tiles_per_row * ROWS, make_indices(tl.program_id(0) % tiles_per_row * COLUMNS, COLUMNS)


@triton.jit
def sum_pieces(accumulator, row, k, pitch):
    total = tl.full((ROWS, k.shape[0]), 0, accumulator.products.dtype.element_ty)
    for piece in tl.range(0, tl.cdiv(accumulator.column_count, accumulator.piece_size), loop_unroll_factor=4):
        total += tl.load(
            get_products_pointer(accumulator, piece, row, pitch) + make_indices(0, ROWS)[:, None] * pitch + k[None, :]
        )
    return total


@triton.jit
def _sum_coefficients(accumulator, row):
    matrix, group_count = (
        (get_sums_pointer(accumulator, 0, 0, 0, 1), accumulator.row_count, 1),
        count_groups(accumulator),
    )
    sums = tl.full((GROUPS, ROWS), 0, tl.float32)
    for start in tl.range(0, group_count, GROUPS, loop_unroll_factor=2):
        sums += load_matrix_tile(
            matrix, make_indices(start, GROUPS), make_indices(row, ROWS), group_count, accumulator.row_count, tl.float32
        )
    return tl.sum(sums, 0)[:, None]


@triton.jit
def _reduce_tile(accumulator, row, k, source, center, mixture, factor, outputs, x_count, y_count, pitch):
    ACC_DTYPE: tl.constexpr = accumulator.products.dtype.element_ty
    is_in_y, index, row_count = locate_row(accumulator.row_start + row, x_count, y_count)
    if row_count > 0:
        i, total = make_indices(0, ROWS), sum_pieces(accumulator, row, k, pitch)
        if accumulator.sums is not None:  # the products are of centred rows
            if mixture.IS_RADIAL:
                matrix = get_matrix_from(source, accumulator.row_start + row, x_count, y_count)[0]
                offsets = -load_centered(matrix, center, pitch, i, k, row_count, source.width)
            else:
                offsets = load_center(center, pitch, k)
            total += _sum_coefficients(accumulator, row) * offsets
        if factor is not None:  # either factor alone may be outside float32's range
            total = (total.to(tl.float64) * (factor * load_parameter(mixture, COEFFICIENT_SCALE))).to(ACC_DTYPE)
        pointers = outputs.y if is_in_y else outputs.x
        pointers += get_batch_index() * tl.where(is_in_y, outputs.y_batch_stride, outputs.x_batch_stride)
        pointers += (index + i)[:, None] * outputs.row_stride + k[None, :]
        is_inside = (i < row_count)[:, None] & (k < source.width)[None, :]
        total += tl.load(pointers, is_inside & (accumulator.accumulated_count > 0), 0.0).to(ACC_DTYPE)
        tl.debug_barrier()  # every thread has read what another may overwrite
        tl.store(pointers, total, is_inside)


@declare_kernel
def _reduce_pieces_kernel(
    accumulators, source, center, mixture, factor_tensor, factor_number: tl.float64, outputs, x_count: tl.int64,
    y_count: tl.int64, pitch, SIDES: tl.constexpr, COLUMNS: tl.constexpr, IS_GRADIENT: tl.constexpr,
):  # fmt: skip
    row, k = locate_reduction_tile(pitch, COLUMNS)
    factor = None
    if IS_GRADIENT:
        factor = tl.full((), factor_number, tl.float64) if factor_tensor is None else tl.load(factor_tensor)
    for side in tl.static_range(SIDES):
        if (row >= 0) & (row < accumulators[side].row_count):
            _reduce_tile(accumulators[side], row, k, source, center, mixture, factor, outputs, x_count, y_count, pitch)
        row -= accumulators[side].row_count


def reduce_pieces(
    inputs: ConcatenatedInputs,
    accumulators: tuple[Accumulator, ...],
    outputs: OutputRows,
    *,
    center: Tensor | None = None,
    mixture: KernelMixture | None = None,
    factor: float | Tensor = 1.0,
) -> None:
    """Add the accumulators' products to `outputs`.

    For a gradient, `center` is the planes' centre, and the sums are multiplied by `mixture`'s coefficient scale and by
    `factor`, a number or a float64 tensor of one element.
    """
    program_count, columns = get_reduction_tile(inputs, accumulators)
    factor_tensor, factor_number = (factor, 1.0) if isinstance(factor, Tensor) else (None, factor)
    launch_kernel(
        _reduce_pieces_kernel, program_count, **get_side_arguments(accumulators), source=inputs.source, center=center,
        mixture=mixture, factor_tensor=factor_tensor, factor_number=factor_number, outputs=outputs,
        **inputs.launch_arguments, pitch=inputs.pitch, COLUMNS=columns, IS_GRADIENT=mixture is not None,
    )  # fmt: skip
