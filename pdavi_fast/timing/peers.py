"""The operations as a careful user would write them in torch for speed, to time the kernels against."""

import torch
import torch.nn.functional as F
from torch import Tensor

ALPHAS = (0.125, 0.25, 0.5, 1.0, 2.0)
ENTROPY_WEIGHT = 0.1


def _exponents(x: Tensor, sigma: float | None = None) -> Tensor:
    """-D / 2σ², where σ² is by default the mean of the squared distances D."""
    norms = x.square().sum(1)
    distances = torch.addmm(norms[:, None] + norms, x, x.T, alpha=-2).clamp_min(0)
    return distances * (-0.5 / (distances.detach().mean() if sigma is None else sigma**2))


def gaussian_kernel(x: Tensor, sigma: float | None = None) -> Tensor:
    return _exponents(x, sigma).exp()


def kernel_sum(x: Tensor, sigma: float | None = None) -> Tensor:
    """The sum of the kernels whose variances are ALPHAS times σ²."""
    exponents = _exponents(x, sigma)
    kernel = (exponents / ALPHAS[0]).exp()
    for alpha in ALPHAS[1:]:
        kernel = kernel + (exponents / alpha).exp()
    return kernel


def mmd(x: Tensor, y: Tensor, sigma: float | None = None) -> Tensor:
    weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
    return weights @ kernel_sum(torch.cat([x, y]), sigma) @ weights


def js_divergence(x: Tensor, centers: Tensor) -> Tensor:
    log_p, log_q = x.log_softmax(1), centers.log_softmax(1)
    p, q = log_p.exp(), log_q.exp()
    mixture = (0.5 * p)[:, None] + 0.5 * q
    return 0.5 * ((p * log_p).sum(1, keepdim=True) + (q * log_q).sum(1)) - (mixture * mixture.log()).sum(2)


def cross_entropy_entropy(logits: Tensor, target: Tensor) -> Tensor:
    log_p = logits.log_softmax(1)
    return F.nll_loss(log_p, target) - (log_p.exp() * log_p).sum() * (ENTROPY_WEIGHT / len(logits))
