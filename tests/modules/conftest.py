"""Real dalib 0.2, the oracle for the drop-in modules."""

import pkgutil
from types import SimpleNamespace

import pytest

DROP_INS = {
    "modules.kernels": ["GaussianKernel"],
    "modules.grl": ["GradientReverseLayer", "WarmStartGradientReverseLayer"],
    "modules.domain_discriminator": ["DomainDiscriminator"],
    "adaptation.dan": ["MultipleKernelMaximumMeanDiscrepancy"],
    "adaptation.jan": ["JointMultipleKernelMaximumMeanDiscrepancy", "Theta"],
    "adaptation.dann": ["DomainAdversarialLoss"],
}


def library(package):
    """The drop-in names, found by the same import paths in either package."""
    paths = {name: f"{package}.{path}:{name}" for path, names in DROP_INS.items() for name in names}
    return SimpleNamespace(**{name: pkgutil.resolve_name(path) for name, path in paths.items()})


@pytest.fixture
def dalib(monkeypatch):
    pytest.importorskip("dalib")
    monkeypatch.setattr("numpy.float", float, raising=False)  # its warm start calls this, which numpy has dropped
    return library("dalib")


@pytest.fixture
def ours():
    return library("pdavi_fast")
