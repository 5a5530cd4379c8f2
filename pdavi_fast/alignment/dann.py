"""DANN, at TLlib's import path."""

from pdavi_fast.adaptation.dann import DomainAdversarialLoss, ImageClassifier

__all__ = ["DomainAdversarialLoss", "ImageClassifier"]
