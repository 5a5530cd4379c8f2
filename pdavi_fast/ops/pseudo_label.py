"""Pseudo-labels by Jensen-Shannon similarity to class centres."""

import torch
from torch import Tensor

from pdavi_fast.backends.protocol import PseudoLabel
from pdavi_fast.ops import checks
from pdavi_fast.ops.operator import Operator


def pseudo_label(
    x: Tensor, centers: Tensor, *, temperature: float | Tensor = 1.0, threshold: float | Tensor = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Label rows by p = softmax over classes of (1 - JS / ln 2) / temperature, in one pass and with no gradient.

    Args:
        x: (n, d) logits.
        centers: (classes, d) logits.
        temperature: positive; smaller is sharper.
        threshold: the minimum confidence of the rows that are included in the class mass.

    Returns:
        Labels argmax p (n,), confidence max p (n,), and class mass (classes,): the sum of p over the confident rows.
    """
    x, centers = checks.check_matrix_pair(x, "centers", centers)
    if centers.shape[0] == 0:
        raise ValueError("centers must have at least one row")
    if isinstance(temperature, Tensor):
        temperature = checks.check_scalar_tensor("temperature", temperature.detach(), x)
        temperature = torch.threshold(temperature, 0, torch.nan)
    else:
        temperature = checks.check_positive("temperature", temperature)
    if isinstance(threshold, Tensor):
        threshold = checks.check_scalar_tensor("threshold", threshold.detach(), x)
    else:
        threshold = checks.check_number("threshold", threshold)
    outputs = _forward_operator(PseudoLabel(x.detach(), centers.detach(), temperature, threshold))
    return outputs.labels, outputs.confidence, outputs.class_mass


_forward_operator = Operator(PseudoLabel)
