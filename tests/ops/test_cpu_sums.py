"""Sums that the SIMD kernels split among threads and blocks, or that cancel."""

import pytest
import torch
import torch.nn.functional as F

from pdavi_fast import CrossEntropyLoss, mmd, reference
from tests.support import EXAMPLES, assert_matches_reference, assert_within, threads

pytestmark = pytest.mark.parametrize("device", ["cpu-avx512", "cpu-avx2", "cpu-baseline"], indirect=True)


@pytest.mark.parametrize("thread_count", [1, 3, 64])
@pytest.mark.parametrize("name", EXAMPLES)
def test_many_rows_match_reference_on_any_thread_count(device, name, thread_count):
    row_count = 9001 if name.startswith(("js", "pseudo", "cross", "entropy")) else 330  # the others are pairwise
    with threads(thread_count):
        assert_matches_reference(EXAMPLES[name].call, EXAMPLES[name].inputs(row_count, 9), device)


def test_weighted_mean_includes_the_targets_of_every_thread(device):
    logits, target, weight = torch.randn(9001, 9), torch.randint(9, (9001,)), torch.rand(9)
    with threads(3):
        loss = CrossEntropyLoss(weight)(logits, target)
    assert_within(loss, F.cross_entropy(logits.double(), target, weight.double()), 1e-5)


def test_diagonal_does_not_cancel_the_gradient_of_tiny_entries(device):
    x = 3.5 * F.normalize(torch.randn(60, 256))  # every other entry is near exp(-12)
    assert_matches_reference(lambda f, x: f.gaussian_kernel(x, sigma=1.0), [x], device)


@pytest.mark.parametrize(("noise", "options"), [(1e-2, {}), (1.0, {"sigmas": [1000.0], "unbiased": True})])
def test_mmd_that_cancels_matches_reference(device, noise, options):
    x = torch.randn(100, 16)
    y = x + noise * torch.randn(100, 16)
    assert_within(mmd(x, y, **options), reference.mmd(x.double(), y.double(), **options), 1e-5)
