"""The median distance between rows, in bounded memory."""

import math

import torch
from torch import Tensor

from pdavi_fast.backends.blocks import disable_autograd, split_row_blocks
from pdavi_fast.backends.protocol import MedianDistance, get_accumulator_dtype
from pdavi_fast.backends.torch.row_pairs import RowPairs

MAX_EXACT_ROWS = 4096  # 8 million distances
SAMPLE_SIZES = (1 << 16, 1 << 20)  # in pairs; the first suffices for wide rows, whose distances concentrate
STANDARD_ERRORS = 5
BINS_PER_OCTAVE = 64  # of the squared distance, so a bin's middle is within 0.3% of its distances
OCTAVES = 1100  # either side of 1: all of float64


def concatenate_rows(x: Tensor, y: Tensor | None) -> Tensor:
    return (x if y is None else torch.cat([x, y])).to(get_accumulator_dtype(x))


def _compute_median(values: Tensor) -> Tensor:
    """Return the mean of the two middle values. `Tensor.median` returns the lower one."""
    return torch.lerp(values.median(), -values.neg().median(), 0.5)


def _sample_distances(rows: Tensor, count: int) -> Tensor:
    """Return the distances of `count` random pairs of distinct rows, drawn with a fixed seed."""
    options = {"generator": torch.Generator(rows.device).manual_seed(0), "device": rows.device}
    first = torch.randint(len(rows), (count,), **options)  # type: ignore[call-overload]
    second = (first + torch.randint(1, len(rows), (count,), **options)) % len(rows)  # type: ignore[call-overload]
    distances = rows.new_empty(count)
    for block in split_row_blocks(first, 2 * rows.shape[1]):
        differences = rows.index_select(0, first[block]).sub_(rows.index_select(0, second[block]))
        distances[block] = torch.linalg.vector_norm(differences, dim=1)
    return distances


def estimate_median_distance(rows: Tensor, max_pairs: int) -> Tensor:
    """Return the median distance over all pairs, or over a sample of `max_pairs`, with no host synchronisation."""
    return _compute_median(
        torch.pdist(rows) if math.comb(len(rows), 2) <= max_pairs else _sample_distances(rows, max_pairs)
    )


def _compute_histogram_median(rows: Tensor) -> Tensor:
    """Return the median distance from a histogram over all pairs."""
    row_pairs, offset = RowPairs(rows, None, radial=True, needs_differences=False), OCTAVES * BINS_PER_OCTAVE
    counts = rows.new_zeros(2 * offset + 1, dtype=torch.int64)
    for block in split_row_blocks(rows, len(rows)):
        squares = row_pairs.compute_statistics(block, slice(block.start, None)).values
        bins = squares.log2_().mul_(BINS_PER_OCTAVE).add_(offset + 0.5).nan_to_num_(math.inf).clamp_(1, 2 * offset)
        counts += torch.bincount(bins.int().triu_(1).flatten(), minlength=len(counts))  # bin 0 takes i >= j
    pair_count = math.comb(len(rows), 2)
    middles = (
        torch.searchsorted(counts[1:].cumsum(0), counts.new_tensor([(pair_count + 1) // 2, pair_count // 2 + 1])) + 1
    )
    return ((middles - offset).to(rows.dtype) / (2 * BINS_PER_OCTAVE)).exp2().mul(middles > 1).mean()


@disable_autograd
def compute_median_distance(call: MedianDistance) -> Tensor:
    rows = concatenate_rows(call.x, call.y)
    if len(rows) <= MAX_EXACT_ROWS:
        return _compute_median(torch.pdist(rows))
    if rows.isnan().any():
        return rows.new_full((), math.nan)
    for count in SAMPLE_SIZES:
        distances, margin = _sample_distances(rows, count), STANDARD_ERRORS * math.isqrt(count) // 2
        low, middle, high = (distances.kthvalue(count // 2 + step).values for step in (-margin, 0, margin))
        if (0.99 * high <= middle) & (middle <= 1.01 * low):
            return middle
    # The median lies where few distances do, as between two distant clusters of one size.
    return _compute_histogram_median(rows)
