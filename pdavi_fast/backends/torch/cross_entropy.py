"""Weighted cross-entropy plus entropy."""

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import disable_autograd
from pdavi_fast.backends.protocol import (
    MEAN,
    NONE,
    WEIGHTED_MEAN,
    CrossEntropyEntropy,
    CrossEntropyEntropyBackward,
    CrossEntropyOutputs,
    ScaleInPlace,
    get_accumulator_dtype,
)


def _prepare_targets(
    shifted: Tensor, target: Tensor, class_weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mask of rows that are not ignored, their labels clamped to an (n, 1) index, and their class weights.

    The weight is 0 for an ignored row and NaN for a label out of range.
    """
    is_labeled = target != ignore_index
    index = target.clamp(0, shifted.shape[1] - 1)
    out_of_range = is_labeled & (index != target)
    if target.is_cpu and out_of_range.any():
        raise IndexError(f"target holds {int(target[out_of_range][0])}, outside the {shifted.shape[1]} classes")
    weight = is_labeled.to(shifted.dtype)
    if class_weight is not None:
        weight = torch.where(is_labeled, class_weight.to(shifted.dtype)[index], 0)
    return is_labeled, index[:, None], weight.masked_fill(out_of_range, torch.nan)


def _compute_smoothing_weights(shifted: Tensor, class_weight: Tensor | None, label_smoothing: float) -> Tensor:
    class_count = shifted.shape[1]
    weights = shifted.new_ones(class_count) if class_weight is None else class_weight.to(shifted.dtype)
    return weights * (label_smoothing / class_count)


@disable_autograd
def cross_entropy_entropy(call: CrossEntropyEntropy) -> CrossEntropyOutputs:
    logits = call.logits.to(get_accumulator_dtype(call.logits))
    row_max, max_index = logits.max(1, keepdim=True)
    shifted = logits - row_max
    residual_terms = shifted.exp().scatter_(1, max_index, 0)
    residual_sum = residual_terms.sum(1) + (row_max - row_max)[:, 0]  # NaN if row_max is not finite
    mean_shifted = (residual_terms * shifted.clamp_min(torch.finfo(logits.dtype).min)).sum(1) / (1 + residual_sum)
    log_sum = residual_sum.log1p()

    is_labeled, index, target_weight = _prepare_targets(shifted, call.target, call.class_weight, call.ignore_index)
    losses = (1 - call.label_smoothing) * target_weight * (log_sum - shifted.gather(1, index)[:, 0])
    if call.label_smoothing:
        losses += (
            (log_sum[:, None] - shifted) * _compute_smoothing_weights(shifted, call.class_weight, call.label_smoothing)
        ).sum(1)
    losses.masked_fill_(~is_labeled, 0)
    if call.sample_weight is not None:
        losses *= call.sample_weight
    losses += call.entropy_weight * (log_sum - mean_shifted)
    losses.masked_fill_(~is_labeled & (call.entropy_weight == 0), 0)

    divisor = (
        target_weight.sum()
        if call.reduction == WEIGHTED_MEAN
        else residual_sum.new_full((), len(residual_sum) * (call.reduction == MEAN))
    )
    divisor = divisor.masked_fill(divisor == 0, 1)
    outputs = call._replace(with_gradient=False).allocate_outputs()
    torch.cat(
        [torch.stack([row_max[:, 0], residual_sum, mean_shifted], 1), divisor.expand(1, 3)], out=outputs.statistics
    )
    outputs.loss.copy_(losses if call.reduction == NONE else losses.sum() / divisor)
    return outputs


@disable_autograd
def cross_entropy_entropy_backward(call: CrossEntropyEntropyBackward) -> Tensor:
    row_max, residual_sum, mean_shifted = call.statistics[:-1].split(1, 1)
    shifted = (call.logits - row_max).clamp_min_(torch.finfo(call.statistics.dtype).min)
    p = shifted.exp().div_(1 + residual_sum)
    grad = (call.grad.to(p.dtype) / call.statistics[-1, 0]).expand(len(p))
    is_labeled, index, target_weight = _prepare_targets(shifted, call.target, call.class_weight, call.ignore_index)
    row_scale = grad if call.sample_weight is None else grad * call.sample_weight.to(p.dtype)

    p_target_minus_one = torch.where(
        shifted.gather(1, index) == 0, -residual_sum / (1 + residual_sum), p.gather(1, index) - 1
    )
    result = p.scatter(1, index, p_target_minus_one).mul_(
        ((1 - call.label_smoothing) * target_weight * row_scale)[:, None]
    )
    if call.label_smoothing:
        smoothing = _compute_smoothing_weights(shifted, call.class_weight, call.label_smoothing)
        result.addcmul_(p * smoothing.sum() - smoothing, (row_scale * is_labeled)[:, None])
    result.addcmul_(shifted.sub_(mean_shifted).mul_(p), (-grad * call.entropy_weight)[:, None])
    result.masked_fill_((~is_labeled & (call.entropy_weight == 0))[:, None], 0)
    return result.to(call.logits.dtype).contiguous()


@disable_autograd
def scale_in_place(call: ScaleInPlace) -> Tensor:
    return call.values.mul_(call.factor[None])  # a 0-d factor would be rounded to the values' dtype
