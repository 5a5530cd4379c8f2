"""`hsic` and `cka`."""

import pytest
import torch

import pdavi_fast as pf
from tests.support import (
    KERNELS,
    assert_matches_reference,
    assert_second_derivatives_match,
    assert_within,
    evaluate,
    leaves,
    make_paired_samples,
    record_backend_calls,
)

extensive = pytest.mark.extensive
both_operations = pytest.mark.parametrize("operation", ["hsic", "cka"])


def bind_operation(operation, **options):
    return lambda f, x, y: getattr(f, operation)(x, y, **options)


def test_hsic_has_known_value(device):
    x = torch.tensor([[0.0], [2.0]], device=device)
    assert_within(pf.hsic(x, 3 * x, kernel="energy"), 12, 1e-6)


@extensive
@both_operations
@pytest.mark.parametrize("kernel", KERNELS)
def test_unbiased_estimator_matches_reference(device, operation, kernel):
    assert_matches_reference(
        bind_operation(operation, kernel=kernel, unbiased=True), make_paired_samples(23, 5), device
    )


@both_operations
@pytest.mark.parametrize("kernel", ["gaussian", "polynomial"])
def test_unbiased_estimator_has_second_derivatives(operation, kernel):
    call = bind_operation(operation, kernel=kernel, unbiased=True)
    assert_second_derivatives_match(call, make_paired_samples(9, 3), "cpu")


def test_unbiased_hsic_of_independent_rows_averages_zero():
    values = torch.stack([pf.hsic(*torch.randn(2, 6, 2), x_sigmas=1, y_sigmas=1, unbiased=True) for _ in range(2000)])
    assert values.mean().abs() < 4 * values.std() / len(values) ** 0.5


@extensive
@both_operations
def test_independent_rows_match_reference(device, operation):
    assert_matches_reference(bind_operation(operation), [torch.randn(300, 8), torch.randn(300, 3)], device)


@extensive
@pytest.mark.parametrize("side", [0, 1])
def test_gradient_of_one_side_alone_matches_reference(device, side):
    sides = make_paired_samples(9, 3)

    def call(f, rows):
        return f.cka(*(rows if index == side else other.to(rows) for index, other in enumerate(sides)))

    assert_matches_reference(call, [sides[side]], device)


def test_cka_is_invariant_to_rotation_scale_and_shift(device):
    x, rotation = torch.randn(20, 6), torch.linalg.qr(torch.randn(6, 6)).Q
    assert_within(pf.cka(x.to(device), (7 * x @ rotation + 3).to(device)), 1, 1e-5)


@pytest.mark.parametrize("unbiased", [False, pytest.param(True, marks=extensive)])
@pytest.mark.parametrize("kernel", [k if k == "polynomial" else pytest.param(k, marks=extensive) for k in KERNELS])
def test_cka_with_a_constant_side_is_zero_with_zero_gradients(device, kernel, unbiased):
    inputs = leaves([torch.randn(37, 3), torch.randn(1, 7).repeat(37, 1)], device)
    (value,), gradients = evaluate(lambda x, y: pf.cka(x, y, kernel=kernel, unbiased=unbiased), inputs)
    assert value == 0
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("kernel", "scale"), [("energy", 1e18), ("energy", 1e-15), ("polynomial", 3e5)])
def test_cka_matches_reference_where_squared_kernels_leave_the_float32_range(device, kernel, scale):
    inputs = [scale * side for side in make_paired_samples(23, 5)]
    assert_matches_reference(bind_operation("cka", kernel=kernel), inputs, device)


def test_cka_makes_one_back_end_call_for_each_pass():
    with record_backend_calls() as calls:
        evaluate(pf.cka, leaves(make_paired_samples(9, 3)))
    assert [type(call).__name__ for call in calls] == ["PairedKernelSums", "PairedKernelSumsBackward"]


@pytest.mark.parametrize(("row_count", "unbiased"), [(1, False), (3, True)])
def test_too_few_rows_raise(row_count, unbiased):
    with pytest.raises(ValueError, match=f"x and y need at least {row_count + 1} rows"):
        pf.hsic(*make_paired_samples(row_count, 2), unbiased=unbiased)
