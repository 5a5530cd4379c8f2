"""Which pairs Triton's tensor-core kernels recompute, and the accuracy on both sides of that threshold."""

import contextlib
import importlib

import pytest
import torch

from pdavi_fast import ops
from pdavi_fast.timing.peers import ALPHAS
from tests.gpu.pairwise_support import (
    STORED_WIDTH,
    STREAMED_WIDTH,
    assert_matches_torch,
    import_pairwise,
    make_clusters,
    make_distant_clusters,
)
from tests.support import assert_all_within, leaves, short, two_samples

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)
slow = pytest.mark.slow

TYPICAL_FEATURES = {
    "uneven norms": lambda n: torch.randn(n, 256).relu() * torch.randn(n, 1).mul(0.5).exp() + 100,
    "clustered": lambda n: make_clusters(n, 256, 31, spread=3),
    "normal": lambda n: torch.randn(n, 256),
    "narrow": lambda n: torch.randn(n, 2),
    "collapsed": lambda n: make_clusters(n, 16, 31, spread=100),
    "duplicates": lambda n: torch.randn(n // 2, 256).repeat(2, 1),
}


@pytest.mark.parametrize("name", TYPICAL_FEATURES)
def test_gaussian_recomputes_no_pair_of_typical_features(device, name, recomputed_counts):
    make_rows = TYPICAL_FEATURES[name]
    assert_matches_torch(ops.gaussian_kernel, [make_rows(128)], device)
    sides = [make_rows(128), 1.001 * make_rows(120) + 0.3]
    assert_matches_torch(lambda x, y: ops.mmd(x, y, alphas=ALPHAS), sides, device, value_floor=1e-7)
    assert recomputed_counts == [0, 0, 0]


@pytest.mark.parametrize("kernel", ["laplace", "energy"])
def test_singular_kernel_recomputes_no_pair_of_clustered_features(device, kernel, recomputed_counts):
    sides = [make_clusters(100, 256, 31, spread=3), make_clusters(90, 256, 31, spread=3) + 0.3]
    assert_matches_torch(lambda x, y: ops.mmd(x, y, kernel=kernel), sides, device)
    assert recomputed_counts == [0]


def test_rows_against_points_near_their_center_recompute_nothing(device, recomputed_counts):
    sides = [torch.randn(100, 256), 0.1 * torch.randn(31, 256)]
    assert_matches_torch(lambda x, y: ops.gaussian_kernel(x, y, sigma=4.0), sides, device)
    assert recomputed_counts == [0, 0, 0]


@pytest.mark.parametrize("width", [20, STORED_WIDTH])
def test_only_the_pairs_within_distant_clusters_are_recomputed(device, width, recomputed_counts):
    x, y = make_distant_clusters(40, width, 30, size=2), make_distant_clusters(70, width, 62, size=3)
    assert_matches_torch(lambda x, y: ops.gaussian_kernel(x, y, sigma=width**0.5), [x, y], device)
    assert recomputed_counts == [2 * 2 * 3] * 3  # forward, and backward for x and for y
    assert_matches_torch(lambda x, y: ops.mmd(x, y, sigmas=width**0.5), [x, y], device)
    assert recomputed_counts[3:] == [2 * 5 * 4]  # the ordered pairs of two clusters of five rows


@pytest.mark.parametrize(("width", "kernel"), [(20, "energy"), (STORED_WIDTH, "laplace")])
def test_singular_kernel_recomputes_only_duplicates_and_near_duplicates(device, width, kernel, recomputed_counts):
    x, y = two_samples(50, 40, width)
    y[31], y[32], x[49] = x[0], x[7] + 1e-5 * torch.randn(width), x[3]
    assert_matches_torch(lambda x, y: ops.mmd(x, y, kernel=kernel), [x, y], device)
    assert recomputed_counts == [6]


def test_row_with_more_close_pairs_than_one_step_holds(device, recomputed_counts):
    x, y = 1000 + torch.randn(1, 4), torch.cat([1000 + torch.randn(100, 4), -1000 + torch.randn(100, 4)])
    y = y[torch.randperm(200)]
    actual = ops.kernel_matrix(x.to(device), y.to(device), sigmas=2.0)
    assert_all_within([actual], [(torch.cdist(x.double(), y.double()).square() / -8).exp()], 1e-6)
    assert recomputed_counts == [100]


@pytest.mark.parametrize("kernel", ["gaussian", pytest.param("energy", marks=slow)])
def test_dense_tiles_and_listed_pairs_are_each_recomputed_once(device, kernel, recomputed_counts):
    """The first 24 rows of each side form a cluster, which fills its tiles. Three later rows of x join x's."""
    x, y = 1000 * torch.randn(70, 20), 1000 * torch.randn(30, 20)
    x[[*range(24), 40, 65, 69]], y[:24] = x[0] + torch.randn(27, 20), y[0] + torch.randn(24, 20)
    options = {"kernel": kernel, "sigmas": 4.0 if kernel == "gaussian" else None}
    assert_matches_torch(lambda x, y: ops.mmd(x, y, **options), [x, y], device)
    assert recomputed_counts == [27 * 26 + 24 * 23]


def test_nan_bandwidth_recomputes_nothing(device, recomputed_counts):
    x = torch.randn(9, 70, device=device)
    x[3, 0] = torch.nan
    x.requires_grad_()
    (ops.gaussian_kernel(x).sum() + ops.mmd(x[:4], x[4:])).backward()
    assert x.grad.isnan().all()
    assert recomputed_counts == [0, 0, 0]


def make_two_clusters(width, spread, row_count):
    signs = torch.tensor([1.0, -1.0]).repeat(row_count // 2)[:, None]
    return [side + spread * signs for side in two_samples(row_count, row_count, width)]


def use_pessimistic_tensor_cores(device):
    if device.type != "cpu":
        return contextlib.nullcontext()
    return importlib.import_module("tests.gpu.interpreter").use_aligning_tensor_cores()


@pytest.mark.parametrize(
    ("kernel", "width", "spread"),
    [
        pytest.param(kernel, width, spread, marks=() if (width, spread) == (256, 3) and kernel != "imq" else slow)
        for kernel in ("gaussian", "laplace", "imq", "energy")
        for width in (32, 256, 1024)
        for spread in (1.5, 3, 5, 8, 30)
    ],
)
def test_accuracy_on_both_sides_of_the_threshold(device, kernel, width, spread):
    x, y = make_two_clusters(width, spread, row_count=8 if device.type == "cpu" else 200)
    options = {"kernel": kernel, "sigmas": None if kernel == "energy" else width**0.5}
    with use_pessimistic_tensor_cores(device):
        assert_matches_torch(lambda x: ops.kernel_matrix(x, **options), [x], device)
        assert_matches_torch(lambda x, y: ops.mmd(x, y, **options), [x, y], device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)
@pytest.mark.parametrize("kernel", ["gaussian", pytest.param("laplace", marks=slow)])
@pytest.mark.parametrize("spread", [5, *(pytest.param(spread, marks=slow) for spread in (2, 15, 30))])
def test_half_precision_accuracy_on_both_sides_of_the_threshold(device, dtype, kernel, spread):
    x, y = make_two_clusters(2, spread, row_count=12 if device.type == "cpu" else 200)
    assert_matches_torch(lambda x: ops.kernel_matrix(x, kernel=kernel, sigmas=1.0), [x], device, dtype)
    assert_matches_torch(lambda x, y: ops.mmd(x, y, kernel=kernel, sigmas=1.0), [x, y], device, dtype)


@pytest.mark.parametrize("kernel", ["gaussian", "cauchy"])
def test_gradient_is_accurate_when_only_near_duplicates_have_weight(device, kernel):
    x = torch.randn(8, 16)
    inputs = [x, x + 1e-3 * torch.randn(8, 16)]
    assert_matches_torch(lambda x, y: ops.kernel_matrix(x, y, kernel=kernel).diagonal(), inputs, device)


@pytest.mark.parametrize("width", [STREAMED_WIDTH, STORED_WIDTH])
def test_equal_rows_have_kernel_one_even_if_the_distance_error_exceeds_its_bound(device, width, monkeypatch):
    module, constexpr = import_pairwise("split_precision"), importlib.import_module("triton.language").constexpr
    build = module.build_error_model
    monkeypatch.setattr(
        module, "build_error_model", lambda *a, **k: build(*a, **k)._replace(ZERO_THRESHOLD=constexpr(-1.0))
    )
    x = torch.randn(1, width).repeat(6, 1) * 1e6 * torch.tensor([1.0, -1.0]).repeat(3)[:, None]
    assert_all_within([ops.gaussian_kernel(x.to(device), sigma=1.0).sum()], [18.0], 1e-6)
    assert_all_within([ops.mmd(*leaves([x, x[:1]], device), sigmas=[1.0])], [0.5], 1e-6)


@pytest.mark.parametrize("scale", [1.0, 1e12])
def test_mmd_gradient_within_tight_distant_clusters(device, scale):
    x, y = ((torch.randn(8, 8) + 3000 * (torch.arange(8) % 2)[:, None]) * scale for _ in range(2))
    assert_matches_torch(lambda x, y: ops.mmd(x, y, sigmas=[4 * scale]), [x, y], device)
