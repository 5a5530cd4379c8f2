"""Triton's pairwise kernels over several blocks, pieces and batch entries."""

import pytest
import torch

from pdavi_fast import ops
from pdavi_fast.backends import protocol, select_implementation, use_backend
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec
from pdavi_fast.ops.mmd import compute_joint_mmd
from tests.gpu.pairwise_support import (
    STORED_WIDTH,
    STREAMED_WIDTH,
    assert_matches_torch,
    import_pairwise,
    make_distant_clusters,
)
from tests.support import assert_all_within, deterministic, short, two_samples, weights

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)
slow = pytest.mark.slow


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "polynomial"])
def test_small_calls_take_direct_differences_alone(device, kernel, monkeypatch):
    monkeypatch.setattr(import_pairwise("inputs"), "MAX_DIRECT_DIFFERENCES", 1 << 26)
    monkeypatch.setattr(import_pairwise("layers"), "split_rows", lambda *_, **__: pytest.fail("the rows were split"))
    x, y = two_samples(35, 9, 7)
    assert_matches_torch(lambda x: ops.kernel_matrix(x, kernel=kernel), [x], device)
    assert_matches_torch(lambda x, y: ops.mmd(x, y, kernel=kernel), [x, y], device)
    assert_matches_torch(lambda x: ops.cka(x, x.detach()[:, :3].square(), kernel=kernel), [x], device)


@pytest.mark.parametrize(
    ("width", "kernel", "unbiased"),
    [
        (STREAMED_WIDTH, "gaussian", False),
        (STORED_WIDTH, "energy", True),
        pytest.param(STREAMED_WIDTH, "polynomial", True, marks=slow),
        pytest.param(STORED_WIDTH, "gaussian", False, marks=slow),
    ],
)
def test_mmd_over_several_blocks(device, width, kernel, unbiased, small_blocks):
    # x ends inside the second block, and the third is half as large.
    inputs = two_samples(260, 131, width)
    assert_matches_torch(lambda x, y: ops.mmd(x, y, kernel=kernel, unbiased=unbiased), inputs, device)


def test_mmd_value_alone_over_several_blocks(device, small_blocks):
    x, y = (side.to(device) for side in two_samples(130, 31, STREAMED_WIDTH))
    with use_backend("torch"):
        expected = ops.mmd(x.double(), y.double())
    assert_all_within([ops.mmd(x, y)], [expected], 1e-5)


def test_unbiased_mmd_is_accurate_when_one_weight_dominates(device):
    x_weight = torch.tensor([1, 1e-6, 2e-6], device=device)
    assert_matches_torch(lambda x, y: ops.mmd(x, y, x_weight=x_weight, unbiased=True), two_samples(3, 4, 5), device)


@pytest.mark.parametrize("offset", [pytest.param(0, marks=slow), 1000])
def test_weighted_joint_mmd_of_mixed_kinds_over_several_blocks(device, offset, small_blocks, recomputed_counts):
    sides, (x_weight, y_weight) = two_samples(20, 131, 75), (weights(20).to(device), weights(131).to(device))
    sides[1][-2:, 68:] += offset
    sides[1][-4:-2, 68:] -= offset
    spec = KernelSpec(["gaussian", "imq", "laplace", "cauchy"], [1.0, 2.0, 3.0, 5.0], [True, True, False, False])
    options = {"widths": [68, 7], "counts": [2, 2], "unbiased": True, "x_weight": x_weight, "y_weight": y_weight}
    assert_matches_torch(lambda x, y: compute_joint_mmd(x, y, spec, **options, offset=0.25).value, sides, device)
    assert any(recomputed_counts) == bool(offset)


@pytest.mark.parametrize(
    ("row_counts", "kernel", "dtype"),
    [
        ((270,), "gaussian", torch.bfloat16),
        ((270,), "cauchy", torch.float32),
        ((600, 5), "gaussian", torch.float32),
        ((5, 600), "polynomial", torch.bfloat16),
        pytest.param((390, 260), "gaussian", torch.float32, marks=slow),
        pytest.param((390, 260), "imq", torch.bfloat16, marks=slow),
    ],
    ids=short,
)
def test_kernel_matrix_over_several_blocks(device, row_counts, kernel, dtype, small_blocks):
    sides = [torch.randn(count, 3) + torch.arange(count)[:, None] / 100 for count in row_counts]
    assert_matches_torch(lambda *sides: ops.kernel_matrix(*sides, kernel=kernel), sides, device, dtype)


@pytest.mark.parametrize("kernel", ["gaussian", pytest.param("energy", marks=slow)])
def test_cka_over_several_blocks(device, kernel, small_blocks, monkeypatch):
    monkeypatch.setattr(import_pairwise("blocks"), "BLOCK_SIZE", 128)
    x = torch.randn(140, 9)
    assert_matches_torch(lambda x, y: ops.cka(x, y, kernel=kernel), [x, x[:, :6] + torch.randn(140, 6)], device)


@pytest.mark.parametrize(
    ("width", "first", "kernel"),
    [
        (70, None, "polynomial"),
        (70, 125, "gaussian"),
        (600, 61, "energy"),
        pytest.param(600, None, "gaussian", marks=slow),
    ],
)
def test_symmetric_kernel_matrix_is_exactly_symmetric(device, width, first, kernel):
    x = (torch.randn(150, width) if first is None else make_distant_clusters(150, width, first)).to(device)
    options = {"kernel": kernel, "sigmas": width**0.5 if KERNEL_FORMULAS[kernel].has_bandwidth else None}
    with deterministic():
        matrix = ops.kernel_matrix(x, **options)
    with use_backend("torch"):
        assert_all_within([matrix], [ops.kernel_matrix(x.double(), **options)], 1e-5)
    assert torch.equal(matrix, matrix.T)
    assert kernel == "polynomial" or (matrix.diagonal() == KERNEL_FORMULAS[kernel].value_at_zero).all()


def test_batch_beyond_the_grid_limit_is_split(device, monkeypatch):
    monkeypatch.setattr(import_pairwise("inputs"), "MAX_BATCH_SIZE", 2)
    inputs = [torch.randn(3, 4, 5), torch.randn(3, 6, 5) + 1, torch.rand(3, 4)]
    assert_matches_torch(lambda x, y, x_weight: ops.mmd(x, y, x_weight=x_weight), inputs, device)


def make_kernel_sum_calls(x, y, *, is_exhaustive):
    """Yield calls whose bands begin and end inside tiles, on either side, under a joint kernel."""
    (n, width), m, kinds = x.shape, len(y), ["gaussian", "gaussian", "cauchy"]
    values, sigmas = torch.randn(n + m, 9).to(x), torch.tensor([2.0, 2.0, 4.0]).to(x)
    spec, signs = KernelSpec(kinds, sigmas, [False] * 3)._asdict(), values.sign().bfloat16()
    layers = {"widths": [3, width - 3], "counts": [1, 2], "biased": True}
    if is_exhaustive:
        yield "kernel_product", protocol.KernelProduct(x, y, values[n:].abs(), **spec)
        call = protocol.KernelSumBackward(x, y, values[:n], values[n:], kinds, sigmas, [width], [3], True, ())
        yield "kernel_sum_backward", call
    for band in ((70, n + 5), (n + 5, n + m))[: 1 + is_exhaustive]:
        for cross in (False, True):
            yield "kernel_forms", protocol.KernelForms(x, y, signs, 0.3, **spec, **layers, band=band, cross=cross)
        call = protocol.KernelSumBackward(x, y, 2 * values, values, kinds, sigmas, **layers, band=band)
        yield "kernel_sum_backward", call


@pytest.mark.parametrize(
    ("route", "is_exhaustive"),
    [("recomputed", False), *(pytest.param(route, True, marks=slow) for route in ("planes", "recomputed", "direct"))],
)
def test_kernel_sums_over_several_blocks(device, route, is_exhaustive, small_blocks, recomputed_counts, monkeypatch):
    monkeypatch.setattr(import_pairwise("blocks"), "BLOCK_SIZE", 128)
    monkeypatch.setattr(import_pairwise("inputs"), "MAX_DIRECT_DIFFERENCES", 1 << 26 if route == "direct" else -1)
    x = make_distant_clusters(140 if is_exhaustive else 100, 7, 68, size=2 if route == "recomputed" else 0)
    y = make_distant_clusters(130 if is_exhaustive else 20, 7, 4, size=1 if route == "recomputed" else 0)
    for name, call in make_kernel_sum_calls(x.to(device), y.to(device), is_exhaustive=is_exhaustive):
        with deterministic():
            actual = select_implementation(name, call)(call)
        with use_backend("torch"):
            expected = select_implementation(name, call)(call)
        assert_all_within(actual, expected, 1e-4 if name.endswith("backward") else 1e-5, what=name)
    assert (bool(recomputed_counts), any(recomputed_counts)) == (route != "direct", route == "recomputed")


def test_long_kernel_product_of_positive_terms_is_not_truncated(device, monkeypatch):
    monkeypatch.setattr(import_pairwise("accumulators"), "MULTIPROCESSOR_COUNT", 0)  # so that there is one piece
    x, y, values = (tensor.to(device) for tensor in (torch.randn(3, 2), torch.randn(4096, 2), 1 + torch.rand(4096, 1)))
    with use_backend("torch"):
        expected = ops.kernel_product(x, y, values, sigmas=3.0)
    assert_all_within([ops.kernel_product(x, y, values, sigmas=3.0)], [expected], 5e-6)
