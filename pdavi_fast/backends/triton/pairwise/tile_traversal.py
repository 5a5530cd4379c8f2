"""Visits a block's pairs in tensor-core tiles, each distance once.

The first pass has a program for each tile, and flags those that are inaccurate. With REFINE a few programs compute the
flagged tiles again, and leave out the inaccurate pairs, which they record in `pair_masks` for `direct_traversal`.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton
import triton.language as tl

from pdavi_fast.backends.triton.launch import count_tiles, declare_kernel
from pdavi_fast.backends.triton.pairwise.accumulators import (
    FLAG_SIZE,
    MULTIPROCESSOR_COUNT,
    add_partial_sums,
    get_flag_pointers,
    store_flag,
    store_pair_mask,
    store_sums,
)
from pdavi_fast.backends.triton.pairwise.cancellation import find_inaccurate_pairs, is_tile_inaccurate, summarize_rows
from pdavi_fast.backends.triton.pairwise.distances import (
    compute_dot_products,
    compute_statistics,
    load_max_norm,
    load_norm_sums,
    load_norms,
)
from pdavi_fast.backends.triton.pairwise.inputs import get_batch_index
from pdavi_fast.backends.triton.pairwise.pairs import (
    LayerValues,
    apply_mask,
    evaluate_layer,
    is_counted,
    is_in_band,
    make_pairs,
)
from pdavi_fast.backends.triton.pairwise.split_precision import get_represented_values, split_values, store_parts

MAX_REFINE_STEPS = tl.constexpr(64)


def count_refining_programs(tile_count: int, batch_size: int) -> int:
    """Return enough programs for one wave, so that a launch that finds no flag ends at once."""
    return max(min(tile_count, MULTIPROCESSOR_COUNT // batch_size), count_tiles(tile_count, MAX_REFINE_STEPS.value))


@triton.jit
def locate_tile(
    accumulator, step, REFINE: tl.constexpr, DIAGONAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Return the first row and column of this program's tile at `step`, and whether it is to be computed.

    Of a block on the diagonal, only the squares of ROWS rows on and above it are.
    """
    tile, tiles_per_row = tl.program_id(0) + step * tl.num_programs(0), accumulator.column_count // COLUMNS
    row, column = tile // tiles_per_row * ROWS, tile % tiles_per_row * COLUMNS
    is_selected = row // ROWS <= column // ROWS if DIAGONAL else row >= 0
    if REFINE:
        is_selected &= row < accumulator.row_count
        is_selected = tl.load(get_flag_pointers(accumulator, row, column), is_selected, 0) > 0
    return row, column, is_selected


@triton.jit
def count_steps(accumulator, REFINE: tl.constexpr, DIAGONAL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    step_count = 1
    if REFINE:
        steps = tl.arange(0, MAX_REFINE_STEPS)
        step_count = tl.max(tl.where(locate_tile(accumulator, steps, True, DIAGONAL, ROWS, COLUMNS)[2], steps + 1, 0))
    return step_count


@triton.jit
def has_transpose(row, column, DIAGONAL: tl.constexpr, ROWS: tl.constexpr):
    """Return whether a tile of a symmetric or two-sided block also stands for its transpose."""
    return row // ROWS < column // ROWS if DIAGONAL else row >= 0


@triton.jit
def store_test_result(
    row_side, column_side, row, column, pairs, result, REFINE: tl.constexpr, DIAGONAL: tl.constexpr,
    MIRRORED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Store a tile's flag or, with REFINE, its mask of pairs."""
    if REFINE:
        result &= is_counted(pairs, True)
        store_pair_mask(row_side, row, column, result, 1)
    else:
        store_flag(row_side, row, column, result, ROWS, COLUMNS // FLAG_SIZE)
    if MIRRORED and has_transpose(row, column, DIAGONAL, ROWS):
        if REFINE:
            store_pair_mask(column_side, column, row, result, 0)
        else:
            store_flag(column_side, column, row, result, COLUMNS, ROWS // FLAG_SIZE)


@triton.jit
def store_tile(
    planes, row_side, column_side, row, column, tile, DIAGONAL: tl.constexpr, MIRRORED: tl.constexpr,
    INDEX: tl.constexpr, SUM_COUNT: tl.constexpr,
):  # fmt: skip
    """Store `tile` in the block's (batch, parts, rows, columns) `planes` if given, and its sums if any are kept."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    pitch, plane_size = row_side.column_count, row_side.row_count * row_side.column_count
    i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    if planes is not None:
        pointer = planes.pointer + get_batch_index() * planes.PARTS * plane_size
        parts = split_values(tile, tl.bfloat16, planes.PARTS)
        store_parts(pointer + (i * pitch + j), plane_size, parts)
        tile = get_represented_values(tile, parts)
    if row_side.sums is not None:
        store_sums(row_side, row, column, tl.sum(tile, 1), COLUMNS // FLAG_SIZE, INDEX, SUM_COUNT)
    if MIRRORED and has_transpose(row, column, DIAGONAL, ROWS):
        if planes is not None and DIAGONAL:
            store_parts(pointer + (i + j * pitch), plane_size, parts)
        if row_side.sums is not None:
            store_sums(column_side, column, row, tl.sum(tile, 0), ROWS // FLAG_SIZE, INDEX, SUM_COUNT)


@triton.jit
def _test_accuracy(
    coefficients, distances, scaled, mixture, pairs, max_column_norm, REFINE: tl.constexpr, WITH_GRADIENT: tl.constexpr
):
    """Return whether the tile is inaccurate or, with REFINE, which of its pairs are."""
    ROWS: tl.constexpr = distances.shape[0]
    if REFINE:
        norm_sums = load_norm_sums(scaled, pairs.row_start, pairs.column_start, ROWS, distances.shape[1])
        result = find_inaccurate_pairs(coefficients, distances, norm_sums, mixture, scaled, WITH_GRADIENT)
    else:
        summary, norms = summarize_rows(coefficients, distances), load_norms(scaled, pairs.row_start, ROWS)
        result = is_tile_inaccurate(summary, norms, max_column_norm, mixture, scaled, WITH_GRADIENT)
    return result


@declare_kernel
def compute_tiles_kernel(
    layers, mixtures, left, right, operands, planes, accumulators, partial_sums, partial_sum_capacity: tl.int64,
    x_count: tl.int64, y_count: tl.int64, with_diagonal: tl.int64, band_start: tl.int64, band_end: tl.int64,
    COMPUTE_WEIGHTS: tl.constexpr, MAP_VALUES: tl.constexpr, SUM_VALUES: tl.constexpr, STORE_VALUES: tl.constexpr,
    SIDES: tl.constexpr, BANDED: tl.constexpr, DIAGONAL: tl.constexpr, MIRRORED: tl.constexpr, REFINE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    LAST: tl.constexpr = len(layers) - 1
    for step in range(count_steps(accumulators[0], REFINE, DIAGONAL, ROWS, COLUMNS)):
        row, column, is_selected = locate_tile(accumulators[0], step, REFINE, DIAGONAL, ROWS, COLUMNS)
        if is_selected:
            row_start, column_start = accumulators[0].row_start + row, accumulators[0].column_start + column
            i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
            pairs = make_pairs(row_start, i, column_start, j, x_count, y_count, with_diagonal)
            factor_products = None
            if left is not None:
                factor_products = compute_dot_products(left, right, row_start, column_start, ROWS, COLUMNS)
            earlier, earlier_shift, is_inaccurate = 1.0, 1.0, row < 0
            for layer in tl.static_range(LAST + 1):
                max_column_norm = load_max_norm(layers[layer], column_start, COLUMNS)
                statistics = compute_statistics(layers[layer], row_start, column_start, ROWS, COLUMNS)
                last, coefficients, shift = evaluate_layer(statistics, mixtures[layer], pairs, True)
                values = LayerValues(earlier, last, earlier_shift, shift)
                if layer == LAST and COMPUTE_WEIGHTS is not None:
                    coefficients *= COMPUTE_WEIGHTS(operands, pairs, values, factor_products)
                    if BANDED:
                        coefficients = apply_mask(coefficients, is_in_band(pairs, band_start, band_end))
                if layer == LAST and SUM_VALUES is not None and not REFINE:  # before the test, to free its registers
                    sums = SUM_VALUES(operands, pairs, values, None)
                if mixtures[layer].IS_RADIAL:
                    is_inaccurate = is_inaccurate | _test_accuracy(
                        coefficients, statistics, layers[layer], mixtures[layer], pairs, max_column_norm, REFINE,
                        layer == LAST and COMPUTE_WEIGHTS is not None,
                    )  # fmt: skip
                earlier, earlier_shift = earlier * last, earlier_shift * shift
            is_included = is_inaccurate == 0 if REFINE else None
            if accumulators[0].cancellation_flags is not None:
                store_test_result(
                    accumulators[0], accumulators[SIDES - 1], row, column, pairs, is_inaccurate, REFINE, DIAGONAL,
                    MIRRORED, ROWS, COLUMNS,
                )  # fmt: skip
            if STORE_VALUES is not None and not REFINE:  # `direct_traversal` overwrites the inaccurate pairs
                STORE_VALUES(operands, pairs, values, None)
            if SUM_VALUES is not None:
                factor = tl.where(has_transpose(row, column, DIAGONAL, ROWS), 2, 1)
                if REFINE:
                    sums = SUM_VALUES(operands, pairs, values, is_included)
                else:
                    factor = tl.where(is_inaccurate, 0, factor)
                add_partial_sums(partial_sums, partial_sum_capacity, sums, factor)
            if COMPUTE_WEIGHTS is not None or MAP_VALUES is not None:
                outputs = (coefficients,) if MAP_VALUES is None else MAP_VALUES(operands, pairs, values)
                for index in tl.static_range(len(outputs)):
                    tile = apply_mask(outputs[index], is_included)
                    if BANDED and MAP_VALUES is not None:
                        tile = apply_mask(tile, is_in_band(pairs, band_start, band_end))
                    store_tile(
                        planes, accumulators[0], accumulators[SIDES - 1], row, column, tile, DIAGONAL, MIRRORED, index,
                        len(outputs),
                    )  # fmt: skip
