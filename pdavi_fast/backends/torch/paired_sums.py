"""The sums over two kernel matrices of paired rows that HSIC and CKA need, and their gradients."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import disable_autograd
from pdavi_fast.backends.protocol import (
    PairedKernelSums,
    PairedKernelSumsBackward,
    PairedKernelSumsOutputs,
    PairGradients,
    get_accumulator_dtype,
)
from pdavi_fast.backends.torch.traversal import KernelBlock, KernelTraversal


class PairedKernelSumsSigmaGradients(PairedKernelSumsBackward):
    """The gradients of the σs, from the arguments of `PairedKernelSumsBackward`. It ignores `needs_gradient`."""

    def allocate_outputs(self) -> Tensor:  # type: ignore[override]
        return self.sigmas.new_empty(self.sigmas.shape)


def _build_traversals(
    call: PairedKernelSums | PairedKernelSumsBackward, scales: Sequence[float] | Tensor, relative: Sequence[bool] = ()
) -> list[KernelTraversal]:
    sides = (call.x, slice(call.counts[0])), (call.y, slice(call.counts[0], None))
    return [KernelTraversal(rows, None, call.kinds[part], scales[part], relative[part]) for rows, part in sides]


def _iterate_shifted_blocks(
    traversals: Sequence[KernelTraversal], shifts: Tensor
) -> Iterator[tuple[list[KernelBlock], Tensor]]:
    """Yield both sides' blocks with K′ and L′, stacked as (2, rows, n)."""
    for x_block in traversals[0].iterate_blocks():
        y_block = traversals[1].evaluate_block(x_block.rows, x_block.columns)
        yield [x_block, y_block], torch.stack([x_block.kernel, y_block.kernel]).sub_(shifts[:, None, None])


def _iterate_weighted_blocks(
    call: PairedKernelSumsBackward, traversals: Sequence[KernelTraversal]
) -> Iterator[tuple[list[KernelBlock], Tensor]]:
    """Yield both sides' blocks with W⁰ and W¹, stacked as (2, rows, n)."""
    for blocks, kernels in _iterate_shifted_blocks(traversals, call.shifts):
        rows = blocks[0].rows
        weights = (call.mixing @ kernels.flatten(1)).view_as(kernels)
        weights.sub_(call.offsets[:, rows, None]).sub_(call.offsets[:, None])
        if not call.biased:
            weights.diagonal(rows.start, 1, 2).zero_()
        yield blocks, weights


@disable_autograd
def compute_paired_kernel_sums(call: PairedKernelSums) -> PairedKernelSumsOutputs:
    traversals, outputs = _build_traversals(call, call.scales, call.relative), call.allocate_outputs()
    shifts = torch.stack([traversal.compute_shift() for traversal in traversals])
    outputs.shifts.copy_(shifts.to(get_accumulator_dtype(call.x)))
    outputs.sigmas.copy_(torch.cat([traversal.sigmas for traversal in traversals]))
    gram = shifts.new_zeros(2, 2)
    for (block, _), kernels in _iterate_shifted_blocks(traversals, outputs.shifts):
        if not call.biased:
            kernels.diagonal(block.rows.start, 1, 2).zero_()
        outputs.row_sums[:, block.rows] = kernels.sum(2)
        gram += kernels.flatten(1) @ kernels.flatten(1).T
    outputs.products.copy_(torch.stack([gram[0, 1], gram[0, 0], gram[1, 1]]))
    return outputs


@disable_autograd
def compute_paired_kernel_sums_backward(call: PairedKernelSumsBackward) -> PairGradients:
    traversals, outputs = _build_traversals(call, call.sigmas), call.allocate_outputs()
    gradients = [traversals[0].allocate_gradient(output) for output in outputs]
    for blocks, weights in _iterate_weighted_blocks(call, traversals):
        for side, is_needed in enumerate(call.needs_gradient):
            if is_needed:  # the sum is symmetric, so the gradient by its columns equals that by its rows
                traversals[side].accumulate_gradients(blocks[side], 2 * weights[side], gradients[side], grad_y=None)
    for output, gradient in zip(outputs, gradients, strict=True):
        output.copy_(gradient)
    return outputs


@disable_autograd
def compute_paired_kernel_sums_sigma_gradients(call: PairedKernelSumsSigmaGradients) -> Tensor:
    traversals, total = _build_traversals(call, call.sigmas), call.allocate_outputs().zero_()
    for blocks, weights in _iterate_weighted_blocks(call, traversals):
        total += torch.cat([traversals[side].compute_sigma_gradients(blocks[side], weights[side]) for side in (0, 1)])
    return total
