"""The operations under torch.func and forward-mode differentiation, against the reference under the same."""

import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import pdavi_fast as pf
from pdavi_fast import ops, reference
from tests.support import DIFFERENTIABLE, EXAMPLES, assert_all_within, assert_within, evaluate, leaves, upstream


def make_inputs(name):
    return [tensor.detach() for tensor in EXAMPLES[name].on("cpu", torch.float64)]


def bind_integer_inputs(name, library, inputs):
    """The example as a function of its float inputs alone."""

    def function(*floats):
        floats = iter(floats)
        return EXAMPLES[name].call(library, *(next(floats) if t.is_floating_point() else t for t in inputs))

    return function


def reduce_to_scalar(function):
    return lambda *floats: function(*floats).sin().sum()


TRANSFORMS = {
    "grad": lambda f, inputs: func.grad(reduce_to_scalar(f), tuple(range(len(inputs))))(*inputs),
    "jacrev": lambda f, inputs: func.jacrev(f, tuple(range(len(inputs))))(*inputs),
    "jvp": lambda f, inputs: func.jvp(f, tuple(inputs), tuple(map(upstream, inputs))),
    "mixed second derivative": lambda f, inputs: [
        func.grad(reduce_to_scalar(func.grad(reduce_to_scalar(f))), len(inputs) - 1)(*inputs)
    ],
    "hessian times vector": lambda f, inputs: func.jvp(
        func.grad(reduce_to_scalar(f)), tuple(inputs), tuple(map(upstream, inputs))
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives(name, transform):
    inputs = make_inputs(name)
    floats = [tensor for tensor in inputs if tensor.is_floating_point()]
    actual, expected = (
        TRANSFORMS[transform](bind_integer_inputs(name, library, inputs), floats) for library in (ops, reference)
    )
    assert_all_within(actual, expected, 1e-9)


@pytest.mark.parametrize("name", EXAMPLES)
def test_vmap_gives_batched_inputs_and_ordinary_autograd_passes_through_it(name):
    batches = leaves([torch.stack(samples) for samples in zip(make_inputs(name), make_inputs(name), strict=True)])

    def loop_over_batch(*batches):
        results = [EXAMPLES[name](*sample) for sample in zip(*batches, strict=True)]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True)))
        return torch.stack(results)

    batched = func.vmap(EXAMPLES[name], randomness="same")  # mmd_test draws a seed
    for actual, expected in zip(evaluate(batched, batches), evaluate(loop_over_batch, batches), strict=True):
        assert_all_within(actual, expected, 1e-12)


def test_gradients_of_each_batch_along_any_dimension_against_shared_rows():
    x, y = torch.randn(6, 3, 4), torch.randn(5, 4)
    expected = torch.stack([func.grad(reference.mmd)(rows, y) for rows in x.unbind(1)])
    assert_within(func.vmap(func.grad(pf.mmd), (1, None))(x, y), expected, 1e-4)


def test_dual_tensors():
    x, centers, tangent = torch.randn(4, 5), torch.randn(3, 5), torch.randn(3, 5)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(centers, tangent)
        actual, expected = (forward_ad.unpack_dual(f.js_divergence(x, dual)).tangent for f in (ops, reference))
    assert_within(actual, expected, 1e-4)


@pytest.mark.parametrize("linear", [False, True])
def test_modules_work_and_keep_none_of_a_transform_s_tensors(linear):
    kernel, target = pf.GaussianKernel(), torch.randint(4, (6,))
    discrepancy = pf.MultipleKernelMaximumMeanDiscrepancy([pf.GaussianKernel()], linear=linear)
    cross_entropy, reverse = pf.CrossEntropyLoss(), pf.GradientReverseLayer()

    def loss(x):
        return kernel(x).sum() + discrepancy(x[:3], x[3:]) + cross_entropy(reverse(x, 0.3), target)

    x = torch.randn(2, 6, 4, requires_grad=True)
    (loss(x[0]) + loss(x[1])).backward()
    assert_within(func.grad(loss)(x[0].detach()), x.grad[0], 1e-5)
    assert_within(func.vmap(func.grad(loss))(x.detach()), x.grad, 1e-5)
    for module in (kernel, discrepancy.kernels[0]):
        assert copy.deepcopy(module).sigma_square > 0


def test_an_adversarial_loss_takes_its_step_under_a_transform():
    loss = pf.DomainAdversarialLoss(pf.DomainDiscriminator(4, 8, batch_norm=False)).eval()
    loss.grl.iter_num = 500
    loss_copy, x, y = copy.deepcopy(loss), torch.randn(6, 4, requires_grad=True), torch.randn(5, 4)
    assert_within(func.grad(loss)(x.detach(), y), torch.autograd.grad(loss_copy(x, y), x)[0], 1e-5)
    assert loss.grl.iter_num == 501


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_vectorized_jacobian(name):
    first, *others = (tensor.detach() for tensor in EXAMPLES[name].on("cpu"))
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: EXAMPLES[name](x, *others), first, vectorize=vectorize)
        for vectorize in (True, False)
    ]
    assert_within(*jacobians, 1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_vectorized_hessian_matches_reference(name, strategy):
    first, *others = (tensor.detach() for tensor in EXAMPLES[name].on("cpu", torch.float64, rows=4, width=3))

    def compute_hessian(library, **options):
        return torch.autograd.functional.hessian(
            reduce_to_scalar(lambda x: EXAMPLES[name].call(library, x, *others)), first, **options
        )

    assert_within(
        compute_hessian(ops, vectorize=True, outer_jacobian_strategy=strategy), compute_hessian(reference), 1e-9
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("derivative", ["jacobian", "hessian"])
@pytest.mark.parametrize("name", ["gaussian_kernel", "mmd", "hsic", "js_divergence", "cross_entropy_entropy"])
def test_vectorized_derivative_is_differentiable(name, derivative):
    first, *others = EXAMPLES[name].on("cpu", torch.float64, rows=4, width=3)

    def compute_penalty_gradient(library, vectorize):
        function = reduce_to_scalar(lambda x: EXAMPLES[name].call(library, x, *others))
        matrix = getattr(torch.autograd.functional, derivative)(function, first, create_graph=True, vectorize=vectorize)
        return torch.autograd.grad(matrix.square().sum(), first)

    assert_all_within(compute_penalty_gradient(ops, True), compute_penalty_gradient(reference, False), 1e-9)


def compute_dual_tangent(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


FORWARD_MODE_DERIVATIVES = {
    "jvp": lambda function, x, tangent: func.jvp(function, (x,), (tangent,))[1],
    "jacfwd": lambda function, x, _: func.jacfwd(function)(x),
    "dual": compute_dual_tangent,
}


@pytest.mark.parametrize(
    ("name", "derivative"), [("mmd", "jvp"), ("cross_entropy_entropy", "jacfwd"), ("gaussian_kernel", "dual")]
)
def test_compiled_forward_mode_derivative_matches_reference(name, derivative):
    x, *others = make_inputs(name)

    def differentiate(library, x):
        return FORWARD_MODE_DERIVATIVES[derivative](lambda x: EXAMPLES[name].call(library, x, *others), x, tangent)

    tangent = upstream(x)
    torch.compiler.reset()
    assert_within(torch.compile(differentiate, backend="aot_eager")(ops, x), differentiate(reference, x), 1e-9)


def test_forward_mode_derivative_raises_in_a_full_graph_and_in_an_exported_program():
    x, kernel = torch.randn(4, 3), pf.GaussianKernel(1.0, track_running_stats=False)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.compile(func.jacfwd(kernel), backend="aot_eager", fullgraph=True)(x)
    program = torch.export.export(kernel, (x,)).module()
    for differentiate in FORWARD_MODE_DERIVATIVES.values():
        with pytest.raises(RuntimeError, match="forward-mode"):
            differentiate(program, x, x)
