"""One-hot encoding of indices, with a range check that never synchronises a GPU."""

import math

import torch
from torch import Tensor

from pdavi_fast.ops.operator import is_traced


def encode_one_hot(name: str, indices: Tensor, count: int, dtype: torch.dtype, *, min_index: int = 0) -> Tensor:
    """Return the (n, `count`) one-hot rows of the (n,) `indices`. A negative index gives a row of zeros.

    An index outside [`min_index`, `count`) raises IndexError on a CPU. On other devices, and in a traced program, it
    gives a row of NaN.
    """
    indices = indices.long()[:, None]
    is_invalid = (indices < min_index) | (indices >= count)
    one_hot = (indices == torch.arange(count, device=indices.device)).to(dtype)
    if not indices.is_cpu or is_traced(indices):
        return one_hot.masked_fill(is_invalid, math.nan)
    if is_invalid.any():
        raise IndexError(f"{name} has {int(indices[is_invalid][0])}, which is outside [{min_index}, {count})")
    return one_hot
