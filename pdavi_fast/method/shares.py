"""Moving a classifier's thresholds until it predicts given class shares."""

import torch
from torch import Tensor

ITERATIONS = 20


def bias_for_shares(logits: Tensor, mass: Tensor) -> Tensor:
    """The (classes,) bias at which the rows' probabilities sum to about `mass`, by Sinkhorn's scaling."""
    odds = (logits - logits.amax(1, keepdim=True)).clamp_(min=-40).exp_()
    factors = torch.ones_like(mass)
    for _ in range(ITERATIONS):
        found = factors * ((odds @ factors).reciprocal() @ odds)
        factors *= ((mass + 0.01) / (found + 0.01)).clamp(1 / 3, 3)
    return factors.log()
