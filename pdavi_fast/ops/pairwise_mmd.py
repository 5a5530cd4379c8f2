"""The MMD between every two groups of rows, from one pass over the pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import get_widest_dtype
from pdavi_fast.backends.protocol import KernelForms, get_accumulator_dtype
from pdavi_fast.ops import checks
from pdavi_fast.ops.batches import build_connected_zeros
from pdavi_fast.ops.kernel_arguments import build_kernel_spec
from pdavi_fast.ops.kernel_sums import compute_forms_noise_floor, forms_operator
from pdavi_fast.ops.one_hot import encode_one_hot


def pairwise_mmd(
    x: Tensor,
    groups: Tensor,
    *,
    group_count: int | None = None,
    kernel: str = "gaussian",
    sigmas: float | Sequence[float] | Tensor | None = None,
    alphas: float | Sequence[float] = (0.5, 1.0, 2.0),
    unbiased: bool = False,
) -> Tensor:
    """Compute the squared MMD between every two groups of rows, in memory linear in the rows.

    Args:
        x: (n, d).
        groups: (n,), the index of each row's group, in [0, `group_count`).
        group_count: g. Defaults to the largest index plus 1, which is read on the host and so synchronises a GPU.
        kernel: a family, as in `kernel_matrix`.
        sigmas: one bandwidth for each kernel. A tensor may be learned.
        alphas: without `sigmas`, each σ² is an alpha times the mean squared distance among all n rows.
        unbiased: exclude the pair of each row with itself. Entries may then be negative.

    Returns:
        A symmetric (g, g) matrix with a diagonal of 0, in float32, or in float64 for float64 inputs. A group with no
        rows, or with one if `unbiased`, has entries of 0 and no gradient.

    Example:
        >>> pairwise_mmd(torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, 1, 2]), kernel="energy")[0]
        tensor([0., 2., 6.])
    """
    checks.check_matrix("x", x)
    checks.check_indices("groups", groups, x)
    spec, row_count = build_kernel_spec(kernel, sigmas, alphas, x), x.shape[0]
    group_count = _resolve_group_count(groups, group_count)
    membership = encode_one_hot("groups", groups, group_count, get_accumulator_dtype(x))
    if row_count == 0 or group_count == 0:
        return build_connected_zeros((group_count, group_count), x, spec.scales)

    sizes, min_size = membership.sum(0, dtype=get_widest_dtype(x)), 2 if unbiased else 1
    has_enough_rows, sizes = sizes >= min_size, sizes.clamp_min(min_size)
    call = KernelForms(
        x,
        x.detach()[:0],
        membership,  # exact, where normalised weights would round
        0.0,
        *spec,
        widths=[x.shape[1]],
        counts=[len(spec.kinds)],
        biased=not unbiased,
        band=[0, row_count],
        cross=True,
    )
    means = forms_operator(call).sums / (sizes[:, None] * sizes)
    within = means.diagonal() * (sizes / (sizes - 1)) if unbiased else means.diagonal()
    # Each sum is symmetric in floating point too. The call's constant t cancels in their difference.
    values = (within[:, None] + within) - (means + means.T)
    if not unbiased:
        inverse_sizes = sizes.reciprocal()
        noise_floor = compute_forms_noise_floor(call, square_sums=inverse_sizes[:, None] + inverse_sizes)
        values = values - values.detach() * (values < noise_floor)
    is_off_diagonal = ~torch.eye(group_count, dtype=torch.bool, device=x.device)
    values = values * (has_enough_rows[:, None] & has_enough_rows & is_off_diagonal)  # a product propagates NaN
    return (values + 0.0 if unbiased else values).to(membership.dtype)  # the sum turns -0.0 into 0.0


def _resolve_group_count(groups: Tensor, group_count: int | None) -> int:
    if group_count is None:
        if groups.shape[0] == 0:
            return 0
        inferred = groups.long().max().clamp_min(0).item() + 1
        torch._check(inferred >= 1)  # lets a tracer resolve the branches on it
        return inferred  # type: ignore[return-value]
    if not isinstance(group_count, torch.SymInt):
        group_count = checks.check_integer("group_count", group_count)
    if group_count < 0:
        raise ValueError(f"group_count must not be negative, not {group_count}")
    return group_count
