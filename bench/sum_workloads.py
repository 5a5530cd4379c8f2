"""The kernel sums as benchmarks call them, and their peers."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import pdavi_fast
from pdavi_fast.timing.workloads import Operation, Workload

ALPHAS = (0.5, 1.0, 2.0)
MEDIAN_MULTIPLES = (0.5, 1.0, 2.0)
PERMUTATIONS = 1000

# From the pooled rows, their kernels' variances and some columns, to K @ columns.
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


def matrix_product(pooled: Tensor, variances: Tensor, columns: Tensor) -> Tensor:
    norms = pooled.square().sum(1)
    distances = torch.addmm(norms[:, None] + norms, pooled, pooled.T, alpha=-2).clamp_min(0)
    first, *rest = ((distances * rate).exp() for rate in -0.5 / variances)
    return sum(rest, first) @ columns


def keops_product(pooled: Tensor, variances: Tensor, columns: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    distances = LazyTensor(pooled[:, None]).sqdist(LazyTensor(pooled[None]))
    return (distances * LazyTensor(-0.5 / variances)).exp().sum(-1) @ columns.contiguous()


def class_mmd(x: Tensor, y: Tensor, x_weights: Tensor, y_weights: Tensor, product: Product = matrix_product) -> Tensor:
    x_total, y_total, pooled = x_weights.sum(0), y_weights.sum(0), torch.cat([x, y])
    weights = torch.cat([x_weights / x_total.clamp_min(1e-30), y_weights / -y_total.clamp_min(1e-30)])
    variances = 2 * pooled.detach().var(0, correction=0).sum() * pooled.new_tensor(ALPHAS)
    return (weights * product(pooled, variances, weights)).sum(0) * ((x_total > 0) & (y_total > 0))


@torch.no_grad()
def mmd_test(x: Tensor, y: Tensor, product: Product = matrix_product, median: float | None = None) -> Tensor:
    """The statistic, kept dependent on the p-value. With sides of one size it follows from the forms of ±1 and of 1."""
    n, pooled = len(x), torch.cat([x, y])
    if median is None:
        some = pooled[:: max(1, n // 64)]  # as few pairs as ours takes
        median = torch.cdist(some, some).flatten().sort().values[len(some) * (len(some) + 1) // 2]
    chosen = torch.rand(PERMUTATIONS, 2 * n, device=x.device).topk(n, sorted=False).indices
    given = torch.stack([torch.ones_like(pooled[:, 0]), (torch.arange(2 * n, device=x.device) < n) * 2.0 - 1])
    signs = torch.cat([given, x.new_full((PERMUTATIONS, 2 * n), -1).scatter(1, chosen, 1)]).T
    variances = (median * x.new_tensor(MEDIAN_MULTIPLES)).square()
    forms = (signs * product(pooled, variances, signs)).sum(0) - 2 * n * len(variances)
    statistic = ((2 * n - 1) * forms[1] + forms[0]) / (n * n * (2 * n - 2))
    return statistic * ((forms[1:] >= forms[1]).float().mean() > 0)


def torchdrift_test() -> Operation:
    from torchdrift.detectors.mmd import kernel_mmd

    return lambda x, y: kernel_mmd(x, y, n_perm=PERMUTATIONS)[0]


@dataclasses.dataclass(frozen=True)
class ByClass(Workload):
    """Shapes are rows a side, width and classes. The weights are one-hot labels and probabilities, and not learned."""

    def inputs(self, shape, dtype=torch.float32, device="cpu", requires_grad=True, spread=1.0) -> list[Tensor]:
        x, y, source, target = super().inputs(shape, dtype, device, requires_grad, spread)
        return [x, y, F.one_hot(source.argmax(1), shape[2]).to(dtype), target.detach().softmax(1)]


@dataclasses.dataclass(frozen=True)
class ForwardOnly(Workload):
    def inputs(self, shape, dtype=torch.float32, device="cpu", requires_grad=False, spread=1.0) -> list[Tensor]:
        return super().inputs(shape, dtype, device, False, spread)


def _workload(kind: type[Workload], title: str, function: Operation, peer: Operation) -> Workload:
    def matrices(rows: int, *widths: int) -> list[tuple[int, int]]:
        return [(rows, width) for width in widths for _ in range(2)]

    return kind(title, "rows a side × width", {}, matrices, function, lambda *_: function, peer)


def _our_test(x: Tensor, y: Tensor, sigmas: list[float] | None = None) -> Tensor:
    return pdavi_fast.mmd_test(x, y, permutations=PERMUTATIONS, sigmas=sigmas).statistic


def _noise_median(x: Tensor) -> float:
    """About the median distance of unit noise."""
    return (2 * x.shape[1]) ** 0.5


SUM_WORKLOADS = {
    "class_mmd": _workload(ByClass, "Class-wise MMD", pdavi_fast.class_mmd, class_mmd),
    "mmd_test": _workload(ForwardOnly, f"MMD test, {PERMUTATIONS:,} permutations", _our_test, mmd_test),
    # With one bandwidth for all, the peers' errors can be told.
    "fixed_mmd_test": _workload(
        ForwardOnly,
        f"MMD test, {PERMUTATIONS:,} permutations, fixed σ",
        lambda x, y: _our_test(x, y, sigmas=[_noise_median(x) * multiple for multiple in MEDIAN_MULTIPLES]),
        lambda x, y: mmd_test(x, y, median=_noise_median(x)),
    ),
}
