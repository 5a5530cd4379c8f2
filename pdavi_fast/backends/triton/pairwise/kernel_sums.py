"""Kernel matrices times columns of values, and the rows' gradients of such sums."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends import protocol
from pdavi_fast.backends.triton.elements import make_indices
from pdavi_fast.backends.triton.launch import declare_kernel, launch_kernel, run_on_call_device
from pdavi_fast.backends.triton.launch_cache import reuse_compiled_kernels
from pdavi_fast.backends.triton.pairwise.accumulators import get_side_arguments
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_matrix_from, split_large_batches
from pdavi_fast.backends.triton.pairwise.layers import (
    Columns,
    get_fixed_spec,
    prepare_columns,
    prepare_layers,
    rotate_layers,
    split_gradients,
    split_inputs,
)
from pdavi_fast.backends.triton.pairwise.mixture import compute_joint_value_at_zero
from pdavi_fast.backends.triton.pairwise.pairs import PairFunctions, subtract_shift
from pdavi_fast.backends.triton.pairwise.reduction import (
    ROWS,
    get_output_rows,
    get_reduction_tile,
    locate_reduction_tile,
    reduce_pieces,
    sum_pieces,
)
from pdavi_fast.backends.triton.pairwise.split_precision import load_centered
from pdavi_fast.backends.triton.pairwise.traversal import Traversal
from pdavi_fast.kernel_spec import KernelSpec


class _FormOperands(NamedTuple):
    DIAGONAL_VALUE: tl.constexpr


@triton.jit
def _get_kernel_tile(operands, pairs, values):
    return (values.earlier * values.last,)


@triton.jit
def _get_shifted_kernel_tile(operands, pairs, values):
    shift = values.earlier_shift * values.last_shift
    return (subtract_shift(values.earlier * values.last, shift, pairs, operands.DIAGONAL_VALUE),)


@triton.jit
def _compute_factor_weights(operands, pairs, values, factor_products):
    return factor_products * values.earlier


def _get_padded_band(inputs: ConcatenatedInputs, band: Sequence[int]) -> range:
    first, end = (row if row < inputs.x_count else row - inputs.x_count + inputs.x_range.stop for row in band)
    return range(first, end)


@run_on_call_device
@split_large_batches
@reuse_compiled_kernels
def compute_kernel_product(call: protocol.KernelProduct) -> protocol.KernelSumOutputs:
    outputs, spec = call.allocate_outputs(), KernelSpec(call.kinds, call.scales, call.relative)
    inputs = ConcatenatedInputs(call.x, call.y)
    layers = prepare_layers([inputs], spec, counts=[len(call.kinds)], across=True, sigmas=outputs.sigmas)
    unused_rows = call.values[..., :1, :].expand(outputs.sums.shape)
    values = prepare_columns(layers[0], unused_rows, call.values, allows_one_part=True)
    functions = PairFunctions(MAP_VALUES=_get_kernel_tile)
    traversal = Traversal(layers, functions, None, is_symmetric=False, right=values, two_levels=True)
    for x_side, _ in traversal.split_into_blocks():
        reduce_pieces(values.inputs, traversal.compute_block((x_side,)), get_output_rows(outputs.sums, outputs.sums))
    return outputs


@declare_kernel
def _contract_forms_kernel(
    accumulators, values, center, partial_sums, x_count: tl.int64, y_count: tl.int64, pitch, SIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """partial_sums[tile of rows] = Σᵢ vᵢ (K v)ᵢ"""
    row, k = locate_reduction_tile(pitch, COLUMNS)
    pointers, sums = partial_sums + row.to(tl.int64) // ROWS * pitch + k, tl.full((COLUMNS,), 0, tl.float64)
    for side in tl.static_range(SIDES):
        if (row >= 0) & (row < accumulators[side].row_count):
            matrix, row_count = get_matrix_from(values, accumulators[side].row_start + row, x_count, y_count)
            i = make_indices(0, ROWS)
            terms = sum_pieces(accumulators[side], row, k, pitch)
            terms *= load_centered(matrix, center, pitch, i, k, row_count, values.width)
            sums = tl.sum(tl.where((i < row_count)[:, None], terms, 0.0).to(tl.float64), 0)
        row -= accumulators[side].row_count
    tl.store(pointers, sums)


def _sum_column_forms(traversal: Traversal, values: Columns) -> Tensor:
    inputs = values.inputs
    sums = inputs.x.new_zeros(inputs.pitch, dtype=torch.float64)
    for block in traversal.split_into_blocks():
        accumulators = traversal.compute_block(block)
        program_count, columns = get_reduction_tile(inputs, accumulators)
        partial_sums = sums.new_empty(program_count * columns // inputs.pitch, inputs.pitch)
        launch_kernel(
            _contract_forms_kernel, program_count, **get_side_arguments(accumulators), values=inputs.source,
            center=values.center, partial_sums=partial_sums, **inputs.launch_arguments, pitch=inputs.pitch,
            COLUMNS=columns,
        )  # fmt: skip
        sums += partial_sums.sum(0)
    return sums[: inputs.width]


def _sum_cross_forms(traversal: Traversal, values: Columns, call: protocol.KernelForms) -> Tensor:
    products = call.values.new_zeros(call.values.shape, dtype=values.inputs.accumulator_dtype)
    outputs = get_output_rows(products, products[len(call.x) :])
    for block in traversal.split_into_blocks():
        reduce_pieces(values.inputs, traversal.compute_block(block), outputs)
    columns = call.values.double()
    return (columns - call.center if call.center else columns).T @ products.double()


@run_on_call_device
@reuse_compiled_kernels
def compute_kernel_forms(call: protocol.KernelForms) -> protocol.KernelSumOutputs:
    outputs, spec = call.allocate_outputs(), KernelSpec(call.kinds, call.scales, call.relative)
    layer_inputs, x_count = split_inputs(call.x, call.y, call.widths), len(call.x)
    layers = prepare_layers(
        layer_inputs, spec, counts=call.counts, across=False, sigmas=outputs.sigmas, needs_shift=True
    )
    values = prepare_columns(
        layers[0], call.values[:x_count], call.values[x_count:], center=call.center, allows_one_part=True
    )
    traversal = Traversal(
        layers,
        PairFunctions(MAP_VALUES=_get_shifted_kernel_tile),
        _FormOperands(tl.constexpr(math.prod(layer.mixture.DIAGONAL_VALUE.value for layer in layers))),
        is_symmetric=True,
        with_diagonal=call.biased,
        band=_get_padded_band(layer_inputs[0], call.band),
        right=values,
        two_levels=call.cross,  # in one column's form, the truncation cancels between the rows
    )
    sums = _sum_cross_forms(traversal, values, call) if call.cross else _sum_column_forms(traversal, values)
    if call.biased and not call.cross and call.band[1] - call.band[0] == len(call.values):
        square_sums = (call.values.to(outputs.sums.dtype) - call.center).square_().sum(0, dtype=torch.float64)
        shift = math.prod((layer.get_shift() for layer in layers[1:]), start=layers[0].get_shift())
        magnitude = shift.abs().clamp_min_(compute_joint_value_at_zero(call.kinds, call.counts))
        floors = protocol.compute_mmd_noise_floor(magnitude, square_sums, torch.finfo(outputs.sums.dtype).eps)
        sums.masked_fill_(sums < floors, 0)
    outputs.sums.copy_(sums)
    return outputs


@run_on_call_device
@split_large_batches
@reuse_compiled_kernels
def compute_kernel_sum_backward(call: protocol.KernelSumBackward) -> protocol.PairGradients:
    layer_inputs, is_symmetric = split_inputs(call.x, call.y, call.widths), bool(call.band)
    x_count, dtype = layer_inputs[0].x_count, layer_inputs[0].accumulator_dtype
    grad_x, grad_y = (side.new_zeros(side.shape, dtype=dtype) for side in (call.x, call.y))
    layers = prepare_layers(
        layer_inputs,
        get_fixed_spec(call.kinds, call.sigmas),
        counts=call.counts,
        across=not is_symmetric,
        gradients=split_gradients(grad_x, grad_y, call.widths),
    )
    if is_symmetric:
        left, right = (prepare_columns(layers[0], side[:x_count], side[x_count:]) for side in (call.left, call.right))
    else:  # one matrix, whose rows of x are multiplied by its rows of y
        left = right = prepare_columns(layers[0], call.left.to(dtype), call.right.to(dtype))
    for rotated in rotate_layers(layers):
        if rotated[-1].gradients:
            Traversal(
                rotated,
                PairFunctions(COMPUTE_WEIGHTS=_compute_factor_weights),
                None,
                is_symmetric=is_symmetric,
                with_diagonal=call.biased,
                band=_get_padded_band(layer_inputs[0], call.band) if is_symmetric else None,
                left=left,
                right=right,
            ).run(gradient_factor=2.0 if is_symmetric else 1.0)  # row i is in (i, j) and in (j, i)
    return protocol.PairGradients(grad_x.to(call.x.dtype), grad_y.to(call.x.dtype))
