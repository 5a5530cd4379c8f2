import math

import pytest
import torch
import torch.nn.functional as F

from pdavi_fast import cross_entropy_entropy, entropy, reference
from pdavi_fast.ops.cross_entropy import cross_entropy
from tests.support import (
    EXAMPLES,
    assert_matches_reference,
    assert_within,
    is_interpreted,
    labelled_logits,
    leaves,
    probabilities,
    ramp,
    short,
    weights,
)

extensive = pytest.mark.extensive

# Narrow rows go several to a vector and wide ones span many, so both sizes straddle vectors of 2 to 16.
CLASSES = [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 345, 511, 513, 1025, 4097]
ROWS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 33, 49]
SHAPES = [(ROWS[index % len(ROWS)], classes) for index, classes in enumerate(CLASSES)]
SHAPES += [(193, 2), (1001, 10), (3, 21841), (2, 250_000)]


def bind_options(**options):
    return lambda f, logits, target: f.cross_entropy_entropy(logits, target, **options)


@pytest.mark.parametrize(
    "shape", [(35, 3), (2, 9001), *(pytest.param(shape, marks=extensive) for shape in SHAPES)], ids=short
)
def test_matches_reference_at_vector_edges(device, shape):
    for dtype in (torch.float32, torch.float64):
        for name in ("cross_entropy_entropy", "cross_entropy_entropy-weighted", "entropy"):
            assert_matches_reference(EXAMPLES[name].call, EXAMPLES[name].inputs(*shape), device, dtype)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("smoothing", "ignored"), [(0.0, -100), (0.2, 1), pytest.param(1.0, 255, marks=extensive)])
def test_options(device, reduction, smoothing, ignored):
    logits, target = labelled_logits(11, 6)
    target[::3] = ignored
    options = {"ignore_index": ignored, "label_smoothing": smoothing, "reduction": reduction}

    def call_with_entropy(f, z, t, s, e):
        return f.cross_entropy_entropy(z, t, class_weight=ramp(z), sample_weight=s, entropy_weight=e, **options)

    def call_torch_loss(f, z, t):
        return (F.cross_entropy if f is reference else cross_entropy)(z, t, ramp(z), **options)

    assert_matches_reference(call_with_entropy, [logits, target, weights(11), torch.tensor(-0.7)], device)
    assert_matches_reference(call_torch_loss, [logits, target], device)


@extensive
@pytest.mark.parametrize(("scale", "shift"), [(1e-2, 0), (10, 0), (1e3, 0), (1e30, 0), (1, 1e4), (1, -1e6)])
def test_logits_of_any_sharpness_and_offset(device, scale, shift):
    logits, target = labelled_logits(19, 37)
    call = bind_options(entropy_weight=0.5, reduction="none")
    assert_matches_reference(call, [logits * scale + shift, target], device)


@pytest.mark.parametrize("margin", [10, 16])
def test_confident_rows_are_accurate(device, margin):
    logits, target = labelled_logits(5, 19)
    logits = logits / 4 + margin * F.one_hot(target, 19)
    assert_matches_reference(bind_options(entropy_weight=0.5, reduction="none"), [logits, target], device)


def test_one_class_gives_zero_loss(device):
    assert_matches_reference(bind_options(entropy_weight=0.5), labelled_logits(5, 1), device, gradient_floor=1e-7)


def test_tied_logits(device):
    call = bind_options(entropy_weight=0.5, reduction="none")
    logits = torch.zeros(4, 35)
    logits[2:, ::16] = 2
    assert_matches_reference(call, [logits, torch.tensor([0, 34, 16, 3])], device)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_logit_has_no_entropy_and_no_gradient(device, masked):
    logits, target = leaves([torch.tensor([[1, 1, masked]]), torch.tensor([-100])], device)
    loss = cross_entropy_entropy(logits, target, entropy_weight=1.0)
    assert_within(loss, math.log(2), 1e-6)
    assert_within(torch.autograd.grad(2 * loss, logits)[0], [[0, 0, 0]], absolute=1e-7)


def test_masked_logits_among_many(device):
    logits, target = labelled_logits(3, 70)
    logits[:, :40] = -math.inf
    call = bind_options(entropy_weight=0.5, reduction="none")
    assert_matches_reference(call, [logits, target % 30 + 40], device)


def test_masked_target_gives_infinite_loss(device):
    logits, target = leaves([torch.tensor([[0, -math.inf]]), torch.tensor([1])], device)
    assert cross_entropy_entropy(logits, target) == math.inf


def test_every_row_ignored(device):
    logits, target = leaves([torch.randn(4, 3), torch.full((4,), -100)], device)
    expected = 0.5 * reference.entropy(logits.double().softmax(1), "mean")
    assert_within(cross_entropy_entropy(logits, target, entropy_weight=0.5), expected, 1e-5)
    for loss in (cross_entropy_entropy(logits, target), cross_entropy(logits, target, None, -100, 0.1, "mean")):
        assert loss == 0
        assert (torch.autograd.grad(loss, logits)[0] == 0).all()


def test_weights_may_be_columns_of_any_dtype(device):
    logits, target, weight = leaves([*labelled_logits(5, 3), torch.tensor([1.0, 0, 2, 3, 1])], device)
    expected = cross_entropy_entropy(logits, target, sample_weight=weight, entropy_weight=weight, reduction="none")
    for other in (weight[:, None], weight.double(), weight.bfloat16(), weight.long()):
        loss = cross_entropy_entropy(logits, target.int(), sample_weight=other, entropy_weight=other, reduction="none")
        assert loss.dtype == torch.float32
        assert_within(loss, expected, 1e-6)


@pytest.mark.parametrize("label", [-1, 3, 2**32, -(2**40)])
def test_label_out_of_range_is_an_error_or_nan(device, label):
    logits, target = leaves([torch.randn(2, 3), torch.tensor([0, label])], device)
    try:
        loss = cross_entropy_entropy(logits, target, class_weight=ramp(logits))
    except IndexError as error:
        assert "target" in str(error)
    else:
        assert loss.isnan()
        assert device.type != "cpu" or is_interpreted(device)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 18])
def test_nonfinite_logit_affects_only_its_row(device, bad, column):
    logits = torch.randn(5, 19)
    logits[1, column] = logits[3, column] = bad
    logits, target = leaves([logits, torch.tensor([2, 2, 2, -100, 2])], device)
    losses = cross_entropy_entropy(logits, target, entropy_weight=0.1, reduction="none")
    expected_nan = [False, True, False, True, False]
    assert losses.isnan().tolist() == expected_nan
    assert torch.autograd.grad(losses.sum(), logits)[0].isnan().any(1).tolist() == expected_nan


@extensive
def test_mean_of_many_rows_is_accurate(device):
    logits, target = labelled_logits(1, 2)
    loss = cross_entropy_entropy(logits.repeat(500_000, 1).to(device), target.repeat(500_000).to(device))
    assert_within(loss, F.cross_entropy(logits.double(), target), 1e-5)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_entropy_runs_over_dimension_one(device, reduction):
    assert_matches_reference(lambda f, p: f.entropy(p, reduction), [torch.randn(2, 5, 3, 4).softmax(1)], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=short)
def test_entropy_of_zeros_has_a_finite_gradient(device, dtype):
    (p,) = leaves([torch.tensor([[0, 1, 0], [0.5, 0, 0.5], [1e-42, 1, 0]])], device, dtype)
    value = entropy(p)
    assert_within(value, [0, math.log(2), 0], absolute=1e-7)
    assert torch.autograd.grad(value.sum(), p)[0].isfinite().all()


def test_entropy_of_many_classes_has_no_bias(device):
    assert_within(entropy(torch.full((1, 21841), 1 / 21841, device=device)), [math.log(21841)], 1e-5)


def test_entropy_of_a_negative_probability_is_nan(device):
    p = probabilities(3, 4).to(device)
    p[1, 2] = -0.1
    assert entropy(p).isnan().tolist() == [False, True, False]
