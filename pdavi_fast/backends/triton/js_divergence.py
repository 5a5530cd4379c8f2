"""Jensen-Shannon divergence, tiled like a matrix product with a logarithm in place of each multiplication.

Rows are first stored as masses a = width · p, which keeps the logarithms near 0, where the log unit's absolute error is
smallest. With s(a) = a log₂ 2a, JS = ln 2 / (2 width) · Σ (s(a) + s(b) - (a + b) log₂(a + b)). No term is negative,
so the sum has no cancellation.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.protocol import JsDivergence, JsDivergenceBackward, JsGradients, get_accumulator_dtype
from pdavi_fast.backends.triton.elements import (
    INFINITY,
    LN2,
    clamp_min,
    floor_probabilities,
    load_matrix_tile,
    log2,
    make_indices,
    store_matrix_tile,
)
from pdavi_fast.backends.triton.launch import (
    choose_row_tile,
    count_tiles,
    declare_kernel,
    get_matrix_arguments,
    launch_kernel,
    run_on_call_device,
)

# A program holds TILE × TILE × DEPTH accumulators, in 32 registers a thread.
TILE = tl.constexpr(16)
# The backward pass splits its sums until it has this many programs. A split has at least MIN_SPLIT_ROWS rows.
TARGET_PROGRAM_COUNT = 2048
MIN_SPLIT_ROWS = 128


@triton.jit
def _store_masses(
    matrix, masses, self_terms, tile, row_count, width, FROM_LOGITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    ACC_DTYPE: tl.constexpr = masses.dtype.element_ty
    i = make_indices(tile * ROWS, ROWS)
    row_max, total = tl.full((ROWS, 1), -INFINITY, ACC_DTYPE), tl.full((ROWS, 1), 0, ACC_DTYPE)
    if FROM_LOGITS:
        for start in range(0, width, COLUMNS):
            k = make_indices(start, COLUMNS)
            x = tl.where((k < width)[None, :], load_matrix_tile(matrix, i, k, row_count, width, ACC_DTYPE), -INFINITY)
            row_max = tl.maximum(row_max, tl.max(x, 1)[:, None])
        for start in range(0, width, COLUMNS):
            k = make_indices(start, COLUMNS)
            x = tl.where((k < width)[None, :], load_matrix_tile(matrix, i, k, row_count, width, ACC_DTYPE), -INFINITY)
            total += tl.sum(tl.exp(x - row_max), 1)[:, None]
    for start in range(0, width, COLUMNS):
        k = make_indices(start, COLUMNS)
        p = load_matrix_tile(matrix, i, k, row_count, width, ACC_DTYPE)
        if FROM_LOGITS:
            p = tl.exp(p - row_max) / total
        a = floor_probabilities(p) * width
        store_matrix_tile(masses, i, k, row_count, width, a)
        store_matrix_tile(self_terms, i, k, row_count, width, a * log2(a + a))


@declare_kernel
def _js_prepare_masses_kernel(
    x, x_row_stride, x_column_stride, centers, centers_row_stride, centers_column_stride, masses, self_terms,
    row_count: tl.int64, class_count: tl.int64, width, FROM_LOGITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, x_tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(row_count, ROWS)
    if tile < x_tile_count:
        _store_masses(
            (x, x_row_stride, x_column_stride), masses, self_terms, tile, row_count, width, FROM_LOGITS, ROWS, COLUMNS
        )
    else:
        matrix, start = (centers, centers_row_stride, centers_column_stride), tl.cast(row_count, tl.int64) * width
        _store_masses(
            matrix, masses + start, self_terms + start, tile - x_tile_count, class_count, width, FROM_LOGITS, ROWS,
            COLUMNS,
        )  # fmt: skip


@declare_kernel
def _js_forward_divergence_kernel(
    masses, self_terms, result, row_count: tl.int64, class_count: tl.int64, width, DEPTH: tl.constexpr
):
    ACC_DTYPE: tl.constexpr = masses.dtype.element_ty
    program, class_tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(class_count, TILE)
    i, j = make_indices(program // class_tile_count * TILE, TILE), make_indices(program % class_tile_count * TILE, TILE)
    # Rows past the end repeat the last, and columns past it hold a = b = ½, whose term is 0.
    x_offsets = (tl.minimum(i, row_count - 1) * width)[:, None, None]
    center_offsets = ((row_count + tl.minimum(j, class_count - 1)) * width)[None, :, None]
    sums = tl.full((TILE, TILE, DEPTH), 0, ACC_DTYPE)
    for start in range(0, width, DEPTH):
        k = make_indices(start, DEPTH)[None, None, :]
        in_bounds = k < width
        mixture = tl.load(masses + x_offsets + k, in_bounds, 0.5) + tl.load(masses + center_offsets + k, in_bounds, 0.5)
        sums += (
            tl.load(self_terms + x_offsets + k, in_bounds, 0.0)
            + tl.load(self_terms + center_offsets + k, in_bounds, 0.0)
            - mixture * log2(mixture)
        )
    bits = clamp_min(tl.sum(sums, 2) / tl.maximum(width, 1) * 0.5, 0.0)
    store_matrix_tile(result, i, j, row_count, class_count, tl.where(bits > 1, 1.0, bits) * LN2)


@triton.jit
def _store_partial_gradients(
    grad, masses, other_masses, partials, program, row_count, other_count, split_count, width, DEPTH: tl.constexpr
):
    """Store partials[split, i, k] = Σ grad[i, j] log₂(2a / (a + b)) over one split of the other input's rows j."""
    ACC_DTYPE: tl.constexpr = masses.dtype.element_ty
    depth_tile_count, row_tile_count = tl.cdiv(width, DEPTH), tl.cdiv(row_count, TILE)
    k, i = (
        make_indices(program % depth_tile_count * DEPTH, DEPTH),
        make_indices(program // depth_tile_count % row_tile_count * TILE, TILE),
    )
    split = program // depth_tile_count // row_tile_count
    in_bounds = (k < width)[None, None, :]
    a = tl.load(masses + (tl.minimum(i, row_count - 1) * width)[:, None, None] + k[None, None, :], in_bounds, 1.0)
    self_log = log2(a + a)
    sums = tl.full((TILE, TILE, DEPTH), 0, ACC_DTYPE)
    for start in range(split * TILE, other_count, split_count * TILE):
        j = make_indices(start, TILE)
        b = tl.load(
            other_masses + (tl.minimum(j, other_count - 1) * width)[None, :, None] + k[None, None, :], in_bounds, 1.0
        )
        sums += load_matrix_tile(grad, i, j, row_count, other_count, ACC_DTYPE)[:, :, None] * (self_log - log2(a + b))
    store_matrix_tile(partials + split * row_count * width, i, k, row_count, width, tl.sum(sums, 1))


@declare_kernel
def _js_backward_partial_gradients_kernel(
    grad, grad_row_stride: tl.int64, grad_column_stride, masses, x_partials, center_partials, x_split_count: tl.int64,
    center_split_count: tl.int64, row_count: tl.int64, class_count: tl.int64, width, DEPTH: tl.constexpr,
):  # fmt: skip
    program, x_program_count = (
        tl.program_id(0).to(tl.int64),
        tl.cdiv(row_count, TILE) * tl.cdiv(width, DEPTH) * x_split_count,
    )
    center_masses = masses + tl.cast(row_count, tl.int64) * width
    if program < x_program_count:
        grad_matrix = grad, grad_row_stride, grad_column_stride
        _store_partial_gradients(
            grad_matrix, masses, center_masses, x_partials, program, row_count, class_count, x_split_count, width, DEPTH
        )
    else:
        transposed_grad = grad, grad_column_stride, grad_row_stride
        _store_partial_gradients(
            transposed_grad, center_masses, masses, center_partials, program - x_program_count, class_count, row_count,
            center_split_count, width, DEPTH,
        )  # fmt: skip


@triton.jit
def _sum_partial_gradients(partials, split_count, i, k, row_count, width):
    ACC_DTYPE: tl.constexpr = partials.dtype.element_ty
    total = tl.full((i.shape[0], k.shape[0]), 0, ACC_DTYPE)
    for split in range(split_count):
        total += load_matrix_tile(
            (partials + tl.cast(split, tl.int64) * row_count * width, width, 1), i, k, row_count, width, ACC_DTYPE
        )
    return total * (LN2 / 2)


@triton.jit
def _store_gradient(
    partials, split_count, masses, result, tile, row_count, width, FROM_LOGITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    ACC_DTYPE: tl.constexpr = masses.dtype.element_ty
    i = make_indices(tile * ROWS, ROWS)
    mean = tl.full((ROWS, 1), 0, ACC_DTYPE)
    if FROM_LOGITS:
        for start in range(0, width, COLUMNS):
            k = make_indices(start, COLUMNS)
            p = load_matrix_tile((masses, width, 1), i, k, row_count, width, ACC_DTYPE) / width
            mean += tl.sum(p * _sum_partial_gradients(partials, split_count, i, k, row_count, width), 1)[:, None]
    for start in range(0, width, COLUMNS):
        k = make_indices(start, COLUMNS)
        gradient = _sum_partial_gradients(partials, split_count, i, k, row_count, width)
        if FROM_LOGITS:
            gradient = (gradient - mean) * (
                load_matrix_tile((masses, width, 1), i, k, row_count, width, ACC_DTYPE) / width
            )
        store_matrix_tile(result, i, k, row_count, width, gradient)


@declare_kernel
def _js_backward_input_gradients_kernel(
    grad_x, grad_centers, masses, x_partials, center_partials, x_split_count: tl.int64, center_split_count: tl.int64,
    row_count: tl.int64, class_count: tl.int64, width, FROM_LOGITS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, x_tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(row_count, ROWS)
    if tile < x_tile_count:
        _store_gradient(x_partials, x_split_count, masses, grad_x, tile, row_count, width, FROM_LOGITS, ROWS, COLUMNS)
    else:
        center_masses = masses + tl.cast(row_count, tl.int64) * width
        _store_gradient(
            center_partials, center_split_count, center_masses, grad_centers, tile - x_tile_count, class_count, width,
            FROM_LOGITS, ROWS, COLUMNS,
        )  # fmt: skip


def _get_tile_depth(masses: Tensor) -> int:
    return 8 if masses.dtype is torch.float64 else 32  # a float64 logarithm takes many instructions and registers


def _launch_over_rows_and_centers(compiled_kernel, call: JsDivergence | JsDivergenceBackward, **arguments) -> None:
    """Launch a program for each tile of rows of x, then of the centres."""
    (row_count, width), class_count, tile = call.x.shape, len(call.centers), choose_row_tile(call.x)
    program_count = count_tiles(row_count, tile["ROWS"]) + count_tiles(class_count, tile["ROWS"])
    launch_kernel(
        compiled_kernel, program_count, **arguments, row_count=row_count, class_count=class_count, width=width,
        FROM_LOGITS=call.from_logits, **tile,
    )  # fmt: skip


def _compute_masses(call: JsDivergence | JsDivergenceBackward) -> tuple[Tensor, Tensor]:
    """Return the masses a and the self terms s(a) for the rows of x and then the centres."""
    x, centers = call.x, call.centers
    masses, self_terms = (
        x.new_empty(len(x) + len(centers), x.shape[1], dtype=get_accumulator_dtype(x)) for _ in range(2)
    )
    _launch_over_rows_and_centers(
        _js_prepare_masses_kernel, call, **get_matrix_arguments("x", x), **get_matrix_arguments("centers", centers),
        masses=masses, self_terms=self_terms,
    )  # fmt: skip
    return masses, self_terms


@run_on_call_device
def js_divergence(call: JsDivergence) -> Tensor:
    (row_count, width), class_count = call.x.shape, len(call.centers)
    (masses, self_terms), result = _compute_masses(call), call.allocate_outputs()
    launch_kernel(
        _js_forward_divergence_kernel, count_tiles(row_count, TILE.value) * count_tiles(class_count, TILE.value),
        masses=masses, self_terms=self_terms, result=result, row_count=row_count, class_count=class_count, width=width,
        DEPTH=_get_tile_depth(masses), num_warps=8, maxnreg=128,
    )  # fmt: skip
    return result


@run_on_call_device
def js_divergence_backward(call: JsDivergenceBackward) -> JsGradients:
    (row_count, width), class_count = call.x.shape, len(call.centers)
    masses, _ = _compute_masses(call)
    program_count = 0
    sums: dict[str, Any] = {"masses": masses}
    for side, count, other_count in (("x", row_count, class_count), ("center", class_count, row_count)):
        programs_per_split = count_tiles(count, TILE.value) * count_tiles(width, _get_tile_depth(masses))
        split_count = max(1, min(TARGET_PROGRAM_COUNT // max(programs_per_split, 1), other_count // MIN_SPLIT_ROWS))
        program_count += programs_per_split * split_count
        sums |= {f"{side}_partials": masses.new_empty(split_count, count, width), f"{side}_split_count": split_count}
    launch_kernel(
        _js_backward_partial_gradients_kernel, program_count, **get_matrix_arguments("grad", call.grad), **sums,
        row_count=row_count, class_count=class_count, width=width, DEPTH=_get_tile_depth(masses), num_warps=8,
        maxnreg=128,
    )  # fmt: skip
    outputs = call.allocate_outputs()
    _launch_over_rows_and_centers(
        _js_backward_input_gradients_kernel, call, grad_x=outputs.grad_x, grad_centers=outputs.grad_centers, **sums
    )
    return outputs
