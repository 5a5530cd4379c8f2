"""Entropy, Jensen-Shannon divergence and pseudo-labels."""

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.blocks import disable_autograd, split_row_blocks
from pdavi_fast.backends.protocol import (
    Entropy,
    EntropyBackward,
    JsDivergence,
    JsDivergenceBackward,
    JsGradients,
    PseudoLabel,
    PseudoLabelOutputs,
    get_accumulator_dtype,
)


@disable_autograd
def entropy(call: Entropy) -> Tensor:
    return reference.entropy(call.probabilities.to(get_accumulator_dtype(call.probabilities)))


@disable_autograd
def entropy_backward(call: EntropyBackward) -> Tensor:
    logs = reference.floored_log(call.probabilities.to(get_accumulator_dtype(call.probabilities)))
    return logs.add_(1).mul_(-call.grad[:, None]).to(call.probabilities.dtype).contiguous()


def _compute_probabilities(rows: Tensor, from_logits: bool) -> Tensor:
    rows = rows.to(get_accumulator_dtype(rows))
    return reference.floored_probability(rows.softmax(1) if from_logits else rows).contiguous()


def _compute_divergences(p: Tensor, q: Tensor) -> Tensor:
    mixture = (p[:, None] + q).mul_(0.5)
    # Logarithms of ratios are near 0 between similar rows, and so are their rounding errors.
    terms = (p[:, None] / mixture).log_().mul_(p[:, None]).addcmul_(torch.div(q, mixture, out=mixture).log_(), q)
    return terms.sum(2).mul_(0.5).clamp_(0, reference.LN2)


@disable_autograd
def js_divergence(call: JsDivergence) -> Tensor:
    q = _compute_probabilities(call.centers, call.from_logits)
    result = call.allocate_outputs()
    for rows in split_row_blocks(call.x, q.numel()):
        result[rows] = _compute_divergences(_compute_probabilities(call.x[rows], call.from_logits), q)
    return result


@disable_autograd
def js_divergence_backward(call: JsDivergenceBackward) -> JsGradients:
    p, q = _compute_probabilities(call.x, call.from_logits), _compute_probabilities(call.centers, call.from_logits)
    grad_p, grad_q = torch.empty_like(p), torch.zeros_like(q)
    for rows in split_row_blocks(p, q.numel()):
        half_grad = 0.5 * call.grad[rows, :, None].to(p.dtype)
        mixture = (p[rows, None] + q).mul_(0.5)
        grad_p[rows] = (p[rows, None] / mixture).log_().mul_(half_grad).sum(1)
        grad_q += (q / mixture).log_().mul_(half_grad).sum(0)
    if call.from_logits:
        grad_p, grad_q = (s * (g - (s * g).sum(1, keepdim=True)) for s, g in ((p, grad_p), (q, grad_q)))
    return JsGradients(grad_p.to(call.x.dtype), grad_q.to(call.x.dtype))


@disable_autograd
def pseudo_label(call: PseudoLabel) -> PseudoLabelOutputs:
    q = _compute_probabilities(call.centers, True)
    labels, confidence, class_mass = call.allocate_outputs()
    class_mass.zero_()
    compensation = torch.zeros_like(class_mass)  # Kahan summation: there may be a million blocks
    for rows in split_row_blocks(call.x, q.numel()):
        divergence = _compute_divergences(_compute_probabilities(call.x[rows], True), q)
        labels[rows], confidence[rows], mass = reference.label_by_divergence(
            divergence, call.temperature, call.threshold
        )
        mass -= compensation
        total = class_mass + mass
        compensation, class_mass = (total - class_mass) - mass, total
    return PseudoLabelOutputs(labels, confidence, class_mass)
