"""The ways in which the GPU kernels cut up large inputs, which the shared suite's sizes do not reach."""

import importlib

import pytest
import torch

from pdavi_fast import ops, reference
from pdavi_fast.backends import blocks
from tests.support import (
    assert_labels_match_reference,
    assert_matches_reference,
    assert_within,
    labelled_logits,
    ramp,
    two_samples,
)

on_triton = pytest.mark.parametrize("device", ["triton"], indirect=True)
on_cuda = pytest.mark.parametrize("device", ["cuda", "cuda-host"], indirect=True)
on_both = pytest.mark.parametrize("device", ["triton", "cuda", "cuda-host"], indirect=True)


def module(name):
    return importlib.import_module(f"pdavi_fast.backends.triton.{name}")


@on_cuda
@pytest.mark.parametrize("shape", [(16_500, 131), pytest.param((8200, 2049), marks=pytest.mark.slow)], ids=str)
def test_cross_entropy_of_more_rows_than_threads(device, shape):
    call = lambda f, *batch: f.cross_entropy_entropy(*batch, entropy_weight=0.1)  # noqa: E731
    assert_matches_reference(call, labelled_logits(*shape), device)


@on_both
@pytest.mark.parametrize("order", ["rising", "falling", "ties", "masked"])
def test_the_peak_may_move_along_a_wide_row(device, order):
    logits = torch.randn(2, 9001)
    logits[:, 4000:] += {"rising": 9, "falling": -9}.get(order, 0)
    if order == "ties":
        logits[:, [3, 5000, 9000]] = 20
    if order == "masked":
        logits[:, :5000] = -torch.inf

    def call(f, logits, target):
        smoothing = 0.0 if order == "masked" else 0.1
        options = {"class_weight": ramp(logits), "entropy_weight": 0.5, "label_smoothing": smoothing}
        return f.cross_entropy_entropy(logits, target, reduction="none", **options)

    assert_matches_reference(call, [logits, torch.tensor([5000, 8999])], device)


@on_both
@pytest.mark.parametrize("shape", [(270, 3), (3, 270)], ids=str)
def test_js_gradients_summed_in_pieces(device, shape):
    inputs = [torch.randn(rows, 35) for rows in shape]
    assert_matches_reference(lambda f, x, centers: f.js_divergence(x, centers), inputs, device, value_floor=3e-6)


@on_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_js_register_tiles(device, dtype):
    inputs = [torch.randn(1030, 19), torch.randn(490, 19)]
    assert_matches_reference(lambda f, x, centers: f.js_divergence(x, centers), inputs, device, dtype)


@on_cuda
def test_js_backward_blocks_take_several_tiles_of_rows(device):
    inputs = [torch.randn(70, 8200), torch.randn(9, 8200)]
    assert_matches_reference(lambda f, x, centers: f.js_divergence(x, centers), inputs, device)


@on_triton
def test_pseudo_label_over_several_blocks(device, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 200)
    monkeypatch.setattr(blocks, "ACCELERATOR_BLOCK_ELEMENTS", 200)
    assert_labels_match_reference(torch.randn(45, 7), torch.randn(3, 7), device, temperature=0.1)


@on_cuda
def test_pseudo_label_of_more_than_a_block_of_scratch(device):
    x, centers = torch.randn(2, 4100).repeat(2060, 1), torch.randn(2, 4100)
    x[-1] = centers[1]
    labels, confidence, mass = ops.pseudo_label(x.to(device), centers.to(device), temperature=0.1)
    divergence = reference.js_divergence(x[[0, 1, -1]].double(), centers.double())
    expected = reference.label_by_divergence(torch.cat([divergence[:2].repeat(2060, 1)[:-1], divergence[2:]]), 0.1, 0.0)
    assert torch.equal(labels.cpu(), expected[0])
    assert_within(confidence, expected[1], 1e-5)
    assert_within(mass, expected[2], 1e-5)


@on_cuda
def test_gaussian_blocks_take_several_tiles(device):
    assert_matches_reference(lambda f, x: f.gaussian_kernel(x), [torch.randn(270, 5)], device)
    assert_matches_reference(lambda f, x, y: f.gaussian_kernel(x, y), two_samples(6, 270, 270), device)
