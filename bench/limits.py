"""The least time that an operation could take on this machine, from rates measured in the same run."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

_SIDE = 2048
_COPY_ELEMENTS = 1 << 26

# Vector instructions per element in the AVX-512 JS loops, forward plus backward. Half of them are not multiply-adds,
# so at best they issue at twice the multiply-add rate: one instruction per FLOP of a matrix product.
_JS_INSTRUCTIONS = 15 + 14


def probes() -> dict[str, tuple[Callable[[], object], float]]:
    """Calls that saturate the machine, and the FLOP or bytes in each."""
    a, b, out = torch.randn(3, _SIDE, _SIDE)
    packed_a, packed_b = a.to_mkldnn(), b.to_mkldnn()
    source, copy = torch.ones(2, _COPY_ELEMENTS)
    return {
        "blas": (lambda: torch.mm(a, b, out=out), 2 * _SIDE**3),
        "onednn": (lambda: torch.nn.functional.linear(packed_a, packed_b), 2 * _SIDE**3),
        "copy": (lambda: copy.copy_(source), 2 * copy.nbytes),
        "scale": (lambda: source.mul_(1.0), 2 * source.nbytes),
    }


def build_multiply_add_probe(instruction_set: str) -> tuple[Callable[[], object], float]:
    """Return a call that saturates the multiply-add units of torch's threads, and its FLOP."""
    vector_bytes, sum_count, step_count = {"avx512": 64, "avx2": 32}.get(instruction_set, 16), 12, 4_000_000
    source = Path(__file__).with_name("multiply_add.cpp")
    library = source.parents[1] / "build" / f"multiply_add_{instruction_set}.so"
    library.parent.mkdir(exist_ok=True)
    options = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    options += [f"-DVECTOR_BYTES={vector_bytes}", f"-DSUM_COUNT={sum_count}"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, source, "-o", library], check=True)
    function, thread_count = ctypes.CDLL(str(library)).run_multiply_adds, torch.get_num_threads()
    flops = 2 * thread_count * step_count * sum_count * vector_bytes // 4
    return lambda: function(thread_count, step_count, ctypes.c_float(0.5)), flops


def limit_seconds(operation: str, shape: tuple[int, ...], flop_rate: float, bandwidth: float) -> float:
    """Forward + backward in float32: the longer of the arithmetic's time and the memory traffic's."""
    rows = shape[0] * (2 if operation == "mmd" else 1)
    elements = rows * shape[1]
    flop, floats = {
        # Half a product for the distances and a whole one for the gradient; K written and read, and G read.
        "gaussian_kernel": (3 * rows * elements, 3 * rows**2),
        "mmd": (3 * rows * elements, 2 * elements),
        "js_divergence": (_JS_INSTRUCTIONS * elements * shape[-1], 2 * elements),
        # The logits read twice and their gradient written.
        "cross_entropy_entropy": (0, 3 * elements),
    }[operation]
    return max(flop / flop_rate, 4 * floats / bandwidth)
