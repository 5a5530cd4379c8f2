"""The kernel matrix's gradient. Its pair weights are the upstream gradient G, or G + Gᵀ for x against itself."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends import protocol
from pdavi_fast.backends.triton.elements import load_as, log2
from pdavi_fast.backends.triton.launch import declare_kernel, run_on_call_device
from pdavi_fast.backends.triton.launch_cache import reuse_compiled_kernels
from pdavi_fast.backends.triton.pairwise import blocks
from pdavi_fast.backends.triton.pairwise.block_product import BlockPlanes
from pdavi_fast.backends.triton.pairwise.cancellation import (
    MASKED_DISTANCE,
    find_inaccurate_gradients,
    has_inaccurate_gradient,
    has_valid_bandwidth,
    summarize_rows,
)
from pdavi_fast.backends.triton.pairwise.inputs import (
    ConcatenatedInputs,
    get_batch_index,
    get_padded_count,
    get_strides,
    split_large_batches,
)
from pdavi_fast.backends.triton.pairwise.layers import get_fixed_spec, prepare_layers, split_gradients
from pdavi_fast.backends.triton.pairwise.mixture import FIRST_CHAIN, load_parameter
from pdavi_fast.backends.triton.pairwise.pairs import PairFunctions, apply_mask, is_diagonal, make_pairs
from pdavi_fast.backends.triton.pairwise.split_precision import get_vector_pointers
from pdavi_fast.backends.triton.pairwise.tile_traversal import count_steps, locate_tile, store_test_result, store_tile
from pdavi_fast.backends.triton.pairwise.traversal import Traversal

SAVED_KERNEL_TILE = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "num_stages": 1, "maxnreg": 168}


class _UpstreamOperands(NamedTuple):
    grad: Tensor
    grad_batch_stride: int
    grad_row_stride: int
    grad_column_stride: int
    saved_kernel: Tensor | None  # contiguous
    row_count: int
    column_count: int
    first_column: int  # the index of y's first row, or 0 if IS_SYMMETRIC
    IS_SYMMETRIC: tl.constexpr
    IS_FLOAT64: tl.constexpr


@triton.jit
def _load_entries(operands, pairs, pointer, batch_stride, row_stride, column_stride):
    i, j = pairs.row_start + pairs.i, pairs.column_start - operands.first_column + pairs.j
    pointers = pointer + get_batch_index() * batch_stride + i.to(tl.int64) * row_stride + j.to(tl.int64) * column_stride
    mask = (i < operands.row_count) & (j < operands.column_count)
    return load_as(pointers, mask, tl.float64 if operands.IS_FLOAT64 else tl.float32)


@triton.jit
def _load_upstream(operands, pairs):
    grad, batch_stride = operands.grad, operands.grad_batch_stride
    upstream = _load_entries(operands, pairs, grad, batch_stride, operands.grad_row_stride, operands.grad_column_stride)
    if operands.IS_SYMMETRIC:
        upstream += _load_entries(
            operands, pairs, grad, batch_stride, operands.grad_column_stride, operands.grad_row_stride
        )
    return upstream


@triton.jit
def _load_saved_kernel(operands, pairs):
    batch_stride = tl.cast(operands.row_count, tl.int64) * operands.column_count
    return _load_entries(operands, pairs, operands.saved_kernel, batch_stride, operands.column_count, 1)


@triton.jit
def _compute_upstream_weights(operands, pairs, values, factor_products):
    weights = _load_upstream(operands, pairs)
    if operands.saved_kernel is not None:
        weights *= _load_saved_kernel(operands, pairs)
    return weights


@declare_kernel
def _compute_saved_kernel_tiles_kernel(
    operands, mixture, norms, planes, accumulators, x_count: tl.int64, y_count: tl.int64, SIDES: tl.constexpr,
    DIAGONAL: tl.constexpr, MIRRORED: tl.constexpr, REFINE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`compute_tiles_kernel` for one kernel 2^(-rate · D), whose coefficients are its values: it needs no product."""
    for step in range(count_steps(accumulators[0], REFINE, DIAGONAL, ROWS, COLUMNS)):
        row, column, is_selected = locate_tile(accumulators[0], step, REFINE, DIAGONAL, ROWS, COLUMNS)
        if is_selected:
            row_start, column_start = accumulators[0].row_start + row, accumulators[0].column_start + column
            i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
            pairs = make_pairs(row_start, i, column_start, j, x_count, y_count, 0)
            upstream, values = _load_upstream(operands, pairs), _load_saved_kernel(operands, pairs)
            coefficients = upstream * values
            if DIAGONAL:  # it adds no gradient, and its large coefficient would cause cancellation in the row sum
                coefficients = tl.where(is_diagonal(pairs), 0.0, coefficients)
            # Distances and norms are in units of 1 / rate.
            distances, rate = -log2(tl.maximum(values, 1e-37)), load_parameter(mixture, FIRST_CHAIN)
            padded_count = get_padded_count(x_count) + get_padded_count(y_count)
            row_norms = tl.load(get_vector_pointers(norms, padded_count, row_start, ROWS))
            row_norms = tl.minimum(row_norms * rate, MASKED_DISTANCE / 2)
            if REFINE:
                is_inaccurate = find_inaccurate_gradients(coefficients, distances, 2 * row_norms[:, None])
                coefficients = apply_mask(coefficients, is_inaccurate == 0)
            else:
                is_inaccurate = has_inaccurate_gradient(summarize_rows(coefficients, distances), row_norms)
                is_inaccurate &= has_valid_bandwidth(mixture)
            store_test_result(
                accumulators[0], accumulators[SIDES - 1], row, column, pairs, is_inaccurate, REFINE, DIAGONAL, MIRRORED,
                ROWS, COLUMNS,
            )  # fmt: skip
            store_tile(
                planes, accumulators[0], accumulators[SIDES - 1], row, column, coefficients, DIAGONAL, MIRRORED, 0, 1
            )


class _SavedKernelTraversal(Traversal):
    has_saved_kernel = True

    def get_tile_kernel(self, planes: BlockPlanes | None) -> tuple[Any, dict[str, Any]]:
        return _compute_saved_kernel_tiles_kernel, {
            **self.inputs.launch_arguments,
            **SAVED_KERNEL_TILE,
            "operands": self.arguments["operands"],
            "mixture": self.layer.mixture,
            "norms": self.layer.planes and self.layer.planes.norms,
            "planes": planes,
        }


@run_on_call_device
@split_large_batches
@reuse_compiled_kernels
def compute_kernel_matrix_backward(call: protocol.KernelMatrixBackward) -> protocol.PairGradients:
    outputs, inputs, is_symmetric = call.allocate_outputs(), ConcatenatedInputs(call.x, call.y), call.y is None
    if call.grad.numel() == 0 or inputs.width == 0:
        return protocol.PairGradients(*(side.zero_() for side in outputs))
    grad_x, grad_y = outputs
    pair_count = len(inputs.x_range) * len(inputs.y_range or inputs.x_range)
    if call.x.dtype is not inputs.accumulator_dtype and pair_count > blocks.get_block_size(inputs.batch_size) ** 2:
        grad_x, grad_y = (side.new_empty(side.shape, dtype=torch.float32) for side in outputs)  # to add up blocks
    layers = prepare_layers(
        [inputs],
        get_fixed_spec(call.kinds, call.sigmas),
        counts=[len(call.kinds)],
        across=not is_symmetric,
        gradients=split_gradients(grad_x, grad_y, [inputs.width]),
        needs_statistics=call.kernel is None,
    )
    operands = _UpstreamOperands(
        call.grad,
        *get_strides(call.grad),
        saved_kernel=None if call.kernel is None else call.kernel.contiguous(),
        row_count=call.grad.shape[-2],
        column_count=call.grad.shape[-1],
        first_column=0 if is_symmetric else inputs.y_range.start,
        IS_SYMMETRIC=tl.constexpr(is_symmetric),
        IS_FLOAT64=tl.constexpr(inputs.accumulator_dtype.itemsize == 8),
    )
    traversal_type = Traversal if call.kernel is None else _SavedKernelTraversal
    functions = PairFunctions(COMPUTE_WEIGHTS=_compute_upstream_weights)
    traversal_type(layers, functions, operands, is_symmetric=is_symmetric).run()
    return protocol.PairGradients(grad_x.to(call.x.dtype), grad_y.to(call.x.dtype))
