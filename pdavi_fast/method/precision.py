"""Full float32 for the method's statistics, whatever the caller allows for matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Whitening and cosine distances subtract nearly equal products, of which TF32 and bfloat16 leave nothing."""
    products = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    lowered = [(flags, flags.fp32_precision) for flags in products if flags.fp32_precision not in ("none", "ieee")]
    for flags, _ in lowered:
        flags.fp32_precision = "ieee"
    try:
        yield
    finally:
        for flags, precision in lowered:
            flags.fp32_precision = precision
