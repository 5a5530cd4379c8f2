"""LMMD against its definition."""

import pytest
import torch

from pdavi_fast import CauchyKernel, GaussianKernel, LaplaceKernel, LocalMaximumMeanDiscrepancy, reference
from tests.support import assert_all_within, evaluate, leaves, record_backend_calls, two_samples

ALPHAS = (0.5, 2.0)
LABELS = torch.tensor([0, 1, 1, 3, -1, 0, 3])
PREDICTED = torch.tensor([0, 2, 3, 3, 0])  # so classes 0 and 3 are on both sides


def make_inputs():
    return leaves([*two_samples(7, 5, 4), (torch.rand(5, 5) + 2 * torch.eye(5)[PREDICTED]).softmax(1)])


def compute_expected_lmmd(x, y, p):
    mmds = [reference.mmd(x, y, x_weight=LABELS.eq(c), y_weight=p[:, c], alphas=ALPHAS) for c in (0, 3)]
    return sum(mmds) / 2


def build_loss(fused=True):
    kernels = [GaussianKernel(alpha=alpha) for alpha in ALPHAS]
    return LocalMaximumMeanDiscrepancy(kernels if fused else [kernel.forward for kernel in kernels])


@pytest.mark.parametrize("form", ["fused", "any kernels", "compiled"])
def test_lmmd_is_the_mean_over_the_classes_on_both_sides(form):
    loss, tensors = build_loss(fused=form != "any kernels"), make_inputs()
    if form == "compiled":
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    actual = evaluate(lambda x, y, p: loss(x, y, LABELS, p), tensors)
    for result, expected in zip(
        actual, evaluate(compute_expected_lmmd, leaves(tensors, dtype=torch.float64)), strict=True
    ):
        assert_all_within(result, expected, 1e-5)


def test_mixed_families_are_fused_and_match_their_matrices():
    kernels, tensors = [LaplaceKernel(), CauchyKernel(alpha=2.0), GaussianKernel()], make_inputs()
    fused, unfused = map(LocalMaximumMeanDiscrepancy, (kernels, [kernel.forward for kernel in kernels]))
    with record_backend_calls() as calls:
        actual = evaluate(lambda x, y, p: fused(x, y, LABELS, p), tensors)
    assert (type(calls[0]).__name__, calls[0].kinds) == ("KernelForms", ["laplace", "cauchy", "gaussian"])
    expected = evaluate(lambda x, y, p: unfused(x, y, LABELS, p), tensors)
    assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-4)


@pytest.mark.parametrize("rows", [7, 0])
def test_no_shared_class_gives_0_and_a_gradient_of_zeros(rows):
    (value,), gradients = evaluate(lambda x, y, p: build_loss()(x[:rows], y, torch.ones(rows).long(), p), make_inputs())
    assert value == 0
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        (LABELS + 2, IndexError, r"labels_s has 5, which is outside \[-1, 5\)"),
        (LABELS.float(), TypeError, "labels_s must be integers"),
        (LABELS[1:], ValueError, r"labels_s must have shape \(7,\)"),
    ],
)
def test_bad_labels(labels, error, message):
    x, y, p = make_inputs()
    with pytest.raises(error, match=message):
        build_loss()(x, y, labels, p)
