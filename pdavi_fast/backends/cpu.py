"""The SIMD C++ kernels, on the widest instruction set that this CPU runs and on torch's threads."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from pdavi_fast.backends.protocol import Call, CrossEntropyEntropy, CrossEntropyOutputs, Operations, RowProducts

# The exponentials of a wider row have left the cache by the time its gradient is written.
MAX_ONE_PASS_WIDTH = 16384
# A product with a smaller dimension leaves register tiles half empty.
MIN_PRODUCT_DIMENSION = 32

_cpu = importlib.import_module("pdavi_fast._cpu")
_kernels = getattr(_cpu, _cpu.instruction_sets[0])
# On these CPUs torch's matrix products reach half the speed of the register tiles.
PREFERS_REGISTER_TILES = _cpu.amd and _cpu.instruction_sets[0] == "avx512"


def _wrap_kernel(name: str) -> Callable[[Call[Any]], Any]:
    def run_kernel(call: Call[Any]) -> Any:
        outputs = call.allocate_outputs()
        getattr(_kernels, name)(torch.get_num_threads(), call, outputs)
        return outputs

    return run_kernel


def _compute_cross_entropy_entropy(call: CrossEntropyEntropy) -> CrossEntropyOutputs:
    if call.logits.shape[1] > MAX_ONE_PASS_WIDTH:
        call = call._replace(with_gradient=False)
    outputs = call.allocate_outputs()
    _kernels.cross_entropy_entropy(torch.get_num_threads(), call, outputs)
    return outputs


def _compute_row_products(call: RowProducts) -> torch.Tensor:
    if not (
        PREFERS_REGISTER_TILES
        and call.a.dtype is torch.float32
        and min(*call.a.shape, len(call.b)) >= MIN_PRODUCT_DIMENSION
    ):
        return torch.mm(call.a, call.b.T, out=call.products)
    _kernels.row_products(torch.get_num_threads(), call, call.products)
    return call.products


DEVICE_TYPES = ("cpu",)
OPERATIONS = cast(Operations, {name: _wrap_kernel(name) for name in _kernels.operations})
OPERATIONS["cross_entropy_entropy"] = _compute_cross_entropy_entropy
OPERATIONS["row_products"] = _compute_row_products


def describe_status() -> str:
    threads = f"threads: {torch.get_num_threads()}" if _cpu.threaded else "threads: 1 (built without OpenMP)"
    return f"available: {_kernels.__name__.rpartition('.')[2]}, {threads}"


def list_instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU supports, fastest first."""
    return list(_cpu.instruction_sets)


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the CPU kernels on a narrower instruction set inside the block."""
    global _kernels
    if name not in _cpu.instruction_sets:
        raise ValueError(f"instruction set must be one of {', '.join(_cpu.instruction_sets)} here, not {name!r}")
    previous, _kernels = _kernels, getattr(_cpu, name)
    try:
        yield
    finally:
        _kernels = previous
