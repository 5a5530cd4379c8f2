"""Seeded random shapes, strides, dtypes and extreme values, into outputs that were filled with NaN."""

import math

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import (
    DTYPES,
    JS_BOUND,
    assert_labels_match_reference,
    assert_matches_reference,
    deterministic,
    is_interpreted,
    ramp,
    weights,
)

SEEDS = st.integers(0, 2**31)
OFFSETS = st.sampled_from([0, 0, 1, -30, 1000])


def run_on_drawn_data(device):
    """Runs the decorated check at once on drawn data; the same draws every time."""

    def run(check):
        def run_seeded(data):
            torch.manual_seed(data.draw(SEEDS))
            with deterministic():
                check(data.draw, data.draw(st.sampled_from([torch.float32, *DTYPES])))

        limits = {"max_examples": 4, "phases": [Phase.generate]} if is_interpreted(device) else {"max_examples": 40}
        options = settings(**limits, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
        options(given(st.data())(run_seeded))()

    return run


@st.composite
def draw_strided_view(draw, values, device, dtype):
    """`values` as a view of a larger tensor of NaN, in either order and with any gaps."""
    starts, steps = (draw(st.tuples(part, part)) for part in (st.integers(0, 3), st.sampled_from([1, 1, 1, 2, 3])))
    spans = [
        slice(start, start + size * step, step) for start, size, step in zip(starts, values.shape, steps, strict=True)
    ]
    shape = [span.stop + draw(st.integers(0, 2)) for span in spans]
    transposed = draw(st.booleans())
    storage = torch.full(shape[::-1] if transposed else shape, math.nan, device=device, dtype=dtype)
    return (storage.T if transposed else storage)[tuple(spans)].copy_(values)


def build_scale_strategy(dtype, widest):
    return st.sampled_from([1.0, 0.1, 10.0] + ([] if dtype is torch.float16 else [1 / widest, widest]))


def draw_sides(draw, device, dtype, scale, offset, rows):
    width = draw(st.integers(1, 70))
    values = [(torch.randn(draw(rows), width) + shift + offset) * scale for shift in (0, 2)]
    return [draw(draw_strided_view(side, device, dtype)) for side in values]


def test_gaussian_kernel(device):
    @run_on_drawn_data(device)
    def check(draw, dtype):
        scale = draw(build_scale_strategy(dtype, 1e8))
        inputs = draw_sides(draw, device, dtype, scale, draw(OFFSETS), st.integers(0, 60))[: draw(st.integers(1, 2))]
        sigma = 2 * scale * inputs[0].shape[1] ** 0.5
        options = draw(st.sampled_from([{}, {"alpha": 0.5}, {"alpha": 4.0}, {"sigma": sigma}]))
        assert_matches_reference(lambda f, *rows: f.gaussian_kernel(*rows, **options), inputs, device)


def test_mmd(device):
    @run_on_drawn_data(device)
    def check(draw, dtype):
        x, y = draw_sides(
            draw, device, dtype, draw(build_scale_strategy(dtype, 1e8)), draw(OFFSETS), st.integers(2, 60)
        )
        alphas = draw(st.lists(st.sampled_from([0.25, 0.3, 0.5, 1.0, 2.0, 5.0]), min_size=1, max_size=6))
        unbiased, weighted = draw(st.booleans()), draw(st.booleans())

        def call(f, x, y, x_weight=None, y_weight=None):
            return f.mmd(x, y, alphas=alphas, x_weight=x_weight, y_weight=y_weight, unbiased=unbiased)

        inputs = [x, y, weights(len(x)), weights(len(y))] if weighted else [x, y]
        # An unbiased estimate may cancel to nothing, from terms the size of the kernels' sum.
        noise = len(alphas) * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        assert_matches_reference(call, inputs, device, dtype, value_floor=4 * noise)


def test_js_divergence_and_pseudo_label(device):
    @run_on_drawn_data(device)
    def check(draw, dtype):
        x, centers = draw_sides(
            draw, device, dtype, draw(build_scale_strategy(dtype, 1e4)), draw(OFFSETS), st.integers(1, 40)
        )
        bound = JS_BOUND[dtype]
        assert_matches_reference(
            lambda f, x, c: f.js_divergence(x, c), [x, centers], device, value_floor=bound, gradient_floor=bound
        )
        assert_labels_match_reference(x, centers, device, draw(st.sampled_from([1.0, 0.05, 30.0])))


def test_cross_entropy_entropy_and_entropy(device):
    @run_on_drawn_data(device)
    def check(draw, dtype):
        rows, classes = draw(st.integers(0, 40)), draw(st.integers(1, 150))
        values = (torch.randn(rows, classes) + draw(OFFSETS)) * draw(build_scale_strategy(dtype, 1e20))
        target = torch.randint(-1, classes, (rows,))
        weighted = draw(st.booleans())
        options = {
            "ignore_index": -1,
            "entropy_weight": draw(st.sampled_from([0.0, 0.3, 2.0])),
            "label_smoothing": draw(st.sampled_from([0.0, 0.1])),
            "reduction": draw(st.sampled_from(["none", "sum", "mean"])),
        }

        def call(f, logits, target):
            return f.cross_entropy_entropy(logits, target, class_weight=ramp(logits) if weighted else None, **options)

        inputs = [draw(draw_strided_view(values, device, dtype)), target]
        noise = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        assert_matches_reference(call, inputs, device, value_floor=4 * noise, gradient_floor=4 * noise)
        probabilities = draw(draw_strided_view(torch.randn(rows, classes).softmax(1), device, dtype))
        assert_matches_reference(lambda f, p: f.entropy(p), [probabilities], device, value_floor=noise)
