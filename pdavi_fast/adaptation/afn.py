"""Stepwise Adaptive Feature Norm (Xu et al., 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.modules.classifier import Classifier
from pdavi_fast.modules.headless import get_feature_width
from pdavi_fast.ops import checks

__all__ = ["AdaptiveFeatureNorm", "Block", "ImageClassifier"]


class AdaptiveFeatureNorm(nn.Module):
    """mean((‖f‖ - r)²), where r is each row's present length plus `delta`. From (n, d) to a scalar.

    The value is always delta²; the gradient lengthens every row.

    Example:
        >>> AdaptiveFeatureNorm(delta=2)(torch.randn(36, 1000))
        tensor(4.)
    """

    def __init__(self, delta: float) -> None:
        super().__init__()
        self.delta = checks.check_number("delta", delta)

    def forward(self, f: Tensor) -> Tensor:
        checks.check_matrix("f", f)
        lengths = torch.linalg.vector_norm(f.to(get_accumulator_dtype(f)), dim=1)
        # delta is not added to the lengths, where long rows would round it away.
        return nn.functional.mse_loss(lengths - lengths.detach(), torch.full_like(lengths, self.delta))


class Block(nn.Module):
    """Linear, BatchNorm, ReLU, and a dropout that keeps each row's expected squared length instead of its mean."""

    def __init__(self, in_features: int, bottleneck_dim: int = 1000, dropout_p: float = 0.5) -> None:
        super().__init__()
        self.fc = nn.Linear(in_features, bottleneck_dim)
        self.bn = nn.BatchNorm1d(bottleneck_dim)
        self.dropout = nn.Dropout(dropout_p)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.dropout(self.bn(self.fc(x)).relu_())
        return rows * (1 - self.dropout.p) ** 0.5 if self.training else rows


class ImageClassifier(Classifier):
    """A `Classifier` whose bottleneck is `num_blocks` `Block`s."""

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        num_blocks: int = 1,
        bottleneck_dim: int = 1000,
        dropout_p: float = 0.5,
        **kwargs: Any,
    ) -> None:
        checks.check_positive("num_blocks", num_blocks)
        widths = [get_feature_width(backbone)] + [bottleneck_dim] * (num_blocks - 1)
        first, *later = blocks = [Block(width, bottleneck_dim, dropout_p) for width in widths]
        bottleneck = nn.Sequential(nn.Sequential(first), *later)  # nested as TLlib's checkpoint keys are
        super().__init__(backbone, num_classes, bottleneck, bottleneck_dim, **kwargs)
        for block in blocks:
            _initialize_linear(block.fc)
            nn.init.normal_(block.bn.weight, mean=1.0, std=0.01)
        for layer in self.head.modules():
            if isinstance(layer, nn.Linear):
                _initialize_linear(layer)

    def get_parameters(self, base_lr: float = 1.0) -> list[dict[str, Any]]:
        """Parameter groups for SGD: all at the optimiser's own rate, and only the new layers with momentum."""
        new_layers = [{"params": layer.parameters(), "momentum": 0.9} for layer in (self.bottleneck, self.head)]
        return [{"params": self.backbone.parameters()}, *new_layers]


def _initialize_linear(layer: nn.Linear) -> None:
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.01)
