"""Triton kernels for NVIDIA GPUs from Ampere on. Under TRITON_INTERPRET=1 they serve CPU tensors instead, when forced.

No program waits for another or uses an atomic: sums across programs go through a buffer and a later launch. So every
result is the same from run to run.
"""

import torch
import triton

from pdavi_fast.backends.protocol import Operations
from pdavi_fast.backends.triton.cross_entropy import cross_entropy_entropy, cross_entropy_entropy_backward
from pdavi_fast.backends.triton.entropy import entropy, entropy_backward
from pdavi_fast.backends.triton.js_divergence import js_divergence, js_divergence_backward
from pdavi_fast.backends.triton.launch import INTERPRETED
from pdavi_fast.backends.triton.pairwise import OPERATIONS as PAIRWISE_OPERATIONS
from pdavi_fast.backends.triton.pseudo_label import pseudo_label
from pdavi_fast.backends.triton.scale import scale_in_place

OPERATIONS: Operations = {
    **PAIRWISE_OPERATIONS,
    "js_divergence": js_divergence,
    "js_divergence_backward": js_divergence_backward,
    "pseudo_label": pseudo_label,
    "cross_entropy_entropy": cross_entropy_entropy,
    "cross_entropy_entropy_backward": cross_entropy_entropy_backward,
    "scale_in_place": scale_in_place,
    "entropy": entropy,
    "entropy_backward": entropy_backward,
}
DEVICE_TYPES = ("cpu",) if INTERPRETED else ("cuda",)

if not INTERPRETED:
    from pdavi_fast.backends.gpu import require_gpu

    require_gpu()
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's driver module, which takes a C compiler
    except Exception as error:
        raise ImportError(f"Triton cannot start: {error}") from error


def describe_status() -> str:
    where = "interpreted on the CPU" if INTERPRETED else f"on {torch.cuda.get_device_name()}"
    return f"available: Triton {triton.__version__}, {where}"
