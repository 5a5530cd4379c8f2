import math

import pytest
import torch

from pdavi_fast import mmd, reference
from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.ops.mmd import compute_joint_mmd
from tests.support import (
    TINY_WEIGHT_SCALES,
    assert_matches_reference,
    assert_within,
    leaves,
    short,
    two_samples,
    weights,
)

extensive = pytest.mark.extensive

A, B = [[0.0], [1.0]], [[2.0], [4.0]]
# The sides' boundary and the pooled rows fall either side of tiles of 4, 8, 48, 96 and 192 rows.
SIDES = [(2, 2), (2, 3), (4, 4), (5, 4), (7, 8), (8, 9), (16, 16), (17, 30), (36, 36), (47, 2), (48, 48), (49, 48)]
SIDES += [(2, 95), (95, 96), (96, 96), (97, 96), (191, 3), (192, 50), (193, 194)]
WIDTHS = [1, 2, 3, 8, 15, 16, 17, 33, 255, 256, 257, 511, 512, 513, 1025]
SHAPES = [(*sides, 3 + index % 4) for index, sides in enumerate(SIDES)] + [(9, 10, d) for d in WIDTHS]


def bind_options(**options):
    return lambda f, x, y: f.mmd(x, y, **options)


def bind_weighted_options(**options):
    return lambda f, x, y, a, b: f.mmd(x, y, x_weight=a, y_weight=b, **options)


def test_matches_reference_over_several_tiles(device):
    assert_matches_reference(bind_options(), two_samples(37, 34, 35), device)


@extensive
@pytest.mark.parametrize("shape", [*SHAPES, (27, 26, 515)], ids=short)
def test_matches_reference_at_tile_edges(device, shape):
    x, y = two_samples(*shape)
    y = y + 1  # even two rows a side are then clearly apart
    a, b = weights(len(x)), weights(len(y))
    for dtype in (torch.float32, torch.float64):
        assert_matches_reference(bind_options(), [x, y], device, dtype)
        assert_matches_reference(bind_weighted_options(unbiased=True), [x, y, a, b], device, dtype)


@extensive
@pytest.mark.parametrize(
    "options",
    [
        {"alphas": [1.0]},
        {"alphas": [2.0**k for k in range(-3, 2)]},
        {"alphas": [2.0**k for k in range(2, -3, -1)]},
        {"alphas": [2.0**k for k in range(-8, 9)]},
        {"alphas": [0.3, 1.0, 1.0, 2.0, 2.001, 7.0]},
        {"sigmas": [1, 2, 4, 8, 16]},
        {"sigmas": [1e-6, 1e-2, 3.0, 1e3]},
        {"sigmas": [0.5 + k / 7 for k in range(40)]},
    ],
    ids=["one", "doubling", "halving", "long doubling", "irregular", "fixed", "far apart", "forty"],
)
@pytest.mark.parametrize("unbiased", [False, True])
def test_any_family_of_bandwidths(device, options, unbiased):
    assert_matches_reference(bind_options(unbiased=unbiased, **options), two_samples(19, 23, 6), device)


@pytest.mark.parametrize(
    ("kinds", "unbiased"),
    [(["gaussian"] * 6, False), (["laplace", "cauchy", "gaussian", "imq", "laplace", "gaussian"], True)],
    ids=["gaussian", "mixed"],
)
def test_joint_kernel_is_the_product_over_layers(device, kinds, unbiased):
    widths, counts = [17, 1, 5], [2, 1, 3]
    spec = KernelSpec(kinds, scales=[0.5, 6.0, 1.0, 1.0, 2.0, 3.0], relative=[True, False, True, True, True, False])

    def call(f, x, y, a, b):
        if f is not reference:
            options = {"widths": widths, "counts": counts, "unbiased": unbiased, "offset": 0.25}
            return compute_joint_mmd(x, y, spec, **options, x_weight=a, y_weight=b).value
        pooled, scales = torch.cat([x, y]), x.new_tensor(spec.scales)
        means = torch.stack([f.compute_mean_squared_distance(z, z) for z in pooled.split(widths, 1)])
        estimates = (scales * means.repeat_interleave(torch.tensor(counts))).sqrt()
        sigmas = estimates.where(torch.tensor(spec.relative), scales)
        kernel = f.compute_joint_kernel(pooled, pooled, kinds, sigmas, widths, counts)
        return (f.compute_pair_weights(f.compute_signed_weights(x, y, a, b), len(x), unbiased) * kernel).sum() + 0.25

    assert_matches_reference(call, [*two_samples(29, 22, sum(widths)), weights(29), weights(22)], device)


@pytest.mark.parametrize(
    ("y", "options", "expected"),
    [
        (B, {}, 0.9942778),
        (B, {"unbiased": True}, 0.3652107),
        ([[2.0], [3.0], [4.0]], {"unbiased": True}, 0.7560780),
        (B, {"x_weight": [1, 3]}, 0.9229692),
    ],
)
def test_known_values(device, y, options, expected):
    value = mmd(torch.tensor(A, device=device), torch.tensor(y, device=device), sigmas=[1.0], **options)
    assert_within(value, expected, absolute=3e-7)


def test_weights_may_be_columns_integers_or_any_scale(device):
    x, y = leaves(two_samples(4, 3, 2), device)
    counts = torch.tensor([2, 0, 1, 3], device=device)
    expected = mmd(x.repeat_interleave(counts, 0), y, sigmas=[1.5])
    for weight in (counts, counts[:, None].double(), counts * 1e-20, counts * 1e20):
        assert_within(mmd(x, y, sigmas=[1.5], x_weight=weight), expected, 1e-5)


@pytest.mark.parametrize(
    "shape", [(1, 3), (13, 5), *(pytest.param(s, marks=extensive) for s in [(100, 1), (50, 300), (301, 8)])], ids=short
)
def test_a_sample_against_itself_is_zero(device, shape):
    x = torch.randn(shape, device=device) * 5 + 3
    assert mmd(x, x) == 0
    assert 0 <= mmd(x, x[torch.randperm(len(x))]) < 1e-6
    assert 0 <= mmd(x, x + 1e-6) < 1e-6 or len(x) == 1  # a lone pair is as far apart as the estimated σ


@extensive
@pytest.mark.parametrize("rows", [36, 200])
def test_two_samples_of_one_distribution(device, rows):
    assert_matches_reference(bind_options(), [torch.randn(rows, 8), torch.randn(rows, 8)], device)


def test_one_row_a_side(device):
    x, y = two_samples(1, 4, 3)
    assert_matches_reference(bind_options(), [x, y], device)
    for sides in ((x, y), (y, x)):
        with pytest.raises(ValueError, match="two rows"):
            mmd(*leaves(sides, device), unbiased=True)


@pytest.mark.parametrize("unbiased", [False, True])
def test_identical_rows_give_zero_and_no_gradient(device, unbiased):
    x, y = leaves([torch.full((7, 3), 0.1), torch.full((5, 3), 0.1)], device)
    value = mmd(x, y, unbiased=unbiased)
    assert_within(value, 0, absolute=1e-6)
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(value, [x, y]))


@pytest.mark.parametrize("shift", [1000, *(pytest.param(s, marks=extensive) for s in [1, 3, 10, 100])])
def test_half_the_rows_shifted(device, shift):
    x, y = two_samples(12, 14, 256)
    x[::2] += shift
    y[::2] += shift
    assert_matches_reference(bind_options(sigmas=[16.0]), [x, y], device)


@extensive
@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1e4, 1e12])
def test_estimated_sigma_follows_the_scale_of_the_data(device, scale):
    assert_matches_reference(bind_options(), [side * scale for side in two_samples(13, 11, 9)], device)


@extensive
def test_rows_far_from_the_origin(device):
    assert_matches_reference(bind_options(), [side + 1e4 for side in two_samples(13, 11, 9)], device)


def test_gradient_of_one_side_alone(device):
    x, y = two_samples(6, 5, 3)
    assert_matches_reference(lambda f, x: f.mmd(x, y.to(x)), [x], device)
    assert_matches_reference(lambda f, y: f.mmd(x.to(y), y), [y], device)


def test_nan_weight_gives_nan(device):
    x, y = leaves(two_samples(3, 3, 2), device)
    assert mmd(x, y, y_weight=torch.tensor([1, math.nan, 1], device=device)).isnan()


@pytest.mark.parametrize(("dtype", "scale"), TINY_WEIGHT_SCALES, ids=short)
def test_tiny_weights_give_the_exact_value_and_a_finite_gradient(device, dtype, scale):
    x, y = (side.to(device) for side in two_samples(4, 3, 2))
    (weight,) = leaves([torch.tensor([2.0, 0.0, 1.0, 3.0], dtype=torch.float64) * scale], device, dtype)
    exact_weight = weight.detach().cpu().double().div(scale).requires_grad_()
    expected = reference.mmd(x.cpu().double(), y.cpu().double(), x_weight=exact_weight)
    assert_within(mmd(x, y, x_weight=weight.detach()), expected, 1e-5)
    value = mmd(x, y, x_weight=weight)
    assert_within(value, expected, 1e-5)
    (gradient,), (direction,) = torch.autograd.grad(value, weight), torch.autograd.grad(expected, exact_weight)
    assert_within(gradient.double() / gradient.double().norm(), direction / direction.norm(), 2**-6)
