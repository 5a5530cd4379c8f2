"""Splits the pairs into blocks of a bounded size.

A block is a tuple of one `BlockSide` if it is on the diagonal, and otherwise of two: itself and its transpose.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pdavi_fast.backends.triton.launch import count_tiles
from pdavi_fast.backends.triton.pairwise.inputs import ROW_PADDING, round_up

BLOCK_SIZE = 8192  # rows a side: 256 MB of gradient coefficients from float32
MIN_BLOCK_SIZE = 512  # whose coefficients take no more memory than the planes of rows of width 256


class BlockSide(NamedTuple):
    rows: range
    columns: range
    accumulated_count: int  # columns whose terms the output's rows already hold; only whether it is 0 matters


Block = tuple[BlockSide, ...]


def get_block_size(batch_size: int, *, scale: int = 1) -> int:
    """Return the side at which the blocks of a batch together have the pairs of one of `scale` · BLOCK_SIZE rows."""
    size = scale * BLOCK_SIZE
    return max(round_up(int(size / math.sqrt(batch_size))), min(MIN_BLOCK_SIZE, size))


def _split_evenly(rows: range, max_length: int) -> list[range]:
    length = round_up(count_tiles(len(rows), count_tiles(len(rows), max_length)))
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def split_triangle(row_range: range, size: int) -> Iterator[Block]:
    """Yield the blocks on and above the diagonal."""
    for rows, columns in itertools.combinations_with_replacement(_split_evenly(row_range, size), 2):
        upper = BlockSide(rows, columns, columns.start)
        yield (upper,) if rows == columns else (upper, BlockSide(columns, rows, rows.start))


def split_rectangle(row_range: range, column_range: range, size: int) -> Iterator[Block]:
    """Yield blocks of about `size`² pairs: where one side is short, a block is that much longer on the other."""
    column_parts = _split_evenly(column_range, max(size, size**2 // len(row_range)))
    row_parts = _split_evenly(row_range, max(size, size**2 // len(column_parts[0])))
    for rows, columns in itertools.product(row_parts, column_parts):
        yield (
            BlockSide(rows, columns, columns.start - column_range.start),
            BlockSide(columns, rows, rows.start - row_range.start),
        )


def split_band(row_range: range, band: range, size: int) -> Iterator[Block]:
    """Yield the blocks of the rows `band` of the upper triangle. They all add to the output."""
    if not band:
        return
    rows = row_range[band.start - band.start % ROW_PADDING.value : round_up(band.stop)]
    beyond = split_rectangle(rows, row_range[rows.stop :], size) if rows.stop < row_range.stop else ()
    for block in itertools.chain(split_triangle(rows, size), beyond):
        yield tuple(side._replace(accumulated_count=len(row_range)) for side in block)


def split_square(row_range: range, size: int) -> Iterator[Block]:
    """Yield every ordered pair, in blocks of one side."""
    for rows, columns in itertools.product(_split_evenly(row_range, size), repeat=2):
        yield (BlockSide(rows, columns, columns.start),)
