"""The row weights of Importance Weighted Adversarial Nets (Zhang et al., 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pdavi_fast.adaptation.dann import ImageClassifier, compute_source_logits
from pdavi_fast.modules.row_weights import ClassGroups
from pdavi_fast.ops import checks

__all__ = ["ImageClassifier", "ImportanceWeightModule"]

_MEAN_EPSILON = 1e-5  # as in TLlib: the weights tend to 0 when D tends to 1 on every row


class ImportanceWeightModule:
    """Weights source rows by the discriminator's probability that they are from the target.

    Args:
        discriminator: D, from features to the probability (n, 1) that they are from the source.
        partial_classes_index: the classes that the target truly has, for `get_partial_classes_weight` alone.

    Example:
        >>> ImportanceWeightModule(DomainDiscriminator(256, 1024)).get_importance_weight(torch.randn(36, 256)).shape
        torch.Size([36, 1])
    """

    def __init__(self, discriminator: nn.Module, partial_classes_index: Sequence[int] | None = None) -> None:
        self.discriminator = discriminator
        self.partial_classes_index = partial_classes_index
        self._class_groups = ClassGroups(partial_classes_index)

    def get_importance_weight(self, feature: Tensor) -> Tensor:
        """(1 - D) / (mean(1 - D) + 1e-5), as (n, 1) with no gradient."""
        checks.check_floating("feature", feature)
        with torch.no_grad():
            if feature.dtype.itemsize < 4 or _is_autocast_enabled(feature):  # D would round to 1
                weights = compute_source_logits(self.discriminator, feature, sigmoid=True).neg().sigmoid_()
            else:
                weights = torch.rsub(self.discriminator(feature).flatten(), 1)
                checks.check_shape("the discriminator's output", weights, feature.shape[:1], feature)
            return (weights / (weights.mean() + _MEAN_EPSILON))[:, None]

    def get_partial_classes_weight(self, weights: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For monitoring: the mean weight of the rows labelled within `partial_classes_index`, and that of the rest."""
        checks.check_tensor("labels", labels)
        checks.check_shape("labels", labels, (weights.numel(),), weights)
        return self._class_groups.compute_mean_weights(weights.flatten(), labels)


def _is_autocast_enabled(feature: Tensor) -> bool:
    return torch.amp.is_autocast_available(feature.device.type) and torch.is_autocast_enabled(feature.device.type)
