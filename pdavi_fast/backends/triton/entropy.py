"""Entropy of probabilities."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.protocol import Entropy, EntropyBackward
from pdavi_fast.backends.triton.elements import (
    floor_probabilities,
    load_as,
    load_matrix_tile,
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


@declare_kernel
def _entropy_forward_kernel(
    p, p_row_stride, p_column_stride, result, row_count: tl.int64, class_count, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    ACC_DTYPE: tl.constexpr = result.dtype.element_ty
    i = make_indices(tl.program_id(0).to(tl.int64) * ROWS, ROWS)
    sums = tl.full((ROWS, COLUMNS), 0, ACC_DTYPE)
    for start in range(0, class_count, COLUMNS):
        values = load_matrix_tile(
            (p, p_row_stride, p_column_stride), i, make_indices(start, COLUMNS), row_count, class_count, ACC_DTYPE
        )
        sums -= values * tl.log(floor_probabilities(values))
    tl.store(result + i, tl.sum(sums, 1), i < row_count)


@declare_kernel
def _entropy_backward_grad_probabilities_kernel(
    p, p_row_stride, p_column_stride, grad, grad_stride: tl.int64, result, row_count: tl.int64, class_count,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    ACC_DTYPE: tl.constexpr = tl.float64 if p.dtype.element_ty == tl.float64 else tl.float32
    program, column_tile_count = tl.program_id(0).to(tl.int64), tl.cdiv(class_count, COLUMNS)
    i, j = (
        make_indices(program // column_tile_count * ROWS, ROWS),
        make_indices(program % column_tile_count * COLUMNS, COLUMNS),
    )
    values = load_matrix_tile((p, p_row_stride, p_column_stride), i, j, row_count, class_count, ACC_DTYPE)
    upstream = load_as(grad + i * grad_stride, i < row_count, ACC_DTYPE)
    store_matrix_tile(
        result, i, j, row_count, class_count, -upstream[:, None] * (1 + tl.log(floor_probabilities(values)))
    )


@run_on_call_device
def entropy(call: Entropy) -> Tensor:
    (row_count, class_count), tile, result = (
        call.probabilities.shape,
        choose_row_tile(call.probabilities),
        call.allocate_outputs(),
    )
    program_count = count_tiles(row_count, tile["ROWS"])
    launch_kernel(
        _entropy_forward_kernel, program_count, **get_matrix_arguments("p", call.probabilities), result=result,
        row_count=row_count, class_count=class_count, **tile,
    )  # fmt: skip
    return result


@run_on_call_device
def entropy_backward(call: EntropyBackward) -> Tensor:
    (row_count, class_count), tile, result = (
        call.probabilities.shape,
        choose_row_tile(call.probabilities),
        call.allocate_outputs(),
    )
    launch_kernel(
        _entropy_backward_grad_probabilities_kernel,
        count_tiles(row_count, tile["ROWS"]) * count_tiles(class_count, tile["COLUMNS"]),
        **get_matrix_arguments("p", call.probabilities), grad=call.grad, grad_stride=call.grad.stride(0), result=result,
        row_count=row_count, class_count=class_count, **tile,
    )  # fmt: skip
    return result
