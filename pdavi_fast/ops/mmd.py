"""Maximum mean discrepancy under sums of kernels, and under products of those sums over layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad
from torch._C._autograd import _get_current_graph_task_keep_graph

from pdavi_fast import reference
from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.protocol import KernelForms, Mmd, MmdOutputs, MmdSettingGradients, get_accumulator_dtype
from pdavi_fast.backends.torch.mmd import compute_mmd_setting_gradients
from pdavi_fast.backends.torch.weights import MIN_WEIGHT_SCALE, rescale_tiny_weights, validate_nonnegative
from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.ops import checks
from pdavi_fast.ops.batches import run_batched
from pdavi_fast.ops.group import Group, compute_distributed_forms, gather_weighted_rows
from pdavi_fast.ops.higher_order import compute_differentiable_gradients, split_pair_blocks
from pdavi_fast.ops.kernel_arguments import build_kernel_spec, select_saved_sigmas
from pdavi_fast.ops.operator import Gradients, Operator, is_traced


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    sigmas: float | Sequence[float] | Tensor | None = None,
    alphas: float | Sequence[float] = (0.5, 1.0, 2.0),
    x_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    unbiased: bool = False,
    group: Group = None,
) -> Tensor:
    """Compute the squared MMD between the rows of x and of y under a sum of kernels, in memory linear in the rows.

    Args:
        x: (..., n, d).
        y: (..., m, d). The leading dimensions of `x`, `y` and the weights broadcast.
        kernel: a family, as in `kernel_matrix`. The biased result under "energy" is the energy distance, and the
            unbiased one under "polynomial" is KID.
        sigmas: one bandwidth for each kernel. A tensor may be learned.
        alphas: without `sigmas`, each σ² is an alpha times the mean squared distance among a batch entry's n + m rows.
        x_weight: (..., n), not negative and not all 0. It is normalised to sum to 1, and may be learned.
        y_weight: (..., m), likewise.
        unbiased: exclude the pair of each row with itself. The result may then be negative.
        group: a torch.distributed group, to use the rows of all its ranks. It takes no leading dimensions.

    Returns:
        (...), in float32, or in float64 for float64 inputs.

    Example:
        >>> mmd(torch.tensor([[0.0]]), torch.tensor([[3.0]]), kernel="energy")
        tensor(6.)
        >>> mmd(torch.randn(8, 36, 256), torch.randn(20, 256)).shape
        torch.Size([8])
    """
    batched = group is None
    x, y = checks.check_matrix_pair(x, "y", y, batched=batched)
    spec = build_kernel_spec(kernel, sigmas, alphas, x)
    if x_weight is not None:
        x_weight = checks.check_weights("x_weight", x_weight, x.shape[-2], x, batched=batched)
    if y_weight is not None:
        y_weight = checks.check_weights("y_weight", y_weight, y.shape[-2], y, batched=batched)
    if group is not None:
        x, y, x_weight, y_weight = _gather_arguments(x, y, x_weight, y_weight, group)
    elif x_weight is not None or y_weight is not None:
        x_weight, y_weight = _bound_weight_gradient(x_weight), _bound_weight_gradient(y_weight)
    return compute_joint_mmd(
        x,
        y,
        spec,
        widths=[x.shape[-1]],
        counts=[len(spec.kinds)],
        unbiased=unbiased,
        x_weight=x_weight,
        y_weight=y_weight,
        group=group,
    ).value


def compute_joint_mmd(
    x: Tensor,
    y: Tensor,
    spec: KernelSpec,
    *,
    widths: Sequence[int],
    counts: Sequence[int],
    unbiased: bool,
    offset: float = 0.0,
    x_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    group: Group = None,
) -> MmdOutputs:
    """Return MMD² + `offset` and each kernel's σ, from validated arguments with the meanings of `protocol.Mmd`.

    Leading dimensions broadcast. With a `group` there are none, and the tensors hold the rows of all its ranks.
    """
    x_shape, y_shape = x.shape, y.shape
    checks.check_mmd_row_counts(x_shape[-2], y_shape[-2], unbiased)
    if group is not None:
        values = _build_mmd_columns(x, y, x_weight, y_weight, unbiased)
        forms = KernelForms(x, y, values, 0.0, *spec, widths, counts, biased=not unbiased, band=[], cross=False)
        sums, sigmas = compute_distributed_forms(forms, group)
        return MmdOutputs(sums.sum() + offset, sigmas, gradient=sums[:0])
    call = Mmd(x, y, x_weight, y_weight, *spec, widths, counts, unbiased, offset, _needs_gradient(x, y))
    if (
        len(x_shape) == len(y_shape) == 2
        and (x_weight is None or x_weight.ndim == 1)
        and (y_weight is None or y_weight.ndim == 1)
    ):
        return _forward_operator(call)
    return run_batched(_forward_operator, call)


def _needs_gradient(x: Tensor, y: Tensor) -> bool:
    """Return whether the forward pass should compute the rows' gradient too, from the same distances."""
    return torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)


def _bound_weight_gradient(weight: Tensor | None) -> Tensor | None:
    if weight is None or not (weight.requires_grad or is_traced(weight)):
        return weight
    return rescale_tiny_weights(weight, dim=-1)


def _gather_arguments(
    x: Tensor, y: Tensor, x_weight: Tensor | None, y_weight: Tensor | None, group: Group
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    x_column = x.new_ones(x.shape[0], 1) if x_weight is None else x_weight[:, None]
    y_column = y.new_ones(y.shape[0], 1) if y_weight is None else y_weight[:, None]
    x, y, x_column, y_column = gather_weighted_rows(x, y, x_column, y_column, group)
    checks.check_mmd_row_counts(x.shape[0], y.shape[0], unbiased=False)
    return x, y, _validate_weights("x_weight", x_column[:, 0]), _validate_weights("y_weight", y_column[:, 0])


def _build_mmd_columns(
    x: Tensor, y: Tensor, x_weight: Tensor | None, y_weight: Tensor | None, unbiased: bool
) -> Tensor:
    """Return columns whose quadratic forms sum to MMD²."""
    x, y = (side[:, :0].detach().to(get_accumulator_dtype(side)) for side in (x, y))
    weights = reference.compute_signed_weights(x, y, x_weight, y_weight)[:, None]
    if not unbiased:
        return weights
    # Dividing the sum within a side by 1 - Σw² adds that sum another Σw² / (1 - Σw²) times.
    sides = torch.block_diag(*weights.split([x.shape[0], y.shape[0]]))
    square_sums = sides.square().sum(0)
    return torch.cat([weights, sides * (square_sums / (1 - square_sums)).sqrt()], 1)


def _validate_weights(name: str, weights: Tensor | None) -> Tensor | None:
    """Raise ValueError if `weights` are negative or all 0. Off the CPU, where reading would synchronise, give NaN."""
    if weights is None:
        return None
    if not weights.is_cpu:
        return validate_nonnegative(name, weights)
    constants = weights.detach() if weights.requires_grad else weights
    extrema = constants.aminmax() if weights.ndim == 1 else (constants.min(), constants.amax(-1).min())
    minimum, scale = extrema[0].item(), extrema[1].item()
    if minimum < 0:
        raise ValueError(f"{name} must not be negative, but holds {minimum}")
    if scale == 0:
        raise ValueError(f"{name} must not be all 0")
    # The CPU kernels flush subnormal numbers to zero.
    return rescale_tiny_weights(weights, dim=-1) if scale < MIN_WEIGHT_SCALE[torch.float32] else weights


def _compute_outputs(call: Mmd) -> MmdOutputs:
    if call.x_weight is not None or call.y_weight is not None:
        x_weight, y_weight = _validate_weights("x_weight", call.x_weight), _validate_weights("y_weight", call.y_weight)
        if x_weight is not call.x_weight or y_weight is not call.y_weight:
            call = call._replace(x_weight=x_weight, y_weight=y_weight)
    return select_implementation("mmd", call)(call)


def _save_context(ctx: Any, call: Mmd, outputs: MmdOutputs) -> None:
    sigmas = select_saved_sigmas(call.scales, outputs.sigmas)
    ctx.save_for_backward(call.x, call.y, call.x_weight, call.y_weight, sigmas, outputs.gradient)
    ctx.options = {"kinds": call.kinds, "widths": call.widths, "counts": call.counts, "unbiased": call.unbiased}


def _compute_term(
    rows: slice,
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    x_weight: Tensor | None,
    y_weight: Tensor | None,
    kinds: Sequence[str],
    scales: Tensor,
    widths: Sequence[int],
    counts: Sequence[int],
    unbiased: bool,
) -> Tensor:
    pooled, weights = torch.cat([x, y], -2), reference.compute_signed_weights(x, y, x_weight, y_weight)
    kernel = reference.compute_joint_kernel(pooled[..., rows, :], pooled, kinds, scales, widths, counts)
    return (grad * (reference.compute_pair_weights(weights, x.shape[-2], unbiased, rows) * kernel).sum((-2, -1))).sum()


def _compute_gradients(ctx: Any, grad: Tensor) -> Gradients:
    x, y, x_weight, y_weight, sigmas, unit_gradient = ctx.saved_tensors
    if torch.is_grad_enabled():
        pooled = torch.cat([x, y], -2)
        inputs = {"x": x, "y": y, "x_weight": x_weight, "y_weight": y_weight, "scales": sigmas, **ctx.options}
        blocks = split_pair_blocks(pooled, pooled, ctx.options["kinds"])
        return compute_differentiable_gradients(_compute_term, grad, inputs, blocks)
    gradients = {}
    if x.requires_grad or y.requires_grad:
        if not unit_gradient.shape[-2]:  # a program exported for inference computes no gradient in its forward pass
            fixed = {"scales": sigmas, "relative": [False] * sigmas.shape[-1], **ctx.options}
            call = Mmd(x, y, x_weight, y_weight, **fixed, offset=0.0, with_gradient=True)
            unit_gradient = _forward_operator(call).gradient
        row_counts, scale = (x.shape[-2], y.shape[-2]), grad[:, None, None] if grad.ndim else grad
        if is_traced(grad):
            gradients["x"], gradients["y"] = (unit_gradient * scale).to(x.dtype).split_with_sizes(row_counts, -2)
        else:  # one launch scales and casts both sides
            out = None if unit_gradient.dtype is x.dtype else x.new_empty(unit_gradient.shape)
            if out is None and grad.ndim and type(unit_gradient) is Tensor and not _get_current_graph_task_keep_graph():
                out = unit_gradient  # for a batch of small sets, new memory would cost as much as the kernel
            scaled = torch.mul(unit_gradient, scale, out=out)
            gradients["x"], gradients["y"] = scaled.unsafe_split_with_sizes(row_counts, -2)
    if _any_requires_grad(x_weight, y_weight, sigmas):
        settings = {"x_weight": x_weight, "y_weight": y_weight, "scales": sigmas}
        units = _setting_gradients_operator(MmdSettingGradients(x, y, x_weight, y_weight, sigmas=sigmas, **ctx.options))
        for (name, setting), unit in zip(settings.items(), units, strict=True):
            if setting is not None and setting.requires_grad:
                gradients[name] = grad.unsqueeze(-1) * unit
    return gradients


_forward_operator = Operator(
    Mmd,
    save=_save_context,
    backward=_compute_gradients,
    compute=_compute_outputs,
    overload="families",
    batched=True,
    refresh=lambda call: call._replace(with_gradient=_needs_gradient(call.x, call.y)),
)
_setting_gradients_operator = Operator(MmdSettingGradients, compute=compute_mmd_setting_gradients, overload="families")
