"""Leading dimensions of `kernel_matrix`, `gaussian_kernel`, `mmd` and `kernel_product`, and `vmap` over them."""

import pytest
import torch
from torch import func

import pdavi_fast as pf
from pdavi_fast import reference
from tests.support import (
    KERNELS,
    assert_all_within,
    assert_matches_reference,
    assert_second_derivatives_match,
    assert_within,
    evaluate,
    leaves,
    record_backend_calls,
    short,
)

extensive = pytest.mark.extensive
CPU = torch.device("cpu")
OPERATIONS = {
    "kernel_matrix": lambda f, x, y, **options: f.kernel_matrix(x, y, **options),
    "symmetric_matrix": lambda f, x, y, **options: f.kernel_matrix(x * y[..., :1, :], **options),
    "mmd": lambda f, x, y, **options: f.mmd(x, y, **options),
    "weighted_mmd": lambda f, x, y, **options: f.mmd(x, y, y_weight=y[..., 0].abs() + 1, unbiased=True, **options),
    "kernel_product": lambda f, x, y, **options: f.kernel_product(x, y, y[..., :2], **options),
}
every_operation = pytest.mark.parametrize("operation", OPERATIONS)


def make_batches(x_batch_shape, y_batch_shape, x_row_count=6, y_row_count=5, width=4):
    """Return rows whose batch entries have different scales, and so different bandwidth estimates."""
    x = torch.randn(*x_batch_shape, x_row_count, width) * (0.5 + 2 * torch.rand(*x_batch_shape, 1, 1))
    return [x, torch.randn(*y_batch_shape, y_row_count, width) + 2]


def bind_operation(operation, **options):
    return lambda f, x, y: OPERATIONS[operation](f, x, y, **options)


@every_operation
@pytest.mark.parametrize("kernel", [k if k == "gaussian" else pytest.param(k, marks=extensive) for k in KERNELS])
def test_batch_matches_reference(device, operation, kernel):
    assert_matches_reference(bind_operation(operation, kernel=kernel), make_batches([3], [3]), device)


@extensive
@every_operation
@pytest.mark.parametrize("shapes", [((3,), ()), ((), (1,)), ((2, 1), (3,))], ids=str)
def test_leading_dimensions_broadcast(device, operation, shapes):
    assert_matches_reference(bind_operation(operation, kernel="laplace"), make_batches(*shapes), device)


@extensive
@every_operation
@pytest.mark.parametrize("shape", [(40, 32, 32, 9), (3, 70, 131, 35)], ids=short)
def test_large_batch_with_strided_entries_matches_reference(device, operation, shape):
    batch_size, *entry_shape = shape
    inputs = make_batches([batch_size], [batch_size], *entry_shape)
    inputs = [side.transpose(0, 2).contiguous().transpose(0, 2) for side in inputs]
    assert_matches_reference(bind_operation(operation), inputs, device)


@extensive
@pytest.mark.parametrize("operation", ["kernel_matrix", "mmd", "kernel_product"])
def test_half_precision_batch_matches_reference(device, operation):
    assert_matches_reference(bind_operation(operation), make_batches([3], [3], width=34), device, torch.bfloat16)


@extensive
@every_operation
def test_nan_affects_only_its_batch_entry(device, operation):
    x, y = make_batches([3], [3])
    x[1, 2, 0] = torch.nan
    (value,), (grad_x, _) = evaluate(lambda *rows: OPERATIONS[operation](pf, *rows), leaves([x, y], device))
    for tensor in (value, grad_x):
        assert tensor[1].isnan().any()
        assert tensor[::2].isfinite().all()


@every_operation
@pytest.mark.parametrize("sigmas", [[2.0], [1.5, 3.0]], ids=["one", "two"])
def test_batch_shares_learned_sigmas(operation, sigmas):
    def call(f, x, y, sigmas):
        return OPERATIONS[operation](f, x, y, sigmas=sigmas)

    inputs = [*make_batches([2, 1], [3]), torch.tensor(sigmas)]
    assert_matches_reference(call, inputs, CPU)
    assert_second_derivatives_match(call, inputs, CPU, torch.float64)


def test_batch_equals_a_loop_over_its_entries():
    x, y = make_batches([3], [3])
    for function in (pf.gaussian_kernel, pf.mmd):
        assert_within(function(x, y), torch.stack(list(map(function, x, y))), 1e-5)


def test_mmd_weights_may_supply_the_batch():
    (x, y), weights = make_batches([], []), torch.rand(3, 6)
    expected = torch.stack([pf.mmd(x, y, x_weight=weight) for weight in weights])
    assert_within(pf.mmd(x, y, x_weight=weights), expected, 1e-5)
    assert_within(pf.mmd(x, y, x_weight=weights[..., None]), expected, 1e-5)


@pytest.mark.parametrize("weight_shape", [(4, 1), (4, 1, 1)])
def test_mmd_weights_of_single_row_entries_add_no_batch_dimension(weight_shape):
    single_rows, other, weights = torch.randn(4, 1, 3), torch.randn(5, 3), torch.rand(weight_shape) + 0.5
    expected = pf.mmd(single_rows, other)
    assert_within(pf.mmd(single_rows, other, x_weight=weights), expected, 1e-5)
    assert_within(pf.mmd(other, single_rows, y_weight=weights), expected, 1e-5)


@pytest.mark.parametrize("operation", [pf.cka, func.grad(pf.cka), pf.js_divergence], ids=["cka", "grad", "js"])
def test_vmap_rejects_an_empty_batch_for_an_unbatched_operation(operation):
    with pytest.raises(ValueError, match="batch size of at least 1"):
        func.vmap(operation)(torch.randn(0, 6, 3), torch.randn(0, 6, 3))


@every_operation
@pytest.mark.parametrize("use_vmap", [False, True])
def test_empty_batch_gives_an_empty_result_and_zero_gradients(operation, use_vmap):
    def call(x, y):
        return OPERATIONS[operation](pf, x, y)

    x, y = leaves(make_batches([0, 2], []))
    (value,), gradients = evaluate(func.vmap(call, (0, None)) if use_vmap else call, [x, y])
    assert value.shape == OPERATIONS[operation](reference, x, y).shape
    assert_all_within(gradients, [torch.zeros_like(x), torch.zeros_like(y)])


@pytest.mark.parametrize("row_counts", [(0, 5), (6, 0)], ids=short)
@pytest.mark.parametrize("operation", ["kernel_matrix", "kernel_product"])
def test_batch_of_entries_with_no_rows(device, operation, row_counts):
    assert_matches_reference(bind_operation(operation, sigmas=1.0), make_batches([2], [2], *row_counts), device)


def test_leading_dimensions_that_do_not_broadcast_raise():
    with pytest.raises(ValueError, match=r"y has the leading dimensions \(2,\), which do not broadcast with \(3,\)"):
        pf.mmd(*make_batches([3], [2]))


@pytest.mark.parametrize("operation", ["kernel_matrix", "mmd", "kernel_product"])
@pytest.mark.parametrize("form", ["batched", "vmap", "nested vmap"])
def test_batch_makes_the_back_end_calls_of_one_entry(operation, form):
    def call(x, y):
        return OPERATIONS[operation](pf, x, y)

    x, y = make_batches([2, 3], [])
    x.requires_grad_()  # only the mapped input, whose `requires_grad` vmap hides
    with record_backend_calls() as entry_calls:
        evaluate(call, [x[0, 0], y])
    mapped = func.vmap(call, (0, None))
    with record_backend_calls() as batch_calls:
        actual = evaluate({"batched": call, "vmap": mapped, "nested vmap": func.vmap(mapped, (0, None))}[form], [x, y])
    assert entry_calls
    assert list(map(type, batch_calls)) == list(map(type, entry_calls))
    assert all(len(call.x) == 6 and call.x.ndim == 3 for call in batch_calls)
    expected = evaluate(lambda *rows: OPERATIONS[operation](reference, *rows), [x.double(), y.double()])
    assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-4)


def test_vmap_of_grad_of_mmd_computes_the_gradient_in_one_call():
    x, y = make_batches([2, 3], [])
    with record_backend_calls() as calls:
        gradients = func.vmap(func.vmap(func.grad(pf.mmd), (0, None)), (0, None))(x, y)
    assert [(len(call.x), call.with_gradient) for call in calls] == [(6, False), (6, True)]
    assert_within(gradients, func.grad(lambda rows: reference.mmd(rows, y).sum())(x), 1e-4)


@every_operation
def test_batch_compiles_once_for_all_shapes(operation):
    def call(x, y):
        return OPERATIONS[operation](pf, x, y, kernel="cauchy")

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, arguments in [("default", ([2, 3], [3], 6, 5, 4)), ("fail_on_recompile", ([4, 5], [5], 9, 7, 8))]:
        inputs = leaves(make_batches(*arguments))
        with torch.compiler.set_stance(stance):
            actual, expected = evaluate(compiled, inputs), evaluate(call, inputs)
        assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-5)


def test_compiled_vmap_makes_one_back_end_call():
    torch.compiler.reset()
    mapped, inputs = func.vmap(pf.mmd, (0, None)), leaves(make_batches([3], []))
    with record_backend_calls() as calls:
        actual = evaluate(torch.compile(mapped, backend="aot_eager", fullgraph=True), inputs)
    assert len(calls) == 1
    expected = evaluate(pf.mmd, inputs)
    assert_all_within(actual[0] + actual[1], expected[0] + expected[1], 1e-5)


def test_retained_graph_of_a_batched_mmd_gives_the_same_gradient_again():
    x, y, grad = torch.randn(3, 5, 4, requires_grad=True), torch.randn(3, 6, 4) + 1, torch.tensor([2.0, -3.0, 0.5])
    values = pf.mmd(x, y)
    first = torch.autograd.grad(values, x, grad, retain_graph=True)[0].clone()
    assert torch.equal(torch.autograd.grad(values, x, grad)[0], first)
