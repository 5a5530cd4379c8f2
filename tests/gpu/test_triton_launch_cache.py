"""A repeated call launches its cached kernels, which must be those that Triton would have chosen."""

from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from pdavi_fast import ops

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)


def describe_specialization(kernel, arguments):
    """Return what Triton compiles into a kernel: constants, types, and which integers and addresses are special."""

    def describe(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value == 1, value % 16 == 0) if type(value) is int else type(value) if type(value) is float else value

    annotations = [kernel.fn.__annotations__.get(name) for name in kernel.arg_names]
    return kernel, [
        value if annotation is triton.language.constexpr else list(map(describe, tree_leaves(value)))
        for value, annotation in zip(arguments, annotations, strict=True)
        if annotation is not triton.language.int64
    ]


class FakeCompiledKernel:
    def __init__(self, kernel, arguments, launches):
        self.kernel, self.specialization, self.launches = kernel, describe_specialization(kernel, arguments), launches
        launches.append("derived")

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments):
        assert describe_specialization(self.kernel, arguments) == self.specialization
        self.launches.append("cached")


@pytest.fixture
def launches(device):
    """A list that receives how each launch's kernel was found. None is run."""
    records = []

    def get_launcher(kernel, grid):
        return lambda *arguments, **_: FakeCompiledKernel(kernel, arguments, records)

    with mock.patch.object(triton.runtime.KernelInterface, "__getitem__", get_launcher):
        yield records


def run_operations(x, **options):
    x = x.detach().requires_grad_()
    outputs = [ops.kernel_matrix(x, **options), ops.mmd(x, x, **options), ops.kernel_product(x, x, x, **options)]
    for output in outputs:
        output.backward(torch.ones_like(output))


def test_repeated_call_launches_only_cached_kernels(device, launches):
    run_operations(torch.empty(32, 64, device=device))
    launch_count = len(launches)
    launches.clear()
    run_operations(torch.empty(32, 64, device=device))
    assert launches == ["cached"] * launch_count != []


def test_calls_that_need_other_kernels_do_not_share_them(device, launches):
    memory = torch.empty(4097, device=device)
    x = memory[:2048].view(32, 64)
    variants = [x, memory[1:2049].view(32, 64), memory[:4096].view(32, 128)[:, ::2], x[:31], x[:, :63], x.half()]
    for rows in variants:
        run_operations(rows)
    for options in ({"kernel": "laplace"}, {"alphas": [1.0, 2.0]}, {"alphas": [1.0, 3.0]}, {"sigmas": [1.0, 3.0]}):
        run_operations(x, **options)
    assert "derived" in launches  # the assertion that matters is in `FakeCompiledKernel.launch`
