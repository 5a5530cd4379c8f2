"""Every kernel family in every pairwise operation, on ordinary and on ill-conditioned rows."""

import math

import pytest
import torch

import pdavi_fast as pf
from tests.support import (
    BANDWIDTH_KERNELS,
    KERNELS,
    assert_matches_reference,
    assert_second_derivatives_match,
    assert_within,
    evaluate,
    leaves,
    short,
    two_samples,
)

extensive = pytest.mark.extensive
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def make_columns(rows):
    """Return positive columns that are exact in every dtype."""
    index = torch.arange(len(rows), device=rows.device)[:, None]
    return (1 + index * torch.arange(1, 4, device=rows.device) % 5).to(rows.dtype)


def call_pairwise_mmd(f, x, y, **options):
    """Use x's even rows, x's odd rows and y's rows as three groups."""
    groups = torch.cat([torch.arange(len(x)) % 2, torch.full((len(y),), 2)]).to(x.device)
    return f.pairwise_mmd(torch.cat([x, y]), groups, group_count=3, **options)


def call_paired(function, x, y, kernel, sigmas):
    rows = torch.cat([x, y])
    return function(rows, rows[:, 1:], kernel=kernel, x_sigmas=sigmas, y_sigmas=sigmas)


# Each takes `ops` or `reference`, the rows x and y, and the keywords `kernel` and `sigmas`.
OPERATIONS = {
    "mmd": lambda f, x, y, **options: f.mmd(x, y, **options),
    "kernel_matrix": lambda f, x, y, **options: f.kernel_matrix(x, y, **options),
    "symmetric_matrix": lambda f, x, y, **options: f.kernel_matrix(torch.cat([x, y]), **options),
    "unbiased_mmd": lambda f, x, y, **options: f.mmd(x, y, unbiased=True, **options),
    "kernel_product": lambda f, x, y, **options: f.kernel_product(x, y, make_columns(y), **options),
    "class_mmd": lambda f, x, y, **options: f.class_mmd(x, y, make_columns(x), make_columns(y), **options),
    "pairwise_mmd": call_pairwise_mmd,
    "hsic": lambda f, x, y, **options: call_paired(f.hsic, x, y, **options),
    "cka": lambda f, x, y, **options: call_paired(f.cka, x, y, **options),
}


def parametrize_operations(*interpreted):
    """Parametrise over `OPERATIONS`. By default Triton's interpreter runs only those in `interpreted`."""
    cases = [pytest.param(name, marks=() if name in interpreted else extensive) for name in OPERATIONS]
    return pytest.mark.parametrize("operation", cases)


def bind_operation(operation, kernel, sigma=None):
    sigmas = sigma if kernel in BANDWIDTH_KERNELS else None
    return lambda f, x, y: OPERATIONS[operation](f, x, y, kernel=kernel, sigmas=sigmas)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("gaussian", math.exp(-2)),
        ("laplace", math.exp(-2)),
        ("imq", 5**-0.5),
        ("cauchy", 1 / 5),
        ("energy", -5),
        ("polynomial", 9**3),
    ],
)
def test_kernel_matrix_has_known_value(device, kernel, expected):
    x, y = torch.tensor([[[1.0, 2.0]], [[4.0, 6.0]]], device=device)
    assert_within(bind_operation("kernel_matrix", kernel, sigma=2.5)(pf, x, y), [[expected]], 1e-6)


@every_kernel
@parametrize_operations("mmd", "symmetric_matrix", "pairwise_mmd", "cka")
def test_values_and_gradients_match_reference(device, operation, kernel):
    assert_matches_reference(bind_operation(operation, kernel), two_samples(13, 10, 6), device)


@extensive
@every_kernel
@parametrize_operations()
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=short)
def test_other_dtypes_match_reference(device, operation, kernel, dtype):
    rows = [side / 2 for side in two_samples(13, 10, 34)]  # polynomial values stay within float16's range
    assert_matches_reference(bind_operation(operation, kernel), rows, device, dtype)


@pytest.mark.parametrize(
    "shape",
    [pytest.param((101, 98, 19), marks=extensive), pytest.param((200, 193, 260), marks=pytest.mark.slow)],
    ids=short,
)
@every_kernel
@parametrize_operations()
def test_several_tiles_match_reference(device, operation, kernel, shape):
    assert_matches_reference(bind_operation(operation, kernel), two_samples(*shape), device)


@pytest.mark.parametrize("noise", [0.0, 1e-6, pytest.param(1e-3, marks=extensive)])
@pytest.mark.parametrize("kernel", [k if k == "energy" else pytest.param(k, marks=extensive) for k in KERNELS])
@parametrize_operations("mmd", "kernel_matrix", "hsic")
def test_duplicate_and_near_duplicate_rows_match_reference(device, operation, kernel, noise):
    x, y = two_samples(13, 10, 20)
    x[7:10], y[:4] = x[:3] + noise * torch.randn(3, 20), x[2:6] + noise * torch.randn(4, 20)
    assert_matches_reference(bind_operation(operation, kernel), [x, y], device)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=extensive)], ids=short)
@pytest.mark.parametrize("kernel", [k if k == "laplace" else pytest.param(k, marks=extensive) for k in KERNELS])
@parametrize_operations("mmd", "kernel_product")
def test_tight_distant_clusters_match_reference(device, operation, kernel, dtype):
    centers = 1000 * torch.randn(3, 8)
    x, y = two_samples(15, 12, 8)
    x, y = 0.01 * x + centers.repeat(5, 1), 0.01 * y + centers[[0, 1, 1, 1]].repeat(3, 1)
    assert_matches_reference(bind_operation(operation, kernel, sigma=0.04), [x, y], device, dtype)


@extensive
@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("kernel", [*BANDWIDTH_KERNELS, "energy"])
@parametrize_operations()
def test_extreme_scales_match_reference(device, operation, kernel, scale):
    assert_matches_reference(bind_operation(operation, kernel), [scale * z for z in two_samples(9, 7, 5)], device)


@extensive
@every_kernel
@parametrize_operations()
def test_nan_row_gives_nan_value_and_gradient(device, operation, kernel):
    x, y = two_samples(6, 5, 3)
    x[4, 1] = math.nan
    call = bind_operation(operation, kernel, sigma=2.0)
    (value,), (grad_x, _) = evaluate(lambda *rows: call(pf, *rows), leaves([x, y], device))
    assert value.isnan().any()
    assert grad_x[4].isnan().any()


@extensive
@every_kernel
@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name != "cka"])
def test_rows_of_width_zero_match_reference(device, operation, kernel):
    assert_matches_reference(bind_operation(operation, kernel), two_samples(4, 3, 0), device, value_floor=1e-6)


@extensive
@pytest.mark.parametrize("kernel", [*BANDWIDTH_KERNELS, "energy"])
@parametrize_operations()
def test_identical_rows_have_zero_gradient(device, operation, kernel):
    call, rows = bind_operation(operation, kernel), [torch.full((6, 3), 0.1), torch.full((5, 3), 0.1)]
    (value,), gradients = evaluate(lambda *sides: call(pf, *sides), leaves(rows, device))
    assert value.isfinite().all()
    assert not any(gradient.any() for gradient in gradients)


@extensive
@pytest.mark.parametrize("kernel", [*BANDWIDTH_KERNELS, "energy"])
def test_biased_mmd_of_a_sample_with_its_permutation_is_zero(device, kernel):
    x = 30 * torch.randn(40, 6, device=device)
    assert pf.mmd(x, x.flip(0), kernel=kernel) == 0


@extensive
def test_biased_polynomial_mmd_of_a_sample_with_its_permutation_is_within_rounding_of_zero(device):
    x = 30 * torch.randn(40, 6, device=device)
    assert (
        0 <= pf.mmd(x, x.flip(0), kernel="polynomial") <= 1e-7 * pf.kernel_matrix(x, kernel="polynomial").abs().mean()
    )


@every_kernel
@pytest.mark.parametrize("operation", OPERATIONS)
def test_second_derivatives_match_reference_with_duplicate_rows(operation, kernel):
    x, y = two_samples(7, 6, 4)
    x[5] = y[2] = x[0]
    assert_second_derivatives_match(bind_operation(operation, kernel), [x, y], "cpu", torch.float64)


@pytest.mark.parametrize("kernel", BANDWIDTH_KERNELS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_learned_sigmas_have_first_and_second_derivatives(operation, kernel):
    def call(f, x, y, sigmas):
        return OPERATIONS[operation](f, x, y, kernel=kernel, sigmas=sigmas)

    inputs = [*two_samples(7, 6, 4), torch.tensor([1.5, -3.0])]  # a learned σ may change its sign
    assert_matches_reference(call, inputs, torch.device("cpu"))
    assert_second_derivatives_match(call, inputs, "cpu", torch.float64)


@every_kernel
@pytest.mark.parametrize("unbiased", [False, True])
def test_learned_weights_have_gradients(kernel, unbiased):
    def call(f, x, y, a, b):
        weighted = f.mmd(x, y, kernel=kernel, x_weight=a[:, 0], y_weight=b[:, 0], unbiased=unbiased)
        return weighted + f.class_mmd(x, y, a, b, kernel=kernel)

    assert_matches_reference(call, [*two_samples(7, 6, 4), torch.rand(7, 2), torch.rand(6, 2)], torch.device("cpu"))


@pytest.mark.parametrize("kernel", ["laplace", "energy", "polynomial"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_torch_back_end_matches_reference_in_small_blocks_off_the_cpu(operation, kernel, monkeypatch):
    x, y = two_samples(13, 10, 6)
    y[:3] = x[:3] + 1e-6 * torch.randn(3, 6)
    monkeypatch.setattr("pdavi_fast.backends.blocks.ACCELERATOR_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with pf.use_backend("torch"):
        assert_matches_reference(bind_operation(operation, kernel), [x, y], torch.device("cpu"))
