"""When the GPU back ends load, and which of them a call gets."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pdavi_fast.backends import get_backend_name, gpu, protocol, select_implementation, selection, use_backend
from tests.gpu.on_host import cuda_on_host


def python(code, **environment):
    return subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **environment}, text=True)


def test_cpu_calls_never_load_triton_and_info_says_why_there_is_no_gpu():
    code = """
import sys, torch, pdavi_fast
pdavi_fast.entropy(torch.ones(1, 1))
assert "triton" not in sys.modules and "pdavi_fast._cuda" not in sys.modules
print(*(pdavi_fast.backends.describe()[name] for name in ("triton", "cuda")), sep="\\n")
"""
    lines = python(code, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="").splitlines()
    reasons = ("no NVIDIA GPU", "no CUDA support", "no working nvcc", "No module named 'triton'")
    assert [line.startswith("not available") and any(map(line.__contains__, reasons)) for line in lines] == [True] * 2


def test_an_old_gpu_is_named():
    card = {"get_device_capability": lambda _: (7, 5), "get_device_name": lambda _: "Tesla T4"}
    with (
        mock.patch("torch.version.cuda", "13.0"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1, **card),
        pytest.raises(ImportError, match="Tesla T4 is older"),
    ):
        gpu.require_gpu()


@pytest.fixture
def cuda(monkeypatch):
    """The cuda back end, with it and Triton posing as available on a GPU."""
    pytest.importorskip("triton")
    with cuda_on_host() as backend:
        for module in (backend, selection._require_backend("triton")):
            monkeypatch.setattr(module, "DEVICE_TYPES", ("cuda",))
        yield backend


class OnGpu(SimpleNamespace):
    """The shape of a tensor on a GPU."""

    device = torch.device("cuda", 0)

    def numel(self):
        return self.shape[0] * self.shape[1]


class SimpleCall(SimpleNamespace):
    """Stands for a call of any operation."""

    def __getitem__(self, _):
        return self.x


def chosen(operation, call):
    function = select_implementation(operation, call)
    (name,) = [
        name for name in ("cuda", "triton") if selection._require_backend(name).OPERATIONS.get(operation) is function
    ]
    return name


@pytest.mark.parametrize(
    ("rows", "others", "width", "expected"),
    [
        (72, None, 256, "cuda"),
        (1024, None, 256, "cuda"),
        (4096, None, 256, "triton"),
        (4096, None, 2, "triton"),
        (512, None, 2048, "triton"),
        (512, 31, 2048, "cuda"),
        (31, 100_000, 64, "triton"),
    ],
)
def test_cuda_takes_only_small_kernel_matrices(cuda, rows, others, width, expected):
    x, y = OnGpu(shape=(rows, width)), others and OnGpu(shape=(others, width))
    assert chosen("kernel_matrix", call_with(protocol.KernelMatrix, x=x, y=y)) == expected
    assert chosen("kernel_matrix_backward", call_with(protocol.KernelMatrixBackward, grad=x, x=x, y=y)) == expected


@pytest.mark.parametrize(
    ("shape", "expected"), [((100_000, 32, 256), "cuda"), ((2, 256, 128), "cuda"), ((64, 256, 128), "triton")], ids=str
)
def test_cuda_takes_batches_of_small_sets_and_small_batches(cuda, shape, expected):
    x = OnGpu(shape=shape)
    assert chosen("kernel_matrix", call_with(protocol.KernelMatrix, x=x)) == expected
    assert chosen("mmd", call_with(protocol.Mmd, x=x, y=x, widths=shape[-1:])) == expected


def call_with(call_type, **given):
    return call_type(**dict.fromkeys(call_type._fields) | given)


@pytest.mark.parametrize(
    ("rows", "width", "expected"), [(36, 2048, "cuda"), (512, 256, "cuda"), (1024, 256, "triton"), (8192, 1, "triton")]
)
def test_cuda_takes_only_small_mmds(cuda, rows, width, expected):
    x = OnGpu(shape=(rows, width))
    assert chosen("mmd", call_with(protocol.Mmd, x=x, y=x)) == expected


@pytest.mark.parametrize(
    ("shape", "with_gradient", "expected"),
    [
        ((72, 31), True, "cuda"),
        ((1024, 1000), True, "cuda"),
        ((32_768, 4096), True, "triton"),
        ((262_144, 345), True, "triton"),
        ((8192, 128_256), True, "triton"),
        ((8192, 128_256), False, "cuda"),
    ],
)
def test_triton_takes_only_large_cross_entropies_in_one_pass(cuda, shape, with_gradient, expected):
    call = call_with(protocol.CrossEntropyEntropy, logits=OnGpu(shape=shape), with_gradient=with_gradient)
    assert chosen("cross_entropy_entropy", call) == expected


HUGE = (OnGpu(shape=(1 << 20, 4096)),)
SUMS = {"kernel_product", "kernel_forms", "kernel_sum_backward", "signed_columns", "row_products"}
SUMS |= {"paired_kernel_sums", "paired_kernel_sums_backward"}


def test_cuda_takes_the_other_operations_at_any_size(cuda):
    for operation in ("js_divergence", "js_divergence_backward", "pseudo_label", "cross_entropy_entropy_backward"):
        assert chosen(operation, HUGE) == "cuda"
    assert get_backend_name("cuda") == "cuda+triton"


@pytest.mark.parametrize(("missing", "left"), [("cuda", "triton"), ("triton", "cuda")])
@pytest.mark.parametrize("x", [OnGpu(shape=(36, 256)), *HUGE], ids=["small", "huge"])
def test_either_gpu_back_end_alone_takes_every_call(cuda, missing, left, x):
    load, call = selection._load_backend, SimpleCall(x=x, y=x, logits=x, with_gradient=True)
    with mock.patch.object(selection, "_load_backend", lambda name: "not built" if name == missing else load(name)):
        for operation in protocol.Operations.__annotations__:
            assert (
                select_implementation(operation, call) is (load("torch").OPERATIONS | load(left).OPERATIONS)[operation]
            )
        assert get_backend_name("cuda") == left


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_forced_back_end_takes_every_operation_at_any_size(cuda, name):
    with use_backend(name):
        assert {chosen(operation, HUGE) for operation in protocol.Operations.__annotations__.keys() - SUMS} == {name}
        assert get_backend_name("cuda") == name


@pytest.mark.parametrize("operation", sorted(SUMS))
def test_cuda_passes_the_kernel_sums_on_even_when_forced(cuda, operation):
    expected = (selection._load_backend("torch").OPERATIONS | selection._load_backend("triton").OPERATIONS)[operation]
    assert select_implementation(operation, HUGE) is expected
    with use_backend("cuda"):
        assert select_implementation(operation, HUGE) is expected


@pytest.mark.parametrize(("current", "guards"), [(1, []), (0, [1])])
def test_a_cuda_kernel_gets_its_devices_stream_and_a_guard_only_if_that_is_not_current(cuda, current, guards):
    devices, launches = [current], []

    def guard(index):
        devices.append(index)
        return contextlib.nullcontext()

    call = mock.MagicMock(**{"__getitem__.return_value.get_device.return_value": 1})
    with (
        mock.patch.multiple(cuda, _current_device=lambda: devices[-1], _current_stream="stream {}".format),
        mock.patch("torch.cuda.device", guard),
    ):
        cuda._wrap_kernel(lambda stream, *_: launches.append((stream, devices[-1])))(call)
    assert (launches, devices[1:]) == ([("stream 1", 1)], guards)
