"""MMD, with the gradients of its rows, weights and bandwidths."""

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.blocks import disable_autograd
from pdavi_fast.backends.protocol import (
    Mmd,
    MmdOutputs,
    MmdSettingGradients,
    MmdSettingGradientsOutputs,
    compute_mmd_noise_floor,
)
from pdavi_fast.backends.torch.traversal import KernelTraversal


def _compute_signed_weights(call: Mmd | MmdSettingGradients, dtype: torch.dtype) -> Tensor:
    x, y = call.x[..., :0].to(dtype), call.y[..., :0].to(dtype)
    return reference.compute_signed_weights(x, y, call.x_weight, call.y_weight)


@disable_autograd
def compute_mmd(call: Mmd) -> MmdOutputs:
    pooled, outputs = torch.cat([call.x, call.y], -2), call.allocate_outputs()
    traversal = KernelTraversal(
        pooled, None, call.kinds, call.scales, call.relative, widths=call.widths, counts=call.counts
    )
    weights = _compute_signed_weights(call, traversal.dtype)
    value, gradient = weights.new_zeros(weights.shape[:-1]), traversal.allocate_gradient(outputs.gradient)
    for block in traversal.iterate_blocks():
        pair_weights = reference.compute_pair_weights(weights, call.x.shape[-2], call.unbiased, block.rows)
        value += (pair_weights * block.kernel).sum((-2, -1))
        if call.with_gradient:  # the sum is symmetric, so the gradient by its columns equals that by its rows
            traversal.accumulate_gradients(block, pair_weights.mul_(2), gradient, grad_y=None)
    if not call.unbiased:
        square_sum, epsilon = weights.square().sum(-1), torch.finfo(value.dtype).eps
        value.masked_fill_(value < compute_mmd_noise_floor(traversal.compute_magnitude(), square_sum, epsilon), 0)
    outputs.value.copy_(value + call.offset)
    outputs.sigmas.copy_(traversal.sigmas)
    outputs.gradient.copy_(gradient)
    return outputs


@disable_autograd
def compute_mmd_setting_gradients(call: MmdSettingGradients) -> MmdSettingGradientsOutputs:
    pooled, outputs = torch.cat([call.x, call.y], -2), call.allocate_outputs()
    traversal = KernelTraversal(pooled, None, call.kinds, call.sigmas, widths=call.widths, counts=call.counts)
    weights, x_row_count = _compute_signed_weights(call, traversal.dtype), call.x.shape[-2]
    sides = slice(None, x_row_count), slice(x_row_count, None)
    grad_sigmas = torch.zeros_like(traversal.sigmas)
    side_sums = weights.new_empty(2, *weights.shape)  # Σⱼ wⱼ k(zᵢ, zⱼ) over the rows j of each side
    for block in traversal.iterate_blocks():
        pair_weights = reference.compute_pair_weights(weights, x_row_count, call.unbiased, block.rows)
        grad_sigmas += traversal.compute_sigma_gradients(block, pair_weights)
        if call.unbiased:
            block.kernel.diagonal(block.rows.start, -2, -1).zero_()
        for index, side in enumerate(sides):
            side_sums[index, ..., block.rows] = (block.kernel[..., side] @ weights[..., side, None])[..., 0]
    outputs.grad_sigmas.copy_(grad_sigmas)

    for index, (side, unnormalized) in enumerate(zip(sides, (call.x_weight, call.y_weight), strict=True)):
        signed, sign, within = weights[..., side], 1 - 2 * index, side_sums[index, ..., side]
        if call.unbiased:
            mass = 1 - signed.square().sum(-1, keepdim=True)
            within = within / mass + signed * (signed * within).sum(-1, keepdim=True) / mass.square()
        gradient = 2 * sign * (within + side_sums[1 - index, ..., side])  # by |w|, which sums to 1
        total = signed.shape[-1] if unnormalized is None else unnormalized.sum(-1, keepdim=True, dtype=weights.dtype)
        outputs[index].copy_((gradient - sign * (gradient * signed).sum(-1, keepdim=True)) / total)
    return outputs
