"""`kernel_product` and `class_mmd`: edge cases, cancellation and errors."""

import pytest
import torch

from pdavi_fast import class_mmd, kernel_product, mmd, reference
from tests.support import (
    TINY_WEIGHT_SCALES,
    assert_all_within,
    assert_matches_reference,
    assert_within,
    evaluate,
    leaves,
    probabilities,
    short,
    threads,
    two_samples,
)

extensive = pytest.mark.extensive


def call_kernel_product(f, *inputs, **options):
    return f.kernel_product(*inputs, **options)


def call_class_mmd(f, *inputs, **options):
    return f.class_mmd(*inputs, **options)


@extensive
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 410, 7, 50), (401, 17, 20, 2), (200, 215, 9, 65)], ids=short)
def test_shapes_that_fill_no_tile_evenly(device, shape):
    n, m, width, columns = shape
    sides = two_samples(n, m, width)
    with threads(3):
        assert_matches_reference(call_kernel_product, [*sides, torch.randn(m, columns)], device)
        weights = [torch.rand(n, columns), torch.rand(m, columns)]
        assert_matches_reference(call_class_mmd, sides + weights, device, gradient_floor=1e-6 * (min(n, m) == 1))


def test_each_column_is_a_weighted_mmd():
    (x, y), a, b = two_samples(20, 31, 6), probabilities(20, 4), probabilities(31, 4)
    expected = [mmd(x, y, x_weight=a[:, column], y_weight=b[:, column]) for column in range(4)]
    assert_within(class_mmd(x, y, a, b), torch.stack(expected), 1e-5)


def test_a_column_with_no_weight_on_a_side_gives_0_and_no_gradient(device):
    a, b = torch.rand(6, 4), torch.rand(8, 4)
    a[:, [0, 2]], b[:, [1, 2]] = 0, 0
    x, y, a, b = inputs = leaves([*two_samples(6, 8, 3), a, b], device)
    values = class_mmd(x, y, a, b)
    assert values[:3].tolist() == [0, 0, 0]
    assert values[3] > 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(values[:3].sum(), inputs))


@pytest.mark.parametrize(("dtype", "scale"), TINY_WEIGHT_SCALES, ids=short)
def test_tiny_column_sum_gives_the_exact_value_and_a_finite_gradient(device, dtype, scale):
    sides, counts = two_samples(4, 3, 2), torch.tensor([[2.0, 1.0], [0.0, 1.0], [1.0, 2.0], [3.0, 1.0]])
    x, y, y_weights = (tensor.to(device) for tensor in (*sides, torch.ones(3, 2)))
    (x_weights,) = leaves([counts.double() * torch.tensor([scale, 1.0], dtype=torch.float64)], device, dtype)
    exact_inputs = leaves([*sides, counts, torch.ones(3, 2)], dtype=torch.float64)
    (expected,), (_, _, exact_gradient, _) = evaluate(reference.class_mmd, exact_inputs)
    assert_within(class_mmd(x, y, x_weights.detach(), y_weights), expected, 1e-5)
    (values,), (gradient,) = evaluate(class_mmd, [x, y, x_weights, y_weights])
    assert_within(values, expected, 1e-5)
    assert_within(gradient[:, 1], exact_gradient[:, 1], 2**-6)
    assert_within(gradient.double() / gradient.double().norm(dim=0), exact_gradient / exact_gradient.norm(dim=0), 2**-6)


def test_equal_samples_give_exactly_0(device):
    x, weights = torch.randn(50, 8, device=device), probabilities(50, 5).to(device)
    assert not class_mmd(x, x.clone(), weights, weights).any()


@extensive
@pytest.mark.parametrize(("shift", "spread"), [(0, 0), (1e4, 0), (0, 1e3)], ids=["null", "far", "clusters"])
def test_samples_of_one_distribution_match_reference(device, shift, spread):
    centers = shift + spread * torch.randn(3, 16)
    sides = [torch.randn(rows, 16) + centers[torch.arange(rows) % 3] for rows in (210, 240)]
    weights = [torch.eye(3)[torch.arange(len(side)) % 3] for side in sides]
    assert_matches_reference(
        lambda f, *z: call_class_mmd(f, *z, *(w.to(z[0]) for w in weights), sigmas=[4.0]), sides, device
    )
    assert_matches_reference(lambda *args: call_kernel_product(*args, sigmas=[4.0]), [*sides, weights[1]], device)


def test_very_wide_kernel_is_accurate_on_a_cpu():
    inputs = [torch.randn(40, 8), torch.randn(50, 8), probabilities(40, 3), probabilities(50, 3)]
    assert_within(class_mmd(*inputs, sigmas=300), class_mmd(*(t.double() for t in inputs), sigmas=300), 1e-5)


def test_sigmas_may_be_learned(device):
    inputs = [*two_samples(9, 7, 4), probabilities(9, 3), probabilities(7, 3), torch.tensor([1.5, 3.0])]
    assert_matches_reference(lambda f, *t: call_class_mmd(f, *t[:4], sigmas=t[4]), inputs, device)


def test_scalar_bandwidth_and_integer_weights_are_accepted():
    (x, y), a, b = leaves(two_samples(9, 7, 4)), torch.eye(3)[torch.arange(9) % 3], torch.ones(7, 3)
    for option in ("sigmas", "alphas"):
        for function, weights in ((class_mmd, [a, b]), (kernel_product, [b])):
            actual = function(x, y, *(w.long() for w in weights), **{option: 2})
            assert torch.equal(actual, function(x, y, *weights, **{option: [2.0]}))


def test_rows_of_no_columns_are_equal(device):
    sides = torch.ones(2, 4, 0, device=device)
    assert not class_mmd(*sides, *torch.rand(2, 4, 3, device=device)).any()


def test_an_empty_side_gives_zeros():
    inputs = leaves([torch.randn(4, 3), torch.randn(0, 3), torch.randn(0, 2)])
    (values,), gradients = evaluate(kernel_product, inputs)
    assert_all_within([values, *gradients], [torch.zeros(4, 2), *map(torch.zeros_like, inputs)])


X, W = torch.ones(3, 2), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernel_product(X, X, W[:2]), ValueError, "values must have 3 rows"),
        (lambda: kernel_product(X, X, W[:, 0]), ValueError, "values must have at least 2 dimensions"),
        (lambda: kernel_product(X, X, W.to("meta")), ValueError, "values is on meta"),
        (lambda: kernel_product(X, X, W, sigmas=0), ValueError, "sigmas must be positive"),
        (lambda: class_mmd(X, X, W, W[:, :2]), ValueError, "y_weights has 2 columns, but x_weights has 4"),
        (lambda: class_mmd(X, X, W, -W), ValueError, "y_weights must not be negative"),
        (lambda: class_mmd(X, X, None, W), TypeError, "x_weights must be a tensor"),
        (lambda: class_mmd(X, X, W, W, alphas=[]), ValueError, "alphas must not be empty"),
        (lambda: class_mmd(X, X, W, W, group="world"), TypeError, "group must be a torch.distributed group"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
