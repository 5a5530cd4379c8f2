"""The image classifier that the adaptation methods train."""

from typing import Any

from torch import Tensor, nn

from pdavi_fast.modules.headless import build_global_pool, get_feature_width, remove_head
from pdavi_fast.ops import checks

BACKBONE_LR_FACTOR = 0.1  # the learning rate of a pretrained backbone, relative to that of the new layers


class Classifier(nn.Module):
    """Backbone, pooling, bottleneck and head. Returns (logits, features) in training mode, otherwise the logits.

    Args:
        backbone: a timm or torchvision model, whose own head is skipped, or any module with `out_features`.
        bottleneck: a module from the pooled features to `bottleneck_dim` columns; by default none.
        head: by default a linear layer.
        finetune: `get_parameters` gives the backbone a tenth of the learning rate.
        pool_layer: by default the mean over positions or tokens, channels first or last, unless the backbone pools.

    Example:
        >>> logits, features = Classifier(torchvision.models.resnet18(), 31)(torch.randn(2, 3, 64, 64))
        >>> logits.shape, features.shape
        (torch.Size([2, 31]), torch.Size([2, 512]))
    """

    def __init__(
        self,
        backbone: nn.Module,
        num_classes: int,
        bottleneck: nn.Module | None = None,
        bottleneck_dim: int = -1,
        head: nn.Module | None = None,
        finetune: bool = True,
        pool_layer: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if bottleneck is not None:
            checks.check_positive("bottleneck_dim", bottleneck_dim)
        self.num_classes = num_classes
        self.finetune = finetune
        self._features_dim = get_feature_width(backbone) if bottleneck is None else bottleneck_dim
        self.backbone = remove_head(backbone)
        self.pool_layer = build_global_pool(self.backbone) if pool_layer is None else pool_layer
        self.bottleneck = nn.Identity() if bottleneck is None else bottleneck
        self.head = nn.Linear(self._features_dim, num_classes) if head is None else head

    @property
    def features_dim(self) -> int:
        """The width of the features that the head takes."""
        return self._features_dim

    def forward(self, x: Tensor) -> Any:
        features = self.bottleneck(self.pool_layer(self.backbone(x)))
        logits = self.head(features)
        return (logits, features) if self.training else logits

    def get_parameters(self, base_lr: float = 1.0) -> list[dict[str, Any]]:
        """Return parameter groups for an optimiser, with learning rates relative to the scheduler's."""
        return build_parameter_groups(self.backbone, [self.bottleneck, self.head], base_lr, self.finetune)


class ImageClassifier(Classifier):
    """`Classifier`, under TLlib's second name for it."""


class BottleneckClassifier(Classifier):
    """A `Classifier` whose bottleneck is a linear layer and, unless `activation` is overridden, BatchNorm and ReLU."""

    def __init__(self, backbone: nn.Module, num_classes: int, bottleneck_dim: int = 256, **kwargs: Any) -> None:
        checks.check_positive("bottleneck_dim", bottleneck_dim)
        bottleneck = nn.Sequential(
            nn.Linear(get_feature_width(backbone), bottleneck_dim), *self.activation(bottleneck_dim)
        )
        super().__init__(backbone, num_classes, bottleneck, bottleneck_dim, **kwargs)

    @staticmethod
    def activation(width: int) -> list[nn.Module]:
        """Return the layers that follow the bottleneck's linear layer."""
        return [nn.BatchNorm1d(width), nn.ReLU()]


def build_parameter_groups(
    backbone: nn.Module, new_layers: list[nn.Module], base_lr: float, finetune: bool
) -> list[dict[str, Any]]:
    backbone_group = {"params": backbone.parameters(), "lr": base_lr * (BACKBONE_LR_FACTOR if finetune else 1.0)}
    return [backbone_group, *({"params": layer.parameters(), "lr": base_lr} for layer in new_layers)]
