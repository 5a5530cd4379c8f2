"""Streams, graphs, devices and memory, which only a real GPU can show."""

import pytest
import torch

from pdavi_fast import ops
from pdavi_fast.backends import get_backend_name
from tests.support import EXAMPLES, assert_same_bits, leaves

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.parametrize("device", ["triton", "cuda"], indirect=True),
]
every_example = pytest.mark.parametrize("name", EXAMPLES)


def step(name, inputs):
    """Outputs and gradients, with no copy from the host."""
    output = EXAMPLES[name](*inputs)
    if isinstance(output, tuple):
        return list(output)
    differentiable = [tensor for tensor in inputs if tensor.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, differentiable, torch.ones_like(output))]


@every_example
def test_no_host_synchronisation(device, name):
    inputs = EXAMPLES[name].on(device)
    expected = step(name, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(name, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


@every_example
def test_a_captured_graph_follows_new_inputs(device, name):
    """Capture runs on a stream of its own, so this also shows that the kernels use the current one."""
    inputs, fresh = EXAMPLES[name].on(device), EXAMPLES[name].on(device)
    expected = step(name, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = step(name, inputs)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.detach().copy_(values.detach())
    graph.replay()
    assert_same_bits(actual, expected)


@every_example
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_tensors_on_another_device_than_the_current(device, name):
    inputs = EXAMPLES[name].on(device)
    assert_same_bits([tensor.to(device) for tensor in step(name, leaves(inputs, "cuda:1"))], step(name, inputs))


def test_mmd_of_many_rows_takes_under_10_kilobytes_for_each_row_of_a_side(device):
    rows = 100_000 if get_backend_name(device) == "triton" else 20_000  # direct differences would take seconds
    x, y = (torch.randn(rows, 256, device=device, requires_grad=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.mmd(x, y).backward()
    assert x.grad.isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 1e4 * rows
