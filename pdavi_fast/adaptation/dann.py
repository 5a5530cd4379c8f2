"""Domain-adversarial training (Ganin et al., 2016)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.modules.classifier import BottleneckClassifier
from pdavi_fast.modules.grl import WarmStartGradientReverseLayer
from pdavi_fast.modules.logits import compute_logits
from pdavi_fast.modules.row_weights import apply_weights
from pdavi_fast.ops import checks
from pdavi_fast.reference import reduce_rows


class DomainAdversarialLoss(nn.Module):
    """½(mean of -w log D(source) + mean of -w log(1 - D(target))), with the features' gradient reversed.

    It takes features (n, ...) and (m, ...), and optionally weights (n,) and (m,), which are not normalised.

    Args:
        domain_discriminator: D, from features to the probability (n, 1) that they are from the source.
        reduction: "mean", "sum" or "none".
        grl: the reversal layer; by default a warm start that advances with every call.
        sigmoid: if false, D gives two logits (n, 2), for target and source, and "mean" is over all n + m rows.

    Example:
        >>> loss = DomainAdversarialLoss(DomainDiscriminator(256, 1024))
        >>> loss(torch.randn(32, 256), torch.randn(20, 256)).shape
        torch.Size([])
    """

    def __init__(
        self,
        domain_discriminator: nn.Module,
        reduction: str = "mean",
        grl: nn.Module | None = None,
        sigmoid: bool = True,
    ) -> None:
        super().__init__()
        checks.check_option("reduction", reduction, ("none", "mean", "sum"))
        self.grl = WarmStartGradientReverseLayer(auto_step=True) if grl is None else grl
        self.domain_discriminator = domain_discriminator
        self.reduction = reduction
        self.sigmoid = sigmoid
        self.domain_discriminator_accuracy: Tensor | None = None  # of the last call, in percent

    def forward(self, f_s: Tensor, f_t: Tensor, w_s: Tensor | None = None, w_t: Tensor | None = None) -> Tensor:
        _check_features(f_s, f_t)
        n, m = f_s.shape[0], f_t.shape[0]
        if self.sigmoid and self.reduction == "none" and n != m:
            raise ValueError(f'reduction="none" averages row i of both sides, but f_s has {n} rows and f_t has {m}')
        w_s, w_t = checks.check_weights("w_s", w_s, n, f_s), checks.check_weights("w_t", w_t, m, f_s)
        features = self.grl(torch.cat([f_s, f_t]))
        source, target = compute_source_logits(self.domain_discriminator, features, self.sigmoid).split([n, m])
        if self.sigmoid:
            self.domain_discriminator_accuracy = 50 * ((source >= 0).sum() / n + (target < 0).sum() / m)
        else:
            self.domain_discriminator_accuracy = compute_accuracy_percent(source, target)
        source, target = compute_log_likelihoods(source, target)
        source, target = apply_weights(source, w_s), apply_weights(target, w_t)
        # As in TLlib, the sides count equally with a sigmoid, and the rows do without one.
        if not self.sigmoid:
            return reduce_rows(-torch.cat([source, target]), self.reduction)
        losses = -0.5 * (reduce_rows(source, self.reduction) + reduce_rows(target, self.reduction))
        return losses[:, None] if self.reduction == "none" else losses


class ImageClassifier(BottleneckClassifier):
    """A `Classifier` with a Linear-BatchNorm-ReLU bottleneck. CDAN, BSP, MCC and IWAN train it too."""


def compute_source_logits(discriminator: Callable[[Tensor], Tensor], features: Tensor, sigmoid: bool) -> Tensor:
    """Return the log-odds (rows,) that each row is from the source, in at least float32."""
    rows = features.shape[0]
    output = compute_logits(discriminator, features) if sigmoid else discriminator(features)
    shapes = ((rows, 1), (rows,)) if sigmoid else ((rows, 2),)
    if tuple(output.shape) not in shapes:
        raise ValueError(
            f"with sigmoid={sigmoid}, domain_discriminator must give shape {shapes[0]}, not {tuple(output.shape)}"
        )
    return (output if sigmoid else output.to(get_accumulator_dtype(output)).diff()).reshape(rows)


def compute_log_likelihoods(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each row's true domain, from the results of `compute_source_logits`."""
    return F.logsigmoid(source), F.logsigmoid(-target)


def compute_accuracy_percent(source: Tensor, target: Tensor) -> Tensor:
    return 100 * torch.cat([source >= 0, target < 0]).mean(dtype=torch.float32)


def _check_features(f_s: Any, f_t: Any) -> None:
    for name, features in (("f_s", f_s), ("f_t", f_t)):
        checks.check_floating(name, features)
        if features.dim() < 2 or features.shape[0] == 0:
            raise ValueError(f"{name} must have shape (rows, ...) with at least one row, not {tuple(features.shape)}")
    checks.check_same_device("f_t", f_t, f_s)
    if f_s.shape[1:] != f_t.shape[1:]:
        raise ValueError(f"rows of f_t have shape {tuple(f_t.shape[1:])}, but those of f_s {tuple(f_s.shape[1:])}")
