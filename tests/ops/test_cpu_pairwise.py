"""The paths of the CPU pairwise engine that depend on sizes, threads or cancellation."""

import pytest
import torch

from pdavi_fast import ops
from pdavi_fast.backends import cpu
from pdavi_fast.backends import torch as torch_backend
from pdavi_fast.backends.protocol import KernelForms, KernelSumBackward, Mmd
from tests.support import (
    KERNELS,
    assert_all_within,
    assert_matches_reference,
    assert_same_bits,
    assert_within,
    evaluate,
    leaves,
    threads,
    two_samples,
)

pytestmark = pytest.mark.parametrize("device", ["cpu-avx512", "cpu-avx2", "cpu-baseline"], indirect=True)

MIXED_KINDS = ["laplace", "gaussian", "cauchy", "laplace", "imq", "gaussian"]


def call_class_mmd(f, x, y, kernel):
    x_weights, y_weights = ((torch.arange(len(rows))[:, None] % torch.arange(2, 29)).to(rows) for rows in (x, y))
    return f.class_mmd(x, y, x_weights, y_weights, kernel=kernel)


def call_cka(f, x, y, kernel):
    rows = torch.cat([x, y])
    return f.cka(rows, rows[:, ::2], kernel=kernel)


# One for each source of pair weights in the gradient traversal, and for each shape of its domain.
OPERATIONS = {
    "mmd": lambda f, x, y, kernel: f.mmd(x, y, kernel=kernel),
    "kernel_matrix": lambda f, x, y, kernel: f.kernel_matrix(x, y, kernel=kernel),
    "symmetric_matrix": lambda f, x, y, kernel: f.kernel_matrix(torch.cat([x, y]), kernel=kernel),
    "class_mmd": call_class_mmd,
    "cka": call_cka,
}
every_operation = pytest.mark.parametrize("operation", OPERATIONS)


def bind_operation(operation, kernel):
    return lambda f, x, y: OPERATIONS[operation](f, x, y, kernel)


def make_samples_with_few_close_pairs(width):
    """Return samples with too few duplicates and near duplicates for the direct form, in and between the tiles."""
    x, y = two_samples(203, 131, width)
    x[1], x[202], y[130] = x[0], x[5] + 1e-6, x[9]
    y[:20] = x[100:120] + 1e-4 * torch.randn(20, width)
    return [x, y]


def assert_call_matches_torch_backend(name, call):
    exact_call = type(call)(*(field.double() if isinstance(field, torch.Tensor) else field for field in call))
    assert_all_within(cpu.OPERATIONS[name](call), torch_backend.OPERATIONS[name](exact_call), 1e-5)


@every_operation
@pytest.mark.parametrize("kernel", KERNELS)
def test_few_close_pairs_on_several_threads_match_reference(device, operation, kernel):
    with threads(3):
        assert_matches_reference(bind_operation(operation, kernel), make_samples_with_few_close_pairs(19), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_close_pairs_of_strided_rows_match_reference(device, dtype):
    inputs = [rows.T.contiguous().T for rows in make_samples_with_few_close_pairs(37)]
    assert_matches_reference(bind_operation("mmd", "energy"), inputs, device, dtype)


@every_operation
def test_close_pairs_on_several_threads_give_repeatable_bits(device, operation):
    call, inputs = bind_operation(operation, "laplace"), leaves(make_samples_with_few_close_pairs(19))
    with threads(3):
        assert_same_bits(*(evaluate(lambda x, y: call(ops, x, y), inputs) for _ in range(2)))


def test_narrow_laplace_kernel_between_clusters_matches_reference(device):
    centers = 4 * torch.randn(40, 64)
    inputs = [centers + torch.randn(40, 64) for _ in range(2)]  # only the pairs within a cluster do not underflow
    assert_matches_reference(lambda f, x, y: f.kernel_matrix(x, y, kernel="laplace", sigmas=0.5), inputs, device)


@pytest.mark.parametrize("width", [1, 8, 25, 48, 49, 300])
@pytest.mark.parametrize("kernel", ["gaussian", "energy", "polynomial"])
def test_partial_strips_and_several_depth_blocks_match_reference(device, kernel, width):
    assert_matches_reference(bind_operation("kernel_matrix", kernel), two_samples(21, 35, width), device)


@pytest.mark.parametrize("kernel", ["gaussian", "laplace"])
@pytest.mark.parametrize("alphas", [[2.0**power for power in range(-6, 7)], [16.0, 1.0, 1.0, 0.3, 4.0, 1.2]])
def test_chains_of_squared_exponentials_match_reference(device, kernel, alphas):
    inputs = two_samples(21, 35, 5)
    assert_matches_reference(lambda f, x, y: f.kernel_matrix(x, y, kernel=kernel, alphas=alphas), inputs, device)


@pytest.mark.parametrize("layout", [([19], [6]), ([8, 5, 6], [3, 1, 2])], ids=["one-layer", "three-layers"])
def test_mmd_of_mixed_kinds_matches_torch_backend(device, layout):
    spec = MIXED_KINDS, [0.5, 1.0, 2.0, 2.0, 1.0, 4.0], [True] * 6
    call = Mmd(*make_samples_with_few_close_pairs(19), None, None, *spec, *layout, False, 0.0, True)
    assert_call_matches_torch_backend("mmd", call)


@pytest.mark.parametrize("band", [[0, 334], [3, 5], [101, 250], [330, 334], [7, 7]], ids=str)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("kind", ["energy", "polynomial"])
def test_band_of_cross_forms_and_its_gradient_match_torch_backend(device, kind, biased, band):
    (x, y), values = make_samples_with_few_close_pairs(19), torch.randn(334, 5)
    options = {"kinds": [kind], "widths": [19], "counts": [1], "biased": biased, "band": band}
    forms = KernelForms(x, y, values, 0.25, scales=[1.0], relative=[False], cross=True, **options)
    assert_call_matches_torch_backend("kernel_forms", forms)
    backward = KernelSumBackward(x, y, 2 * values, values, sigmas=torch.ones(1), **options)
    assert_call_matches_torch_backend("kernel_sum_backward", backward)


@pytest.mark.parametrize("shape", [(50, 20, 9), (2, 170, 9), (3, 170, 9)], ids=str)
def test_batch_on_several_threads_matches_its_entries(device, shape):
    x, y = torch.randn(shape), torch.randn(shape) + 1
    with threads(3):
        values, gradients = evaluate(lambda x: ops.mmd(x, y, kernel="laplace").sum(), leaves([x]))
    expected = evaluate(lambda x: sum(ops.mmd(*pair, kernel="laplace") for pair in zip(x, y, strict=True)), leaves([x]))
    assert_all_within([*values, *gradients], [*expected[0], *expected[1]], 1e-5)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_matrix_with_streamed_unaligned_rows_matches_its_blocks(device, is_symmetric):
    x = torch.randn(2051, 3)
    matrix = ops.kernel_matrix(x, None if is_symmetric else x, sigmas=2.0)
    assert_within(matrix, torch.cat([ops.kernel_matrix(block, x, sigmas=2.0) for block in x.split(512)]), 1e-6)


@pytest.mark.parametrize("operation", ["mmd", "class_mmd", "cka"])
@pytest.mark.parametrize(("offset", "scale"), [(50.0, 1.0), (0.0, 1e-3)])
def test_nearly_constant_polynomial_kernel_matches_reference(device, operation, offset, scale):
    inputs = [offset + scale * rows for rows in two_samples(60, 70, 16)]
    assert_matches_reference(bind_operation(operation, "polynomial"), inputs, device)


def test_mmd_gradient_between_nearly_equal_samples_matches_reference(device):
    x = torch.randn(100, 16)
    assert_matches_reference(bind_operation("mmd", "gaussian"), [x, x + 1e-3 * torch.randn(100, 16)], device)


@pytest.mark.parametrize("kernel", ["gaussian", "energy"])
def test_unbiased_hsic_with_an_outlier_matches_reference(device, kernel):
    x = torch.randn(200, 16)
    y = x[:, :3].tanh()
    x[3] *= 1e4
    assert_matches_reference(lambda f, x, y: f.hsic(x, y, kernel=kernel, unbiased=True), [x, y], device)
