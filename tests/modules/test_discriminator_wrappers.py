"""Adversarial losses with parametrised, hooked, quantised, scripted, traced and compiled discriminators."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import pdavi_fast as pf
from pdavi_fast.adaptation import cdan, mdd
from tests.support import assert_all_within, assert_within, compiling_allowed, evaluate, leaves, two_samples

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")

CLASS_COUNT, WIDTH = 3, 4
INPUT_WIDTH = CLASS_COUNT * WIDTH


def build_discriminator(first_layer=None, container=nn.Sequential):
    first_layer = nn.Linear(INPUT_WIDTH, 6) if first_layer is None else first_layer
    return container(first_layer, nn.Tanh(), nn.Linear(6, 1), nn.Sigmoid())


def make_cdan_inputs():
    return [torch.randn(5, width) for width in (CLASS_COUNT, WIDTH, CLASS_COUNT, WIDTH)]


def build_cdan_loss(discriminator):
    loss = pf.ConditionalDomainAdversarialLoss(discriminator)
    loss.grl = nn.Identity()
    return loss


def compute_expected_cdan_loss(discriminator, g_s, f_s, g_t, f_t):
    probabilities = torch.cat([g_s, g_t]).detach().softmax(1)
    outer_product = torch.einsum("nc,nd->ncd", probabilities, torch.cat([f_s, f_t])).flatten(1)
    source, target = discriminator(outer_product).chunk(2)
    return -torch.cat([source, 1 - target]).log().mean()


class AccessCounter(nn.Module):
    """A parametrisation whose result differs on every access."""

    access_count = 0

    def forward(self, weight):
        self.access_count += 1
        return weight / self.access_count


class DoubledCall:
    def __call__(self, input):
        return super().__call__(2 * input)


class DoubledLinear(DoubledCall, nn.Linear):
    pass


class DoubledSequential(DoubledCall, nn.Sequential):
    pass


class RoundedWeight(nn.Parameter):
    """Overrides `F.linear`, as the weights of quantisation libraries do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                args = (args[0], args[1].round(decimals=1), *args[2:])
            return func(*args, **(kwargs or {}))


def replace_weight(layer, convert):
    layer.weight = convert(layer.weight.detach())
    return layer


def apply_unconverged_spectral_norm(layer):
    nn.init.normal_(parametrizations.spectral_norm(layer).parametrizations.weight.original)
    return layer


FIRST_LAYERS = {
    "spectral norm": apply_unconverged_spectral_norm,
    "spectral norm hook": nn.utils.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "stateful weight": lambda layer: parametrize.register_parametrization(layer, "weight", AccessCounter()),
    "stateful bias": lambda layer: parametrize.register_parametrization(layer, "bias", AccessCounter()),
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", amount=0.5),
    "lazy": lambda _: nn.LazyLinear(6),
    "quantised": lambda layer: torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0],
    "tensor subclass": lambda layer: replace_weight(layer, RoundedWeight),
    "overridden __call__": lambda _: DoubledLinear(INPUT_WIDTH, 6),
    "scripted": torch.jit.script,
}


def assert_cdan_matches_formula(build):
    """Compare two consecutive steps, so that a side effect that occurs too often or too rarely is detected."""
    inputs, results = leaves(make_cdan_inputs()), []
    for compute_loss in (lambda network, *args: build_cdan_loss(network)(*args), compute_expected_cdan_loss):
        torch.manual_seed(1)
        discriminator = build()
        losses = torch.stack([compute_loss(discriminator, *inputs) for _ in range(2)])
        variables = [*inputs[1::2], *discriminator.parameters()]
        gradients = torch.autograd.grad(losses.sum(), variables, materialize_grads=True)
        results.append([losses, *(gradient.to_dense() for gradient in gradients)])
    assert_all_within(*results, 1e-5)


@pytest.mark.parametrize("convert", FIRST_LAYERS.values(), ids=FIRST_LAYERS)
def test_cdan_with_modified_first_layer_matches_formula(convert):
    assert_cdan_matches_formula(lambda: build_discriminator(convert(nn.Linear(INPUT_WIDTH, 6))))


@torch.no_grad()
def test_cdan_with_sparse_weight_matches_formula():
    inputs, network = make_cdan_inputs(), build_discriminator()
    expected = compute_expected_cdan_loss(network, *inputs)
    replace_weight(network[0], lambda weight: nn.Parameter(weight.to_sparse_csr()))
    assert_within(build_cdan_loss(network)(*inputs), expected, 1e-5)


def test_cdan_with_overridden_container_call_matches_formula():
    assert_cdan_matches_formula(lambda: build_discriminator(container=DoubledSequential))


def test_cdan_runs_global_hooks_on_first_layer():
    def double_linear_output(module, inputs, output):
        return 2 * output if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_hook(double_linear_output):
        assert_cdan_matches_formula(build_discriminator)


def test_cdan_accepts_function_as_discriminator():
    inputs, network = make_cdan_inputs(), build_discriminator()
    assert_within(build_cdan_loss(network.forward)(*inputs), compute_expected_cdan_loss(network, *inputs), 1e-5)


def test_cdan_fuses_plain_first_layer_in_eager_mode_and_in_export():
    loss, inputs = build_cdan_loss(pf.DomainDiscriminator(INPUT_WIDTH, 6)), leaves(make_cdan_inputs())
    with mock.patch.object(cdan, "compute_outer_product", side_effect=AssertionError):
        loss(*inputs)
        assert "pdavi_fast.bilinear" in str(torch.export.export(loss, tuple(inputs)).graph)


def compile_in_place(network, example):
    network.compile(backend="aot_eager")
    return network


CONVERTERS = {
    "script": lambda network, example: torch.jit.script(network),
    "trace": torch.jit.trace,
    "fx": lambda network, example: torch.fx.symbolic_trace(network),
    "export": lambda network, example: torch.export.export(network, (example,)).module(),
    "compile": lambda network, example: torch.compile(network, backend="aot_eager"),
    "compile in place": compile_in_place,
}
every_converter = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def call_dann(network, f_s, f_t):
    return pf.DomainAdversarialLoss(network, grl=pf.GradientReverseLayer())(f_s, f_t)


def call_cdan(network, f_s, f_t):
    return build_cdan_loss(network)(f_s[:, -CLASS_COUNT:], f_s[:, :WIDTH], f_t[:, -CLASS_COUNT:], f_t[:, :WIDTH])


def call_iwan(network, f_s, f_t):
    return f_s[:, :1] * pf.ImportanceWeightModule(network).get_importance_weight(torch.cat([f_s, f_t]))[:5] + f_t[:, :1]


@every_converter
@pytest.mark.parametrize(
    ("call", "bias"),
    [
        (call_dann, 30),
        (call_cdan, 0),
        (call_iwan, 0),
        pytest.param(call_dann, 0, marks=pytest.mark.slow),
        pytest.param(call_cdan, 30, marks=pytest.mark.slow),
    ],
)
def test_converted_discriminator_matches_eager(convert, call, bias):
    """A `bias` of 30 saturates the sigmoid. TorchScript optimises a graph on its third call."""
    torch.compiler.reset()
    network = build_discriminator()
    nn.init.constant_(network[2].bias, bias)
    converted = convert(copy.deepcopy(network), torch.randn(10, INPUT_WIDTH))
    for step in range(4):
        inputs = leaves(two_samples(5, 5, INPUT_WIDTH))
        expected = evaluate(lambda *features: call(network, *features), inputs)
        with compiling_allowed(step == 0):
            actual = evaluate(lambda *features: call(converted, *features), inputs)
        assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-5)


@pytest.mark.parametrize("call", [call_dann, call_cdan])
def test_compiled_loss_with_scripted_discriminator_matches_eager(call):
    torch.compiler.reset()
    network, inputs = build_discriminator(), two_samples(5, 5, INPUT_WIDTH)
    nn.init.constant_(network[2].bias, 30)
    actual = torch.compile(call, backend="aot_eager")(torch.jit.script(network), *inputs)
    assert_within(actual, call(network, *inputs), 1e-5)


@every_converter
def test_mdd_with_converted_adversarial_head_matches_eager(convert):
    torch.compiler.reset()
    classifier = mdd.ImageClassifier(nn.Linear(3, 4), num_classes=2, bottleneck_dim=4, width=4)
    classifier.bottleneck.eval(), classifier.head.eval(), classifier.adv_head.eval()
    classifier.grl_layer.iter_num = 1000

    def compute_loss(x_s, x_t):
        return pf.ClassificationMarginDisparityDiscrepancy()(*classifier(x_s), *classifier(x_t))

    inputs = leaves(two_samples(5, 5, 3))
    expected = evaluate(compute_loss, inputs)
    classifier.adv_head = convert(classifier.adv_head, torch.randn(5, 4))
    actual = evaluate(compute_loss, inputs)
    assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-5)
