"""CORAL and BSP, two losses on the second moments of a source and a target batch.

Each works on the smaller of the rows' Gram matrix and the columns', and writes its gradient in the forward pass.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.ops import checks
from pdavi_fast.ops.higher_order import compute_differentiable_gradients
from pdavi_fast.ops.operator import Gradients, Operator
from pdavi_fast.ops.products import compute_row_products, compute_symmetric_row_products


class ValueAndGradient(NamedTuple):
    value: Tensor
    gradient: Tensor  # (n + m, d), x's rows first; (0, d) unless with_gradient


class BatchPair(NamedTuple):
    x: Tensor  # (n, d)
    y: Tensor  # (m, d)
    with_gradient: bool

    def allocate_outputs(self) -> ValueAndGradient:
        x, y, accumulator_dtype = self.x, self.y, get_accumulator_dtype(self.x)
        row_count = x.shape[0] + y.shape[0] if self.with_gradient else 0
        return ValueAndGradient(
            x.new_empty((), dtype=accumulator_dtype), x.new_empty(row_count, x.shape[1], dtype=accumulator_dtype)
        )


class CorrelationAlignment(BatchPair):
    pass


class SpectralPenalty(BatchPair):
    pass


def compute_correlation_alignment(f_s: Tensor, f_t: Tensor) -> Tensor:
    """Return the mean squared difference of the column means, plus that of the covariance matrices."""
    return _coral_operator(CorrelationAlignment(*_validate_batches(f_s, f_t, min_row_count=2))).value


def compute_spectral_penalty(f_s: Tensor, f_t: Tensor) -> Tensor:
    """Return σ₁(f_s)² + σ₁(f_t)², where σ₁ is the largest singular value."""
    return _bsp_operator(SpectralPenalty(*_validate_batches(f_s, f_t, min_row_count=1))).value


def _validate_batches(f_s: Tensor, f_t: Tensor, min_row_count: int) -> BatchPair:
    x, y = checks.check_matrix_pair(f_s, "f_t", f_t, "f_s")
    for name, batch in (("f_s", x), ("f_t", y)):
        if batch.shape[0] < min_row_count or batch.shape[1] == 0:
            raise ValueError(
                f"{name} needs {min_row_count} or more rows and a column, but has shape {tuple(batch.shape)}"
            )
    return BatchPair(x, y, with_gradient=torch.is_grad_enabled() and (x.requires_grad or y.requires_grad))


def _compute_reference_coral(x: Tensor, y: Tensor) -> Tensor:
    return (x.mean(0) - y.mean(0)).square().mean() + (x.T.cov() - y.T.cov()).square().mean()


def _compute_fused_coral(call: BatchPair) -> ValueAndGradient:
    (n, width), m, accumulator_dtype = call.x.shape, len(call.y), get_accumulator_dtype(call.x)
    use_row_gram = 4 * (n + m) <= width
    # The Gram form is a difference of squares, which cancels between nearly equal batches.
    rows = torch.cat([call.x, call.y]).to(torch.float64 if use_row_gram and call.x.is_cpu else accumulator_dtype)
    rows -= rows[0].clone()  # avoids cancellation in the means of rows far from the origin
    mean_x, mean_y = rows[:n].mean(0), rows[n:].mean(0)
    rows[:n] -= mean_x
    rows[n:] -= mean_y
    # The difference of the covariances is rowsᵀ diag(weights) rows.
    weights = torch.cat([rows.new_full((n, 1), 1 / (n - 1)), rows.new_full((m, 1), -1 / (m - 1))])
    if use_row_gram:
        gram = compute_symmetric_row_products(rows, rows)
        left, right = weights * gram * weights.T, rows.T
        squared_norm = (left * gram).sum().clamp_min(0)
    else:
        left = weights * rows
        right = compute_symmetric_row_products(left.T, rows.T)
        squared_norm = right.square().sum()
    mean_difference = mean_x - mean_y
    value = (mean_difference.square().mean() + squared_norm / width**2).to(accumulator_dtype)
    if not call.with_gradient:
        return ValueAndGradient(value, value.new_empty(0, width))
    gradient = compute_row_products(left, right).mul_(4 / width**2)
    gradient[:n].add_(mean_difference, alpha=2 / (n * width))
    gradient[n:].sub_(mean_difference, alpha=2 / (m * width))
    return ValueAndGradient(value, gradient.to(accumulator_dtype))


def _compute_leading_projector(gram: Tensor) -> Tensor:
    """Return u uᵀ for the leading eigenvector u, by squaring `gram` until any representable eigengap is resolved."""
    dtype_info = torch.finfo(gram.dtype)
    for _ in range(round(-math.log2(dtype_info.eps))):
        gram = gram / gram.trace().clamp_min(dtype_info.tiny)
        gram = gram @ gram
    return gram / gram.trace().clamp_min(dtype_info.tiny)


def _compute_leading_eigenvector(gram: Tensor) -> Tensor:
    if gram.is_cpu:  # on a GPU, eigh synchronises with the host
        return torch.linalg.eigh(gram.nan_to_num(0, 0, 0)).eigenvectors[:, -1]
    return compute_leading_eigenvector_by_squaring(gram)


def compute_leading_eigenvector_by_squaring(gram: Tensor) -> Tensor:
    projector = _compute_leading_projector(gram)
    row = projector.index_select(0, projector.diagonal().argmax()[None])[0]
    return torch.nn.functional.normalize(row, dim=0)


def _compute_reference_bsp(x: Tensor, y: Tensor) -> Tensor:
    gram_x, gram_y = (batch @ batch.T if len(batch) <= batch.shape[1] else batch.T @ batch for batch in (x, y))
    return (_compute_leading_projector(gram_x) * gram_x).sum() + (_compute_leading_projector(gram_y) * gram_y).sum()


def _compute_fused_bsp(call: BatchPair) -> ValueAndGradient:
    value, gradient = call.allocate_outputs()
    value.zero_()
    for batch, rows in ((call.x, slice(len(call.x))), (call.y, slice(len(call.x), None))):
        is_tall = len(batch) > batch.shape[1]
        matrix = (batch.T if is_tall else batch).to(value.dtype)
        eigenvector = _compute_leading_eigenvector(compute_symmetric_row_products(matrix, matrix))
        projection = eigenvector @ matrix  # the other singular vector, times the singular value
        value += projection.square().sum()
        if call.with_gradient:
            torch.outer(
                *((projection, 2 * eigenvector) if is_tall else (2 * eigenvector, projection)), out=gradient[rows]
            )
    return ValueAndGradient(value, gradient)


def _build_operator(
    call_type: type,
    compute_fused: Callable[[BatchPair], ValueAndGradient],
    compute_reference: Callable[[Tensor, Tensor], Tensor],
) -> Operator:
    """Return an operator that uses `compute_fused` up to the first derivative and `compute_reference` beyond it."""

    def compute(call: BatchPair) -> ValueAndGradient:
        device = call.x.device.type
        disable_autocast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else None
        with torch.no_grad(), disable_autocast or contextlib.nullcontext():
            return compute_fused(call)

    def save(ctx: Any, call: BatchPair, outputs: ValueAndGradient) -> None:
        ctx.save_for_backward(call.x, call.y, outputs.gradient)

    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, y, gradient = ctx.saved_tensors
        if torch.is_grad_enabled() or gradient.shape[0] == 0:  # the latter if exported without gradients
            return compute_differentiable_gradients(
                lambda grad, x, y: grad * compute_reference(x, y), grad, {"x": x, "y": y}
            )
        return {"x": grad * gradient[: x.shape[0]], "y": grad * gradient[x.shape[0] :]}

    return Operator(call_type, save=save, backward=backward, compute=compute)


_coral_operator = _build_operator(CorrelationAlignment, _compute_fused_coral, _compute_reference_coral)
_bsp_operator = _build_operator(SpectralPenalty, _compute_fused_bsp, _compute_reference_bsp)
