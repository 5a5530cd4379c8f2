"""Deep Adaptation Networks (Long et al., 2015)."""

from collections.abc import Iterable

from torch import Tensor, nn

from pdavi_fast.modules.classifier import BottleneckClassifier
from pdavi_fast.modules.discrepancy import Kernel, build_module_list, compute_discrepancy
from pdavi_fast.modules.group_loss import GroupLoss
from pdavi_fast.ops import checks
from pdavi_fast.ops.group import Group


class MultipleKernelMaximumMeanDiscrepancy(GroupLoss):
    """MK-MMD: unbiased MMD² under the sum of `kernels`, plus 1/(n - 1) + 1/(m - 1). From (n, d) and (m, d) to a scalar.

    Args:
        kernels: callables from the pooled rows to their kernel matrix. No matrix is formed if all are
            `GaussianKernel`, `LaplaceKernel`, `InverseMultiquadricKernel` or `CauchyKernel`, in any combination.
        linear: pair row i with row i + 1 alone, which is noisier and costs O(nd).
        group: a torch.distributed group, to use the rows of all its ranks.

    Example:
        >>> loss = MultipleKernelMaximumMeanDiscrepancy([GaussianKernel(alpha=2.0**k) for k in range(-3, 2)])
        >>> loss(torch.randn(36, 256), torch.randn(20, 256)).shape
        torch.Size([])
    """

    def __init__(self, kernels: Iterable[Kernel], linear: bool = False, *, group: Group = None) -> None:
        super().__init__(group)
        self.kernels = build_module_list("kernels", kernels)
        self.linear = linear

    def forward(self, z_s: Tensor, z_t: Tensor) -> Tensor:
        z_s, z_t = checks.check_matrix_pair(z_s, "z_t", z_t, "z_s")
        return compute_discrepancy((z_s,), (z_t,), (list(self.kernels),), self.linear, self.group)


class ImageClassifier(BottleneckClassifier):
    """A `Classifier` with a Linear-ReLU-Dropout bottleneck."""

    @staticmethod
    def activation(width: int) -> list[nn.Module]:
        return [nn.ReLU(), nn.Dropout(0.5)]
