"""The SIMD matrix product, on every processor, whether or not it would be chosen there."""

import itertools

import pytest
import torch

from pdavi_fast.ops.products import compute_row_products
from tests.support import assert_within, threads

pytestmark = pytest.mark.parametrize("device", ["cpu-avx512", "cpu-avx2", "cpu-baseline"], indirect=True)


def make_layouts(matrix):
    return matrix, matrix.T.contiguous().T, matrix.repeat_interleave(2, dim=1)[:, ::2]


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize(("n", "m", "width"), [(32, 48, 256), (37, 149, 531), (523, 50, 259), (33, 530, 33)])
def test_any_shape_strides_and_threads(device, monkeypatch, n, m, width, count):
    monkeypatch.setattr("pdavi_fast.backends.cpu.PREFERS_REGISTER_TILES", True)
    a, b = torch.randn(n, width), torch.randn(m, width)
    expected = a.double() @ b.double().T
    for pair in itertools.product(make_layouts(a), make_layouts(b)):
        guarded = torch.full((n + 2, m), torch.nan)
        with threads(count):
            compute_row_products(*pair, out=guarded[1:-1])
        assert_within(guarded[1:-1], expected, 1e-6)
        assert guarded[[0, -1]].isnan().all()
