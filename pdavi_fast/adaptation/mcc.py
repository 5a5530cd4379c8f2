"""Minimum Class Confusion (Jin et al., 2020)."""

from torch import Tensor, nn

from pdavi_fast.adaptation.dann import ImageClassifier
from pdavi_fast.modules.row_weights import compute_entropy_weights, compute_tempered_softmax
from pdavi_fast.ops import checks

__all__ = ["ImageClassifier", "MinimumClassConfusionLoss"]

_MASS_EPSILON = 1e-20  # a class with no probability mass has a confusion of 1, which is its limit


class MinimumClassConfusionLoss(nn.Module):
    """The off-diagonal fraction of Pᵀ diag(w) P, averaged over its rows. From target logits (n, classes) to a scalar.

    P is softmax(logits / temperature), and w = 1 + exp(-entropy) has no gradient. P's rows sum to 1, so the fraction of
    class j is 1 - Σ w pⱼ² / Σ w pⱼ, and the matrix is never formed.

    Example:
        >>> MinimumClassConfusionLoss(temperature=2.5)(torch.zeros(36, 4))
        tensor(0.7500)
    """

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = checks.check_positive("temperature", temperature)

    def forward(self, logits: Tensor) -> Tensor:
        probabilities = compute_tempered_softmax("logits", logits, self.temperature)
        mass = probabilities * compute_entropy_weights(probabilities)[:, None]
        return 1 - ((mass * probabilities).sum(0) / (mass.sum(0) + _MASS_EPSILON)).mean()
