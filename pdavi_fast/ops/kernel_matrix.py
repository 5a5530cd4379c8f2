"""Kernel matrices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.protocol import KernelMatrix, KernelMatrixBackward, KernelMatrixOutputs, get_accumulator_dtype
from pdavi_fast.backends.torch.kernel_matrix import KernelMatrixSigmaGradients, compute_kernel_matrix_sigma_gradients
from pdavi_fast.kernel_spec import is_single_gaussian
from pdavi_fast.ops import checks
from pdavi_fast.ops.batches import run_batched
from pdavi_fast.ops.higher_order import compute_differentiable_gradients, split_pair_blocks
from pdavi_fast.ops.kernel_arguments import build_kernel_spec, check_sigma_tensor, select_saved_sigmas
from pdavi_fast.ops.operator import Gradients, Operator


def kernel_matrix(
    x: Tensor,
    y: Tensor | None = None,
    *,
    kernel: str = "gaussian",
    sigmas: float | Sequence[float] | Tensor | None = None,
    alphas: float | Sequence[float] = (1.0,),
) -> Tensor:
    """Compute the matrix k(xᵢ, yⱼ), where k is the sum of one kernel for each bandwidth.

    Args:
        x: (..., n, d).
        y: (..., m, d), with leading dimensions that broadcast with x's. Defaults to `x`, at half the work.
        kernel: with r = ‖a - b‖ / σ, "gaussian" is exp(-r² / 2), "laplace" exp(-r), "imq" (1 + r²)^(-1/2) and
            "cauchy" 1 / (1 + r²). "energy", -‖a - b‖, and "polynomial", (a · b / d + 1)³, have no bandwidth.
        sigmas: one bandwidth for each kernel. A tensor may be learned.
        alphas: without `sigmas`, each σ² is an alpha times the mean of a batch entry's n·m squared distances, and has
            no gradient.

    Returns:
        (..., n, m), in x's dtype.

    Example:
        >>> kernel_matrix(torch.tensor([[0.0], [2.0]]), kernel="cauchy", sigmas=1.0)[0]
        tensor([1.0000, 0.2000])
    """
    checks.check_tensor("x", x)
    return _compute_matrix(x, y, *build_kernel_spec(kernel, sigmas, alphas, x)).kernel


def gaussian_kernel(
    x: Tensor, y: Tensor | None = None, *, sigma: float | Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Compute the matrix exp(-‖xᵢ - yⱼ‖² / 2σ²): `kernel_matrix` for one Gaussian kernel.

    Args:
        x: (..., n, d).
        y: (..., m, d), with leading dimensions that broadcast with x's. Defaults to `x`, at half the work.
        sigma: the bandwidth. A tensor may be learned.
        alpha: without `sigma`, σ² is `alpha` times the mean of a batch entry's n·m squared distances, and has no
            gradient.

    Returns:
        (..., n, m), in x's dtype.

    Example:
        >>> gaussian_kernel(torch.tensor([[0.0], [1.0]]), sigma=1.0)[0]
        tensor([1.0000, 0.6065])
    """
    return compute_single_kernel(x, y, "gaussian", sigma, alpha).kernel


def compute_single_kernel(
    x: Tensor, y: Tensor | None, kind: str, sigma: float | Tensor | None, alpha: float
) -> KernelMatrixOutputs:
    """Return the matrix of one kernel of `kind` and its σ, from arguments as for `gaussian_kernel`."""
    scales: Sequence[float] | Tensor
    if sigma is None:
        scales = [checks.check_positive("alpha", alpha)]
    elif isinstance(sigma, Tensor):
        checks.check_tensor("x", x)
        scales = check_sigma_tensor("sigma", checks.check_scalar_tensor("sigma", sigma, x, shape=(1,)), kind)
    else:
        scales = [checks.check_positive("sigma", sigma)]
    return _compute_matrix(x, y, [kind], scales, [sigma is None])


def _compute_matrix(
    x: Tensor, y: Tensor | None, kinds: Sequence[str], scales: Sequence[float] | Tensor, relative: Sequence[bool]
) -> KernelMatrixOutputs:
    if y is None:
        checks.check_batched_matrix("x", x)
    else:
        x, y = checks.check_matrix_pair(x, "y", y, batched=True)
    call = KernelMatrix(x, y, kinds, scales, relative)
    if x.ndim == 2 and (y is None or y.ndim == 2):
        return _forward_operator(call)
    return run_batched(_forward_operator, call)


def _save_context(ctx: Any, call: KernelMatrix, outputs: KernelMatrixOutputs) -> None:
    ctx.kinds = kinds = call.kinds
    kernel = outputs.kernel if is_single_gaussian(kinds) else None
    ctx.save_for_backward(call.x, call.y, select_saved_sigmas(call.scales, outputs.sigmas), kernel)


def _compute_term(
    rows: slice, grad: Tensor, x: Tensor, y: Tensor | None, kinds: Sequence[str], scales: Tensor
) -> Tensor:
    kernel = reference.compute_kernel_sum(x[..., rows, :], x if y is None else y, kinds, scales)
    return (grad[..., rows, :] * kernel).sum()


def _compute_gaussian_sigma_gradient(
    grad: Tensor, kernel: Tensor, sigma: Tensor, sides: Sequence[Tensor], gradients: Sequence[Tensor]
) -> Tensor:
    """Return Σ G K D / σ³ without computing the squared distances D, from each side's rows and their gradients."""
    dtype = get_accumulator_dtype(kernel)
    sigma, kernel = sigma.to(dtype)[..., 0], kernel.to(dtype)
    # The kernel is invariant to scaling the rows and σ together. That formula cancels for rows many σ from the mean.
    center = sides[0].mean(-2, keepdim=True, dtype=dtype)
    centered = torch.cat([rows - center for rows in sides], -2)
    from_scaling = -(centered * torch.cat(list(gradients), -2)).sum((-2, -1))
    # D / 2σ² = -log K gives a second formula, which loses precision where every K is near 1.
    from_logarithm = -2 * (kernel.clamp_min(torch.finfo(dtype).tiny).log_().mul_(kernel) * grad).sum((-2, -1))
    is_compact = centered.square().sum((-2, -1)) < centered.shape[-2] * sigma.square() * 16
    return (torch.where(is_compact, from_scaling, from_logarithm) / sigma).unsqueeze(-1)


def _compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
    x, y, sigmas, kernel = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs = {"x": x, "y": y, "kinds": ctx.kinds, "scales": sigmas}
        blocks = split_pair_blocks(x, x if y is None else y, ctx.kinds)
        return compute_differentiable_gradients(_compute_term, grad, inputs, blocks)
    call = KernelMatrixBackward(grad, kernel, x, y, ctx.kinds, sigmas)
    grad_x, grad_y = _backward_operator(call)
    gradients = {"x": grad_x, "y": None if y is None else grad_y}
    if sigmas.requires_grad and kernel is None:
        gradients["scales"] = _sigma_gradients_operator(KernelMatrixSigmaGradients(*call))
    elif sigmas.requires_grad:
        sides, side_gradients = ([x], [grad_x]) if y is None else ([x, y], [grad_x, grad_y])
        gradients["scales"] = _compute_gaussian_sigma_gradient(grad, kernel, sigmas, sides, side_gradients)
    return gradients


_forward_operator = Operator(KernelMatrix, save=_save_context, backward=_compute_gradients, batched=True)
_backward_operator = Operator(KernelMatrixBackward)
_sigma_gradients_operator = Operator(KernelMatrixSigmaGradients, compute=compute_kernel_matrix_sigma_gradients)
