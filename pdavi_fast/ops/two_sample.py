"""The permutation test on the unbiased MMD.

With a marking the rows of a side of n rows, and c = (n - 1) / (n + m - 2), that MMD is a multiple of the quadratic form
of a - c, plus a multiple of that of a column of ones. So each permutation is one column of one call.

The median distance is a poor bandwidth if most rows are nearly equal or one column dominates. So without `sigmas` a
second statistic is computed on standardised columns, and each split is scored by the larger of its two z-scores. Every
step treats the observed split like the others, so the p-value remains valid.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.blocks import disable_autograd, get_widest_dtype, split_row_blocks
from pdavi_fast.backends.protocol import KernelForms, MmdTest, MmdTestResult
from pdavi_fast.backends.torch.median import concatenate_rows, estimate_median_distance
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec
from pdavi_fast.ops import checks
from pdavi_fast.ops.kernel_arguments import build_kernel_spec
from pdavi_fast.ops.kernel_sums import compute_forms_noise_floor
from pdavi_fast.ops.operator import Operator

MEDIAN_MULTIPLES = (0.5, 1.0, 2.0)
MAX_MEDIAN_PAIRS = 8192  # all pairs of 128 rows, and enough for a bandwidth


class _Splits(NamedTuple):
    values: Tensor  # (n + m, 2 + permutations): ones, the observed split, then the random ones
    center: float


class _SplitStatistics(NamedTuple):
    statistic: Tensor  # the unbiased MMD² of the observed split
    scores: Tensor  # (1 + permutations,): z-scores over all splits, with the observed one first
    threshold: Tensor  # the observed score less its rounding error


def mmd_test(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    permutations: int = 1000,
    sigmas: float | Sequence[float] | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> MmdTestResult:
    """Test whether the rows of x and of y come from one distribution.

    Args:
        x: (n, d), with n at least 2.
        y: (m, d), with m at least 2.
        kernel: a family, as in `kernel_matrix`.
        permutations: the number of random splits of the pooled rows. The p-value is (1 + hits) / (1 + permutations).
        sigmas: one bandwidth for each kernel. The default is ½, 1 and 2 times the pooled rows' median distance, and
            the p-value then also covers a second statistic, on standardised columns.
        generator: seeds the splits, instead of torch's default generator.

    Returns:
        The scalars `.statistic`, which is the unbiased MMD², and `.p_value`. Neither has a gradient.

    Example:
        >>> mmd_test(torch.randn(50, 8), torch.randn(50, 8) + 3, permutations=99).p_value
        tensor(0.0100)
    """
    x, y = checks.check_matrix_pair(x, "y", y)
    checks.check_mmd_row_counts(x.shape[0], y.shape[0], unbiased=True)
    permutations = checks.check_integer("permutations", permutations)
    if permutations < 1:
        raise ValueError(f"permutations must be at least 1, not {permutations}")
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    kinds, scales, _ = build_kernel_spec(kernel, sigmas, MEDIAN_MULTIPLES, x)
    if isinstance(scales, Tensor):
        scales = scales.detach()
    seed = torch.randint(1 << 62, (), generator=generator, device="cpu" if generator is None else generator.device)
    return _test_operator(MmdTest(x.detach(), y.detach(), kinds, scales, sigmas is None, permutations, seed.to("cpu")))


def _draw_splits(call: MmdTest) -> _Splits:
    """Return each split as a column that is 1 on its smaller side and a constant elsewhere."""
    n, m, device = len(call.x), len(call.y), call.x.device
    # (a - c) / (1 - c) is 1 or -ratio. bfloat16 stores a level near -ratio exactly, and `center` corrects the rest.
    ratio = (min(n, m) - 1) / (max(n, m) - 1)
    low_level = -round(128 * ratio) / 128
    splits = torch.full((2 + call.permutations, n + m), low_level, dtype=torch.bfloat16, device=device)
    splits[0] = 1
    splits[1, slice(n) if n <= m else slice(n, None)] = 1
    generator = torch.Generator(device).manual_seed(int(call.seed))
    for block in split_row_blocks(splits[2:], n + m):
        block_splits = splits[2:][block]
        keys = torch.rand(block_splits.shape, generator=generator, device=device, dtype=torch.float32)
        block_splits.scatter_(1, keys.topk(min(n, m), sorted=False).indices, 1)
    return _Splits(splits.T, center=(low_level + ratio) / (1 + ratio))


def _compute_split_statistics(x: Tensor, y: Tensor, spec: KernelSpec, splits: _Splits) -> _SplitStatistics:
    n, m = sorted([len(x), len(y)])
    call = KernelForms(
        x,
        y,
        splits.values,
        splits.center,
        *spec,
        widths=[x.shape[1]],
        counts=[len(spec.kinds)],
        biased=False,
        band=[0, n + m],
        cross=False,
    )
    sums = select_implementation("kernel_forms", call)(call).sums
    dtype = sums.dtype
    sums = sums.to(get_widest_dtype(sums)) / (n * m * (n + m - 2) * (1 - splits.center) ** 2)
    statistics = sums[1:] * ((n + m - 1) * (m - 1) / (n - 1))
    deviation, mean = torch.std_mean(statistics, correction=0)
    scores = reference.divide_or_zero(statistics - mean, deviation)
    # A split that exchanges equal rows ties with the observed one up to rounding, and a tie is a hit.
    noise_floor = compute_forms_noise_floor(call, square_sums=mean.new_full((), 1 / n + 1 / m))
    tolerance = reference.divide_or_zero(noise_floor, deviation) + math.sqrt(torch.finfo(dtype).eps)
    return _SplitStatistics((statistics[0] + sums[0]).to(dtype), scores, scores[0] - tolerance)


def _build_default_specs(call: MmdTest, rows: Tensor) -> tuple[KernelSpec, KernelSpec]:
    """Return the kernels for the pooled `rows` and for their standardised columns, if `sigmas` was not given."""
    fixed = KernelSpec(call.kinds, call.scales, relative=[False] * len(call.kinds))
    if not KERNEL_FORMULAS[call.kinds[0]].has_bandwidth:
        return fixed, fixed
    median = estimate_median_distance(rows, MAX_MEDIAN_PAIRS)
    # The median is 0 if most rows are equal.
    unit = torch.where(median == 0, reference.compute_mean_squared_distance(rows, rows).sqrt(), median)
    alphas = call.scales.square() if isinstance(call.scales, Tensor) else [scale**2 for scale in call.scales]
    sigmas = torch.stack([unit * scale for scale in call.scales])
    return fixed._replace(scales=sigmas), KernelSpec(call.kinds, alphas, relative=[True] * len(call.kinds))


@disable_autograd
def _compute_outputs(call: MmdTest) -> MmdTestResult:
    splits = _draw_splits(call)
    if call.of_median:
        rows = concatenate_rows(call.x, call.y)
        spec, standardized_spec = _build_default_specs(call, rows)
        statistic, scores, threshold = _compute_split_statistics(call.x, call.y, spec, splits)
        x, y = reference.standardize_columns(rows).split([len(call.x), len(call.y)])
        standardized = _compute_split_statistics(x, y, standardized_spec, splits)
        scores, threshold = scores.maximum(standardized.scores), threshold.maximum(standardized.threshold)
    else:
        spec = KernelSpec(call.kinds, call.scales, relative=[False] * len(call.kinds))
        statistic, scores, threshold = _compute_split_statistics(call.x, call.y, spec, splits)
    hit_count = (scores[1:] >= threshold).sum(dtype=statistic.dtype)
    p_value = (1 + hit_count) / (1 + call.permutations)
    return MmdTestResult(statistic, p_value.masked_fill(threshold.isnan(), math.nan))


_test_operator = Operator(MmdTest, compute=_compute_outputs, overload="families")
