"""The drop-in modules against real dalib 0.2, and MMD against geomloss."""

import pytest
import torch
from torch import nn

from pdavi_fast import mmd
from tests.support import assert_all_within, assert_within, evaluate, leaves, two_samples, weights

both_modes = pytest.mark.parametrize("linear", [False, True])


def kernels(library):
    estimated = [library.GaussianKernel(alpha=2**k) for k in range(-3, 2)]
    return [*estimated, library.GaussianKernel(3.0), library.GaussianKernel(2.5, track_running_stats=False)]


def assert_agree(ours, theirs, inputs):
    """Ours in float32 is theirs in float64."""
    values, gradients = evaluate(ours, leaves(inputs))
    expected = evaluate(theirs, leaves(inputs, dtype=torch.float64))
    assert_all_within(values, expected[0], 1e-5)
    assert_all_within(gradients, expected[1], 1e-4)


def assert_same_bandwidths(ours, theirs):
    assert_all_within([kernel.sigma_square for kernel in ours], [kernel.sigma_square for kernel in theirs], 1e-5)


def assert_same_parameter_gradients(ours, theirs):
    gradients = [torch.cat([p.grad.flatten() for p in module.parameters()]) for module in (ours, theirs)]
    assert_within(*gradients, 1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_gaussian_kernel(ours, dalib, training):
    for pair in zip(kernels(ours), kernels(dalib), strict=True):
        for scale in (1, 3):
            assert_agree(*(kernel.train(training) for kernel in pair), [scale * torch.randn(20, 9)])
            assert_same_bandwidths(pair[:1], pair[1:])


def test_gaussian_kernel_frozen_or_assigned(ours, dalib):
    pair = ours.GaussianKernel(), dalib.GaussianKernel()
    x = torch.randn(9, 4)
    for kernel in pair:
        kernel(x)
        kernel.track_running_stats = False
    assert_agree(*pair, [2 * x])
    for square in (3.0, torch.tensor(5.0)):
        pair[0].sigma_square = pair[1].sigma_square = square
        assert_agree(*pair, [x])
        assert pair[0].sigma_square == square


@both_modes
@pytest.mark.parametrize("rows", [2, 3, 36])
def test_mk_mmd(ours, dalib, linear, rows):
    pair = [library.MultipleKernelMaximumMeanDiscrepancy(kernels(library), linear) for library in (ours, dalib)]
    assert_agree(*pair, two_samples(rows, rows, 17))
    assert_same_bandwidths(pair[0].kernels, pair[1].kernels)


@both_modes
def test_kernels_of_either_library_serve_both(ours, dalib, linear):
    def polynomial(z):
        return (z @ z.T / 10 + 1) ** 2

    def loss(library, kernels):
        return library.MultipleKernelMaximumMeanDiscrepancy(kernels, linear)

    inputs = two_samples(12, 12, 5)
    assert_agree(loss(dalib, kernels(ours)), loss(dalib, kernels(dalib)), inputs)
    assert_agree(loss(ours, kernels(dalib)), loss(dalib, kernels(dalib)), inputs)
    assert_agree(loss(ours, [*kernels(ours), polynomial]), loss(dalib, [*kernels(dalib), polynomial]), inputs)


@both_modes
@pytest.mark.parametrize("adversarial", [False, True])
def test_jmmd(ours, dalib, linear, adversarial):
    def build(library):
        thetas = nn.ModuleList([library.Theta(11), library.Theta(3)]) if adversarial else None
        layers = [kernels(library), [library.GaussianKernel(alpha=2.0)]]
        return library.JointMultipleKernelMaximumMeanDiscrepancy(layers, linear, thetas)

    mine, theirs = build(ours), build(dalib)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    mine.load_state_dict(theirs.state_dict())
    inputs = [*two_samples(14, 14, 11), *two_samples(14, 14, 3)]
    assert_agree(lambda *z: mine(z[::2], z[1::2]), lambda *z: theirs.double()(z[::2], z[1::2]), inputs)
    for layers in zip(mine.kernels, theirs.kernels, strict=True):
        assert_same_bandwidths(*layers)
    if adversarial:
        for loss in (mine, theirs.float()):
            loss(inputs[::2], inputs[1::2]).backward()
        assert_same_parameter_gradients(mine, theirs)


def test_gradient_reversal(ours, dalib):
    x = torch.randn(4, 3)
    assert_agree(ours.GradientReverseLayer(), dalib.GradientReverseLayer(), [x])
    assert_agree(lambda x: ours.GradientReverseLayer()(x, 0.3), lambda x: dalib.GradientReverseLayer()(x, 0.3), [x])
    pair = [library.WarmStartGradientReverseLayer(3.0, 0.1, 0.8, 7, True) for library in (ours, dalib)]
    for _ in range(10):
        assert_agree(*pair, [x])
    assert pair[0].iter_num == pair[1].iter_num == 10


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_adversarial_loss_from_their_checkpoint(ours, dalib, reduction):
    mine, theirs = (lib.DomainAdversarialLoss(lib.DomainDiscriminator(6, 16), reduction) for lib in (ours, dalib))
    theirs(*two_samples(10, 10, 6))  # moves the running statistics
    mine.load_state_dict(theirs.state_dict())
    mine.grl.iter_num = theirs.grl.iter_num = 500
    inputs = leaves(two_samples(10, 10, 6))
    for training in (False, True):
        for results in zip(*(evaluate(loss.train(training), inputs) for loss in (mine, theirs)), strict=True):
            assert_all_within(*results, 1e-5)
        assert_within(mine.domain_discriminator_accuracy, theirs.domain_discriminator_accuracy, 1e-6)
    for loss in (mine, theirs):
        loss(*inputs).sum().backward()
    assert_same_parameter_gradients(mine, theirs)


def loss_curve(library, method):
    torch.manual_seed(0)
    # Smooth layers: at a ReLU's kink a last-digit difference changes a gradient outright.
    encoder, head = nn.Sequential(nn.Linear(8, 12), nn.Tanh()), nn.Linear(12, 3)
    transfer = {
        "DAN": library.MultipleKernelMaximumMeanDiscrepancy(kernels(library)),
        "JAN": library.JointMultipleKernelMaximumMeanDiscrepancy([kernels(library), [library.GaussianKernel()]]),
        "DANN": library.DomainAdversarialLoss(library.DomainDiscriminator(12, 12)),
    }[method]
    torch.manual_seed(1)
    for layer in transfer.modules():  # dalib draws a discriminator's layers in another order than TLlib
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    optimizer = torch.optim.SGD(nn.ModuleList([encoder, head, transfer]).parameters(), lr=0.01, momentum=0.9)
    curve = []
    for _ in range(200):
        source, target = two_samples(16, 16, 8)
        f_s, f_t = encoder(source), encoder(target)
        sides = [(f, head(f).softmax(1)) if method == "JAN" else f for f in (f_s, f_t)]
        loss = nn.functional.cross_entropy(head(f_s), source[:, :3].argmax(1)) + transfer(*sides)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.parametrize("method", ["DAN", "JAN", "DANN"])
def test_200_steps_follow_the_same_loss_curve(ours, dalib, method):
    curve = loss_curve(ours, method)
    torch.testing.assert_close(curve, loss_curve(dalib, method), rtol=1e-4, atol=1e-5)
    assert curve[-20:].mean() < 0.8 * curve[:20].mean()


def test_weighted_mmd_agrees_with_geomloss():
    geomloss = pytest.importorskip("geomloss")
    sigmas = [1.0, 2.5, 6.0]

    def theirs(x, y, a, b):
        halves = [geomloss.SamplesLoss("gaussian", blur=sigma, backend="tensorized") for sigma in sigmas]
        return 2 * sum(half(a / a.sum(), x, b / b.sum(), y) for half in halves)

    inputs = [*two_samples(70, 45, 10), weights(70), weights(45)]
    assert_agree(lambda x, y, a, b: mmd(x, y, sigmas=sigmas, x_weight=a, y_weight=b), theirs, inputs)
