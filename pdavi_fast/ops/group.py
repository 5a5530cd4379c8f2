"""MMD over the rows of all ranks of a torch.distributed group.

Every rank gets all rows, sums its band of the triangle of pairs, and adds the others' sums. Both exchanges are one
differentiable sum over ranks. A rank's gradients are then those of the sum of all ranks' losses, which DDP's averaging
turns into those of one process.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pdavi_fast.backends.protocol import KernelForms, KernelSumOutputs, get_accumulator_dtype
from pdavi_fast.backends.torch.weights import rescale_tiny_weights
from pdavi_fast.ops.kernel_sums import compute_forms_noise_floor, forms_operator

Group: TypeAlias = dist.ProcessGroup | None

# The other ranks' row counts are data, so torch.compile breaks its graph here. Unlike torch.compiler.disable, this does
# not import the compiler until it is called.
disable_compilation = torch._disable_dynamo


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


@disable_compilation
def gather_rows(
    sources: Sequence[Tensor], targets: Sequence[Tensor], group: Group
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each matrix with the rows of all ranks, in rank order. A side's matrices share a row count, maybe 0."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed group that this process is in, not {group!r}")
    main, rank, widths = sources[0], group.rank(), [matrix.shape[1] for matrix in sources]
    requires_grad = [x.requires_grad or y.requires_grad for x, y in zip(sources, targets, strict=True)]
    table = torch.zeros(group.size(), 3 + 2 * len(widths), dtype=torch.int64)
    table[rank] = torch.tensor([len(main), len(targets[0]), main.element_size(), *widths, *requires_grad])
    table = _SumOverRanks.apply(table.to(main.device), group).cpu()
    counts, layouts, requires_grad_by_rank = table.split([2, 1 + len(widths), len(widths)], 1)
    if (layouts != layouts[0]).any():
        actual = "; ".join(f"{size}-byte floats in {columns} columns" for size, *columns in layouts.tolist())
        raise ValueError(f"every rank of group must pass the same dtype and columns, not {actual}")

    before, after = counts[:rank].sum(0).tolist(), counts[rank + 1 :].sum(0).tolist()
    sides = [
        F.pad(torch.cat([matrix.to(get_accumulator_dtype(main)) for matrix in side], 1), (0, 0, above, below))
        for side, above, below in zip((sources, targets), before, after, strict=True)
    ]
    padded, requires_grad = torch.cat(sides), requires_grad_by_rank.any(0).tolist()
    if any(requires_grad) and torch.is_grad_enabled():
        padded.requires_grad_()  # the other ranks need this rank's part of the backward pass, even if it has no rows
    parts = _SumOverRanks.apply(padded, group).split(widths, 1)
    pairs = [
        (part if is_needed else part.detach()).split([len(side) for side in sides])
        for part, is_needed in zip(parts, requires_grad, strict=True)
    ]
    return [x for x, _ in pairs], [y for _, y in pairs]


def gather_weighted_rows(
    x: Tensor, y: Tensor, x_weights: Tensor, y_weights: Tensor, group: Group
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return all ranks' rows, in their own dtype, and their columns of weights, after `rescale_tiny_weights`."""
    (all_x, all_x_weights), (all_y, all_y_weights) = gather_rows([x, x_weights], [y, y_weights], group)
    return (
        all_x.to(x.dtype),
        all_y.to(y.dtype),
        rescale_tiny_weights(all_x_weights, dim=0, gradient_dtype=x_weights.dtype),
        rescale_tiny_weights(all_y_weights, dim=0, gradient_dtype=y_weights.dtype),
    )


def compute_band(row_count: int, rank: int, rank_count: int) -> list[int]:
    """Return the start and stop row of `rank`'s equal part of the upper triangle."""
    return [row_count - round(row_count * math.sqrt(1 - index / rank_count)) for index in (rank, rank + 1)]


@disable_compilation
def compute_distributed_forms(call: KernelForms, group: dist.ProcessGroup) -> KernelSumOutputs:
    """Return the outputs of `call`, which is the same on every rank, over all pairs. Its `band` is ignored."""
    sums, sigmas = forms_operator(call._replace(band=compute_band(len(call.values), group.rank(), group.size())))
    totals = _SumOverRanks.apply(torch.stack([sums, sums.detach().abs()]), group)
    sums, band_magnitudes = totals[0], totals[1]
    if call.biased:
        noise_floor = compute_forms_noise_floor(call, square_sums=call.values.detach().square().sum(0))
        # The bands' sums cancel each other, and each was rounded to the accumulator dtype.
        noise_floor = noise_floor + torch.finfo(sums.dtype).eps * band_magnitudes.detach()
        sums = sums - sums.detach() * (sums < noise_floor)
    return KernelSumOutputs(sums, sigmas)
