"""The CUDA kernel matrix and MMD for every kernel family, on the multi-block route and on the small-set route.

The tests make back-end calls directly, so that they can mix kinds and read every output.
"""

import math

import pytest
import torch

from pdavi_fast.backends.protocol import KernelMatrix, KernelMatrixBackward, Mmd
from pdavi_fast.backends.selection import select_implementation
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec
from tests.gpu.test_cuda_launches import SMALL_SET_BATCH_SIZE, count_launches
from tests.support import DTYPES, GRADIENT_BOUND, VALUE_BOUND, assert_all_within, deterministic, short

pytestmark = pytest.mark.parametrize("device", ["cuda", "cuda-host"], indirect=True)
both_routes = pytest.mark.parametrize("batch_size", [2, SMALL_SET_BATCH_SIZE], ids=["multi-block", "small-set"])

MIXED_KINDS = ["gaussian", "laplace", "imq", "cauchy"]


def make_spec(kinds):
    """Return a spec in which every third bandwidth is fixed, and the others are estimated."""
    if not KERNEL_FORMULAS[kinds[0]].has_bandwidth:
        return KernelSpec(kinds, [1.0], [False])
    indices = range(len(kinds))
    return KernelSpec(kinds, [0.5 + index % 7 for index in indices], [index % 3 != 2 for index in indices])


def make_sets(device, batch_size, x_count, y_count, width, dtype=torch.float32):
    """Return x and y, with a different scale in each entry of the batch."""
    scales = torch.linspace(0.5, 1.5, batch_size)[:, None, None]
    x, y = torch.randn(batch_size, x_count, width), 1.5 * torch.randn(batch_size, y_count, width) + 1
    return (x * scales).to(device, dtype), (y * scales).to(device, dtype)


def run_call(operation, call):
    with deterministic():
        return select_implementation(operation, call)(call)


def make_float64_leaf(tensor):
    return tensor.detach().cpu().double().requires_grad_()


def compute_dense_kernel(x, y, spec):
    """Return the (batch, n, m) sum of kernels and the (batch, kernels) bandwidths."""
    squared_distances = (x[:, :, None] - y[:, None]).square().sum(-1)
    is_zero = squared_distances == 0
    distances = squared_distances.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    scales = torch.as_tensor(spec.scales, dtype=torch.float64).cpu()
    mean = squared_distances.detach().mean((1, 2))[:, None]
    sigmas = torch.where(torch.tensor(spec.relative), (scales * mean).sqrt(), scales)
    kernel = 0
    for kind, sigma in zip(spec.kinds, sigmas.T[:, :, None, None], strict=True):
        formula = KERNEL_FORMULAS[kind]
        if formula.statistic == "dot_product":
            argument = x @ y.mT / x.shape[-1]
        else:
            argument = distances / sigma if formula.statistic == "distance" else squared_distances / sigma**2
        kernel = kernel + formula.compute_value_and_derivative(argument)[0]
    return kernel, sigmas


def assert_kernel_matrix_matches(x, y, spec):
    kernel, sigmas = run_call("kernel_matrix", KernelMatrix(x, y, *spec))
    grad = torch.randn(kernel.mT.shape).to(kernel).mT
    stored_kernel = kernel if spec.kinds == ["gaussian"] else None
    gradients = run_call("kernel_matrix_backward", KernelMatrixBackward(grad, stored_kernel, x, y, spec.kinds, sigmas))
    sides = [make_float64_leaf(side) for side in (x, y) if side is not None]
    expected_kernel, expected_sigmas = compute_dense_kernel(sides[0], sides[-1], spec)
    assert_all_within(kernel, expected_kernel, VALUE_BOUND[x.dtype], what="kernel of entry")
    assert_all_within(sigmas, expected_sigmas, 1e-6, what="sigmas of entry")
    expected_gradients = torch.autograd.grad(expected_kernel, sides, grad.cpu().double())
    for actual, expected in zip(gradients[: len(sides)], expected_gradients, strict=True):
        assert_all_within(actual, expected, GRADIENT_BOUND[x.dtype], what="gradient of entry")


def make_mmd_call(x, y, spec, weights=(None, None), unbiased=False):
    return Mmd(x, y, *weights, *spec, [x.shape[-1]], [len(spec.kinds)], unbiased, 0.0, True)


def assert_mmd_matches(x, y, spec, unbiased=False, weighted=False):
    weights = [torch.rand(side.shape[:-1]).double() + 0.25 if weighted else None for side in (x, y)]
    device_weights = [None if weight is None else weight.to(x.device) for weight in weights]
    value, sigmas, gradient = run_call("mmd", make_mmd_call(x, y, spec, device_weights, unbiased))
    rows = make_float64_leaf(torch.cat([x, y], 1))
    kernel, expected_sigmas = compute_dense_kernel(rows, rows, spec)
    a, b = weights if weighted else (rows.new_ones(side.shape[:-1]) for side in (x, y))

    def compute_mean(block, row_weights, column_weights, exclude_diagonal):
        pair_weights = row_weights[:, :, None] * column_weights[:, None]
        if exclude_diagonal:
            pair_weights.diagonal(dim1=1, dim2=2).zero_()
        return (pair_weights * block).sum((1, 2)) / pair_weights.sum((1, 2))

    n = x.shape[1]
    expected = compute_mean(kernel[:, :n, :n], a, a, unbiased) + compute_mean(kernel[:, n:, n:], b, b, unbiased)
    expected = expected - 2 * compute_mean(kernel[:, :n, n:], a, b, False)
    # The three means cancel, which leaves an error relative to the kernel's values.
    cancellation_error = torch.finfo(value.dtype).eps * kernel.abs().mean().item()
    assert_all_within(value, expected, VALUE_BOUND[value.dtype], cancellation_error, "value of entry")
    assert_all_within(sigmas, expected_sigmas, 1e-6, what="sigmas of entry")
    expected_gradient = torch.autograd.grad(expected.sum(), rows)[0]
    assert_all_within(gradient, expected_gradient, GRADIENT_BOUND[value.dtype], what="gradient of entry")


def assert_operations_match(x, y, spec):
    assert_kernel_matrix_matches(x, y, spec)
    assert_kernel_matrix_matches(y, None, spec)
    assert_mmd_matches(x, y, spec)


@both_routes
@pytest.mark.parametrize("kinds", [*([kind] for kind in KERNEL_FORMULAS), MIXED_KINDS], ids="+".join)
def test_every_family_matches_dense_formula(device, batch_size, kinds):
    x, y = make_sets(device, batch_size, 19, 35, 72)
    assert_operations_match(x, y, make_spec(kinds))
    assert_mmd_matches(x, y, make_spec(kinds), unbiased=True, weighted=True)


@both_routes
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=short)
@pytest.mark.parametrize("width", [7, 8], ids=["unaligned", "aligned"])
def test_other_dtypes_match_dense_formula(device, batch_size, dtype, width):
    assert_operations_match(*make_sets(device, batch_size, 5, 6, width, dtype), make_spec(MIXED_KINDS))


# Either side of the register tiles' 32 and 64 rows, and of the chunks' 64 columns.
@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (16, 16, 64), (16, 17, 65), (32, 32, 132), (33, 32, 3), (64, 64, 4), (2, 65, 4)], ids=short
)
def test_small_sets_at_tile_limits(device, shape):
    assert_operations_match(*make_sets(device, SMALL_SET_BATCH_SIZE, *shape), make_spec(["cauchy"]))


@both_routes
@pytest.mark.parametrize("layout", ["transposed", "offset", "broadcast"])
def test_strided_batches_match_dense_formula(device, batch_size, layout):
    x, y = make_sets(device, batch_size, 5, 6, 12)
    if layout == "transposed":
        y = y.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    elif layout == "offset":
        x, y = x[..., 1:9], y[..., 4:]
    else:
        x = x[:1].expand_as(x)
    scales = (2 + torch.rand(2, batch_size, device=device)).T
    assert_operations_match(x, y, KernelSpec(["imq", "laplace"], scales, [False, False]))


@both_routes
@pytest.mark.parametrize("kind", ["laplace", "energy"])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_distance_kernels_with_duplicates_and_near_duplicates(device, batch_size, kind, scale):
    x, y = make_sets(device, batch_size, 6, 7, 8)
    x[:, 1] = y[:, 1] = y[:, 2] = x[:, 0]
    y[:, 3] = y[:, 4] = x[:, 3]
    y[:, 3] += 1e-5 * torch.randn_like(y[:, 3])
    assert_operations_match(x * scale, y * scale, make_spec([kind]))


@both_routes
@pytest.mark.parametrize("cluster_count", [1, 2])
def test_tight_clusters_far_from_origin(device, batch_size, cluster_count):
    offsets = 1e5 * (1 + torch.arange(8, device=device)[:, None] % cluster_count)
    x, y = make_sets(device, batch_size, 8, 8, 32)
    assert_operations_match(x + offsets, y + offsets, KernelSpec(["gaussian"], [8.0], [False]))


@both_routes
@pytest.mark.parametrize("kind", KERNEL_FORMULAS)
def test_nan_affects_only_its_entry(device, batch_size, kind):
    x, y = make_sets(device, batch_size, 3, 4, 5)
    x[1, 2, 3] = math.nan
    value, _, gradient = run_call("mmd", make_mmd_call(x, y, make_spec([kind])))
    kernel, _ = run_call("kernel_matrix", KernelMatrix(x, y, *make_spec([kind])))
    for result in (value[:, None], gradient.flatten(1), kernel[:, 2]):
        assert result[1].isnan().all()
        assert result.isnan().any(1).sum() == 1


@both_routes
@pytest.mark.parametrize("kind", KERNEL_FORMULAS)
def test_mmd_of_equal_rows_is_zero(device, batch_size, kind):
    x = torch.full((batch_size, 10, 3), 1.7, device=device)
    assert (run_call("mmd", make_mmd_call(x[:, :3], x[:, 3:], make_spec([kind]))).value == 0).all()


@both_routes
def test_polynomial_mmd_of_permuted_large_rows_is_zero(device, batch_size):
    x = 30 * torch.randn(batch_size, 20, 6, device=device)
    assert (run_call("mmd", make_mmd_call(x, x.flip(1), make_spec(["polynomial"]))).value == 0).all()


@both_routes
def test_mmd_value_does_not_depend_on_gradient(device, batch_size):
    call = make_mmd_call(*make_sets(device, batch_size, 3, 4, 5), make_spec(MIXED_KINDS))
    assert torch.equal(run_call("mmd", call._replace(with_gradient=False)).value, run_call("mmd", call).value)


@pytest.mark.parametrize("kernel_count", [64, 65, 300])
def test_more_kernels_than_launch_arguments_hold(device, kernel_count):
    spec = make_spec([MIXED_KINDS[index % 4] for index in range(kernel_count)])
    assert_operations_match(*make_sets(device, SMALL_SET_BATCH_SIZE, 2, 3, 3), spec)


def test_batched_mmd_in_several_bands(device):
    assert_mmd_matches(*make_sets(device, 2, 330, 319, 2), make_spec(["polynomial"]), weighted=True)


@pytest.mark.parametrize(
    ("batch_size", "dtype", "expected"),
    [
        (1, torch.float32, (2, 1, 2)),
        (SMALL_SET_BATCH_SIZE - 1, torch.float32, (2, 1, 2)),
        (SMALL_SET_BATCH_SIZE, torch.float32, (1, 1, 1)),
        (3 * SMALL_SET_BATCH_SIZE, torch.bfloat16, (1, 1, 1)),
        (3 * SMALL_SET_BATCH_SIZE, torch.float64, (2, 1, 2)),
    ],
    ids=short,
)
def test_launch_counts_of_batches(device, batch_size, dtype, expected):
    x, y = make_sets(device, batch_size, 3, 4, 5, dtype)
    spec = make_spec(MIXED_KINDS)
    kernel, sigmas = run_call("kernel_matrix", KernelMatrix(x, y, *spec))
    calls = {
        "mmd": make_mmd_call(x, y, spec),
        "kernel_matrix": KernelMatrix(x, y, *spec),
        "kernel_matrix_backward": KernelMatrixBackward(kernel, None, x, y, spec.kinds, sigmas),
    }
    counts = [count_launches(device, select_implementation(name, call), call)[1] for name, call in calls.items()]
    assert tuple(counts) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["small-set", "multi-block"])
def test_batch_larger_than_grid_y_limit(device, dtype):
    if device.type == "cpu":
        pytest.skip("too many blocks for the host emulation")
    period, repeat_count = SMALL_SET_BATCH_SIZE, 2**16 // SMALL_SET_BATCH_SIZE + 1
    x, y = (side.repeat(repeat_count, 1, 1) for side in make_sets(device, period, 2, 3, 4, dtype))
    spec = make_spec(["laplace"])
    outputs = [*run_call("mmd", make_mmd_call(x, y, spec)), *run_call("kernel_matrix", KernelMatrix(x, y, *spec))]
    backward_call = KernelMatrixBackward(outputs[-2], None, x, y, spec.kinds, outputs[-1])
    for output in (*outputs, *run_call("kernel_matrix_backward", backward_call)):
        assert torch.equal(output[period:], output[:-period])
