"""Adaptation methods, at dalib's import paths."""

from pdavi_fast.adaptation.afn import AdaptiveFeatureNorm
from pdavi_fast.adaptation.bsp import BatchSpectralPenalizationLoss
from pdavi_fast.adaptation.cdan import ConditionalDomainAdversarialLoss, MultiLinearMap, RandomizedMultiLinearMap
from pdavi_fast.adaptation.coral import CorrelationAlignmentLoss
from pdavi_fast.adaptation.dan import MultipleKernelMaximumMeanDiscrepancy
from pdavi_fast.adaptation.dann import DomainAdversarialLoss
from pdavi_fast.adaptation.dsan import LocalMaximumMeanDiscrepancy
from pdavi_fast.adaptation.iwan import ImportanceWeightModule
from pdavi_fast.adaptation.jan import JointMultipleKernelMaximumMeanDiscrepancy, Theta
from pdavi_fast.adaptation.mcc import MinimumClassConfusionLoss
from pdavi_fast.adaptation.mdd import ClassificationMarginDisparityDiscrepancy
from pdavi_fast.adaptation.pada import AutomaticUpdateClassWeightModule, ClassWeightModule

__all__ = [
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
    "Theta",
]
