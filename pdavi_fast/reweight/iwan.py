"""IWAN, at TLlib's import path."""

from pdavi_fast.adaptation.iwan import ImageClassifier, ImportanceWeightModule

__all__ = ["ImageClassifier", "ImportanceWeightModule"]
