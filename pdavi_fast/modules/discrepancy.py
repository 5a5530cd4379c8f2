"""The estimators behind MK-MMD, JMMD, which multiplies the kernels of several layers, and LMMD."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pdavi_fast import reference
from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.modules.checkpoints import PlainList
from pdavi_fast.modules.kernels import RadialKernel
from pdavi_fast.ops import checks
from pdavi_fast.ops.class_mmd import build_signed_columns, compute_column_mmds
from pdavi_fast.ops.group import Group, gather_rows
from pdavi_fast.ops.kernel_arguments import check_sigma_tensor
from pdavi_fast.ops.mmd import compute_joint_mmd
from pdavi_fast.ops.operator import is_traced, is_transformed

Kernel = Callable[[Tensor], Tensor]
_FUSED_FORWARD = RadialKernel.forward


class Function(nn.Module):
    """A module that wraps a plain callable. Pickles refer to this class by name."""

    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, features: Any) -> Tensor:
        return self.function(features)


def build_module_list(name: str, callables: Iterable[Kernel]) -> nn.ModuleList:
    """Return `callables` as submodules, so that their parameters are trained, moved and saved."""
    if not isinstance(callables, Iterable):
        raise TypeError(f"{name} must be a sequence, not {type(callables).__name__}")
    items = list(callables)
    if not items:
        raise ValueError(f"{name} must not be empty")
    if not all(map(callable, items)):
        raise TypeError(f"{name} must hold modules or other callables")
    list_type = nn.ModuleList if isinstance(callables, nn.Module) else PlainList
    return list_type(item if isinstance(item, nn.Module) else Function(item) for item in items)


def compute_discrepancy(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    layers: Sequence[Sequence[Any]],
    linear: bool,
    group: Group = None,
) -> Tensor:
    """Return unbiased MMD² + 1/(n - 1) + 1/(m - 1), from each layer's validated sources, targets and kernels."""
    if group is not None:
        dtypes = [z.dtype for z in sources]
        sources, targets = (list(map(Tensor.to, side, dtypes)) for side in gather_rows(sources, targets, group))
    n, m = sources[0].shape[0], targets[0].shape[0]
    if n < 2 or m < 2:
        raise ValueError(f"unbiased MMD needs at least two rows on each side, but z_s has {n} and z_t has {m}")
    offset = 1 / (n - 1) + 1 / (m - 1)
    kernels = [kernel for layer in layers for kernel in layer]
    is_fusable = _are_fusable(kernels)
    if is_fusable and not linear:
        return _compute_fused_discrepancy(sources, targets, layers, kernels, offset, group)

    pooled = [torch.cat(sides) for sides in zip(sources, targets, strict=True)]
    if linear and is_fusable and _are_matrices_faster(pooled, layers):
        sums = [
            _sum_kernel_matrices(_promote_to_accumulator(z), layer) for z, layer in zip(pooled, layers, strict=True)
        ]
        weights = _build_cyclic_weight_matrix(n, m, sums[0].dtype)
    elif linear:
        indices, weights = _build_cyclic_pair_indices(n, m, pooled[0])
        sums = [
            _evaluate_cyclic_kernels(z, layer, indices)
            if is_fusable
            else _sum_kernel_matrices(z, layer)[_split_cyclic_pairs(indices)]
            for z, layer in zip(pooled, layers, strict=True)
        ]
    else:
        sums = [_sum_kernel_matrices(z, layer) for z, layer in zip(pooled, layers, strict=True)]
        signed_weights = reference.compute_signed_weights(sums[0][:n], sums[0][n:], x_weight=None, y_weight=None)
        weights = reference.compute_pair_weights(signed_weights, n, unbiased=True)
    return math.prod(sums, start=weights).sum() + offset


def compute_class_discrepancies(
    z_s: Tensor, z_t: Tensor, source_weights: Tensor, target_weights: Tensor, kernels: list[Any], group: Group
) -> Tensor:
    """Return `class_mmd` under the sum of `kernels`, from arguments that are validated, gathered and not empty."""
    if not _are_fusable(kernels):
        matrix = _sum_kernel_matrices(torch.cat([z_s, z_t]), kernels)
        weights = build_signed_columns(matrix, source_weights, target_weights)
        with torch.autocast(matrix.device.type, enabled=False):
            return (matrix @ weights * weights).sum(0)
    spec = _build_spec([z_s], [z_t], [kernels], kernels)
    values, sigmas = compute_column_mmds(z_s, z_t, source_weights, target_weights, spec, group=group)
    _store_bandwidths(kernels, sigmas)
    return values


def _are_fusable(kernels: Sequence[Any]) -> bool:
    return all([type(kernel).forward is _FUSED_FORWARD for kernel in kernels])  # noqa: C419 (a list is faster)


def _build_spec(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    layers: Sequence[Sequence[RadialKernel]],
    kernels: list[RadialKernel],
) -> KernelSpec:
    """Return the spec of `kernels`, which are those of all `layers` in order."""
    relative = [kernel.track_running_stats for kernel in kernels]
    scales: Any = [kernel.alpha if kernel.track_running_stats else kernel.get_fixed_sigma() for kernel in kernels]
    if not all(relative) and any(isinstance(scale, Tensor) for scale in scales):
        # The operation learns σs only where all of them are explicit.
        by_layer = zip(sources, targets, layers, strict=True)
        scales = torch.cat(
            [_compute_sigmas(_promote_to_accumulator(torch.cat([x, y])), layer) for x, y, layer in by_layer]
        )
        relative = [False] * len(kernels)
    return KernelSpec([kernel.kind for kernel in kernels], scales, relative)


def _compute_fused_discrepancy(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    layers: Sequence[Sequence[RadialKernel]],
    kernels: list[RadialKernel],
    offset: float,
    group: Group,
) -> Tensor:
    spec = _build_spec(sources, targets, layers, kernels)
    if len(layers) == 1:
        x, y = sources[0], targets[0]
        widths, counts = [x.shape[1]], [len(kernels)]
    else:
        x, y = torch.cat(list(sources), 1), torch.cat(list(targets), 1)
        widths, counts = [z.shape[1] for z in sources], [len(layer) for layer in layers]
    outputs = compute_joint_mmd(x, y, spec, widths=widths, counts=counts, unbiased=True, offset=offset, group=group)
    _store_bandwidths(kernels, outputs.sigmas)
    return outputs.value


def _store_bandwidths(kernels: Sequence[RadialKernel], sigmas: Tensor) -> None:
    if is_transformed():  # a transform's tensors must not outlive it
        return
    for index, kernel in enumerate(kernels):
        if kernel.track_running_stats:
            kernel.bandwidth.estimate = sigmas, index


def _promote_to_accumulator(tensor: Tensor) -> Tensor:
    return tensor.to(get_accumulator_dtype(tensor))


def _compute_sigmas(pooled: Tensor, kernels: Sequence[RadialKernel]) -> Tensor:
    """Return each kernel's σ on the `pooled` rows, in O(nd)."""
    estimated = any(kernel.track_running_stats for kernel in kernels)
    unit = reference.compute_mean_squared_distance(pooled, pooled).sqrt() if estimated else pooled.new_ones(())

    def compute_sigma(kernel: RadialKernel) -> Tensor:
        if kernel.track_running_stats:
            return unit * kernel.alpha**0.5
        fixed = kernel.get_fixed_sigma()
        if not isinstance(fixed, Tensor):
            return pooled.new_ones(()) * fixed
        sigma = checks.check_scalar_tensor("sigma", fixed, pooled, shape=(1,))
        return check_sigma_tensor("sigma", sigma, kernel.kind).to(pooled.dtype).squeeze(0)

    return torch.stack([compute_sigma(kernel) for kernel in kernels])


def _build_cyclic_pair_indices(n: int, m: int, template: Tensor) -> tuple[Tensor, Tensor]:
    """Return each side's pooled row indices, cycled to one more than the longer side, and their pairs' weights."""
    length = max(n, m)
    steps = torch.arange(length + 1, device=template.device)
    cross_weight = 0.5 if length == 2 else 1.0  # with two rows each pair occurs twice, and dalib counts it once
    same_side = torch.eye(2, dtype=get_accumulator_dtype(template), device=template.device)[..., None]
    return torch.stack([steps % n, steps % m + n]), (same_side * (1 + cross_weight) - cross_weight) / length


def _split_cyclic_pairs(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return entry i and entry i + 1 of each side, as two views that broadcast to (2, 2, rows, ...)."""
    return indices[:, None, :-1], indices[:, 1:]


def _are_matrices_faster(pooled: Sequence[Tensor], layers: Sequence[Sequence[Any]]) -> bool:
    """Return whether reading linear mode's pairs from fused kernel matrices is faster than gathering their rows."""
    if is_traced(pooled[0]) or not pooled[0].is_cpu:
        return False
    # Microseconds, forward and backward.
    costs = [
        len(layer) * (22 + len(z) ** 2 * (z.shape[1] + 20) / 40_000) for z, layer in zip(pooled, layers, strict=True)
    ]
    return sum(costs) < 200 * len(layers)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _build_cyclic_weight_matrix(n: int, m: int, dtype: torch.dtype) -> Tensor:
    """Return the weights of `_build_cyclic_pair_indices` as a matrix over the pooled rows."""
    matrix = torch.zeros(n + m, n + m, dtype=dtype, device="cpu")
    indices, weights = _build_cyclic_pair_indices(n, m, matrix)
    return matrix.index_put_(_split_cyclic_pairs(indices), weights, accumulate=True)


def _evaluate_cyclic_kernels(pooled: Tensor, kernels: Sequence[RadialKernel], indices: Tensor) -> Tensor:
    pooled = _promote_to_accumulator(pooled)
    sigmas = _compute_sigmas(pooled, kernels)
    _store_bandwidths(kernels, sigmas.detach())
    # Of torch's ways to gather rows and square their differences, these two have the cheapest backward pass.
    left, right = torch.broadcast_tensors(*_split_cyclic_pairs(F.embedding(indices, pooled)))
    distances = F.mse_loss(left, right, reduction="none").sum(-1)
    return reference.evaluate_kernel_sum(distances, [kernel.kind for kernel in kernels], sigmas)


def _sum_kernel_matrices(pooled: Tensor, kernels: Sequence[Kernel]) -> Tensor:
    matrices = [kernel(pooled) for kernel in kernels]
    for matrix in matrices:
        if matrix.shape != (pooled.shape[0],) * 2:
            raise ValueError(
                f"kernels must give a square matrix over the {len(pooled)} rows, not {tuple(matrix.shape)}"
            )
    return sum(matrices[1:], _promote_to_accumulator(matrices[0]))
