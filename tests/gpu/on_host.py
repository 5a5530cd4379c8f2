"""The cuda back end with its kernel sources compiled for the CPU, against the CUDA emulation in host/."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import pybind11
import torch

from pdavi_fast.backends import selection

ROOT = Path(__file__).parents[2]
SHIM = Path(__file__).parent / "host"
GUARD_BYTES = 256


def _compile_source(source):
    """Return the object file of `source`, cached under build/ by a hash of the preprocessed source."""
    is_kernel = source.suffix == ".cu"
    # A misaligned 16-byte access, or an index outside a shared array, stops the process as it would a GPU.
    checks = ["-O2", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
    include_directories = [SHIM, ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include")]
    command = [
        *(os.environ.get("CXX", "c++"), "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-xc++"),
        *(checks if is_kernel else ["-O2" if source.parent == SHIM else "-O0"]),
        *(f"-I{directory}" for directory in include_directories),
    ]
    text = subprocess.check_output([*command, "-E", "-P", source])
    target = ROOT / "build/cuda-on-host" / f"{hashlib.sha256(text + str(command).encode()).hexdigest()[:16]}.o"
    return _build_if_missing(target, [*command, "-c", source])


def _build_if_missing(target, command):
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], check=True)
        partial.replace(target)
    return target


def _load_module(spec):
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_scratch, _overruns = {}, []


def _allocate_scratch(size, stream):
    """Return the address of `size` bytes that read as NaN until written, between two guard regions."""
    memory = np.full(size + 2 * GUARD_BYTES, 255, dtype=np.uint8)
    _scratch[memory.ctypes.data + GUARD_BYTES] = memory
    return memory.ctypes.data + GUARD_BYTES


def _release_scratch(address):
    memory = _scratch.pop(address)
    if memory[:GUARD_BYTES].min() < 255 or memory[-GUARD_BYTES:].min() < 255:
        _overruns.append(address)  # a destructor calls this, so it may not raise


def _add_scratch_checks(function):
    def run_checked(call):
        _overruns.clear()
        outputs = function(call)
        assert not _overruns, "a kernel wrote outside its scratch"
        assert not _scratch, "scratch memory was not released"
        return outputs

    return run_checked


TORCH_ON_HOST = {
    "_cuda_getDevice": lambda: -1,
    "_cuda_getCurrentRawStream": lambda device: 0,
    "_cuda_cudaCachingAllocator_raw_alloc": _allocate_scratch,
    "_cuda_cudaCachingAllocator_raw_delete": _release_scratch,
}


@functools.cache
def load_backend():
    sources = [*sorted(ROOT.glob("csrc/cuda/*.cu")), ROOT / "csrc/bindings/cuda.cpp", SHIM / "scheduler.cpp"]
    objects = [_compile_source(source) for source in sources]
    library = objects[0].with_name(f"{hashlib.sha256(str(objects).encode()).hexdigest()[:16]}.so")
    _build_if_missing(library, [os.environ.get("CXX", "c++"), "-shared", *objects])
    native = _load_module(importlib.util.spec_from_file_location("cuda_on_host._cuda", library))
    with (
        mock.patch.dict(sys.modules, {"pdavi_fast._cuda": native}),
        mock.patch("pdavi_fast.backends.gpu.require_gpu"),
        mock.patch.multiple(torch._C, create=True, **TORCH_ON_HOST),
    ):
        module = _load_module(importlib.util.find_spec("pdavi_fast.backends.cuda"))
    module.DEVICE_TYPES = ("cpu",)
    module.OPERATIONS = {name: _add_scratch_checks(function) for name, function in module.OPERATIONS.items()}
    return module


@contextlib.contextmanager
def cuda_on_host():
    """Inside the block, use the host build as the back end named "cuda"."""
    load, module = selection._load_backend, load_backend()
    selection._find_candidates.cache_clear()
    try:
        with mock.patch.object(selection, "_load_backend", lambda name: module if name == "cuda" else load(name)):
            yield module
    finally:
        selection._find_candidates.cache_clear()
