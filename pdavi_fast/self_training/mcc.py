"""MCC, at TLlib's import path."""

from pdavi_fast.adaptation.mcc import ImageClassifier, MinimumClassConfusionLoss

__all__ = ["ImageClassifier", "MinimumClassConfusionLoss"]
