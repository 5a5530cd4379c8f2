"""Programs saved by torch.export, by this release and by earlier ones, and exports to ONNX."""

import subprocess
import sys

import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import pdavi_fast as pf
from tests.support import assert_all_within, assert_within, evaluate, leaves

OPERATORS = torch.ops.pdavi_fast
# The operators that a program exported with 0.1.0 or 0.2.0 can name.
RELEASED_SCHEMAS = [
    "entropy(Tensor probabilities) -> Tensor",
    "gaussian_kernel(Tensor x, Tensor? y, Tensor scale, bool relative) -> (Tensor, Tensor)",
    "js_divergence(Tensor x, Tensor centers, bool from_logits) -> Tensor",
    "pseudo_label(Tensor x, Tensor centers, Tensor temperature, Tensor threshold) -> (Tensor, Tensor, Tensor)",
    "reverse_gradient(Tensor input, Tensor coeff) -> (Tensor, Tensor)",
    "mmd(Tensor x, Tensor y, Tensor? x_weight, Tensor? y_weight, Tensor scales, bool[] relative, SymInt[] widths, "
    "int[] counts, bool unbiased, Scalar offset, bool with_gradient) -> (Tensor, Tensor, Tensor, Tensor)",
    "cross_entropy_entropy(Tensor logits, Tensor target, Tensor? class_weight, Tensor? sample_weight, "
    "Tensor entropy_weight, int ignore_index, float label_smoothing, int reduction) -> (Tensor, Tensor)",
    "cross_entropy_entropy.one_pass(Tensor logits, Tensor target, Tensor? class_weight, Tensor? sample_weight, "
    "Tensor entropy_weight, int ignore_index, Scalar label_smoothing, int reduction, bool with_gradient) "
    "-> (Tensor, Tensor, Tensor)",
    "mmd.pooled(Tensor x, Tensor y, Tensor? x_weight, Tensor? y_weight, Tensor scales, bool[] relative, "
    "SymInt[] widths, SymInt[] counts, bool unbiased, Scalar offset, bool with_gradient) -> (Tensor, Tensor, Tensor)",
    "kernel_product(Tensor x, Tensor y, Tensor values, Tensor scales, bool[] relative) -> (Tensor, Tensor)",
    "kernel_forms(Tensor x, Tensor y, Tensor values, Scalar center, Tensor scales, bool[] relative, SymInt[] widths, "
    "SymInt[] counts, bool biased, SymInt[] band) -> (Tensor, Tensor)",
    "mmd_test(Tensor x, Tensor y, Tensor scales, bool of_median, int permutations, Tensor seed) -> (Tensor, Tensor)",
    "median_distance(Tensor x, Tensor? y) -> Tensor",
]


@pytest.mark.parametrize("schema", RELEASED_SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_a_released_schema_never_changes(schema):
    name, _, overload = schema.partition("(")[0].partition(".")
    assert str(getattr(getattr(OPERATORS, name), overload or "default")._schema) == f"pdavi_fast::{schema}"


class ReleasedLoss(nn.Module):
    """The operators that 0.1.0 and 0.2.0 exported for `as_called`, from inputs that required no gradient."""

    def forward(self, x, y, target):
        one = x.new_ones((), dtype=torch.float64)
        value, _, _, _ = OPERATORS.mmd.default(x, y, None, None, one[None], [True], [4], [1], False, 0.0, False)
        loss, _ = OPERATORS.cross_entropy_entropy.default(x, target, None, None, one * 0.3, -100, 0.1, 2)
        pooled, _, _ = OPERATORS.mmd.pooled(x, y, None, None, 2 * one[None], [False], [4], [1], True, 0.0, False)
        kernel, _ = OPERATORS.gaussian_kernel.default(x, y, one, True)
        product, _ = OPERATORS.kernel_product.default(x, y, y, one[None], [True])
        columns = torch.cat([x.new_full((6, 1), 1 / 6), y.new_full((5, 1), -1 / 5)])
        forms, _ = OPERATORS.kernel_forms.default(x, y, columns, 0.0, one[None], [True], [4], [1], True, [0, 11])
        statistic, _ = OPERATORS.mmd_test.default(x.detach(), y.detach(), one[None], False, 3, target[0])
        return value + loss + pooled + kernel.mean() + product.mean() + forms.sum() + statistic


def compute_current_loss(x, y, target):
    total = pf.mmd(x, y, alphas=1.0) + pf.cross_entropy_entropy(x, target, entropy_weight=0.3, label_smoothing=0.1)
    total = total + pf.mmd(x, y, sigmas=2.0, unbiased=True) + pf.gaussian_kernel(x, y).mean()
    total = (
        total
        + pf.kernel_product(x, y, y).mean()
        + pf.class_mmd(x, y, torch.ones(6, 1), torch.ones(5, 1), alphas=1.0).sum()
    )
    return total + pf.mmd_test(x, y, sigmas=1.0, permutations=3).statistic


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "loss.pt2"
    inputs = torch.randn(6, 4), torch.randn(5, 4) + 1, torch.randint(4, (6,))
    torch.export.save(torch.export.export(ReleasedLoss(), inputs), path)
    return path, inputs


def test_a_program_in_the_released_operators_gives_the_same_values_and_gradients(saved):
    path, inputs = saved
    program = torch.export.load(path).module()
    for loaded, called in zip(
        evaluate(program, leaves(inputs)), evaluate(compute_current_loss, leaves(inputs)), strict=True
    ):
        assert_all_within(loaded, called, 1e-6)


def test_program_with_kernel_families_can_be_saved_and_loaded(tmp_path):
    class Loss(nn.Module):
        def forward(self, x, y, groups):
            by_group = pf.pairwise_mmd(x, groups, group_count=2, kernel="imq").sum()
            return by_group + pf.cka(x, y, kernel="laplace") + pf.mmd(torch.stack([x, -x]), y, kernel="energy").sum()

    inputs = torch.randn(6, 4), torch.randn(6, 4), torch.arange(6) % 2
    torch.export.save(torch.export.export(Loss(), inputs), tmp_path / "loss.pt2")
    program = torch.export.load(tmp_path / "loss.pt2").module()
    for actual, expected in zip(evaluate(program, leaves(inputs)), evaluate(Loss(), leaves(inputs)), strict=True):
        assert_all_within(actual, expected, 1e-5)


@pytest.mark.parametrize("imports", ["pdavi_fast, torch", "torch, pdavi_fast"])
def test_a_saved_program_loads_after_a_plain_import(saved, imports):
    path, inputs = saved
    script = f"import {imports}; p = torch.export.load({str(path)!r}); print(float(p.module()(*p.example_inputs[0])))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(float(compute_current_loss(*inputs)))


def test_a_plain_import_registers_every_operator():
    listing = "print(sorted(name for name in torch._C._dispatch_get_all_op_names() if 'pdavi_fast' in name))"
    script = f"import torch, pdavi_fast; {listing}; from pdavi_fast import *; {listing}"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    at_first, with_every_module = printed.splitlines()
    assert at_first == with_every_module


def build_reversal_model():
    layers = pf.GradientReverseLayer(), pf.WarmStartGradientReverseLayer(lo=0.25), pf.GradientReverseLayer()
    return nn.Sequential(nn.Linear(4, 3), *layers, nn.ReLU(inplace=True), nn.Linear(3, 2)).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["dynamo", "torchscript", "exported program"])
def test_a_model_with_reversal_layers_exports_to_onnx(route, tmp_path):
    model, x, path = build_reversal_model(), torch.randn(5, 4), str(tmp_path / "model.onnx")
    source = torch.export.export(model, (x,)) if route == "exported program" else model
    torch.onnx.export(source, (x,), path, input_names=["x"], dynamo=route != "torchscript")
    (result,) = ReferenceEvaluator(path).run(None, {"x": x.numpy()})
    assert_within(torch.from_numpy(result), model(x), 1e-6)


def test_an_exported_reversal_layer_still_reverses():
    model, inputs = build_reversal_model(), leaves([torch.randn(5, 4)])
    exported = torch.export.export(model, tuple(inputs)).module()
    for actual, eager in zip(evaluate(exported, inputs), evaluate(model, inputs), strict=True):
        assert_all_within(actual, eager, 1e-6)
