"""Products and quadratic forms of a kernel matrix with columns of values."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.protocol import (
    KernelForms,
    KernelProduct,
    KernelSumBackward,
    KernelSumOutputs,
    KernelSumSigmaGradients,
    compute_mmd_noise_floor,
    get_accumulator_dtype,
)
from pdavi_fast.backends.torch.kernel_sums import compute_kernel_sum_sigma_gradients
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, split_kinds
from pdavi_fast.ops import checks
from pdavi_fast.ops.batches import build_connected_zeros, run_batched
from pdavi_fast.ops.higher_order import compute_differentiable_gradients, split_pair_blocks
from pdavi_fast.ops.kernel_arguments import build_kernel_spec, select_saved_sigmas
from pdavi_fast.ops.operator import Gradients, Operator


def kernel_product(
    x: Tensor,
    y: Tensor,
    values: Tensor,
    *,
    kernel: str = "gaussian",
    sigmas: float | Sequence[float] | Tensor | None = None,
    alphas: float | Sequence[float] = (1.0,),
) -> Tensor:
    """Compute K(x, y) @ `values` for a sum K of kernels, without storing the n × m matrix.

    Args:
        x: (..., n, d).
        y: (..., m, d).
        values: (..., m, k). The leading dimensions of the three inputs broadcast.
        kernel: a family, as in `kernel_matrix`.
        sigmas: one bandwidth for each kernel. A tensor may be learned.
        alphas: without `sigmas`, each σ² is an alpha times the mean of a batch entry's n·m squared distances.

    Returns:
        (..., n, k), in float32, or in float64 for float64 inputs.

    Example:
        >>> kernel_product(torch.zeros(1, 1), torch.tensor([[1.0], [2.0]]), torch.ones(2, 1), kernel="energy")
        tensor([[-3.]])
    """
    x, y = checks.check_matrix_pair(x, "y", y, batched=True)
    values = checks.check_columns("values", values, y.shape[-2], x, batched=True)
    call = KernelProduct(x, y, values, *build_kernel_spec(kernel, sigmas, alphas, x))
    return (_run_product(call) if x.ndim == y.ndim == values.ndim == 2 else run_batched(_run_product, call)).sums


def _run_product(call: KernelProduct) -> KernelSumOutputs:
    x, values = call.x, call.values
    if x.shape[-2] == 0 or values.numel() == 0:
        zeros = build_connected_zeros((*x.shape[:-1], values.shape[-1]), *call)
        return KernelSumOutputs(zeros, zeros.new_zeros(*x.shape[:-2], len(call.kinds)))
    return _product_operator(call)


def compute_fixed_product(x: Tensor, y: Tensor, values: Tensor, kinds: Sequence[str], sigmas: Tensor) -> Tensor:
    """Return K(x, y) @ `values` for known `sigmas`."""
    return _run_product(KernelProduct(x, y, values, kinds, sigmas, relative=[False] * len(kinds))).sums


def compute_forms_noise_floor(call: KernelForms, square_sums: Tensor) -> Tensor:
    """Return `compute_mmd_noise_floor` under the kernel of `call`, for weights whose squares sum to `square_sums`."""
    layers, dtype = split_kinds(call.kinds, call.counts), get_accumulator_dtype(call.x)
    # A kernel that has a bandwidth is largest at 0. The others have to be evaluated.
    magnitude: Any = abs(math.prod([sum([KERNEL_FORMULAS[kind].value_at_zero for kind in kinds]) for kinds in layers]))
    if not KERNEL_FORMULAS[call.kinds[0]].has_bandwidth:
        rows = torch.cat([call.x.detach(), call.y.detach()]).to(dtype)
        mean = reference.compute_mean_statistic(rows, rows, call.kinds)
        shift = reference.evaluate_kernel_sum(mean[None, None], call.kinds, mean.new_ones(1))[0, 0]
        magnitude = shift.abs().nan_to_num(posinf=0).clamp_min(magnitude)
    return compute_mmd_noise_floor(magnitude, square_sums, torch.finfo(dtype).eps)


def _save_product_context(ctx: Any, call: KernelProduct | KernelForms, outputs: KernelSumOutputs) -> None:
    ctx.save_for_backward(call.x, call.y, call.values, select_saved_sigmas(call.scales, outputs.sigmas))
    ctx.kinds = call.kinds


def _compute_pair_gradients(call: KernelSumBackward) -> dict[str, Tensor]:
    gradients = {}
    if call.x.requires_grad or call.y.requires_grad:
        gradients["x"], gradients["y"] = _backward_operator(call)
    if call.sigmas.requires_grad:
        gradients["scales"] = _sigma_gradients_operator(KernelSumSigmaGradients(*call))
    return gradients


def _compute_product_term(
    rows: slice, grad: Tensor, x: Tensor, y: Tensor, values: Tensor, kinds: Sequence[str], scales: Tensor
) -> Tensor:
    return (grad[..., rows, :] * (reference.compute_kernel_sum(x[..., rows, :], y, kinds, scales) @ values)).sum()


def _compute_product_gradients(ctx: Any, grad: Tensor) -> Gradients:
    (x, y, values, sigmas), kinds = ctx.saved_tensors, ctx.kinds
    if torch.is_grad_enabled():
        inputs = {"x": x, "y": y, "values": values, "kinds": kinds, "scales": sigmas}
        return compute_differentiable_gradients(_compute_product_term, grad, inputs, split_pair_blocks(x, y, kinds))
    gradients = _compute_pair_gradients(
        KernelSumBackward(x, y, grad, values, kinds, sigmas, [x.shape[-1]], [len(kinds)], biased=True, band=[])
    )
    if values.requires_grad:
        gradients["values"] = compute_fixed_product(y, x, grad, kinds, sigmas)
    return gradients


def _save_forms_context(ctx: Any, call: KernelForms, outputs: KernelSumOutputs) -> None:
    _save_product_context(ctx, call, outputs)  # only the permutation test, which has no gradient, sets `center`
    ctx.options = {"widths": call.widths, "counts": call.counts, "biased": call.biased, "band": call.band}


def _weight_columns(values: Tensor, grad: Tensor) -> Tensor:
    """Return `left` of `KernelSumBackward`, from the (k,) gradient of the forms or the (k, k) one of `cross`."""
    if grad.ndim == 1:
        return values * grad
    with contextlib.nullcontext() if values.is_meta else torch.autocast(values.device.type, enabled=False):
        return values.to(grad.dtype) @ ((grad + grad.t()) / 2)


def _compute_forms_term(
    rows: slice,
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    values: Tensor,
    kinds: Sequence[str],
    scales: Tensor,
    widths: Sequence[int],
    counts: Sequence[int],
    biased: bool,
    band: Sequence[int],
) -> Tensor:
    pooled, start = torch.cat([x, y]), band[0] + rows.start
    rows = slice(start, min(band[0] + rows.stop, band[1]))
    kernel = reference.compute_joint_kernel(pooled[rows], pooled[start:], kinds, scales, widths, counts)
    return (
        _weight_columns(values[rows], grad) * (reference.fold_upper_triangle(kernel, biased) @ values[start:])
    ).sum()


def _compute_forms_gradients(ctx: Any, grad: Tensor) -> Gradients:
    """Return the gradients without the call's constant t, which cancels wherever the forms are combined."""
    (x, y, values, sigmas), kinds = ctx.saved_tensors, ctx.kinds
    start, stop = ctx.options["band"]
    if torch.is_grad_enabled():
        pooled = torch.cat([x, y])
        inputs = {"x": x, "y": y, "values": values, "kinds": kinds, "scales": sigmas, **ctx.options}
        blocks = split_pair_blocks(pooled[start:stop], pooled, kinds)
        return compute_differentiable_gradients(_compute_forms_term, grad, inputs, blocks)
    left = _weight_columns(values, grad)
    gradients = _compute_pair_gradients(KernelSumBackward(x, y, left, values, kinds, sigmas, **ctx.options))
    if values.requires_grad:  # weights are learned only with one layer
        pooled = torch.cat([x, y])
        band_rows, band_left = pooled[start:stop], left[start:stop]
        in_band = compute_fixed_product(band_rows, pooled[start:], left[start:], kinds, sigmas)
        if not ctx.options["biased"]:
            diagonal = reference.compute_kernel_diagonal(band_rows.to(left.dtype), kinds, sigmas.to(left.dtype))
            in_band = in_band - diagonal[:, None] * band_left
        after_band = compute_fixed_product(pooled[stop:], band_rows, band_left, kinds, sigmas)
        gradients["values"] = 2 * torch.cat([in_band.new_zeros(start, in_band.shape[1]), in_band, after_band])
    return gradients


_product_operator = Operator(
    KernelProduct,
    save=_save_product_context,
    backward=_compute_product_gradients,
    overload="families",
    upstream="values",
    batched=True,
)
forms_operator = Operator(KernelForms, save=_save_forms_context, backward=_compute_forms_gradients, overload="families")
_backward_operator = Operator(KernelSumBackward, overload="families", upstream="left")
_sigma_gradients_operator = Operator(
    KernelSumSigmaGradients, compute=compute_kernel_sum_sigma_gradients, overload="families", upstream="left"
)
