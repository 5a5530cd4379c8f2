"""The CPU kernels on processors other than the host's, under qemu-user."""

import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from pdavi_fast.backends import cpu, use_backend
from tests.support import DTYPES, EXAMPLES, assert_matches_reference, short

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# For the fields that take numbers or a tensor, the placeholder for absent numbers.
SETTING_PLACEHOLDERS = {"temperature": 0, "threshold": 0, "entropy_weight": 0, "scales": []}


def find_tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def check_examples(dtype):
    for example in EXAMPLES.values():
        assert_matches_reference(example.call, example.inputs(163, 37), torch.device("cpu"), dtype)


@pytest.mark.parametrize(("processor", "expected"), [("Haswell", "avx2 baseline"), ("Nehalem", "baseline")])
def test_older_x86_selects_its_instruction_sets(processor, expected):
    program = (
        "import sys; sys.modules['numpy'] = None;"  # whose BLAS may be configured for the host processor
        "import torch; from pdavi_fast.backends import cpu; from tests.native import test_other_processors as t;"
        "t.check_examples(torch.float32); t.check_examples(torch.bfloat16); print(*cpu.list_instruction_sets())"
    )
    command = [find_tool("qemu-x86_64"), "-cpu", processor, sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == expected, result.stderr


def encode_value(value):
    if isinstance(value, torch.Tensor):
        shape = [1, 1, 1, *value.shape][-3:]
        strides = [0, 0, 0, *torch.empty(value.shape, device="meta").stride()][-3:]
        header = [1, *shape, *strides, [*DTYPES, torch.int64].index(value.dtype)]
        flat = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        return b"".join(map(encode_value, header)) + (flat.view(torch.uint8).numpy().tobytes() if len(flat) else b"")
    if isinstance(value, str):
        return encode_value(list(value.encode()))
    if isinstance(value, list | tuple):
        return b"".join(map(encode_value, [len(value), *value]))
    return struct.pack("d", value or 0)


class RemoteKernels:
    def __init__(self, command):
        self.command = command

    def __getattr__(self, name):
        def run_kernel(thread_count, call, outputs):
            arguments = [thread_count]
            for field, value in call._asdict().items():
                if field in SETTING_PLACEHOLDERS:
                    arguments += (
                        [SETTING_PLACEHOLDERS[field], value] if isinstance(value, torch.Tensor) else [value, None]
                    )
                elif value is not outputs:
                    arguments.append(value)
            arguments += outputs if isinstance(outputs, tuple) else [outputs]
            request = b"".join(map(encode_value, arguments))
            reply = bytearray(
                subprocess.run([*self.command, name], input=request, capture_output=True, check=True).stdout
            )
            for tensor in (value.data for value in arguments if isinstance(value, torch.Tensor) and value.numel()):
                size = tensor.numel() * tensor.element_size()
                if tensor.is_contiguous():  # as every output is
                    tensor.copy_(torch.frombuffer(reply[:size], dtype=tensor.dtype).view(tensor.shape))
                del reply[:size]

        return run_kernel


@pytest.fixture(scope="module")
def arm_kernels(tmp_path_factory):
    server = tmp_path_factory.mktemp("arm") / "kernel_server"
    sources = [Path(__file__).with_name("kernel_server.cpp"), *sorted((ROOT / "csrc/cpu").rglob("*.cpp"))]
    flags = ["-std=c++17", "-O3", "-fno-strict-aliasing", "-fopenmp", "-static", "-DPDAVI_ISA=baseline"]
    subprocess.run(
        [find_tool("aarch64-linux-gnu-g++"), *flags, "-I", ROOT / "csrc", *sources, "-o", server], check=True
    )
    return RemoteKernels([find_tool("qemu-aarch64"), server])


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_arm_kernels_match_reference(arm_kernels, dtype):
    with use_backend("cpu"), mock.patch.object(cpu, "_kernels", arm_kernels):
        check_examples(dtype)
