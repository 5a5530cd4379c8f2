"""The launches of one pass over the pairs, which every pairwise operation shares."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pdavi_fast.backends.triton.launch import count_tiles, launch_kernel
from pdavi_fast.backends.triton.pairwise import block_product, blocks, direct_traversal
from pdavi_fast.backends.triton.pairwise.accumulators import (
    FLAG_SIZE,
    MULTIPROCESSOR_COUNT,
    WORD_SIZE,
    Accumulator,
    allocate_accumulator,
    choose_piece_size,
    get_side_arguments,
)
from pdavi_fast.backends.triton.pairwise.block_product import BlockPlanes
from pdavi_fast.backends.triton.pairwise.blocks import Block, BlockSide
from pdavi_fast.backends.triton.pairwise.inputs import round_up
from pdavi_fast.backends.triton.pairwise.layers import Columns, Layer
from pdavi_fast.backends.triton.pairwise.pairs import PairFunctions
from pdavi_fast.backends.triton.pairwise.reduction import reduce_pieces
from pdavi_fast.backends.triton.pairwise.tile_traversal import compute_tiles_kernel, count_refining_programs

Accumulators = tuple[Accumulator, ...]

# At 128 registers two programs share a multiprocessor.
TILE = {"ROWS": 128, "COLUMNS": 64, "num_warps": 8, "num_stages": 3, "maxnreg": 128}


class Traversal:
    """Applies an operation's `functions` to the pairs, a block at a time.

    Args:
        layers: the gradient, if `functions` has COMPUTE_WEIGHTS, is that of the last.
        operands: a flat named tuple that is passed to `functions`.
        is_symmetric: the pairs are all rows against all, instead of x's against y's.
        with_diagonal: a row's pair with itself counts.
        band: only the pairs whose lower row index is in this range count.
        left: with `right`, gives COMPUTE_WEIGHTS the dot products of their rows.
        right: alone, is multiplied by the tile of MAP_VALUES.
        scalar_count: the length of SUM_VALUES' result.
        row_sum_count: the length of MAP_VALUES' result, if there is no `right`.
        two_levels: as in `multiply_block`.
    """

    has_saved_kernel = False

    def __init__(
        self,
        layers: list[Layer],
        functions: PairFunctions,
        operands: Any,
        *,
        is_symmetric: bool,
        with_diagonal: bool = True,
        band: range | None = None,
        left: Columns | None = None,
        right: Columns | None = None,
        scalar_count: int = 0,
        row_sum_count: int = 0,
        two_levels: bool = False,
    ) -> None:
        self.layers, self.layer, self.functions = layers, layers[-1], functions
        self.is_symmetric, self.band, self.left, self.right = is_symmetric, band, left, right
        self.row_sum_count, self.two_levels = row_sum_count, two_levels
        self.inputs, planes = self.layer.inputs, self.layer.planes
        self.has_gradient = functions.COMPUTE_WEIGHTS is not None
        self.has_products = self.has_gradient or right is not None
        self.has_flags = planes is not None and any(layer.mixture.IS_RADIAL.value for layer in layers)
        # What the stored tiles are multiplied by.
        self.factor_inputs = right.inputs if right and not self.has_gradient else self.inputs
        self.factor_planes = planes and (planes.unscaled if self.has_gradient else right and right.planes)
        self.partial_sums = self.inputs.allocate(0, scalar_count, dtype=torch.float64) if scalar_count else None
        self.arguments: dict[str, Any] = {
            **self.inputs.launch_arguments,
            **functions._asdict(),
            "mixtures": tuple(layer.mixture for layer in layers),
            "operands": operands,
            "with_diagonal": int(with_diagonal),
            "band_start": 0 if band is None else band.start,
            "band_end": 0 if band is None else band.stop,
            "BANDED": band is not None,
        }

    def split_into_blocks(self) -> Iterable[Block]:
        inputs = self.inputs
        # Direct differences store nothing by pair, so one block serves.
        size = blocks.get_block_size(inputs.batch_size) if self.layer.planes else len(inputs.row_range)
        if self.band is not None:
            return blocks.split_band(inputs.row_range, self.band, size)
        if self.is_symmetric:
            return blocks.split_triangle(inputs.row_range, size)
        return blocks.split_rectangle(inputs.x_range, inputs.y_range, size)

    def run(self, *, gradient_factor: float | Tensor = 1.0) -> None:
        """Visit every block, and add `gradient_factor` times the gradient, if there is one, to the last layer's."""
        for block in self.split_into_blocks():
            accumulators = self.compute_block(block)
            if self.has_gradient and self.layer.gradients:
                scaling: dict[str, Any] = {"mixture": self.layer.mixture, "factor": gradient_factor}
                reduce_pieces(self.inputs, accumulators, self.layer.gradients, center=self.layer.center, **scaling)

    def compute_block(self, block: Block) -> Accumulators:
        if self.layer.planes is None:
            accumulators = tuple(map(self._allocate_for_differences, block))
            self._launch_direct_pairs(accumulators, is_masked=False)
            return accumulators
        accumulators = self.compute_on_tensor_cores(block)
        if self.has_flags:
            self._launch_direct_pairs(accumulators, is_masked=True)
        return accumulators

    def compute_on_tensor_cores(self, block: Block) -> Accumulators:
        accumulators, planes = tuple(map(self._allocate_for_tiles, block)), None
        if self.factor_planes:
            parts = self.factor_planes.PARTS.value if self.has_gradient else 2
            planes = block_product.allocate_block_planes(self.inputs, accumulators[0], parts=parts)
        is_diagonal = self.is_symmetric and len(block) == 1
        kernel, arguments = self.get_tile_kernel(planes)
        arguments |= get_side_arguments(accumulators)
        arguments |= {
            "DIAGONAL": is_diagonal,
            "MIRRORED": len(block) == 2 or (is_diagonal and not self._is_upper_only()),
        }
        tile_count = len(block[0].rows) // arguments["ROWS"] * (len(block[0].columns) // arguments["COLUMNS"])
        self.launch_with_partial_sums(kernel, tile_count, **arguments, REFINE=False)
        if self.has_flags:
            program_count = count_refining_programs(tile_count, self.inputs.batch_size)
            self.launch_with_partial_sums(kernel, program_count, **arguments | {"maxnreg": 255}, REFINE=True)
        if planes and self.factor_planes:
            block_product.multiply_block(planes, self.factor_planes, accumulators, two_levels=self.two_levels)
        return accumulators

    def get_tile_kernel(self, planes: BlockPlanes | None) -> tuple[Any, dict[str, Any]]:
        """Return the kernel of the first and the refining pass, and its arguments that do not depend on the block."""
        return compute_tiles_kernel, {
            **self.arguments,
            **self.get_tile(),
            "layers": tuple(layer.planes and layer.planes.scaled for layer in self.layers),
            "left": self.left and self.left.planes,
            "right": self.left and self.right and self.right.planes,
            "planes": planes,
        }

    def get_tile(self) -> dict[str, int]:
        holds_more_tiles = self.left is not None or len(self.layers) > 1
        return TILE | {"maxnreg": 255} if holds_more_tiles else TILE

    def launch_with_partial_sums(self, kernel: Any, program_count: int, **arguments: Any) -> None:
        """Launch a kernel, with a row of `partial_sums` for each program if it has that parameter."""
        if self.partial_sums is not None and (missing_count := program_count - self.partial_sums.shape[1]) > 0:
            self.partial_sums = F.pad(self.partial_sums, (0, 0, 0, missing_count))
        if "partial_sums" in kernel.arg_names:
            capacity = 0 if self.partial_sums is None else self.partial_sums.shape[1]
            arguments |= {"partial_sums": self.partial_sums, "partial_sum_capacity": capacity}
        launch_kernel(kernel, program_count, **arguments)

    def _is_upper_only(self) -> bool:
        return self.is_symmetric and self.functions.STORE_VALUES is not None

    def _allocate_for_tiles(self, side: BlockSide) -> Accumulator:
        programs_per_piece = block_product.count_programs_per_piece(len(side.rows), self.factor_inputs.pitch)
        return allocate_accumulator(
            self.factor_inputs,
            side,
            piece_size=choose_piece_size(self.inputs, side, programs_per_piece=programs_per_piece),
            group_size=FLAG_SIZE.value,
            has_products=self.has_products,
            sum_count=1 if self.has_gradient else self.row_sum_count,
            has_flags=self.has_flags,
        )

    def _allocate_for_differences(self, side: BlockSide) -> Accumulator:
        tile = direct_traversal.UNMASKED_TILE
        piece_count = count_tiles(2 * MULTIPROCESSOR_COUNT, len(side.rows) // tile["ROWS"] * self.inputs.batch_size)
        piece_size = round_up(count_tiles(len(side.columns), piece_count), WORD_SIZE.value)
        return allocate_accumulator(
            self.factor_inputs,
            side,
            piece_size=piece_size,
            group_size=piece_size,
            has_products=self.has_products,
            sum_count=self.row_sum_count,
            has_flags=False,
        )

    def _launch_direct_pairs(self, accumulators: Accumulators, *, is_masked: bool) -> None:
        pitch = self.factor_inputs.pitch
        tile = direct_traversal.MASKED_TILE if is_masked else direct_traversal.UNMASKED_TILE
        tile = tile | {"LIST_DEPTH": min(tile["LIST_DEPTH"], pitch)}
        self.launch_with_partial_sums(
            direct_traversal.compute_direct_pairs_kernel,
            sum(side.count_programs(tile["ROWS"]) for side in accumulators),
            **self.arguments,
            **get_side_arguments(accumulators),
            **tile,
            sources=tuple(layer.inputs.source for layer in self.layers),
            left=self.left and self.left.inputs.source,
            right=self.right and self.right.inputs.source,
            right_center=self.right and self.right.center,
            pitch=pitch,
            UPPER_ONLY=self._is_upper_only(),
            HAS_SAVED_KERNEL=self.has_saved_kernel,
            ROW_SUM_COUNT=self.row_sum_count,
            MASKED=is_masked,
        )
