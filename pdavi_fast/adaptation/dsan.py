"""The loss of the Deep Subdomain Adaptation Network (Zhu et al., 2021)."""

from collections.abc import Iterable

from torch import Tensor

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.backends.torch.weights import validate_nonnegative
from pdavi_fast.modules.discrepancy import Kernel, build_module_list, compute_class_discrepancies
from pdavi_fast.modules.group_loss import GroupLoss
from pdavi_fast.ops import checks
from pdavi_fast.ops.batches import build_connected_zeros
from pdavi_fast.ops.group import Group, gather_weighted_rows
from pdavi_fast.ops.one_hot import encode_one_hot
from pdavi_fast.ops.operator import is_traced


class LocalMaximumMeanDiscrepancy(GroupLoss):
    """LMMD: the mean of `class_mmd` over the classes that the batch has on both sides, or 0 if there are none.

    It takes (n, d) source rows, (m, d) target rows, (n,) source labels, of which -1 is no class, and (m, classes)
    target probabilities. The target has a class if that is the most probable for one of its rows.

    Args:
        kernels: callables from the pooled rows to their kernel matrix. No matrix is formed if all are
            `GaussianKernel`, `LaplaceKernel`, `InverseMultiquadricKernel` or `CauchyKernel`, in any combination.
        group: a torch.distributed group, to use the rows of all its ranks.

    Example:
        >>> loss = LocalMaximumMeanDiscrepancy([GaussianKernel(alpha=2.0**k) for k in range(-3, 2)])
        >>> loss(torch.randn(36, 256), torch.randn(20, 256), torch.randint(31, (36,)), torch.rand(20, 31)).shape
        torch.Size([])
    """

    def __init__(self, kernels: Iterable[Kernel], *, group: Group = None) -> None:
        super().__init__(group)
        self.kernels = build_module_list("kernels", kernels)

    def forward(self, z_s: Tensor, z_t: Tensor, labels_s: Tensor, probabilities_t: Tensor) -> Tensor:
        z_s, z_t = checks.check_matrix_pair(z_s, "z_t", z_t, "z_s")
        target = checks.check_columns("probabilities_t", probabilities_t, z_t.shape[0], z_s)
        checks.check_indices("labels_s", labels_s, z_s)
        source = encode_one_hot("labels_s", labels_s, target.shape[1], get_accumulator_dtype(z_s), min_index=-1)
        group = self.group
        if group is not None:
            z_s, z_t, source, target = gather_weighted_rows(z_s, z_t, source, target, group)
        if source.numel() == 0 or target.numel() == 0:
            return build_connected_zeros((), z_s, z_t, target)
        target = validate_nonnegative("probabilities_t", target, readable=not is_traced(target))
        probabilities = target.detach()
        predicted = (probabilities * (probabilities == probabilities.amax(1, keepdim=True))).amax(0)
        shared = predicted.logical_and(source.amax(0))
        values = compute_class_discrepancies(z_s, z_t, source * shared, target, list(self.kernels), group)
        return values.sum() / shared.sum().clamp_min(1)
