"""JAN, at TLlib's import path."""

from pdavi_fast.adaptation.jan import ImageClassifier, JointMultipleKernelMaximumMeanDiscrepancy, Theta

__all__ = ["ImageClassifier", "JointMultipleKernelMaximumMeanDiscrepancy", "Theta"]
