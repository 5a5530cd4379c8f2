"""Inputs and fixtures for the tests of Triton's pairwise kernels."""

import importlib

import torch

from pdavi_fast.backends import use_backend
from tests.support import GRADIENT_BOUND, VALUE_BOUND, assert_all_within, deterministic, evaluate, leaves

STREAMED_WIDTH, STORED_WIDTH = 5, 70


def import_pairwise(name):
    return importlib.import_module(f"pdavi_fast.backends.triton.pairwise.{name}")


def assert_matches_torch(function, inputs, device, dtype=torch.float32, value_floor=0.0):
    """Compare with float64 on the torch back end, which needs no n × m × d tensor."""
    inputs = leaves(inputs, device, dtype)
    with deterministic():
        values, gradients = evaluate(function, inputs)
    with use_backend("torch"):
        expected = evaluate(function, leaves(inputs, device, torch.float64))
    assert_all_within(values, expected[0], VALUE_BOUND[dtype], value_floor, "output")
    assert_all_within(gradients, expected[1], GRADIENT_BOUND[dtype], what="gradient")


def make_clusters(row_count, width, cluster_count, spread):
    """Return unit noise around centres of standard deviation `spread`, which are the same for every call."""
    centers = torch.randn(cluster_count, width, generator=torch.Generator().manual_seed(2))
    return torch.randn(row_count, width) + spread * centers[torch.arange(row_count) % cluster_count]


def make_distant_clusters(row_count, width, first, size=3):
    """Return rows of which two runs of `size` from `first` lie far away, on opposite sides of the centre."""
    x = torch.randn(row_count, width)
    x[first : first + size] += 1000
    x[first + size : first + 2 * size] -= 1000
    return x
