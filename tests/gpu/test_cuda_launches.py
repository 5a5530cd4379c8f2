"""Launch counts of small calls, whose time they dominate. Both the CUDA back end's kernels and torch's are counted."""

import ctypes
import functools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from pdavi_fast import adaptation, modules, ops
from pdavi_fast.kernel_spec import KernelSpec
from pdavi_fast.ops.mmd import compute_joint_mmd
from tests.gpu import on_host
from tests.support import EXAMPLES, leaves, short, two_samples, weights

pytestmark = pytest.mark.parametrize("device", ["cuda", "cuda-host"], indirect=True)

SMALL_SET_BATCH_SIZE = 16  # kMinSmallSetBatchSize in csrc/cuda/small_sets.h

# Forward, and backward.
LAUNCHES = {
    "gaussian_kernel": (1, 1),
    "mmd": (2, 1),
    "js_divergence": (1, 1),
    "pseudo_label": (5,),
    "cross_entropy_entropy": (1, 1),
    "entropy": (1, 1),
}
# torch operations that launch no kernel. `to` and `reshape` are here because a copy shows as an operation within them.
NO_LAUNCH = {"alias", "as_strided", "detach", "empty", "empty_like", "empty_strided", "expand", "narrow", "new_empty"}
NO_LAUNCH |= {"reshape", "resize_", "resolve_neg", "select", "slice", "split_with_sizes"}
NO_LAUNCH |= {"flatten", "to", "unsafe_split_with_sizes", "unsqueeze", "view"}


def _count_torch_kernels(event):
    if event.name.startswith("aten::") and event.name.removeprefix("aten::") not in NO_LAUNCH:
        return 1
    return sum(map(_count_torch_kernels, event.cpu_children))


def count_launches(device, function, *arguments):
    """Return `function(*arguments)` and the number of kernels that it launched."""
    if device.type == "cuda":
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            result = function(*arguments)
            torch.cuda.synchronize()
        return result, sum(event.device_type.name == "CUDA" for event in profiler.events())
    counter = ctypes.c_int.in_dll(ctypes.CDLL(on_host.load_backend()._cuda.__file__), "launch_count")
    counter.value = 0
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = function(*arguments)
    return result, counter.value + sum(
        _count_torch_kernels(event) for event in profiler.events() if event.cpu_parent is None
    )


def count_pass_launches(device, function, inputs):
    output, forward = count_launches(device, function, *inputs)
    if isinstance(output, tuple):
        return (forward,)
    leaf_inputs, upstream = [tensor for tensor in inputs if tensor.requires_grad], torch.ones_like(output)
    return forward, count_launches(device, torch.autograd.grad, output, leaf_inputs, upstream)[1]


def make_kernels():
    return [modules.GaussianKernel(alpha=2.0**power) for power in range(-3, 2)]


@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
def test_launch_counts_on_typical_batch(device, name, dtype):
    inputs = EXAMPLES[name].on(device, dtype, rows=72, width=31 if "entropy" in name else 256)
    assert count_pass_launches(device, EXAMPLES[name], inputs) == LAUNCHES[name]


@pytest.mark.parametrize("shape", [(36, 36, 256), (36, 36, 2048), (320, 320, 8)], ids=short)
def test_mk_mmd_launch_counts(device, shape):
    module = adaptation.MultipleKernelMaximumMeanDiscrepancy(make_kernels())
    assert count_pass_launches(device, module, leaves(two_samples(*shape), device)) == (2, 1)


@pytest.mark.parametrize("kernel", ["gaussian", "laplace", "polynomial"])
@pytest.mark.parametrize(
    "batch_shape", [(), (2,), (SMALL_SET_BATCH_SIZE,)], ids=["unbatched", "multi-block", "small-set"]
)
def test_family_and_batch_launch_counts(device, kernel, batch_shape):
    inputs = leaves([torch.randn(*batch_shape, 6, 8), torch.randn(*batch_shape, 5, 8)], device)
    is_small_set = batch_shape == (SMALL_SET_BATCH_SIZE,)
    mmd, matrix = (functools.partial(function, kernel=kernel) for function in (ops.mmd, ops.kernel_matrix))
    assert count_pass_launches(device, mmd, inputs) == (1 if is_small_set else 2, 1)
    assert count_pass_launches(device, matrix, inputs) == (1, 1 if is_small_set or kernel == "gaussian" else 2)


def test_mmd_with_weights_and_a_tensor_of_bandwidths(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # where each side's weights take a launch to mark negative ones
    a, b, sigmas = (weights(length).to(device) for length in (36, 30, 64))
    spec, options = (
        KernelSpec(["gaussian"] * 64, sigmas, [False] * 64),
        {"widths": [8], "counts": [64], "unbiased": True},
    )
    call = lambda x, y: compute_joint_mmd(x, y, spec, x_weight=a, y_weight=b, **options).value  # noqa: E731
    assert count_pass_launches(device, call, leaves(two_samples(36, 30, 8), device)) == (2 + 2, 1)


def test_jmmd_adds_one_concatenation_per_side(device):
    module = adaptation.JointMultipleKernelMaximumMeanDiscrepancy([make_kernels(), make_kernels()], linear=False)
    inputs = leaves([*two_samples(36, 36, 256), *two_samples(36, 36, 31)], device)
    assert count_pass_launches(device, lambda *sides: module(sides[::2], sides[1::2]), inputs) == (2 + 2, 1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((72, 31, 256), (1, 1)), ((72, 31, 2048), (1, 1)), ((256, 3, 8), (1, 1)), ((257, 3, 8), (2, 3))],
    ids=short,
)
def test_js_launch_counts_at_small_kernel_limit(device, shape, expected):
    assert count_pass_launches(device, ops.js_divergence, leaves(two_samples(*shape), device)) == expected
