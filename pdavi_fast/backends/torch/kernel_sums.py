"""Products and quadratic forms of a kernel matrix with columns of values."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.blocks import disable_autograd
from pdavi_fast.backends.protocol import (
    KernelForms,
    KernelProduct,
    KernelSumBackward,
    KernelSumOutputs,
    KernelSumSigmaGradients,
    PairGradients,
    compute_mmd_noise_floor,
)
from pdavi_fast.backends.torch.traversal import KernelBlock, KernelTraversal


@disable_autograd
def compute_kernel_product(call: KernelProduct) -> KernelSumOutputs:
    traversal = KernelTraversal(call.x, call.y, call.kinds, call.scales, call.relative)
    values, outputs = call.values.to(traversal.dtype), call.allocate_outputs()
    for block in traversal.iterate_blocks():
        outputs.sums[..., block.rows, :] = block.kernel @ values
    outputs.sigmas.copy_(traversal.sigmas)
    return outputs


@disable_autograd
def compute_kernel_forms(call: KernelForms) -> KernelSumOutputs:
    pooled, outputs = torch.cat([call.x, call.y]), call.allocate_outputs()
    traversal = KernelTraversal(
        pooled, None, call.kinds, call.scales, call.relative, widths=call.widths, counts=call.counts
    )
    values, shift = call.values.to(traversal.dtype, copy=True).sub_(call.center), traversal.compute_shift()
    sums = values.new_zeros(outputs.sums.shape)
    for block in traversal.iterate_blocks(call.band):
        products = reference.fold_upper_triangle(block.kernel - shift, call.biased) @ values[block.columns]
        sums += values[block.rows].T @ products if call.cross else products.mul_(values[block.rows]).sum(0)
    if call.cross:
        sums = (sums + sums.T) / 2
    elif call.biased and call.band[1] - call.band[0] == len(values):
        square_sums, epsilon = values.square_().sum(0), torch.finfo(outputs.sums.dtype).eps
        sums.masked_fill_(sums < compute_mmd_noise_floor(traversal.compute_magnitude(), square_sums, epsilon), 0)
    outputs.sums.copy_(sums)
    outputs.sigmas.copy_(traversal.sigmas)
    return outputs


def _build_backward_traversal(call: KernelSumBackward | KernelSumSigmaGradients) -> KernelTraversal:
    x, y = (torch.cat([call.x, call.y]), None) if call.band else (call.x, call.y)
    return KernelTraversal(x, y, call.kinds, call.sigmas, widths=call.widths, counts=call.counts)


def _iterate_weighted_blocks(
    call: KernelSumBackward | KernelSumSigmaGradients, traversal: KernelTraversal
) -> Iterator[tuple[KernelBlock, Tensor]]:
    """Yield each block with the weights of its pairs."""
    left, right = call.left.to(traversal.dtype), call.right.to(traversal.dtype)
    for block in traversal.iterate_blocks(call.band):
        weights = left[..., block.rows, :] @ right[..., block.columns, :].mT
        yield block, reference.fold_upper_triangle(weights, call.biased) if call.band else weights


@disable_autograd
def compute_kernel_sum_backward(call: KernelSumBackward) -> PairGradients:
    traversal, outputs = _build_backward_traversal(call), call.allocate_outputs()
    row_counts = [call.x.shape[-2], call.y.shape[-2]]
    gradient = call.x.new_zeros(*call.x.shape[:-2], sum(row_counts), call.x.shape[-1], dtype=traversal.dtype)
    grad_x, grad_y = gradient.split(row_counts, -2)
    destinations = (gradient, gradient) if call.band else (grad_x, grad_y)
    for block, weights in _iterate_weighted_blocks(call, traversal):
        traversal.accumulate_gradients(block, weights, *destinations)
    outputs.grad_x.copy_(grad_x)
    outputs.grad_y.copy_(grad_y)
    return outputs


@disable_autograd
def compute_kernel_sum_sigma_gradients(call: KernelSumSigmaGradients) -> Tensor:
    traversal = _build_backward_traversal(call)
    total = sum(traversal.compute_sigma_gradients(*weighted) for weighted in _iterate_weighted_blocks(call, traversal))
    return call.allocate_outputs().copy_(total)  # type: ignore[arg-type]
