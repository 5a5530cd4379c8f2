"""The public operations: argument checks and autograd, over whichever back end serves the call."""

from pdavi_fast.ops import bilinear, released, reverse_gradient, second_moments  # noqa: F401 (registers operators)
from pdavi_fast.ops.class_mmd import class_mmd
from pdavi_fast.ops.cross_entropy import cross_entropy_entropy
from pdavi_fast.ops.entropy import entropy
from pdavi_fast.ops.hsic import cka, hsic
from pdavi_fast.ops.js_divergence import js_divergence
from pdavi_fast.ops.kernel_matrix import gaussian_kernel, kernel_matrix
from pdavi_fast.ops.kernel_sums import kernel_product
from pdavi_fast.ops.median_distance import median_distance
from pdavi_fast.ops.mmd import mmd
from pdavi_fast.ops.pairwise_mmd import pairwise_mmd
from pdavi_fast.ops.pseudo_label import pseudo_label
from pdavi_fast.ops.two_sample import mmd_test

__all__ = [
    "cka",
    "class_mmd",
    "cross_entropy_entropy",
    "entropy",
    "gaussian_kernel",
    "hsic",
    "js_divergence",
    "kernel_matrix",
    "kernel_product",
    "median_distance",
    "mmd",
    "mmd_test",
    "pairwise_mmd",
    "pseudo_label",
]
