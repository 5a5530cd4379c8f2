"""CDAN on each of its routes, against its formula on the outer product."""

import copy
import mmap

import pytest
import torch
from torch import nn

import pdavi_fast as pf
from pdavi_fast.ops import bilinear, products
from tests.ops.test_transforms import TRANSFORMS
from tests.support import assert_all_within, assert_same_bits, assert_within, evaluate, leaves


def outer(features, probabilities):
    return torch.einsum("nc,nd->ncd", probabilities, features).flatten(1)


def layer_and_formula(probabilities):
    def formula(features, weight):
        return outer(features, probabilities.to(features)) @ weight.T

    return lambda features, weight: bilinear.bilinear(features, probabilities, weight), formula


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("width", [40, 70], ids=["outer product", "blocks of scores"])
def test_the_first_layer(monkeypatch, width, dtype):
    monkeypatch.setattr(bilinear, "_CPU_BLOCK_ELEMENTS", 20 * 3 * width)  # 50 outputs in blocks of 20, 20 and 10
    monkeypatch.setattr(products, "_MMAP_THRESHOLD_BYTES", 1)
    layer, formula = layer_and_formula(torch.randn(37, 3).softmax(1))
    inputs = leaves([torch.randn(37, width), torch.randn(50, 3 * width)], dtype=dtype)
    actual, expected = evaluate(layer, inputs), evaluate(formula, leaves(inputs, dtype=torch.float64))
    assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-6 if dtype is torch.float32 else 1e-2)


@pytest.mark.parametrize("transform", [*TRANSFORMS, "vmap"])
def test_the_first_layer_under_torch_func(transform):
    def batched(function, at):
        return [torch.func.vmap(function, (0, None))(torch.stack([at[0], at[0].cos()]), at[1])]

    functions = layer_and_formula(torch.randn(5, 3).double().softmax(1))
    inputs = [torch.randn(5, 4).double(), torch.randn(2, 12).double()]
    assert_all_within(*(TRANSFORMS.get(transform, batched)(function, inputs) for function in functions), 1e-9)


@pytest.mark.parametrize("entropy_conditioning", [False, True])
@pytest.mark.parametrize("route", ["first layer", "hooked", "frozen", "randomized"])
def test_the_loss(route, entropy_conditioning):
    network = pf.DomainDiscriminator(5 * 7, 6).double().requires_grad_(route != "frozen")
    loss = pf.ConditionalDomainAdversarialLoss(network, entropy_conditioning, route == "randomized", 5, 7, 35).double()
    loss.grl.iter_num = 10**6
    if route == "hooked":
        network[0].register_forward_hook(lambda layer, inputs, output: output.tanh())
    f, g = torch.randn(10, 7).double().requires_grad_(), torch.randn(10, 5).double()
    p = g.softmax(1)
    source = network((f @ loss.map.Rf) * (p @ loss.map.Rg) / 35**0.5 if route == "randomized" else outer(f, p))[:, 0]
    weights = 1 + entropy_conditioning * (p * p.log()).sum(1).exp()
    expected = -(torch.cat([source[:6], 1 - source[6:]]).log() * weights).sum() / weights.sum()
    actual = loss(g[:6], f[:6], g[6:], f[6:])
    assert_within(actual, expected, 1e-9)
    learned = [] if route == "frozen" else [network[0].weight]
    ours, exact = (torch.autograd.grad(value, [f, *learned]) for value in (actual, expected))
    assert_all_within(ours, [-exact[0], *exact[1:]], 1e-9)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="Linux only")
def test_a_gradients_pages_are_used_again_only_once_nothing_holds_them(monkeypatch):
    monkeypatch.setattr(products, "_MMAP_THRESHOLD_BYTES", 1)
    like = torch.empty(64, 64)
    held = products.allocate_on_huge_pages(like).fill_(1).detach()[0]
    address, second = held.data_ptr(), products.allocate_on_huge_pages(like).fill_(2)
    assert held.eq(1).all()
    del held
    assert products.allocate_on_huge_pages(like).data_ptr() == address != second.data_ptr()


def randomized():
    network = pf.DomainDiscriminator(8, 4)
    return pf.ConditionalDomainAdversarialLoss(
        network, randomized=True, num_classes=3, features_dim=5, randomized_dim=8
    )


def test_the_random_maps_and_the_step_survive_a_format_with_no_metadata():
    saved, loaded = randomized(), randomized()
    saved.grl.iter_num = 500
    loaded.load_state_dict(dict(saved.state_dict()))
    assert_same_bits([loaded.map.Rf, loaded.map.Rg], [saved.map.Rf, saved.map.Rg])
    assert loaded.grl.iter_num == 500


def test_tllibs_checkpoint_loads_with_a_warning_that_it_lacks_the_maps():
    model = nn.ModuleDict({"loss": randomized()})
    maps, state = copy.deepcopy(model.loss.map.state_dict()), model.state_dict()
    del state["loss.grl.steps"], state["loss.map.Rf"]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)
    del state["loss.map.Rg"]
    with pytest.warns(UserWarning, match="lacks loss.map.Rf"):
        model.load_state_dict(state)
    assert_same_bits(model.loss.map.state_dict(), maps)
