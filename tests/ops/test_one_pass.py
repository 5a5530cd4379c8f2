"""Cross-entropy's gradient where the forward pass writes it."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from pdavi_fast import CrossEntropyLoss, cross_entropy_entropy, reference
from pdavi_fast.backends import get_backend_name, use_backend
from pdavi_fast.ops import cross_entropy as module
from tests.support import (
    GRADIENT_BOUND,
    assert_matches_reference,
    assert_within,
    labelled_logits,
    leaves,
    ramp,
    short,
    weights,
)

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)


def compute_exact_gradient(logits, target):
    logits, target = leaves([logits, target], "cpu", torch.float64)
    return torch.autograd.grad(reference.cross_entropy_entropy(logits, target, entropy_weight=0.3), logits)[0]


@both_dtypes
@pytest.mark.parametrize("factor", [1.0, -0.3])
def test_the_stored_gradient_becomes_the_leafs_with_no_copy_and_no_second_pass(device, dtype, factor):
    if get_backend_name(device) == "torch":
        pytest.skip("plain torch takes two passes")
    logits, target = leaves(labelled_logits(9, 1001), device, dtype)  # two stretches of the scaling and a part
    loss = cross_entropy_entropy(logits, target, entropy_weight=0.3)
    address = loss.grad_fn.saved_tensors[-1].data_ptr()
    with mock.patch.object(module, "_backward_operator", side_effect=AssertionError):
        (factor * loss).backward()
    assert logits.grad.data_ptr() == address
    assert_within(logits.grad, factor * compute_exact_gradient(logits, target), GRADIENT_BOUND[dtype])


def test_each_backward_pass_is_independent_of_changes_to_earlier_results(device):
    logits, target = leaves(labelled_logits(5, 7), device)
    loss = cross_entropy_entropy(logits, target, entropy_weight=0.3)
    for factor, again in ((1.0, True), (3.0, True), (-0.5, False)):
        (gradient,) = torch.autograd.grad(factor * loss, logits, retain_graph=again)
        assert_within(gradient, factor * compute_exact_gradient(logits, target), 1e-5)
        gradient.fill_(math.nan)


def test_float16_gradient_is_scaled_before_it_is_rounded(device):
    logits, target = leaves(labelled_logits(5, 7), device, torch.float16)
    weight = torch.full((5,), 2.0**-26, device=device)
    (cross_entropy_entropy(logits, target, sample_weight=weight, entropy_weight=0.3 * weight) * 2.0**26).backward()
    assert_within(logits.grad, compute_exact_gradient(logits, target), GRADIENT_BOUND[torch.float16])


def test_nothing_is_stored_unless_the_logits_require_a_gradient(device):
    logits, target, weight = leaves([*labelled_logits(5, 7), weights(5)], device)
    loss = cross_entropy_entropy(logits.detach(), target, sample_weight=weight)
    assert loss.grad_fn.saved_tensors[-1].numel() == 0


@both_dtypes
def test_another_back_end_may_take_the_backward_pass(dtype):
    logits, target = leaves(labelled_logits(5, 7), "cpu", dtype)
    loss = cross_entropy_entropy(logits, target, entropy_weight=0.3)
    with use_backend("torch"):
        (0.7 * loss).backward()
    assert_within(logits.grad, 0.7 * compute_exact_gradient(logits, target), GRADIENT_BOUND[dtype])


@pytest.mark.parametrize("classes", [224, 225, 256, 257, 320, 321, 512, 513, 4096, 8192, 8193, 16400])
def test_rows_that_end_at_the_edges_of_a_tile(device, classes):
    logits, target = labelled_logits(3, classes)
    logits[:, -1] += 5
    target[0], target[1] = classes - 1, -100
    call = lambda f, *batch: f.cross_entropy_entropy(*batch, entropy_weight=0.5)  # noqa: E731
    for dtype in (torch.float32, torch.bfloat16):
        assert_matches_reference(call, [logits, target], device, dtype)


@pytest.mark.parametrize("order", ["rising", "falling", "ties", "masked", "confident"])
def test_running_maximum_may_change_along_a_wide_row(device, order):
    logits, target = torch.randn(2, 9001), torch.tensor([8500, 9000])
    logits[:, 8200:] += {"rising": 9, "falling": -9}.get(order, 0)
    if order == "ties":
        logits[:, [3, 8500, 9000]] = 20
    if order == "masked":
        logits[:, :8200] = -math.inf
    if order == "confident":
        logits += 22 * F.one_hot(target, 9001)
    options = {"entropy_weight": 0.5, "label_smoothing": 0.0 if order in ("masked", "confident") else 0.1}
    call = lambda f, z, t: f.cross_entropy_entropy(z, t, class_weight=ramp(z), reduction="sum", **options)  # noqa: E731
    assert_matches_reference(call, [logits, target], device)


@pytest.mark.parametrize("rows", [300, 2500])
def test_the_weighted_mean_of_many_rows(device, rows):
    logits, target = labelled_logits(rows, 7 if rows > 1000 else 31)
    target[::3] = -100

    def call(f, logits, target):
        return (torch.nn.CrossEntropyLoss if f is reference else CrossEntropyLoss)(ramp(logits))(logits, target)

    assert_matches_reference(call, [logits, target], device)
