"""Comparing an operation with the float64 reference, and one example call of each for tests that hold for all."""

import contextlib
import importlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

from pdavi_fast import ops, reference
from pdavi_fast.backends import get_backend_name, select_implementation
from pdavi_fast.kernel_spec import KERNEL_FORMULAS

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
HALF_DTYPES = DTYPES[2:]
KERNELS = list(KERNEL_FORMULAS)
BANDWIDTH_KERNELS = [kernel for kernel, formula in KERNEL_FORMULAS.items() if formula.has_bandwidth]

# Relative L2 error. A half dtype is allowed two roundings.
VALUE_BOUND = {torch.float32: 1e-5, torch.float64: 1e-11, torch.bfloat16: 2**-7, torch.float16: 2**-10}
GRADIENT_BOUND = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 2**-6, torch.float16: 2**-9}
JS_BOUND = {**dict.fromkeys(DTYPES, 3e-6), torch.float64: 1e-12}  # absolute

# Scales at which the exact gradient of normalised weights overflows the dtype.
TINY_WEIGHT_SCALES = [
    (torch.float32, 2.0**-140),
    (torch.bfloat16, 2.0**-131),
    (torch.float16, 2.0**-23),
    (torch.float64, 2.0**-1070),
]


def short(value):
    """A test id."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).removeprefix("torch.")


def is_interpreted(device):
    """Whether a GPU back end is being run on the CPU."""
    return device.type == "cpu" and get_backend_name(device) in ("triton", "cuda")


@contextlib.contextmanager
def deterministic():
    """torch's deterministic mode, which also fills every `torch.empty` with NaN, so that an unwritten output shows."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def record_backend_calls():
    """Yield a list that receives each call of the pairwise operations, and of `Operator`, to a back end."""
    calls = []

    def select_and_record(name, call):
        calls.append(call)
        return select_implementation(name, call)

    with contextlib.ExitStack() as stack:
        for module in ("operator", "mmd", "hsic"):
            namespace = vars(importlib.import_module(f"pdavi_fast.ops.{module}"))
            stack.enter_context(mock.patch.dict(namespace, select_implementation=select_and_record))
        yield calls


def compiling_allowed(allowed):
    return torch.compiler.set_stance("default" if allowed else "fail_on_recompile")


def assert_within(actual, expected, relative=0.0, absolute=0.0, what="result"):
    """The L2 error, once each element is forgiven `absolute`, is at most `relative` of the expected norm."""
    actual, expected = actual.detach().cpu().double(), torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    assert actual.shape == expected.shape, f"{what} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    error, size = ((actual - expected).abs() - absolute).clamp_min(0).norm(), expected.norm()
    assert error <= relative * size, f"{what} is off by {error:.3g} of {size:.3g}, over {relative:.3g} + {absolute:.3g}"


def assert_all_within(actual, expected, relative=0.0, absolute=0.0, what="result"):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_within(*pair, relative, absolute, f"{what} {index}")


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def leaves(inputs, device=None, dtype=None):
    """`inputs` cut from any graph, moved and cast; those that hold floats require a gradient."""
    return [
        tensor.detach().to(device, dtype).requires_grad_() if tensor.is_floating_point() else tensor.to(device)
        for tensor in inputs
    ]


def upstream(output):
    """A random gradient for `output` that depends on its shape alone, is exact in every dtype and is never near 0."""
    generator = torch.Generator().manual_seed(1)
    sizes = torch.randint(32, 128, output.shape, generator=generator) / 64
    return (sizes * (2 * torch.randint(2, output.shape, generator=generator) - 1)).to(output)


def evaluate(function, inputs, **grad_options):
    """The outputs of `function(*inputs)` as a list, and the gradients of the first under a random upstream gradient."""
    output = function(*inputs)
    if isinstance(output, tuple):
        return list(output), []
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    return [output], list(torch.autograd.grad(output, wanted, upstream(output), **grad_options)) if wanted else []


def assert_matches_reference(call, inputs, device, dtype=None, *, value_floor=0.0, gradient_floor=0.0):
    """`call(ops, *inputs)` is `call(reference, *inputs)` in float64, in values and gradients.

    The floors are absolute errors to forgive, for results that cancel or underflow.
    """
    inputs = leaves(inputs, device, dtype)
    dtype = inputs[0].dtype
    # A GPU may have other kernels for deterministic mode, so there only the property tests turn it on.
    with deterministic() if device.type == "cpu" else contextlib.nullcontext():
        values, gradients = evaluate(lambda *tensors: call(ops, *tensors), inputs)
    exact = evaluate(lambda *tensors: call(reference, *tensors), leaves(inputs, "cpu", torch.float64))
    assert_all_within(values, exact[0], VALUE_BOUND[dtype], value_floor, "output")
    subnormal_step = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    assert_all_within(gradients, exact[1], GRADIENT_BOUND[dtype], gradient_floor + subnormal_step, "gradient")
    return values, exact[0]


def assert_second_derivatives_match(call, inputs, device, dtype=None):
    """Assert that a gradient penalty on `call(ops, *inputs)` has the gradients of the float64 reference."""

    def compute_penalty_gradients(library, tensors):
        # Squaring the output makes the upstream gradient depend on the inputs too.
        gradients = evaluate(lambda *arguments: call(library, *arguments).square(), tensors, create_graph=True)[1]
        penalty = sum(gradient.square().sum() for gradient in gradients)
        return torch.autograd.grad(penalty, [tensor for tensor in tensors if tensor.requires_grad])

    inputs = leaves(inputs, device, dtype)
    expected = compute_penalty_gradients(reference, leaves(inputs, "cpu", torch.float64))
    assert_all_within(compute_penalty_gradients(ops, inputs), expected, GRADIENT_BOUND[inputs[0].dtype])


def assert_labels_match_reference(x, centers, device, temperature=1.0):
    """`pseudo_label` is right, leaving it free to choose among centres that are equally near within the JS bound."""
    x, centers = x.to(device), centers.to(device)
    with deterministic():
        labels, *scores = ops.pseudo_label(x, centers, temperature=temperature)
    divergence = reference.js_divergence(x.cpu().double(), centers.cpu().double())
    bound = JS_BOUND[x.dtype]
    assert_within(divergence.gather(1, labels.cpu()[:, None])[:, 0], divergence.amin(1), absolute=2 * bound)
    expected = reference.label_by_divergence(divergence, temperature, 0.0)[1:]
    assert_all_within(scores, expected, VALUE_BOUND[scores[0].dtype] / min(temperature, 1))


def probabilities(rows, width):
    return torch.randn(rows, width).softmax(1)


def weights(length):
    return torch.rand(length) + 0.25


def ramp(logits):
    """Class weights that are exact in every dtype."""
    return (torch.arange(logits.shape[1], device=logits.device) % 7 + 1).to(logits.dtype) / 4


def two_samples(n, m, width):
    """Rows from two distributions, so that their MMD is no rounding error."""
    return [torch.randn(n, width), 1.5 * torch.randn(m, width) + 1]


def make_paired_samples(row_count, width):
    """Return dependent rows of two widths, so that their HSIC is not a rounding error."""
    x = torch.randn(row_count, width)
    return [x, torch.cat([x.tanh(), 0.3 * torch.randn(row_count, 3)], 1)]


def labelled_logits(rows, classes):
    return [2 * torch.randn(rows, classes), torch.randint(classes, (rows,))]


class Example(NamedTuple):
    call: Callable  # (ops or reference, *inputs)
    inputs: Callable  # (rows, width) -> float32 and int64 tensors

    def __call__(self, *inputs):
        return self.call(ops, *inputs)

    def on(self, device, dtype=None, rows=7, width=5):
        return leaves(self.inputs(rows, width), device, dtype)


EXAMPLES = {
    "gaussian_kernel": Example(lambda f, x: f.gaussian_kernel(x), lambda n, d: [torch.randn(n, d)]),
    "gaussian_kernel-learned": Example(
        lambda f, x, y, sigma: f.gaussian_kernel(x, y, sigma=sigma),
        lambda n, d: [*two_samples(n, n + 2, d), torch.tensor(1.5 * d**0.5)],
    ),
    "kernel_matrix-learned": Example(
        lambda f, x, y, sigmas: f.kernel_matrix(x, y, kernel="laplace", sigmas=sigmas),
        lambda n, d: [*two_samples(n, n + 2, d), torch.tensor([0.75, 2.0]) * d**0.5],
    ),
    "mmd-batched": Example(
        lambda f, x, y: f.mmd(torch.stack([x, 2 * x]), y, kernel="energy"), lambda n, d: two_samples(n, n + 2, d)
    ),
    "mmd": Example(lambda f, x, y: f.mmd(x, y), lambda n, d: two_samples(n, n + 2, d)),
    "mmd-learned": Example(
        lambda f, x, y, a, b, sigmas: f.mmd(x, y, x_weight=a, y_weight=b, sigmas=sigmas, unbiased=True),
        lambda n, d: [*two_samples(n, n + 2, d), weights(n), weights(n + 2), torch.tensor([0.75, 2.0]) * d**0.5],
    ),
    "kernel_product": Example(
        lambda f, x, y, v: f.kernel_product(x, y, v), lambda n, d: [*two_samples(n, n + 2, d), torch.randn(n + 2, 3)]
    ),
    "kernel_product-learned": Example(
        lambda f, x, y, v, sigmas: f.kernel_product(x, y, v, sigmas=sigmas),
        lambda n, d: [*two_samples(n, n + 2, d), torch.randn(n + 2, 3), torch.tensor([0.75, 2.0]) * d**0.5],
    ),
    "class_mmd": Example(
        lambda f, x, y, a, b: f.class_mmd(x, y, a, b),
        lambda n, d: [*two_samples(n, n + 2, d), probabilities(n, 3), probabilities(n + 2, 3)],
    ),
    "pairwise_mmd": Example(
        lambda f, x, groups: f.pairwise_mmd(x, groups, group_count=3, kernel="imq"),
        lambda n, d: [torch.randn(n, d), torch.arange(n) % 3],
    ),
    "hsic": Example(lambda f, x, y: f.hsic(x, y), make_paired_samples),
    "cka": Example(lambda f, x, y: f.cka(x, y, kernel="laplace"), make_paired_samples),
    "hsic-learned": Example(
        lambda f, x, y, sigmas: f.hsic(x, y, kernel="cauchy", x_sigmas=sigmas, unbiased=True),
        lambda n, d: [*make_paired_samples(n, d), torch.tensor([0.25, 0.5]) * d**0.5],
    ),
    # The p-value is left out, as it is random.
    "mmd_test": Example(
        lambda f, x, y, sigmas: f.mmd_test(x, y, permutations=2, sigmas=sigmas)[:1],
        lambda n, d: [*two_samples(n, n + 2, d), torch.tensor([0.75, 2.0]) * d**0.5],
    ),
    "median_distance": Example(lambda f, x, y: (f.median_distance(x, y),), lambda n, d: two_samples(n, n + 2, d)),
    "js_divergence": Example(lambda f, x, c: f.js_divergence(x, c), lambda n, d: two_samples(n, 3, d)),
    "js_divergence-probabilities": Example(
        lambda f, p, q: f.js_divergence(p, q, from_logits=False),
        lambda n, d: [probabilities(n, d), probabilities(3, d)],
    ),
    "pseudo_label": Example(
        lambda f, x, c: f.pseudo_label(x, c, temperature=0.5, threshold=0.25), lambda n, d: two_samples(n, 3, d)
    ),
    "cross_entropy_entropy": Example(
        lambda f, z, t: f.cross_entropy_entropy(z, t, entropy_weight=0.3), labelled_logits
    ),
    "cross_entropy_entropy-weighted": Example(
        lambda f, z, t, s, e: f.cross_entropy_entropy(
            z, t, class_weight=ramp(z), sample_weight=s, entropy_weight=e, label_smoothing=0.1, reduction="none"
        ),
        lambda n, d: [*labelled_logits(n, d), weights(n), weights(n)],
    ),
    "entropy": Example(lambda f, p: f.entropy(p), lambda n, d: [probabilities(n, d)]),
}
DIFFERENTIABLE = [name for name in EXAMPLES if name not in ("pseudo_label", "mmd_test", "median_distance")]
PLAIN = [name for name in EXAMPLES if "-" not in name]
