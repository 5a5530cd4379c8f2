"""The loss terms of equations 1, 6, 8, 9 and 17.

Each takes one joined batch, source rows first. `source_weight` (n,) is w_y for each source row, and its length says
where the target's rows start. `pseudo_labels` (m,) is `UNLABELLED` for the target rows that are not confident.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from pdavi_fast.method.paper.networks import ClassPrior, DiagonalGaussian
from pdavi_fast.ops import cross_entropy_entropy

NEGLIGIBLE = 1e-20  # smaller probabilities lead to subnormal numbers, which slow a CPU's matrix product


def adversarial_loss(domain_logits: Tensor, source_weight: Tensor) -> Tensor:
    """Equation 1, from (n + m, 2) logits whose second column stands for the source."""
    rows = len(domain_logits)
    is_source = F.pad(torch.ones_like(source_weight, dtype=torch.int64), (0, rows - len(source_weight)))
    weight = _domain_means(source_weight, rows)
    return cross_entropy_entropy(domain_logits, is_source, sample_weight=weight, reduction="sum")


def classification_loss(
    logits: Tensor,
    labels: Tensor,
    source_weight: Tensor,
    pseudo_labels: Tensor,
    *,
    entropy_weight: float = 0.0,
    pseudo_label_weight: float = 1.0,
) -> Tensor:
    """Equation 6 plus `entropy_weight` times equation 17, in one pass over the (n + m, classes) logits."""
    sample_weight, row_entropy_weight = classification_weights(
        source_weight, pseudo_labels, entropy_weight, pseudo_label_weight
    )
    joined = torch.cat([labels, pseudo_labels])
    return cross_entropy_entropy(
        logits, joined, sample_weight=sample_weight, entropy_weight=row_entropy_weight, reduction="sum"
    )


def classification_weights(
    source_weight: Tensor, pseudo_labels: Tensor, entropy_weight: float, pseudo_label_weight: float
) -> tuple[Tensor, Tensor]:
    """Each row's weight on its cross-entropy and on its entropy, which turn a sum into equations 6 and 17."""
    n, m = len(source_weight), len(pseudo_labels)
    per_confident_row = pseudo_label_weight / (pseudo_labels >= 0).sum(dtype=source_weight.dtype).clamp(min=1)
    return (
        torch.cat([source_weight / n, per_confident_row.expand(m)]),
        F.pad(source_weight.new_zeros(n), (0, m), value=entropy_weight / max(m, 1)),
    )


def reconstruction_loss(reconstructed: Tensor, x: Tensor, source_weight: Tensor) -> Tensor:
    """Equation 8. No gradient reaches `x`, so a backbone cannot make its own output easier to reconstruct."""
    distances = torch.linalg.vector_norm(reconstructed - x.detach(), dim=1)
    return (_domain_means(source_weight, len(x)) * distances).sum()


def alignment_loss(logits: Tensor, posterior: DiagonalGaussian, prior: ClassPrior, pseudo_labels: Tensor) -> Tensor:
    """Equation 9 in closed form, averaged over the source and confident target rows."""
    dtype, size = prior.mean.dtype, prior.mean.shape[1]
    mean, log_variance = (part.to(dtype) for part in posterior)
    used = F.pad((pseudo_labels >= 0).to(dtype), (len(logits) - len(pseudo_labels), 0), value=1)
    device = logits.device.type  # the expanded squares cancel, so they are kept from autocast
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        norms = log_variance.exp().addcmul(mean, mean).sum(1, keepdim=True) + torch.linalg.vecdot(
            prior.mean, prior.mean
        )
        squares = norms.addmm(mean, prior.mean.T, alpha=-2)  # (rows, classes) expected squared distances
        by_class = torch.addcmul(size * prior.log_variance, squares, prior.log_variance.neg().exp())
        probabilities = F.threshold(logits.softmax(1, dtype=dtype), NEGLIGIBLE, 0)
        twice = torch.linalg.vecdot(probabilities, by_class) - log_variance.sum(1)
        return twice @ (used / (2 * used.sum())) - size / 2


def _domain_means(source_weight: Tensor, rows: int) -> Tensor:
    """Row weights that give the source's weighted mean plus the target's mean."""
    n = len(source_weight)
    return F.pad(source_weight / n, (0, rows - n), value=1 / max(rows - n, 1))
