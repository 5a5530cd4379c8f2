"""Weighted cross-entropy plus entropy, from one softmax."""

from typing import Any, cast

import torch
from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph

from pdavi_fast import reference
from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.protocol import (
    MEAN,
    NONE,
    SUM,
    WEIGHTED_MEAN,
    CrossEntropyEntropy,
    CrossEntropyEntropyBackward,
    CrossEntropyOutputs,
    ScaleInPlace,
)
from pdavi_fast.ops import checks
from pdavi_fast.ops.higher_order import compute_differentiable_gradients
from pdavi_fast.ops.operator import Gradients, Operator, is_traced

_REDUCTIONS = {"none": NONE, "sum": SUM, "mean": MEAN}
_TORCH_REDUCTIONS = {**_REDUCTIONS, "mean": WEIGHTED_MEAN}
_INDEX_DTYPES = (torch.int32, torch.int16, torch.int8, torch.uint8)
# In float16 a stored gradient would underflow before the loss scale is applied.
_ONE_PASS_DTYPES = (torch.float32, torch.bfloat16)


def cross_entropy_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    entropy_weight: float | Tensor = 0.0,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """Compute a loss whose term for row i is sample_weightᵢ · CEᵢ + entropy_weightᵢ · H(softmax(logitsᵢ)).

    Args:
        logits: (n, classes).
        target: (n,) class indices.
        class_weight: (classes,), as in torch's cross-entropy.
        sample_weight: (n,).
        entropy_weight: a number, or (n,).
        ignore_index: a row with this target has no CE, and keeps its entropy term. If that has no weight, the row
            may contain NaN or infinities.
        label_smoothing: as in torch's cross-entropy.
        reduction: "mean" divides by n; or "sum" or "none".
    """
    checks.check_option("reduction", reduction, _REDUCTIONS)
    target, class_weight = _validate_inputs(logits, target, class_weight, label_smoothing)
    sample_weight = checks.check_weights("sample_weight", sample_weight, target.shape[0], logits)
    if type(entropy_weight) is float or not isinstance(entropy_weight, Tensor | list | tuple):
        entropy_weight = checks.check_number("entropy_weight", entropy_weight)
    elif isinstance(entropy_weight, Tensor) and entropy_weight.dim() == 0:
        entropy_weight = checks.check_scalar_tensor("entropy_weight", entropy_weight, logits)
    else:
        entropy_weight = cast(Tensor, checks.check_weights("entropy_weight", entropy_weight, target.shape[0], logits))
    call = CrossEntropyEntropy(
        logits,
        target,
        class_weight,
        sample_weight,
        entropy_weight,
        checks.check_integer("ignore_index", ignore_index),
        float(label_smoothing),
        reduction=_REDUCTIONS[reduction],
        with_gradient=_should_fuse_gradient(logits, reduction),
    )
    return _forward_operator(call).loss


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    """Compute torch's cross-entropy of (n, classes) logits. "mean" divides by the sum of the targets' weights."""
    checks.check_option("reduction", reduction, _TORCH_REDUCTIONS)
    target, weight = _validate_inputs(logits, target, weight, label_smoothing)
    call = CrossEntropyEntropy(
        logits,
        target,
        class_weight=weight,
        sample_weight=None,
        entropy_weight=0.0,
        ignore_index=checks.check_integer("ignore_index", ignore_index),
        label_smoothing=float(label_smoothing),
        reduction=_TORCH_REDUCTIONS[reduction],
        with_gradient=_should_fuse_gradient(logits, reduction),
    )
    return _forward_operator(call).loss


def _should_fuse_gradient(logits: Tensor, reduction: str) -> bool:
    """Return whether the forward pass writes the gradient. A traced graph does not: it could not scale it in place."""
    return (
        reduction != "none"
        and logits.requires_grad
        and torch.is_grad_enabled()
        and logits.dtype in _ONE_PASS_DTYPES
        and not is_traced(logits)
    )


def _validate_inputs(
    logits: Tensor, target: Tensor, class_weight: Tensor | None, label_smoothing: float
) -> tuple[Tensor, Tensor | None]:
    checks.check_matrix("logits", logits)
    row_count, class_count = logits.shape
    if class_count == 0:
        raise ValueError("logits must have at least one class")
    checks.check_tensor("target", target)
    if target.dtype is not torch.int64:
        if target.dtype not in _INDEX_DTYPES:
            raise TypeError(f"target must hold integer class indices, not {target.dtype}")
        target = target.long()
    if target.shape != (row_count,):
        raise ValueError(f"target must have shape ({row_count},), not {tuple(target.shape)}")
    checks.check_same_device("target", target, logits)
    if not 0 <= checks.check_number("label_smoothing", label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    class_weight = checks.check_weights("class_weight", class_weight, class_count, logits)
    if class_weight is not None and class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weight cannot be learned, as in torch; detach it, or index it into sample_weight")
    return target, class_weight


def _save_context(ctx: Any, call: CrossEntropyEntropy, outputs: CrossEntropyOutputs) -> None:
    entropy_weights, entropy_scalar = (
        (call.entropy_weight, None) if isinstance(call.entropy_weight, Tensor) else (None, call.entropy_weight)
    )
    ctx.save_for_backward(
        call.logits,
        call.target,
        call.class_weight,
        call.sample_weight,
        entropy_weights,
        outputs.statistics,
        outputs.gradient,
    )
    ctx.scalars = entropy_scalar, call.ignore_index, call.label_smoothing


def _compute_reference_term(grad: Tensor, **inputs: Any) -> Tensor:
    return (grad * reference.cross_entropy_entropy(**inputs, reduction="none")).sum()


def _compute_backward(ctx: Any, grad: Tensor) -> Gradients:
    logits, target, class_weight, sample_weight, entropy_weights, statistics, unit_gradient = ctx.saved_tensors
    entropy_scalar, ignore_index, label_smoothing = ctx.scalars
    inputs: dict[str, Any] = {
        "logits": logits,
        "target": target,
        "class_weight": class_weight,
        "sample_weight": sample_weight,
        "entropy_weight": entropy_scalar if entropy_weights is None else entropy_weights,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
    }
    if torch.is_grad_enabled():
        return compute_differentiable_gradients(
            _compute_reference_term, _compute_row_gradient(grad, statistics), inputs
        )
    gradients = {}
    if unit_gradient.shape[0] and not is_traced(grad) and type(unit_gradient) is Tensor:
        # Unless the graph is retained, scale and return the stored gradient itself, which saves a copy.
        values = unit_gradient.clone() if _get_current_graph_task_keep_graph() else unit_gradient
        call = ScaleInPlace(values.contiguous(), grad)
        gradients["logits"] = select_implementation("scale_in_place", call)(call)
    elif logits.requires_grad:
        gradients["logits"] = _backward_operator(CrossEntropyEntropyBackward(grad, statistics.contiguous(), **inputs))
    if sample_weight is not None and sample_weight.requires_grad:
        unweighted: dict[str, Any] = inputs | {"sample_weight": None, "entropy_weight": 0.0}
        losses = _forward_operator(CrossEntropyEntropy(**unweighted, reduction=NONE, with_gradient=False)).loss
        gradients["sample_weight"] = _compute_row_gradient(grad, statistics) * losses
    if entropy_weights is not None and entropy_weights.requires_grad:
        _, residual_sum, mean_shifted = statistics[:-1].unbind(1)
        row_gradients = _compute_row_gradient(grad, statistics) * (residual_sum.log1p() - mean_shifted)
        gradients["entropy_weight"] = row_gradients.sum_to_size(entropy_weights.shape)
    return gradients


def _compute_row_gradient(grad: Tensor, statistics: Tensor) -> Tensor:
    """Return the gradient of each row's loss: `grad` divided by the divisor of the reduction."""
    return grad / statistics[-1, 0]


_forward_operator = Operator(CrossEntropyEntropy, save=_save_context, backward=_compute_backward, overload="one_pass")
_backward_operator = Operator(CrossEntropyEntropyBackward)
