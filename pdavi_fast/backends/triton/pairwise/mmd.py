"""MMD and JMMD with their gradients."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import math

import torch
import triton.language as tl

from pdavi_fast.backends import protocol
from pdavi_fast.backends.triton.elements import make_indices
from pdavi_fast.backends.triton.launch import declare_kernel, launch_kernel, run_on_call_device
from pdavi_fast.backends.triton.launch_cache import reuse_compiled_kernels
from pdavi_fast.backends.triton.pairwise.inputs import get_batch_index, split_large_batches
from pdavi_fast.backends.triton.pairwise.layers import prepare_layers, rotate_layers, split_gradients, split_inputs
from pdavi_fast.backends.triton.pairwise.mixture import SHIFT, compute_joint_value_at_zero, load_parameter
from pdavi_fast.backends.triton.pairwise.mmd_streaming import StreamingMmdTraversal, can_stream
from pdavi_fast.backends.triton.pairwise.mmd_weights import compute_mmd_weights, normalize_weights, sum_mmd_values
from pdavi_fast.backends.triton.pairwise.pairs import PairFunctions
from pdavi_fast.backends.triton.pairwise.traversal import Traversal
from pdavi_fast.kernel_spec import KernelSpec

CHUNK = tl.constexpr(4096)


@declare_kernel
def _finalize_mmd_kernel(
    result, partial_sums, partial_sum_count: tl.int64, mixtures, weights, x_count: tl.int64, y_count: tl.int64,
    unbiased: tl.int64, diagonal_value: tl.float64, value_at_zero: tl.float64, noise: tl.float64,
    noise_per_square: tl.float64, offset: tl.float64, LAYER_COUNT: tl.constexpr,
):  # fmt: skip
    batch, sums = get_batch_index(), tl.full((CHUNK,), 0, tl.float64)
    for start in range(0, partial_sum_count, CHUNK):
        index = make_indices(start, CHUNK)
        sums += tl.load(partial_sums + batch * partial_sum_count + index, index < partial_sum_count, 0.0)
    n, m = x_count.to(tl.float64), y_count.to(tl.float64)
    value, shift = tl.sum(sums) / (n * m), 1.0
    for layer in tl.static_range(LAYER_COUNT):
        shift *= load_parameter(mixtures[layer], SHIFT)
    if unbiased == 0:
        square_sum = 1 / n + 1 / m
        if weights.square_sums is not None:
            square_sum = tl.load(weights.square_sums + 2 * batch) + tl.load(weights.square_sums + 2 * batch + 1)
        value += square_sum * diagonal_value
        magnitude = tl.maximum(tl.abs(shift).to(tl.float64), tl.full((), value_at_zero, tl.float64))
        value = tl.where(value < magnitude * (square_sum * noise_per_square + noise), 0.0, value)
    elif weights.square_sums is None:  # restore what `sum_mmd_rows` subtracted on the diagonal
        value += shift * (1 / (n - 1) + 1 / (m - 1))
    tl.store(result + batch, value + offset)


@run_on_call_device
@split_large_batches
@reuse_compiled_kernels
def compute_mmd(call: protocol.Mmd) -> protocol.MmdOutputs:
    outputs, layer_inputs = call.allocate_outputs(), split_inputs(call.x, call.y, call.widths)
    inputs, gradients = layer_inputs[0], None
    if call.with_gradient:
        grad_x, grad_y = outputs.gradient.split([inputs.x_count, inputs.y_count], -2)
        gradients = split_gradients(grad_x, grad_y, call.widths)
    spec = KernelSpec(call.kinds, call.scales, call.relative)
    layers = prepare_layers(
        layer_inputs,
        spec,
        counts=call.counts,
        across=False,
        sigmas=outputs.sigmas,
        gradients=gradients,
        needs_shift=True,
    )
    weights = normalize_weights(inputs, call.x_weight, call.y_weight, unbiased=call.unbiased)
    traversal_type, partial_sums = StreamingMmdTraversal if can_stream(layers) else Traversal, inputs.x
    for index, rotated in enumerate(rotate_layers(layers)):
        has_value, has_gradient = index == 0, rotated[-1].gradients is not None
        if has_value or has_gradient:
            functions = PairFunctions(
                COMPUTE_WEIGHTS=compute_mmd_weights if has_gradient else None,
                SUM_VALUES=sum_mmd_values if has_value else None,
            )
            traversal = traversal_type(
                rotated, functions, weights, is_symmetric=True, with_diagonal=not call.unbiased, scalar_count=has_value
            )
            traversal.run(gradient_factor=2 / (inputs.x_count * inputs.y_count))  # row i is in (i, j) and in (j, i)
            partial_sums = partial_sums if traversal.partial_sums is None else traversal.partial_sums
    epsilon = torch.finfo(inputs.accumulator_dtype).eps
    floors = [protocol.compute_mmd_noise_floor(1, square_sum, epsilon) for square_sum in (0, 1)]  # it is linear in both
    launch_kernel(
        _finalize_mmd_kernel, 1, result=outputs.value, partial_sums=partial_sums, weights=weights,
        partial_sum_count=partial_sums.shape[1], mixtures=tuple(layer.mixture for layer in layers),
        **inputs.launch_arguments, LAYER_COUNT=len(layers),
        unbiased=int(call.unbiased), diagonal_value=math.prod(layer.mixture.DIAGONAL_VALUE.value for layer in layers),
        value_at_zero=compute_joint_value_at_zero(call.kinds, call.counts), noise=floors[0],
        noise_per_square=floors[1] - floors[0], offset=float(call.offset), num_warps=8,
    )  # fmt: skip
    return outputs
