"""Runs the extensive tests by default only on the back ends that users get: the SIMD kernels and a real GPU."""

import pytest
import torch

FAST_BACKENDS = {"cpu-avx512", "cpu-avx2"} | ({"triton", "cuda"} if torch.cuda.is_available() else set())


def pytest_configure(config):
    config.addinivalue_line("markers", "extensive: counts as slow on an emulated GPU and on the fallback back ends")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("extensive") and item.callspec.params["device"] not in FAST_BACKENDS:
            item.add_marker(pytest.mark.slow)
