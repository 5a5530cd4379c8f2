"""Margin Disparity Discrepancy (Zhang et al., 2019), for classification."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.modules.classifier import build_parameter_groups
from pdavi_fast.modules.grl import WarmStartGradientReverseLayer
from pdavi_fast.modules.headless import build_global_pool, get_feature_width, remove_head
from pdavi_fast.modules.row_weights import apply_weights
from pdavi_fast.ops import checks
from pdavi_fast.reference import reduce_rows

__all__ = ["ClassificationMarginDisparityDiscrepancy", "ImageClassifier"]

_LOG_SHIFT = 1e-6  # TLlib's bound on a target row's loss, which its results depend on


class ClassificationMarginDisparityDiscrepancy(nn.Module):
    """margin · mean(w_s log p) over the source + mean(w_t log(1 - p + 1e-6)) over the target. Training subtracts it.

    p is the probability that the adversarial head gives to the main head's best class. It takes both heads' logits on
    the source (n, classes) and on the target (m, classes), and optionally weights (n,) and (m,).

    Args:
        reduction: "mean", "sum", or "none", which adds row i of both sides.

    Example:
        >>> ClassificationMarginDisparityDiscrepancy(margin=4)(*torch.zeros(4, 36, 2))
        tensor(-3.4657)
    """

    def __init__(self, margin: float = 4, reduction: str = "mean") -> None:
        super().__init__()
        checks.check_option("reduction", reduction, ("none", "mean", "sum"))
        self.margin = checks.check_number("margin", margin)
        self.reduction = reduction

    def forward(
        self,
        y_s: Tensor,
        y_s_adv: Tensor,
        y_t: Tensor,
        y_t_adv: Tensor,
        w_s: Tensor | None = None,
        w_t: Tensor | None = None,
    ) -> Tensor:
        source_labels, target_labels = _predict_labels("y_s", y_s, y_s_adv), _predict_labels("y_t", y_t, y_t_adv)
        w_s, w_t = (
            checks.check_weights("w_s", w_s, y_s.shape[0], y_s),
            checks.check_weights("w_t", w_t, y_t.shape[0], y_t),
        )
        if self.reduction == "none" and y_s.shape[0] != y_t.shape[0]:
            raise ValueError(f'reduction="none" adds row i of both sides, but they have {len(y_s)} and {len(y_t)} rows')
        log_probabilities = y_s_adv.log_softmax(1, get_accumulator_dtype(y_s_adv))
        if w_s is None:
            source = F.nll_loss(log_probabilities, source_labels, reduction=self.reduction)
        else:
            source = self._reduce_losses(
                apply_weights(F.nll_loss(log_probabilities, source_labels, reduction="none"), w_s)
            )
        # 1 - p as the sum of the other classes, which avoids cancellation near p = 1.
        shifted = (
            y_t_adv.softmax(1, get_accumulator_dtype(y_t_adv)).scatter(1, target_labels.unsqueeze(1), _LOG_SHIFT).sum(1)
        )
        target = shifted.clamp_max(1).log()
        return torch.sub(self._reduce_losses(apply_weights(target, w_t)), source, alpha=self.margin)

    def _reduce_losses(self, losses: Tensor) -> Tensor:
        return losses.mean() if self.reduction == "mean" else reduce_rows(losses, self.reduction)


def _predict_labels(name: str, main: Tensor, adversarial: Tensor) -> Tensor:
    """Validate both heads' logits and return the argmax of `main`."""
    checks.check_matrix(name, main)
    checks.check_matrix(f"{name}_adv", adversarial)
    checks.check_shape(f"{name}_adv", adversarial, main.shape, main)
    if main.numel() == 0:
        raise ValueError(f"{name} must have at least one row and one class, not shape {tuple(main.shape)}")
    return main.detach().max(1).indices  # faster on a CPU than argmax


class ImageClassifier(nn.Module):
    """A backbone and bottleneck under a main head and, behind a gradient reversal, an adversarial one.

    It gives both heads' logits in training mode, and otherwise the main head's. Call `step()` after each batch.

    Args:
        width: of each head's hidden layer.
        grl: by default a warm start from 0 to 0.1.
        backbone, finetune, pool_layer: as in `Classifier`.
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        bottleneck_dim: int = 1024,
        width: int = 1024,
        grl: WarmStartGradientReverseLayer | None = None,
        finetune: bool = True,
        pool_layer: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.finetune = finetune
        self.backbone = remove_head(backbone)
        # Layers are built and drawn in TLlib's order, so that a seed gives its weights.
        linear = nn.Linear(get_feature_width(backbone), bottleneck_dim)
        _initialize_linear(linear, std=0.005, bias=0.1)
        pool = build_global_pool(self.backbone) if pool_layer is None else pool_layer
        self.bottleneck = nn.Sequential(pool, linear, nn.BatchNorm1d(bottleneck_dim), nn.ReLU(), nn.Dropout(0.5))
        self.head, self.adv_head = (
            nn.Sequential(nn.Linear(bottleneck_dim, width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(width, num_classes))
            for _ in range(2)
        )
        for layer in (self.head[0], self.adv_head[0], self.head[-1], self.adv_head[-1]):
            _initialize_linear(layer, std=0.01, bias=0.0)
        self.grl_layer = WarmStartGradientReverseLayer(hi=0.1) if grl is None else grl

    def forward(self, x: Tensor) -> Any:
        features = self.bottleneck(self.backbone(x))
        logits = self.head(features)
        return (logits, self.adv_head(self.grl_layer(features))) if self.training else logits

    def step(self) -> None:
        """Advances the warm start."""
        self.grl_layer.step()

    def get_parameters(self, base_lr: float = 1.0) -> list[dict[str, Any]]:
        """Parameter groups for an optimiser, with learning rates relative to the scheduler's."""
        return build_parameter_groups(
            self.backbone, [self.bottleneck, self.head, self.adv_head], base_lr, self.finetune
        )


def _initialize_linear(layer: Any, std: float, bias: float) -> None:
    nn.init.normal_(layer.weight, std=std)
    nn.init.constant_(layer.bias, bias)
