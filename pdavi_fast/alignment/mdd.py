"""MDD, at TLlib's import path."""

from pdavi_fast.adaptation.mdd import ClassificationMarginDisparityDiscrepancy, ImageClassifier

__all__ = ["ClassificationMarginDisparityDiscrepancy", "ImageClassifier"]
