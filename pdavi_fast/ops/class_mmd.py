"""One MMD for each column of weights, from one pass over the pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.protocol import KernelForms, KernelSumOutputs, SignedColumns
from pdavi_fast.backends.torch.weights import compute_signed_columns, rescale_tiny_weights
from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.ops import checks
from pdavi_fast.ops.batches import build_connected_zeros
from pdavi_fast.ops.group import Group, compute_distributed_forms, gather_weighted_rows
from pdavi_fast.ops.kernel_arguments import build_kernel_spec
from pdavi_fast.ops.kernel_sums import forms_operator
from pdavi_fast.ops.operator import is_traced


def class_mmd(
    x: Tensor,
    y: Tensor,
    x_weights: Tensor,
    y_weights: Tensor,
    *,
    kernel: str = "gaussian",
    sigmas: float | Sequence[float] | Tensor | None = None,
    alphas: float | Sequence[float] = (0.5, 1.0, 2.0),
    group: Group = None,
) -> Tensor:
    """Compute the squared, biased MMD under each column of the weights, in memory linear in the rows.

    Args:
        x: (n, d).
        y: (m, d).
        x_weights: (n, k), not negative. Each column is normalised; one with no weight on either side gives 0.
        y_weights: (m, k), likewise.
        kernel: a family, as in `kernel_matrix`.
        sigmas: one bandwidth for each kernel. A tensor may be learned.
        alphas: without `sigmas`, each σ² is an alpha times the mean squared distance among the n + m rows.
        group: a torch.distributed group, to use the rows of all its ranks.

    Returns:
        (k,), in float32, or in float64 for float64 inputs.

    Example:
        >>> class_mmd(torch.randn(36, 256), torch.randn(20, 256), torch.rand(36, 31), torch.rand(20, 31)).shape
        torch.Size([31])
    """
    x, y = checks.check_matrix_pair(x, "y", y)
    x_weights = checks.check_columns("x_weights", x_weights, x.shape[0], x)
    y_weights = checks.check_columns("y_weights", y_weights, y.shape[0], x)
    if y_weights.shape[1] != x_weights.shape[1]:
        raise ValueError(f"y_weights has {y_weights.shape[1]} columns, but x_weights has {x_weights.shape[1]}")
    spec = build_kernel_spec(kernel, sigmas, alphas, x)
    if group is not None:
        x, y, x_weights, y_weights = gather_weighted_rows(x, y, x_weights, y_weights, group)
    if x_weights.numel() == 0 or y_weights.numel() == 0:
        return build_connected_zeros((x_weights.shape[1],), x, y, x_weights, y_weights, spec.scales)
    return compute_column_mmds(x, y, x_weights, y_weights, spec, group=group).sums


def compute_column_mmds(
    x: Tensor, y: Tensor, x_weights: Tensor, y_weights: Tensor, spec: KernelSpec, *, group: Group
) -> KernelSumOutputs:
    """Return `class_mmd` and each kernel's σ, from arguments that are validated, gathered and not empty."""
    values = build_signed_columns(x, x_weights, y_weights)
    call = KernelForms(
        x, y, values, 0.0, *spec, [x.shape[1]], [len(spec.kinds)], biased=True, band=[0, values.shape[0]], cross=False
    )
    return forms_operator(call) if group is None else compute_distributed_forms(call, group)


def build_signed_columns(x: Tensor, x_weights: Tensor, y_weights: Tensor) -> Tensor:
    """Return the normalised weights of the pooled rows, as in `protocol.SignedColumns`."""
    traced = is_traced(x) or is_traced(x_weights) or is_traced(y_weights)
    # A back end may round float64 weights to float32 first, where a tiny column would underflow.
    is_narrowed = x.dtype is not torch.float64 and torch.float64 in (x_weights.dtype, y_weights.dtype)
    if traced or is_narrowed or x_weights.requires_grad or y_weights.requires_grad:
        call = SignedColumns(x, rescale_tiny_weights(x_weights, dim=0), rescale_tiny_weights(y_weights, dim=0))
        return compute_signed_columns(call, readable=not traced)
    call = SignedColumns(x, x_weights, y_weights)
    return select_implementation("signed_columns", call)(call)
