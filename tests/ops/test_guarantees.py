"""What holds for every operation in eager mode."""

import math

import pytest
import torch

from tests.support import (
    DIFFERENTIABLE,
    DTYPES,
    EXAMPLES,
    GRADIENT_BOUND,
    HALF_DTYPES,
    PLAIN,
    assert_all_within,
    assert_matches_reference,
    assert_same_bits,
    assert_second_derivatives_match,
    deterministic,
    evaluate,
    leaves,
    short,
    threads,
    upstream,
)

extensive = pytest.mark.extensive


def parametrize_examples(names):
    """Parametrise over `names`. By default Triton's interpreter skips the variants of an operation."""
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=() if name in PLAIN else extensive) for name in names]
    )


every_example = parametrize_examples(EXAMPLES)
every_differentiable_example = parametrize_examples(DIFFERENTIABLE)


def interleave_with_nan(tensor):
    """Return an equal tensor with gaps between its elements; reading outside them gives NaN or an invalid label."""
    filler = math.nan if tensor.is_floating_point() else 2**40
    view = tensor.new_full([2 * size + 3 for size in tensor.shape], filler)
    return view[tuple(slice(1, 2 * size + 1, 2) for size in tensor.shape)].copy_(tensor)


def pad_rows_with_nan(tensor):
    """Return an equal tensor whose rows are dense, unaligned and surrounded by NaN."""
    if tensor.dim() != 2:
        return tensor
    return torch.nn.functional.pad(tensor, (1, 2, 1, 1), value=math.nan)[1:-1, 1:-2]


LAYOUTS = {
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "gaps": interleave_with_nan,
    "padded": pad_rows_with_nan,
}


@every_example
@pytest.mark.parametrize("dtype", [*DTYPES[:3], pytest.param(torch.float16, marks=extensive)], ids=short)
def test_dtypes(device, name, dtype):
    example = EXAMPLES[name]
    values, _ = assert_matches_reference(example.call, example.inputs(9, 19), device, dtype)
    is_matrix = name.startswith(("gaussian_kernel", "kernel_matrix"))
    assert values[-1].dtype == (dtype if is_matrix else torch.promote_types(dtype, torch.float32))


@extensive
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=short)
def test_long_sums_of_half_inputs(device, name, dtype):
    for shape in ((300, 3), (4, 3000)):
        assert_matches_reference(EXAMPLES[name].call, EXAMPLES[name].inputs(*shape), device, dtype)


@extensive
@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=short)
def test_autocast_does_not_change_float32_results(device, name, dtype):
    inputs = EXAMPLES[name].on(device)
    with deterministic():
        expected = evaluate(EXAMPLES[name], inputs)
        with torch.autocast(device.type, dtype):
            assert_same_bits(evaluate(EXAMPLES[name], inputs), expected)


@pytest.mark.parametrize("name", ["gaussian_kernel-learned", "mmd", "js_divergence", "pseudo_label"])
def test_autocast_takes_mixed_dtypes(device, name):
    x, *rest = EXAMPLES[name].on(device)
    with torch.autocast(device.type, torch.bfloat16):
        values, gradients = evaluate(EXAMPLES[name], [x.bfloat16(), *rest])
    expected = evaluate(EXAMPLES[name], [x.bfloat16().float(), *rest])
    assert_all_within(values, expected[0], 1e-5)
    assert_all_within(gradients, expected[1], GRADIENT_BOUND[torch.bfloat16])


@every_example
@pytest.mark.parametrize("layout", ["gaps", *(pytest.param(key, marks=extensive) for key in ("transposed", "padded"))])
def test_any_strides_of_inputs_and_upstream_gradient(device, name, layout):
    example, arrange = EXAMPLES[name], LAYOUTS[layout]
    inputs = example.on(device, rows=9, width=19)
    expected = evaluate(example, inputs)
    inputs = leaves([arrange(tensor.detach()) for tensor in inputs])
    output = example(*inputs)
    assert_all_within(output if isinstance(output, tuple) else [output], expected[0], 2e-6)
    if name in DIFFERENTIABLE:
        gradients = torch.autograd.grad(output, [t for t in inputs if t.requires_grad], arrange(upstream(output)))
        assert_all_within(gradients, expected[1], 2e-5)


@extensive
@pytest.mark.parametrize(
    "name", [name for name in EXAMPLES if not name.startswith(("hsic", "cka"))]
)  # 0 for equal rows
def test_broadcast_inputs_and_upstream_gradient(device, name):
    def call(f, *inputs):
        output = EXAMPLES[name].call(f, inputs[0][:1].expand_as(inputs[0]), *inputs[1:])
        return output if isinstance(output, tuple) else output.sum()

    kernels = 3 if name == "class_mmd" else 1  # the gradient for the weights of equal rows cancels to 0
    assert_matches_reference(call, EXAMPLES[name].inputs(6, 5), device, gradient_floor=1e-7 * kernels)


@pytest.mark.parametrize("name", PLAIN)
def test_lazily_negated_views(device, name):
    x, *rest = EXAMPLES[name].on(device)
    view = torch.complex(x.detach(), -x.detach()).conj().imag
    assert view.is_neg()
    assert_all_within(evaluate(EXAMPLES[name], [view, *rest])[0], evaluate(EXAMPLES[name], [x, *rest])[0], 2e-6)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith(("mmd", "hsic", "cka"))])
def test_no_rows(device, name):
    assert_matches_reference(EXAMPLES[name].call, EXAMPLES[name].inputs(0, 3), device)


@pytest.mark.parametrize("name", ["gaussian_kernel", "js_divergence"])
def test_no_rows_in_the_second_argument(device, name):
    assert_matches_reference(lambda f, x, y: getattr(f, name)(x, y), [torch.randn(4, 3), torch.randn(0, 3)], device)


@pytest.mark.parametrize(
    "name", ["gaussian_kernel", "mmd", "kernel_product", "pairwise_mmd", "hsic", "js_divergence", "entropy"]
)
def test_no_columns(device, name):
    assert_matches_reference(EXAMPLES[name].call, EXAMPLES[name].inputs(4, 0), device, value_floor=1e-6)


@every_differentiable_example
def test_backward_runs_twice_and_modifies_nothing(device, name):
    inputs = EXAMPLES[name].on(device)
    output = EXAMPLES[name](*inputs)
    variables, grad = [tensor for tensor in inputs if tensor.requires_grad], upstream(output)
    before = [tensor.detach().clone() for tensor in (*inputs, output, grad)]
    with deterministic():
        first = torch.autograd.grad(output, variables, grad, retain_graph=True)
        expected = [gradient.clone() for gradient in first]
        for gradient in first:
            gradient.zero_()  # as an optimiser may
        assert_same_bits(list(torch.autograd.grad(output, variables, grad)), expected)
    assert_same_bits([*inputs, output, grad], before)


@every_example
@pytest.mark.parametrize("mode", [pytest.param(torch.no_grad, marks=extensive), torch.inference_mode])
def test_forward_alone_gives_the_same_values_and_modifies_nothing(device, name, mode):
    inputs = EXAMPLES[name].on(device)
    before = [tensor.detach().clone() for tensor in inputs]
    with mode():
        output = EXAMPLES[name](*inputs)
    values = output if isinstance(output, tuple) else [output]
    assert not any(value.requires_grad for value in values)
    assert_same_bits(inputs, before)
    assert_all_within(values, evaluate(EXAMPLES[name], inputs)[0], 2e-6)


@pytest.mark.parametrize("name", ["mmd", "cross_entropy_entropy"])
def test_a_loss_may_be_scaled_in_place(device, name):
    assert_matches_reference(lambda *args: EXAMPLES[name].call(*args).mul_(3), EXAMPLES[name].inputs(7, 5), device)


@extensive
@every_differentiable_example
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short)
def test_second_derivatives(device, name, dtype):
    assert_second_derivatives_match(EXAMPLES[name].call, EXAMPLES[name].inputs(7, 5), device, dtype)


@every_example
@pytest.mark.parametrize("position", [-1, pytest.param(0, marks=extensive)])
def test_nan_in_any_input_gives_nan(device, name, position):
    clean = EXAMPLES[name].on(device, width=19)
    for index in [index for index, tensor in enumerate(clean) if tensor.is_floating_point()]:
        inputs = leaves([tensor.clone() for tensor in clean])
        inputs[index].detach().view(-1)[position] = math.nan
        values, gradients = evaluate(EXAMPLES[name], inputs)
        assert values[-1].isnan().any(), f"input {index}"
        assert all(gradient.isnan().any() for gradient in gradients[:1]), f"input {index}"


@extensive
@every_example
@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_thread_count_is_accurate_and_deterministic(device, name, count):
    example = EXAMPLES[name]
    shape = (
        (700, 130) if name.startswith(("js", "pseudo_label", "cross_entropy", "entropy")) else (150, 12)
    )  # enough work to be split
    inputs = example.on(device, None, *shape)
    with threads(count), deterministic():
        first, second = evaluate(example, inputs), evaluate(example, inputs)
    assert_same_bits(first, second)
    expected = evaluate(example, leaves(inputs, dtype=torch.float64))
    assert_all_within(first[0], expected[0], 1e-5)
    assert_all_within(first[1], expected[1], 1e-4)
