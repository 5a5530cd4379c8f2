"""Every kernel family, batches, groups, HSIC and CKA as the benchmarks call them, and their peers in plain torch.

The peers take distances from one matrix product, as speed-conscious code does. They do not handle cancellation.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pdavi_fast
from pdavi_fast.kernel_spec import KERNEL_FORMULAS
from pdavi_fast.timing.workloads import Operation, Workload

MMD_ALPHAS = (0.5, 1.0, 2.0)
GROUP_COUNT = 30


def compute_spread(rows: Tensor) -> Tensor:
    """Return the mean squared distance, (..., 1, 1)."""
    return 2 * rows.detach().var(-2, correction=0, keepdim=True).sum(-1, keepdim=True)


def compute_kernel(x: Tensor, y: Tensor, *, kernel: str, spread: Tensor, alphas: tuple[float, ...]) -> Tensor:
    if kernel == "polynomial":
        return ((x / x.shape[-1]) @ y.mT + 1) ** 3
    norms = x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2)
    distances = (torch.addmm if x.dim() == 2 else torch.baddbmm)(norms, x, y.mT, alpha=-2).clamp_min(1e-12)
    if kernel in ("laplace", "energy"):
        distances = distances.sqrt()
    if kernel == "energy":
        return -distances
    formulas = {
        "gaussian": lambda variance: (distances * (-0.5 / variance)).exp(),
        "laplace": lambda variance: (distances * -variance.rsqrt()).exp(),
        "imq": lambda variance: (distances * (1 / variance) + 1).rsqrt(),
        "cauchy": lambda variance: (distances * (1 / variance) + 1).reciprocal(),
    }
    first, *others = (formulas[kernel](alpha * spread) for alpha in alphas)
    return sum(others, first)


def compute_matrix(x: Tensor, *, kernel: str, alphas: tuple[float, ...] = (1.0,)) -> Tensor:
    return compute_kernel(x, x, kernel=kernel, spread=compute_spread(x), alphas=alphas)


def compute_mmd(x: Tensor, y: Tensor, *, kernel: str) -> Tensor:
    """From three blocks, which are three quarters of the pooled matrix."""
    evaluate = partial(compute_kernel, kernel=kernel, spread=compute_spread(torch.cat([x, y], -2)), alphas=MMD_ALPHAS)
    return evaluate(x, x).mean((-2, -1)) + evaluate(y, y).mean((-2, -1)) - 2 * evaluate(x, y).mean((-2, -1))


def compute_pairwise_mmd(x: Tensor, groups: Tensor) -> Tensor:
    columns = F.one_hot(groups, GROUP_COUNT).to(x.dtype)
    columns = columns / columns.sum(0).clamp_min(1)
    means = columns.T @ (compute_matrix(x, kernel="gaussian", alphas=MMD_ALPHAS) @ columns)
    return means.diagonal()[:, None] + means.diagonal() - 2 * means


def compute_centered_matrix(x: Tensor) -> Tensor:
    matrix = compute_matrix(x, kernel="gaussian")
    means = matrix.mean(1)
    offsets = means - means.mean() / 2
    return matrix - offsets[:, None] - offsets


def compute_hsic(x: Tensor, y: Tensor) -> Tensor:
    return (compute_centered_matrix(x) * compute_matrix(y, kernel="gaussian")).sum() / (len(x) - 1) ** 2


def compute_cka(x: Tensor, y: Tensor) -> Tensor:
    first, second = compute_centered_matrix(x), compute_centered_matrix(y)
    return (first * second).sum() * (first.square().sum() * second.square().sum()).rsqrt()


@dataclasses.dataclass(frozen=True)
class FamilyWorkload(Workload):
    """Shapes are an optional batch size, the rows of each input, and the width."""

    product_count: float = 1.5  # the least number of rows × rows × width matrix products, forward + backward
    has_groups: bool = False

    def inputs(self, shape, dtype=torch.float32, device="cpu", requires_grad=True, spread=1.0) -> list[Tensor]:
        inputs = super().inputs(shape, dtype, device, requires_grad, spread)
        return [*inputs, torch.arange(shape[0], device=device) % GROUP_COUNT] if self.has_groups else inputs

    def count_flops(self, shape: tuple[int, ...]) -> float:
        return 2 * self.product_count * math.prod(shape) * shape[-2]


def build_workload(title: str, function: Operation, peer: Operation, *, input_count: int, **fields: object) -> Workload:
    matrices: Callable[..., list] = lambda *shape: [shape] * input_count  # noqa: E731
    return FamilyWorkload(title, "rows × width", {}, matrices, function, lambda *_: function, peer, **fields)


# With symmetry, distances take half a product and the gradient one. MMD's pooled rows have four times the pairs, and
# an operation whose upstream gradient is not a scalar computes the distances twice, unless it stores them.
FAMILY_WORKLOADS = {
    **{
        f"{kernel}_matrix": build_workload(
            f"`kernel_matrix`, {kernel}",
            partial(pdavi_fast.kernel_matrix, kernel=kernel),
            partial(compute_matrix, kernel=kernel),
            input_count=1,
        )
        for kernel in KERNEL_FORMULAS
    },
    **{
        f"{kernel}_mmd": build_workload(
            f"`mmd`, {kernel}",
            partial(pdavi_fast.mmd, kernel=kernel),
            partial(compute_mmd, kernel=kernel),
            input_count=2,
            product_count=6,
        )
        for kernel in KERNEL_FORMULAS
    },
    "groups": build_workload(
        f"`pairwise_mmd`, {GROUP_COUNT} groups",
        partial(pdavi_fast.pairwise_mmd, group_count=GROUP_COUNT),
        compute_pairwise_mmd,
        input_count=1,
        product_count=2,
        has_groups=True,
    ),
    "hsic": build_workload("`hsic`", pdavi_fast.hsic, compute_hsic, input_count=2, product_count=4),
    "cka": build_workload("`cka`", pdavi_fast.cka, compute_cka, input_count=2, product_count=4),
}
