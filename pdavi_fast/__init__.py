"""Fused kernels and drop-in modules for domain adaptation in PyTorch."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdavi_fast.adaptation import *  # noqa: F403
    from pdavi_fast.backends import use_backend as use_backend
    from pdavi_fast.data.options import ReadOptions as ReadOptions
    from pdavi_fast.errors import InputError as InputError
    from pdavi_fast.method import Settings as Settings
    from pdavi_fast.method import Step as Step
    from pdavi_fast.modules import *  # noqa: F403
    from pdavi_fast.ops import *  # noqa: F403
    from pdavi_fast.train.adapter import PartialAdapter as PartialAdapter

__version__ = "0.2.0"

# Names load on first use, so that the command line can answer --help without importing torch.
_EXPORTS = {
    "ops": [
        "cka",
        "class_mmd",
        "cross_entropy_entropy",
        "entropy",
        "gaussian_kernel",
        "hsic",
        "js_divergence",
        "kernel_matrix",
        "kernel_product",
        "median_distance",
        "mmd",
        "mmd_test",
        "pairwise_mmd",
        "pseudo_label",
    ],
    "backends": ["use_backend"],
    "modules": [
        "CauchyKernel",
        "CenterSimilarity",
        "Classifier",
        "CrossEntropyEntropyLoss",
        "CrossEntropyLoss",
        "DomainDiscriminator",
        "GaussianKernel",
        "GradientReverseFunction",
        "GradientReverseLayer",
        "InverseMultiquadricKernel",
        "LaplaceKernel",
        "WarmStartGradientReverseLayer",
    ],
    "adaptation": [
        "AdaptiveFeatureNorm",
        "AutomaticUpdateClassWeightModule",
        "BatchSpectralPenalizationLoss",
        "ClassWeightModule",
        "ClassificationMarginDisparityDiscrepancy",
        "ConditionalDomainAdversarialLoss",
        "CorrelationAlignmentLoss",
        "DomainAdversarialLoss",
        "ImportanceWeightModule",
        "JointMultipleKernelMaximumMeanDiscrepancy",
        "LocalMaximumMeanDiscrepancy",
        "MinimumClassConfusionLoss",
        "MultiLinearMap",
        "MultipleKernelMaximumMeanDiscrepancy",
        "RandomizedMultiLinearMap",
    ],
    "method": ["Settings", "Step"],
    "data.options": ["ReadOptions"],
    "errors": ["InputError"],
    "train.adapter": ["PartialAdapter"],
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = [name for name in _MODULE_BY_NAME if name != "PartialAdapter"]  # a star import needs torch alone


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_BY_NAME})


def _register_operators() -> None:
    importlib.import_module(f"{__name__}.ops")


class _OperatorRegistrationHook:
    """An import hook that registers the operators before the first `torch.export.load`. It finds no modules."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch.export.pt2_archive":
            _register_operators()


if sys.modules.get("torch"):
    _register_operators()
else:
    sys.meta_path.insert(0, _OperatorRegistrationHook())
