"""Gradient reversal, the discriminator and the adversarial loss where dalib 0.2 is no oracle."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pdavi_fast import DomainAdversarialLoss, DomainDiscriminator, GradientReverseLayer, WarmStartGradientReverseLayer
from tests.support import assert_all_within, assert_same_bits, assert_within, evaluate, leaves, two_samples, weights


def slope(layer):
    x = torch.ones((), requires_grad=True)
    return torch.autograd.grad(layer(x), x)[0]


def test_warm_start_at_step_1000():
    layer = WarmStartGradientReverseLayer()
    assert slope(layer) == 0
    for _ in range(1000):
        layer.step()
    assert_within(slope(layer), -0.4621172, absolute=1e-7)
    assert layer.bfloat16().iter_num == 1000


def test_warm_start_goes_on_from_its_checkpoint():
    saved, loaded = (WarmStartGradientReverseLayer(max_iters=10, auto_step=True) for _ in range(2))
    for _ in range(7):
        slope(saved)
    loaded.load_state_dict(saved.state_dict())
    loaded.load_state_dict({})  # dalib's and TLlib's
    assert slope(loaded) == slope(saved) != 0


@pytest.mark.parametrize("compiled", [False, True])
def test_each_call_keeps_the_coefficient_of_its_own_step(compiled):
    torch.compiler.reset()
    layer, x = WarmStartGradientReverseLayer(max_iters=1), torch.ones(3, requires_grad=True)
    call, total = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer, 0
    for value in x:
        total = total + call(value.clone())
        layer.step()
    total.backward()
    assert_within(x.grad, [0, -math.tanh(0.5), -math.tanh(1)], 1e-6)


def test_reversal_may_be_followed_in_place_and_differentiated_twice():
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(GradientReverseLayer()(x).relu_().pow(3).sum(), x, create_graph=True)
    assert x.tolist() == [-1, 2]
    assert gradient.tolist() == [0, -12]
    assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == [0, 12]


def their_discriminator(layout, batch_norm):
    """A network with the layers and checkpoint keys of that release."""
    after = [lambda: nn.BatchNorm1d(8), nn.ReLU] if batch_norm else [nn.ReLU, nn.Dropout]
    hidden = [nn.Linear(5, 8), *(make() for make in after), nn.Linear(8, 8), *(make() for make in after)]
    last = {
        "dalib 0.3": [nn.Linear(8, 1), nn.Sigmoid()],
        "TLlib": [nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())],
        "TLlib without sigmoid": [nn.Linear(8, 2)],
    }
    return nn.Sequential(*hidden, *last[layout])


@pytest.mark.parametrize("layout", ["dalib 0.3", "TLlib", "TLlib without sigmoid"])
@pytest.mark.parametrize("batch_norm", [True, False])
def test_discriminator_loads_checkpoints_strictly(layout, batch_norm):
    theirs, x = their_discriminator(layout, batch_norm), torch.randn(6, 5)
    theirs(x)  # moves the running statistics
    mine = DomainDiscriminator(5, 8, batch_norm, sigmoid="without" not in layout)
    saved = theirs.state_dict(prefix="net.")
    keys = list(saved)
    nn.ModuleDict({"net": mine}).load_state_dict(saved)
    assert list(saved) == keys
    assert_same_bits(mine.eval()(x), theirs.eval()(x))
    if layout != "dalib 0.3":
        assert list(mine.state_dict()) == list(theirs.state_dict())


def test_discriminator_refuses_a_wrong_checkpoint():
    mine = DomainDiscriminator(5, 8)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*layer4"):
        mine.load_state_dict({**mine.state_dict(), "layer4.weight": torch.ones(1)})
    with pytest.raises(RuntimeError, match="Missing key"):
        mine.load_state_dict(DomainDiscriminator(5, 8, batch_norm=False).state_dict())


def test_get_parameters():
    network = DomainDiscriminator(5, 8)
    (group,) = network.get_parameters()
    assert {**group, "params": list(group["params"])} == {"params": list(network.parameters()), "lr": 1.0}


def pass_through_discriminator():
    """Our discriminator, set to give its one positive feature as the logit."""
    network = DomainDiscriminator(1, 1, batch_norm=False).eval()
    for name, parameter in network.named_parameters():
        nn.init.constant_(parameter, float(name.endswith("weight")))
    return network


class Flattened(nn.Module):
    def forward(self, x):
        return x.sigmoid().view(-1)


@pytest.mark.parametrize("build", [pass_through_discriminator, nn.Sigmoid, Flattened])
@pytest.mark.parametrize(("logit", "dtype"), [(17, torch.float32), (6.5, torch.bfloat16), (500, torch.float16)])
def test_saturated_discriminator_keeps_its_loss_and_gradient(build, logit, dtype):
    loss = DomainAdversarialLoss(build().to(dtype), grl=GradientReverseLayer())
    f_s, f_t = leaves([torch.tensor([[1.0]]), torch.tensor([[float(logit)]])], dtype=dtype)
    row = 2 * loss(f_s, f_t, w_s=torch.zeros(1))
    assert row.dtype == torch.float32
    assert_within(row, logit + math.log1p(math.exp(-logit)), 1e-6)
    assert_within(torch.autograd.grad(row, f_t)[0], [[-1]], 2e-3)


@pytest.mark.parametrize(
    "squash",
    [lambda z: (z.tanh() + 1) / 2, lambda z: 1 - z.sigmoid(), lambda z: z.detach().sigmoid().mul_(0.5) + 0 * z],
    ids=["tanh", "complement", "scaled"],
)
def test_any_discriminator_of_probabilities(squash):
    def expected(f_s, f_t):
        return -0.5 * (squash(f_s).log().mean() + (1 - squash(f_t)).log().mean())

    inputs = leaves(two_samples(5, 3, 1), dtype=torch.float64)
    loss = DomainAdversarialLoss(squash, grl=nn.Identity())
    for results in zip(evaluate(loss, inputs), evaluate(expected, inputs), strict=True):
        assert_all_within(*results, 1e-9)


def test_sigmoid_changed_in_place_is_taken_as_changed():
    loss = DomainAdversarialLoss(lambda z: z.sigmoid().mul_(0.5))
    assert_within(loss(torch.zeros(1, 1), torch.zeros(1, 1)), -0.5 * math.log(0.25 * 0.75), 1e-6)


def hooked(z):
    p = z.sigmoid()
    p.register_hook(lambda grad: 2 * grad)
    return p


@pytest.mark.parametrize(
    ("network", "factor"), [(hooked, 2), (lambda z: checkpoint(torch.sigmoid, z, use_reentrant=True), 1)]
)
def test_gradient_passes_through_what_is_attached_to_the_sigmoid(network, factor):
    f_s, f_t = leaves([torch.zeros(1, 1), torch.zeros(1, 1)])
    DomainAdversarialLoss(network, grl=nn.Identity())(f_s, f_t).backward()
    assert_within(f_t.grad, [[factor / 4]], 1e-6)


def test_logits_given_as_probabilities_give_nan():
    assert DomainAdversarialLoss(nn.Identity())(torch.tensor([[1.5]]), torch.tensor([[0.5]])).isnan()


@pytest.mark.parametrize("sigmoid", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unequal_weighted_batches(sigmoid, dtype):
    network = DomainDiscriminator(4, 8, sigmoid=sigmoid).to(dtype)
    loss = DomainAdversarialLoss(network, sigmoid=sigmoid)
    f_s, f_t, w_s, w_t = leaves([*two_samples(32, 20, 4), weights(32), weights(20)], dtype=dtype)
    output = network(torch.cat([f_s, f_t]))
    p_s, p_t = (output[:, 0] if sigmoid else output.softmax(1)[:, 1]).split([32, 20])
    expected = -0.5 * ((w_s * p_s.log()).mean() + (w_t * (1 - p_t).log()).mean())
    if not sigmoid:
        expected = -torch.cat([w_s * p_s.log(), w_t * (1 - p_t).log()]).mean()
    for value in (loss(f_s, f_t, w_s, w_t), loss(f_s, f_t, w_s[:, None], w_t[:, None].double())):
        assert value.dtype == dtype
        assert_within(value, expected, 1e-6)
    accuracy = 50 * ((p_s >= 0.5).float().mean() + (p_t < 0.5).float().mean())
    if not sigmoid:
        accuracy = 100 * torch.cat([p_s >= 0.5, p_t < 0.5]).float().mean()
    assert_within(loss.domain_discriminator_accuracy, accuracy, 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_two_logits_are_cross_entropy_over_all_rows(reduction):
    f_s, f_t = (30 * side for side in two_samples(4, 4, 2))
    expected = F.cross_entropy(torch.cat([f_s, f_t]), torch.tensor([1] * 4 + [0] * 4), reduction=reduction)
    assert_within(DomainAdversarialLoss(nn.Identity(), reduction, sigmoid=False)(f_s, f_t), expected, 1e-6)


def test_discriminator_hooks_run():
    network, seen = DomainDiscriminator(3, 4), []
    network.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    DomainAdversarialLoss(network)(*two_samples(4, 3, 3))
    assert seen == [(7, 1)]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"reduction": "average"}, {}, "reduction must be one of"),
        ({"reduction": "none"}, {}, "f_s has 4 rows and f_t has 3"),
        ({"sigmoid": False}, {}, r"domain_discriminator must give shape \(7, 2\)"),
        ({}, {"w_t": torch.ones(4)}, r"w_t must have shape \(3,\)"),
        ({}, {"f_t": torch.ones(3, 5)}, "rows of f_t"),
        ({}, {"f_s": torch.ones(0, 2)}, "f_s must have shape"),
    ],
)
def test_mistakes_are_named(options, arguments, message):
    valid = {"f_s": torch.randn(4, 2), "f_t": torch.randn(3, 2)}
    with pytest.raises(ValueError, match=message):
        DomainAdversarialLoss(DomainDiscriminator(2, 4), **options)(**{**valid, **arguments})
