"""The tiled CUDA JS kernels, which most of the shared suite is too small to reach, and the limits of the small ones."""

import math

import pytest
import torch

from pdavi_fast import ops
from tests.support import DTYPES, JS_BOUND, assert_matches_reference, deterministic, leaves, probabilities, short

pytestmark = pytest.mark.parametrize("device", ["cuda", "cuda-host"], indirect=True)

TILED_ROWS = 257


def assert_js_matches_reference(x, centers, device, dtype=torch.float32, layout=lambda rows: rows, **options):
    call = lambda f, x, centers: f.js_divergence(layout(x), layout(centers), **options)  # noqa: E731
    assert_matches_reference(call, [x, centers], device, dtype, value_floor=JS_BOUND[dtype])


@pytest.mark.parametrize(
    "shape", [(256, 3, 9), (3, 256, 9), (31, 32, 9), (33, 64, 9), (5, 3, 2048), (5, 3, 2049)], ids=short
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short)
def test_small_kernels_at_size_limits(device, shape, dtype):
    row_count, class_count, width = shape
    assert_js_matches_reference(torch.randn(row_count, width), torch.randn(class_count, width), device, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_tiled_in_every_dtype_with_strides(device, dtype):
    assert_js_matches_reference(torch.randn(37, TILED_ROWS), torch.randn(37, 9), device, dtype, layout=torch.t)


def test_tiled_probabilities(device):
    assert_js_matches_reference(probabilities(TILED_ROWS, 19), probabilities(5, 19), device, from_logits=False)


def test_tiled_masked_and_extreme_logits(device):
    x, centers = 30 * torch.randn(TILED_ROWS, 19) + 1000, torch.randn(5, 19)
    x[:, 3] = centers[2, :9] = -math.inf
    assert_js_matches_reference(x, centers, device)


def test_tiled_nan_affects_only_its_row(device):
    x = torch.randn(TILED_ROWS, 5, device=device)
    x[100, 2] = math.nan
    divergence = ops.js_divergence(x, torch.randn(3, 5, device=device))
    assert divergence.isnan().nonzero().tolist() == [[100, 0], [100, 1], [100, 2]]


@pytest.mark.parametrize("shape", [(0, TILED_ROWS, 5), (TILED_ROWS, 0, 5), (TILED_ROWS, 3, 0)], ids=short)
def test_tiled_with_an_empty_dimension(device, shape):
    row_count, class_count, width = shape
    inputs = leaves([torch.randn(row_count, width), torch.randn(class_count, width)], device)
    with deterministic():
        divergence = ops.js_divergence(*inputs)
        gradients = torch.autograd.grad(divergence.sum(), inputs)
    assert all((result == 0).all() for result in (divergence, *gradients))
