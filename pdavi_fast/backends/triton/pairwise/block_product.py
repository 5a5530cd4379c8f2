"""Multiplies a block's stored tiles by the rows, or by columns of values: a plain tensor-core matrix product."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.elements import make_indices
from pdavi_fast.backends.triton.launch import declare_kernel, launch_kernel
from pdavi_fast.backends.triton.pairwise.accumulators import (
    Accumulator,
    count_programs,
    get_products_pointer,
    get_side_arguments,
    locate_program,
)
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_batch_index
from pdavi_fast.backends.triton.pairwise.split_precision import (
    MIN_LONG_PITCH,
    SplitPrecisionMatrix,
    add_split_product,
    get_row_pointers,
    load_parts,
    load_planes,
)

# The tile takes 96 KB of shared memory, so that two programs share a multiprocessor of an H100.
ROWS, MAX_COLUMNS, DEPTH = tl.constexpr(128), 128, tl.constexpr(32)


class BlockPlanes(NamedTuple):
    pointer: Tensor  # (batch size, PARTS, the block's rows, its columns), bfloat16
    PARTS: tl.constexpr


def allocate_block_planes(inputs: ConcatenatedInputs, accumulator: Accumulator, *, parts: int) -> BlockPlanes:
    planes = inputs.allocate(parts, accumulator.row_count, accumulator.column_count, dtype=torch.bfloat16)
    return BlockPlanes(planes, tl.constexpr(parts))


def count_programs_per_piece(row_count: int, pitch: int) -> int:
    return row_count // ROWS.value * (pitch // min(pitch, MAX_COLUMNS))


@triton.jit
def _sum_products(planes, factor, accumulator, row, features, first, end, TRANSPOSED: tl.constexpr):
    plane_size = accumulator.row_count * accumulator.column_count
    i, j = row + tl.arange(0, ROWS)[:, None], first + tl.arange(0, DEPTH)[None, :]
    a = planes.pointer + get_batch_index() * planes.PARTS * plane_size
    a += i + j * accumulator.row_count if TRANSPOSED else i * accumulator.column_count + j
    b = get_row_pointers(factor, accumulator.column_start + first, DEPTH)[:, None] + features
    total = tl.full((ROWS, features.shape[1]), 0, tl.float32)
    for _ in range(first, end, DEPTH):
        total = add_split_product(load_parts(a, plane_size, planes.PARTS), load_planes(factor, b), total)
        a += accumulator.row_count * DEPTH if TRANSPOSED else DEPTH
        b += DEPTH * factor.PITCH
    return total


@triton.jit
def _multiply_piece(
    planes, factor, accumulator, program, TRANSPOSED: tl.constexpr, TWO_LEVELS: tl.constexpr, COLUMNS: tl.constexpr
):
    TILES_PER_ROW: tl.constexpr = factor.PITCH // COLUMNS
    row, piece, first, end = locate_program(accumulator, program // TILES_PER_ROW, ROWS)
    features = program % TILES_PER_ROW * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if TWO_LEVELS:
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for start in range(first, end, factor.PRODUCT_LENGTH):
            stop = tl.minimum(start + factor.PRODUCT_LENGTH, end)
            total += _sum_products(planes, factor, accumulator, row, features, start, stop, TRANSPOSED)
    else:
        total = _sum_products(planes, factor, accumulator, row, features, first, end, TRANSPOSED)
    rows = make_indices(0, ROWS) if factor.PITCH >= MIN_LONG_PITCH else tl.arange(0, ROWS)
    offsets = rows[:, None] * factor.PITCH + features
    tl.store(get_products_pointer(accumulator, piece, row, factor.PITCH) + offsets, total)


@declare_kernel
def _multiply_block_kernel(
    planes, factor, accumulators, SIDES: tl.constexpr, TWO_LEVELS: tl.constexpr, COLUMNS: tl.constexpr
):
    program = tl.program_id(0)
    first_side_count = count_programs(accumulators[0], ROWS) * (factor.PITCH // COLUMNS)
    if SIDES == 1 or program < first_side_count:
        _multiply_piece(planes, factor, accumulators[0], program, False, TWO_LEVELS, COLUMNS)
    else:
        _multiply_piece(planes, factor, accumulators[SIDES - 1], program - first_side_count, True, TWO_LEVELS, COLUMNS)


def multiply_block(
    planes: BlockPlanes, factor: SplitPrecisionMatrix, accumulators: tuple[Accumulator, ...], *, two_levels: bool
) -> None:
    """Write each side's `products`. Summing in `two_levels` truncates an eighth as much, in twice the registers."""
    pitch = factor.PITCH.value
    columns = min(pitch, MAX_COLUMNS // (1 + two_levels))
    launch_kernel(
        _multiply_block_kernel, sum(side.count_programs(ROWS.value) for side in accumulators) * (pitch // columns),
        batch_size=len(planes.pointer), planes=planes, factor=factor, **get_side_arguments(accumulators),
        TWO_LEVELS=two_levels, COLUMNS=columns, num_warps=4, num_stages=3,
    )  # fmt: skip
