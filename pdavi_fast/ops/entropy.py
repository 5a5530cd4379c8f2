"""Entropy of probabilities."""

from typing import Any

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.protocol import Entropy, EntropyBackward
from pdavi_fast.ops import checks
from pdavi_fast.ops.higher_order import compute_differentiable_gradients
from pdavi_fast.ops.operator import Gradients, Operator


def entropy(predictions: Tensor, reduction: str = "none") -> Tensor:
    """Compute -Σ p log p over dimension 1, with 0 log 0 = 0 and a finite gradient there.

    Args:
        predictions: probabilities of shape (n, classes, ...).
        reduction: "none" gives shape (n, ...); or "mean" or "sum".
    """
    checks.check_floating("predictions", predictions)
    checks.check_option("reduction", reduction, ("none", "mean", "sum"))
    if predictions.dim() < 2:
        raise ValueError(f"predictions must have shape (rows, classes, ...), not {tuple(predictions.shape)}")
    if predictions.dim() == 2:
        return reference.reduce_rows(_forward_operator(Entropy(predictions)), reduction)
    classes_last = predictions.movedim(1, -1)
    entropies = _forward_operator(Entropy(classes_last.flatten(0, -2)))
    return reference.reduce_rows(entropies.view(classes_last.shape[:-1]), reduction)


def _save_context(ctx: Any, call: Entropy, entropies: Tensor) -> None:
    ctx.save_for_backward(call.probabilities)


def _compute_reference_term(grad: Tensor, probabilities: Tensor) -> Tensor:
    return (grad * reference.entropy(probabilities)).sum()


def _compute_backward(ctx: Any, grad: Tensor) -> Gradients:
    (probabilities,) = ctx.saved_tensors
    if torch.is_grad_enabled():
        return compute_differentiable_gradients(_compute_reference_term, grad, {"probabilities": probabilities})
    return {"probabilities": _backward_operator(EntropyBackward(grad, probabilities))}


_forward_operator = Operator(Entropy, save=_save_context, backward=_compute_backward)
_backward_operator = Operator(EntropyBackward)
