"""Fixtures that run one suite over every back end and instruction set."""

import contextlib
import importlib
import os
import zlib
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from pdavi_fast.backends import describe, use_backend

BACKENDS = ["torch", "cpu-avx512", "cpu-avx2", "cpu-baseline", "triton", "cuda", "cuda-host"]


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="I/N", help="run the I-th of N shares of the test functions")


def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("--shard").split("/"))
    # A function's cases stay together, since they need much the same kernels compiled.
    items[:] = [item for item in items if zlib.crc32(item.nodeid.partition("[")[0].encode()) % shards == shard - 1]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@contextlib.contextmanager
def _instruction_set(name):
    cpu = importlib.import_module("pdavi_fast.backends.cpu")
    if name not in cpu.list_instruction_sets():
        pytest.skip(f"this CPU has no {name}")
    with cpu.use_instruction_set(name):
        yield


@pytest.fixture(params=BACKENDS)
def device(request):
    """Forces each back end in turn, and gives the device that its tensors belong on."""
    name, _, variant = request.param.partition("-")
    on_gpu = request.param in ("triton", "cuda") and torch.cuda.is_available()
    with contextlib.ExitStack() as stack:
        if variant == "host":
            stack.enter_context(importlib.import_module("tests.gpu.on_host").cuda_on_host())
        elif (status := describe()[name]).startswith("not available"):
            pytest.skip(f"{name}: {status}")
        elif variant:
            stack.enter_context(_instruction_set(variant))
        elif name == "triton" and not on_gpu:
            stack.enter_context(importlib.import_module("tests.gpu.interpreter").strict_interpreter())
        if name == "triton":
            # Tests patch the constants that determine a call's launches.
            importlib.import_module("pdavi_fast.backends.triton.launch_cache").get_compiled_kernels.cache_clear()
            # Otherwise most tests would be too small to reach the tensor cores.
            stack.enter_context(mock.patch("pdavi_fast.backends.triton.pairwise.inputs.MAX_DIRECT_DIFFERENCES", -1))
        stack.enter_context(use_backend(name))
        yield torch.device("cuda" if on_gpu else "cpu")
