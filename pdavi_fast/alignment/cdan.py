"""CDAN, at TLlib's import path."""

from pdavi_fast.adaptation.cdan import (
    ConditionalDomainAdversarialLoss,
    ImageClassifier,
    MultiLinearMap,
    RandomizedMultiLinearMap,
)

__all__ = ["ConditionalDomainAdversarialLoss", "ImageClassifier", "MultiLinearMap", "RandomizedMultiLinearMap"]
