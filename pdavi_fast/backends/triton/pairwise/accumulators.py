"""The buffers through which the launches of one side of a block pass their results.

The columns are split into pieces, which both fills the GPU and keeps each sum short.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.triton.launch import count_tiles
from pdavi_fast.backends.triton.pairwise.blocks import BlockSide
from pdavi_fast.backends.triton.pairwise.inputs import ConcatenatedInputs, get_batch_index, round_up

MAX_PIECE_SIZE = 4096  # tensor cores truncate as they add, by about 1e-5 over this many columns
MIN_PIECE_SIZE = 512
MULTIPROCESSOR_COUNT = 132  # of an H100
FLAG_SIZE = tl.constexpr(64)  # rows that share a cancellation flag
WORD_SIZE = tl.constexpr(32)  # columns in one word of `pair_masks`


class Accumulator(NamedTuple):
    """Sums over a block's columns j for each of its rows i. Every integer is a multiple of 16.

    T is the tile that the operation produces: gradient coefficients, or kernel values. Each tensor starts with a batch
    dimension.
    """

    row_start: int
    row_count: int
    column_start: int
    column_count: int
    accumulated_count: int  # as in `BlockSide`
    piece_size: int  # columns
    group_size: int  # columns that share a sum and a flag
    products: Tensor | None  # (pieces, row_count, pitch): Σⱼ Tᵢⱼ zⱼ, plus the whole terms of recomputed pairs
    sums: Tensor | None  # (tiles for each pair, groups, row_count): Σⱼ Tᵢⱼ
    cancellation_flags: Tensor | None  # (row_count / FLAG_SIZE, groups). None if all pairs take direct differences
    pair_masks: Tensor | None  # (column_count / WORD_SIZE, row_count): the pairs to recompute, in flagged tiles only

    def count_programs(self, rows: int) -> int:
        """Return the number of programs that each take one piece of `rows` rows."""
        return self.row_count // rows * count_tiles(self.column_count, self.piece_size)


def choose_piece_size(inputs: ConcatenatedInputs, side: BlockSide, *, programs_per_piece: int) -> int:
    """Return the piece size for tensor cores, at which each multiprocessor gets two programs if it can."""
    column_count, busy_count = len(side.columns), 2 * MULTIPROCESSOR_COUNT // (programs_per_piece * inputs.batch_size)
    piece_count = max(count_tiles(column_count, MAX_PIECE_SIZE), min(busy_count, column_count // MIN_PIECE_SIZE))
    return round_up(count_tiles(column_count, piece_count), FLAG_SIZE.value)


def allocate_accumulator(
    inputs: ConcatenatedInputs,
    side: BlockSide,
    *,
    piece_size: int,
    group_size: int,
    has_products: bool,
    sum_count: int,
    has_flags: bool,
) -> Accumulator:
    row_count, column_count = len(side.rows), len(side.columns)
    group_count = count_tiles(column_count, group_size)
    return Accumulator(
        row_start=side.rows.start,
        row_count=row_count,
        column_start=side.columns.start,
        column_count=column_count,
        accumulated_count=side.accumulated_count,
        piece_size=piece_size,
        group_size=group_size,
        products=inputs.allocate(count_tiles(column_count, piece_size), row_count, inputs.pitch)
        if has_products
        else None,
        sums=inputs.allocate(sum_count, group_count, row_count) if sum_count else None,
        cancellation_flags=(
            inputs.allocate(row_count // FLAG_SIZE.value, group_count, dtype=torch.int8) if has_flags else None
        ),
        pair_masks=inputs.allocate(column_count // WORD_SIZE.value, row_count, dtype=torch.int32)
        if has_flags
        else None,
    )


def get_side_arguments(accumulators: tuple[Accumulator, ...]) -> dict[str, Any]:
    """Return them as a kernel's arguments. Triton 3.6 cannot take the length of a tuple that holds a None."""
    return {"accumulators": accumulators, "SIDES": len(accumulators)}


@triton.jit
def count_programs(accumulator, ROWS: tl.constexpr):
    """As `Accumulator.count_programs`."""
    return accumulator.row_count // ROWS * tl.cdiv(accumulator.column_count, accumulator.piece_size)


@triton.jit
def locate_program(accumulator, program, ROWS: tl.constexpr):
    """Return such a program's first row, its piece, and that piece's first and end column, all within the block."""
    stripe_count = accumulator.row_count // ROWS
    piece = program // stripe_count
    first = piece * accumulator.piece_size
    end = tl.minimum(first + accumulator.piece_size, accumulator.column_count)
    return program % stripe_count * ROWS, piece, first, end


@triton.jit
def count_groups(accumulator):
    return tl.cdiv(accumulator.column_count, accumulator.group_size)


@triton.jit
def get_products_pointer(accumulator, piece, row, pitch):
    piece_index = get_batch_index() * tl.cdiv(accumulator.column_count, accumulator.piece_size) + piece
    return accumulator.products + (piece_index * accumulator.row_count + row) * pitch


@triton.jit
def get_sums_pointer(accumulator, row, column, INDEX: tl.constexpr, SUM_COUNT: tl.constexpr):
    group = (get_batch_index() * SUM_COUNT + INDEX) * count_groups(accumulator) + column // accumulator.group_size
    return accumulator.sums + group * accumulator.row_count + row


@triton.jit
def get_flag_pointers(accumulator, rows, columns):
    flag_rows = (get_batch_index() * accumulator.row_count + rows) // FLAG_SIZE
    return accumulator.cancellation_flags + flag_rows * count_groups(accumulator) + columns // accumulator.group_size


@triton.jit
def get_mask_pointers(accumulator, rows, columns):
    words = (get_batch_index() * accumulator.column_count + columns) // WORD_SIZE
    return accumulator.pair_masks + words * accumulator.row_count + rows


@triton.jit
def store_flag(accumulator, row, column, is_flagged, ROWS: tl.constexpr, GROUPS: tl.constexpr):
    rows = row + tl.arange(0, ROWS // FLAG_SIZE) * FLAG_SIZE
    for group in tl.static_range(GROUPS):
        tl.store(get_flag_pointers(accumulator, rows, column + group * FLAG_SIZE), is_flagged.to(tl.int8))


@triton.jit
def store_sums(accumulator, row, column, sums, GROUPS: tl.constexpr, INDEX: tl.constexpr, SUM_COUNT: tl.constexpr):
    """Store the row sums of a tile of GROUPS groups: all in the first, and 0 in the others."""
    for group in tl.static_range(GROUPS):
        pointer = get_sums_pointer(accumulator, row, column + group * FLAG_SIZE, INDEX, SUM_COUNT)
        tl.store(pointer + tl.arange(0, sums.shape[0]), sums if group == 0 else tl.full(sums.shape, 0, tl.float32))


@triton.jit
def store_pair_mask(accumulator, row, column, mask, COLUMN_AXIS: tl.constexpr):
    """Store a tile's mask as bits. With COLUMN_AXIS 0 the tile is the transpose of the accumulator's."""
    j = tl.expand_dims(tl.arange(0, mask.shape[COLUMN_AXIS]), 1 - COLUMN_AXIS)
    rows, bits = row + tl.arange(0, mask.shape[1 - COLUMN_AXIS]), tl.where(mask, 1 << (j % WORD_SIZE), 0)
    for word in tl.static_range(mask.shape[COLUMN_AXIS] // WORD_SIZE):
        words = tl.sum(tl.where(j // WORD_SIZE == word, bits, 0), COLUMN_AXIS)
        tl.store(get_mask_pointers(accumulator, rows, column + word * WORD_SIZE), words)


@triton.jit
def add_partial_sums(partial_sums, capacity, sums, factor):
    """Add `factor` times a tuple of float64 scalars to this program's row of the (batch, capacity, sums) buffer."""
    pointer = partial_sums + (get_batch_index() * capacity + tl.program_id(0)) * len(sums)
    for index in tl.static_range(len(sums)):
        tl.store(pointer + index, tl.load(pointer + index) + tl.where(factor == 0, 0.0, sums[index] * factor))
