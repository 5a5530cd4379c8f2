"""The size limits above which a call goes to Triton instead of CUDA, from the H200 timings in docs/gpu.md.

A Triton launch costs the host several times as much as a CUDA launch, so CUDA serves every call except those large
enough for Triton's faster kernel to make up the difference.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pdavi_fast.backends.protocol import CrossEntropyEntropy, KernelMatrix, KernelMatrixBackward, Mmd

# Work is batch size × rows × rows × width. Below this width, the rest of a pair's cost exceeds that of its distance.
MIN_EFFECTIVE_WIDTH = 64
# At 1,024 × 256 the CUDA kernel had the lowest wall-clock time, and at 4,096 × 256 the highest.
MAX_CUDA_MATRIX_WORK = 1 << 28
# Not measured, in rows × width: each thread block of that kernel iterates over a whole side, 256 columns at a time.
MAX_CUDA_SIDE_ELEMENTS = 1 << 21
# Not measured: over the pooled rows, MMD computes half as many distances as a kernel matrix.
MAX_CUDA_MMD_WORK = 1 << 29
# CUDA has a one-launch kernel for a batch of sets up to this many rows, pooled for MMD, and serves any batch size.
MAX_CUDA_SMALL_SET_ROWS = 64
# Triton's one-pass kernel has the structure that was the fastest from 90 million logits, and at this size the whole
# call takes 0.1 ms. When the gradient takes a separate pass, CUDA was at least as fast at every size.
MAX_CUDA_ONE_PASS_LOGITS = 1 << 25


def _get_batched_shape(rows: Tensor) -> tuple[int, ...]:
    """Return the batch size, which is 1 without a batch, the row count and the width."""
    shape = rows.shape
    return shape if len(shape) == 3 else (1, *shape)


def _is_large_kernel_matrix(call: KernelMatrix | KernelMatrixBackward) -> bool:
    batch_size, row_count, width = _get_batched_shape(call.x)
    column_count = row_count if call.y is None else call.y.shape[-2]
    if batch_size > 1 and max(row_count, column_count) <= MAX_CUDA_SMALL_SET_ROWS:
        return False
    return (
        batch_size * row_count * column_count * max(width, MIN_EFFECTIVE_WIDTH) > MAX_CUDA_MATRIX_WORK
        or max(row_count, column_count) * max(width, 256) > MAX_CUDA_SIDE_ELEMENTS
    )


def _is_large_mmd(call: Mmd) -> bool:
    batch_size, x_row_count, width = _get_batched_shape(call.x)
    row_count = x_row_count + call.y.shape[-2]
    if batch_size > 1 and row_count <= MAX_CUDA_SMALL_SET_ROWS and len(call.widths) == 1:
        return False
    return batch_size * row_count**2 * max(width, MIN_EFFECTIVE_WIDTH) > MAX_CUDA_MMD_WORK


def _is_large_one_pass(call: CrossEntropyEntropy) -> bool:
    return call.with_gradient and call.logits.numel() > MAX_CUDA_ONE_PASS_LOGITS


TRITON_IS_FASTER: dict[str, Callable[[Any], bool]] = {
    "kernel_matrix": _is_large_kernel_matrix,
    "kernel_matrix_backward": _is_large_kernel_matrix,
    "mmd": _is_large_mmd,
    "cross_entropy_entropy": _is_large_one_pass,
}
