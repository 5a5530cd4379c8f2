"""Fixtures for the tests of Triton's pairwise kernels."""

import pytest

from bench.recomputation import record_recomputed_pairs
from tests.gpu.pairwise_support import import_pairwise


@pytest.fixture
def small_blocks(device, monkeypatch):
    monkeypatch.setattr(import_pairwise("blocks"), "BLOCK_SIZE", 256)
    monkeypatch.setattr(import_pairwise("accumulators"), "MAX_PIECE_SIZE", 192)  # pieces of 128 and less
    monkeypatch.setattr(import_pairwise("mmd_streaming"), "BLOCK_SCALE", 1)


@pytest.fixture
def recomputed_counts(device):
    """A list that receives the number of recomputed pairs of each side of each block on the tensor cores."""
    with record_recomputed_pairs() as counts:
        yield counts
