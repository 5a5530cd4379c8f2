import math

import pytest
import torch

from pdavi_fast import js_divergence, pseudo_label, reference
from tests.support import (
    JS_BOUND,
    assert_all_within,
    assert_labels_match_reference,
    assert_matches_reference,
    assert_within,
    evaluate,
    leaves,
    probabilities,
    short,
    two_samples,
)

extensive = pytest.mark.extensive

LN2 = math.log(2)
# (rows, classes, width), either side of vectors of 2 to 16, row tiles and depth chunks.
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 49, 65, 97, 193]
SHAPES = [(n, SIZES[index - 5], 5 + index % 4) for index, n in enumerate(SIZES)]
SHAPES += [(5, 6, d) for d in (2, 3, 4, 15, 16, 17, 33, 255, 256, 257, 511, 512, 513, 4097)] + [(21, 19, 260)]


def assert_js_matches(x, centers, device, dtype=None, from_logits=True, gradient_floor=0.0):
    (value,), (exact,) = assert_matches_reference(
        lambda f, x, c: f.js_divergence(x, c, from_logits=from_logits),
        [x, centers],
        device,
        dtype,
        value_floor=JS_BOUND[dtype or x.dtype],
        gradient_floor=gradient_floor,
    )
    assert_within(value, exact, absolute=JS_BOUND[value.dtype])
    assert ((value >= 0) & (value <= LN2)).all()


def compute_finite_js(x, centers, device, from_logits):
    inputs = leaves([torch.tensor(x), torch.tensor(centers)], device)
    (value,), gradients = evaluate(lambda x, c: js_divergence(x, c, from_logits=from_logits), inputs)
    assert all(gradient.isfinite().all() for gradient in gradients)
    return value


def test_matches_reference_over_several_tiles(device):
    x, centers = two_samples(35, 18, 37)
    assert_js_matches(x, centers, device)
    assert_labels_match_reference(x, centers, device)


@extensive
@pytest.mark.parametrize("shape", SHAPES, ids=short)
def test_matches_reference_at_tile_edges(device, shape):
    x, centers = two_samples(*shape)
    for dtype in (torch.float32, torch.float64):
        assert_js_matches(x, centers, device, dtype)
        assert_js_matches(x.softmax(1), centers.softmax(1), device, dtype, from_logits=False)
        assert_labels_match_reference(x.to(dtype), centers.to(dtype), device, temperature=0.1)


@extensive
@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0), (10, 0), (40, 0), (1, 1e4), (1, -1e4)])
def test_logits_of_any_sharpness_and_offset(device, scale, shift):
    x, centers = (side * scale + shift for side in two_samples(17, 9, 70))
    assert_js_matches(x, centers, device)
    assert_labels_match_reference(x, centers, device)


def compute_js_from_kl_terms(x, centers):
    """The most accurate of the usual ways to write it in torch."""
    p, q = x.softmax(1)[:, None], centers.softmax(1)
    log_mixture = ((p + q) / 2).log()
    return (p * (p.log() - log_mixture) + q * (q.log() - log_mixture)).sum(2) / 2


SIMILAR_ROWS = {
    "spread 0.01": lambda rows: 0.01 * torch.randn(rows, 256),
    "spread 0.003": lambda rows: 0.003 * torch.randn(rows, 256),
    "narrow": lambda rows: 0.01 * torch.randn(rows, 8),
    "wide": lambda rows: 0.01 * torch.randn(rows, 2100),  # past the CUDA kernel for small calls
    "unit length": lambda rows: torch.nn.functional.normalize(torch.randn(rows, 384)),
    "common offset": lambda rows: torch.linspace(-1.5, 1.5, 100) + 0.01 * torch.randn(rows, 100),
}


@pytest.mark.parametrize("kind", SIMILAR_ROWS)
def test_similar_rows_are_within_twice_the_error_of_plain_float32(device, kind):
    x, centers = SIMILAR_ROWS[kind](16), SIMILAR_ROWS[kind](12)
    ours, plain, exact = (
        [result.detach().cpu().double() for results in evaluate(function, inputs) for result in results]
        for function, inputs in [
            (js_divergence, leaves([x, centers], device)),
            (compute_js_from_kl_terms, leaves([x, centers])),
            (compute_js_from_kl_terms, leaves([x, centers], dtype=torch.float64)),
        ]
    )
    for our_result, plain_result, exact_result in zip(ours, plain, exact, strict=True):
        assert (our_result - exact_result).norm() <= 2 * (plain_result - exact_result).norm()
    labels = pseudo_label(x.to(device), centers.to(device))[0].cpu()
    excess = exact[0].gather(1, labels[:, None])[:, 0] - exact[0].amin(1)
    assert (excess <= 2 * (plain[0] - exact[0]).abs().max()).all()


def test_nearly_equal_rows(device):
    assert 0 <= compute_finite_js([[0.3, 0.7]], [[0.30001, 0.69999]], device, False) < 1e-6
    x = torch.randn(4, 100, device=device)
    diagonal = js_divergence(x, x + 1e-5 * torch.randn_like(x)).diagonal()
    assert ((diagonal >= 0) & (diagonal < 3e-6)).all()


def test_one_hot_rows(device):
    value = compute_finite_js([[1.0, 0, 0], [0, 1, 0]], [[0.0, 1, 0]], device, False)
    assert_within(value, [[LN2], [0]], absolute=1e-6)


@pytest.mark.parametrize("low", [-200.0, -1e30, -math.inf])
def test_logit_whose_probability_underflows(device, low):
    assert_within(compute_finite_js([[0, low]], [[0.0, 0]], device, True), [[0.2157616]], absolute=1e-6)
    assert_within(compute_finite_js([[0, 0, low]], [[0, low, low]], device, True), [[0.2157616]], absolute=1e-6)


def test_subnormal_probabilities(device):
    assert_within(
        compute_finite_js([[1, 1e-42]], [[0.5, 0.5], [1, 1e-44]], device, False), [[0.2157616, 0]], absolute=1e-6
    )


@pytest.mark.parametrize(("bad", "from_logits"), [(math.nan, True), (math.inf, True), (math.nan, False), (-0.1, False)])
def test_invalid_entry_affects_only_its_row_or_column(device, bad, from_logits):
    x, centers = probabilities(5, 19).to(device), probabilities(4, 19).to(device)
    x[3, 18] = centers[1, 0] = bad
    expected = torch.zeros(5, 4, dtype=torch.bool)
    expected[3] = expected[:, 1] = True
    assert torch.equal(js_divergence(x, centers, from_logits=from_logits).isnan().cpu(), expected)


def test_threshold_decides_which_rows_count(device):
    x, centers = two_samples(21, 4, 6)
    ranked = reference.pseudo_label(x, centers, temperature=0.2)[1].sort().values
    threshold = ranked[9:11].mean()
    expected = reference.pseudo_label(x.double(), centers.double(), temperature=0.2, threshold=threshold)
    x, centers = leaves([x, centers], device)
    for settings in ((0.2, float(threshold)), (torch.tensor([0.2]), threshold.to(device))):
        result = pseudo_label(x, centers, temperature=settings[0], threshold=settings[1])
        assert_all_within(result, expected, 1e-5)
        assert not any(output.requires_grad for output in result)
    assert_within(result[2].sum(), 11, 1e-5)
    assert (pseudo_label(x, centers, threshold=1.5)[2] == 0).all()


def test_a_row_exactly_at_the_threshold_counts(device):
    x, centers = leaves(two_samples(1, 3, 6), device)
    assert_within(pseudo_label(x, centers, threshold=pseudo_label(x, centers)[1])[2].sum(), 1, 1e-5)


def test_equal_centres_give_the_first(device):
    centers = torch.randn(1, 6, device=device).expand(19, 6)
    assert (pseudo_label(torch.randn(5, 6, device=device), centers)[0] == 0).all()


@pytest.mark.parametrize("temperature", [1e-4, 1e-30])
def test_tiny_temperature_counts_the_labels(device, temperature):
    centers = 5 * torch.eye(3, device=device)
    labels, confidence, mass = pseudo_label(centers[[0, 2, 2, 1]], centers, temperature=temperature)
    assert labels.tolist() == [0, 2, 2, 1]
    assert_within(confidence, [1, 1, 1, 1], 1e-6)
    assert_within(mass, [1, 1, 2], 1e-6)


def test_nan_row_has_nan_confidence_and_a_label_in_range(device):
    x, centers = (side.to(device) for side in two_samples(5, 3, 4))
    x[2, 1] = math.nan
    labels, confidence, mass = pseudo_label(x, centers, threshold=0.1)
    assert confidence.isnan().tolist() == [False, False, True, False, False]
    assert mass.isnan().all()
    assert ((labels >= 0) & (labels < 3)).all()


@extensive
def test_class_mass_of_many_rows_is_accurate(device):
    x, centers = two_samples(1, 3, 2)
    expected = reference.pseudo_label(x.double(), centers.double())[2] * 200_000
    assert_within(pseudo_label(x.repeat(200_000, 1).to(device), centers.to(device))[2], expected, 1e-5)
