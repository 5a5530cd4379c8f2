"""nn.Modules over the operations, at the import paths that dalib and TLlib use."""

from pdavi_fast.modules.center_similarity import CenterSimilarity
from pdavi_fast.modules.classifier import Classifier
from pdavi_fast.modules.cross_entropy import CrossEntropyEntropyLoss, CrossEntropyLoss
from pdavi_fast.modules.domain_discriminator import DomainDiscriminator
from pdavi_fast.modules.entropy import entropy
from pdavi_fast.modules.grl import GradientReverseFunction, GradientReverseLayer, WarmStartGradientReverseLayer
from pdavi_fast.modules.kernels import CauchyKernel, GaussianKernel, InverseMultiquadricKernel, LaplaceKernel

__all__ = [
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
    "entropy",
]
