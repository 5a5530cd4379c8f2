import math

import pytest
import torch

from pdavi_fast import gaussian_kernel
from tests.support import assert_matches_reference, assert_within, leaves, short, two_samples

extensive = pytest.mark.extensive

# Either side of vectors of 2 to 16, tiles of 4, 8, 48, 96 and 192 rows, and depth chunks of 256 and 512.
ROWS = [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 48, 49, 95, 96, 97, 191, 192, 193, 385]
WIDTHS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 33, 255, 256, 257, 511, 512, 513, 1025]
SHAPES = [(n, ROWS[index - 7], 3 + index % 4) for index, n in enumerate(ROWS)] + [(9, 18, d) for d in WIDTHS]


def call_symmetric(f, x):
    return f.gaussian_kernel(x, alpha=0.5)


def call_rectangular(f, x, y):
    return f.gaussian_kernel(x, y, alpha=2.0)


def bind_sigma(sigma):
    return lambda f, *sides: f.gaussian_kernel(*sides, sigma=sigma)


def test_matches_reference_over_several_tiles(device):
    x, y = two_samples(67, 35, 37)
    assert_matches_reference(call_symmetric, [x], device)
    assert_matches_reference(call_rectangular, [x, y], device)


@extensive
@pytest.mark.parametrize("shape", [*SHAPES, (1, 1, 1), (1, 50, 9), (50, 1, 9), (53, 21, 515)], ids=short)
def test_matches_reference_at_tile_edges(device, shape):
    x, y = two_samples(*shape)
    for dtype in (torch.float32, torch.float64):
        assert_matches_reference(call_symmetric, [x], device, dtype)
        assert_matches_reference(call_rectangular, [x, y], device, dtype)


@extensive
@pytest.mark.parametrize("sigma", [0.5, 4.0, 300.0])
def test_sigma_may_be_learned(device, sigma):
    x, y = two_samples(21, 13, 6)
    assert_matches_reference(lambda f, x, s: f.gaussian_kernel(x, sigma=s), [x, torch.tensor(sigma)], device)
    assert_matches_reference(lambda f, x, y, s: f.gaussian_kernel(x, y, sigma=s), [x, y, torch.tensor([sigma])], device)


def test_diagonal_is_one_and_matrix_is_symmetric(device):
    kernel = gaussian_kernel(torch.randn(19, 40, device=device) * 30, sigma=200.0)
    assert (kernel.diagonal() == 1).all()
    assert_within(kernel, kernel.T, absolute=2e-7)
    assert kernel.max() == 1


def test_one_tensor_may_be_both_sides(device):
    assert_matches_reference(lambda f, x: f.gaussian_kernel(x, x), [torch.randn(9, 4)], device)


@pytest.mark.parametrize("value", [0.0, 0.1, -12345.678])
def test_identical_rows_give_ones_and_no_gradient(device, value):
    x, y = leaves([torch.full((7, 3), value), torch.full((5, 3), value)], device)
    for kernel in (gaussian_kernel(x), gaussian_kernel(x, y)):
        assert (kernel == 1).all()
        assert (torch.autograd.grad(kernel, x, torch.randn_like(kernel))[0] == 0).all()


def test_rows_far_from_the_origin(device):
    kernel = gaussian_kernel(torch.tensor([[10000.0], [10001.0]], device=device), sigma=1.0)
    assert_within(kernel, [[1, 0.6065307], [0.6065307, 1]], absolute=2e-7)


def test_half_the_rows_shifted_by_1000(device):
    x = torch.randn(24, 256)
    x[::2] += 1000
    assert_matches_reference(bind_sigma(16.0), [x], device)
    assert_matches_reference(bind_sigma(16.0), [x[:10], x[10:]], device)


@extensive
@pytest.mark.parametrize("shift", [1, 3, 10, 30, 100, 1e4])
@pytest.mark.parametrize("width", [2, 64])
def test_clusters_at_any_distance(device, shift, width):
    x = torch.randn(60, width) + shift * torch.randn(3, width).repeat(20, 1)
    assert_matches_reference(bind_sigma(width**0.5), [x], device)
    assert_matches_reference(bind_sigma(width**0.5), [x[:25], x[25:]], device)


@extensive
@pytest.mark.parametrize("row", [0, 11])
def test_one_outlier_leaves_the_other_rows_accurate(device, row):
    x = torch.randn(30, 16)
    x[row] = 1e6
    assert_matches_reference(bind_sigma(4.0), [x], device)
    assert_matches_reference(bind_sigma(4.0), [x, torch.randn(9, 16)], device)


@extensive
def test_near_duplicates_under_a_narrow_kernel(device):
    x = torch.randn(20, 32)
    assert_matches_reference(bind_sigma(0.01), [x, x + 0.002 * torch.randn(20, 32)], device)


@extensive
@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1e4, 1e12])
def test_estimated_sigma_follows_the_scale_of_the_data(device, scale):
    assert_matches_reference(call_symmetric, [torch.randn(13, 9) * scale], device)


def test_float16_rows_whose_squares_overflow(device):
    assert_matches_reference(call_symmetric, [torch.randn(9, 8) * 1000], device, torch.float16)


def test_distant_pairs_underflow_to_zero(device):
    (x,) = leaves([torch.arange(6.0)[:, None] * 1000], device)
    kernel = gaussian_kernel(x, sigma=1.0)
    assert_within(kernel, torch.eye(6), absolute=1e-30)
    assert_within(torch.autograd.grad(kernel.sum(), x)[0], torch.zeros(6, 1), absolute=1e-30)


def test_nan_row_gives_nan_in_its_row_and_column(device):
    x = torch.randn(6, 3, device=device)
    x[4, 1] = math.nan
    kernel = gaussian_kernel(x, sigma=1.0)
    assert kernel[4].isnan().all()
    assert kernel[:, 4].isnan().all()


def test_nan_tensor_sigma_gives_nan(device):
    x, y = leaves(two_samples(3, 4, 2), device)
    assert gaussian_kernel(x, y, sigma=torch.tensor(math.nan, device=device)).isnan().all()


def test_zero_tensor_sigma_gives_nan_where_it_cannot_be_read():
    x, sigmas = torch.randn(3, 2), torch.tensor([1.0, 0.0])
    kernels = torch.func.vmap(lambda sigma: gaussian_kernel(x, sigma=sigma))(sigmas)
    assert kernels[0].isfinite().all()
    assert kernels[1].isnan().all()


@pytest.mark.extensive
@pytest.mark.parametrize("width", [32, 33, 63, 131, 600])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 50), (1e-9, 0)])
def test_wide_bfloat16_rows_near_and_far_from_the_origin(device, width, scale, shift):
    inputs = [side * scale + shift for side in two_samples(37, 201, width)]
    assert_matches_reference(lambda f, y: f.gaussian_kernel(y), inputs[1:], device, torch.bfloat16)
    assert_matches_reference(lambda f, x, y: f.gaussian_kernel(x, y), inputs, device, torch.bfloat16)
