"""The CUDA C++ kernels."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, cast

import torch

from pdavi_fast.backends.gpu import require_gpu
from pdavi_fast.backends.protocol import Call, Operations

if importlib.util.find_spec("pdavi_fast._cuda") is None:
    raise ImportError("not built, as the install found no working nvcc (version 12 or newer)")
require_gpu()
_cuda = importlib.import_module("pdavi_fast._cuda")

# torch.cuda's wrappers of these make Stream, device and Tensor objects, which cost more than a small kernel's launch.
_current_device, _current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
_allocate, _release = torch._C._cuda_cudaCachingAllocator_raw_alloc, torch._C._cuda_cudaCachingAllocator_raw_delete
_cuda.start(lambda size: _allocate(size, _current_stream(_current_device())), _release)


def _wrap_kernel(kernel: Callable[..., None]) -> Callable[[Call[Any]], Any]:
    def run_kernel(call: Call[Any]) -> Any:
        device = call[0].get_device()
        if device != _current_device():
            with torch.cuda.device(device):
                return run_kernel(call)
        outputs = call.allocate_outputs()
        kernel(_current_stream(device), call, outputs)
        return outputs

    return run_kernel


DEVICE_TYPES = ("cuda",)
OPERATIONS = cast(Operations, {name: _wrap_kernel(getattr(_cuda.kernels, name)) for name in _cuda.kernels.operations})


def describe_status() -> str:
    return f"available: CUDA {'.'.join(map(str, _cuda.runtime_version))}"
