"""Cross-entropy plus entropy. The forward kernel can write the gradient too, for one read and one write in all.

A row that fits in a program's registers is read once. A wider one is read again, backwards, so that the newest lines
are still cached. Per-row values are (ROWS, 1) columns, and z stands for logits - max.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.protocol import (
    MEAN,
    NONE,
    WEIGHTED_MEAN,
    CrossEntropyEntropy,
    CrossEntropyEntropyBackward,
    CrossEntropyOutputs,
)
from pdavi_fast.backends.triton.elements import (
    INFINITY,
    clamp_min,
    get_max_value,
    load_as,
    load_setting,
    make_indices,
    mask_with_nan,
)
from pdavi_fast.backends.triton.launch import (
    choose_row_tile,
    count_tiles,
    declare_kernel,
    get_matrix_arguments,
    get_setting_arguments,
    launch_kernel,
    make_contiguous,
    run_on_call_device,
)

_LOG2_E = tl.constexpr(1.4426950408889634)
# exp z is 0 in every dtype below this. Flooring z here keeps 0 · -inf out of the entropy.
_MIN_SHIFTED_LOGIT = tl.constexpr(-1000.0)
# The targets' weights are summed into this many partial sums, which a warp then adds with one load.
_PARTIAL_SUM_COUNT = tl.constexpr(32)
_LABEL_BLOCK_SIZE = tl.constexpr(2048)


@triton.jit
def _load_targets(target, class_weight, ignore_index, i, row_count, class_count, ACC_DTYPE: tl.constexpr):
    """Return the mask of rows that are not ignored, their labels, and their class weights.

    An ignored row has label -1 and weight 0. A label out of range becomes -1, with weight NaN.
    """
    label = tl.load(target + i, i < row_count, 0)
    is_labeled = (i < row_count) & (label != ignore_index)
    valid = is_labeled & (label >= 0) & (label < class_count)
    weight = valid.to(ACC_DTYPE) if class_weight is None else load_as(class_weight + label, valid, ACC_DTYPE)
    return is_labeled, tl.where(valid, label, -1), mask_with_nan(is_labeled != valid, weight)


@triton.jit
def _compute_term_weights(
    is_labeled, target_weight, sample_weight, entropy, smoothing, i, row_count, class_count, SMOOTH: tl.constexpr
):
    """Return (a, b, c, excluded), where a row's loss is  a · -log p_target  +  b · Σ w_j · -log p_j  +  c · H.

    A row is excluded if it is ignored and has no entropy term. Its NaNs must not propagate.
    """
    ACC_DTYPE: tl.constexpr = target_weight.dtype
    sample = load_setting(sample_weight, 1, 1.0, i, row_count, ACC_DTYPE)
    smoothing_ratio = tl.full((), smoothing, ACC_DTYPE) if SMOOTH else 0.0
    entropy_scale = load_setting(entropy[0], entropy[1], entropy[2], i, row_count, ACC_DTYPE)
    smoothing_scale = tl.where(is_labeled, sample * (smoothing_ratio / class_count), 0.0)
    return (
        sample * (1 - smoothing_ratio) * target_weight, smoothing_scale, entropy_scale,
        ~is_labeled & (entropy_scale == 0),
    )  # fmt: skip


@triton.jit
def _load_logits(
    logits, start, i, row_count, class_count, ACC_DTYPE: tl.constexpr, COLUMNS: tl.constexpr, EVICTION: tl.constexpr
):
    """Load a tile from column `start`, padded with -inf. Column indices are 32-bit, which halves the masks' cost."""
    k = start + tl.arange(0, COLUMNS)[None, :]
    pointers = logits[0] + i * logits[1] + k.to(tl.int64) * logits[2]
    return tl.load(pointers, (i < row_count) & (k < class_count), -INFINITY, eviction_policy=EVICTION).to(ACC_DTYPE)


@triton.jit
def _load_class_weights(class_weight, start, class_count, ACC_DTYPE: tl.constexpr, COLUMNS: tl.constexpr):
    k = start + tl.arange(0, COLUMNS)[None, :]
    return (
        (k < class_count).to(ACC_DTYPE)
        if class_weight is None
        else load_as(class_weight + k, k < class_count, ACC_DTYPE)
    )


@triton.jit
def _shift_and_exponentiate(x, row_max):
    """Return z, clamped to _MIN_SHIFTED_LOGIT, and exp z."""
    z = clamp_min(x - row_max, _MIN_SHIFTED_LOGIT)
    return z, tl.exp2(z * tl.full((), _LOG2_E, z.dtype))


@triton.jit
def _sum_exponentials(z, e):
    """Return the number of terms with z = 0, Σ exp z over the others (separate, for precision), and Σ z exp z."""
    non_max_sum, moment = tl.split(tl.sum(tl.join(tl.where(z == 0, 0.0, e), e * z), 1, keep_dims=True))
    return tl.sum((z == 0).to(z.dtype), 1, keep_dims=True), non_max_sum, moment


@triton.jit
def _sum_smoothing_terms(x, row_max, class_weight, start, class_count, COLUMNS: tl.constexpr):
    """Return Σ w_c z_c and Σ w_c."""
    weights = _load_class_weights(class_weight, start, class_count, x.dtype, COLUMNS)
    in_bounds = start + tl.arange(0, COLUMNS)[None, :] < class_count
    return tl.sum(tl.where(in_bounds, x - row_max, 0.0) * weights, 1, keep_dims=True), tl.sum(weights)


@triton.jit
def _compute_gradient_coefficients(
    residual_sum, mean, weights, upstream, target_logit, target_weight, total_weight, SMOOTH: tl.constexpr
):
    """Return (a, b, c, t, excluded): the gradient is t for the target, and exp z · (a - b z) - c w_j for class j.

    `target_logit` is the target's z. For an excluded row, t is 0 and is the gradient of every class.
    """
    max_probability = 1 / (1 + residual_sum)
    target_scale, smoothing_scale, entropy_scale = (
        upstream * weights[0],
        upstream * weights[1],
        upstream * weights[2] * max_probability,
    )
    common = entropy_scale * mean
    if SMOOTH:
        common += smoothing_scale * total_weight * max_probability
    z, e = _shift_and_exponentiate(target_logit, 0.0)
    target_gradient = e * (common - entropy_scale * z) + target_scale * tl.where(
        z == 0, -residual_sum * max_probability, e * max_probability - 1
    )
    if SMOOTH:
        target_gradient -= smoothing_scale * target_weight
    return (
        common + target_scale * max_probability, entropy_scale, smoothing_scale,
        tl.where(weights[3], 0.0, target_gradient), weights[3],
    )  # fmt: skip


@triton.jit
def _write_gradient(
    gradient, z, e, coefficients, label, class_weight, start, i, row_count, class_count, SMOOTH: tl.constexpr
):
    COLUMNS: tl.constexpr = z.shape[1]
    k = start + tl.arange(0, COLUMNS)[None, :]
    values = e * (coefficients[0] - coefficients[1] * z)
    if SMOOTH:
        values -= coefficients[2] * _load_class_weights(class_weight, start, class_count, z.dtype, COLUMNS)
    values = tl.where((k == label.to(k.dtype)) | coefficients[4], coefficients[3], values)
    tl.store(gradient + i * class_count + k, values, (i < row_count) & (k < class_count), eviction_policy="evict_first")


@triton.jit
def _log1p(x):
    rounded = 1 + x
    return tl.log(rounded) + (x - (rounded - 1)) / rounded


@declare_kernel
def _cross_entropy_forward_weight_sums_kernel(
    target, class_weight, ignore_index: tl.int64, row_count: tl.int64, class_count, partial_sums
):
    ACC_DTYPE: tl.constexpr = partial_sums.dtype.element_ty
    sums = tl.full((_LABEL_BLOCK_SIZE,), 0, tl.float64)
    for start in range(
        tl.program_id(0).to(tl.int64) * _LABEL_BLOCK_SIZE, row_count, _PARTIAL_SUM_COUNT * _LABEL_BLOCK_SIZE
    ):
        _, _, weight = _load_targets(
            target,
            class_weight,
            ignore_index,
            make_indices(start, _LABEL_BLOCK_SIZE),
            row_count,
            class_count,
            ACC_DTYPE,
        )
        sums += weight.to(tl.float64)
    tl.store(partial_sums + tl.program_id(0), tl.sum(sums))


@declare_kernel
def _cross_entropy_forward_loss_kernel(
    logits, logits_row_stride, logits_column_stride, target, class_weight, sample_weight, entropy,
    entropy_stride: tl.int64, entropy_number: tl.float64, ignore_index: tl.int64, smoothing: tl.float64,
    row_count: tl.int64, class_count, divisor_number: tl.float64, divisor_partials, losses, statistics, gradient,
    SMOOTH: tl.constexpr, USED_EIGHTHS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Store each row's loss, divided by `divisor_number` or the sum of `divisor_partials`, and optionally its gradient.

    USED_EIGHTHS is the row width in eighths of a tile, rounded up, or 0 if a row spans several tiles.
    """
    ACC_DTYPE: tl.constexpr = statistics.dtype.element_ty
    SINGLE_TILE: tl.constexpr = USED_EIGHTHS > 0
    COLUMN_END: tl.constexpr = USED_EIGHTHS * COLUMNS // 8
    matrix, program = (logits, logits_row_stride, logits_column_stride), tl.program_id(0).to(tl.int64)
    i, divisor_row = make_indices(program * ROWS, ROWS)[:, None], statistics + tl.cast(row_count, tl.int64) * 3
    # Neither changes a mask, but the compiler can then fold most masks, which saves a third of the instructions.
    if ROWS == 1:
        row_count = program + 1
    if SINGLE_TILE:
        class_count = tl.minimum(tl.maximum(class_count, COLUMN_END - COLUMNS // 8), COLUMN_END)
    is_labeled, label, target_weight = _load_targets(
        target, class_weight, ignore_index, i, row_count, class_count, ACC_DTYPE
    )
    target_logit = load_as(logits + i * logits_row_stride + label * logits_column_stride, label >= 0, ACC_DTYPE)
    weighted_shifted, total_weight = tl.full((ROWS, 1), 0, ACC_DTYPE), tl.full((), 0, ACC_DTYPE)
    if SINGLE_TILE:
        x = _load_logits(matrix, 0, i, row_count, class_count, ACC_DTYPE, COLUMNS, "")
        row_max = tl.max(x, 1, keep_dims=True)
        z, e = _shift_and_exponentiate(x, row_max)
        used = tl.arange(0, COLUMNS)[None, :] < COLUMN_END
        z, e = tl.where(used, z, _MIN_SHIFTED_LOGIT), tl.where(used, e, 0.0)
        max_count, non_max_sum, moment = _sum_exponentials(z, e)
        if SMOOTH:
            weighted_shifted, total_weight = _sum_smoothing_terms(x, row_max, class_weight, 0, class_count, COLUMNS)
    else:
        row_max = tl.full((ROWS, 1), -get_max_value(ACC_DTYPE), ACC_DTYPE)
        max_count, non_max_sum, moment = weighted_shifted, weighted_shifted, weighted_shifted
        for start in range(0, class_count, COLUMNS):
            x = _load_logits(
                matrix, start, i, row_count, class_count, ACC_DTYPE, COLUMNS, "" if gradient is None else "evict_last"
            )
            new_max = tl.maximum(row_max, tl.max(x, 1, keep_dims=True))
            shift, rescale = _shift_and_exponentiate(row_max, new_max)
            z, e = _shift_and_exponentiate(x, new_max)
            new_max_count, new_non_max_sum, new_moment = _sum_exponentials(z, e)
            moment = rescale * (moment + shift * (non_max_sum + max_count)) + new_moment
            non_max_sum = rescale * (non_max_sum + tl.where(shift == 0, 0.0, max_count)) + new_non_max_sum
            max_count = tl.where(shift == 0, max_count, 0.0) + new_max_count
            if SMOOTH:
                new_shifted, new_weight = _sum_smoothing_terms(x, new_max, class_weight, start, class_count, COLUMNS)
                weighted_shifted += clamp_min(row_max - new_max, -get_max_value(ACC_DTYPE)) * total_weight + new_shifted
                total_weight += new_weight
            row_max = new_max
    residual_sum = mask_with_nan(max_count == 0, non_max_sum + (max_count - 1))
    mean, target_logit = moment / (1 + residual_sum), tl.where(is_labeled, target_logit - row_max, 0.0)

    divisor = tl.full((), divisor_number, ACC_DTYPE)
    if divisor_partials is not None:
        divisor = tl.sum(tl.load(divisor_partials + tl.arange(0, _PARTIAL_SUM_COUNT)))
    divisor = tl.where(divisor == 0, 1.0, divisor)
    entropy_argument = entropy, entropy_stride, entropy_number
    weights = _compute_term_weights(
        is_labeled, target_weight, sample_weight, entropy_argument, smoothing, i, row_count, class_count, SMOOTH
    )

    if gradient is not None:
        coefficients = _compute_gradient_coefficients(
            residual_sum, mean, weights, 1 / divisor, target_logit, target_weight, total_weight, SMOOTH
        )
        if SINGLE_TILE:
            _write_gradient(gradient, z, e, coefficients, label, class_weight, 0, i, row_count, class_count, SMOOTH)
        else:
            column_tile_count = tl.cdiv(class_count, COLUMNS)
            for step in range(column_tile_count):
                start = (column_tile_count - 1 - step) * COLUMNS
                z, e = _shift_and_exponentiate(
                    _load_logits(matrix, start, i, row_count, class_count, ACC_DTYPE, COLUMNS, "evict_first"), row_max
                )
                _write_gradient(
                    gradient, z, e, coefficients, label, class_weight, start, i, row_count, class_count, SMOOTH
                )

    log_sum = _log1p(residual_sum)
    loss = weights[0] * (log_sum - target_logit) + weights[2] * (log_sum - mean)
    if SMOOTH:
        loss += weights[1] * tl.where(is_labeled, total_weight * log_sum - weighted_shifted, 0.0)
    tl.store(losses + i, tl.where(weights[3], 0.0, loss) * (1 / divisor), i < row_count)
    tl.store(statistics + i * 3, row_max, i < row_count)
    tl.store(statistics + i * 3 + 1, residual_sum, i < row_count)
    tl.store(statistics + i * 3 + 2, mean, i < row_count)
    if program == 0:
        tl.store(divisor_row + tl.arange(0, 4), divisor, tl.arange(0, 4) < 3)


@declare_kernel
def _cross_entropy_backward_grad_logits_kernel(
    logits, logits_row_stride, logits_column_stride, target, class_weight, sample_weight, entropy,
    entropy_stride: tl.int64, entropy_number: tl.float64, ignore_index: tl.int64, smoothing: tl.float64,
    row_count: tl.int64, class_count, statistics, grad, grad_stride: tl.int64, class_weight_sum, gradient,
    SMOOTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    ACC_DTYPE: tl.constexpr = statistics.dtype.element_ty
    column_tile_count = tl.cdiv(class_count, COLUMNS)
    i = make_indices((tl.program_id(0) // column_tile_count).to(tl.int64) * ROWS, ROWS)[:, None]
    start = tl.program_id(0) % column_tile_count * COLUMNS
    x = _load_logits(
        (logits, logits_row_stride, logits_column_stride), start, i, row_count, class_count, ACC_DTYPE, COLUMNS, ""
    )
    is_labeled, label, target_weight = _load_targets(
        target, class_weight, ignore_index, i, row_count, class_count, ACC_DTYPE
    )
    target_logit = load_as(logits + i * logits_row_stride + label * logits_column_stride, label >= 0, ACC_DTYPE)
    row_max = tl.load(statistics + i * 3, i < row_count, 0.0)
    residual_sum = tl.load(statistics + i * 3 + 1, i < row_count, 0.0)
    mean = tl.load(statistics + i * 3 + 2, i < row_count, 0.0)
    upstream = load_as(grad + i * grad_stride, i < row_count, ACC_DTYPE) / tl.load(
        statistics + tl.cast(row_count, tl.int64) * 3
    )
    total_weight = class_count if class_weight_sum is None else tl.load(class_weight_sum)
    entropy_argument = entropy, entropy_stride, entropy_number
    weights = _compute_term_weights(
        is_labeled, target_weight, sample_weight, entropy_argument, smoothing, i, row_count, class_count, SMOOTH
    )
    coefficients = _compute_gradient_coefficients(
        residual_sum, mean, weights, upstream, target_logit - row_max, target_weight, total_weight, SMOOTH
    )
    z, e = _shift_and_exponentiate(x, row_max)
    _write_gradient(gradient, z, e, coefficients, label, class_weight, start, i, row_count, class_count, SMOOTH)


def _select_forward_tile(call: CrossEntropyEntropy) -> dict[str, Any]:
    """Use one tile for a row that fits 16 warps at 16 elements a thread (8 in float64), and several otherwise."""
    logits, class_count = call.logits, call.logits.shape[1]
    elements_per_warp, columns = 256 if logits.dtype is torch.float64 else 512, 1 << (class_count - 1).bit_length()
    # At 64 registers a multiprocessor holds 32 warps. Kernels that would spill at that get 128.
    fits_64_registers = logits.dtype is not torch.float64 and call.label_smoothing == 0 and logits.stride(1) == 1
    if columns < elements_per_warp:
        tile = choose_row_tile(logits)
        return {**tile, "USED_EIGHTHS": count_tiles(8 * class_count, tile["COLUMNS"])}
    if columns <= 16 * elements_per_warp:
        tile = {
            "USED_EIGHTHS": count_tiles(8 * class_count, columns),
            "COLUMNS": columns,
            "num_warps": columns // elements_per_warp,
        }
    else:
        fits_64_registers = (
            fits_64_registers and class_count % 16 == logits.stride(0) % 16 == logits.data_ptr() % 16 == 0
        )
        tile = {
            "USED_EIGHTHS": 0,
            "COLUMNS": 32768 // logits.element_size() if fits_64_registers else 16 * elements_per_warp,
            "num_warps": 16,
        }
    return {**tile, "ROWS": 1, "maxnreg": 64 if fits_64_registers else 128}


def _build_label_arguments(call: CrossEntropyEntropy | CrossEntropyEntropyBackward) -> dict[str, Any]:
    row_count, class_count = call.logits.shape
    return {
        "target": make_contiguous(call.target),
        "class_weight": make_contiguous(call.class_weight),
        "ignore_index": call.ignore_index,
        "row_count": row_count,
        "class_count": class_count,
    }


def _build_loss_arguments(call: CrossEntropyEntropy | CrossEntropyEntropyBackward) -> dict[str, Any]:
    return {
        **get_matrix_arguments("logits", call.logits),
        **get_setting_arguments("entropy", call.entropy_weight),
        "sample_weight": make_contiguous(call.sample_weight),
        "smoothing": float(call.label_smoothing),
        "SMOOTH": call.label_smoothing > 0,
    }


@run_on_call_device
def cross_entropy_entropy(call: CrossEntropyEntropy) -> CrossEntropyOutputs:
    row_count, tile = call.logits.shape[0], _select_forward_tile(call)
    label_arguments, outputs = _build_label_arguments(call), call.allocate_outputs()
    partial_sums = None
    if call.reduction == WEIGHTED_MEAN:
        partial_sums = outputs.loss.new_empty(_PARTIAL_SUM_COUNT.value)
        launch_kernel(
            _cross_entropy_forward_weight_sums_kernel, _PARTIAL_SUM_COUNT.value, **label_arguments,
            partial_sums=partial_sums, num_warps=8,
        )  # fmt: skip
    losses = outputs.loss if call.reduction == NONE else outputs.loss.new_empty(row_count)
    launch_kernel(
        _cross_entropy_forward_loss_kernel, count_tiles(row_count, tile["ROWS"]), **label_arguments,
        **_build_loss_arguments(call), divisor_number=float(row_count if call.reduction == MEAN else 1),
        divisor_partials=partial_sums, losses=losses, statistics=outputs.statistics,
        gradient=outputs.gradient if call.with_gradient else None, **tile,
    )  # fmt: skip
    if row_count == 0:
        outputs.statistics.fill_(1)
    if call.reduction != NONE:
        torch.sum(losses, 0, out=outputs.loss)
    return outputs


@run_on_call_device
def cross_entropy_entropy_backward(call: CrossEntropyEntropyBackward) -> Tensor:
    (row_count, class_count), tile, gradient = call.logits.shape, choose_row_tile(call.logits), call.allocate_outputs()
    class_weight_sum = None
    if call.label_smoothing > 0 and call.class_weight is not None:
        class_weight_sum = call.class_weight.sum(dtype=call.statistics.dtype)
    launch_kernel(
        _cross_entropy_backward_grad_logits_kernel,
        count_tiles(row_count, tile["ROWS"]) * count_tiles(class_count, tile["COLUMNS"]),
        **_build_label_arguments(call), **_build_loss_arguments(call), grad=call.grad,
        grad_stride=call.grad.stride(0) if call.grad.dim() else 0, class_weight_sum=class_weight_sum,
        statistics=call.statistics, gradient=gradient, **tile,
    )  # fmt: skip
    return gradient
