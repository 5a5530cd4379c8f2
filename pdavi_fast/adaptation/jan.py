"""Joint Adaptation Networks (Long et al., 2017)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pdavi_fast.modules.classifier import BottleneckClassifier
from pdavi_fast.modules.discrepancy import Kernel, build_module_list, compute_discrepancy
from pdavi_fast.modules.grl import GradientReverseLayer
from pdavi_fast.modules.group_loss import GroupLoss
from pdavi_fast.ops import checks
from pdavi_fast.ops.group import Group


class JointMultipleKernelMaximumMeanDiscrepancy(GroupLoss):
    """JMMD: MK-MMD under the product, over layers, of each layer's sum of kernels.

    It takes a sequence of (n, dₗ) source layers and one of (m, dₗ) target layers, and gives a scalar.

    Args:
        kernels: for each layer, its kernels.
        linear: pair row i with row i + 1 alone, which is noisier and costs O(nd).
        thetas: for each layer, a module that its pooled rows go through first, such as `Theta`.
        group: a torch.distributed group, to use the rows of all its ranks.

    Example:
        >>> loss = JointMultipleKernelMaximumMeanDiscrepancy([[GaussianKernel()], [GaussianKernel(alpha=2.0)]])
        >>> loss([torch.randn(36, 256), torch.rand(36, 31)], [torch.randn(36, 256), torch.rand(36, 31)]).shape
        torch.Size([])
    """

    def __init__(
        self,
        kernels: Iterable[Iterable[Kernel]],
        linear: bool = True,
        thetas: Sequence[nn.Module] | None = None,
        *,
        group: Group = None,
    ) -> None:
        super().__init__(group)
        self.kernels: Any = build_module_list(
            "kernels", [build_module_list("each layer's kernels", layer) for layer in kernels]
        )
        self.linear = linear
        self.thetas = build_module_list("thetas", thetas) if thetas else None
        if self.thetas is not None and len(self.thetas) != len(self.kernels):
            raise ValueError(f"thetas has {len(self.thetas)} layers, but kernels has {len(self.kernels)}")

    def forward(self, z_s: Sequence[Tensor], z_t: Sequence[Tensor]) -> Tensor:
        layers = [list(layer) for layer in self.kernels]
        for name, side in (("z_s", z_s), ("z_t", z_t)):
            if len(side) != len(layers):
                raise ValueError(f"{name} has {len(side)} layers, but kernels has {len(layers)}")
        pairs = [checks.check_matrix_pair(x, "z_t", y, "z_s") for x, y in zip(z_s, z_t, strict=True)]
        row_counts = [side.shape[0] for side in pairs[0]]
        for x, y in pairs[1:]:
            if [x.shape[0], y.shape[0]] != row_counts:
                raise ValueError(f"every layer of z_s and z_t must have {row_counts} rows, not {[len(x), len(y)]}")
        if self.thetas is not None:
            pairs = [theta(torch.cat(pair)).split(row_counts) for theta, pair in zip(self.thetas, pairs, strict=True)]
        return compute_discrepancy([x for x, _ in pairs], [y for _, y in pairs], layers, self.linear, self.group)


class Theta(nn.Module):
    """Adversarial JAN's linear map, at first the identity. It learns to raise the loss that the features lower."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.reverse = GradientReverseLayer()
        self.layer1 = nn.Linear(dim, dim)
        nn.init.eye_(self.layer1.weight)
        nn.init.zeros_(self.layer1.bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.reverse(self.layer1(self.reverse(features)))


class ImageClassifier(BottleneckClassifier):
    """A `Classifier` with a Linear-BatchNorm-ReLU-Dropout bottleneck."""

    @staticmethod
    def activation(width: int) -> list[nn.Module]:
        return [nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.5)]
