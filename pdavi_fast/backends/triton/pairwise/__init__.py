"""Kernel matrices, MMD, the kernel sums and HSIC, for every kernel family.

`formulas` has the families, `traversal` the passes over the pairs, and each operation's file only what it does with a
pair's kernel value. Distances and gradients are tensor-core products of centred rows that were split into 16-bit planes
beforehand. Both can cancel, so the pairs that lose too many digits are recomputed by direct differences, which float64
and small calls use alone.

A grid's second axis is the batch entry. Kernels take flat named tuples, and only ever index a tuple of those: Triton
3.6 loses the constants in a nested tuple that is passed on to a device function.
"""

from pdavi_fast.backends.protocol import Operations
from pdavi_fast.backends.triton.pairwise import kernel_matrix, kernel_matrix_backward, kernel_sums, mmd, paired_sums

OPERATIONS: Operations = {
    "kernel_matrix": kernel_matrix.compute_kernel_matrix,
    "kernel_matrix_backward": kernel_matrix_backward.compute_kernel_matrix_backward,
    "mmd": mmd.compute_mmd,
    "kernel_product": kernel_sums.compute_kernel_product,
    "kernel_forms": kernel_sums.compute_kernel_forms,
    "kernel_sum_backward": kernel_sums.compute_kernel_sum_backward,
    "paired_kernel_sums": paired_sums.compute_paired_kernel_sums,
    "paired_kernel_sums_backward": paired_sums.compute_paired_kernel_sums_backward,
}
