"""The loss of Deep CORAL (Sun and Saenko, 2016)."""

from torch import Tensor, nn

from pdavi_fast.ops.second_moments import compute_correlation_alignment


class CorrelationAlignmentLoss(nn.Module):
    """mean((μ_s - μ_t)²) + mean((C_s - C_t)²) over the column means μ and the unbiased covariance matrices C.

    From (n, d) and (m, d) to a scalar. No d × d matrix is formed while n + m is at most d / 4.

    Example:
        >>> CorrelationAlignmentLoss()(torch.tensor([[-1.0], [1.0]]), torch.ones(3, 1))
        tensor(5.)
    """

    def forward(self, f_s: Tensor, f_t: Tensor) -> Tensor:
        return compute_correlation_alignment(f_s, f_t)
