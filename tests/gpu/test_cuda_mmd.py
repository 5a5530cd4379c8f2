"""The multi-block CUDA MMD's slices, bands and argument overflow, which the shared suite's sizes do not reach."""

import pytest
import torch

from pdavi_fast import ops
from pdavi_fast.backends import use_backend
from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.ops.mmd import compute_joint_mmd
from tests.support import (
    DTYPES,
    GRADIENT_BOUND,
    VALUE_BOUND,
    assert_all_within,
    assert_matches_reference,
    assert_within,
    deterministic,
    evaluate,
    leaves,
    short,
    two_samples,
    weights,
)

pytestmark = pytest.mark.parametrize("device", ["cuda", "cuda-host"], indirect=True)


def assert_joint_mmd_matches(
    device, x_rows, y_rows, widths, counts, unbiased=False, dtype=torch.float32, kinds=("gaussian",)
):
    """Compare with the torch back end in float64, with weights, an offset, and every third σ fixed."""
    sides = leaves(two_samples(x_rows, y_rows, sum(widths)), device, dtype)
    kernels = range(sum(counts))
    spec = KernelSpec(
        kinds=[kinds[kernel % len(kinds)] for kernel in kernels],
        scales=[len(widths) * (0.5 + kernel % 7) for kernel in kernels],
        relative=[kernel % 3 != 2 for kernel in kernels],
    )
    settings = {
        "x_weight": weights(x_rows).to(device),
        "y_weight": weights(y_rows).to(device),
    }
    sigmas = []

    def call(x, y):
        outputs = compute_joint_mmd(
            x, y, spec, widths=widths, counts=counts, unbiased=unbiased, offset=0.01, **settings
        )
        sigmas.append(outputs.sigmas)
        return outputs.value

    with deterministic():
        values, gradients = evaluate(call, sides)
    with use_backend("torch"):
        expected = evaluate(call, leaves(sides, device, torch.float64))
    assert_all_within(values, expected[0], VALUE_BOUND[values[0].dtype])
    assert_all_within(gradients, expected[1], GRADIENT_BOUND[dtype])
    assert_within(*sigmas, 1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_wide_layers_summed_in_slices(device, dtype):
    assert_joint_mmd_matches(device, 9, 10, [2100, 0, 31, 300], [3, 1, 1, 2], dtype=dtype)


def test_layers_of_mixed_kinds(device):
    assert_joint_mmd_matches(device, 9, 10, [5, 0, 3], [3, 1, 2], kinds=("laplace", "imq", "cauchy", "gaussian"))


def test_more_columns_than_slices(device):
    assert_joint_mmd_matches(device, 3, 2, [4200], [2])  # 16 slices of 320 columns leave the last two empty


@pytest.mark.parametrize("unbiased", [False, True])
def test_value_summed_by_several_blocks(device, unbiased):
    assert_joint_mmd_matches(device, 300, 345, [3], [2], unbiased)


def test_several_bands_of_rows(device):
    """Bands of 752 rows: x ends inside the second, which is short and ends inside a tile."""
    assert_joint_mmd_matches(device, 801, 290, [2, 1, 1, 1, 1], [2, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("widths", "counts"),
    [([5], [150]), ([2] * 35, [1] * 35), ([3] * 17, [60, 9, *[1] * 14, 50])],
    ids=["σ", "layers", "both"],
)
def test_more_settings_than_launch_arguments_hold(device, widths, counts):
    assert_joint_mmd_matches(device, 11, 12, widths, counts)


def test_strided_tensor_of_many_bandwidths(device):
    sigmas = (1 + torch.arange(140, device=device) / 8).half()[::2]
    call = lambda f, x, y: f.mmd(x, y, sigmas=sigmas.to(x) if x.dtype is torch.float64 else sigmas)  # noqa: E731
    assert_matches_reference(call, two_samples(5, 6, 3), device)


def test_sides_with_different_strides(device):
    x, y = two_samples(19, 21, 70)
    assert_matches_reference(lambda f, x, y: f.mmd(x.T.contiguous().T, y.repeat(1, 2)[:, :70]), [x, y], device)


@pytest.mark.parametrize("scale", [1.0, 1e12])
def test_tight_clusters_far_apart(device, scale):
    x, y = ((torch.randn(24, 8) + 3000 * (torch.arange(24) % 2)[:, None]) * scale for _ in range(2))
    assert_matches_reference(lambda f, x, y: f.mmd(x, y, sigmas=[4 * scale]), [x, y], device)


def test_equal_rows_under_tiny_bandwidths_have_zero_gradient(device):
    x, y = leaves([torch.randn(3, 4).repeat(2, 1), torch.randn(5, 4)], device)
    value = ops.mmd(x, y, sigmas=[1e-30] * 3)
    assert_within(value, 3 * (1 / 3 + 1 / 5), 1e-6)
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(value, [x, y]))


def test_many_equal_rows_give_exactly_zero(device):
    assert ops.mmd(torch.ones(97, 3, device=device), torch.ones(131, 3, device=device)) == 0
