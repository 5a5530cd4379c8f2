"""The kernel matrix."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends import protocol
from pdavi_fast.backends.triton.elements import load_as
from pdavi_fast.backends.triton.launch import is_hopper, run_on_call_device
from pdavi_fast.backends.triton.launch_cache import reuse_compiled_kernels
from pdavi_fast.backends.triton.pairwise.blocks import BlockSide
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_batch_index, split_large_batches
from pdavi_fast.backends.triton.pairwise.layers import prepare_layers
from pdavi_fast.backends.triton.pairwise.pairs import PairFunctions
from pdavi_fast.backends.triton.pairwise.traversal import TILE, Traversal
from pdavi_fast.kernel_spec import KernelSpec

SQUARE_SIZE = tl.constexpr(64)


class _MatrixOperands(NamedTuple):
    result: Tensor  # (batch size, row_count, column_count)
    row_count: int
    column_count: int
    first_column: int  # the index of y's first row, or 0 if IS_SYMMETRIC
    IS_SYMMETRIC: tl.constexpr
    DIAGONAL_VALUE: tl.constexpr
    HAS_LONG_OFFSETS: tl.constexpr  # within a tile


@triton.jit
def _get_pointers(operands, row, i, column, j):
    if operands.HAS_LONG_OFFSETS:
        i = i.to(tl.int64)
    start = (get_batch_index() * operands.row_count + row) * operands.column_count + column
    return operands.result + start + (i * operands.column_count + j)


@triton.jit
def _store_upper_triangle(operands, values, mask, row, i, column, j):
    """Store the entries on and above the diagonal in both triangles."""
    values = tl.where(i + (row - column) == j, values + operands.DIAGONAL_VALUE, values)
    values, mask = values.to(operands.result.dtype.element_ty), mask & (i + (row - column) <= j)
    tl.store(_get_pointers(operands, row, i, column, j), values, mask)
    tl.store(_get_pointers(operands, column, j, row, i), values, mask)


@triton.jit
def _symmetrize_square(operands, start, SIZE: tl.constexpr):
    """Complete a square on the diagonal from memory, since masks by element would make the whole tile spill."""
    i, j = tl.arange(0, SQUARE_SIZE)[:, None], tl.arange(0, SQUARE_SIZE)[None, :]
    for row in range(start, start + SIZE, SQUARE_SIZE):
        for column in range(row, start + SIZE, SQUARE_SIZE):
            mask = (i < operands.row_count - row) & (j < operands.column_count - column)
            tl.debug_barrier()  # other threads have stored these entries
            values = load_as(_get_pointers(operands, row, i, column, j), mask, tl.float32)
            tl.debug_barrier()  # every thread has read what another may overwrite
            _store_upper_triangle(operands, values, mask, row, i, column, j)


@triton.jit
def _store_matrix_tile(operands, pairs, values, is_included):
    """If IS_SYMMETRIC, only the upper triangle's values are kept, which makes the matrix exactly symmetric."""
    row, column, i, j = pairs.row_start, pairs.column_start - operands.first_column, pairs.i, pairs.j
    mask = (i < operands.row_count - row) & (j < operands.column_count - column)
    entries = values.last.to(operands.result.dtype.element_ty)
    if not operands.IS_SYMMETRIC:
        tl.store(
            _get_pointers(operands, row, i, column, j), entries, mask if is_included is None else mask & is_included
        )
    elif is_included is not None:
        _store_upper_triangle(operands, values.last, mask & is_included, row, i, column, j)
    else:
        tl.store(_get_pointers(operands, row, i, column, j), entries, mask & (i < column + j.numel - row))
        if row < column:
            tl.store(_get_pointers(operands, column, j, row, i), entries, mask & (i < column - row))
        if column < row + i.numel:
            _symmetrize_square(operands, column, j.numel)


class _MatrixTraversal(Traversal):
    def get_tile(self) -> dict[str, int]:
        """Two planes of 128 columns leave no registers for a sum in two levels, nor for operands, but on Hopper."""
        scaled: Any = self.layer.planes and self.layer.planes.scaled
        is_short = scaled.PITCH.value <= scaled.PRODUCT_LENGTH.value
        return TILE | {"COLUMNS": 128} if scaled.PARTS.value == 1 or (is_short and is_hopper()) else TILE


@run_on_call_device
@split_large_batches
@reuse_compiled_kernels
def compute_kernel_matrix(call: protocol.KernelMatrix) -> protocol.KernelMatrixOutputs:
    outputs, inputs, is_symmetric = call.allocate_outputs(), ConcatenatedInputs(call.x, call.y), call.y is None
    spec = KernelSpec(call.kinds, call.scales, call.relative)
    layers = prepare_layers([inputs], spec, counts=[len(call.kinds)], across=not is_symmetric, sigmas=outputs.sigmas)
    if outputs.kernel.numel() == 0:
        return outputs
    columns, (row_count, column_count) = inputs.x_range if is_symmetric else inputs.y_range, outputs.kernel.shape[-2:]
    operands = _MatrixOperands(
        result=outputs.kernel,
        row_count=row_count,
        column_count=column_count,
        first_column=columns.start,
        IS_SYMMETRIC=tl.constexpr(is_symmetric),
        DIAGONAL_VALUE=layers[0].mixture.DIAGONAL_VALUE,
        HAS_LONG_OFFSETS=tl.constexpr(column_count >= 1 << 18),
    )
    functions = PairFunctions(STORE_VALUES=_store_matrix_tile)
    traversal = _MatrixTraversal(layers, functions, operands, is_symmetric=is_symmetric)
    traversal.compute_block((BlockSide(inputs.x_range, columns, accumulated_count=0),))
    return outputs
