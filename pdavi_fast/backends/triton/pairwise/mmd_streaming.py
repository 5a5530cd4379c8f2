"""MMD of narrow rows: each distance is computed twice, but the gradient coefficients never leave the registers."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from collections.abc import Iterable

import triton.language as tl

from pdavi_fast.backends.triton.launch import declare_kernel
from pdavi_fast.backends.triton.pairwise import blocks
from pdavi_fast.backends.triton.pairwise.accumulators import (
    add_partial_sums,
    allocate_accumulator,
    choose_piece_size,
    get_flag_pointers,
    get_products_pointer,
    locate_program,
    store_flag,
    store_pair_mask,
    store_sums,
)
from pdavi_fast.backends.triton.pairwise.blocks import Block
from pdavi_fast.backends.triton.pairwise.cancellation import (
    MASKED_DISTANCE,
    find_inaccurate_pairs,
    is_tile_inaccurate,
    merge_summaries,
    summarize_rows,
)
from pdavi_fast.backends.triton.pairwise.distances import convert_to_statistics, load_norm_sums, load_norms
from pdavi_fast.backends.triton.pairwise.layers import Layer
from pdavi_fast.backends.triton.pairwise.mmd_weights import compute_mmd_weights, sum_mmd_rows
from pdavi_fast.backends.triton.pairwise.pairs import LayerValues, apply_mask, evaluate_layer, is_counted, make_pairs
from pdavi_fast.backends.triton.pairwise.split_precision import (
    add_split_product,
    get_represented_values,
    get_row_pointers,
    load_planes,
    split_values,
)
from pdavi_fast.backends.triton.pairwise.traversal import TILE, Accumulators, Traversal

# Streaming is faster up to a width of 128, but beyond this many columns × parts it needs over 99 KB of shared memory.
MAX_STREAMED_WIDTH = 128
BLOCK_SCALE = 4  # a block stores no coefficients, so its side is this many times the default


@declare_kernel
def _stream_mmd_tiles_kernel(
    scaled, unscaled, mixture, weights, accumulator, partial_sums, partial_sum_capacity: tl.int64, x_count: tl.int64,
    y_count: tl.int64, with_diagonal: tl.int64, REFINE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one piece of ROWS rows, which has one flag. REFINE is as in `tile_traversal`."""
    row, piece, first, end = locate_program(accumulator, tl.program_id(0), ROWS)
    if tl.load(get_flag_pointers(accumulator, row, first)) > 0 if REFINE else True:
        row_start, k = accumulator.row_start + row, tl.arange(0, scaled.PITCH)
        i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        rows = load_planes(scaled, get_row_pointers(scaled, row_start, ROWS)[:, None] + k[None, :])
        products, value_sums = tl.full((ROWS, scaled.PITCH), 0, tl.float32), tl.full((ROWS, 1), 0, tl.float64)
        coefficient_sums = tl.full((ROWS,), 0, tl.float32)
        summary = coefficient_sums, coefficient_sums, tl.full((ROWS,), MASKED_DISTANCE, tl.float32)
        for column_start in range(accumulator.column_start + first, accumulator.column_start + end, COLUMNS):
            columns = load_planes(scaled, get_row_pointers(scaled, column_start, COLUMNS)[None, :] + k[:, None])
            dot_products = add_split_product(rows, columns, tl.full((ROWS, COLUMNS), 0, tl.float32))
            statistics = convert_to_statistics(dot_products, scaled, row_start, column_start)
            pairs = make_pairs(row_start, i, column_start, j, x_count, y_count, with_diagonal)
            last, coefficients, shift = evaluate_layer(statistics, mixture, pairs, True)
            values, is_included = LayerValues(1.0, last, 1.0, shift), None
            coefficients *= compute_mmd_weights(weights, pairs, values, None)
            if REFINE:
                norm_sums = load_norm_sums(scaled, row_start, column_start, ROWS, COLUMNS)
                is_inaccurate = find_inaccurate_pairs(coefficients, statistics, norm_sums, mixture, scaled, True)
                mask = is_inaccurate & is_counted(pairs, True)
                store_pair_mask(accumulator, row, column_start - accumulator.column_start, mask, 1)
                is_included = is_inaccurate == 0
            elif mixture.IS_RADIAL:
                summary = merge_summaries(summary, summarize_rows(coefficients, statistics))
            value_sums += sum_mmd_rows(weights, pairs, values, is_included)
            coefficients = apply_mask(coefficients, is_included)
            parts = split_values(coefficients, tl.bfloat16, unscaled.PARTS)
            coefficient_sums += tl.sum(get_represented_values(coefficients, parts), 1)
            factors = load_planes(unscaled, get_row_pointers(unscaled, column_start, COLUMNS)[:, None] + k[None, :])
            products = add_split_product(parts, factors, products)
        is_flagged = row < 0
        if mixture.IS_RADIAL and not REFINE:
            norms = load_norms(scaled, row_start, ROWS)
            is_flagged = is_tile_inaccurate(summary, norms, MASKED_DISTANCE / 2, mixture, scaled, True)
            store_flag(accumulator, row, first, is_flagged, ROWS, 1)
        add_partial_sums(partial_sums, partial_sum_capacity, (tl.sum(value_sums),), tl.where(is_flagged, 0, 1))
        store_sums(accumulator, row, first, coefficient_sums, 1, 0, 1)
        tl.store(get_products_pointer(accumulator, piece, row, scaled.PITCH) + i * scaled.PITCH + k[None, :], products)


def can_stream(layers: list[Layer]) -> bool:
    unscaled = layers[0].planes and layers[0].planes.unscaled
    return len(layers) == 1 and bool(unscaled and unscaled.PITCH.value * unscaled.PARTS.value <= MAX_STREAMED_WIDTH)


class StreamingMmdTraversal(Traversal):
    def split_into_blocks(self) -> Iterable[Block]:
        size = blocks.get_block_size(self.inputs.batch_size, scale=BLOCK_SCALE)
        return blocks.split_square(self.inputs.row_range, size)

    def compute_on_tensor_cores(self, block: Block) -> Accumulators:
        (side,), inputs, planes = block, self.inputs, self.layer.planes
        piece_size = choose_piece_size(inputs, side, programs_per_piece=len(side.rows) // TILE["ROWS"])
        accumulator = allocate_accumulator(
            inputs, side, piece_size=piece_size, group_size=piece_size, has_products=True, sum_count=1,
            has_flags=self.has_flags,
        )  # fmt: skip
        for is_refining in (False, True)[: 1 + self.has_flags]:
            tile = TILE if inputs.pitch == 32 and not is_refining else TILE | {"num_stages": 2, "maxnreg": 255}
            self.launch_with_partial_sums(
                _stream_mmd_tiles_kernel, accumulator.count_programs(TILE["ROWS"]), scaled=planes and planes.scaled,
                unscaled=self.factor_planes, mixture=self.layer.mixture, weights=self.arguments["operands"],
                accumulator=accumulator, with_diagonal=self.arguments["with_diagonal"], **inputs.launch_arguments,
                REFINE=is_refining, **tile,
            )  # fmt: skip
        return (accumulator,)
