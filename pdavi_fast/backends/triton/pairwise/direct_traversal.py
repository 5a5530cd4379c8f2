"""Visits pairs by direct differences: all of a block's, or with MASKED only those in its `pair_masks`.

A tile is ROWS rows by the columns of one mask word. A tile with few masked pairs is not computed whole. Instead each
row lists its masked columns among all such tiles of the piece, so that the cost follows the number of masked pairs.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton
import triton.language as tl

from pdavi_fast.backends.triton.elements import make_indices
from pdavi_fast.backends.triton.launch import declare_kernel
from pdavi_fast.backends.triton.pairwise.accumulators import (
    MAX_PIECE_SIZE,
    WORD_SIZE,
    add_partial_sums,
    count_programs,
    get_flag_pointers,
    get_mask_pointers,
    get_products_pointer,
    get_sums_pointer,
    locate_program,
)
from pdavi_fast.backends.triton.pairwise.differences import add_gradient_terms, add_product_terms, compute_pair_sums
from pdavi_fast.backends.triton.pairwise.inputs import get_padded_count, locate_row
from pdavi_fast.backends.triton.pairwise.pairs import (
    LayerValues,
    apply_mask,
    evaluate_layer,
    is_counted,
    is_in_band,
    make_pairs,
    sum_columns,
    transpose_pairs,
)

WORDS_PER_PIECE = tl.constexpr(MAX_PIECE_SIZE // WORD_SIZE.value)
# A listed pair takes about five times the instructions of a pair in a tile.
LISTED_PAIR_COST = tl.constexpr(5)
# A thread holds 32 differences of a tile, or 16 of a list.
UNMASKED_TILE = {"ROWS": 32, "DEPTH": 8, "LIST_COLUMNS": 0, "LIST_DEPTH": 0, "num_warps": 8, "num_stages": 1}
MASKED_TILE = {"ROWS": 8, "DEPTH": 4, "LIST_COLUMNS": 4, "LIST_DEPTH": 128, "num_warps": 1, "num_stages": 1}


@triton.jit
def _count_bits(words):
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _is_dense(pair_counts, ROWS: tl.constexpr):
    return pair_counts * LISTED_PAIR_COST > ROWS * WORD_SIZE


@triton.jit
def _classify_words(accumulator, first_row, first, end, ROWS: tl.constexpr):
    """Return which tiles from column `first` are listed, the count up to the last dense one, and if any is listed."""
    indices = tl.arange(0, WORDS_PER_PIECE)
    columns = first + indices * WORD_SIZE
    is_flagged = tl.load(get_flag_pointers(accumulator, first_row, columns), columns < end, 0) > 0
    counts = tl.full((WORDS_PER_PIECE,), 0, tl.int32)
    for row in range(first_row, first_row + ROWS * tl.max(is_flagged.to(tl.int32))):
        counts += _count_bits(tl.load(get_mask_pointers(accumulator, row, columns), is_flagged, 0))
    is_dense = _is_dense(counts, ROWS)
    is_listed = (counts > 0) & (is_dense == 0)
    return is_listed, tl.max(tl.where(is_dense, indices + 1, 0)), tl.max(is_listed.to(tl.int32))


@triton.jit
def _load_tile_words(accumulator, row, column, ROWS: tl.constexpr):
    is_flagged = tl.load(get_flag_pointers(accumulator, row, column)) > 0
    return tl.load(get_mask_pointers(accumulator, row + tl.arange(0, ROWS), column), is_flagged, 0)


@triton.jit
def _find_listed_columns(accumulator, row, first, counts, cumulative_counts, ranks):
    """Return the offset from `first` of the masked column of each rank, given the set bits in each word."""
    # One sum yields both the number of earlier words, in the low byte, and their number of set bits.
    earlier = tl.sum(tl.where(cumulative_counts[None, :] <= ranks[:, None], (counts * 256 + 1)[None, :], 0), 1)
    offsets, ranks = (earlier & 255) * WORD_SIZE, ranks - (earlier >> 8)
    words = tl.load(get_mask_pointers(accumulator, row, first + offsets))
    earlier_bits = _count_bits(words[:, None] & ((2 << tl.arange(0, WORD_SIZE)) - 1)[None, :])
    return offsets + tl.sum((earlier_bits <= ranks[:, None]).to(tl.int32), 1)


@triton.jit
def _clear_outputs(accumulator, piece, row, first, pitch, ROW_SUM_COUNT: tl.constexpr, ROWS: tl.constexpr):
    rows = make_indices(0, ROWS)
    if accumulator.products is not None:
        pointers = get_products_pointer(accumulator, piece, row, pitch) + tl.arange(0, 32)[None, :]
        for start in range(0, pitch, 32):
            tl.store(pointers + rows[:, None] * pitch + start, 0.0)
    for index in tl.static_range(ROW_SUM_COUNT):
        tl.store(get_sums_pointer(accumulator, row, first, index, ROW_SUM_COUNT) + rows, 0.0)
    tl.debug_barrier()


@declare_kernel
def compute_direct_pairs_kernel(
    sources, mixtures, left, right, right_center, operands, accumulators, partial_sums, partial_sum_capacity: tl.int64,
    x_count: tl.int64, y_count: tl.int64, with_diagonal: tl.int64, band_start: tl.int64, band_end: tl.int64, pitch,
    COMPUTE_WEIGHTS: tl.constexpr, MAP_VALUES: tl.constexpr, SUM_VALUES: tl.constexpr, STORE_VALUES: tl.constexpr,
    SIDES: tl.constexpr, BANDED: tl.constexpr, UPPER_ONLY: tl.constexpr, HAS_SAVED_KERNEL: tl.constexpr,
    ROW_SUM_COUNT: tl.constexpr, MASKED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    LIST_COLUMNS: tl.constexpr, LIST_DEPTH: tl.constexpr,
):  # fmt: skip
    """With HAS_SAVED_KERNEL the weights include the gradient coefficients, and no distances are computed."""
    ACC_DTYPE: tl.constexpr = mixtures[0].parameters.dtype.element_ty
    LAST: tl.constexpr = len(sources) - 1
    program = tl.program_id(0)
    for side in tl.static_range(SIDES):
        program_count = count_programs(accumulators[side], ROWS)
        if (program >= 0) & (program < program_count):
            first_row, piece, piece_start, end = locate_program(accumulators[side], program, ROWS)
            first = tl.maximum(piece_start, first_row // WORD_SIZE * WORD_SIZE) if UPPER_ONLY else piece_start
            if MASKED:
                boundary = (get_padded_count(x_count) - accumulators[side].column_start).to(tl.int32)
                boundary = tl.where((first < boundary) & (boundary < end), boundary, end)
                is_listed, tile_count, has_lists = _classify_words(accumulators[side], first_row, first, end, ROWS)
                step_counts = tile_count, has_lists * tl.where(boundary < end, 2 * ROWS, ROWS)
            else:
                _clear_outputs(accumulators[side], piece, first_row, piece_start, pitch, ROW_SUM_COUNT, ROWS)
                step_counts = (tl.cdiv(end - first, WORD_SIZE),)  # type: ignore[assignment]
            for in_lists in tl.static_range(len(step_counts)):
                for step in range(step_counts[in_lists]):
                    if in_lists:  # one step for each row and each of the piece's parts in x and in y
                        row, column = first_row + step % ROWS, tl.where(step < ROWS, first, boundary)
                        columns = first + tl.arange(0, WORDS_PER_PIECE) * WORD_SIZE
                        is_selected = is_listed & ((columns < boundary) == (step < ROWS))
                        counts = _count_bits(
                            tl.load(get_mask_pointers(accumulators[side], row, columns), is_selected, 0)
                        )
                        cumulative_counts, column_count = tl.cumsum(counts, 0), tl.sum(counts)
                    else:
                        row, column, column_count = first_row, first + step * WORD_SIZE, WORD_SIZE
                        if MASKED:
                            words = _load_tile_words(accumulators[side], row, column, ROWS)
                            column_count = tl.where(_is_dense(tl.sum(_count_bits(words)), ROWS), WORD_SIZE, 0)
                    row_start = accumulators[side].row_start + row
                    column_start = accumulators[side].column_start + column
                    is_real = locate_row(row_start, x_count, y_count)[2] > 0
                    is_real &= locate_row(column_start, x_count, y_count)[2] > 0
                    for offset in range(0, tl.where(is_real, column_count, 0), LIST_COLUMNS if in_lists else WORD_SIZE):
                        if in_lists:
                            ranks = offset + tl.arange(0, LIST_COLUMNS)
                            is_included, ranks = (ranks < column_count)[:, None], tl.minimum(ranks, column_count - 1)
                            j = _find_listed_columns(accumulators[side], row, first, counts, cumulative_counts, ranks)
                            i, j = tl.arange(0, 1)[None, :], (j + (first - column))[:, None]
                        else:
                            i, j = tl.arange(0, ROWS)[None, :], tl.arange(0, WORD_SIZE)[:, None]
                            is_included = ((words[None, :] >> j) & 1) != 0 if MASKED else j >= 0
                        pairs = make_pairs(row_start, i, column_start, j, x_count, y_count, with_diagonal)
                        if BANDED:
                            is_included = is_included & is_in_band(pairs, band_start, band_end)
                        if HAS_SAVED_KERNEL:
                            values, coefficients = None, is_counted(pairs, False).to(ACC_DTYPE)
                        else:
                            earlier, earlier_shift = 1.0, 1.0
                            for layer in tl.static_range(LAST + 1):
                                statistics = compute_pair_sums(
                                    sources[layer],
                                    sources[layer],
                                    pairs,
                                    mixtures[layer].IS_RADIAL,
                                    LIST_DEPTH if in_lists else DEPTH,
                                    ACC_DTYPE,
                                )
                                last, coefficients, shift = evaluate_layer(statistics, mixtures[layer], pairs, False)
                                if layer < LAST:
                                    earlier, earlier_shift = earlier * last, earlier_shift * shift
                            values = LayerValues(earlier, last, earlier_shift, shift)
                        if STORE_VALUES is not None:
                            STORE_VALUES(operands, pairs, values, is_included)
                        if SUM_VALUES is not None:
                            sums = SUM_VALUES(operands, pairs, values, is_included)
                            add_partial_sums(partial_sums, partial_sum_capacity, sums, 1)
                        if COMPUTE_WEIGHTS is not None:
                            factor_products = None
                            if left is not None:
                                factor_products = compute_pair_sums(
                                    left, right, pairs, False, LIST_DEPTH if in_lists else DEPTH, ACC_DTYPE
                                )
                            oriented = transpose_pairs(pairs) if side == 1 else pairs
                            coefficients *= COMPUTE_WEIGHTS(operands, oriented, values, factor_products)
                            result = get_products_pointer(accumulators[side], piece, row, pitch)
                            tile = apply_mask(coefficients, is_included)
                            add_gradient_terms(
                                result,
                                pitch,
                                tile,
                                sources[LAST],
                                pairs,
                                mixtures[LAST].IS_RADIAL,
                                LIST_DEPTH if in_lists else DEPTH,
                            )
                        if MAP_VALUES is not None:
                            tiles = MAP_VALUES(operands, pairs, values)
                            if ROW_SUM_COUNT == 0:
                                result = get_products_pointer(accumulators[side], piece, row, pitch)
                                tile = apply_mask(tiles[0], is_included)
                                add_product_terms(
                                    result, pitch, tile, right, right_center, pairs, LIST_DEPTH if in_lists else DEPTH
                                )
                            for index in tl.static_range(ROW_SUM_COUNT):
                                pointers = get_sums_pointer(accumulators[side], row, piece_start, index, ROW_SUM_COUNT)
                                row_sums = sum_columns(apply_mask(tiles[index], is_included), pairs)
                                tl.store(pointers + pairs.i, tl.load(pointers + pairs.i) + row_sums)
                        tl.debug_barrier()  # the next tile may assign an output element to another thread
        program -= program_count
