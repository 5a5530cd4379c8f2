"""A compiled warm start uses the coefficient of the forward pass, although its counter advances before backward."""

import math

import pytest
import torch

from pdavi_fast import WarmStartGradientReverseLayer
from tests.support import assert_within

# Both use the min-cut partitioner, which recomputes values in the backward pass; "aot_eager" does not.
every_backend = pytest.mark.parametrize(
    "backend", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)


def assert_follows_schedule(function, backend):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for step in range(3):
        x = torch.ones(2, 3, requires_grad=True)
        compiled(x).sum().backward()
        assert_within(x.grad, torch.full((2, 3), -math.tanh(step / 2)), 1e-6)


def build_layer():
    return WarmStartGradientReverseLayer(max_iters=1, auto_step=True)


@every_backend
@pytest.mark.parametrize("is_exporting", [None, False, True], ids=["unpatched", "false", "true"])
def test_compiled_warm_start_is_independent_of_is_exporting(monkeypatch, is_exporting, backend):
    """In torch 2.11, `is_exporting()` is true under `torch.compile`."""
    if is_exporting is not None:
        monkeypatch.setattr("pdavi_fast.ops.reverse_gradient.is_exporting", lambda: is_exporting)
    assert_follows_schedule(build_layer(), backend)


@every_backend
def test_compiled_exported_warm_start_follows_schedule(backend):
    assert_follows_schedule(torch.export.export(build_layer(), (torch.ones(2, 3),)).module(), backend)
