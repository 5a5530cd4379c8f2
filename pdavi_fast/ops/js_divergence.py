"""Jensen-Shannon divergence of rows against class centres."""

from typing import Any

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.blocks import split_row_blocks
from pdavi_fast.backends.protocol import JsDivergence, JsDivergenceBackward
from pdavi_fast.ops import checks
from pdavi_fast.ops.higher_order import compute_differentiable_gradients
from pdavi_fast.ops.operator import Gradients, Operator


def js_divergence(x: Tensor, centers: Tensor, *, from_logits: bool = True) -> Tensor:
    """Compute the (n, classes) JS divergences of rows and centres, in nats within [0, ln 2], in at least float32.

    Args:
        x: (n, d).
        centers: (classes, d).
        from_logits: softmax each row of both first. If false, the rows are taken as probabilities.
    """
    x, centers = checks.check_matrix_pair(x, "centers", centers)
    return _forward_operator(JsDivergence(x, centers, bool(from_logits)))


def _save_context(ctx: Any, call: JsDivergence, divergence: Tensor) -> None:
    ctx.save_for_backward(call.x, call.centers)
    ctx.from_logits = call.from_logits


def _compute_reference_term(rows: slice, grad: Tensor, x: Tensor, centers: Tensor, from_logits: bool) -> Tensor:
    return (grad[rows] * reference.js_divergence(x[rows], centers, from_logits=from_logits)).sum()


def _compute_backward(ctx: Any, grad: Tensor) -> Gradients:
    (x, centers), from_logits = ctx.saved_tensors, ctx.from_logits
    if torch.is_grad_enabled():
        inputs = {"x": x, "centers": centers, "from_logits": from_logits}
        return compute_differentiable_gradients(
            _compute_reference_term, grad, inputs, split_row_blocks(x, centers.numel())
        )
    gradients = _backward_operator(JsDivergenceBackward(grad, x, centers, from_logits))
    return {"x": gradients.grad_x, "centers": gradients.grad_centers}


_forward_operator = Operator(JsDivergence, save=_save_context, backward=_compute_backward)
_backward_operator = Operator(JsDivergenceBackward)
