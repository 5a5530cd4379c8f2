"""The CPU kernels share torch's OpenMP threads without ending or creating any."""

import os

import pytest
import torch

from tests.support import EXAMPLES, PLAIN, evaluate, threads


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="lists threads as Linux does")
@pytest.mark.parametrize("name", PLAIN)
def test_no_new_threads_between_torch_s_own_operations(name):
    inputs, other = EXAMPLES[name].on("cpu", rows=1024, width=345), torch.ones(1 << 21)

    def list_threads_after_step():
        evaluate(EXAMPLES[name], inputs)
        other.mul_(1)
        return set(os.listdir("/proc/self/task"))

    with threads(32):
        before = list_threads_after_step()
        assert list_threads_after_step() <= before
