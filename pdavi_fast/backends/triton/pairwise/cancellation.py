"""Finds the pairs for which the tensor cores have lost too many digits.

‖a‖² + ‖b‖² - 2a·b cancels where two rows are much closer to each other than to the centre, and so does the gradient's
product. Accuracy is promised in the L2 norm, so errors are judged against the pair's neighbours in the tile too.

The first pass tests whole tiles, from three numbers a row: see `summarize_rows`. Two close rows have nearly equal
norms, so it needs only those of the tile's rows. A second pass over the flagged tiles tests each pair.
"""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from pdavi_fast.backends.triton.elements import INFINITY
from pdavi_fast.backends.triton.pairwise.mixture import (
    COEFFICIENT_SCALE,
    FIRST_CHAIN,
    SHIFT,
    SMOOTHNESS,
    evaluate_mixture,
    load_parameter,
)

# The squared distance of a row from itself and between two rows of padding, so that no test finds them close.
MASKED_DISTANCE = tl.constexpr(3e38)
# Tensor cores truncate as they add, by up to 1e-8 of a product for each column. Wider rows are summed in two levels.
MAX_PRODUCT_LENGTH = tl.constexpr(512)
# A gradient's terms have errors of about 1e-5 of the rows' length, and its tolerance is 1e-4 of their distance.
MAX_GRADIENT_RATIO = tl.constexpr(32.0)


class ErrorModel(NamedTuple):
    """A squared distance D is off by about NORM_ERROR · N - DISTANCE_ERROR · D tolerances, for N = ‖a‖² + ‖b‖²."""

    NORM_ERROR: tl.constexpr
    DISTANCE_ERROR: tl.constexpr
    ZERO_THRESHOLD: tl.constexpr  # up to this fraction of a row's squared norm, D is rounding error and is set to 0
    MAX_NORM_RATIO: tl.constexpr  # if N exceeds this many times both D and the kernel's smoothness, k is unreliable


def build_error_model(dtype: torch.dtype, pitch: int, *, is_singular: bool) -> ErrorModel:
    # Over float32's tolerance of 1e-5: the rounding of the norms, and the truncation of 2a·b = N - D.
    rounding, truncation = 1 / 64, min(pitch, MAX_PRODUCT_LENGTH.value) / 1024
    # A single plane moves each row by 2^-12 of its length instead, against a tolerance of a rounding to its dtype.
    norm_error = {torch.float32: rounding + truncation, torch.bfloat16: 1 / 128, torch.float16: 1 / 8}[dtype]
    # A fraction of D itself is allowed, as any float32 sum would lose it.
    distance_error = 1 / 16 + (truncation if dtype is torch.float32 else 0)
    zero_threshold = 4e-5 * (rounding + truncation)  # twice the error, which comes from two such rows
    # A singular kernel's coefficient has half of D's relative error, and one pair may reach 16 tolerances.
    max_norm_ratio = min(32 / norm_error, 1024.0) if is_singular else 1024.0
    return ErrorModel(*map(tl.constexpr, (norm_error, distance_error, zero_threshold, max_norm_ratio)))


@triton.jit
def summarize_rows(coefficients, distances):
    """Return for each row Σ c², Σ c² D, and the least squared distance D."""
    squares = coefficients * coefficients
    min_distances, moments = tl.min(distances, 1), tl.sum(squares * distances, 1)
    return tl.sum(squares, 1), moments, min_distances


@triton.jit
def merge_summaries(first, second):
    return first[0] + second[0], first[1] + second[1], tl.minimum(first[2], second[2])


@triton.jit
def _is_positive_or_nan(values):
    """NaN may come from norms that overflow, and direct differences then give the right result."""
    return (values <= 0) == 0


@triton.jit
def _estimate_relative_errors(distances, norm_sums, mixture, errors):
    """Return the kernel's error in tolerances, relative to its value or to the shift if that is larger."""
    values, coefficients = evaluate_mixture(distances, mixture)
    distance_errors = tl.maximum(norm_sums * errors.NORM_ERROR - distances * errors.DISTANCE_ERROR, 0.0)
    magnitudes = tl.maximum(tl.maximum(tl.abs(values), tl.abs(load_parameter(mixture, SHIFT))), 1e-37)
    return coefficients * (0.5 * load_parameter(mixture, COEFFICIENT_SCALE)) / magnitudes * distance_errors


@triton.jit
def _is_unreliable(distances, norm_sums, mixture, errors):
    limits = tl.maximum(distances, load_parameter(mixture, SMOOTHNESS)) * errors.MAX_NORM_RATIO
    return _is_positive_or_nan(norm_sums - limits)


@triton.jit
def has_valid_bandwidth(mixture):
    """A NaN σ makes every value NaN, which no recomputation would change."""
    rate = load_parameter(mixture, FIRST_CHAIN)
    return rate == rate


@triton.jit
def has_inaccurate_gradient(summary, norms):
    """Return whether the pairs that dominate the gradient have N / D above MAX_GRADIENT_RATIO."""
    return _is_positive_or_nan(tl.sum(summary[0] * norms * (2 / MAX_GRADIENT_RATIO) - summary[1]))


@triton.jit
def is_tile_inaccurate(summary, norms, max_column_norm, mixture, errors, WITH_GRADIENT: tl.constexpr):
    """Return whether the errors, at the distances that count, exceed the tolerance in root mean square."""
    squares, moments, min_distances = summary
    relative_errors = _estimate_relative_errors(
        moments / squares, norms + tl.minimum(norms, max_column_norm), mixture, errors
    )
    excess = tl.where(squares == 0, 0.0, (relative_errors * relative_errors - 1) * squares)
    is_unreliable = _is_unreliable(min_distances, 2 * norms, mixture, errors)
    is_inaccurate = _is_positive_or_nan(tl.sum(tl.where(is_unreliable, INFINITY, excess)))
    if WITH_GRADIENT:
        is_inaccurate |= has_inaccurate_gradient(summary, norms)
    return is_inaccurate & has_valid_bandwidth(mixture)


@triton.jit
def _exceeds_tolerance(squared_errors, squared_terms):
    """Return where an error exceeds both its own term and the root mean square of its row's terms."""
    mean_squares = tl.sum(squared_terms, 1)[:, None] * (1 / squared_terms.shape[1])
    return _is_positive_or_nan(squared_errors - tl.maximum(squared_terms, mean_squares))


@triton.jit
def find_inaccurate_gradients(coefficients, distances, norm_sums):
    squares = coefficients * coefficients
    return _exceeds_tolerance(squares * norm_sums * (1 / MAX_GRADIENT_RATIO), squares * distances)


@triton.jit
def find_inaccurate_pairs(coefficients, distances, norm_sums, mixture, errors, WITH_GRADIENT: tl.constexpr):
    """Return the mask of the pairs to recompute, without which the tile is accurate."""
    is_inaccurate = _is_unreliable(distances, norm_sums, mixture, errors)
    coefficients = tl.where(is_inaccurate, 0.0, coefficients)
    absolute_errors = coefficients * _estimate_relative_errors(distances, norm_sums, mixture, errors)
    is_inaccurate |= _exceeds_tolerance(absolute_errors * absolute_errors, coefficients * coefficients)
    if WITH_GRADIENT:
        is_inaccurate |= find_inaccurate_gradients(coefficients, distances, norm_sums)
    return is_inaccurate
