"""The kernel families against SciPy, geomloss, KeOps and torchmetrics."""

import pytest
import torch

import pdavi_fast as pf
from tests.support import assert_all_within, assert_within, evaluate, leaves, two_samples

# Each family as a function of r = ‖a - b‖ / σ, for tensors and for KeOps' lazy tensors.
RADIAL_FORMULAS = {
    "gaussian": lambda r, exp: exp(-(r**2) / 2),
    "laplace": lambda r, exp: exp(-r),
    "imq": lambda r, exp: (1 + r**2) ** -0.5,
    "cauchy": lambda r, exp: 1 / (1 + r**2),
}


@pytest.mark.parametrize("kernel", RADIAL_FORMULAS)
def test_kernel_matrix_matches_scipy_cdist(kernel):
    (x, y), distance = two_samples(30, 20, 7), pytest.importorskip("scipy.spatial.distance")
    expected = RADIAL_FORMULAS[kernel](torch.from_numpy(distance.cdist(x, y)) / 2.5, torch.exp)
    assert_within(pf.kernel_matrix(x, y, kernel=kernel, sigmas=2.5), expected, 1e-5)


def test_energy_mmd_is_the_square_of_scipy_energy_distance():
    (x, y), weight, stats = two_samples(50, 40, 1), torch.rand(50), pytest.importorskip("scipy.stats")
    expected = stats.energy_distance(x[:, 0].numpy(), y[:, 0].numpy(), u_weights=weight.numpy()) ** 2
    assert_within(pf.mmd(x, y, kernel="energy", x_weight=weight), expected, 1e-5)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("gaussian", {"sigmas": 2.0}),
        ("laplacian", {"kernel": "laplace", "sigmas": 2.0}),
        ("energy", {"kernel": "energy"}),
    ],
)
def test_mmd_is_twice_the_geomloss_samples_loss(loss, options):
    peer = pytest.importorskip("geomloss").SamplesLoss(loss, blur=2.0, backend="tensorized")
    inputs = leaves(two_samples(30, 20, 7))
    values, gradients = evaluate(lambda x, y: pf.mmd(x, y, **options), inputs)
    expected = evaluate(lambda x, y: 2 * peer(x, y), leaves(inputs, dtype=torch.float64))
    assert_all_within(values + gradients, expected[0] + expected[1], 1e-4)


def test_unbiased_polynomial_mmd_is_torchmetrics_kid():
    (x, y), kid = two_samples(30, 30, 16), pytest.importorskip("torchmetrics.image.kid")
    assert_within(pf.mmd(x, y, kernel="polynomial", unbiased=True), kid.poly_mmd(x.double(), y.double()), 1e-5)


@pytest.mark.slow  # KeOps compiles each formula
@pytest.mark.parametrize("kernel", RADIAL_FORMULAS)
def test_kernel_product_matches_keops(kernel):
    (x, y), values, keops = two_samples(30, 20, 7), torch.randn(20, 2), pytest.importorskip("pykeops.torch")
    distances = (keops.LazyTensor(x[:, None]) - keops.LazyTensor(y[None])).norm2()
    expected = RADIAL_FORMULAS[kernel](distances / 2.5, keops.LazyTensor.exp) @ values
    assert_within(pf.kernel_product(x, y, values, kernel=kernel, sigmas=2.5), expected, 1e-5)
