"""Batch Spectral Penalization (Chen et al., 2019)."""

from torch import Tensor, nn

from pdavi_fast.adaptation.dann import ImageClassifier
from pdavi_fast.ops.second_moments import compute_spectral_penalty

__all__ = ["BatchSpectralPenalizationLoss", "ImageClassifier"]


class BatchSpectralPenalizationLoss(nn.Module):
    """σ₁(f_s)² + σ₁(f_t)², σ₁ being the largest singular value. From (n, d) and (m, d) to a scalar.

    Example:
        >>> BatchSpectralPenalizationLoss()(torch.tensor([[3.0, 4.0]]), torch.eye(2))
        tensor(26.)
    """

    def forward(self, f_s: Tensor, f_t: Tensor) -> Tensor:
        return compute_spectral_penalty(f_s, f_t)
