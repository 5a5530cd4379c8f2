"""The kernel modules, MK-MMD and JMMD where dalib is no oracle."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pdavi_fast import CauchyKernel, GaussianKernel, InverseMultiquadricKernel, LaplaceKernel, mmd, reference
from pdavi_fast import JointMultipleKernelMaximumMeanDiscrepancy as JMMD
from pdavi_fast import MultipleKernelMaximumMeanDiscrepancy as MKMMD
from pdavi_fast.adaptation import Theta
from pdavi_fast.modules import discrepancy
from tests.support import assert_all_within, assert_within, evaluate, leaves, two_samples

both_modes = pytest.mark.parametrize("linear", [False, True])
A, B = torch.tensor([[0.0], [1.0]]), torch.tensor([[2.0], [4.0]])


def make_fixed_kernel(sigma):
    return GaussianKernel(sigma, track_running_stats=False)


def wrap_as_callables(kernels):
    return [lambda z, kernel=kernel: kernel(z) for kernel in kernels]


@pytest.mark.parametrize(("linear", "expected"), [(False, 2.3652107), (True, 2.4384329)])
def test_known_values(device, linear, expected):
    assert_within(MKMMD([make_fixed_kernel(1.0)], linear)(A.to(device), B.to(device)), expected, absolute=5e-7)


def test_float16_rows_whose_squares_overflow(device):
    value = MKMMD([GaussianKernel()])(*leaves([100 * A, 100 * B], device, torch.float16))
    assert value.dtype == torch.float32
    assert_within(value, 2.50347, absolute=1e-5)


@both_modes
def test_identical_rows_give_the_constant_and_no_gradient(device, linear):
    kernel = GaussianKernel()
    (value,), gradients = evaluate(MKMMD([kernel], linear), leaves([torch.full((5, 3), 0.1)] * 2, device))
    assert_within(value, 0.5, absolute=1e-6)
    assert all((gradient == 0).all() for gradient in gradients)
    assert kernel.sigma_square == 0


@pytest.mark.parametrize(
    ("kernel_type", "kind"), [(LaplaceKernel, "laplace"), (InverseMultiquadricKernel, "imq"), (CauchyKernel, "cauchy")]
)
def test_kernel_module_matches_reference_and_stores_each_batch_entry_estimate(kernel_type, kind):
    x, kernel = torch.randn(2, 6, 3), kernel_type(alpha=2.0)
    assert_within(kernel(x), reference.kernel_matrix(x.double(), kernel=kind, alphas=2.0), 1e-5)
    assert_within(kernel.sigma_square, 2 * reference.compute_squared_distances(x, x).mean((1, 2)), 1e-5)
    assert_within(kernel_type(1.5, False)(x[0]), reference.kernel_matrix(x[0], kernel=kind, sigmas=1.5), 1e-5)


@both_modes
def test_mixed_families_are_fused_and_match_their_matrices(device, linear):
    layers = [[LaplaceKernel(), CauchyKernel(2.0, False)], [InverseMultiquadricKernel(alpha=0.5), GaussianKernel()]]
    sides = [*two_samples(9, 6, 4), *two_samples(9, 6, 2)]
    sides[0][1] = sides[0][0]  # a duplicate row, in a pair of linear mode

    def compute_results(kernels, inputs):
        values, gradients = evaluate(lambda *z: JMMD(kernels, linear)(z[0::2], z[1::2]), inputs)
        return values + gradients

    def build_reference(kernel):
        sigmas = None if kernel.track_running_stats else kernel.sigma
        return lambda z: reference.kernel_matrix(z, kernel=kernel.kind, sigmas=sigmas, alphas=kernel.alpha)

    expected = compute_results([map(build_reference, layer) for layer in layers], leaves(sides, dtype=torch.float64))
    assert_all_within(compute_results(layers, leaves(sides, device)), expected, 1e-4)


def test_unequal_batches():
    x, y = two_samples(9, 4, 3)
    expected = mmd(x, y, alphas=[1.0], unbiased=True) + 1 / 8 + 1 / 3
    assert_within(MKMMD([GaussianKernel()])(x, y), expected, 1e-6)


@pytest.mark.parametrize(("n", "m"), [(5, 3), (2, 7)])
def test_linear_mode_on_unequal_batches_cycles_through_the_shorter(n, m):
    x, y = two_samples(n, m, 3)

    def mean_kernel(left, right):
        differences = [left[i % len(left)] - right[(i + 1) % len(right)] for i in range(max(n, m))]
        return (-torch.stack(differences).square().sum(1) / 8).exp().mean()

    within, across = mean_kernel(x, x) + mean_kernel(y, y), mean_kernel(x, y) + mean_kernel(y, x)
    assert_within(MKMMD([make_fixed_kernel(2.0)], linear=True)(x, y), within - across + 1 / (n - 1) + 1 / (m - 1), 1e-5)


@both_modes
def test_fused_and_general_paths_agree_with_learned_bandwidths(linear):
    sigma, by_square = nn.Parameter(torch.tensor(2.0)), make_fixed_kernel(1.0)
    by_square.sigma_square = nn.Parameter(torch.tensor(3.0))
    layers = [
        [CauchyKernel(alpha=0.5), LaplaceKernel(sigma, False), make_fixed_kernel(1.5)],
        [by_square, GaussianKernel()],
    ]
    fused = JMMD(layers, linear)
    assert [name for name, _ in fused.named_parameters()] == ["kernels.0.1.sigma", "kernels.1.0.sigma_square"]
    inputs = [*leaves([*two_samples(9, 6, 4), *two_samples(9, 6, 2)]), *fused.parameters()]

    def results(loss):
        values, gradients = evaluate(lambda *z: loss(z[0:4:2], z[1:4:2]), inputs)
        return [*values, *gradients, *(kernel.sigma_square for layer in layers for kernel in layer)]

    assert_all_within(results(fused), results(JMMD(map(wrap_as_callables, layers), linear)), 1e-5)


@both_modes
def test_our_kernels_form_no_matrix(linear):
    class OutputSizeRecorder(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            outputs = result if isinstance(result, tuple | list) else [result]
            self.elements = max(self.elements, *(output.numel() for output in outputs))
            return result

    with OutputSizeRecorder() as recorder:
        evaluate(
            MKMMD([GaussianKernel(), LaplaceKernel(), make_fixed_kernel(1.0)], linear), leaves(two_samples(100, 100, 2))
        )
    assert 0 < recorder.elements <= 4 * 100 * 3  # linear mode has four pairs for each row and kernel


@both_modes
def test_subclass_with_its_own_forward_is_called(linear):
    class Doubled(GaussianKernel):
        def forward(self, X):
            return 2 * super().forward(X)

    inputs = two_samples(6, 6, 3)
    assert_within(MKMMD([Doubled()], linear)(*inputs), MKMMD([GaussianKernel()] * 2, linear)(*inputs), 1e-5)


def test_a_subclass_may_assign_its_own_estimate_without_reading_it():
    class Median(GaussianKernel):
        def forward(self, X):
            distances = reference.compute_squared_distances(X, X)
            self.sigma_square = distances.detach().median()
            return (-distances / (2 * self.sigma_square)).exp()

    kernel = Median()
    MKMMD([kernel])(A.to("meta"), B.to("meta"))  # any read of these raises
    assert_within(MKMMD([kernel])(A, B), MKMMD([make_fixed_kernel(1.0)])(A, B), 1e-6)
    assert kernel.sigma_square == 1


def test_settings_changed_later_take_effect():
    kernel = GaussianKernel(5.0)
    loss, (x, y) = MKMMD([kernel]), two_samples(6, 6, 3)
    assert kernel.sigma_square == 25
    assert GaussianKernel().sigma_square is None
    kernel.alpha = 3.0
    assert_within(loss(x, y), mmd(x, y, alphas=[3.0], unbiased=True) + 0.4, 1e-6)
    pooled = torch.cat([x, y])
    assert_within(kernel.sigma_square, 3 * reference.compute_squared_distances(pooled, pooled).mean(), 1e-5)
    kernel.track_running_stats, kernel.sigma = False, 2.0
    assert_within(loss(x, y), mmd(x, y, sigmas=[2.0], unbiased=True) + 0.4, 1e-6)


@both_modes
def test_nan_gives_nan(linear):
    x, y = two_samples(4, 4, 2)
    y[3, 1] = math.nan
    assert all(MKMMD([kernel], linear)(x, y).isnan() for kernel in (GaussianKernel(), make_fixed_kernel(1.0)))


def test_a_list_of_thetas_is_registered():
    loss = JMMD([[GaussianKernel()]] * 2, thetas=[Theta(3), Theta(2)])
    assert list(loss.state_dict()) == [f"thetas.{i}.layer1.{name}" for i in (0, 1) for name in ("weight", "bias")]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: GaussianKernel(track_running_stats=False), "sigma is needed"),
        (lambda: make_fixed_kernel(0.0), "sigma must be positive"),
        (lambda: GaussianKernel(alpha=-1), "alpha must be positive"),
        (lambda: MKMMD([]), "kernels must not be empty"),
        (lambda: MKMMD(GaussianKernel()), "kernels must be a sequence"),
        (lambda: MKMMD([1.0]), "kernels must hold modules"),
        (lambda: MKMMD([torch.sum])(A, B), "kernels must give a square matrix"),
        (lambda: MKMMD([GaussianKernel()])(A[:1], B), "two rows"),
        (lambda: MKMMD([GaussianKernel()], True)(A, B[:1]), "two rows"),
        (lambda: MKMMD([GaussianKernel()])(A, torch.ones(2, 3)), "z_t has 3 columns, but z_s has 1"),
        (lambda: JMMD([GaussianKernel()]), "each layer's kernels must be a sequence"),
        (lambda: JMMD([[GaussianKernel()]])([A, A], [B, B]), "z_s has 2 layers, but kernels has 1"),
        (lambda: JMMD([[GaussianKernel()]] * 2)([A, A], [B]), "z_t has 1 layers, but kernels has 2"),
        (lambda: JMMD([[GaussianKernel()]] * 2)([A, A], [B, torch.ones(3, 1)]), "every layer"),
        (lambda: JMMD([[GaussianKernel()]] * 2, thetas=[Theta(1)]), "thetas has 1 layers"),
    ],
)
def test_invalid_arguments_are_named(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()


@pytest.mark.parametrize("rows", [(2, 2), (7, 7), (3, 8)])
def test_linear_mode_gives_the_same_from_matrices_and_from_gathered_pairs(rows, monkeypatch):
    loss, inputs = MKMMD([LaplaceKernel(alpha=2.0), make_fixed_kernel(1.5)], linear=True), leaves(two_samples(*rows, 4))
    with torch.inference_mode():  # what is cached here must serve training too
        loss(*inputs)
    results = []
    for from_matrices in (True, False):
        monkeypatch.setattr(discrepancy, "_are_matrices_faster", lambda *_, answer=from_matrices: answer)
        values, gradients = evaluate(loss, inputs)
        results.append([*values, *gradients, loss.kernels[0].sigma_square])
    assert_all_within(*results, 1e-5)
