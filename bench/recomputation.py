"""Counts the pairs that Triton's kernels recompute by direct differences: `python -m bench.recomputation FILE ...`.

Each FILE is a .npy of feature rows. The counts do not depend on the device, so without a GPU this runs in Triton's
interpreter, where its default 512 rows take minutes.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import pdavi_fast
from pdavi_fast.timing.peers import ALPHAS


def _count_masked_pairs(accumulator: Any) -> int:
    """Return the number of set bits among the mask words of flagged tiles."""
    flags, masks = accumulator.cancellation_flags, accumulator.pair_masks
    rows, words = (torch.arange(size, device=masks.device) for size in (masks.shape[2], masks.shape[1]))
    is_flagged = flags[:, rows // 64][:, :, words * 32 // accumulator.group_size] == 1
    return int(np.bitwise_count(masks.mT[is_flagged].cpu().numpy().view(np.uint32)).sum())


@contextlib.contextmanager
def record_recomputed_pairs() -> Iterator[list[int]]:
    """Yield a list that receives the count for each side of each block that is tested for cancellation."""
    from pdavi_fast.backends.triton.pairwise.traversal import Traversal

    counts, compute_block, allocate = [], Traversal.compute_block, Traversal._allocate_for_tiles

    def allocate_with_cleared_flags(traversal: Any, side: Any) -> Any:
        accumulator = allocate(traversal, side)
        if traversal.has_flags:
            accumulator.cancellation_flags.zero_()  # a symmetric matrix writes those of its upper triangle alone
        return accumulator

    def compute_and_count(traversal: Any, block: Any) -> Any:
        accumulators = compute_block(traversal, block)
        counts.extend(map(_count_masked_pairs, accumulators) if traversal.has_flags else ())
        return accumulators

    with mock.patch.multiple(
        Traversal, compute_block=compute_and_count, _allocate_for_tiles=allocate_with_cleared_flags
    ):
        yield counts


def measure_recomputed_fractions(rows: torch.Tensor) -> dict[str, float]:
    """Return the fraction of ordered pairs that an MMD between the two halves of `rows` recomputes, by kernel."""
    narrow_sigma = float(torch.pdist(rows[:2048]).quantile(0.02))
    options = {
        "Gaussian": {"alphas": ALPHAS},
        "Gaussian, narrow": {"sigmas": narrow_sigma},
        "Laplace": {"kernel": "laplace", "alphas": ALPHAS},
        "Laplace, narrow": {"kernel": "laplace", "sigmas": narrow_sigma},
        "Energy": {"kernel": "energy"},
    }
    fractions = {}
    for name, option in options.items():
        # Only the masks are needed, and the interpreter would spend most of its time on the recomputation itself.
        skip = mock.patch("pdavi_fast.backends.triton.pairwise.traversal.Traversal._launch_direct_pairs")
        with pdavi_fast.use_backend("triton"), record_recomputed_pairs() as counts, skip:
            pdavi_fast.mmd(*rows.clone().requires_grad_().chunk(2), **option)
        fractions[name] = sum(counts) / len(rows) ** 2
    return fractions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--rows", type=int, default=512, help="the size of the random sample of each file's rows")
    arguments = parser.parse_args()
    device, interpreter = "cuda" if torch.cuda.is_available() else "cpu", contextlib.nullcontext
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.gpu.interpreter import strict_interpreter as interpreter
    for path in arguments.files:
        rows = torch.from_numpy(np.load(path)).float()
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: arguments.rows]]
        with interpreter(), mock.patch("pdavi_fast.backends.triton.pairwise.inputs.MAX_DIRECT_DIFFERENCES", -1):
            fractions = measure_recomputed_fractions(rows.to(device))
        cells = [f"{name} {fraction:.3%}" for name, fraction in fractions.items()]
        print(f"{path.stem}, {len(rows):,} × {rows.shape[1]:,}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
