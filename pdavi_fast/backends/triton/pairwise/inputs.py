"""The rows of x and then those of y under one index, each side padded so that no tile contains rows of both."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import functools
from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.blocks import Function
from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.backends.triton.launch import count_tiles

ROW_PADDING = tl.constexpr(128)
# Up to this many pairs × columns, and this width, direct differences take less time than the host needs for the
# launches that the tensor cores would add.
MAX_DIRECT_DIFFERENCES, MAX_DIRECT_WIDTH = 1 << 26, 512
MAX_BATCH_SIZE = 65_535  # CUDA's limit on a grid's second axis
MAX_PADDING_ELEMENTS = 1 << 25  # among the rows of a batch, at about 16 bytes each


class RowSource(NamedTuple):
    """The caller's memory, which direct differences read and no matrix product does."""

    x: Tensor
    x_batch_stride: int
    x_row_stride: int
    x_column_stride: int
    y: Tensor
    y_batch_stride: int
    y_row_stride: int
    y_column_stride: int
    width: int


def get_strides(matrices: Tensor) -> tuple[int, int, int]:
    """Return the batch, row and column strides of a matrix or a batch of matrices."""
    batch_stride, row_stride, column_stride = (0, *matrices.stride())[-3:]
    return batch_stride, row_stride, column_stride


def round_up(count: int, multiple: int = ROW_PADDING.value) -> int:
    return count_tiles(count, multiple) * multiple


class ConcatenatedInputs:
    """x, and y if there is one. `x_range`, `y_range` and `row_range` are ranges of row indices, padding included."""

    def __init__(self, x: Tensor, y: Tensor | None, *, accumulator_dtype: torch.dtype | None = None) -> None:
        self.x, self.accumulator_dtype = x, accumulator_dtype or get_accumulator_dtype(x)
        self.batch_size, self.x_count, self.width = (1, *x.shape)[-3:]
        self.y_count = 0 if y is None else y.shape[-2]
        y = x if y is None else y
        self.source = RowSource._make((x, *get_strides(x), y, *get_strides(y), self.width))
        self.x_range = range(round_up(self.x_count))
        self.row_range = range(self.x_range.stop + round_up(self.y_count))
        self.y_range = self.row_range[self.x_range.stop :]
        self.pitch = 32 if self.width <= 32 else 64 if self.width <= 64 else round_up(self.width, 128)
        self.launch_arguments: dict[str, Any] = {
            "batch_size": self.batch_size,
            "x_count": self.x_count,
            "y_count": self.y_count,
        }

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return an uninitialised (batch size, *shape) tensor."""
        return self.x.new_empty((self.batch_size, *shape), dtype=dtype or self.accumulator_dtype)

    def uses_tensor_cores(self, pair_count: int) -> bool:
        """Return whether `pair_count` pairs in each batch entry are worth the tensor cores."""
        is_small = (
            self.width <= MAX_DIRECT_WIDTH and self.batch_size * pair_count * self.pitch <= MAX_DIRECT_DIFFERENCES
        )
        return not is_small and self.accumulator_dtype is not torch.float64


def split_large_batches(function: Function) -> Function:
    """Run a back-end function on as many batch entries at a time as the grid and the memory for padding allow."""

    @functools.wraps(function)
    def run_in_chunks(call: Any) -> Any:
        if call.x.dim() < 3:
            return function(call)
        inputs = ConcatenatedInputs(call.x, call.y)
        padding_elements = (len(inputs.row_range) - inputs.x_count - inputs.y_count) * inputs.pitch
        size = min(count_tiles(MAX_PADDING_ELEMENTS, padding_elements + 1), MAX_BATCH_SIZE)
        if inputs.batch_size <= size:
            return function(call)
        chunks = [slice(start, start + size) for start in range(0, inputs.batch_size, size)]
        results = [
            function(call._make(value[chunk] if isinstance(value, Tensor) else value for value in call))
            for chunk in chunks
        ]
        return results[0]._make(map(torch.cat, zip(*results, strict=True)))

    return cast(Function, run_in_chunks)


@triton.jit
def get_batch_index():
    return tl.program_id(1).to(tl.int64)


@triton.jit
def get_padded_count(row_count):
    return tl.cdiv(row_count, ROW_PADDING) * ROW_PADDING


@triton.jit
def locate_row(row, x_count, y_count):
    """Return whether `row` is y's, its index within its side, and the number of rows of that side from it on."""
    is_in_y = row >= get_padded_count(x_count)
    index = row - tl.where(is_in_y, get_padded_count(x_count), 0)
    return is_in_y, index, tl.where(is_in_y, y_count, x_count) - index


@triton.jit
def get_matrix_from(source, row, x_count, y_count):
    """Return the matrix that begins at `row`, and its number of rows, which in the padding is 0 or less."""
    is_in_y, index, remaining_count = locate_row(row, x_count, y_count)
    pointer = source.y if is_in_y else source.x
    batch_stride = tl.where(is_in_y, source.y_batch_stride, source.x_batch_stride)
    row_stride = tl.where(is_in_y, source.y_row_stride, source.x_row_stride)
    column_stride = tl.where(is_in_y, source.y_column_stride, source.x_column_stride)
    pointer += get_batch_index() * batch_stride + index.to(tl.int64) * row_stride
    return (pointer, row_stride, column_stride), remaining_count
