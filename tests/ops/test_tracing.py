"""The operations under torch.compile, export and the other tracers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pdavi_fast import cross_entropy_entropy, gaussian_kernel, mmd, pseudo_label
from pdavi_fast.ops import reverse_gradient
from tests.support import (
    DIFFERENTIABLE,
    EXAMPLES,
    assert_all_within,
    compiling_allowed,
    deterministic,
    evaluate,
    leaves,
)

CPU = torch.device("cpu")


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "pdavi_fast":
            self.calls.setdefault(func, args)
        return func(*args, **(kwargs or {}))


def record_operator_calls(name, device):
    inputs = EXAMPLES[name].on(device)
    with Recorder() as recorder:
        evaluate(EXAMPLES[name], inputs)
    return recorder


def opcheck(name, device, **options):
    for operator, arguments in record_operator_calls(name, device).calls.items():
        if operator.name().endswith(("_backward", "_gradients")):  # these are never differentiated
            arguments = tuple(value.detach() if isinstance(value, torch.Tensor) else value for value in arguments)
        with deterministic():
            results = torch.library.opcheck(operator, arguments, **options)
        assert set(results.values()) == {"SUCCESS"}


def assert_same_results(function, original, inputs):
    for actual, expected in zip(evaluate(function, inputs), evaluate(original, inputs), strict=True):
        assert_all_within(actual, expected, 1e-5)


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def test_the_examples_reach_every_operator():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pdavi_fast::")}
    reached = {operator.name() for name in EXAMPLES for operator in record_operator_calls(name, CPU).calls}
    module_operators = [
        "reverse_gradient",
        "bilinear",
        "bilinear_backward",
        "correlation_alignment",
        "spectral_penalty",
    ]
    released_operators = ["gaussian_kernel", "mmd", "mmd.pooled", "kernel_product", "kernel_forms", "mmd_test"]
    released_operators.append("cross_entropy_entropy")
    assert reached == registered - {f"pdavi_fast::{name}" for name in module_operators + released_operators}


def test_a_traced_backward_pass_leaves_an_eager_forward_pass_its_stored_gradient():
    example = EXAMPLES["cross_entropy_entropy"]
    inputs = example.on(CPU)
    loss = example(*inputs)
    with Recorder() as recorder:
        traced = torch.autograd.grad(loss, inputs[0], retain_graph=True)
    assert list(recorder.calls) == [torch.ops.pdavi_fast.cross_entropy_entropy_backward.default]
    assert_all_within(torch.autograd.grad(loss, inputs[0]), traced, 1e-6)


def test_opcheck_of_reverse_gradient():
    arguments = torch.randn(3, 4, requires_grad=True).T, torch.tensor(0.3)
    assert set(torch.library.opcheck(reverse_gradient._forward_operator.torch_operator, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_opcheck(name):
    opcheck(name, CPU)


@pytest.mark.extensive
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_back_end_matches_the_schema_and_the_fake_outputs(device, name):
    opcheck(name, device, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_no_value_is_read_on_the_host(name):
    # Tensors on the meta device have no values, so any read raises.
    inputs = EXAMPLES[name].on("meta")
    for actual, expected in zip(
        evaluate(EXAMPLES[name], inputs), evaluate(EXAMPLES[name], EXAMPLES[name].on(CPU)), strict=True
    ):
        assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]


@pytest.mark.parametrize("name", EXAMPLES)
def test_compiles_once_for_all_shapes(name):
    example = EXAMPLES[name]
    compiled = torch.compile(lambda *inputs: example(*inputs), backend="aot_eager", fullgraph=True, dynamic=True)
    for call, shape in enumerate([(7, 5), (12, 6), (33, 20)]):
        with compiling_allowed(call == 0):
            assert_same_results(compiled, example, example.on(CPU, None, *shape))


def test_numbers_that_change_every_step_do_not_recompile():
    def step(x, y, target, value):
        loss = gaussian_kernel(x, sigma=value).sum() + mmd(x, y, sigmas=[value, 2 * value])
        loss = loss + cross_entropy_entropy(x, target, entropy_weight=value)
        return loss + pseudo_label(x, y, temperature=value, threshold=value / 100)[2].square().sum()

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    inputs = leaves([torch.randn(6, 4), torch.randn(5, 4), torch.randint(4, (6,))])
    for call, value in enumerate([1.1, 1.2, 1.3, 1.4]):
        with compiling_allowed(call < 2):  # torch takes a number for a constant until it first changes
            assert_same_results(lambda *t, v=value: compiled(*t, v), lambda *t, v=value: step(*t, v), inputs)


def test_inductor_compiles_all_of_them_in_one_graph():
    inputs = {name: example.on(CPU) for name, example in EXAMPLES.items()}

    def compute_all_outputs(*_):
        outputs = [EXAMPLES[name](*inputs[name]) for name in DIFFERENTIABLE]
        outputs.append(EXAMPLES["pseudo_label"](*inputs["pseudo_label"])[2])
        return torch.cat([output.reshape(-1) for output in outputs])

    flat = [tensor for name in DIFFERENTIABLE for tensor in inputs[name]]
    assert_same_results(torch.compile(compute_all_outputs, fullgraph=True), compute_all_outputs, flat)


@pytest.mark.parametrize("name", ["mmd", "mmd-batched", "pairwise_mmd", "hsic", "cross_entropy_entropy"])
def test_export(name):
    class Model(torch.nn.Module):
        def forward(self, first, second):
            return EXAMPLES[name](first, second)

    exported = torch.export.export(Model(), tuple(EXAMPLES[name].on(CPU))).module()
    assert_same_results(exported, Model(), EXAMPLES[name].on(CPU))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant):
    inputs = EXAMPLES[name].on(CPU)
    expected = torch.autograd.grad(EXAMPLES[name](*inputs).square().sum(), inputs[0])
    torch.utils.checkpoint.checkpoint(EXAMPLES[name], *inputs, use_reentrant=reentrant).square().sum().backward()
    assert_all_within([inputs[0].grad], expected, 1e-6)


def test_a_compiled_mmd_casts_its_gradient_to_half_inputs():
    example = EXAMPLES["mmd"]
    compiled = torch.compile(lambda *inputs: example(*inputs), backend="aot_eager", fullgraph=True)
    assert_same_results(compiled, example, example.on(CPU, torch.bfloat16))
