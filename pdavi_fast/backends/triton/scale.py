"""Scale a stored gradient in place. The factor is usually 1, in which case the gradient is not accessed."""

# mypy: allow-untyped-defs, disable-error-code="valid-type, annotation-unchecked"

import triton.language as tl
from torch import Tensor

from pdavi_fast.backends.protocol import ScaleInPlace
from pdavi_fast.backends.triton.elements import make_indices
from pdavi_fast.backends.triton.launch import count_tiles, declare_kernel, launch_kernel, run_on_call_device

BLOCK_SIZE = tl.constexpr(4096)
# Eight for each multiprocessor of an H100: enough to saturate it, and few enough to be resident at once.
MAX_PROGRAM_COUNT = 1056


@declare_kernel
def _scale_gradient_in_place_kernel(values, factor, element_count: tl.int64):
    multiplier = tl.load(factor).to(tl.float32)
    if multiplier != 1:
        program, program_count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
        # Full blocks need no mask, so they use 16-byte accesses for any element_count.
        for block in range(program, element_count // BLOCK_SIZE, program_count):
            pointers = values + make_indices(block * BLOCK_SIZE, BLOCK_SIZE)
            tl.store(pointers, tl.load(pointers).to(tl.float32) * multiplier)
        if program == program_count - 1:
            k = make_indices(element_count // BLOCK_SIZE * BLOCK_SIZE, BLOCK_SIZE)
            tl.store(values + k, tl.load(values + k, k < element_count).to(tl.float32) * multiplier, k < element_count)


@run_on_call_device
def scale_in_place(call: ScaleInPlace) -> Tensor:
    element_count = call.values.numel()
    program_count = min(count_tiles(element_count, BLOCK_SIZE.value), MAX_PROGRAM_COUNT)
    launch_kernel(
        _scale_gradient_in_place_kernel, program_count, values=call.values, factor=call.factor,
        element_count=element_count, num_warps=8, maxnreg=64,
    )  # fmt: skip
    return call.values
