"""HSIC and CKA, from the inner products of two centred kernel matrices.

Centring subtracts aᵢ + aⱼ from a matrix, with the offsets a that make its rows sum to 0: over all entries for the
biased estimator, and over those off the diagonal (U-centring) for the unbiased one. It is an orthogonal projection, so
the derivative of ⟨K̃, L̃⟩ by K is L̃.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.blocks import get_widest_dtype
from pdavi_fast.backends.protocol import PairedKernelSums, PairedKernelSumsBackward, get_accumulator_dtype
from pdavi_fast.backends.torch.paired_sums import (
    PairedKernelSumsSigmaGradients,
    compute_paired_kernel_sums_sigma_gradients,
)
from pdavi_fast.kernel_spec import split_kinds
from pdavi_fast.ops import checks
from pdavi_fast.ops.higher_order import compute_differentiable_gradients, split_pair_blocks
from pdavi_fast.ops.kernel_arguments import build_kernel_spec, concatenate_kernel_specs, select_saved_sigmas
from pdavi_fast.ops.kernel_sums import compute_fixed_product
from pdavi_fast.ops.operator import Gradients, Operator


class CenteredKernelProductsOutputs(NamedTuple):
    """All in `get_widest_dtype`."""

    products: Tensor  # (3,): ⟨K̃, L̃⟩, ⟨K̃, K̃⟩ and ⟨L̃, L̃⟩
    offsets: Tensor  # (2, n): those that centre K′ and L′
    shifts: Tensor
    sigmas: Tensor


class CenteredKernelProducts(PairedKernelSums):
    """The inner products of the centred kernel matrices, from the arguments of `PairedKernelSums`."""

    def allocate_outputs(self) -> CenteredKernelProductsOutputs:  # type: ignore[override]
        return CenteredKernelProductsOutputs(*PairedKernelSums.allocate_outputs(self))


def hsic(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    x_sigmas: float | Sequence[float] | Tensor | None = None,
    y_sigmas: float | Sequence[float] | Tensor | None = None,
    unbiased: bool = False,
) -> Tensor:
    """Compute the Hilbert-Schmidt independence criterion tr(KHLH) / (n - 1)² of paired rows, in memory linear in n.

    Args:
        x: (n, d), with n at least 2, or 4 if `unbiased`.
        y: (n, e).
        kernel: the family of both K and L, as in `kernel_matrix`.
        x_sigmas: K is the sum of one kernel for each. A tensor may be learned. By default σ² is the mean squared
            distance among the rows of `x`, and has no gradient.
        y_sigmas: likewise, for L and `y`.
        unbiased: use the unbiased estimator of Song et al. (2012), which may be negative.

    Returns:
        A scalar, in float32, or in float64 for float64 inputs.

    Example:
        >>> x = torch.tensor([[0.0], [2.0]])
        >>> hsic(x, 3 * x, kernel="energy")
        tensor(12.)
    """
    call = _build_call(x, y, kernel, x_sigmas, y_sigmas, unbiased)
    row_count = call.x.shape[0]
    divisor = row_count * (row_count - 3) if unbiased else (row_count - 1) ** 2
    return (_forward_operator(call).products[0] / divisor).to(get_accumulator_dtype(call.x))


def cka(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    x_sigmas: float | Sequence[float] | Tensor | None = None,
    y_sigmas: float | Sequence[float] | Tensor | None = None,
    unbiased: bool = False,
) -> Tensor:
    """Compute the centred kernel alignment hsic(x, y) / √(hsic(x, x) · hsic(y, y)), in one pass over the pairs.

    Args:
        x: (n, d), with n at least 2, or 4 if `unbiased`.
        y: (n, e).
        kernel: the family of both kernels, as in `kernel_matrix`.
        x_sigmas: as in `hsic`.
        y_sigmas: as in `hsic`.
        unbiased: use the unbiased estimator for all three terms.

    Returns:
        A scalar, in float32, or in float64 for float64 inputs. It is 0, with a gradient of 0, if either kernel matrix
        is constant to within rounding.

    Example:
        >>> x = torch.randn(100, 16)
        >>> round(cka(x, 3 * x).item(), 4)
        1.0
    """
    call = _build_call(x, y, kernel, x_sigmas, y_sigmas, unbiased)
    outputs, dtype = _forward_operator(call), get_accumulator_dtype(call.x)
    cross_product, squared_norms = outputs.products.split([1, 2])
    # The squared norm of n² rounding errors of the kernel's values.
    noise_floors = (outputs.shifts * (torch.finfo(dtype).eps * call.x.shape[0])).square()
    x_scale, y_scale = squared_norms.masked_fill(squared_norms <= noise_floors, math.inf).rsqrt().unbind()
    return (cross_product.squeeze(0) * x_scale * y_scale).to(dtype)


def _build_call(
    x: Tensor, y: Tensor, kernel: str, x_sigmas: Any, y_sigmas: Any, unbiased: bool
) -> CenteredKernelProducts:
    checks.check_matrix("x", x)
    checks.check_matrix("y", y)
    checks.check_same_device("y", y, x)
    x, y = checks.check_same_dtype(x, "y", y)
    if y.shape[0] != x.shape[0]:
        raise ValueError(f"y has {y.shape[0]} rows, but x has {x.shape[0]}")
    min_row_count = 4 if unbiased else 2
    if x.shape[0] < min_row_count:
        raise ValueError(f"x and y need at least {min_row_count} rows with unbiased={unbiased}, not {x.shape[0]}")
    x_spec = build_kernel_spec(kernel, x_sigmas, (1.0,), x, sigmas_name="x_sigmas")
    y_spec = build_kernel_spec(kernel, y_sigmas, (1.0,), x, sigmas_name="y_sigmas")
    spec = concatenate_kernel_specs(x_spec, y_spec, x)
    return CenteredKernelProducts(x, y, *spec, [len(x_spec.kinds), len(y_spec.kinds)], not unbiased)


def _compute_offsets(row_sums: Tensor, biased: bool) -> Tensor:
    """Return the (2, n) offsets that centre two matrices with these `row_sums`."""
    row_count = row_sums.shape[1]
    total_weight, divisor = (0.5 / row_count, row_count) if biased else (0.5 / (row_count - 1), row_count - 2)
    return torch.sub(row_sums, row_sums.sum(1, keepdim=True), alpha=total_weight) / divisor


def _compute_outputs(call: CenteredKernelProducts) -> CenteredKernelProductsOutputs:
    sums_call = PairedKernelSums(*call)
    products, row_sums, shifts, sigmas = select_implementation("paired_kernel_sums", sums_call)(sums_call)
    offsets = _compute_offsets(row_sums, call.biased)
    # ⟨K̃, L̃⟩ = ⟨K̃, L′⟩ = ⟨K′, L′⟩ - 2 Σ aᵢ rᵢ, for the offsets a of K′ and the row sums r of L′.
    corrections = (offsets[:, None] * row_sums).sum(2)
    products.sub_(torch.cat([corrections[0, 1:], corrections.diagonal()]), alpha=2)
    return CenteredKernelProductsOutputs(products, offsets, shifts, sigmas)


def _save_context(ctx: Any, call: CenteredKernelProducts, outputs: CenteredKernelProductsOutputs) -> None:
    scales = select_saved_sigmas(call.scales, outputs.sigmas)
    ctx.save_for_backward(call.x, call.y, scales, outputs.offsets, outputs.shifts, outputs.sigmas)
    ctx.options, ctx.relative = {"kinds": call.kinds, "counts": call.counts, "biased": call.biased}, call.relative


def _compute_term(
    rows: slice,
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    scales: Tensor,
    offsets: Tensor,
    kinds: Sequence[str],
    counts: Sequence[int],
    biased: bool,
) -> Tensor:
    sides = zip((x, y), split_kinds(kinds, counts), scales.split(list(counts)), strict=True)
    kernels = torch.stack([reference.compute_kernel_sum(z[rows], z, z_kinds, sigmas) for z, z_kinds, sigmas in sides])
    centered = kernels - offsets[:, rows, None] - offsets[:, None]
    if not biased:
        index = torch.arange(len(x), device=x.device)
        centered = centered.masked_fill(index[rows, None] == index, 0)
    return grad[0] * (centered[0] * centered[1]).sum() + (grad[1:] * centered.square().sum((1, 2))).sum()


def _compute_differentiable_gradients(ctx: Any, grad: Tensor) -> Gradients:
    """Differentiate `_compute_term`. Its gradient by the offsets is 0, but higher derivatives pass through them."""
    x, y, scales, _, _, sigmas = ctx.saved_tensors
    kinds, counts, biased = ctx.options["kinds"], ctx.options["counts"], ctx.options["biased"]
    x, y = x.to(get_widest_dtype(x)), y.to(get_widest_dtype(y))
    sigmas = torch.stack([(sigmas if relative else scales.to(x))[index] for index, relative in enumerate(ctx.relative)])

    def compute_row_sums(rows: Tensor, side_kinds: Sequence[str], side_sigmas: Tensor) -> Tensor:
        sums = compute_fixed_product(rows, rows, rows.new_ones(len(rows), 1), side_kinds, side_sigmas)[:, 0]
        return sums if biased else sums - reference.compute_kernel_diagonal(rows, side_kinds, side_sigmas)

    row_sums = torch.stack(list(map(compute_row_sums, (x, y), split_kinds(kinds, counts), sigmas.split(list(counts)))))
    inputs = {"x": x, "y": y, "scales": sigmas, "offsets": _compute_offsets(row_sums, biased), **ctx.options}
    blocks = split_pair_blocks(x, torch.cat([x, y], 1), kinds)
    return compute_differentiable_gradients(_compute_term, grad, inputs, blocks)


def _compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return _compute_differentiable_gradients(ctx, grad)
    x, y, scales, offsets, shifts, sigmas = ctx.saved_tensors
    doubled = 2 * grad
    mixing = torch.stack([doubled[1], grad[0], grad[0], doubled[2]]).view(2, 2)
    needs_gradient = [x.requires_grad, y.requires_grad]
    call = PairedKernelSumsBackward(
        mixing,
        (mixing[:, :, None] * offsets).sum(1),
        shifts,
        x,
        y,
        sigmas=sigmas,
        needs_gradient=needs_gradient,
        **ctx.options,
    )
    gradients = {}
    if any(needs_gradient):
        sides = zip(("x", "y"), _backward_operator(call), needs_gradient, strict=True)
        gradients = {name: gradient for name, gradient, is_needed in sides if is_needed}
    if scales.requires_grad:  # the entries for estimated σs go to constants
        gradients["scales"] = _sigma_gradients_operator(PairedKernelSumsSigmaGradients(*call))
    return gradients


_forward_operator = Operator(
    CenteredKernelProducts, save=_save_context, backward=_compute_gradients, compute=_compute_outputs
)
_backward_operator = Operator(PairedKernelSumsBackward)
_sigma_gradients_operator = Operator(PairedKernelSumsSigmaGradients, compute=compute_paired_kernel_sums_sigma_gradients)
