"""Plain torch on any device, a block of rows at a time so that memory stays bounded."""

import torch

from pdavi_fast.backends.protocol import Operations, RowProducts
from pdavi_fast.backends.torch.cross_entropy import (
    cross_entropy_entropy,
    cross_entropy_entropy_backward,
    scale_in_place,
)
from pdavi_fast.backends.torch.divergence import (
    entropy,
    entropy_backward,
    js_divergence,
    js_divergence_backward,
    pseudo_label,
)
from pdavi_fast.backends.torch.kernel_matrix import compute_kernel_matrix, compute_kernel_matrix_backward
from pdavi_fast.backends.torch.kernel_sums import (
    compute_kernel_forms,
    compute_kernel_product,
    compute_kernel_sum_backward,
)
from pdavi_fast.backends.torch.mmd import compute_mmd
from pdavi_fast.backends.torch.paired_sums import compute_paired_kernel_sums, compute_paired_kernel_sums_backward
from pdavi_fast.backends.torch.weights import compute_signed_columns


def compute_row_products(call: RowProducts) -> torch.Tensor:
    return torch.mm(call.a, call.b.T, out=call.products)


OPERATIONS: Operations = {
    "kernel_matrix": compute_kernel_matrix,
    "kernel_matrix_backward": compute_kernel_matrix_backward,
    "mmd": compute_mmd,
    "kernel_product": compute_kernel_product,
    "kernel_forms": compute_kernel_forms,
    "kernel_sum_backward": compute_kernel_sum_backward,
    "paired_kernel_sums": compute_paired_kernel_sums,
    "paired_kernel_sums_backward": compute_paired_kernel_sums_backward,
    "signed_columns": compute_signed_columns,
    "row_products": compute_row_products,
    "js_divergence": js_divergence,
    "js_divergence_backward": js_divergence_backward,
    "pseudo_label": pseudo_label,
    "cross_entropy_entropy": cross_entropy_entropy,
    "cross_entropy_entropy_backward": cross_entropy_entropy_backward,
    "scale_in_place": scale_in_place,
    "entropy": entropy,
    "entropy_backward": entropy_backward,
}
DEVICE_TYPES = None


def describe_status() -> str:
    return f"available: torch {torch.__version__}, any device"
