"""The sums of HSIC and CKA, and their gradient: x and y are two layers over the same rows."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends import protocol
from pdavi_fast.backends.triton.elements import make_indices
from pdavi_fast.backends.triton.launch import count_tiles, declare_kernel, launch_kernel, run_on_call_device
from pdavi_fast.backends.triton.launch_cache import reuse_compiled_kernels
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs
from pdavi_fast.backends.triton.pairwise.layers import Layer, get_fixed_spec, prepare_layers
from pdavi_fast.backends.triton.pairwise.pairs import PairFunctions, apply_mask, subtract_shift, sum_columns
from pdavi_fast.backends.triton.pairwise.reduction import get_output_rows
from pdavi_fast.backends.triton.pairwise.traversal import Traversal
from pdavi_fast.kernel_spec import KernelSpec

CHUNK = tl.constexpr(1024)


class _SumOperands(NamedTuple):
    X_DIAGONAL_VALUE: tl.constexpr
    Y_DIAGONAL_VALUE: tl.constexpr


class _WeightOperands(NamedTuple):
    """One side's weights, divided by a factor that brings them near 1."""

    parameters: Tensor  # (4,): the mixing of the other side's kernel and of this side's, then their shifts
    offsets: Tensor  # (padded rows,)


@triton.jit
def _get_shifted_tiles(operands, pairs, values):
    return (
        subtract_shift(values.earlier, values.earlier_shift, pairs, operands.X_DIAGONAL_VALUE),
        subtract_shift(values.last, values.last_shift, pairs, operands.Y_DIAGONAL_VALUE),
    )


@triton.jit
def _sum_tile_product(first, second, units, pairs):
    """The product is taken in `units` near each factor's size, so that it stays in float32's range."""
    sums = sum_columns((first * (1 / units[0])) * (second * (1 / units[1])), pairs)
    return tl.sum(sums.to(tl.float64)) * units[0] * units[1]


@triton.jit
def _choose_unit(shift, DIAGONAL_VALUE: tl.constexpr):
    return tl.maximum(tl.abs(shift), DIAGONAL_VALUE + 1e-30)


@triton.jit
def _sum_tile_products(operands, pairs, values, is_included):
    x_tile, y_tile = _get_shifted_tiles(operands, pairs, values)
    x_tile, y_tile = apply_mask(x_tile, is_included), apply_mask(y_tile, is_included)
    x_unit = _choose_unit(values.earlier_shift, operands.X_DIAGONAL_VALUE)
    y_unit = _choose_unit(values.last_shift, operands.Y_DIAGONAL_VALUE)
    return (
        _sum_tile_product(x_tile, y_tile, (x_unit, y_unit), pairs),
        _sum_tile_product(x_tile, x_tile, (x_unit, x_unit), pairs),
        _sum_tile_product(y_tile, y_tile, (y_unit, y_unit), pairs),
    )


@run_on_call_device
@reuse_compiled_kernels
def compute_paired_kernel_sums(call: protocol.PairedKernelSums) -> protocol.PairedKernelSumsOutputs:
    outputs, spec = call.allocate_outputs(), KernelSpec(call.kinds, call.scales, call.relative)
    layer_inputs = [ConcatenatedInputs(side, None) for side in (call.x, call.y)]
    layers = prepare_layers(
        layer_inputs, spec, counts=call.counts, across=False, sigmas=outputs.sigmas, needs_shift=True
    )
    traversal = Traversal(
        layers,
        PairFunctions(MAP_VALUES=_get_shifted_tiles, SUM_VALUES=_sum_tile_products),
        _SumOperands(*(layer.mixture.DIAGONAL_VALUE for layer in layers)),
        is_symmetric=True,
        with_diagonal=call.biased,
        scalar_count=3,
        row_sum_count=2,
    )
    for block in traversal.split_into_blocks():
        for side, accumulator in zip(block, traversal.compute_block(block), strict=True):
            assert accumulator.sums is not None
            row_sums = outputs.row_sums[:, side.rows.start : side.rows.stop]
            group_sums = accumulator.sums[0, :, :, : row_sums.shape[1]]
            if side.accumulated_count:
                row_sums += group_sums.sum(1, dtype=torch.float64)
            else:
                torch.sum(group_sums, 1, dtype=torch.float64, out=row_sums)
    assert traversal.partial_sums is not None
    torch.sum(traversal.partial_sums[0], 0, out=outputs.products)
    outputs.shifts.copy_(torch.cat([layer.get_shift() for layer in layers]))
    return outputs


@declare_kernel
def _scale_weights_kernel(
    operands, factor, mixing, offsets, shifts, row_count: tl.int64, padded_count: tl.int64, side: tl.int64
):
    layers = (tl.arange(0, 2) + 1 + side) % 2  # the other side, then this one
    weights, layer_shifts = tl.load(mixing + 2 * side + layers), tl.load(shifts + layers)
    size = tl.sum(tl.abs(weights) * tl.maximum(tl.abs(layer_shifts), 1.0))
    size = tl.where(size == 0, 1.0, size)
    i = make_indices(tl.program_id(0) * CHUNK, CHUNK)
    tl.store(operands.offsets + i, tl.load(offsets + side * row_count + i, i < row_count, 0.0) / size, i < padded_count)
    if tl.program_id(0) == 0:
        tl.store(operands.parameters + tl.arange(0, 2), weights / size)
        tl.store(operands.parameters + 2 + tl.arange(0, 2), layer_shifts)
        tl.store(factor, 2 * size)  # row i is in (i, j) and in (j, i)


@triton.jit
def _compute_centered_weights(operands, pairs, values, factor_products):
    parameters, offsets = operands.parameters, operands.offsets
    weights = (values.earlier - tl.load(parameters + 2)) * tl.load(parameters) - tl.load(
        offsets + pairs.row_start + pairs.i
    )
    weights += (values.last - tl.load(parameters + 3)) * tl.load(parameters + 1)
    return weights - tl.load(offsets + pairs.column_start + pairs.j)


def _add_side_gradient(call: protocol.PairedKernelSumsBackward, layers: list[Layer], side: int) -> None:
    inputs = layers[side].inputs
    padded_count = len(inputs.row_range)
    operands = _WeightOperands(inputs.allocate(4), inputs.allocate(padded_count))
    factor = inputs.allocate(dtype=torch.float64)
    launch_kernel(
        _scale_weights_kernel, count_tiles(padded_count, CHUNK.value), operands=operands, factor=factor,
        mixing=call.mixing, offsets=call.offsets, shifts=call.shifts, row_count=inputs.x_count,
        padded_count=padded_count, side=side,
    )  # fmt: skip
    functions = PairFunctions(COMPUTE_WEIGHTS=_compute_centered_weights)
    traversal = Traversal(
        [layers[1 - side], layers[side]], functions, operands, is_symmetric=True, with_diagonal=call.biased
    )
    traversal.run(gradient_factor=factor)


@run_on_call_device
@reuse_compiled_kernels
def compute_paired_kernel_sums_backward(call: protocol.PairedKernelSumsBackward) -> protocol.PairGradients:
    layer_inputs = [ConcatenatedInputs(side, None) for side in (call.x, call.y)]
    dtype = layer_inputs[0].accumulator_dtype
    gradients = [
        side if side.dtype is dtype else torch.empty_like(side, dtype=dtype) for side in call.allocate_outputs()
    ]
    layers = prepare_layers(
        layer_inputs,
        get_fixed_spec(call.kinds, call.sigmas),
        counts=call.counts,
        across=False,
        gradients=[get_output_rows(side, side) if len(side) else None for side in gradients],
    )
    for side, layer in enumerate(layers):
        if layer.gradients:
            _add_side_gradient(call, layers, side)
    return protocol.PairGradients(*(side.to(call.x.dtype) for side in gradients))
