"""Validation and normalisation of row weights, in operations that autograd and the tracers can record."""

import math

import torch
from torch import Tensor

from pdavi_fast import reference
from pdavi_fast.backends.protocol import SignedColumns, get_accumulator_dtype

# The gradient of normalised weights is inversely proportional to their scale. From this scale up it is within the
# dtype's range, with a margin of at least 64 in float16 and 2²⁷ in the other dtypes.
MIN_WEIGHT_SCALE = {
    torch.float16: 2.0**-10,
    torch.bfloat16: 2.0**-100,
    torch.float32: 2.0**-100,
    torch.float64: 2.0**-100,
}


def rescale_tiny_weights(weights: Tensor, dim: int, gradient_dtype: torch.dtype | None = None) -> Tensor:
    """Scale up each slice along `dim` whose largest weight is below `MIN_WEIGHT_SCALE`, to that maximum.

    The normalised weights do not change. The gradient passes through unscaled, so it keeps its direction and is finite
    in `gradient_dtype`, which defaults to the dtype of `weights`. The result is at least float32.
    """
    if weights.shape[dim] == 0:
        return weights
    min_scale = MIN_WEIGHT_SCALE[gradient_dtype or weights.dtype]
    weights = weights.to(get_accumulator_dtype(weights))
    constants = weights.detach()
    largest = constants.amax(dim, keepdim=True)
    rescaled = torch.where((largest > 0) & (largest < min_scale), constants / largest * min_scale, constants)
    return weights - constants + rescaled


def validate_nonnegative(name: str, weights: Tensor, readable: bool = True) -> Tensor:
    """Raise ValueError for a negative weight if `weights` is `readable` and on a CPU; otherwise replace it with NaN."""
    if not (readable and weights.is_cpu):
        return torch.threshold(weights, -torch.finfo(weights.dtype).tiny, math.nan)
    if weights.numel() and (minimum := weights.detach().amin().item()) < 0:
        raise ValueError(f"{name} must not be negative, but holds {minimum}")
    return weights


def compute_signed_columns(call: SignedColumns, readable: bool = True) -> Tensor:
    """Compute `SignedColumns`. `readable` is False if the weights are traced."""
    dtype = get_accumulator_dtype(call.x)
    x_weights, y_weights = (
        validate_nonnegative(name, weights, readable).to(torch.promote_types(weights.dtype, dtype))
        for name, weights in (("x_weights", call.x_weights), ("y_weights", call.y_weights))
    )
    return reference.signed_columns(x_weights, y_weights).to(dtype)
