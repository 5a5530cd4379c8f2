"""Each operation as its definition, in plain torch.

In float64 this is the specification that every back end is tested against. It also supplies second and higher
derivatives, one block of rows at a time. It does not validate arguments or limit memory. Rows are (..., n, d), and a
tensor of bandwidths is (..., kernels).
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pdavi_fast.kernel_spec import KERNEL_FORMULAS, is_radial, split_kinds

LN2 = math.log(2.0)

Bandwidths = float | Sequence[float] | Tensor


def divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return `numerator / denominator`, or 0 where `denominator` is 0."""
    return numerator / denominator.masked_fill(denominator == 0, math.inf)


def compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return (x.unsqueeze(-2) - y.unsqueeze(-3)).square().sum(-1)


def compute_mean_squared_distance(x: Tensor, y: Tensor) -> Tensor:
    """Return the mean of ‖xᵢ - yⱼ‖² in O((n + m)d), with no gradient. It is exactly 0 if all rows are equal."""
    origin = x.detach()[..., :1, :].sum(-2, keepdim=True)

    def compute_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows.detach() - origin
        mean = rows.mean(-2, keepdim=True)
        return mean, (rows - mean).square().sum(-1).mean(-1)

    x_mean, x_variance = compute_moments(x)
    if y is x:
        return 2 * x_variance
    y_mean, y_variance = compute_moments(y)
    return x_variance + y_variance + (x_mean - y_mean).square().sum((-2, -1))


def compute_pair_statistics(x: Tensor, y: Tensor, kinds: Sequence[str]) -> Tensor:
    """Return the (..., n, m) matrix that `kinds` are functions of: ‖xᵢ - yⱼ‖² if they are radial, else xᵢ · yⱼ / d."""
    return compute_squared_distances(x, y) if is_radial(kinds) else x @ y.mT / max(x.shape[-1], 1)


def compute_mean_statistic(x: Tensor, y: Tensor, kinds: Sequence[str]) -> Tensor:
    """Return the mean of `compute_pair_statistics` in O((n + m)d), with no gradient."""
    if is_radial(kinds):
        return compute_mean_squared_distance(x, y)
    return (x.detach().mean(-2) * y.detach().mean(-2)).sum(-1) / max(x.shape[-1], 1)


def compute_kernel_argument(statistics: Tensor, kind: str, sigma: Tensor) -> Tensor:
    """Return the argument t of `kind`'s formula, from `compute_pair_statistics` and a `sigma` that broadcasts."""
    formula = KERNEL_FORMULAS[kind]
    if formula.statistic == "distance":
        is_zero = statistics == 0  # masked on both sides of the root, so that every derivative there is 0
        statistics = statistics.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    if not formula.has_bandwidth:
        return statistics
    # An estimated σ is 0 only if all rows are equal, where t is 0 at any finite rate.
    rate = sigma.masked_fill(sigma == 0, math.inf).reciprocal()
    return statistics * (rate.abs() if formula.statistic == "distance" else rate.square())


def evaluate_kernel_sum(statistics: Tensor, kinds: Sequence[str], sigmas: Tensor) -> Tensor:
    """Return the sum of the kernels at the (..., n, m) result of `compute_pair_statistics`."""
    if any(kind != kinds[0] for kind in kinds):
        kernels = zip(kinds, sigmas.split(1, -1), strict=True)
        return torch.stack([evaluate_kernel_sum(statistics, [kind], sigma) for kind, sigma in kernels]).sum(0)
    arguments = compute_kernel_argument(statistics.unsqueeze(-3), kinds[0], sigmas[..., None, None])
    return KERNEL_FORMULAS[kinds[0]].compute_value_and_derivative(arguments)[0].sum(-3)


def compute_kernel_sum(x: Tensor, y: Tensor, kinds: Sequence[str], sigmas: Tensor) -> Tensor:
    """Return the sum of the (..., n, m) kernel matrices of `kinds`."""
    return evaluate_kernel_sum(compute_pair_statistics(x, y, kinds), kinds, sigmas)


def compute_kernel_diagonal(rows: Tensor, kinds: Sequence[str], sigmas: Tensor) -> Tensor:
    """Return the (n,) values k(z, z) of (n, d) `rows`."""
    return compute_kernel_sum(rows[:, None], rows[:, None], kinds, sigmas)[:, 0, 0]


def compute_joint_kernel(
    x: Tensor, y: Tensor, kinds: Sequence[str], sigmas: Tensor, widths: Sequence[int], counts: Sequence[int]
) -> Tensor:
    """Return the product over layers of their sums of kernels. Layer l has `widths[l]` columns, `counts[l]` kinds."""
    x_layers, y_layers = x.split(list(widths), -1), y.split(list(widths), -1)
    layers = zip(x_layers, y_layers, split_kinds(kinds, counts), sigmas.split(list(counts), -1), strict=True)
    sums = [compute_kernel_sum(*layer) for layer in layers]
    return math.prod(sums[1:], start=sums[0])


def _resolve_kernels(
    x: Tensor, y: Tensor, kernel: str, sigmas: Bandwidths | None, alphas: Bandwidths
) -> tuple[list[str], Tensor]:
    """Return the kinds and σs that an operation's `kernel`, `sigmas` and `alphas` arguments specify."""
    if not KERNEL_FORMULAS[kernel].has_bandwidth:
        return [kernel], x.new_ones(1)
    scales = torch.as_tensor(alphas if sigmas is None else sigmas, dtype=x.dtype, device=x.device).reshape(-1)
    if sigmas is None:
        scales = (scales * compute_mean_squared_distance(x, y)[..., None]).sqrt()
    return [kernel] * scales.shape[-1], scales


def kernel_matrix(
    x: Tensor,
    y: Tensor | None = None,
    *,
    kernel: str = "gaussian",
    sigmas: Bandwidths | None = None,
    alphas: Bandwidths = (1.0,),
) -> Tensor:
    y = x if y is None else y
    return compute_kernel_sum(x, y, *_resolve_kernels(x, y, kernel, sigmas, alphas))


def gaussian_kernel(
    x: Tensor, y: Tensor | None = None, *, sigma: float | Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    return kernel_matrix(x, y, sigmas=sigma, alphas=alpha)


def _concatenate_broadcast(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """Concatenate along the negative `dim`, after broadcasting the dimensions before it."""
    batch_shape = torch.broadcast_shapes(first.shape[:dim], second.shape[:dim])
    return torch.cat([tensor.expand(*batch_shape, *tensor.shape[dim:]) for tensor in (first, second)], dim)


def compute_signed_weights(x: Tensor, y: Tensor, x_weight: Tensor | None, y_weight: Tensor | None) -> Tensor:
    """Return the (..., n + m) weights of the pooled rows, in x's dtype: x's sum to 1 and y's to -1."""

    def normalize_weights(rows: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            weight = rows.new_ones(rows.shape[:-1])
        weight = weight.to(torch.promote_types(weight.dtype, rows.dtype))
        return (weight / weight.sum(-1, keepdim=True)).to(rows.dtype)

    return _concatenate_broadcast(normalize_weights(x, x_weight), -normalize_weights(y, y_weight), dim=-1)


def compute_pair_weights(weights: Tensor, x_row_count: int, unbiased: bool, rows: slice = slice(None)) -> Tensor:
    """Return `rows` of the matrix C with MMD² = Σ Cᵢⱼ k(zᵢ, zⱼ), from the result of `compute_signed_weights`."""
    products = weights[..., rows, None] * weights.unsqueeze(-2)
    if not unbiased:
        return products
    index = torch.arange(weights.shape[-1], device=weights.device)
    is_x, squares = index < x_row_count, weights.square().unsqueeze(-2)
    x_diagonal, y_diagonal = (side.sum(-1, keepdim=True) for side in squares.tensor_split([x_row_count], -1))
    off_diagonal_mass = 1 - torch.where(is_x, x_diagonal, y_diagonal)
    products = torch.where(is_x[rows, None] == is_x, products / off_diagonal_mass, products)
    return products.masked_fill(index[rows, None] == index, 0)


def fold_upper_triangle(matrix: Tensor, with_diagonal: bool) -> Tensor:
    """Return twice the strict upper triangle of `matrix`, plus its diagonal if `with_diagonal`."""
    return matrix.triu(1) + matrix.triu(0 if with_diagonal else 1)


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    sigmas: Bandwidths | None = None,
    alphas: Bandwidths = (0.5, 1.0, 2.0),
    x_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    unbiased: bool = False,
) -> Tensor:
    matrix = kernel_matrix(_concatenate_broadcast(x, y, dim=-2), kernel=kernel, sigmas=sigmas, alphas=alphas)
    weights = compute_signed_weights(x, y, x_weight, y_weight)
    return (compute_pair_weights(weights, x.shape[-2], unbiased) * matrix).sum((-2, -1))


def kernel_product(
    x: Tensor,
    y: Tensor,
    values: Tensor,
    *,
    kernel: str = "gaussian",
    sigmas: Bandwidths | None = None,
    alphas: Bandwidths = (1.0,),
) -> Tensor:
    return kernel_matrix(x, y, kernel=kernel, sigmas=sigmas, alphas=alphas) @ values


def signed_columns(x_weights: Tensor, y_weights: Tensor) -> Tensor:
    """Return (n + m, k) columns that sum to 1 over x's rows and to -1 over y's, or are 0 if a side has no weight."""
    totals = torch.stack([x_weights.sum(0), -y_weights.sum(0)])
    x_total, y_total = torch.where(totals.all(0), totals, math.inf)
    return torch.cat([x_weights / x_total, y_weights / y_total])


def class_mmd(
    x: Tensor,
    y: Tensor,
    x_weights: Tensor,
    y_weights: Tensor,
    *,
    kernel: str = "gaussian",
    sigmas: Bandwidths | None = None,
    alphas: Bandwidths = (0.5, 1.0, 2.0),
) -> Tensor:
    weights = signed_columns(x_weights, y_weights)
    return (kernel_matrix(torch.cat([x, y]), kernel=kernel, sigmas=sigmas, alphas=alphas) @ weights * weights).sum(0)


def pairwise_mmd(
    x: Tensor,
    groups: Tensor,
    *,
    group_count: int | None = None,
    kernel: str = "gaussian",
    sigmas: Bandwidths | None = None,
    alphas: Bandwidths = (0.5, 1.0, 2.0),
    unbiased: bool = False,
) -> Tensor:
    group_count = int(groups.max()) + 1 if group_count is None else group_count
    matrix = kernel_matrix(x, kernel=kernel, sigmas=sigmas, alphas=alphas)
    members = [(groups == index).nonzero()[:, 0] for index in range(group_count)]

    def compute_entry(first: Tensor, second: Tensor) -> Tensor:
        if first is second or min(len(first), len(second)) < 1 + unbiased:
            return matrix[:0].sum()
        indices, weights = torch.cat([first, second]), compute_signed_weights(x[first], x[second], None, None)
        return (compute_pair_weights(weights, len(first), unbiased) * matrix[indices[:, None], indices]).sum()

    entries = [compute_entry(first, second) for first in members for second in members]
    return torch.stack(entries).view(group_count, group_count)


def hsic(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    x_sigmas: Bandwidths | None = None,
    y_sigmas: Bandwidths | None = None,
    unbiased: bool = False,
) -> Tensor:
    x_kernel = kernel_matrix(x, kernel=kernel, sigmas=x_sigmas)
    y_kernel = kernel_matrix(y, kernel=kernel, sigmas=y_sigmas)
    n = len(x)
    identity = torch.eye(n, dtype=x.dtype, device=x.device)
    if not unbiased:
        centering = identity - 1 / n
        return (centering @ x_kernel @ centering * (centering @ y_kernel @ centering)).sum() / (n - 1) ** 2
    # Song et al. (2012), Feature Selection via Dependence Maximization.
    x_kernel, y_kernel = x_kernel * (1 - identity), y_kernel * (1 - identity)
    product = x_kernel @ y_kernel
    totals = x_kernel.sum() * y_kernel.sum() / ((n - 1) * (n - 2))
    return (product.trace() + totals - 2 * product.sum() / (n - 2)) / (n * (n - 3))


def cka(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    x_sigmas: Bandwidths | None = None,
    y_sigmas: Bandwidths | None = None,
    unbiased: bool = False,
) -> Tensor:
    x_norm = hsic(x, x, kernel=kernel, x_sigmas=x_sigmas, y_sigmas=x_sigmas, unbiased=unbiased).sqrt()
    y_norm = hsic(y, y, kernel=kernel, x_sigmas=y_sigmas, y_sigmas=y_sigmas, unbiased=unbiased).sqrt()
    return hsic(x, y, kernel=kernel, x_sigmas=x_sigmas, y_sigmas=y_sigmas, unbiased=unbiased) / (x_norm * y_norm)


def median_distance(x: Tensor, y: Tensor | None = None) -> Tensor:
    rows = (x if y is None else torch.cat([x, y])).detach()
    first, second = torch.triu_indices(len(rows), len(rows), 1)
    return compute_squared_distances(rows, rows)[first, second].sqrt().quantile(0.5)


def standardize_columns(rows: Tensor) -> Tensor:
    """Return `rows` with mean 0 and variance 1 in each column. A constant column becomes exactly 0."""
    rows = rows - rows[:1]
    rows = rows - rows.mean(0)
    rows = divide_or_zero(rows, rows.abs().amax(0))  # keeps the squares within the dtype's range
    return divide_or_zero(rows, rows.square().mean(0).sqrt())


def mmd_test(
    x: Tensor, y: Tensor, *, kernel: str = "gaussian", permutations: int = 1000, sigmas: Bandwidths | None = None
) -> tuple[Tensor, Tensor]:
    pooled, multiples = torch.cat([x, y]).detach(), x.new_tensor([0.5, 1.0, 2.0])
    if sigmas is None:
        matrices = [
            kernel_matrix(pooled, kernel=kernel, sigmas=multiples * median_distance(pooled)),
            kernel_matrix(standardize_columns(pooled), kernel=kernel, alphas=multiples.square()),
        ]
    else:
        matrices = [kernel_matrix(pooled, kernel=kernel, sigmas=sigmas).detach()]
    kernels = torch.stack(matrices)
    weights = compute_pair_weights(compute_signed_weights(x, y, None, None), len(x), unbiased=True)
    orders = [torch.arange(len(pooled))] + [torch.randperm(len(pooled)) for _ in range(permutations)]
    statistics = torch.stack([(weights * kernels[:, order[:, None], order]).sum((1, 2)) for order in orders])
    scores = divide_or_zero(statistics - statistics.mean(0), statistics.std(0, correction=0)).amax(1)
    return statistics[0, 0], (scores >= scores[0]).to(x.dtype).mean()


def floored_probability(p: Tensor) -> Tensor:
    """Return `p` clamped to at least the smallest normal number, or NaN where it is negative."""
    tiny = torch.finfo(p.dtype).tiny
    return p.masked_fill(p < tiny, tiny).masked_fill(p < 0, math.nan)


def floored_log(p: Tensor) -> Tensor:
    return floored_probability(p).log()


def entropy(predictions: Tensor, reduction: str = "none", *, dim: int = 1) -> Tensor:
    return reduce_rows(-(predictions * floored_log(predictions)).sum(dim), reduction)


def js_divergence(x: Tensor, centers: Tensor, *, from_logits: bool = True) -> Tensor:
    p, q = (x.softmax(1), centers.softmax(1)) if from_logits else (x, centers)
    return entropy((p[:, None] + q[None]) / 2, dim=2) - (entropy(p)[:, None] + entropy(q)[None]) / 2


def label_by_divergence(
    divergence: Tensor, temperature: float | Tensor, threshold: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    probabilities = ((1 - divergence / LN2) / temperature).softmax(1)
    confidence = probabilities.amax(1)
    return divergence.argmin(1), confidence, (probabilities * (confidence >= threshold)[:, None]).sum(0)


def pseudo_label(
    x: Tensor, centers: Tensor, *, temperature: float | Tensor = 1.0, threshold: float | Tensor = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    return label_by_divergence(js_divergence(x.detach(), centers.detach()), temperature, threshold)


def cross_entropy_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    class_weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    entropy_weight: float | Tensor = 0.0,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    is_excluded = (target == ignore_index) & (entropy_weight == 0)
    logits = logits.masked_fill((is_excluded & ~logits.amax(1).isfinite())[:, None], 0)
    cross_entropy = F.cross_entropy(
        logits, target, class_weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    if sample_weight is not None:
        cross_entropy = sample_weight * cross_entropy
    return reduce_rows(cross_entropy + entropy_weight * entropy(logits.softmax(1)), reduction)


def reduce_rows(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / max(losses.numel(), 1) if reduction == "mean" else losses.sum()
