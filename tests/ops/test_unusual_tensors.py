"""Tensors that are not plain memory, a device with no float64, and arguments in other forms."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pdavi_fast as pf
from pdavi_fast import ops, reference
from pdavi_fast.backends import select_implementation
from pdavi_fast.ops import operator
from tests.support import DIFFERENTIABLE, EXAMPLES, assert_all_within, assert_within, evaluate, leaves, two_samples


def wrap_as_collective_result(tensor):
    """What `all_gather_tensor(...)[2:]` gives: a wrapper with no memory of its own, at an offset."""
    wrapper = AsyncCollectiveTensor(torch.cat([tensor.detach().flatten()] * 2))
    return wrapper[tensor.numel() :].view(tensor.shape)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_tensor_subclass_in_any_argument(name):
    inputs = EXAMPLES[name].on("cpu")
    values, gradients = evaluate(EXAMPLES[name], inputs)
    for index, tensor in enumerate(inputs):
        results = evaluate(EXAMPLES[name], [*inputs[:index], wrap_as_collective_result(tensor), *inputs[index + 1 :]])
        assert_all_within(results[0], values, 1e-6)
        if gradients and index > 0:
            assert_within(results[1][0], gradients[0], 1e-5)


def test_a_dtensor_is_named_or_left_to_torch():
    x, y = two_samples(4, 4, 3)
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        shared, target = (distribute_tensor(t, mesh, [Replicate()]) for t in (y, torch.tensor([0, 1, 2, 0])))
        with pytest.raises(TypeError, match=r"y is a DTensor.*full_tensor"):
            pf.mmd(x, shared)
        assert_within(pf.mmd(x, shared.full_tensor()), pf.mmd(x, y))
        loss = pf.CrossEntropyLoss()
        assert_within(loss(shared, target).full_tensor(), loss(y, target.full_tensor()), 1e-6)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_gradient_penalty_through_abs(name):
    inputs = EXAMPLES[name].on("cpu", torch.float64)

    def compute_penalty_gradient(library):
        value = EXAMPLES[name].call(library, *inputs).abs().sum()
        (gradient,) = torch.autograd.grad(value, inputs[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), inputs[0])

    assert_all_within(compute_penalty_gradient(ops), compute_penalty_gradient(reference), 1e-9)


class NoFloat64(TorchDispatchMode):
    """Refuses float64 as Apple's GPUs do."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(getattr(value, "dtype", None) is torch.float64 for value in tree_leaves(result)):
            raise TypeError(f"{func} made a float64 tensor")
        return result


@pytest.mark.parametrize("dispatched", [False, True])
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_torch_back_end_on_a_device_with_no_float64(name, dispatched, monkeypatch):
    if not dispatched:  # or the mode would see our operator, and nothing inside it
        monkeypatch.setattr(operator, "_len_torch_dispatch_stack", lambda: 0)
    elif name.startswith(("hsic", "cka", "pairwise_mmd")):
        pytest.skip("the operator returns the widest dtype, and the mode is not active inside it")
    inputs = EXAMPLES[name].on("cpu")
    with pf.use_backend("torch"), NoFloat64():
        results = evaluate(EXAMPLES[name], inputs)
    for actual, exact in zip(results, evaluate(EXAMPLES[name], leaves(inputs, dtype=torch.float64)), strict=True):
        assert_all_within(actual, exact, 1e-4)


def test_distant_clusters_with_no_float64(monkeypatch):
    monkeypatch.setattr(operator, "_len_torch_dispatch_stack", lambda: 0)
    inputs = leaves([torch.randn(12, 5) + 1e4 * (torch.arange(12)[:, None] % 2)])
    with pf.use_backend("torch"), NoFloat64():
        results = evaluate(lambda x: pf.gaussian_kernel(x, sigma=2.0), inputs)
    exact = evaluate(lambda x: reference.gaussian_kernel(x, sigma=2.0), leaves(inputs, dtype=torch.float64))
    assert_all_within(results[0] + results[1], exact[0] + exact[1], 1e-5)


@pytest.mark.parametrize("argument", ["sigmas", "alphas"])
@pytest.mark.parametrize("number", [2.0, 2, np.float32(2), np.int64(2)])
def test_one_number_equals_a_list_of_one(argument, number):
    x, y = two_samples(5, 6, 3)
    assert pf.mmd(x, y, **{argument: number}) == pf.mmd(x, y, **{argument: [2.0]})


@pytest.mark.parametrize("weights", [[1, -0.5, 1], [-1, -1, -1], [0, 0, 0]])
def test_invalid_mmd_weights_give_nan_on_a_gpu(device, weights, monkeypatch):
    x, y = (side.to(device) for side in two_samples(3, 4, 5))
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False)
        assert pf.mmd(x, y, x_weight=x.new_tensor(weights)).isnan()
        assert pf.mmd(x, y, x_weight=x.new_tensor([1, 0, 1])) > 0


@pytest.mark.parametrize("bad", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("none", 0.1)])
def test_an_ignored_row_may_hold_anything(device, bad, reduction, smoothing):
    assert_ignored_rows_do_not_count(device, 5, bad, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("bad", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize("rows", [5, 200])
def test_an_ignored_row_may_hold_anything_in_a_small_batch(bad, rows):
    assert_ignored_rows_do_not_count("cpu", rows, bad)
    assert_ignored_rows_do_not_count("cpu", rows, bad, create_graph=True)


def assert_ignored_rows_do_not_count(device, rows, bad, create_graph=False, **options):
    clean, target = torch.randn(rows, 19), torch.randint(3, 19, (rows,))
    corrupted = clean.clone()
    corrupted[1] = corrupted[3, 7] = bad
    target[1] = target[3] = 2
    loss = pf.CrossEntropyLoss(ignore_index=np.int64(2), **options)
    actual = evaluate(loss, leaves([corrupted, target], device), create_graph=create_graph)
    exact = evaluate(torch.nn.CrossEntropyLoss(ignore_index=2, **options), leaves([clean, target]))
    assert_all_within(actual[0] + actual[1], exact[0] + exact[1], 1e-5)
    assert (actual[1][0][[1, 3]] == 0).all()


@pytest.mark.parametrize(("rows", "fused"), [(36, False), (1000, True)])
def test_small_cross_entropies_go_to_torch_s_kernel(rows, fused, monkeypatch):
    selected = []
    monkeypatch.setattr(
        operator, "select_implementation", lambda name, call: selected.append(name) or select_implementation(name, call)
    )
    logits, target = torch.randn(rows, 345).bfloat16(), torch.randint(345, (rows,))
    loss = pf.CrossEntropyLoss()(logits, target)
    assert bool(selected) == fused
    assert loss.dtype is torch.float32
    assert_within(loss, torch.nn.functional.cross_entropy(logits.double(), target), 1e-6)
